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

options! {
    /// AdamW that averages its iterates in place of decaying its rate. Evaluate and ship the weights
    /// that [`Optimizer::eval`](crate::Optimizer::eval) swaps in.
    pub struct AdamWScheduleFree {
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
const PARKED: &str = "train_weight";
const EVALUATING: &str = "evaluating";

fn is_evaluating(slots: &SlotList<'_>) -> bool {
    slots.counters.scalars.get(EVALUATING) == Some(&1.0)
}

impl Method for AdamWScheduleFree {
    fn validate(&self) -> Result<()> {
        ensure!(self.betas.0 > 0.0, InvalidOption, "the first beta must be more than 0");
        Ok(())
    }

    fn scalars(&self) -> &'static [(&'static str, f64)] {
        &[("lr_max", 0.0), ("weight_sum", 0.0), (EVALUATING, 0.0)]
    }

    fn slots(&self, slots: &mut SlotList<'_>) -> Result<()> {
        ensure!(
            !is_evaluating(slots),
            InvalidInput,
            "it holds the averaged weights; call train() before a step"
        );
        slots.exact("z", slots.shape);
        slots.moment("exp_avg_sq");
        Ok(())
    }

    fn record(&self, step: &mut Step<'_>) {
        let ((beta1, beta2), clock) = (self.betas, &mut step.clock);
        let lr = clock.rate(self.lr) * (clock.step() / self.warmup_steps as f64).min(1.0);
        let lr_max = clock.scalar("lr_max", 0.0);
        *lr_max = lr_max.max(lr);
        let weight = libm::pow(*lr_max, self.weight_lr_power) * libm::pow(clock.step(), self.r);
        let weight_sum = clock.scalar("weight_sum", 0.0);
        *weight_sum += weight;
        let share = if *weight_sum > 0.0 { weight / *weight_sum } else { 0.0 };
        let k = Coefficients {
            first: flag(clock.fresh),
            beta2,
            rate2: 1.0 - beta2,
            unbias: 1.0 / clock.filled(beta2).sqrt(),
            eps: self.eps,
            l2: self.weight_decay,
            share,
            stride: lr * (1.0 - beta1 * (1.0 - share)),
            lr,
        };
        step.sweep::<Update>(k, (Inputs::of(step), step.state()));
    }

    fn action_slots(&self, action: Action, slots: &mut SlotList<'_>) -> Result<()> {
        match (action, is_evaluating(slots)) {
            (Action::Eval, false) if slots.counters.step > 0 => {
                slots.exact("z", slots.shape);
                slots.push(PARKED, slots.shape, slots.dtype);
            }
            (Action::Train, true) => {
                slots.exact("z", slots.shape);
                slots.push(PARKED, slots.shape, slots.dtype).consumed = true;
            }
            _ => {}
        }
        Ok(())
    }

    fn record_action(&self, action: Action, step: &mut Step<'_>) {
        let (weight, parked) = (step.weight.clone(), step.view(PARKED));
        *step.clock.scalar(EVALUATING, 0.0) = flag(action == Action::Eval);
        if action == Action::Eval {
            step.program.copy(&parked, &weight);
        }
        // `x` goes to the weight alone, so a master copy still holds `y` when the weight returns.
        let x = step.program.scratch(weight.dtype(), weight.shape());
        let points = Points { x: (&x).into(), y: step.as_weight(&parked), z: step.slot("z") };
        step.sweep::<Average>(Reach { reach: 1.0 - 1.0 / self.betas.0 }, points);
        if action == Action::Eval {
            return step.program.copy(weight, x);
        }
        let (weight, x, y) = (weight.into(), x.into(), parked.into());
        step.sweep::<Resume>((), Resumed { weight, z: step.slot("z"), x, y });
    }
}

fields! {
    struct Coefficients { first, beta2, rate2, unbias, eps, l2, share, stride, lr }
    struct State { z: Update, exp_avg_sq }
    struct Reach { reach }
    struct Points { x: Write, y: Read, z: Read }
    struct Resumed { weight: Update, z: Update, x: Read, y: Read }
}

formulas! {
    fn Update<L>(k: Coefficients<L>, (x, s): (Inputs<L>, State<L>)) {
        let (y, z) = (x.weight, L::select(k.first.is_set(), x.weight, s.z));
        s.exp_avg_sq = add_square(s.exp_avg_sq * k.beta2, k.rate2, x.grad);
        let direction = y.mul_add(k.l2, x.grad / denominator(s.exp_avg_sq, k.unbias, k.eps));
        x.weight = direction.mul_add(-k.stride, y.lerp(z, k.share));
        s.z = direction.mul_add(-k.lr, z);
    }

    fn Average<L>(k: Reach<L>, points: Points<L>) {
        points.x = points.y.lerp(points.z, k.reach);
    }

    fn Resume<L>(_: (), it: Resumed<L>) {
        let is_unchanged = it.weight.eq(it.x);
        it.z = L::select(is_unchanged, it.z, it.weight);
        it.weight = L::select(is_unchanged, it.y, it.weight);
    }
}
