//! Prodigy (Mishchenko and Defazio 2023): Adam, at a rate `d` that it estimates as it goes.
//!
//! ```text
//! m = beta1 * m + (1 - beta1) * d * g
//! v = beta2 * v + (1 - beta2) * (d * g)^2
//! s = beta3 * s + c * g                          c = lr * d^2 / d0
//! r = beta3 * r + sum(c * g * (w0 - w))          the sums run over all parameters
//! d' = max(d, d_coef * r / sum(|s|))
//! w = w - lr * d * m / (sqrt(v) + d' * eps)
//! ```
//!
//! A first pass, which only reads, finds the two sums. The second has `d'`, and does all the writing.

use surefoot_kernels::program::{Array, View};

use super::prelude::*;
use crate::estimate::Estimate;

options! {
    /// Adam that finds its own learning rate (Mishchenko and Defazio 2023), with the options and
    /// defaults of the authors' `prodigyopt`. All groups share one estimate, `d`.
    pub struct Prodigy as "Prodigy(lr, betas, beta3, eps, weight_decay, decouple, use_bias_correction, \
        safeguard_warmup, d0, d_coef, growth_rate=1e999, fsdp_in_use=False, slice_p=1)"
    {
        /// Multiplies the estimate. Leave it at 1, or let a schedule lower it.
        lr: f64 = 1.0, RATE;
        /// The decay rates of the averages of the gradient and of its square.
        betas: (f64, f64) = (0.9, 0.999), DECAY;
        /// The decay rate of the estimate's sums, by default the root of the second of `betas`.
        beta3: Option<f64> = None, FRACTION;
        /// Added to the denominator.
        eps: f64 = 1e-8, POSITIVE;
        /// Each step shrinks the weight by this times the estimated rate.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
        /// If this is off, the decay is an L2 penalty that is added to the gradient.
        decouple: bool = true;
        /// Applies Adam's bias corrections.
        use_bias_correction: bool = false;
        /// Keeps the low rates of a warm-up from inflating the estimate.
        safeguard_warmup: bool = false;
        /// The first estimate, which must be too low.
        d0: f64 = 1e-6, POSITIVE;
        /// Multiplies each new estimate. This is the option to tune, from about 0.5 to 2.
        d_coef: f64 = 1.0, POSITIVE;
        /// The most that one step multiplies the estimate by, once it has left `d0`.
        growth_rate: Option<f64> = None, AT_LEAST_ONE;
        /// Estimates from one element in this many, which saves up to half of the state.
        slice_p: usize = 1, AT_LEAST_ONE;
    }
}

/// An estimate grows for as long as the gradients agree. Beyond this, its square is no use in `f32`.
const MAX_ESTIMATE: f64 = 1e12;

impl Method for Prodigy {
    fn has_decoupled_decay(&self) -> bool {
        self.decouple
    }

    fn scalars(&self) -> &'static [(&'static str, f64)] {
        &Estimate::SCALARS
    }

    fn layout_options(&self) -> &'static [&'static str] {
        &["slice_p"]
    }

    /// A slice counts through the whole tensor.
    fn sharding(&self, shape: &[usize]) -> Sharding {
        let flops = shape.iter().product::<usize>() as f64;
        match self.slice_p {
            1 => Sharding::Elementwise,
            _ => Sharding::WholeTensor { flops, needs_weight: true },
        }
    }

    fn slots(&self, slots: &mut SlotList<'_>) {
        if self.betas.0 > 0.0 {
            slots.moment("exp_avg").is_optional = true;
        }
        slots.moment("exp_avg_sq");
        if self.slice_p == 1 {
            slots.moment("s");
            slots.exact("p0", slots.shape);
        } else {
            let sliced = [slots.shape.iter().product::<usize>().div_ceil(self.slice_p)];
            slots.exact("s", &sliced);
            slots.exact("p0", &sliced);
        }
    }

    fn record(&self, step: &mut Recorder<'_>) {
        let ([old, new], (beta1, beta2)) = (step.clock.estimates, self.betas);
        let (tracking, mut s) = (self.tracking(step), step.slot("s"));
        if step.clock.counters.step == 1 {
            let weight = self.sliced(step, step.weight());
            step.program.copy(step.slot("p0"), weight);
        }
        if self.slice_p > 1 {
            let [weight, grad] = [step.weight(), step.grad()].map(|it| self.sliced(step, it));
            let s = std::mem::replace(&mut s, Operand::Absent);
            step.sweep::<Track>(tracking, Tracked { s, weight, grad });
        }

        // As in the authors' code, a rate of 0 freezes the moments, and nothing moves before the
        // first estimate.
        let [beta1, beta2] = if step.lr > 0.0 { [beta1, beta2] } else { [1.0; 2] };
        // Without momentum, the authors' code scales the gradient by the new estimate.
        let rate1 = (1.0 - beta1) * if beta1 == 0.0 { new.d } else { old.d };
        let k = Averaging {
            beta1,
            rate1,
            beta2,
            rate2: (1.0 - beta2) * old.d * old.d,
            eps: new.d * self.eps,
        };
        step.lr = self.corrected_lr(step) * old.d * flag(new.k > old.k);
        step.decay_factor = 1.0 - step.lr * self.decoupled_decay(step.clock);
        step.finish::<Self>((k, tracking), Operands { grad: step.grad(), s, ..step.state() });
    }
}

impl Prodigy {
    fn decay_of_sums(&self) -> f64 {
        self.beta3.unwrap_or(self.betas.1.sqrt())
    }

