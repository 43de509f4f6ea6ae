//! What the optimizer's reports have said, kept for the plot. NaN stands for what is not known.

use anyhow::Result;
use surefoot::{Attachments, Checkpoint, Report};

/// The most columns of the heat map.
const COLUMNS: u64 = 100;

pub struct History {
    /// The steps from one monitored step to the next.
    pub interval: u64,
    /// The names of the weights.
    pub names: Vec<String>,
    /// For each step, the norm of its gradient, and 1 if it was skipped.
    pub steps: Vec<[f32; 2]>,
    /// For each monitored step, each weight's ratio of update to weight.
    pub ratios: Vec<f32>,
}

impl History {
    /// For a run of this many steps.
    pub fn new(steps: u64, names: Vec<String>) -> Self {
        let interval = steps.div_ceil(COLUMNS).max(1);
        Self { interval, names, steps: Vec::new(), ratios: Vec::new() }
    }

    /// Whether the next step is to be monitored.
    pub fn wants_norms(&self) -> bool {
        (self.steps.len() as u64).is_multiple_of(self.interval)
    }

    pub fn add(&mut self, report: &Report) {
        let norm = report.grad_norm().unwrap_or(f64::NAN);
        self.steps.push([norm as f32, report.skipped().into()]);
        self.ratios.extend(report.monitored().iter().map(|it| it.update_ratio() as f32));
        self.pad(self.steps.len());
    }

    pub fn attach<'a>(&'a self, to: Attachments<'a>) -> Attachments<'a> {
        to.attach("steps", &[self.steps.len(), 2], self.steps.as_flattened()).attach(
            "ratios",
            &[self.ratios.len()],
            &self.ratios,
        )
    }

    /// Takes over what a checkpoint has of its first steps. One of release 0.1 has nothing.
    pub fn load(&mut self, checkpoint: &Checkpoint, steps: usize) -> Result<()> {
        self.pad(steps);
        if checkpoint.tensors().any(|(name, ..)| name == "steps") {
            checkpoint.read("steps", &[steps, 2], self.steps.as_flattened_mut())?;
            checkpoint.read("ratios", &[self.ratios.len()], &mut self.ratios)?;
        }
        Ok(())
    }

    fn pad(&mut self, steps: usize) {
        self.steps.resize(steps, [f32::NAN; 2]);
        self.ratios.resize(steps.div_ceil(self.interval as usize) * self.names.len(), f32::NAN);
    }
}
