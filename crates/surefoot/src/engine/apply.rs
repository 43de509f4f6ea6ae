//! Turns a plan into calls of programs, and takes in their results.

use std::mem::take;

use smallvec::SmallVec;
use surefoot_kernels::Result;
use surefoot_kernels::classes::recycle;
use surefoot_kernels::formula::GradientScale;
use surefoot_kernels::program::{Outcome, Program, Run, Runner, View};
use surefoot_kernels::tensor::Buffer;

use super::class::Class;
use super::layers;
use super::plan::{StepPlan, lend_each};
use crate::Report;
use crate::method::{Action, Clock, Recorder};

/// Adds a call for each layer and then for each other parameter, and hands them to `launch`. The
/// parameters of a class share a program, unless their layouts differ or some of their slots are new.
pub(super) fn run(
    plan: &mut StepPlan<'_>,
    runner: &mut Runner,
    (scale, lr_scale): (GradientScale<f64>, f64),
    control: Option<&Buffer>,
    launch: impl FnOnce(Run<'_>) -> Result<Outcome>,
) -> Result<Outcome> {
    layers::agree(plan, scale);
    let StepPlan { classes, params, tensors, layers, priors, next_counters, lent, .. } = plan;
    let (mut each, mut run) = (lend_each(params, tensors, lent), runner.start());
    next_counters.clear();

    for (layer, prior) in layers.iter_mut().zip(priors) {
        let (weight, bias) = (&params[layer.weight], layer.bias.map(|at| &params[at]));
        let tensors = [Some(layer.weight), layer.bias].map(|at| at.map(|at| take(&mut each[at])));
        let sums = layer.sums.iter_mut().flat_map(|sums| &mut sums.tensors);
        // Its coefficients are its own, so no other call may share its key.
        let key = u64::MAX - layer.weight as u64;
        let program =
            run.call(key, tensors.into_iter().flatten().flatten().chain(sums), |program, views| {
                let (mut members, sums) =
                    layers::members(classes, [weight].into_iter().chain(bias), views, lr_scale);
                set_up(program, &classes[weight.class], views, scale);
                members.iter().for_each(|member| program.watch(&member.views[1]));
                let form = classes[weight.class].layer.expect("it is a layer");
                layer.statuses = crate::kfac::record(program, &mut members, form, prior, sums);
                let mut counters = members.into_iter().map(|member| member.clock.counters);
                next_counters.extend(counters.next());
                layer.bias_counters = counters.next().unwrap_or_default();
            });
        run.name([weight].into_iter().chain(bias).map(|param| param.name));
        params[layer.weight].program = program;
    }

    for (param, tensors) in params.iter_mut().zip(&mut each).filter(|(param, _)| !param.is_in_layer)
    {
        let class = &classes[param.class];
        let key =
            (param.class as u64) << 40 | (param.round as u64) << 16 | u64::from(param.new_slots);
        param.program = run.call(key, take(tensors), |program, views| {
            let mut clock = class.clock(param.new_slots, lr_scale);
            program.round = param.round;
            if class.action == Some(Action::Step) {
                program.watch(&views[1]);
            }
            let without_rows = param.is_sparse.then(|| take_rows(program, class, views));
            let views = without_rows.as_deref().unwrap_or(views);
            set_up(program, class, views, scale);
            program.is_controlled = control.is_some();
            record(program, class, &mut clock, views);
            next_counters.push(clock.counters);
        });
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

fn record(program: &mut Program, class: &Class, clock: &mut Clock, views: &[View]) {
    let method = class.applied.method();
    let mut step = Recorder::new(program, method, clock, &class.storage, views);
    if step.clock.is_new && class.action.is_some_and(Action::has_slots_of_step) {
        method.start(&mut step);
    }
    match class.action {
        Some(Action::Step) => {
            for repeat in 0..class.repeats {
                step.clock.counters.step += u64::from(repeat > 0);
                if !step.whole_shape().contains(&0) {
                    method.record(&mut step);
                }
            }
        }
        _ if step.whole_shape().contains(&0) => {}
        None | Some(Action::Allocate) => {}
        Some(Action::Finish) => step.finish_along(&views[1]),
        Some(action) => method.record_action(action, &mut step),
    }
}

/// Gives the parameters of a plan that has run their new counters, and adds to its report.
pub(super) fn commit(plan: &mut StepPlan<'_>, runner: &Runner, report: &mut Report) {
    for param in &mut plan.params {
        param.counters.clone_from(&plan.next_counters[param.program]);
    }
    layers::commit(plan, runner, report);
}
