//! Tells a spike in the gradient's norm from its usual ups and downs.
//!
//! The history is a running mean and spread of the norm's logarithm, so no scale has to be chosen.
//! Spikes stay out of it, or each would hide the next. If they keep coming, the run has changed, and
//! the history starts again from the least of them.

use serde::{Deserialize, Serialize};
use surefoot_kernels::{Result, ensure};

/// What the guard does about a step whose norm is far above the recent ones.
///
/// That is more than 6 deviations above their mean, on a logarithmic scale, but from 3 to 1,000 times
/// that mean. After 16 spikes in a row, or once they have made up over a fifth of the steps for a while,
/// the higher norms count as usual.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Spike {
    /// Skips the step.
    Skip,
    /// Scales the gradients down to the usual norm.
    Clip,
}

/// About how many steps the history remembers.
const MEMORY: u64 = 50;
const DEVIATIONS: f64 = 6.0;
/// The least ratio of a spike to the usual norm, for norms that hardly vary.
const LEAST_RATIO: f64 = 3.0;
/// The ratio that is a spike however much they vary, as they do in a run's first steps.
const GREATEST_RATIO: f64 = 1000.0;
/// What is assumed of a history of one norm. It is wide, and later norms soon outweigh it.
const FIRST_VARIANCE: f64 = 1.0;
/// A norm counts as no further below the mean than this, so that one empty batch does not make the
/// next look like a spike.
const LARGEST_FALL: f64 = 5.0;
/// A spike adds this to the backlog, and each other step takes 1 from it.
const SPIKE_WEIGHT: u64 = 4;
/// The backlog at which the history starts again.
const MAX_BACKLOG: u64 = 16 * SPIKE_WEIGHT;

/// What a guard knows of the recent norms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NormHistory {
    /// How many have gone into it, up to the length of its memory.
    pub count: u64,
    /// The mean of their logarithms.
    pub mean: f64,
    /// The variance of those, judged by rises alone, so that a fall does not blind the guard.
    pub variance: f64,
    /// Grows with spikes, and shrinks with other steps.
    pub backlog: u64,
    /// The logarithm of the least spike since the backlog was last 0.
    pub least_spike: f64,
}

impl NormHistory {
    /// Refuses numbers that no run can have produced.
    pub(super) fn check(&self) -> Result<()> {
        let is_possible = (self.mean + self.least_spike).is_finite()
            && (0.0..f64::INFINITY).contains(&self.variance);
        ensure!(is_possible, InvalidInput, "the guard's saved history is {self:?}");
        Ok(())
    }

    fn starting_at(mean: f64) -> Self {
        Self { count: 1, mean, variance: FIRST_VARIANCE, ..Self::default() }
    }

    /// The geometric mean of the recent norms.
    pub(super) fn usual(&self) -> f64 {
        libm::exp(self.mean)
    }

    /// The largest norm that is no spike.
    pub(super) fn limit(&self) -> f64 {
        let ratio = libm::exp(DEVIATIONS * self.variance.sqrt()).clamp(LEAST_RATIO, GREATEST_RATIO);
        if self.count == 0 { f64::INFINITY } else { self.usual() * ratio }
    }

    /// The history after a step whose gradients were finite.
    pub(super) fn after(self, norm: f64) -> Self {
        let logarithm = libm::log(norm.min(f64::MAX));
        if norm == 0.0 {
            return self;
        } else if self.count == 0 {
            return Self::starting_at(logarithm);
        } else if norm > self.limit() {
            let least_spike =
                if self.backlog == 0 { logarithm } else { self.least_spike.min(logarithm) };
            return match self.backlog.saturating_add(SPIKE_WEIGHT) {
                MAX_BACKLOG.. => Self::starting_at(least_spike),
                backlog => Self { backlog, least_spike, ..self },
            };
        }
        let count = self.count.min(MEMORY - 1) + 1;
        let (rate, deviation) = (1.0 / count as f64, (logarithm - self.mean).max(-LARGEST_FALL));
        let rise = deviation.max(0.0);
        Self {
            count,
            mean: self.mean + rate * deviation,
            variance: self.variance + rate * (2.0 * rise * rise - self.variance),
            backlog: self.backlog.saturating_sub(1),
            ..self
        }
    }
}

/// The fewest of the named norms without which the rest are within a limit, largest first.
pub fn spike_sources<N>(norms: impl IntoIterator<Item = (N, f64)>, limit: f64) -> Vec<N> {
    let mut norms = Vec::from_iter(norms);
    norms.sort_by(|a, b| b.1.total_cmp(&a.1));
    let totals = norms.iter().rev().scan(0.0, |total, (_, norm)| {
        *total = libm::hypot(*total, *norm);
        Some(*total)
    });
    // Rounding must not leave a spike with no source.
    let count = (norms.len() - totals.take_while(|&total| total <= limit).count()).max(1);
    norms.into_iter().take(count).map(|(name, _)| name).collect()
}
