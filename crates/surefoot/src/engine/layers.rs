//! K-FAC's part in a step. A layer is two tasks with one program, and brings sums that are no state.

use std::ops::Range;

use surefoot_kernels::float_mode::DefaultFloatMode;
use surefoot_kernels::formula::GradientScale;
use surefoot_kernels::program::Program;
use surefoot_kernels::{Result, ensure};

use super::{Action, Counters, Engine, LayerTask, Observation, Task, bind, program_for};
use crate::kfac::{self, FACTORS, Member, Prior, Traces};
use crate::{Algorithm, GradStats, Kfac, Report, Tensor};

impl Engine {
    /// Adds an observation to a layer's two sums, or for the first of a step overwrites them.
    pub fn observe<'a>(
        &mut self,
        sums: [Tensor<'a>; 2],
        observation: Observation<'a>,
        is_first: bool,
    ) -> Result<()> {
        let _mode = DefaultFloatMode::enter();
        self.runner.run(observation.record(sums, is_first)?).map(drop)
    }

    /// Finds the traces of the layers that have sums, with one read-back. Returns statistics that
    /// name those whose sums are not finite, if there are any.
    pub(super) fn measure_layers(&mut self, tasks: &mut [Task<'_>]) -> Result<Option<GradStats>> {
        let stacks = tasks.iter().filter_map(|task| {
            let sums = &task.layer.as_ref()?.sums.as_ref()?.tensors;
            let factors = FACTORS.map(|name| {
                let slot = task.slots.iter().find(|slot| slot.spec.name == name);
                &slot.expect("a layer lists its factors").tensor
            });
            Some(sums.iter().chain(factors))
        });
        let programs: Vec<_> = stacks.flatten().map(|stack| kfac::trace(stack.share())).collect();
        if programs.is_empty() {
            return Ok(None);
        }
        let traces = self.runner.run(programs)?.outputs;

        let observed = tasks.iter_mut().filter_map(|task| {
            Some((task.name, task.layer.as_mut().filter(|layer| layer.sums.is_some())?))
        });
        let mut spoilt = Vec::new();
        for ((name, layer), &[a, s, held_a, held_s]) in observed.zip(traces.as_chunks().0) {
            layer.traces = Traces { sums: [a, s], factors: [held_a, held_s] };
            // Every number that was observed has its square on a diagonal.
            if !(a.is_finite() && s.is_finite()) {
                spoilt.push(name.to_owned());
            }
        }
        Ok((!spoilt.is_empty()).then(|| GradStats::default().with_nonfinite(spoilt)))
    }
}

pub(super) fn validate(tasks: &[Task<'_>], action: Action) -> Result<()> {
    let mut biases = Vec::new();
    for (task, layer) in tasks.iter().filter_map(|task| Some((task, task.layer.as_ref()?))) {
        assert!(action.has_slots_of_step(), "only a step has layers");
        kfac::check_layer(task, layer, layer.bias.map(|position| &tasks[position]))?;
        biases.extend(layer.bias);
    }
    biases.sort_unstable();
    ensure!(biases.is_sorted_by(|a, b| a < b), InvalidInput, "two layers have the same bias");
    Ok(())
}

/// The tasks of one layer.
pub(super) struct Layer<'a> {
    weight: Task<'a>,
    bias: Option<Task<'a>>,
    parts: LayerTask<'a>,
}

/// Takes out the tasks of the layers that have elements.
pub(super) fn take<'a>(tasks: &mut Vec<Task<'a>>) -> Vec<Layer<'a>> {
    let is_layer = |task: &Task<'_>| task.layer.is_some() && !task.weight.shape().contains(&0);
    if !tasks.iter().any(is_layer) {
        return Vec::new();
    }
    let (mut rest, mut layers): (Vec<_>, _) = (tasks.drain(..).map(Some).collect(), Vec::new());
    for position in 0..rest.len() {
        let Some(mut weight) = rest[position].take_if(|task| is_layer(task)) else { continue };
        let parts = *weight.layer.take().expect("it is a layer");
        layers.push(Layer { weight, bias: parts.bias.and_then(|at| rest[at].take()), parts });
    }
    tasks.extend(rest.into_iter().flatten());
    layers
}

/// A layer whose step has been recorded.
pub(super) struct Recorded<'a> {
    name: &'a str,
    options: &'a Kfac,
    /// The counters of the weight and then of the bias, each with their new values.
    commits: Vec<(&'a mut Counters, Counters)>,
    /// Where the statuses of its inverses are among the outputs, unless it was never observed.
    statuses: Option<Range<usize>>,
}

/// Returns the layers' programs too, which must be the first of the run.
pub(super) fn record<'a>(
    layers: Vec<Layer<'a>>,
    scale: GradientScale<f64>,
    lr_scale: f64,
) -> (Vec<Program<'a>>, Vec<Recorded<'a>>) {
    let options_of = |algorithm: &'a Algorithm| algorithm.as_kfac().expect("it has been validated");
    let start = |Layer { weight, bias, parts }: Layer<'a>| {
        let (name, options) = (weight.name, options_of(weight.algorithm));
        let mut program = program_for(&weight, Action::Step, scale);
        let bias = bias.map(|task| {
            let (options, idle) =
                (options_of(task.algorithm), program_for(&task, Action::Step, scale));
            let shared = std::mem::replace(&mut program, idle);
            let (mut step, counters) = bind(shared, task, Action::Step, lr_scale);
            std::mem::swap(&mut step.program, &mut program);
            (options, step, counters)
        });
        let (mut step, counters) = bind(program, weight, Action::Step, lr_scale);
        kfac::start(&mut step, parts.form);
        let observed = parts.sums.as_ref().map(|sums| (parts.traces, sums.multipliers(scale)));
        let prior = Prior::new(options, &step.clock.counters, observed);
        (prior, (name, (options, step, counters), bias, parts))
    };
    // The layers share a unit, so all are looked at before any is recorded.
    let (priors, layers): (Vec<_>, Vec<_>) = layers.into_iter().map(start).unzip();
    let mut outputs = 0;
    let recorded = layers.into_iter().zip(kfac::intakes(priors)).map(|(layer, intake)| {
        let (name, (options, mut step, counters), mut bias, parts) = layer;
        let statuses = kfac::record(
            Member { options, step: &mut step },
            bias.as_mut().map(|(options, step, _)| Member { options, step }),
            parts.form,
            parts.sums.zip(intake),
        );
        let statuses = statuses.map(|count| outputs..outputs + count);
        outputs += step.program.output_count();
        let mut commits = vec![(counters, step.clock.counters)];
        commits.extend(bias.map(|(_, step, counters)| (counters, step.clock.counters)));
        (step.program, Recorded { name, options, commits, statuses })
    });
    recorded.unzip()
}

impl Recorded<'_> {
    /// Keeps the new counters of a step that has run, and adds to its report.
    pub fn commit(mut self, outputs: &[f64], report: &mut Report) {
        match self.statuses.map(|range| &outputs[range]) {
            None => report.unobserved.push(self.name.to_owned()),
            Some([]) => {}
            Some(statuses) => {
                let failed = statuses.iter().filter(|&&status| status != 0.0).count();
                let damping = kfac::conclude(self.options, &mut self.commits[0].1, failed);
                report.fallbacks += failed;
                report.raised_damping.extend((failed > 0).then(|| (self.name.to_owned(), damping)));
            }
        }
        self.commits.into_iter().for_each(|(counters, next)| *counters = next);
    }
}
