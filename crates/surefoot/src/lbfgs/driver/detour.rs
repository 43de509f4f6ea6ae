//! A second look at a minimum that lies in a flat valley.
//!
//! Two terms of a fit can merge, so that only their sum counts. Where their sizes have opposite signs
//! that is a local minimum, but further along the valley they can part and `f` falls. So the run
//! goes on once from there. Unless that leads lower, it comes back, as it does for variables that
//! are simply redundant.

use serde::{Deserialize, Serialize};

use super::Driver;
use super::probes::Probing;
use crate::Result;
use crate::lbfgs::host;
use crate::lbfgs::options::Reason;

/// The share of its size or its fall by which `f` may rise on the way, which is inexact.
const VALLEY: f64 = 1e-4;
/// The share of its scale by which it must have fallen in the end.
const LOWER: f64 = 1e-6;

/// The minimum to come back to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Minimum {
    x: Vec<f64>,
    gradient: Vec<f64>,
    value: f64,
    stationarity: f64,
    reason: Reason,
}

impl Minimum {
    pub fn fits(&self, variables: usize) -> bool {
        self.x.len() == variables && self.gradient.len() == variables
    }
}

impl Driver {
    /// Ends the run with this success, after a detour if there is a valley to follow.
    pub(super) fn start_detour(&mut self, reason: Reason) -> Result<()> {
        let (x, check) = (host::read(self.accepted.x.tensor())?, &mut self.progress.check);
        let step = check.findings.as_ref().and_then(|findings| findings.slide(&x));
        let (Some(step), None) = (step, &check.minimum) else { return self.stop(reason) };
        let gradient = host::read(self.accepted.gradient.tensor())?;
        let (value, stationarity) = (self.progress.value, self.progress.stationarity);
        self.progress.check.minimum = Some(Minimum { x, gradient, value, stationarity, reason });
        self.ask_for(Probing::Detour, |index| step[index])
    }

    /// `largest` is the max-norm of the trial's gradient.
    pub(super) fn continue_detour(&mut self, value: f64, largest: f64) -> Result<()> {
        if value > self.progress.value + VALLEY * self.values().fall.max(self.progress.value.abs())
        {
            return self.stop(Reason::Unconfirmed);
        }
        self.move_to_trial(value, largest);
        self.start_probes(Some(Reason::ValueTolerance))
    }

    /// Goes back to the minimum from before a detour that has led no lower, and gives its reason.
    pub(super) fn end_detour(&mut self) -> Option<Reason> {
        let minimum = self.progress.check.minimum.take()?;
        if self.progress.value < minimum.value - self.noise().max(LOWER * self.values().scale()) {
            return None;
        }
        host::edit(&mut self.accepted.x, |index, _| minimum.x[index]);
        host::edit(&mut self.accepted.gradient, |index, _| minimum.gradient[index]);
        (self.progress.value, self.progress.stationarity) = (minimum.value, minimum.stationarity);
        Some(minimum.reason)
    }
}
