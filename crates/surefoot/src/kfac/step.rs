//! A layer's step: its weight and its bias, in one program.

use surefoot_kernels::program::{Program, View};

use super::factor::{fold, invert, multiply_columns, padded_len};
use super::intake::{Intake, unit_of};
use super::{
    FACTORS, FAILED_BLOCKS, Form, INVERSES, Kfac, OBSERVATIONS, RAISED_DAMPING, Sums, UNIT,
};
use crate::engine::Counters;
use crate::matrix::refresh::is_due;
use crate::matrix::sweeps::{fill, load_gradient, move_weight, multiply};
use crate::rules::prelude::*;

/// A failure multiplies the damping by this, and so each factor's ridge by 10.
const RISE: f64 = 100.0;
/// Each refresh that succeeds takes it this part of the way back down.
const FALL: f64 = 0.5;
/// Damping rises no further, so that a ridge is always finite in `f32`.
const MAX_DAMPING: f64 = 1e50;

/// The weight or the bias of a layer.
pub(crate) struct Member<'s, 'a> {
    pub options: &'s Kfac,
    pub step: &'s mut Step<'a>,
}

/// Gives a layer's weight the scalars that it lacks, or all of them anew if its state is new.
pub(crate) fn start(step: &mut Step<'_>, form: Form) {
    for (name, initial) in form.initial_scalars() {
        if step.clock.fresh || !step.clock.counters.scalars.contains_key(name) {
            step.clock.counters.scalars.insert(name.into(), initial);
        }
    }
}

/// Records the step of a layer that has elements. The tensors of its bias must be bound to the
/// weight's program. Returns how many of that program's first outputs are blocks' statuses, or
/// `None` if the layer has never been observed, and so takes AdamW's step.
pub(crate) fn record<'a>(
    weight: Member<'_, 'a>,
    mut bias: Option<Member<'_, 'a>>,
    form: Form,
    observed: Option<(Sums<'a>, Intake)>,
) -> Option<usize> {
    let Member { options, step } = weight;
    let has_factors = *step.clock.scalar(OBSERVATIONS, 0.0) > 0.0;
    if observed.is_none() && !has_factors {
        options.record(step);
        if let Some(Member { options, step: bias }) = bias {
            step.lend_program(bias, |bias| options.record(bias));
        }
        return None;
    }

    let widths = form.widths(step.weight.shape()).expect("the weight has been validated");
    let joint = Joint { form, widths, padded: FACTORS.map(|it| padded_len(step.view(it).shape())) };
    if has_factors && observed.as_ref().is_some_and(|(_, intake)| intake.observations == 1.0) {
        start_over(step, bias.as_ref().map(|bias| bias.step.view("exp_avg")));
    }
    let statuses = options.update_curvature(step, form.lens(widths), observed);
    let unit = unit_of(*step.clock.scalar(UNIT, 0.0));

    // Runs the same code for the weight and for the bias, each with its part of a joint matrix.
    let mut for_each =
        |step: &mut Step<'a>, matrix: &View, record: &dyn Fn(&Kfac, &mut Step, &View)| {
            record(options, step, &joint.weight(matrix, step.weight.shape()));
            if let Some(Member { options, step: bias }) = &mut bias {
                let column = joint.bias(matrix, bias.weight.shape());
                step.lend_program(bias, |bias| record(options, bias, &column));
            }
        };
    let [average, halfway, direction] = [(); 3].map(|()| joint.scratch(step));
    fill(&mut step.program, &average, 0.0);
    for_each(step, &average, &|options, step, to| options.average_gradient(step, to, unit));

    let [of_inputs, of_outputs] = INVERSES.map(|name| step.view(name));
    let stride = step.clock.rate(options.lr);
    let program = &mut step.program;
    let [from, by_inputs, to] = [&average, &halfway, &direction].map(|it| joint.by_output(it));
    multiply_columns(program, &by_inputs, &from, &of_inputs);
    multiply_columns(program, &to.t(), &by_inputs.t(), &of_outputs);

    let direction = match options.kl_clip {
        None => direction,
        Some(limit) => {
            let clip = trust(program, &direction, &average, stride * stride / limit);
            multiply(program, &halfway, &direction, &clip);
            halfway
        }
    };
    for_each(step, &direction, &Kfac::descend);
    Some(statuses)
}

/// Drops all that came of a first observation that is being replaced. The momentum goes too, since
/// it may be far out of scale with the new factors.
fn start_over(step: &mut Step<'_>, bias_momentum: Option<View>) {
    let slots = INVERSES.into_iter().chain(["exp_avg"]).map(|name| step.view(name));
    for slot in slots.chain(bias_momentum).collect::<Vec<_>>() {
        fill(&mut step.program, &slot, 0.0);
    }
    *step.clock.scalar(RAISED_DAMPING, 0.0) = 0.0;
}

/// Takes in how many blocks of a refresh failed, and returns the damping of the next.
pub(crate) fn conclude(options: &Kfac, counters: &mut Counters, failed: usize) -> f64 {
    let used = options.damping_for(counters);
    let next = if failed > 0 { (used * RISE).min(MAX_DAMPING) } else { used * FALL };
    counters.scalars.insert(FAILED_BLOCKS.into(), failed as f64);
    counters.scalars.insert(RAISED_DAMPING.into(), if next > options.damping { next } else { 0.0 });
    options.damping_for(counters)
}

