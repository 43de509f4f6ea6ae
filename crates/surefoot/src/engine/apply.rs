//! Turns a plan into calls of programs, and takes in their results.

use std::mem::take;

use smallvec::SmallVec;
use surefoot_kernels::Result;
use surefoot_kernels::binned::{BinnedSum, Terms};
use surefoot_kernels::classes::recycle;
use surefoot_kernels::fields::Role;
use surefoot_kernels::formula::GradientScale;
use surefoot_kernels::program::{Outcome, Program, Run, Runner, View};
use surefoot_kernels::tensor::Buffer;

use super::class::Class;
use super::layers;
use super::plan::{Parameter, StepPlan, lend_each};
use crate::estimate::Estimate;
use crate::method::{Action, Clock, MonitoredSums, Recorder};
use crate::{Report, TensorNorms};

/// What is the same for all parameters of one run.
#[derive(Clone, Copy)]
pub(super) struct Shared {
    pub scale: GradientScale<f64>,
    pub lr_scale: f64,
    /// Prodigy's, before and after the step.
    pub estimates: [Estimate; 2],
    pub monitored: Option<MonitoredSums>,
}

impl Shared {
    /// The key of a parameter's program. Those of a class share one, unless their layouts differ or
    /// some of their slots are new.
    pub fn key(param: &Parameter<'_>) -> u64 {
        (param.class as u64) << 40 | (param.round as u64) << 16 | u64::from(param.new_slots)
    }