    /// Refuses another group's options if the two cannot have one estimate.
    pub(crate) fn check_shared(&self, other: &Self) -> Result<()> {
        let shared = |it: &Self| (it.decay_of_sums(), it.d0, it.d_coef, it.growth_rate);
        ensure!(
            shared(self) == shared(other),
            InvalidOption,
            "prodigy has one estimate for all groups, so they must have the same d0, d_coef, \
             growth_rate and beta3, which follows betas by default"
        );
        Ok(())
    }

    /// What a step starts from, given the newest estimate that any parameter has.
    pub(crate) fn starting_from(&self, newest: Estimate) -> Estimate {
        let first = Estimate { k: 0.0, d: self.d0, d_max: self.d0, d_numerator: 0.0 };
        if newest.k > 0.0 && newest.d > 0.0 { newest } else { first }
    }

    /// Records the first pass. Its outputs are a tensor's parts of the two sums, if it has any.
    pub(crate) fn record_sums(&self, step: &mut Recorder<'_>) {
        if step.lr == 0.0 || step.weight.is_empty() {
            return;
        }
        let has_moved = step.clock.counters.step > 1;
        let k = (self.tracking(step), Share { share: self.corrected_lr(step) * flag(has_moved) });
        let [weight, grad] = [step.weight(), step.grad()].map(|it| self.sliced(step, it));
        let [progress, length] = [(); 2].map(|()| step.program.output_sum());
        step.sweep::<Measure>(k, Measured { weight, grad, progress, length, ..step.state() });
    }

    /// The estimate after a step whose first pass gave these totals.
    pub(crate) fn next_estimate(&self, old: Estimate, [progress, length]: [f64; 2]) -> Estimate {
        let d_numerator =
            self.decay_of_sums() * old.d_numerator + old.d * old.d / self.d0 * progress;
        if length == 0.0 || !d_numerator.is_finite() {
            return old;
        }
        let found = (self.d_coef * d_numerator / length).min(MAX_ESTIMATE);
        let d_max = old.d_max.max(found);
        let limit =
            self.growth_rate.filter(|_| old.d != self.d0).map_or(d_max, |rate| rate * old.d);
        Estimate { k: old.k + 1.0, d: d_max.min(limit), d_max, d_numerator }
    }

    fn corrected_lr(&self, step: &Recorder<'_>) -> f64 {
        let weight = |beta| 1.0 - libm::pow(beta, step.clock.estimates[0].k + 1.0);
        let correction = weight(self.betas.1).sqrt() / weight(self.betas.0);
        step.lr * if self.use_bias_correction { correction } else { 1.0 }
    }

    fn tracking(&self, step: &Recorder<'_>) -> Tracking<f64> {
        let (d, is_on) = (step.clock.estimates[0].d, step.lr > 0.0);
        let lr = if self.safeguard_warmup { flag(is_on) } else { self.corrected_lr(step) };
        Tracking {
            l2: self.weight_decay * flag(!self.decouple),
            beta3: if is_on { self.decay_of_sums() } else { 1.0 },
            gain: (lr * d * d / self.d0).min(step.dtype().limits().max),
        }
    }

    /// The elements of the weight or the gradient that the estimate looks at.
    fn sliced(&self, step: &mut Recorder<'_>, whole: Operand) -> Operand {
        let slice = |plane: &View| plane.step_by(self.slice_p);
        match whole {
            _ if self.slice_p == 1 => whole,
            Operand::Array(array) if array.planes().all(View::is_dense) => {
                let second = array.second.as_ref().map(slice);
                Operand::Array(Array { view: slice(&array.view), second, ..array })
            }
            _ => {
                let dtype = step.dtype();
                let copy = step.program.scratch(dtype, step.weight.shape());
                step.program.copy(&copy, whole);
                slice(&copy).into()
            }
        }
    }
}

fields! {
    #[derive(Clone, Copy)]
    pub(crate) struct Tracking { l2, beta3, gain }
    pub(crate) struct Averaging { beta1, rate1, beta2, rate2, eps }
    struct Share { share }

    struct Measured { weight: Read, grad: Gradient, s: Read, p0: Read, progress: Sum, length: Sum }
    struct Tracked { s, weight: Read, grad: Gradient }
    pub(crate) struct Operands { grad: Gradient, exp_avg, exp_avg_sq, s }
}

impl<L: Lane> Tracking<L> {
    /// The gradient with any L2 penalty, and `s` once it has taken that in.
    #[inline(always)]
    fn take_in(&self, weight: L, grad: L, s: L) -> (L, L) {
        let grad = weight.zero_unless(self.l2.is_set()).mul_add(self.l2, grad);
        (grad, -saturate(-saturate(grad.mul_add(self.gain, s * self.beta3))))
    }
}

formulas! {
    fn Measure<L>((tracking, k): (Tracking<L>, Share<L>), x: Measured<L>) {
        let (grad, s) = tracking.take_in(x.weight, x.grad, x.s);
        (x.progress, x.length) = (finite_or_zero(grad * (x.p0 - x.weight) * k.share), s.abs());
    }

    fn Track<L>(tracking: Tracking<L>, x: Tracked<L>) {
        x.s = tracking.take_in(x.weight, x.grad, x.s).1;
    }
}

impl Direction for Prodigy {
    type Coefficients<T> = (Averaging<T>, Tracking<T>);
    type Operands<T> = Operands<T>;

    #[inline(always)]
    fn direction<L: Lane>(
        (k, tracking): &Self::Coefficients<L>,
        weight: L,
        x: &mut Operands<L>,
    ) -> L {
        let grad;
        (grad, x.s) = tracking.take_in(weight, x.grad, x.s);
        x.exp_avg = grad.mul_add(k.rate1, x.exp_avg * k.beta1);
        x.exp_avg_sq = add_square(x.exp_avg_sq * k.beta2, k.rate2, grad);
        x.exp_avg / (x.exp_avg_sq.sqrt() + nonzero(k.eps))
    }
}
