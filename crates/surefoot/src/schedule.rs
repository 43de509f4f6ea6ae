//! Learning-rate schedules.

use std::f64::consts::PI;

use surefoot_kernels::{Result, ensure};

use crate::options::{FRACTION, NON_NEGATIVE, POSITIVE};

/// A factor on the learning rate, as a function of how many steps have been applied. A skipped
/// step does not advance it.
///
/// ```
/// use surefoot::Schedule;
///
/// let warm_up = Schedule::linear(0.01, 1.0, 100)?;
/// let schedule = Schedule::sequence([(100, warm_up), (900, Schedule::cosine(1.0, 0.1, 900)?)])?;
/// assert_eq!([0, 100, 1000].map(|step| schedule.factor(step)), [0.01, 1.0, 0.1]);
/// # Ok::<(), surefoot::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Schedule(Curve);

#[derive(Clone, Debug, PartialEq)]
enum Curve {
    Linear { from: f64, to: f64, steps: u64 },
    Cosine { from: f64, to: f64, steps: u64 },
    Geometric { gamma: f64, every: u64 },
    Noam { warmup: u64 },
    Sequence(Vec<(u64, Schedule)>),
}

impl Schedule {
    /// Always `factor`.
    pub fn constant(factor: f64) -> Result<Self> {
        Self::linear(factor, factor, 0)
    }

    /// A straight line that is `from` at step 0, and `to` from `steps` on.
    pub fn linear(from: f64, to: f64, steps: u64) -> Result<Self> {
        NON_NEGATIVE.check("a schedule's factors", &(from, to))?;
        Ok(Self(Curve::Linear { from, to, steps }))
    }

    /// Half a cosine wave that is `from` at step 0, and `to` from `steps` on.
    pub fn cosine(from: f64, to: f64, steps: u64) -> Result<Self> {
        NON_NEGATIVE.check("a schedule's factors", &(from, to))?;
        Ok(Self(Curve::Cosine { from, to, steps }))
    }

    /// `gamma^step`.
    pub fn exponential(gamma: f64) -> Result<Self> {
        Self::step(gamma, 1)
    }

    /// Starts at 1, and is multiplied by `gamma` after each `every` steps.
    pub fn step(gamma: f64, every: u64) -> Result<Self> {
        POSITIVE.check("a schedule's gamma and period", &(gamma, every))?;
        Ok(Self(Curve::Geometric { gamma, every }))
    }

    /// The schedule of Vaswani et al. (2017), scaled to peak at 1: it rises linearly over `warmup`
    /// steps, then falls with the inverse square root of the step.
    pub fn noam(warmup: u64) -> Result<Self> {
        POSITIVE.check("a schedule's warm-up", &warmup)?;
        Ok(Self(Curve::Noam { warmup }))
    }

    /// Rises linearly to 1 over `warmup` steps, stays there for `stable`, and falls linearly to
    /// `end` over `decay`. The first step already has a factor above 0.
    pub fn warmup_stable_decay(warmup: u64, stable: u64, decay: u64, end: f64) -> Result<Self> {
        FRACTION.check("a schedule's last factor", &end)?;
        let rise = Self::linear(1.0 / (warmup as f64 + 1.0), 1.0, warmup)?;
        Self::sequence([
            (warmup, rise),
            (stable, Self::constant(1.0)?),
            (decay, Self::linear(1.0, end, decay)?),
        ])
    }

    /// Each schedule for its number of steps, counted from its own 0. The last one never ends.
    pub fn sequence(parts: impl IntoIterator<Item = (u64, Schedule)>) -> Result<Self> {
        let parts: Vec<_> = parts.into_iter().collect();
        ensure!(!parts.is_empty(), InvalidOption, "a sequence needs at least one schedule");
        Ok(Self(Curve::Sequence(parts)))
    }

    /// The factor for the step that comes after `step` applied ones.
    pub fn factor(&self, step: u64) -> f64 {
        let between = |from: f64, to: f64, progress: f64| from + (to - from) * progress;
        match self.0 {
            Curve::Linear { to, steps, .. } | Curve::Cosine { to, steps, .. } if step >= steps => {
                to
            }
            Curve::Linear { from, to, steps } => between(from, to, step as f64 / steps as f64),
            Curve::Cosine { from, to, steps } => {
                between(from, to, 0.5 - 0.5 * libm::cos(PI * step as f64 / steps as f64))
            }
            Curve::Geometric { gamma, every } => libm::pow(gamma, (step / every) as f64),
            Curve::Noam { warmup } => {
                let progress = (step as f64 + 1.0) / warmup as f64;
                progress.min(1.0 / progress.sqrt())
            }
            Curve::Sequence(ref parts) => {
                let (mut index, mut step) = (0, step);
                while index + 1 < parts.len() && step >= parts[index].0 {
                    (index, step) = (index + 1, step - parts[index].0);
                }
                parts[index].1.factor(step)
            }
        }
    }
}
