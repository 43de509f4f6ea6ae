//! The guard's one pass over the gradients, and the numbers that it yields.

use std::ops::Range;
use std::sync::Arc;

use surefoot_kernels::binned::{BinnedSum, StoredSum, Terms};
use surefoot_kernels::classes::recycle;
use surefoot_kernels::float_mode::DefaultFloatMode;
use surefoot_kernels::formula::Formula;
use surefoot_kernels::lane::Lane;
use surefoot_kernels::program::{QueuedOutputs, Run, Runner};
use surefoot_kernels::{Error, Result, ensure, error, fields};

use super::loss_scale::SCALE;
use crate::{Dtype, Tensor};

/// What the guard knows about a set of gradients, taken as one vector and after unscaling.
///
/// Statistics of disjoint sets [`merge`](Self::merge), and travel between devices and processes as
/// a [summary](Self::to_summary). Neither the order of the sets nor how tensors were cut into them
/// changes a bit of the norm. The default is that of no tensors.
#[derive(Clone, Debug)]
pub struct GradStats {
    /// The squares of the finite entries: of the tensors that are computed in `f32`, and in `f64`.
    squares: [BinnedSum; 2],
    elements: u64,
    tensors: u64,
    nonfinite_count: u64,
    nonfinite: Vec<String>,
    norms: Option<Arc<Norms>>,
}

/// Each tensor's own norm is left out, so that how the sets were ordered and cut does not matter.
impl PartialEq for GradStats {
    fn eq(&self, other: &Self) -> bool {
        let totals = |it: &Self| (it.squares, it.elements, it.tensors, it.nonfinite_count);
        totals(self) == totals(other) && self.nonfinite == other.nonfinite
    }
}

/// Norms by name, in memory that the next step can use again.
#[derive(Clone, Debug, Default)]
struct Norms {
    /// One after another.
    names: String,
    entries: Vec<(Range<usize>, f64)>,
}

impl Norms {
    fn push(&mut self, name: &str, norm: f64) {
        let start = self.names.len();
        self.names.push_str(name);
        self.entries.push((start..self.names.len(), norm));
    }
}

const TERMS: [Terms; 2] = [Terms::SingleSquares, Terms::DoubleSquares];

impl Default for GradStats {
    fn default() -> Self {
        let squares = TERMS.map(BinnedSum::new);
        Self {
            squares,
            elements: 0,
            tensors: 0,
            nonfinite_count: 0,
            nonfinite: Vec::new(),
            norms: None,
        }
    }
}

/// Measures gradients, and keeps the memory that this takes.
#[derive(Debug, Default)]
pub(crate) struct Inspector {
    runner: Runner,
    grads: Vec<(&'static str, Tensor<'static>)>,
    norms: Arc<Norms>,
}

impl Inspector {
    /// One read-only pass over gradients that were computed at `loss_scale`.
    pub fn inspect<'a>(
        &mut self,
        grads: impl IntoIterator<Item = (&'a str, Tensor<'a>)>,
        loss_scale: f64,
    ) -> Result<GradStats> {
        let _mode = DefaultFloatMode::enter();
        let mut listed = recycle(&mut self.grads);
        listed.extend(grads);
        record(&mut self.runner, &mut listed, loss_scale)?.execute()?;
        // This copies them only if the caller still has the last statistics.
        let (mut stats, norms) = (GradStats::default(), Arc::make_mut(&mut self.norms));
        norms.names.clear();
        norms.entries.clear();
        for (call, (name, grad)) in listed.iter().enumerate() {
            let len = grad.region().layout.len();
            norms.push(name, stats.add(name, grad.dtype(), len, self.runner.outputs(call))?);
        }
        stats.norms = Some(Arc::clone(&self.norms));
        self.grads = recycle(&mut listed);
        Ok(stats)
    }

    /// The same pass without waiting for it, over gradients on one GPU that are not `f64`. Also
    /// gives their squares' sums where they lie.
    pub fn queue<'a>(
        &mut self,
        grads: impl IntoIterator<Item = (&'a str, Tensor<'a>)>,
        loss_scale: f64,
    ) -> Result<(Tensor<'_>, QueuedStats)> {
        let mut listed = Vec::from_iter(grads);
        record(&mut self.runner, &mut listed, loss_scale)?.queue()?;
        let describe = |(call, (name, grad)): (usize, &(&str, Tensor<'_>))| {
            (
                (*name).to_owned(),
                grad.dtype(),
                grad.region().layout.len(),
                self.runner.first_output(call),
            )
        };
        let (tensors, (sums, outputs)) =
            (listed.iter().enumerate().map(describe).collect(), self.runner.queued_outputs()?);
        Ok((sums, QueuedStats { tensors, outputs }))
    }
}

