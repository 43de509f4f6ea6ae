//! The guard's one pass over the gradients, and the numbers that it yields.
//!
//! The square of an `f32` always fits an `f64`. That of an `f64` may not, so as in Blue's algorithm
//! (1978) very large and very small entries are scaled by a power of two and summed apart.

use surefoot_kernels::formula::{Formula, GradientScale};
use surefoot_kernels::lane::Lane;
use surefoot_kernels::program::{Operand, Program, RECORDING_BATCH, Runner};
use surefoot_kernels::{Error, Result, ensure, error, fields, formulas, pool};

use super::loss_scale::SCALE;
use crate::rules::maths::flag;
use crate::{Dtype, Tensor};

const fn power_of_two(exponent: i64) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

/// Between these, squares are normal numbers and 2^52 of them can be added without overflow.
const SMALL: f64 = power_of_two(-511);
const LARGE: f64 = power_of_two(486);
/// These bring everything outside that range into it.
const SCALE_UP: f64 = power_of_two(563);
const SCALE_DOWN: f64 = power_of_two(-538);

/// What the guard knows about a set of gradients, taken as one vector and after unscaling.
///
/// Statistics of disjoint sets [`merge`](Self::merge), and travel between devices and processes as
/// a [summary](Self::to_summary). The default is that of no tensors.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GradStats {
    /// Sums of squares of the finite tensors: the small scaled up, the middling, the large scaled down.
    squares: [f64; 3],
    max_abs: f64,
    elements: u64,
    tensors: u64,
    nonfinite_count: u64,
    nonfinite: Vec<String>,
}

impl GradStats {
    pub(crate) fn measure<'a>(
        runner: &mut Runner,
        grads: impl IntoIterator<Item = (&'a str, Tensor<'a>)>,
        loss_scale: f64,
        summing: Summing,
    ) -> Result<Self> {
        SCALE.check("the loss scale", &loss_scale)?;
        let k = Unscale { unscale: 1.0 / loss_scale };
        let mut tensors = pool::map(Vec::from_iter(grads), RECORDING_BATCH, |(name, grad)| {
            (name, grad.region().layout.len(), grad.dtype(), record(grad, k, summing))
        });
        let programs = tensors.iter_mut().map(|(.., program)| program);
        let mut outputs = &runner.prepare(programs)?.run()?.outputs[..];

        let mut stats = Self { tensors: tensors.len() as u64, ..Self::default() };
        let mut squares = [const { Vec::new() }; 3];
        for (name, len, dtype, _) in tensors {
            let numbers = outputs.split_off(..output_count(dtype)).expect("each program's outputs");
            let (max_abs, sums) = (numbers[0], &numbers[1..]);
            // They may have come from a GPU, and a verdict must not rest on garbage.
            ensure!(
                (0.0..=dtype.limits().max).contains(&max_abs) && !sums.iter().any(|&sum| sum < 0.0),
                Device,
                "the device returned impossible statistics for {name:?}: {numbers:?}"
            );
            stats.max_abs = stats.max_abs.max(max_abs);
            stats.elements += len as u64;
            if sums.iter().all(|sum| sum.is_finite()) {
                // The middling sum comes first, since it is the only one of a narrower tensor.
                [1, 0, 2].into_iter().zip(sums).for_each(|(range, &sum)| squares[range].push(sum));
            } else {
                stats.nonfinite.push(name.to_owned());
            }
        }
        // Sorted, so that the order in which parameters are passed changes no bit.
        stats.squares = squares.map(|mut sums: Vec<f64>| {
            sums.sort_unstable_by(f64::total_cmp);
            sums.into_iter().fold(0.0, |total, sum| total + sum)
        });
        stats.nonfinite_count = stats.nonfinite.len() as u64;
        Ok(stats)
    }

    /// The Euclidean norm, or infinity if any entry is not finite.
    pub fn norm(&self) -> f64 {
        if self.is_finite() { self.finite_norm() } else { f64::INFINITY }
    }

    fn finite_norm(&self) -> f64 {
        let [small, middling, large] = self.squares.map(f64::sqrt);
        libm::hypot(libm::hypot(small / SCALE_UP, middling), large / SCALE_DOWN)
    }

    /// The largest magnitude among the finite entries.
    pub fn max_abs(&self) -> f64 {
        self.max_abs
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

    /// Adds the statistics of other tensors. Merge in one agreed order for equal bits everywhere.
    pub fn merge(&mut self, other: &GradStats) {
        self.squares = std::array::from_fn(|range| self.squares[range] + other.squares[range]);
        self.max_abs = self.max_abs.max(other.max_abs);
        self.elements = self.elements.saturating_add(other.elements);
        self.tensors = self.tensors.saturating_add(other.tensors);
        self.nonfinite_count = self.nonfinite_count.saturating_add(other.nonfinite_count);
        self.nonfinite.extend_from_slice(&other.nonfinite);
    }

    /// Says which tensors are not finite, where that has been found out apart from the sums.
    #[doc(hidden)]
    #[must_use]
    pub fn with_nonfinite(self, names: Vec<String>) -> Self {
        Self { nonfinite_count: names.len() as u64, nonfinite: names, ..self }
    }

    /// Everything but the names, as plain numbers. One release always gives equally many.
    pub fn to_summary(&self) -> Vec<f64> {
        let [small, middling, large] = self.squares;
        let [elements, tensors, nonfinite] =
            [self.elements, self.tensors, self.nonfinite_count].map(|count| count as f64);
        vec![small, middling, large, self.max_abs, elements, tensors, nonfinite]
    }

    /// Reads a summary, and refuses one that no gradients could have given.
    pub fn from_summary(summary: &[f64]) -> Result<Self> {
        let malformed = |why: &str| error!(InvalidInput, "malformed gradient summary: {why}");
        let &[small, middling, large, max_abs, elements, tensors, nonfinite] = summary else {
            return Err(malformed(&format!("it has {} numbers, not 7", summary.len())));
        };
        if !summary.iter().all(|&number| number >= 0.0 && number.is_finite()) {
            return Err(malformed("a number is negative or not finite"));
        }
        let counts = [elements, tensors, nonfinite];
        if counts.iter().any(|&count| count.fract() != 0.0 || count > power_of_two(53)) {
            return Err(malformed("a count is not a whole number"));
        }
        if nonfinite > tensors.min(elements) || (tensors == 0.0 && elements > 0.0) {
            return Err(malformed("its counts contradict each other"));
        }
        let [elements, tensors, nonfinite_count] = counts.map(|count| count as u64);
        let stats = Self {
            squares: [small, middling, large],
            max_abs,
            elements,
            tensors,
            nonfinite_count,
            nonfinite: Vec::new(),
        };
        // A norm lies between the largest entry and that times the root of the count, up to rounding.
        let (norm, most) = (stats.finite_norm(), max_abs * (elements as f64).sqrt());
        if (stats.is_finite() && max_abs > norm * 1.001) || norm > most * 1.001 + f64::MIN_POSITIVE
        {
            return Err(malformed("its norm contradicts its largest entry"));
        }
        Ok(stats)
    }
}

