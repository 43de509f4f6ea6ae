//! The one place that decides whether a run has found a minimum, must give up, or goes on.
//!
//! Every exit but a limit comes here with its trigger: a tolerance that was met, or a search that is
//! stuck. The decision rests on what is estimated to [remain](Assessment), never on the trigger.

use serde::{Deserialize, Serialize};

use super::Driver;
use super::assessment::{Assessment, Evidence};
use super::detour::Minimum;
use super::probes::Probing;
use crate::Result;
use crate::lbfgs::check::{Findings, MAX_AUDITED};
use crate::lbfgs::options::{Method, Reason};
use crate::slices::square;

/// A tolerance that is met this far from the minimum points to variables in very different units.
const FAR: f64 = 1e-2;
/// The fewest iterations between two rounds of probes that only such a distance calls for.
const PAUSE: u64 = 20;
/// The most rounds of probes in a row that show no progress.
const MAX_FRUITLESS: u32 = 3;

/// The state of the check, from one trigger to the next.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Check {
    /// What the probes are for, unless the run has only been long.
    pub(super) trigger: Option<Reason>,
    pub(super) probing: Option<Probing>,
    /// Those of the audit that the estimate started from.
    pub(super) findings: Option<Findings>,
    /// The relative length of probes that the gradients' noise has called for.
    pub(super) reach: f64,
    /// Set during a detour.
    pub(super) minimum: Option<Minimum>,
    /// The sizes of the variables at the first audit.
    first_sizes: Vec<f64>,
    last_round: Option<Round>,
    fruitless: u32,
    /// A step that the slopes vouch for is taken even if `f` does not change.
    pub(super) goes_by_slopes: bool,
    /// And even if it rises by its rounding, since probes have shown that the minimum is further on.
    pub(super) may_rise: bool,
    /// The caller has been asked for its best gradients.
    pub(super) is_refined: bool,
}

/// Where the run stood after a round of probes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Round {
    iterations: u64,
    value: f64,
    /// The least that has been left to gain, since the value last fell.
    gain: f64,
}

impl Check {
    /// Whether a saved one is of a run with so many variables.
    pub fn fits(&self, variables: usize) -> bool {
        self.probing.as_ref().is_none_or(|probing| probing.fits(variables))
            && self.findings.as_ref().is_none_or(|findings| findings.fits(variables))
            && self.minimum.as_ref().is_none_or(|minimum| minimum.fits(variables))
    }
}

enum Decision {
    End(Reason),
    /// End with this success, unless a flat valley leads lower.
    Detour(Reason),
    Probe,
    /// Try the way off a saddle or a plateau that the audit has found.
    Escape,
    Search,
    SearchBySlopes,
}

impl Driver {
    pub(super) fn conclude(&mut self, trigger: Reason) -> Result<()> {
        if self.options.has_rough_gradients && !self.progress.check.is_refined {
            return self.start_probes(Some(trigger));
        }
        let assessment = self.assess()?;
        self.act(self.decide(trigger, !trigger.converged(), assessment), trigger)
    }

    /// Goes on after a round of probes. What they have taught may free a search that was stuck.
    pub(super) fn conclude_round(&mut self) -> Result<()> {
        let (assessment, values) = (self.assess()?, self.values());
        let (gain, iterations) =
            (assessment.remaining.gain.min(f64::MAX), self.progress.iterations);
        let check = &mut self.progress.check;
        let level = check.last_round.filter(|last| values.now >= last.value - values.least_gain());
        let is_fruitless = level.is_some_and(|last| gain >= 0.25 * last.gain);
        check.fruitless = if is_fruitless { check.fruitless + 1 } else { 0 };
        let gain = level.map_or(gain, |last| last.gain.min(gain));
        check.last_round = Some(Round { iterations, value: values.now, gain });
        if let Some(findings) = check.findings.as_ref().filter(|_| check.first_sizes.is_empty()) {
            check.first_sizes.clone_from(&findings.sizes);
        }
        check.may_rise = check.goes_by_slopes;
        self.reset_patience();
        let Some(trigger) = self.progress.check.trigger else { return self.start_search() };
        // Where values can take it no nearer, it need not meet the standard in full.
        let is_stuck = self.progress.check.may_rise && self.is_near(assessment, trigger, true);
        self.act(self.decide(trigger, is_stuck, assessment), trigger)
    }

