//! K-FAC's part in a step. A layer is two tasks with one program, and brings sums that are no state.

use std::ops::Range;

use surefoot_kernels::formula::GradientScale;
use surefoot_kernels::program::Program;
use surefoot_kernels::{Result, ensure};

use super::{Action, Counters, Engine, LayerTask, Observation, Task, bind, program_for};
use crate::kfac::{self, Member};
use crate::{Algorithm, GradStats, Kfac, Report, Tensor};

impl Engine {
    /// Adds an observation to a layer's two sums, or for the first of a step overwrites them.
    pub fn observe<'a>(
        &mut self,
        sums: [Tensor<'a>; 2],
        observation: Observation<'a>,
        is_first: bool,
    ) -> Result<()> {
        self.runner.run(observation.record(sums, is_first)?).map(drop)
    }

    /// Statistics that name the layers whose sums are not finite, if there are any.
    pub(super) fn spoilt_sums(&mut self, tasks: &[Task<'_>]) -> Result<Option<GradStats>> {
        let each = |which: usize| {
            tasks.iter().filter_map(move |task| {
                Some((task.name, task.layer.as_ref()?.sums.as_ref()?.tensors[which].share()))
            })
        };
        if each(0).next().is_none() || self.inspect(each(0).chain(each(1)), 1.0)?.is_finite() {
            return Ok(None);
        }
        // One kind of sum at a time, so that no layer is named twice.
        let of_inputs = self.inspect(each(0), 1.0)?;
        Ok(Some(if of_inputs.is_finite() { self.inspect(each(1), 1.0)? } else { of_inputs }))
    }
}

pub(super) fn validate(tasks: &[Task<'_>], action: Action) -> Result<()> {
    let mut biases = Vec::new();
    for (task, layer) in tasks.iter().filter_map(|task| Some((task, task.layer.as_ref()?))) {
        assert!(action == Action::Step, "only a step has layers");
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
    let mut outputs = 0;
    let record = |Layer { weight, bias, parts }: Layer<'a>| {
        let (name, options) = (weight.name, options_of(weight.algorithm));
        let mut program = program_for(&weight, Action::Step, scale);
        let mut bias = bias.map(|task| {
            let (options, idle) =
                (options_of(task.algorithm), program_for(&task, Action::Step, scale));
            let shared = std::mem::replace(&mut program, idle);
            let (mut step, counters) = bind(shared, task, Action::Step, lr_scale);
            std::mem::swap(&mut step.program, &mut program);
            (options, step, counters)
        });
        let (mut step, counters) = bind(program, weight, Action::Step, lr_scale);

        let statuses = kfac::record(
            Member { options, step: &mut step },
            bias.as_mut().map(|(options, step, _)| Member { options, step }),
            parts.form,
            parts.sums,
            1.0 / scale.unscale,
        );
        let statuses = statuses.map(|count| outputs..outputs + count);
        outputs += step.program.output_count();
        let mut commits = vec![(counters, step.clock.counters)];
        commits.extend(bias.map(|(_, step, counters)| (counters, step.clock.counters)));
        (step.program, Recorded { name, options, commits, statuses })
    };
    layers.into_iter().map(record).unzip()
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
