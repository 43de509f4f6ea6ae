//! What the optimizer's reports have said, kept for the plot. A checkpoint does not hold it.

use std::ops::Range;

use surefoot::{Report, TensorNorms};

/// The most columns of the heat map.
const COLUMNS: u64 = 100;

pub struct History {
    /// The steps that this command takes, counted from 0.
    pub steps: Range<u64>,
    /// Each one's norm, and whether it was skipped.
    pub grad_norms: Vec<(f64, bool)>,
    /// The monitored steps, each with the norms of every weight.
    pub monitored: Vec<(u64, Vec<TensorNorms>)>,
}

impl History {
    pub fn new(steps: Range<u64>) -> Self {
        Self { steps, grad_norms: Vec::new(), monitored: Vec::new() }
    }

    /// The steps from one monitored step to the next.
    pub fn interval(&self) -> u64 {
        self.steps.end.saturating_sub(self.steps.start).div_ceil(COLUMNS).max(1)
    }

    pub fn wants_norms(&self, step: u64) -> bool {
        (step - self.steps.start).is_multiple_of(self.interval())
    }

    pub fn add(&mut self, step: u64, report: &Report) {
        self.grad_norms.extend(report.grad_norm().map(|norm| (norm, report.skipped())));
        if !report.monitored().is_empty() {
            self.monitored.push((step, report.monitored().to_vec()));
        }
    }
}
