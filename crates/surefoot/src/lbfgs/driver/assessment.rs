//! What is left to do at the accepted point, by the best evidence at hand.

use super::Driver;
use crate::Result;
use crate::lbfgs::check::pairs::Coverage;
use crate::lbfgs::check::{MAX_AUDITED, Remaining, Site, Standard, Values, pairs};
use crate::lbfgs::host;
use crate::lbfgs::inverse_hessian::Form;
use crate::lbfgs::options::Reason;
use crate::slices::{square, zeros};

/// So many variables are audited whenever the pairs give cause.
const FEW_VARIABLES: usize = 32;
/// So many are even if the pairs have only kept to a subspace, where the point may be a saddle.
const VERY_FEW_VARIABLES: usize = 4;
/// Further off than this, the pairs come from too long a way to vouch for the curvature here.
const SETTLED: f64 = 1e-4;
/// Within this distance, a gain that [explains](Remaining::explains) the value needs no audit.
const VANISHING: f64 = 1e-3;

#[derive(Clone, Copy, Debug)]
pub(super) struct Assessment {
    pub remaining: Remaining,
    pub evidence: Evidence,
    /// Whether `f` is about to reach a minimum of 0.
    pub is_vanishing: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Evidence {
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

impl Driver {
    pub(super) fn assess(&mut self) -> Result<Assessment> {
        let limits = self.limits.clone();
        let site = Site::new(&self.accepted, &limits, self.values())?;
        let vanishes = |remaining: Remaining| {
            remaining.explains(site.values.now)
                && (remaining.distance <= VANISHING || remaining.nears_origin)
        };
        let of = |remaining, evidence| Assessment {
            remaining,
            evidence,
            is_vanishing: vanishes(remaining),
        };
        if site.free().next().is_none() {
            return Ok(of(Remaining::NOTHING, Evidence::Corner));
        }
        if let (Some(findings), Form::Dense(broyden)) =
            (&self.progress.check.findings, &mut self.estimate.form)
        {
            let step = broyden.direction(host::vector(&site.slopes)?)?;
            let evidence =
                if findings.hold_at(&site) { Evidence::Audit } else { Evidence::OldAudit };
            return Ok(of(findings.remaining(&site, step), evidence));
        }
        if self.estimate.ring.recent().len() == 0 {
            return Ok(of(Remaining::UNKNOWN, Evidence::Nothing));
        }

        let step = match self.estimate.has_scale() && self.ray()?.is_some() {
            true => host::read(self.direction.tensor())?,
            false => zeros(site.x.len())?,
        };
        let pairs::Estimate { remaining, covers_all, is_local, spread } =
            pairs::estimate(&site, &self.estimate.ring, &step)?;
        if covers_all && vanishes(remaining) {
            return Ok(of(remaining, Evidence::Pairs { wants_audit: false, spread: 1.0 }));
        }
        let is_steep = self.progress.stationarity > self.options.gradient_tolerance;
        if !is_local
            && self.options.torch.is_none()
            && (is_steep || step.len() <= VERY_FEW_VARIABLES)
        {
            return Ok(of(Remaining::UNKNOWN, Evidence::Nothing));
        }
        let (variables, is_ill_conditioned) = (site.x.len(), spread >= pairs::ILL_CONDITIONED);
        let wants_audit = if variables > FEW_VARIABLES {
            // It must add no more than half to the run.
            is_ill_conditioned
                && self.can_audit()
                && 2 * variables as u64 <= self.progress.evaluations
        } else {
            is_ill_conditioned
                || (site.values.is_mostly_constant() && remaining.distance > SETTLED)
                || match pairs::coverage(&site, &self.estimate.ring)? {
                    Coverage::Whole => {
                        variables <= VERY_FEW_VARIABLES && remaining.distance > SETTLED
                    }
                    _ if variables <= VERY_FEW_VARIABLES => true,
                    Coverage::Gradient => false,
                    // Noise hides so slight a slope, and the caller's own tolerance does not ask about it.
                    Coverage::Part => {
                        remaining.distance > Standard::EXACT
                            && self.gradient_epsilon() < 0.5 * f64::from(f32::EPSILON)
                            && !self.options.is_given(Reason::GradientTolerance)
                    }
                }
        };
        Ok(of(remaining, Evidence::Pairs { wants_audit, spread }))
    }

    /// Whether a round of probes is an audit. Otherwise it is a few random probes.
    pub(super) fn can_audit(&self) -> bool {
        let (variables, options) = (self.space.extent().len, &self.options);
        let left = options.max_evaluations.saturating_sub(self.progress.evaluations);
        // Central differences cost twice what the budget was counted in.
        let cost = variables as u64 * if options.has_rough_gradients { 4 } else { 1 };
        variables <= FEW_VARIABLES || (variables <= MAX_AUDITED && cost <= left)
    }

    /// The standard is high while the run can go on, and lower once it cannot or need not.
    pub(super) fn is_near(&self, found: Assessment, trigger: Reason, is_last_word: bool) -> bool {
        let (options, values, remaining) = (&self.options, self.values(), found.remaining);
        let spread =
            if let Evidence::Pairs { spread, .. } = found.evidence { Some(spread) } else { None };
        let standard = Standard { values, epsilon: self.gradient_epsilon(), spread };
        if standard.is_met_in_full(remaining) {
            return true;
        }
        if !(is_last_word || options.is_given(trigger)) {
            return false;
        }
        let tolerance = options.given_tolerance(trigger, values.now);
        if options.torch.is_none() {
            return standard.is_met_at_least(remaining)
                || standard.is_met_for(remaining, tolerance);
        }
        // PyTorch's tolerances are mostly its defaults, and no probe can follow. So the pairs are
        // cautious, and a long fall is no excuse for a gain that leaves the rest of `f` unexplained.
        let is_explained = remaining.gain >= 0.03 * values.now.abs();
        let fall = if is_explained { values.fall } else { values.scale() };
        let standard = Standard { values: Values { fall, ..values }, ..standard };
        let cautious = standard.with_margin(remaining, 0.1 * pairs::ILL_CONDITIONED);
        standard.is_met_at_least(cautious) || standard.is_met_for(cautious, tolerance)
    }

    /// The dtype's precision, or that of `f32` if the probes have had to allow for as much noise.
    fn gradient_epsilon(&self) -> f64 {
        self.epsilon().max(square(self.progress.check.reach).min(f32::EPSILON.into()))
    }

    pub(super) fn values(&self) -> Values {
        let now = self.progress.value;
        Values { now, fall: (self.highest_start_value() - now).max(0.0), noise: self.noise() }
    }
}
