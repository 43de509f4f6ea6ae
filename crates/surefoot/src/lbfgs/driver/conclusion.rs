//! The one place that decides whether a run has found a minimum, must give up, or goes on.
//!
//! Every exit but a limit comes here with its trigger: a tolerance that was met, or a search that is
//! stuck. The decision rests on what is estimated to [remain](Remaining), never on the trigger.

use serde::{Deserialize, Serialize};

use super::Driver;
use super::detour::Minimum;
use super::probes::Probing;
use crate::Result;
use crate::lbfgs::check::{Findings, MAX_AUDITED, Remaining, Site, Values, pairs};
use crate::lbfgs::host;
use crate::lbfgs::inverse_hessian::Form;
use crate::lbfgs::options::{Method, Reason};

/// So few variables are always audited.
const FEW_VARIABLES: usize = 4;
/// So many are if they are ill-conditioned, and more once that adds only half to the run.
const SOME_VARIABLES: usize = 32;
/// A tolerance that is met this far from the minimum points to variables in very different units.
const FAR: f64 = 1e-2;
/// `f` is mostly a constant if it is this many times its fall.
const MOSTLY_CONSTANT: f64 = 20.0;
/// The most rounds of probes in a row that show no progress.
const MAX_FRUITLESS: u32 = 3;

/// The state of the check, from one trigger to the next.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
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
    /// Steps are taken even where changes of `f` drown in rounding.
    pub(super) goes_by_slopes: bool,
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