impl Kfac {
    fn damping_for(&self, counters: &Counters) -> f64 {
        counters.scalars.get(RAISED_DAMPING).map_or(self.damping, |&it| it.max(self.damping))
    }

    /// Takes what was observed into the factors, and inverts those if it is time. Returns the number
    /// of blocks that it inverts.
    fn update_curvature<'a>(
        &self,
        step: &mut Step<'a>,
        lens: [usize; 2],
        observed: Option<(Sums<'a>, Intake)>,
    ) -> usize {
        let [factors, inverses] = [FACTORS, INVERSES].map(|names| names.map(|it| step.view(it)));
        let Step { program, clock, .. } = step;
        let mut is_stale = *clock.scalar(FAILED_BLOCKS, 0.0) > 0.0;
        if let Some((sums, Intake { keep, add, observations, unit })) = observed {
            is_stale |= observations == 1.0 || unit != *clock.scalar(UNIT, 0.0);
            *clock.scalar(OBSERVATIONS, 0.0) = observations;
            *clock.scalar(UNIT, 0.0) = unit;
            for (which, sum) in sums.tensors.into_iter().enumerate() {
                let sum = program.bind(sum);
                fold(program, &factors[which], &sum, keep[which], add[which]);
            }
        }
        let is_due =
            is_due(clock.counters.step, self.precondition_frequency, self.precondition_warmup);
        if !(is_stale || is_due) {
            return 0;
        }
        invert(program, &inverses, &factors, lens, self.damping_for(&clock.counters));
        factors.iter().map(|factor| factor.shape()[0]).sum()
    }

    /// Updates the moments, and writes the corrected average of the gradient, over `unit`.
    fn average_gradient(&self, step: &mut Step<'_>, to: &View, unit: f64) {
        let averaging = Averaging::new((self.momentum, self.adamw_betas.1));
        // A gradient may be far larger than the unit, and the products must not overflow.
        let bound = step.dtype().limits().max.sqrt();
        let k = Measure { divisor: step.clock.filled(self.momentum) * unit, bound };
        load_gradient(step, to);
        step.sweep::<Average>((averaging, k), (step.state(), Averaged { value: to.into() }));
    }

    fn descend(&self, step: &mut Step<'_>, direction: &View) {
        let lr = step.clock.rate(self.lr);
        move_weight(step, 1.0 - lr * self.weight_decay, lr, direction);
    }
}

/// `1 / max(1, sqrt(total))`, where each layer adds `scale * <direction, average>` to the total.
fn trust(program: &mut Program<'_>, direction: &View, average: &View, scale: f64) -> View {
    let (total, clip) = (program.output(&[]), program.scratch(direction.dtype(), &[]));
    let x = Paired { left: direction.into(), right: average.into(), sum: (&total).into() };
    // In `f64`, where the products cannot overflow.
    program.sweep::<Dot>(Dtype::F64, Weight { scale }, x);
    program.sum_over_tensors(&total);
    program.sweep::<Clip>(Dtype::F64, (), Clipped { clip: (&clip).into(), total: total.into() });
    clip
}

/// A matrix in scratch that holds a weight's elements, then the bias's, then the factors' padding.
/// It is stored as the weight is, so that copies between the two are contiguous.
struct Joint {
    form: Form,
    /// The numbers of inputs and outputs.
    widths: [usize; 2],
    padded: [usize; 2],
}

impl Joint {
    fn scratch(&self, step: &mut Step<'_>) -> View {
        let [inputs, outputs] = self.padded;
        let shape = if self.form.transposed { [inputs, outputs] } else { [outputs, inputs] };
        let dtype = step.dtype();
        step.program.scratch(dtype, &shape)
    }

    /// From the stored order to a row for each output, or back.
    fn by_output(&self, matrix: &View) -> View {
        if self.form.transposed { matrix.t() } else { matrix.clone() }
    }

    fn weight(&self, matrix: &View, shape: &[usize]) -> View {
        let [inputs, outputs] = self.widths;
        let part = self.by_output(matrix).narrow(0, 0..outputs).narrow(1, 0..inputs);
        self.by_output(&part).reshape(shape)
    }

    fn bias(&self, matrix: &View, shape: &[usize]) -> View {
        let [inputs, outputs] = self.widths;
        self.by_output(matrix).narrow(0, 0..outputs).narrow(1, inputs..inputs + 1).reshape(shape)
    }
}

fields! {
    struct Measure { divisor, bound }
    struct Weight { scale }

    struct Averaged { value: Moment }
    struct Paired { left: Read, right: Read, sum: Sum }
    struct Clipped { clip: Write, total: Read }
}

formulas! {
    fn Average<L>((averaging, k): (Averaging<L>, Measure<L>), (s, x): (Moments<L>, Averaged<L>)) {
        s.take_in(averaging, x.value);
        x.value = (s.exp_avg / nonzero(k.divisor)).min(k.bound).max(-k.bound);
    }

    fn Dot<L>(k: Weight<L>, x: Paired<L>) {
        x.sum = x.left * k.scale * x.right;
    }

    fn Clip<L>(_: (), x: Clipped<L>) {
        // Only rounding can make the total negative.
        let one = x.total.lit(1.0);
        x.clip = one / one.max(x.total.abs().sqrt());
    }
}