    fn act(&mut self, decision: Decision, trigger: Reason) -> Result<()> {
        match decision {
            Decision::End(reason) => self.stop(reason),
            Decision::Detour(reason) => self.start_detour(reason),
            Decision::Probe => self.start_probes(Some(trigger)),
            Decision::Escape => self.try_escape(trigger),
            Decision::Search => self.start_search(),
            Decision::SearchBySlopes => {
                self.progress.check.goes_by_slopes = true;
                self.reset_patience();
                self.start_search()
            }
        }
    }

    fn decide(&self, trigger: Reason, is_stuck: bool, found: Assessment) -> Decision {
        let (Self { options, progress, .. }, Assessment { remaining, evidence, .. }) =
            (self, found);
        let (check, values) = (&progress.check, self.values());
        // Such as `exp(−x)`, which could go on falling until it underflows.
        let has_died_away = values.now.abs() < square(self.epsilon()) * values.fall.min(1.0);
        let is_hopeless = check.fruitless >= MAX_FRUITLESS
            || (has_died_away && values.now != 0.0 && evidence == Evidence::Audit);
        let must_end = options.ends_at(trigger) || is_hopeless;
        let is_near = self.is_near(found, trigger, is_stuck || must_end);
        let since_round = self.iterations_since_round();
        let can_probe = options.torch.is_none() && since_round != Some(0) && !is_hopeless;

        // A stuck run has met the value tolerance if it has one, and can go on to make sure.
        let counts_as_flat = options.value_tolerance > 0.0 && options.torch.is_none();
        let success =
            if !trigger.converged() && counts_as_flat { Reason::ValueTolerance } else { trigger };
        let has_run_off =
            check.findings.as_ref().is_some_and(|it| it.has_run_off(&check.first_sizes));
        let failure = match trigger.converged() {
            _ if has_run_off || (has_died_away && is_hopeless) => Reason::Plateau,
            true => Reason::Unconfirmed,
            false => trigger,
        };

        let wants_probes = match (evidence, &check.findings) {
            (Evidence::Corner, _) => return Decision::End(success),
            (Evidence::Audit, Some(findings)) if is_near => {
                return match findings {
                    Findings { is_sound: false, .. } => Decision::End(failure),
                    Findings { escape: Some(_), .. } if can_probe => Decision::Probe,
                    Findings { escape: Some(_), .. } if must_end => Decision::End(failure),
                    Findings { escape: Some(_), .. } => Decision::Escape,
                    Findings { has_plateau: true, .. } => Decision::End(Reason::Plateau),
                    _ if has_run_off => Decision::End(failure),
                    _ if must_end || found.is_vanishing => Decision::End(success),
                    _ => Decision::Detour(success),
                };
            }
            (Evidence::Audit, _) => false,
            (Evidence::OldAudit, _) if is_near && found.is_vanishing && !has_run_off => {
                return Decision::End(success);
            }
            (Evidence::OldAudit, _) => is_near || must_end,
            (Evidence::Pairs { wants_audit, .. }, _) if is_near && !(wants_audit && can_probe) => {
                return Decision::End(success);
            }
            (Evidence::Pairs { wants_audit, .. }, _) => {
                let is_far = remaining.distance > FAR
                    && !remaining.nears_origin
                    && since_round.is_none_or(|it| it >= PAUSE);
                must_end || wants_audit || is_far
            }
            // Without probes, this is all that can show a start to be a minimum already.
            (Evidence::Nothing, _)
                if options.torch.is_some() && [progress.stationarity, values.now] == [0.0; 2] =>
            {
                return Decision::End(success);
            }
            (Evidence::Nothing, _) => true,
        };
        if wants_probes && can_probe {
            Decision::Probe
        } else if must_end {
            Decision::End(failure)
        } else if !is_stuck {
            Decision::Search
        } else if !check.goes_by_slopes {
            Decision::SearchBySlopes
        } else if can_probe {
            Decision::Probe
        } else {
            Decision::End(failure)
        }
    }

    /// Whether the run has been so long that its estimate of the curvature is in doubt.
    pub(super) fn are_probes_overdue(&self) -> bool {
        let Self { options, progress, space, .. } = self;
        let variables = space.extent().len as u64;
        let last = progress.check.last_round.map_or(0, |round| round.iterations);
        let interval = match (&progress.check.findings, options.method) {
            (Some(_), _) => 20 + 3 * variables,
            (None, Method::SsBroyden) => return false,
            (None, _) if variables <= MAX_AUDITED as u64 => 100 + 4 * variables,
            (None, _) => last.max(250),
        };
        options.torch.is_none() && progress.iterations.saturating_sub(last) >= interval
    }

    fn iterations_since_round(&self) -> Option<u64> {
        let round = self.progress.check.last_round;
        round.map(|round| self.progress.iterations.saturating_sub(round.iterations))
    }
}
