//! Gradient accumulation over micro-batches.

use std::collections::{BTreeMap, HashMap};

use surefoot_kernels::cpu::cpu;
use surefoot_kernels::program::{Operand, Runner};
use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::{Result, ensure, error, fields, formulas};

use crate::options::POSITIVE;
use crate::{Dtype, Tensor};

/// The weighted mean of several micro-batches' gradients, kept in `f32` whatever their dtype.
///
/// Weighted by their token counts, micro-batches of unequal size give the gradient of the whole
/// batch. An entry that is not finite stays so, and the guard then skips the step.
///
/// ```
/// use surefoot::{Accumulator, Tensor};
///
/// let mut accumulator = Accumulator::new();
/// accumulator.add(1.0, [("w", Tensor::from_slice(&[1], &[8.0_f32])?)])?;
/// accumulator.add(3.0, [("w", Tensor::from_slice(&[1], &[4.0_f32])?)])?;
/// assert_eq!(accumulator.mean("w"), Some(&[5.0][..]));
/// accumulator.clear();
/// # Ok::<(), surefoot::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct Accumulator {
    means: BTreeMap<String, Mean>,
    total_weight: f64,
}

#[derive(Debug)]
struct Mean {
    values: Buffer,
    /// If not, the buffer is left from before the last `clear`.
    current: bool,
}

impl Accumulator {
    /// An accumulator that holds nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes in all gradients of one micro-batch, which must be on the CPU, or on an error none of
    /// them. A parameter that is left out of a call counts as zero in that micro-batch.
    pub fn add<'a>(
        &mut self,
        weight: f64,
        grads: impl IntoIterator<Item = (&'a str, Tensor<'a>)>,
    ) -> Result<()> {
        POSITIVE.check("a micro-batch's weight", &weight)?;
        let mut given = HashMap::new();
        for (name, grad) in grads {
            self.make_room(name, &grad).map_err(|error| error.in_parameter(name))?;
            if given.insert(name, grad).is_some() {
                return Err(error!(InvalidInput, "it is passed twice").in_parameter(name));
            }
        }

        let total = self.total_weight + weight;
        let mut calls = Vec::new();
        for (name, Mean { values, current }) in &mut self.means {
            let grad = given.remove(name.as_str());
            if grad.is_some() || *current {
                calls.push((values.tensor_mut(), grad, current));
            }
        }
        let mut runner = Runner::default();
        let mut run = runner.start();
        for (mean, grad, current) in &mut calls {
            let old = if **current { self.total_weight / total } else { 0.0 };
            run.call(
                u64::from(**current),
                [Some(mean), grad.as_mut()].into_iter().flatten(),
                |program, views| {
                    let grad = views.get(1).map_or(Operand::Absent, Operand::from);
                    let x = Terms { mean: (&views[0]).into(), grad };
                    program.sweep::<Blend>(Dtype::F32, Shares { old, new: weight / total }, x);
                },
            );
        }
        run.execute()?;
        calls.into_iter().for_each(|(.., current)| *current = true);
        self.total_weight = total;
        Ok(())
    }

    fn make_room(&mut self, name: &str, grad: &Tensor<'_>) -> Result<()> {
        let (shape, place) = (grad.shape(), grad.place());
        ensure!(place == cpu().id(), Unsupported, "its gradient is on {place}, not on the CPU");
        if let Some(Mean { values, current }) = self.means.get(name) {
            let held = values.tensor();
            if held.shape() == shape {
                return Ok(());
            }
            ensure!(
                !current,
                InvalidInput,
                "its gradient was {:?}, and is now {shape:?}",
                held.shape()
            );
        }
        let values = Buffer::zeros(cpu(), Dtype::F32, shape)?;
        self.means.insert(name.to_owned(), Mean { values, current: false });
        Ok(())
    }

    /// A parameter's mean gradient, if it has had one since the last [`clear`](Self::clear).
    pub fn mean(&self, name: &str) -> Option<&[f32]> {
        self.means.get(name).filter(|mean| mean.current)?.values.as_slice()
    }

    /// The sum of the weights since the last [`clear`](Self::clear).
    pub fn total_weight(&self) -> f64 {
        self.total_weight
    }

    /// Starts again, and keeps the memory.
    pub fn clear(&mut self) {
        self.means.values_mut().for_each(|mean| mean.current = false);
        self.total_weight = 0.0;
    }
}

fields! {
    struct Shares { old, new }
    struct Terms { mean: Update, grad: Read }
}

formulas! {
    fn Blend<L>(k: Shares<L>, x: Terms<L>) {
        // Not a plain product: what is left from before may be NaN.
        let kept = L::select(k.old.is_set(), x.mean * k.old, k.old);
        x.mean = x.grad.mul_add(k.new, kept);
    }
}
