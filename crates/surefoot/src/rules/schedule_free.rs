//! Schedule-Free AdamW (Defazio et al. 2024).
//!
//! ```text
//! u = g / (sqrt(v^) + eps) + weight_decay * y        the gradient is taken at y
//! z = z - lr * u
//! x = (1 - c) * x + c * z                            c is this step's share of the average
//! y = (1 - beta1) * z + beta1 * x
//! ```
//!
//! The weight holds `y` and a slot holds `z`, from which `x` follows. Going from `y` to `x` and back
//! would round twice, so while `x` is being evaluated, `y` is parked in a slot of its own. An
//! element that the caller changes meanwhile starts again, with `x`, `y` and `z` at its new value.
//! Since `z` is a weight and not a moment, it keeps its precision under `bf16` state.

use super::prelude::*;
use crate::state::{EVALUATING, PARKED};

options! {
    /// AdamW that averages its iterates in place of decaying its rate (Defazio et al. 2024).
    ///
    /// Call [`eval`](crate::Optimizer::eval) before you evaluate or ship the weights, and
    /// [`train`](crate::Optimizer::train) before the next step.
    pub struct AdamWScheduleFree
        as "AdamWScheduleFree(lr, betas, eps, weight_decay, warmup_steps, r, weight_lr_power)"
    {
        /// The learning rate, usually 1 to 10 times that of AdamW under a schedule.
        lr: f64 = 2.5e-3, RATE;
        /// The average's share in the point where gradients are taken, and the square's decay rate.
        betas: (f64, f64) = (0.9, 0.999), DECAY;
        /// Added to the denominator.
        eps: f64 = 1e-8, NON_NEGATIVE;
        /// Each step shrinks the weight by this times the learning rate.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
        /// The steps over which the rate rises linearly.
        warmup_steps: u64 = 0;
        /// Step `t` enters the average in proportion to `t` to this power.
        r: f64 = 0.0, POWER;
        /// And in proportion to the largest rate so far to this power.
        weight_lr_power: f64 = 2.0, POWER;
    }
}

/// Low enough that the average's weights cannot overflow.
const POWER: Range = Range { description: "from 0 to 4", contains: |x| (0.0..=4.0).contains(&x) };

impl Method for AdamWScheduleFree {
    fn validate(&self) -> Result<()> {
        ensure!(self.betas.0 > 0.0, InvalidOption, "the first beta must be more than 0");
        Ok(())
    }

    fn has_decoupled_decay(&self) -> bool {
        false
    }

    fn scalars(&self) -> &'static [(&'static str, f64)] {
        &[("lr_max", 0.0), ("weight_sum", 0.0), (EVALUATING, 0.0)]
    }

    fn has_own_average(&self) -> bool {
        true
    }

    fn slots(&self, slots: &mut SlotList<'_>) {
        slots.exact("z", slots.shape);
        if slots.action.has_slots_of_step() {
            slots.moment("exp_avg_sq");
        }
    }

    fn record(&self, step: &mut Recorder<'_>) {
        let clock = &mut *step.clock;
        let lr = step.lr * (clock.step() / self.warmup_steps as f64).min(1.0);
        let lr_max = clock.scalar("lr_max");
        *lr_max = lr_max.max(lr);
        let weight = libm::pow(*lr_max, self.weight_lr_power) * libm::pow(clock.step(), self.r);
        let weight_sum = clock.scalar("weight_sum");
        *weight_sum += weight;
        let share = if *weight_sum > 0.0 { weight / *weight_sum } else { 0.0 };
        let (first, lr_of_y) = (flag(clock.is_first), lr * (1.0 - self.betas.0 * (1.0 - share)));
        let k = Coefficients { first, l2: self.weight_decay, share, lr_of_y, lr };
        let adam = AdamCoefficients::new(self.betas, self.eps, clock);
        step.update::<Self>((k, adam), Operands { grad: step.grad(), ..step.state() });
    }

    fn record_action(&self, action: Action, step: &mut Recorder<'_>) {
        let (weight, parked) = (step.weight, step.view(PARKED));
        // `x` goes to the weight alone, so a master copy still holds `y` when the weight returns.
        let x = step.program.scratch(weight.dtype(), weight.shape());
        let points = Points { x: (&x).into(), y: step.as_weight(parked), z: step.slot("z") };
        step.sweep::<Average>(Share { share: 1.0 - 1.0 / self.betas.0 }, points);
        if action == Action::Eval {
            return step.program.copy(weight, x);
        }
        let (weight, x, y) = (weight.into(), x.into(), parked.into());
        step.sweep::<Resume>((), Resumed { weight, z: step.slot("z"), x, y });
    }
}

fields! {
    pub(crate) struct Coefficients { first, l2, share, lr_of_y, lr }
    pub(crate) struct Operands { grad: Gradient, z: Update, exp_avg_sq }
    struct Share { share }
    struct Points { x: Write, y: Read, z: Read }
    struct Resumed { weight: Update, z: Update, x: Read, y: Read }
}

impl Update for AdamWScheduleFree {
    type Coefficients<T> = (Coefficients<T>, AdamCoefficients<T>);
    type Operands<T> = Operands<T>;

    #[inline(always)]
    fn new_weight<L: Lane>((k, adam): &Self::Coefficients<L>, y: L, x: &mut Operands<L>) -> L {
        let z = L::select(k.first.is_set(), y, x.z);
        x.exp_avg_sq = add_square(x.exp_avg_sq * adam.beta2, adam.rate2, x.grad);
        let direction = y.mul_add(k.l2, adam.divide(x.grad, x.exp_avg_sq));
        x.z = direction.mul_add(-k.lr, z);
        direction.mul_add(-k.lr_of_y, y.lerp(z, k.share))
    }
}

formulas! {
    fn Average<L>(k: Share<L>, points: Points<L>) {
        points.x = points.y.lerp(points.z, k.share);
    }

    fn Resume<L>(_: (), it: Resumed<L>) {
        let is_unchanged = it.weight.eq(it.x);
        it.z = L::select(is_unchanged, it.z, it.weight);
        it.weight = L::select(is_unchanged, it.y, it.weight);
    }
}