    /// Readies a program for a parameter that is in no layer, and has `record` fill it.
    pub fn record(
        &self,
        program: &mut Program,
        (class, param): (&Class, &Parameter<'_>),
        views: &[View],
        record: impl FnOnce(&mut Recorder<'_>),
    ) -> Clock {
        let Self { estimates, monitored, .. } = *self;
        let mut clock =
            Clock { estimates, monitored, ..class.clock(param.new_slots, self.lr_scale) };
        let without_rows = param.is_sparse.then(|| take_rows(program, class, views));
        let views = without_rows.as_deref().unwrap_or(views);
        set_up(program, class, views, self.scale);
        record(&mut Recorder::new(
            program,
            class.applied.method(),
            &mut clock,
            &class.storage,
            views,
        ));
        clock
    }
}

/// Adds a call for each layer and then for each other parameter, and hands them to `launch`.
pub(super) fn run(
    plan: &mut StepPlan<'_>,
    runner: &mut Runner,
    shared: &Shared,
    control: Option<&Buffer>,
    launch: impl FnOnce(Run<'_>) -> Result<Outcome>,
) -> Result<Outcome> {
    layers::agree(plan, shared.scale);
    let StepPlan { classes, params, tensors, layers, priors, clocks, lent, .. } = plan;
    let (mut each, mut run) = (lend_each(params, tensors, lent), runner.start());
    let layer_count = layers.len();
    clocks.clear();

    for (call, (layer, prior)) in layers.iter_mut().zip(priors).enumerate() {
        let positions = [Some(layer.weight), layer.bias].into_iter().flatten();
        for (index, at) in positions.enumerate() {
            (params[at].clock, params[at].call) = (clocks.len() + index, call);
        }
        let (weight, bias) = (&params[layer.weight], layer.bias.map(|at| &params[at]));
        let tensors = [Some(layer.weight), layer.bias].map(|at| at.map(|at| take(&mut each[at])));
        let sums = layer.sums.iter_mut().flat_map(|sums| &mut sums.tensors);
        // Its coefficients are its own, so no other call may share its key.
        let key = u64::MAX - layer.weight as u64;
        run.call(key, tensors.into_iter().flatten().flatten().chain(sums), |program, views| {
            let (mut members, sums) =
                layers::members(classes, [weight].into_iter().chain(bias), views, shared.lr_scale);
            set_up(program, &classes[weight.class], views, shared.scale);
            for member in &mut members {
                program.watch(&member.views[1]);
                member.clock.monitored = shared.monitored;
            }
            let form = classes[weight.class].layer.expect("it is a layer");
            layer.statuses = crate::kfac::record(program, &mut members, form, prior, sums);
            clocks.extend(members.into_iter().map(|member| member.clock));
        });
        run.name([weight].into_iter().chain(bias).map(|param| param.name));
    }

    let biases = clocks.len() - layer_count;
    let others = params.iter_mut().zip(&mut each).filter(|(param, _)| !param.is_in_layer);
    for (call, (param, tensors)) in (layer_count..).zip(others) {
        let class = &classes[param.class];
        let program = run.call(Shared::key(param), take(tensors), |program, views| {
            program.round = param.round;
            if class.action == Some(Action::Step) {
                program.watch(&views[1]);
            }
            clocks.push(shared.record(program, (class, param), views, |step| {
                step.program.is_controlled = control.is_some();
                record(step, class);
            }));
        });
        (param.clock, param.call) = (program + biases, call);
        if class.action == Some(Action::Step) {
            run.name([param.name].into_iter());
        }
    }
    *lent = recycle(&mut each);
    control.inspect(|control| run.control(control));
    launch(run)
}

/// Tells a program how to scale gradients and draw random numbers.
fn set_up(program: &mut Program, class: &Class, views: &[View], scale: GradientScale<f64>) {
    let climbs = class.action == Some(Action::Step) && class.applied.method().common().maximize;
    program.scale = GradientScale { clip: if climbs { -scale.clip } else { scale.clip }, ..scale };
    program.is_salted = class.counters.stream == 0;
    program.numbering = class.storage.shard.as_ref().map(|shard| shard.numbering(views[0].shape()));
}

/// Has a program cover only the rows of a sparse gradient, or else gives it the dense form. Returns
/// the views but for the last, which numbers the rows.
fn take_rows(program: &mut Program, class: &Class, views: &[View]) -> SmallVec<[View; 6]> {
    let mut views = SmallVec::<[View; 6]>::from(views);
    program.rows = views.pop();
    if class.action != Some(Action::Step) || !class.applied.method().updates_rows() {
        views[1] = program.densify(&views[1], views[0].shape());
    }
    views
}

fn record(step: &mut Recorder<'_>, class: &Class) {
    let (method, is_empty) = (class.applied.method(), step.whole_shape().contains(&0));
    if step.clock.is_new && class.action.is_some_and(Action::has_slots_of_step) {
        method.start(step);
    }
    match class.action {
        Some(Action::Step) => {
            if class.applied.as_prodigy().is_some() {
                step.clock.estimates[1].write(&mut step.clock.counters);
            }
            let lr = step.lr;
            for repeat in 0..class.repeats {
                step.clock.counters.step += u64::from(repeat > 0);
                step.lr = lr;
                if !is_empty {
                    method.record(step);
                }
            }
        }
        Some(action) if action.is_swap() => {
            step.begin_swap(action);
            match class.storage.average {
                _ if is_empty => {}
                None if method.has_own_average() => method.record_action(action, step),
                _ => step.swap_average(action),
            }
        }
        None => {}
        _ if is_empty => {}
        Some(Action::Allocate) if step.clock.is_average_new => step.update_average(),
        Some(Action::Allocate) => {}
        Some(Action::Finish) => step.finish_along(step.grad.expect("it is given a direction")),
        Some(action) => method.record_action(action, step),
    }
}

/// Gives the parameters of a plan that has run their new counters, and adds to its report.
pub(super) fn commit(
    plan: &mut StepPlan<'_>,
    runner: &Runner,
    shared: &Shared,
    report: &mut Report,
) {
    for param in &mut plan.params {
        let Clock { counters, monitored, dtype, .. } = &plan.clocks[param.clock];
        param.counters.clone_from(counters);
        let Some(sums) = monitored else { continue };
        let norm = |start: usize| {
            let stored = runner.outputs(param.call)[start..].first_chunk().expect("a sum");
            let sum = BinnedSum::load(Terms::of(Role::SumOfSquares, *dtype), stored);
            if sum.is_finite() { sum.root() } else { f64::INFINITY }
        };
        let [clipped, weight_norm, update_norm] =
            [sums.gradient, sums.weight, sums.update].map(|it| it.map_or(0.0, norm));
        let grad_norm = if clipped > 0.0 { clipped / shared.scale.clip } else { 0.0 };
        report.monitored.push(TensorNorms {
            name: param.name.into(),
            grad_norm,
            weight_norm,
            update_norm,
        });
    }
    layers::commit(plan, runner, report);
}
