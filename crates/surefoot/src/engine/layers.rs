//! Hands a plan's K-FAC layers to [`kfac`], before their step and after it.

use std::mem::take;

use smallvec::SmallVec;
use surefoot_kernels::Result;
use surefoot_kernels::binned::StoredSum;
use surefoot_kernels::classes::recycle;
use surefoot_kernels::formula::GradientScale;
use surefoot_kernels::program::{Runner, View};

use super::class::Class;
use super::plan::{Parameter, StepPlan, lend_each};
use crate::kfac::{self, Member, Prior};
use crate::{GradStats, Kfac, Report};

fn options(class: &Class) -> &Kfac {
    class.algorithm.as_kfac().expect("the layer has been checked")
}

/// Shares out a program's views among a layer's weight and bias. The rest are the layer's sums.
pub(super) fn members<'a>(
    classes: &'a [Class],
    params: impl Iterator<Item = &'a Parameter<'a>>,
    mut views: &'a [View],
    lr_scale: f64,
) -> (SmallVec<[Member<'a>; 2]>, &'a [View]) {
    let members = params.map(|param| {
        let (class, views) = (&classes[param.class], views.split_off(..param.tensors.len()));
        let (options, clock) = (options(class), class.clock(param.new_slots, lr_scale));
        Member {
            options,
            clock,
            storage: &class.storage,
            views: views.expect("a view for each tensor"),
        }
    });
    (members.collect(), views)
}

/// Finds the traces of the layers that have sums, with one read-back. Returns statistics that name
/// those whose sums are not finite, if there are any.
pub(super) fn measure(plan: &mut StepPlan<'_>, runner: &mut Runner) -> Result<Option<GradStats>> {
    let StepPlan { classes, params, tensors, layers, lent, .. } = plan;
    if layers.iter().all(|layer| layer.sums.is_none()) {
        return Ok(None);
    }
    let (mut each, mut run) = (lend_each(params, tensors, lent), runner.start());
    for layer in layers.iter_mut() {
        let (Some(sums), weight) = (&mut layer.sums, &params[layer.weight]) else { continue };
        let tensors = take(&mut each[layer.weight]).iter_mut().chain(&mut sums.tensors);
        run.call(weight.class as u64, tensors, |program, views| {
            let (mut members, sums) = members(classes, [weight].into_iter(), views, 1.0);
            kfac::record_traces(program, &mut members[0], sums);
        });
    }
    *lent = recycle(&mut each);
    run.execute()?;

    let mut nonfinite = Vec::new();
    for (call, layer) in layers.iter_mut().filter(|layer| layer.sums.is_some()).enumerate() {
        let sums: &[StoredSum] = runner.outputs(call).as_chunks().0;
        layer.traces = std::array::from_fn(|which| sums[which][0]);
        // Every number that was observed has its square on a diagonal.
        if !layer.traces[..2].iter().all(|trace| trace.is_finite()) {
            nonfinite.push(params[layer.weight].name.to_owned());
        }
    }
    Ok((!nonfinite.is_empty()).then(|| GradStats::default().with_nonfinite(nonfinite)))
}

/// The layers share a unit, so all are looked at before any is recorded.
pub(super) fn agree(plan: &mut StepPlan<'_>, scale: GradientScale<f64>) {
    plan.priors.clear();
    plan.priors.extend(plan.layers.iter().map(|layer| {
        let Parameter { class, new_slots, .. } = plan.params[layer.weight];
        let class = &plan.classes[class];
        let observed = layer.sums.as_ref().map(|sums| (layer.traces, sums.multipliers(scale)));
        Prior::new(options(class), &class.clock(new_slots, 1.0).counters, observed)
    }));
    kfac::agree_on_unit(&mut plan.priors);
}

/// Takes in how the layers' inverses came out. They were the first calls of the run.
pub(super) fn commit(plan: &mut StepPlan<'_>, runner: &Runner, report: &mut Report) {
    for (call, layer) in plan.layers.iter().enumerate() {
        let Parameter { name, class, ref mut counters, .. } = plan.params[layer.weight];
        match layer.statuses.map(|count| &runner.outputs(call)[..count]) {
            None => report.unobserved.push(name.to_owned()),
            Some([]) => {}
            Some(statuses) => {
                let failed = statuses.iter().filter(|&&status| status != 0.0).count();
                let damping = kfac::conclude(options(&plan.classes[class]), counters, failed);
                report.fallbacks += failed;
                report.raised_damping.extend((failed > 0).then(|| (name.to_owned(), damping)));
            }
        }
    }
}
