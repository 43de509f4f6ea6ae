//! The factor that keeps small `f16` gradients from vanishing.

use surefoot_kernels::{Result, ensure};

use crate::options::{AT_LEAST_ONE, Range};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum LossScale {
    Static(f64),
    Dynamic(DynamicLossScale),
}

/// A loss scale that shrinks after a step that is not finite, and grows after many that are.
///
/// The defaults are those of PyTorch's `GradScaler`, with a floor and a ceiling added.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct DynamicLossScale {
    initial: f64,
    growth: f64,
    backoff: f64,
    interval: u64,
    floor: f64,
    ceiling: f64,
}

pub(super) const SCALE: Range = Range {
    description: "positive and, like its reciprocal, finite in f32",
    contains: |x| x > 0.0 && (x as f32).is_finite() && ((1.0 / x) as f32).is_finite(),
};
const BACKOFF: Range =
    Range { description: "more than 0 and less than 1", contains: |x| x > 0.0 && x < 1.0 };

impl DynamicLossScale {
    /// Starts at 2^16, halves on a skip, doubles after 2,000 good steps, and stays within 1 to 2^24.
    pub fn new() -> Self {
        Self {
            initial: 65536.0,
            growth: 2.0,
            backoff: 0.5,
            interval: 2000,
            floor: 1.0,
            ceiling: 16_777_216.0,
        }
    }

    /// The scale of the first step.
    pub fn initial(self, initial: f64) -> Self {
        Self { initial, ..self }
    }

    /// Multiplies the scale by `factor` after `interval` applied steps in a row.
    pub fn growth(self, factor: f64, interval: u64) -> Self {
        Self { growth: factor, interval, ..self }
    }

    /// Multiplies the scale by `factor` after a skipped step.
    pub fn backoff(self, factor: f64) -> Self {
        Self { backoff: factor, ..self }
    }

    /// Keeps the scale within these.
    pub fn bounds(self, floor: f64, ceiling: f64) -> Self {
        Self { floor, ceiling, ..self }
    }
}

impl Default for DynamicLossScale {
    fn default() -> Self {
        Self::new()
    }
}

impl LossScale {
    pub fn validate(&self) -> Result<()> {
        SCALE.check("the loss scale", &self.initial())?;
        if let &Self::Dynamic(DynamicLossScale {
            initial,
            growth,
            backoff,
            interval,
            floor,
            ceiling,
        }) = self
        {
            SCALE.check("each bound of the loss scale", &(floor, ceiling))?;
            AT_LEAST_ONE
                .check("the loss scale's growth factor and interval", &(growth, interval))?;
            BACKOFF.check("the loss scale's backoff", &backoff)?;
            ensure!(
                (floor..=ceiling).contains(&initial),
                InvalidOption,
                "the loss scale starts at {initial}, outside its bounds {floor} to {ceiling}"
            );
        }
        Ok(())
    }

    pub fn is_dynamic(&self) -> bool {
        matches!(self, Self::Dynamic(_))
    }

    /// Whether a skip at this scale would lower it.
    pub fn can_shrink(&self, scale: f64) -> bool {
        self.after(scale, 0) < scale
    }

    pub fn initial(&self) -> f64 {
        match self {
            Self::Static(scale) => *scale,
            Self::Dynamic(dynamic) => dynamic.initial,
        }
    }

    /// The nearest scale that these options allow.
    pub fn allowed(&self, scale: f64) -> f64 {
        match self {
            Self::Static(fixed) => *fixed,
            Self::Dynamic(dynamic) => scale.clamp(dynamic.floor, dynamic.ceiling),
        }
    }

    /// The scale after a step that made `applied_in_a_row` what it is: 0 for a skip.
    pub fn after(&self, scale: f64, applied_in_a_row: u64) -> f64 {
        self.allowed(match self {
            Self::Dynamic(dynamic) if applied_in_a_row == 0 => scale * dynamic.backoff,
            Self::Dynamic(dynamic) if applied_in_a_row.is_multiple_of(dynamic.interval) => {
                scale * dynamic.growth
            }
            _ => scale,
        })
    }
}
