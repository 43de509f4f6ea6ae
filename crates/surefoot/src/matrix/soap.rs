//! SOAP (Vyas et al. 2024): Adam in the eigenbases of Shampoo's factors. For a matrix,
//!
//! ```text
//! L, R  average G G' and G' G; the rows of A and B approximate their eigenvectors
//! M, V  average A G B' and its square
//! W     = (W - lr * sqrt(1 - beta2^t) * A' (M^ / (sqrt(V) + eps)) B) * (1 - lr * weight_decay)
//! ```
//!
//! As in the authors' code, the first call only finds the bases, and `t` counts from the second. A
//! refresh is one step of the power method: it orthonormalises the rows of `A L`, in descending order
//! of their estimated eigenvalues, and reorders `V` to match. Unlike the authors', it keeps the
//! turned `M` from outgrowing `V`.
//!
//! The authors rotate `M` at every step. Here it is kept rotated and turned only by a refresh, which
//! with the symmetry of `L` and `R` saves three eighths of the arithmetic.

use serde::{Deserialize, Serialize};

use super::blocking::{Blocking, Policy, policy};
use super::blocks::{Blocks, Factor, set_identities};
use super::prelude::*;
use super::refresh::is_due;
use super::splits;
use super::sweeps::{adapt, clamp_average, fill, flush, load_gradient};
use super::whitening::whitening_factors;

/// How [`Soap`] estimates the covariance along an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Estimator {
    /// From the gradient as it is.
    Shampoo,
    /// From the gradient whitened along its other axes, which is KL-SOAP (Lin et al. 2025).
    Kl,
}

options! {
    /// Adam in a basis that follows the gradient's covariance along each axis. A parameter's first
    /// step only finds that basis, and leaves the weight as it is.
    ///
    /// As in the authors' code, the decay follows the update. A tensor without factors gets Adam.
    /// Where the first gradient is not square, part of the first basis is arbitrary, so two correct
    /// implementations soon part ways.
    ///
    /// # Example
    /// ```
    /// use surefoot::{Optimizer, Soap};
    ///
    /// let optimizer = Optimizer::new(Soap::new().lr(3e-3).block_size(Some(1024)))?;
    /// # Ok::<(), surefoot::Error>(())
    /// ```
    pub struct Soap as "SOAP(lr, betas, shampoo_beta, eps, weight_decay)" {
        /// The learning rate.
        lr: f64 = 3e-3, RATE;
        /// The decay rates of the averages of the rotated gradient and of its square.
        betas: (f64, f64) = (0.95, 0.95), DECAY;
        /// The decay rate of the covariances, by default the second of `betas`.
        shampoo_beta: Option<f64> = None, DECAY;
        /// Added to the denominator.
        eps: f64 = 1e-8, NON_NEGATIVE;
        /// Each step shrinks the weight by this times the learning rate.
        weight_decay: f64 = 0.01, NON_NEGATIVE;
        /// The number of steps from one refresh of the bases to the next.
        precondition_frequency: u64 = 10, AT_LEAST_ONE;
        /// Each of this many first steps has a refresh.
        precondition_warmup: u64 = 0;
        /// A longer axis is not rotated. Under `None`, the limit is 8 times the
        /// other axes together, but from 256 to 10,000, so that the cost follows the weight's size.
        max_precondition_dim: #[into] Option<usize> = None, AT_LEAST_ONE;
        /// Cuts the rotated axes into blocks of at most this length.
        block_size: Option<usize> = None, AT_LEAST_ONE;
        /// Merges a tensor's short axes, other than the first.
        merge_dims: bool = false;
        /// Rotates vectors too.
        precondition_1d: bool = false;
        /// Cuts the outputs of a fused weight into these lengths, each a matrix of its own.
        splits: #[into] Option<Vec<usize>> = None, AT_LEAST_ONE;
        /// The axis that `splits` cuts: 0, or 1 in a matrix that is stored with its inputs first.
        output_axis: isize = 0;
        /// How the covariances are estimated: `shampoo`, or `kl` for KL-SOAP, which takes longer.
        estimator: Estimator = Estimator::Shampoo;
    }
}

pub(super) const PACKED: [&str; 2] = ["covariances", "bases"];

impl Soap {
    fn policy(&self) -> Policy {
        policy!(self, diagonals: false)
    }

    /// Several times the most that Adam's `|M| / sqrt(V)` can be. After a spike, a refresh could
    /// otherwise turn a huge `M` into a direction whose `V` has seen nothing of it.
    fn largest_ratio(&self) -> f64 {
        let (beta1, beta2) = self.betas;
        let share = (1.0 - beta1 * beta1 / beta2).max(1.0 - beta1).max(1e-3);
        4.0 * (1.0 - beta1) / ((1.0 - beta2) * share).sqrt()
    }
}

impl Method for Soap {
    fn sharding(&self, shape: &[usize]) -> Sharding {
        self.policy().blocking(shape).sharding()
    }

    fn check_shape(&self, shape: &[usize]) -> Result<()> {
        splits::check_along(&self.splits, self.output_axis, shape)
    }