fn record<'r>(
    runner: &'r mut Runner,
    grads: &'r mut [(&str, Tensor<'_>)],
    loss_scale: f64,
) -> Result<Run<'r>> {
    SCALE.check("the loss scale", &loss_scale)?;
    let mut run = runner.start();
    for (_, grad) in grads {
        run.call(0, [grad], |program, views| {
            let x = Measured { grad: (&views[0]).into(), squares: program.output_sum() };
            program.sweep::<Measure>(views[0].dtype(), Unscale { unscale: 1.0 / loss_scale }, x);
        });
    }
    Ok(run)
}

/// Statistics that are on their way from a GPU.
pub(crate) struct QueuedStats {
    /// Each gradient's name, dtype and length, and where its sum is among the outputs.
    tensors: Vec<(String, Dtype, usize, usize)>,
    outputs: QueuedOutputs,
}

impl QueuedStats {
    pub fn wait(&mut self) -> Result<GradStats> {
        let (outputs, mut stats) = (self.outputs.wait()?, GradStats::default());
        let mut norms = Norms::default();
        for (name, dtype, len, first) in &self.tensors {
            norms.push(name, stats.add(name, *dtype, *len, &outputs[*first..])?);
        }
        Ok(GradStats { norms: Some(norms.into()), ..stats })
    }
}

impl GradStats {
    /// Takes in one gradient, whose sum of squares the outputs start with. Returns its norm.
    fn add(&mut self, name: &str, dtype: Dtype, len: usize, outputs: &[f64]) -> Result<f64> {
        let (stored, which) =
            (outputs.first_chunk().expect("one sum"), usize::from(dtype == Dtype::F64));
        let sum = BinnedSum::load(TERMS[which], stored);
        let norm = sum.root();
        // They may have come from a GPU, and a verdict must not rest on garbage.
        ensure!(
            (0.0..=dtype.limits().max).contains(&sum.largest()) && norm >= 0.0,
            Device,
            "the device returned impossible statistics for {name:?}: {stored:?}"
        );
        self.squares[which] = self.squares[which].merged(sum.finite_part());
        (self.elements, self.tensors) = (self.elements + len as u64, self.tensors + 1);
        self.nonfinite.extend((!sum.is_finite()).then(|| name.to_owned()));
        self.nonfinite_count += u64::from(!sum.is_finite());
        Ok(if sum.is_finite() { norm } else { f64::INFINITY })
    }

    /// The name and the norm of each tensor, except any that came by way of a summary.
    pub fn norms(&self) -> impl Iterator<Item = (&str, f64)> {
        let each = self.norms.iter();
        each.flat_map(|it| it.entries.iter().map(|(name, norm)| (&it.names[name.clone()], *norm)))
    }

    /// The Euclidean norm, or infinity if any entry is not finite.
    pub fn norm(&self) -> f64 {
        if self.is_finite() { self.finite_norm() } else { f64::INFINITY }
    }

    pub(super) fn finite_norm(&self) -> f64 {
        libm::hypot(self.squares[0].root(), self.squares[1].root())
    }

    /// The largest magnitude among the finite entries.
    pub fn max_abs(&self) -> f64 {
        self.squares[0].largest().max(self.squares[1].largest())
    }

    /// The number of entries.
    pub fn elements(&self) -> u64 {
        self.elements
    }

    /// The number of tensors.
    pub fn tensors(&self) -> u64 {
        self.tensors
    }

    /// Whether every entry is finite, both before and after unscaling.
    pub fn is_finite(&self) -> bool {
        self.nonfinite_count == 0
    }

    /// The number of tensors that are not finite.
    pub fn nonfinite_count(&self) -> u64 {
        self.nonfinite_count
    }