/// What an estimate of the remainder rests on.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Evidence {
    /// Bounds and kinks hold every variable.
    Corner,
    Audit,
    /// An audit of a point that the run has left.
    OldAudit,
    /// With the spread of their curvatures, as far as that casts doubt on them.
    Pairs {
        wants_audit: bool,
        spread: f64,
    },
    Nothing,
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
        let (gain, iterations) = (assessment.0.gain.min(f64::MAX), self.progress.iterations);
        let check = &mut self.progress.check;
        let level = check.last_round.filter(|last| values.now >= last.value - values.least_gain());
        let is_fruitless = level.is_some_and(|last| gain >= 0.25 * last.gain);
        check.fruitless = if is_fruitless { check.fruitless + 1 } else { 0 };
        let gain = level.map_or(gain, |last| last.gain.min(gain));
        check.last_round = Some(Round { iterations, value: values.now, gain });
        if let Some(findings) = check.findings.as_ref().filter(|_| check.first_sizes.is_empty()) {
            check.first_sizes.clone_from(&findings.sizes);
        }
        self.progress.records.1 = 0;
        match check.trigger {
            Some(trigger) => self.act(self.decide(trigger, false, assessment), trigger),
            None => self.start_search(),
        }
    }

    fn act(&mut self, decision: Decision, trigger: Reason) -> Result<()> {
        match decision {
            Decision::End(reason) => self.stop(reason),
            Decision::Detour(reason) => self.start_detour(reason),
            Decision::Probe => self.start_probes(Some(trigger)),
            Decision::Escape => self.try_escape(trigger),
            Decision::Search => self.start_search(),
            Decision::SearchBySlopes => {
                (self.progress.check.goes_by_slopes, self.progress.records.1) = (true, 0);
                self.start_search()
            }
        }
    }

    fn decide(&self, trigger: Reason, is_stuck: bool, assessed: (Remaining, Evidence)) -> Decision {
        let (Self { options, progress, .. }, (remaining, evidence)) = (self, assessed);
        let (check, values) = (&progress.check, self.values());
        let must_end = options.ends_at(trigger) || check.fruitless >= MAX_FRUITLESS;
        let is_near = self.is_near(trigger, is_stuck || must_end, assessed);
        // A stuck run has met the value tolerance if it has one, and can go on to make sure.
        let counts_as_flat = options.value_tolerance > 0.0 && options.torch.is_none();
        let success =
            if !trigger.converged() && counts_as_flat { Reason::ValueTolerance } else { trigger };
        let failure = if trigger.converged() { Reason::Unconfirmed } else { trigger };
        let since_round = self.iterations_since_round();
        let can_probe =
            options.torch.is_none() && since_round != Some(0) && check.fruitless < MAX_FRUITLESS;
        let has_run_off =
            check.findings.as_ref().is_some_and(|it| it.has_run_off(&check.first_sizes));
        let failure = if has_run_off { Reason::Plateau } else { failure };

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
                    _ if must_end || remaining.is_vanishing(values) => Decision::End(success),
                    _ => Decision::Detour(success),
                };
            }
            (Evidence::Audit, _) => false,
            (Evidence::OldAudit, _)
                if is_near && remaining.is_vanishing(values) && !has_run_off =>
            {
                return Decision::End(success);
            }
            (Evidence::OldAudit, _) => is_near || must_end,
            (Evidence::Pairs { wants_audit, .. }, _) if is_near && !(wants_audit && can_probe) => {
                return Decision::End(success);
            }
            (Evidence::Pairs { wants_audit, .. }, _) => {
                let is_far = remaining.distance > FAR && since_round.is_none_or(|it| it >= 20);
                must_end || wants_audit || is_far
            }
            (Evidence::Nothing, _) if options.torch.is_some() && progress.stationarity == 0.0 => {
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

    /// The standard is high while the run can go on, and lower once it cannot or need not.
    fn is_near(
        &self,
        trigger: Reason,
        is_last_word: bool,
        assessed: (Remaining, Evidence),
    ) -> bool {
        let (options, (remaining, evidence)) = (&self.options, assessed);
        let (values, epsilon) = (self.values(), self.epsilon());
        let (spread, is_trusted) = match evidence {
            // Where `f` is mostly a constant, flat steps do not bear the pairs out.
            Evidence::Pairs { spread, .. } => {
                (spread, values.now.abs() <= MOSTLY_CONSTANT * values.fall)
            }
            _ => (1.0, true),
        };
        // A valley that the pairs have missed would put the minimum further off than they say.
        let doubted = |from: f64| remaining.farther((10.0 * spread / from).min(10.0).max(1.0));
        if doubted(10.0 * pairs::ILL_CONDITIONED).is_negligible(values, epsilon)
            && (is_trusted || remaining.distance <= 1e-6)
        {
            return true;
        }
        let (tolerance, unit) = options.given_tolerance(trigger, values.now);
        let cautious = doubted(0.1 * pairs::ILL_CONDITIONED);
        // PyTorch's tolerances are mostly its defaults, and no probe can follow. So a long fall is
        // no excuse for a gain that leaves the rest of `f` unexplained.
        let (for_tolerance, values) = match options.torch {
            Some(_) if remaining.gain >= 0.03 * values.now.abs() => (cautious, values),
            Some(_) => (cautious, Values { fall: values.scale(), ..values }),
            None => (remaining, values),
        };
        (is_last_word || options.is_given(trigger))
            && ((is_trusted && cautious.is_small(values, epsilon))
                || for_tolerance.is_within(tolerance, unit, values))
    }

    fn assess(&mut self) -> Result<(Remaining, Evidence)> {
        let limits = self.limits.clone();
        let site = Site::new(&self.accepted, &limits, self.values())?;
        if !(0..site.x.len()).any(|index| site.is_free(index)) {
            return Ok((Remaining::NOTHING, Evidence::Corner));
        }
        if let (Some(findings), Form::Dense(broyden)) =
            (&self.progress.check.findings, &mut self.estimate.form)
        {
            let remaining =
                findings.remaining(&site, broyden.direction(host::vector(&site.slopes)?)?);
            let evidence =
                if findings.hold_at(&site) { Evidence::Audit } else { Evidence::OldAudit };
            return Ok((remaining, evidence));
        }
        if self.estimate.ring.recent().len() == 0 {
            return Ok((Remaining::UNKNOWN, Evidence::Nothing));
        }
        let step = match self.estimate.has_scale() && self.ray()?.is_some() {
            true => host::read(self.direction.tensor())?,
            false => host::zeros(site.x.len())?,
        };
        let (found, variables) =
            (pairs::estimate(&site, &self.estimate.ring, &step)?, site.x.len());
        let affordable =
            MAX_AUDITED.min(SOME_VARIABLES.max(self.progress.evaluations as usize / 2));
        let is_doubtful = variables <= FEW_VARIABLES
            || (variables <= affordable && found.spread >= pairs::ILL_CONDITIONED);
        let is_vanishing = found.covers_all && found.remaining.is_vanishing(site.values);
        let spread = if is_vanishing { 1.0 } else { found.spread };
        let wants_audit = is_doubtful && !is_vanishing;
        Ok((found.remaining, Evidence::Pairs { wants_audit, spread }))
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

    pub(super) fn values(&self) -> Values {
        let now = self.progress.value;
        Values { now, fall: (self.highest_start_value() - now).max(0.0), noise: self.noise() }
    }
}
