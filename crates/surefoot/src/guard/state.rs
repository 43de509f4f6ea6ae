//! A guard at work: its counters, and the verdict that they and the gradients lead to.

use serde::{Deserialize, Serialize};
use surefoot_kernels::Result;

use super::loss_scale::SCALE;
use super::{GradStats, Guard, NonFinite, NormHistory, Spike, clip_multiplier};

/// What becomes of a step that is not refused.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verdict {
    /// Go ahead, with the gradients multiplied by this.
    Apply(f64),
    Skip,
}

/// What a guard remembers between steps.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GuardCounters {
    /// What the next loss is to be multiplied by.
    pub loss_scale: f64,
    /// Steps applied since the last that was not finite.
    pub applied_in_a_row: u64,
    /// Steps that were not finite since the last that was applied.
    pub skipped_in_a_row: u64,
    /// Steps skipped in all.
    pub skipped: u64,
    /// `None` unless the guard looks for spikes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub history: Option<NormHistory>,
}

/// A validated [`Guard`] with its counters.
#[derive(Clone, Debug, PartialEq)]
pub struct GuardState {
    options: Guard,
    counters: GuardCounters,
}

impl GuardState {
    /// A guard that has seen no step.
    pub fn new(options: Guard) -> Result<Self> {
        options.validate()?;
        let (loss_scale, history) =
            (options.loss_scale.initial(), options.spike.map(|_| NormHistory::default()));
        Ok(Self {
            options,
            counters: GuardCounters {
                loss_scale,
                applied_in_a_row: 0,
                skipped_in_a_row: 0,
                skipped: 0,
                history,
            },
        })
    }

    /// The same options with saved counters. The loss scale is brought within what they allow.
    pub fn resumed(&self, saved: GuardCounters) -> Result<Self> {
        SCALE.check("the saved loss scale", &saved.loss_scale)?;
        let loss_scale = self.options.loss_scale.allowed(saved.loss_scale);
        saved.history.as_ref().map_or(Ok(()), NormHistory::check)?;
        Ok(self.with_counters(GuardCounters { loss_scale, ..saved }))
    }

    /// It has a history just if it looks for spikes, whatever the guard that left the counters did.
    fn with_counters(&self, counters: GuardCounters) -> Self {
        let history = self.options.spike.map(|_| counters.history.unwrap_or_default());
        Self { options: self.options.clone(), counters: GuardCounters { history, ..counters } }
    }

    /// The same options, in place of a guard that has been at work.
    #[must_use]
    pub fn succeeding(self, old: &Self) -> Self {
        let keeps_scale = self.options.loss_scale == old.options.loss_scale;
        let loss_scale = if keeps_scale { old.loss_scale() } else { self.loss_scale() };
        self.with_counters(GuardCounters { loss_scale, ..old.counters })
    }

    /// Whether the loss scale is state, and not an option.
    pub(crate) fn has_dynamic_scale(&self) -> bool {
        self.options.loss_scale.is_dynamic()
    }

    /// What to save.
    pub fn counters(&self) -> GuardCounters {
        self.counters
    }

    /// What the next loss is to be multiplied by.
    pub fn loss_scale(&self) -> f64 {
        self.counters.loss_scale
    }

    /// Whether a gradient that is not finite may only mean that the loss scale is too high.
    pub(crate) fn is_finding_scale(&self) -> bool {
        self.options.loss_scale.can_shrink(self.loss_scale())
    }

    /// What finite gradients with these statistics are multiplied by.
    pub(crate) fn clip(&self, stats: &GradStats) -> Result<f64> {
        let Guard { max_norm, eps, .. } = self.options;
        max_norm.map_or(Ok(1.0), |limit| clip_multiplier(stats.norm(), limit, eps))
    }

    /// Whether what is not finite is an error at once.
    pub(crate) fn raises(&self) -> bool {
        self.options.nonfinite == NonFinite::Raise
    }

    /// Whether the next step cannot be refused, so that its verdict can be read later.
    pub(crate) fn cannot_refuse(&self) -> bool {
        !self.raises() && self.counters.skipped_in_a_row < self.options.max_skips
    }

    pub(super) fn options(&self) -> &Guard {
        &self.options
    }

    /// The limit for spikes, if finite gradients with these statistics are above it.
    pub(crate) fn passed_limit(&self, stats: &GradStats) -> Option<f64> {
        let limit = self.counters.history?.limit();
        (stats.is_finite() && stats.norm() > limit).then_some(limit)
    }

    /// Whether what becomes of one gradient never depends on the others.
    pub(crate) fn judges_each_alone(&self) -> bool {
        self.raises() && self.options.max_norm.is_none() && self.options.spike.is_none()
    }

    /// The verdict, and the guard as it will be once that has been carried out.
    pub(crate) fn judge(&self, stats: &GradStats) -> Result<(Verdict, Self)> {
        let Self { options, counters } = self;
        let history = counters.history.map(|it| it.after(stats.norm()));
        let spike = self.passed_limit(stats).and(options.spike.zip(counters.history));
        let (verdict, mut next) = if let Some((Spike::Skip, _)) = spike {
            // It says nothing of the loss scale, and such skips end by themselves.
            let skipped = counters.skipped.saturating_add(1);
            return Ok((
                Verdict::Skip,
                self.with_counters(GuardCounters { skipped, history, ..*counters }),
            ));
        } else if stats.is_finite() {
            let applied_in_a_row = counters.applied_in_a_row.saturating_add(1);
            let to_usual = spike.map_or(1.0, |(_, earlier)| earlier.usual() / stats.norm());
            (
                Verdict::Apply(self.clip(stats)?.min(to_usual)),
                GuardCounters { applied_in_a_row, skipped_in_a_row: 0, history, ..*counters },
            )
        } else if self.raises() {
            return Err(stats.refusal(""));
        } else if counters.skipped_in_a_row >= options.max_skips {
            let skips = counters.skipped_in_a_row;
            return Err(
                stats.refusal(&format!(", and the guard gives up after {skips} skips in a row"))
            );
        } else {
            let [skipped_in_a_row, skipped] =
                [counters.skipped_in_a_row, counters.skipped].map(|count| count.saturating_add(1));
            (
                Verdict::Skip,
                GuardCounters { applied_in_a_row: 0, skipped_in_a_row, skipped, ..*counters },
            )
        };
        next.loss_scale = options.loss_scale.after(counters.loss_scale, next.applied_in_a_row);
        Ok((verdict, Self { options: options.clone(), counters: next }))
    }
}
