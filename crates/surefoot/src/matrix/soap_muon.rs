//! SOAP-Muon: Muon's momentum, preconditioned as in SOAP before it is orthogonalised.
//!
//! ```text
//! U = Muon's Nesterov momentum;  A, B are SOAP's bases for the gradient's covariances
//! P = A U B'
//! V = beta2 * V + (1 - beta2) * P^2
//! W = W * (1 - lr * weight_decay) - lr * adjustment * orthogonalise(A' (P / (sqrt(V) + eps)) B)
//! ```
//!
//! The first step finds the bases and is Muon's: in its own bases a gradient is diagonal, and
//! dividing by `sqrt(V)` would raise the rounding errors around it. `V` needs no bias correction,
//! since orthogonalisation ignores scale. A weight with no factors always gets Muon's step.

use super::blocking::{Blocking, Policy};
use super::blocks::{Blocks, Factor};
use super::muon::{LrAdjustment, Stages, muon_options};
use super::newton_schulz::{FINITE, MUON, NewtonSchulz, STEPS};
use super::prelude::*;
use super::refresh::is_due;
use super::soap::{PACKED, find_bases, turn_bases};
use super::sweeps::load_gradient;
use super::unfolding::Unfolding;

muon_options! {
    /// [`Muon`](crate::Muon), with the momentum first preconditioned as in [`Soap`](crate::Soap). It
    /// needs fewer steps than Muon, and more time for each.
    pub struct SoapMuon
        as "SOAPMuon(lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn=None)"
        with momentum 0.9
    {
        /// The decay rate of the covariances, and of the rotated momentum's square.
        beta2: f64 = 0.9, DECAY;
        /// Added to the root of that square.
        soap_eps: f64 = 1e-8, NON_NEGATIVE;
        /// The number of steps from one refresh of the bases to the next.
        precondition_frequency: u64 = 5, AT_LEAST_ONE;
        /// A longer side is not rotated. Under `None`, the limit is 8 times the other side, but from
        /// 256 to 10,000, so that the cost follows the weight's size.
        max_precondition_dim: #[into] Option<usize> = None, AT_LEAST_ONE;
        /// Cuts the rotated sides into blocks of at most this length.
        block_size: Option<usize> = None, AT_LEAST_ONE;
    }
}

impl SoapMuon {
    /// That of the matrices when they are laid one below the other.
    fn blocking(&self, unfolding: &Unfolding) -> Blocking {
        let [stack, rows, columns] = unfolding.matrices();
        let mut splits = [vec![rows], vec![columns]];
        if let Some(given) = &self.splits {
            splits[unfolding.axis_of_outputs() - 1].clone_from(given);
        }
        splits[0] = splits[0].repeat(stack);
        let &Self { max_precondition_dim, block_size, .. } = self;
        let [merge_dims, precondition_1d, diagonals] = [false; 3];
        let policy = Policy {
            max_precondition_dim,
            block_size,
            merge_dims,
            precondition_1d,
            diagonals,
            splits,
        };
        policy.blocking(&[stack * rows, columns])
    }
}

impl Method for SoapMuon {
    fn check_shape(&self, shape: &[usize]) -> Result<()> {
        self.stages(shape).check()
    }

    fn sharding(&self, shape: &[usize]) -> Sharding {
        self.blocking(&self.stages(shape).unfolding).sharding()
    }

    fn layout_options(&self) -> &'static [&'static str] {
        &["max_precondition_dim", "block_size", "splits", "stack_axes", "output_axis"]
    }

    fn slots(&self, slots: &mut SlotList<'_>) {
        let blocking = self.blocking(&self.stages(slots.shape).unfolding);
        slots.moment("momentum_buffer");
        if blocking.packed_len > 0 {
            slots.moment("exp_avg_sq");
        }
        blocking.list(slots, PACKED);
    }

    fn record(&self, step: &mut Recorder<'_>) {
        let stages = self.stages(step.weight.shape());
        let (unfolding, blocking) = (&stages.unfolding, self.blocking(&stages.unfolding));
        let packed = blocking.packed(step, PACKED);
        let mut x = Blocks::with_shape(step, &blocking, &unfolding.matrices());
        if let Some([covariances, bases]) = &packed {
            load_gradient(step, &unfolding.as_weight(&x.whole()));
            x.cut(step.program);
            x.average_grams(step.program, covariances, self.beta2);
            if step.clock.is_first {
                find_bases(step.program, &blocking, covariances, bases);
            }
        }
        stages.average(step, &x.whole());

        let packed = packed.filter(|_| !step.clock.is_first);
        if let Some([_, bases]) = &packed {
            x.rotate(step.program, bases, Factor::Plain);
            let k = Averaging { beta2: self.beta2, rate: 1.0 - self.beta2, eps: self.soap_eps };
            let value = unfolding.as_weight(&x.whole()).into();
            step.sweep::<Normalise>(k, Rotated { value, exp_avg_sq: step.slot("exp_avg_sq") });
            x.rotate(step.program, bases, Factor::Transposed);
        }
        stages.finish(step, &x.whole(), |_, _, direction| direction);

        let is_due = is_due(step.clock.counters.step, self.precondition_frequency, 0);
        if let Some(packed) = packed.filter(|_| is_due) {
            let square = step.slot("exp_avg_sq");
            step.program.copy(unfolding.as_weight(&x.whole()), square.clone());
            x.cut(step.program);
            turn_bases(step.program, &blocking, &packed, &mut x);
            x.join(step.program);
            step.program.copy(square, unfolding.as_weight(&x.whole()));
        }
    }
}

fields! {
    struct Averaging { beta2, rate, eps }
    struct Rotated { value: Moment, exp_avg_sq }
}

formulas! {
    fn Normalise<L>(k: Averaging<L>, x: Rotated<L>) {
        x.exp_avg_sq = add_square(x.exp_avg_sq * k.beta2, k.rate, x.value);
        x.value = x.value / (x.exp_avg_sq.sqrt() + nonzero(k.eps));
    }
}