/// Which entries go into the sums of squares.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Summing {
    /// All, so that a sum that is not finite gives a bad entry away at no extra cost.
    All,
    Finite,
}

fn output_count(dtype: Dtype) -> usize {
    if dtype == Dtype::F64 { 4 } else { 2 }
}

fn record(grad: Tensor<'_>, k: Unscale<f64>, summing: Summing) -> Program<'_> {
    let mut program = Program::new(grad.device(), GradientScale::NONE);
    let (dtype, grad) = (grad.dtype(), program.bind(grad).into());
    let mut output = || Operand::from(program.output(&[]));
    let common = Common { grad, max_abs: output(), squares: output() };
    if dtype == Dtype::F64 {
        let extremes = Extremes { small: output(), large: output() };
        let which = Which { finite_only: flag(summing == Summing::Finite) };
        program.sweep::<MeasureDouble>(dtype, (k, which), (common, extremes));
    } else if summing == Summing::Finite {
        program.sweep::<MeasureFinite>(dtype, k, common);
    } else {
        program.sweep::<Measure>(dtype, k, common);
    }
    program
}

fields! {
    #[derive(Clone, Copy)]
    struct Unscale { unscale }
    struct Which { finite_only }
    struct Common { grad: Read, max_abs: Max, squares: SumOfSquares }
    struct Extremes { small: SumOfSquares, large: SumOfSquares }
}

struct Measure;

impl Formula for Measure {
    type Coefficients<T> = Unscale<T>;
    type Operands<T> = Common<T>;

    const STREAMS_BF16: bool = true;

    #[inline(always)]
    fn apply<L: Lane>(k: &Unscale<L>, x: &mut Common<L>) {
        x.squares = (x.grad * k.unscale).abs();
        x.max_abs = x.squares.zero_unless(x.squares.le(x.grad.lit(L::LIMITS.max)));
    }
}

formulas! {
    fn MeasureFinite<L>(k: Unscale<L>, x: Common<L>) {
        Measure::apply(k, x);
        x.squares = x.max_abs;
    }

    fn MeasureDouble<L>((k, which): (Unscale<L>, Which<L>), (x, extremes): (Common<L>, Extremes<L>)) {
        Measure::apply(k, x);
        let size = L::select(which.finite_only.is_set(), x.max_abs, x.squares);
        let (small, large) = (size.lt(size.lit(SMALL)), size.gt(size.lit(LARGE)));
        extremes.small = size.zero_unless(small) * size.lit(SCALE_UP);
        extremes.large = size.zero_unless(large) * size.lit(SCALE_DOWN);
        x.squares = size.zero_unless(!(small | large));
    }
}
