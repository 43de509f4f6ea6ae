//! Shampoo (Gupta et al. 2018), with the blocks and grafting of Anil et al. (2020) and the averages
//! of Shi et al. (2023). For each block of a matrix,
//!
//! ```text
//! L, R  average G G' and G' G
//! U     = L^(-1/4) M R^(-1/4)          with k preconditioned axes, each power is -1/2k
//! D     = M^ / (sqrt(V^) + eps)        or another method's direction
//! W     = W * (1 - lr * weight_decay) - lr * |D| / |U| * U
//! ```
//!
//! The ridge under the roots is relative to the largest eigenvalue, where the papers' is absolute.
//! Grafting cancels the roots' scale, so they are stored with a largest entry of 1.

use serde::{Deserialize, Serialize};

use super::blocking::{Policy, policy};
use super::blocks::{Blocks, Factor, set_identities};
use super::prelude::*;
use super::refresh::is_due;
use super::splits;
use super::sweeps::{adapt, flush, load_gradient, ratio_of_roots};

/// The method whose step length [`Shampoo`] takes, and whose step a tensor without factors takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Grafting {
    /// The average gradient over the root of its average square.
    Adam,
    /// The average gradient over the root of the sum of its squares.
    Adagrad,
    /// The average gradient.
    Sgd,
}

options! {
    /// Preconditions each axis by an inverse root of the gradient's covariance, and takes the length
    /// of the step from a simpler method, whose learning rate therefore carries over.
    /// A tensor without factors takes that method's step.
    ///
    /// # Example
    /// ```
    /// use surefoot::{Grafting, Optimizer, Shampoo};
    ///
    /// let optimizer = Optimizer::new(Shampoo::new().lr(0.1).grafting(Grafting::Sgd))?;
    /// # Ok::<(), surefoot::Error>(())
    /// ```
    pub struct Shampoo as "Shampoo(lr, betas, eps, weight_decay)" {
        /// The learning rate.
        lr: f64 = 1e-3, RATE;
        /// The decay rates of the average of the gradient, and of those of its square and covariances.
        betas: (f64, f64) = (0.9, 0.99), DECAY;
        /// Added to the grafted method's denominator.
        eps: f64 = 1e-8, NON_NEGATIVE;
        /// Each step shrinks the weight by this times the learning rate.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
        /// The method that sets the length of each block's step: `adam`, `adagrad` or `sgd`.
        grafting: Grafting = Grafting::Adam;
        /// This times a covariance's largest eigenvalue is added to all of them.
        matrix_eps: f64 = 1e-6, POSITIVE;
        /// The number of steps from one refresh of the roots to the next.
        precondition_frequency: u64 = 10, AT_LEAST_ONE;
        /// Each of this many first steps has a refresh. The very first always does.
        precondition_warmup: u64 = 10;
        /// A longer axis is not preconditioned. Under `None`, the limit is 8 times the
        /// other axes together, but from 256 to 10,000, so that the cost follows the weight's size.
        max_precondition_dim: #[into] Option<usize> = None, AT_LEAST_ONE;
        /// Cuts the preconditioned axes into blocks of at most this length.
        block_size: Option<usize> = Some(1024), AT_LEAST_ONE;
        /// Merges a tensor's short axes, other than the first.
        merge_dims: bool = true;
        /// Preconditions vectors too.
        precondition_1d: bool = false;
        /// Cuts the outputs of a fused weight into these lengths, each a matrix of its own.
        splits: #[into] Option<Vec<usize>> = None, AT_LEAST_ONE;
        /// The axis that `splits` cuts: 0, or 1 in a matrix that is stored with its inputs first.
        output_axis: isize = 0;
    }
}

const PACKED: [&str; 2] = ["covariances", "roots"];

impl Shampoo {
    fn policy(&self) -> Policy {
        policy!(self, diagonals: false)
    }

    /// Updates the moments, and writes the grafted method's direction.
    fn graft(&self, step: &mut Recorder<'_>, direction: &View) {
        let adam = AdamCoefficients::new(self.betas, self.eps, step.clock);
        let k = match self.grafting {
            Grafting::Adam => adam,
            Grafting::Adagrad => AdamCoefficients { beta2: 1.0, rate2: 1.0, unbias: 1.0, ..adam },
            Grafting::Sgd => AdamCoefficients { unbias: 0.0, eps: 1.0, ..adam },
        };
        load_gradient(step, direction);
        adapt(step, direction, k);
    }
}

impl Method for Shampoo {
    fn sharding(&self, shape: &[usize]) -> Sharding {
        self.policy().blocking(shape).sharding()
    }

    fn check_shape(&self, shape: &[usize]) -> Result<()> {
        splits::check_along(&self.splits, self.output_axis, shape)
    }

    fn layout_options(&self) -> &'static [&'static str] {
        &[
            "max_precondition_dim",
            "block_size",
            "merge_dims",
            "precondition_1d",
            "splits",
            "output_axis",
            "grafting",
        ]
    }

    fn slots(&self, slots: &mut SlotList<'_>) {
        slots.moment("exp_avg");
        if self.grafting != Grafting::Sgd {
            slots.moment("exp_avg_sq");
        }
        self.policy().blocking(slots.shape).list(slots, PACKED);
    }

    fn record(&self, step: &mut Recorder<'_>) {
        let (dtype, blocking) = (step.dtype(), self.policy().blocking(step.weight.shape()));
        let mut x = Blocks::new(step, &blocking);
        self.graft(step, &x.whole());

        if let Some([covariances, roots]) = &blocking.packed(step, PACKED) {
            x.cut(step.program);
            let wanted = x.squared_norms(step.program);

            load_gradient(step, &x.whole());
            let (exp_avg, is_first) = (step.slot("exp_avg"), step.clock.is_first);
            let program = &mut *step.program;
            x.cut(program);
            x.average_grams(program, covariances, self.betas.1);
            if is_first {
                set_identities(program, &blocking, roots);
            }
            let t = step.clock.counters.step;
            if is_first || is_due(t, self.precondition_frequency, self.precondition_warmup) {
                let (order, ridge) = (2 * blocking.axes.len() as u32, self.matrix_eps);
                program.linalg(
                    Routine::InverseRoot { order, ridge },
                    blocking.pairs(roots, covariances),
                );
                flush(program, roots);
            }

            program.copy(x.whole(), exp_avg);
            x.cut(program);
            x.multiply(program, roots, Factor::Plain);
            let found = x.squared_norms(program);
            let ratio = |(wanted, found)| {
                ratio_of_roots(program, dtype, (Operand::from(wanted), 0.0), found, 0.0)
            };
            let ratios: Vec<_> = wanted.iter().zip(&found).map(ratio).collect();
            x.scale(program, &ratios);
            x.join(program);
        }
        step.finish_along(&x.whole());
    }
}
