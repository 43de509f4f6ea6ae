//! A layer's step: its weight and its bias, in one program.

use surefoot_kernels::binned::Terms;
use surefoot_kernels::program::{Over, Program, View};

use super::averaging::{FactorUpdate, Prior, unit_of};
use super::factor::{fold, invert, multiply_columns, padded_len, trace};
use super::layer::Form;
use super::{FACTORS, FAILED_BLOCKS, INVERSES, Kfac, OBSERVATIONS, RAISED_DAMPING, UNIT};
use crate::matrix::refresh::is_due;
use crate::matrix::sweeps::{fill, load_gradient, multiply};
use crate::method::Storage;
use crate::rules::prelude::*;

/// A failure multiplies the damping by this, and so each factor's ridge by 10.
const RISE: f64 = 100.0;
/// Each refresh that succeeds takes it this part of the way back down.
const FALL: f64 = 0.5;
/// Damping rises no further, so that a ridge is always finite in `f32`.
const MAX_DAMPING: f64 = 1e50;

/// The weight or the bias of a layer: what its [`Recorder`] is made of, but for the shared program.
pub(crate) struct Member<'a> {
    pub options: &'a Kfac,
    pub clock: Clock,
    pub storage: &'a Storage,
    pub views: &'a [View],
}

impl Member<'_> {
    fn recorder<'s>(&'s mut self, program: &'s mut Program) -> Recorder<'s> {
        Recorder::new(program, self.options, &mut self.clock, self.storage, self.views)
    }
}

/// Records a program whose outputs are four sums: the traces of a layer's sums and of its factors.
pub(crate) fn record_traces(program: &mut Program, weight: &mut Member<'_>, sums: &[View]) {
    let step = weight.recorder(program);
    for stack in sums.iter().chain(FACTORS.map(|name| step.view(name))) {
        let sum = step.program.output_sum();
        trace(step.program, sum, stack, 1.0);
    }
}