    /// The names of those tensors, except any that came by way of a summary.
    pub fn nonfinite(&self) -> &[String] {
        &self.nonfinite
    }

    /// The error for gradients that are not finite, which names them all.
    pub(crate) fn refusal(&self, consequence: &str) -> Error {
        let (bad, all) = (self.nonfinite_count, self.tensors);
        error!(NonFinite, "the gradient is not finite ({bad} of {all} tensors){consequence}")
            .in_parameters(self.nonfinite.clone())
    }

    /// Adds the statistics of other tensors.
    pub fn merge(&mut self, other: &GradStats) {
        self.squares = [0, 1].map(|which| self.squares[which].merged(other.squares[which]));
        self.elements = self.elements.saturating_add(other.elements);
        self.tensors = self.tensors.saturating_add(other.tensors);
        self.nonfinite_count = self.nonfinite_count.saturating_add(other.nonfinite_count);
        self.nonfinite.extend_from_slice(&other.nonfinite);
        for (name, norm) in other.norms() {
            Arc::make_mut(self.norms.get_or_insert_default()).push(name, norm);
        }
    }

    /// Says which tensors are not finite, where that has been found out apart from the sums.
    #[doc(hidden)]
    #[must_use]
    pub fn with_nonfinite(self, names: Vec<String>) -> Self {
        Self { nonfinite_count: names.len() as u64, nonfinite: names, ..self }
    }

    /// Everything but the names, as plain numbers. One release always gives equally many.
    pub fn to_summary(&self) -> Vec<f64> {
        let counts = [self.elements, self.tensors, self.nonfinite_count].map(|count| count as f64);
        // A sum's own value is left out, since it may overflow.
        let sums = self.squares.iter().flat_map(|sum| sum.store().into_iter().skip(1));
        counts.into_iter().chain(sums).collect()
    }

    /// Reads a summary, and refuses one that no gradients could have given.
    pub fn from_summary(summary: &[f64]) -> Result<Self> {
        let require = |holds: bool, why: &str| {
            holds
                .then_some(())
                .ok_or_else(|| error!(InvalidInput, "malformed gradient summary: {why}"))
        };
        let len = Self::default().to_summary().len();
        require(summary.len() == len, &format!("it has {} numbers, not {len}", summary.len()))?;
        require(summary.iter().all(|number| number.is_finite()), "a number is not finite")?;
        let [elements, tensors, nonfinite_count] = [0, 1, 2].map(|at| summary[at] as u64);
        let squares = [0, 1].map(|which| {
            let mut stored = StoredSum::default();
            stored[1..].copy_from_slice(&summary[3..][8 * which..][..8]);
            let sum = BinnedSum::load(TERMS[which], &stored);
            if sum.largest() > 0.0 { sum.finite_part() } else { BinnedSum::new(TERMS[which]) }
        });
        let stats = Self {
            squares,
            elements,
            tensors,
            nonfinite_count,
            nonfinite: Vec::new(),
            norms: None,
        };
        let is_exact = stats.to_summary() == summary && elements.max(tensors) <= 1 << 53;
        require(is_exact, "a number is negative or not whole")?;
        let is_counted = nonfinite_count <= tensors.min(elements) && (tensors > 0 || elements == 0);
        require(is_counted, "its counts contradict each other")?;
        // A norm lies between the largest entry and that times the root of the count, up to rounding.
        let bounds = |sum: &BinnedSum| {
            sum.largest() * 0.999
                ..=sum.largest() * (elements as f64).sqrt() * 1.001 + f64::MIN_POSITIVE
        };
        require(
            squares.iter().all(|sum| bounds(sum).contains(&sum.root())),
            "its norm contradicts its largest entry",
        )?;
        Ok(stats)
    }
}

fields! {
    struct Unscale { unscale }
    struct Measured { grad: Read, squares: SumOfSquares }
}

struct Measure;

impl Formula for Measure {
    type Coefficients<T> = Unscale<T>;
    type Operands<T> = Measured<T>;

    const FUSES_HALVES: bool = true;

    #[inline(always)]
    fn apply<L: Lane>(k: &Unscale<L>, x: &mut Measured<L>) {
        x.squares = x.grad * k.unscale;
    }
}