    fn layout_options(&self) -> &'static [&'static str] {
        Policy::OPTIONS
    }

    fn slots(&self, slots: &mut SlotList<'_>) {
        slots.moment("exp_avg");
        slots.moment("exp_avg_sq");
        self.policy().blocking(slots.shape).list(slots, PACKED);
    }

    /// A step that starts the state leaves the weight as it is. A rank that only finishes its shard
    /// has no slots, and knows that step by its number.
    fn decoupled_decay(&self, clock: &Clock) -> f64 {
        self.weight_decay * flag(clock.counters.step > 1 && !clock.is_first)
    }

    fn record(&self, step: &mut Recorder<'_>) {
        let blocking = self.policy().blocking(step.weight.shape());
        let packed = blocking.packed(step, PACKED);
        let mut x = Blocks::new(step, &blocking);
        load_gradient(step, &x.whole());
        if let Some(both @ [covariances, bases]) = &packed {
            let (program, beta) = (&mut *step.program, self.shampoo_beta.unwrap_or(self.betas.1));
            x.cut(program);
            if self.estimator == Estimator::Kl && blocking.axes.len() > 1 {
                // Before there are bases, the identity serves: nothing has been seen to whiten by.
                if step.clock.is_first {
                    set_identities(program, &blocking, bases);
                }
                let earlier = if step.clock.is_first { 0.0 } else { step.clock.step() - 1.0 };
                let by =
                    whitening_factors(program, &blocking, both, 1.0 - libm::pow(beta, earlier));
                x.average_whitened_grams(program, covariances, beta, &by);
            } else {
                x.average_grams(program, covariances, beta);
            }
            if step.clock.is_first {
                find_bases(program, &blocking, covariances, bases);
            } else {
                x.multiply(program, bases, Factor::Plain);
                x.join(program);
            }
        }
        if step.clock.is_first {
            fill(step.program, x.flat(), 0.0);
            return step.finish_along(&x.whole());
        }

        let t = step.clock.counters.step - 1;
        let correction = |beta| 1.0 - libm::pow(beta, t as f64);
        let gain = step.decay_factor * correction(self.betas.1).sqrt() / correction(self.betas.0);
        let adam = AdamCoefficients::new(self.betas, self.eps, step.clock);
        adapt(step, &x.whole(), AdamCoefficients { gain, unbias: 1.0, ..adam });
        if let Some([_, bases]) = &packed {
            x.rotate(step.program, bases, Factor::Transposed);
        }
        step.finish_along(&x.whole());

        if let Some(packed) = &packed
            && is_due(t, self.precondition_frequency, self.precondition_warmup)
        {
            refresh(step, &blocking, packed, x, self.largest_ratio());
        }
    }
}

/// Turns the bases, and both moments with them. `average` is spare.
fn refresh<'a>(
    step: &mut Recorder<'_>,
    blocking: &'a Blocking,
    packed @ [_, bases]: &[View; 2],
    mut average: Blocks<'a>,
    largest_ratio: f64,
) {
    let mut square = Blocks::new(step, blocking);
    let (exp_avg, exp_avg_sq) = (step.slot("exp_avg"), step.slot("exp_avg_sq"));
    let program = &mut *step.program;
    for (blocks, slot) in [(&mut average, &exp_avg), (&mut square, &exp_avg_sq)] {
        program.copy(blocks.whole(), slot.clone());
        blocks.cut(program);
    }
    average.multiply(program, bases, Factor::Transposed);
    turn_bases(program, blocking, packed, &mut square);
    average.multiply(program, bases, Factor::Plain);
    clamp_average(program, average.flat(), square.flat(), largest_ratio);
    for (mut blocks, slot) in [(average, exp_avg), (square, exp_avg_sq)] {
        blocks.join(program);
        program.copy(slot, blocks.whole());
    }
}

/// Starts the bases as the covariances' eigenvectors.
pub(super) fn find_bases(
    program: &mut Program,
    blocking: &Blocking,
    covariances: &View,
    bases: &View,
) {
    set_identities(program, blocking, bases);
    program.linalg(Routine::Eigenvectors, blocking.pairs(bases, covariances));
    flush(program, bases);
}

/// One step of the power method, which also reorders the blocks of the second moment to match.
pub(super) fn turn_bases(
    program: &mut Program,
    blocking: &Blocking,
    [covariances, bases]: &[View; 2],
    square: &mut Blocks<'_>,
) {
    let images = program.scratch(bases.dtype(), bases.shape());
    for factors in blocking.factors() {
        let [image, basis, covariance] =
            [&images, bases, covariances].map(|packed| factors.of(packed));
        program.product(&image, &basis, &covariance, ProductForm::PLAIN);
    }
    let orders = Vec::from_iter(
        blocking.factors().map(|it| program.scratch(Dtype::F64, &[it.count, it.side])),
    );
    let stacks = blocking.pairs(bases, &images).zip(&orders);
    program.linalg(Routine::SortedQr, stacks.map(|(stack, order)| stack.with_numbers(order)));
    square.permute(program, &orders);
    flush(program, bases);
}