/// Records the step of a layer that has elements. `members` are its weight and then any bias.
///
/// Returns how many of the program's first outputs are blocks' statuses, or `None` if the layer
/// has never been observed, and so takes AdamW's step.
pub(crate) fn record(
    program: &mut Program,
    members: &mut [Member<'_>],
    form: Form,
    prior: &Prior,
    sums: &[View],
) -> Option<usize> {
    let (options, update) = (members[0].options, prior.factor_update());
    let has_factors = *members[0].clock.scalar(OBSERVATIONS) > 0.0;
    if update.is_none() && !has_factors {
        for Member { options, clock, storage, views } in members {
            let adamw = options.fallback();
            adamw.record(&mut Recorder::new(program, &adamw, clock, storage, views));
        }
        return None;
    }
    if has_factors && update.as_ref().is_some_and(|update| update.observations == 1.0) {
        start_over(program, members);
    }

    let mut step = members[0].recorder(program);
    let widths = form.widths(step.weight.shape()).expect("the weight has been validated");
    let joint = Joint { form, widths, padded: FACTORS.map(|it| padded_len(step.view(it).shape())) };
    let statuses = options.update_curvature(&mut step, form.lens(widths), update, sums);
    let [average, halfway, direction] = [(); 3].map(|()| joint.scratch(&mut step));
    let [of_inputs, of_outputs] = INVERSES.map(|name| step.view(name).clone());
    let (unit, lr) = (unit_of(*step.clock.scalar(UNIT)), step.lr);

    fill(program, &average, 0.0);
    for (member, part) in members.iter_mut().zip([Joint::weight, Joint::bias]) {
        let (options, to) = (member.options, part(&joint, &average, member.views[0].shape()));
        options.average_gradient(&mut member.recorder(program), &to, unit);
    }
    let [from, by_inputs, to] = [&average, &halfway, &direction].map(|it| joint.by_output(it));
    multiply_columns(program, &by_inputs, &from, &of_inputs);
    multiply_columns(program, &to.t(), &by_inputs.t(), &of_outputs);

    let direction = match options.kl_clip {
        None => direction,
        Some(limit) => {
            let clip = trust(program, &direction, &average, lr * lr / limit);
            multiply(program, &halfway, &direction, &clip);
            halfway
        }
    };
    for (member, part) in members.iter_mut().zip([Joint::weight, Joint::bias]) {
        let own = part(&joint, &direction, member.views[0].shape());
        member.recorder(program).finish_along(&own);
    }
    Some(statuses)
}

/// Drops all that came of a first observation that is being replaced. The momentum goes too, since
/// it may be far out of scale with the new factors.
fn start_over(program: &mut Program, members: &mut [Member<'_>]) {
    for (member, inverses) in members.iter_mut().zip([&INVERSES[..], &[]]) {
        let step = member.recorder(program);
        for name in inverses.iter().chain(&["exp_avg"]) {
            fill(step.program, step.view(name), 0.0);
        }
    }
    *members[0].clock.scalar(RAISED_DAMPING) = 0.0;
}

/// Takes in how many blocks of a refresh failed, and returns the damping of the next.
pub(crate) fn conclude(options: &Kfac, counters: &mut Counters, failed: usize) -> f64 {
    let used = options.damping_for(counters);
    let next = if failed > 0 { (used * RISE).min(MAX_DAMPING) } else { used * FALL };
    *counters.scalars.entry(FAILED_BLOCKS, 0.0) = failed as f64;
    *counters.scalars.entry(RAISED_DAMPING, 0.0) = if next > options.damping { next } else { 0.0 };
    options.damping_for(counters)
}

impl Kfac {
    fn damping_for(&self, counters: &Counters) -> f64 {
        counters.scalars.get(RAISED_DAMPING).map_or(self.damping, |it| it.max(self.damping))
    }

    /// Takes what was observed into the factors, and inverts those if it is time. Returns the number
    /// of blocks that it inverts.
    fn update_curvature(
        &self,
        step: &mut Recorder<'_>,
        lens: [usize; 2],
        update: Option<FactorUpdate>,
        sums: &[View],
    ) -> usize {
        let [factors, inverses] = [FACTORS, INVERSES].map(|names| names.map(|it| step.view(it)));
        let Recorder { program, clock, .. } = step;
        let mut is_stale = *clock.scalar(FAILED_BLOCKS) > 0.0;
        if let Some(FactorUpdate { keep, add, observations, unit }) = update {
            is_stale |= observations == 1.0 || unit != *clock.scalar(UNIT);
            *clock.scalar(OBSERVATIONS) = observations;
            *clock.scalar(UNIT) = unit;
            (0..2).for_each(|which| {
                fold(program, factors[which], &sums[which], keep[which], add[which])
            });
        }
        let is_due =
            is_due(clock.counters.step, self.precondition_frequency, self.precondition_warmup);
        if !(is_stale || is_due) {
            return 0;
        }
        invert(program, inverses, factors, lens, self.damping_for(&clock.counters));
        factors.iter().map(|factor| factor.shape()[0]).sum()
    }

    /// Updates the moments, and writes the corrected average of the gradient, over `unit`.
    fn average_gradient(&self, step: &mut Recorder<'_>, to: &View, unit: f64) {
        let adam = AdamCoefficients::new((self.momentum, self.adamw_betas.1), 0.0, step.clock);
        // A gradient may be far larger than the unit, and the products must not overflow.
        let bound = step.dtype().limits().max.sqrt();
        let k = Measure { divisor: step.clock.bias_correction(self.momentum) * unit, bound };
        load_gradient(step, to);
        step.sweep::<Average>((adam, k), (step.state(), Averaged { value: to.into() }));
    }
}

/// `1 / max(1, sqrt(total))`, where each layer adds `scale * <direction, average>` to the total.
fn trust(program: &mut Program, direction: &View, average: &View, scale: f64) -> View {
    let (total, clip) = (program.output_sum(), program.scratch(direction.dtype(), &[]));
    let x = Paired { left: direction.into(), right: average.into(), sum: total.clone() };
    // In `f64`, where the products cannot overflow.
    program.sweep::<Dot>(Dtype::F64, Weight { scale }, x);
    program.all_reduce(std::slice::from_ref(&total), Terms::Values, Over::Calls);
    program.sweep::<Clip>(Dtype::F64, (), Clipped { clip: (&clip).into(), total });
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
    fn scratch(&self, step: &mut Recorder<'_>) -> View {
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
    fn Average<L>((adam, k): (AdamCoefficients<L>, Measure<L>), (s, x): (Moments<L>, Averaged<L>)) {
        s.take_in(adam, x.value);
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
