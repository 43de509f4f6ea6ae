//! Evaluations around the accepted point, which test it and teach the solver its scales.

use std::mem::swap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use surefoot_kernels::noise::Key;
use surefoot_kernels::vectors::VectorRef;

use super::{Driver, Phase};
use crate::Result;
use crate::lbfgs::check::{Audit, Site, pairs};
use crate::lbfgs::compact::Curvature;
use crate::lbfgs::host;
use crate::lbfgs::inverse_hessian::Form;
use crate::lbfgs::options::Reason;
use crate::slices::dot;

/// How many probes move all the variables at once, where there are too many for an audit.
const RANDOM_PROBES: usize = 8;

/// What the trial is for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Probing {
    /// The accepted point again, for a better gradient.
    Refinement,
    Audit(Box<Audit>),
    /// A random move of every variable. So many have come before it, and so many gave pairs.
    Random {
        tried: usize,
        kept: usize,
    },
    /// Another place in a flat valley.
    Detour,
    /// The way off a saddle or a plateau, forwards and then backwards.
    Escape {
        is_backwards: bool,
    },
}

impl Probing {
    pub fn fits(&self, variables: usize) -> bool {
        if let Self::Audit(audit) = self { audit.fits(variables) } else { true }
    }
}

impl Driver {
    /// Whether the gradients should now be as exact as the caller can make them.
    pub fn is_checking(&self) -> bool {
        self.progress.check.is_refined
    }

    /// Lengthens the probes if the first gradient has the digits of `f32` in a wider type. Later ones
    /// cannot tell, since they lose digits to cancellation.
    pub(super) fn choose_reach(&mut self) {
        if self.options.torch.is_none() {
            let gradient = self.accepted.gradient.as_slice::<f64>().unwrap_or_default();
            let narrow = gradient.iter().map(|&slope| (slope as f32, slope));
            let is_single = narrow.clone().all(|(narrow, wide)| f64::from(narrow) == wide)
                && narrow.clone().any(|(narrow, _)| narrow.to_bits() & 0xf != 0);
            if is_single {
                self.progress.check.reach = f64::from(f32::EPSILON).sqrt();
            }
        }
    }

    /// Begins a round, after which the `trigger` is judged again.
    pub(super) fn start_probes(&mut self, trigger: Option<Reason>) -> Result<()> {
        let (epsilon, check) = (self.epsilon(), &mut self.progress.check);
        check.trigger = trigger;
        if self.options.has_rough_gradients && !check.is_refined {
            // The step of central differences, which is also about the least that they resolve.
            (check.is_refined, check.reach) = (true, check.reach.max(libm::cbrt(epsilon)));
            return self.ask_for(Probing::Refinement, |_| 0.0);
        }
        let limits = Arc::clone(&self.limits);
        let site = Site::new(&self.accepted, &limits, self.values())?;
        if !self.can_audit() {
            return self.ask_at_random(&site, (0, 0));
        }
        if site.free().next().is_none() {
            return self.conclude(Reason::GradientTolerance);
        }
        let audit = Box::new(Audit::new(&site, epsilon, self.progress.check.reach));
        self.ask_along_axis(audit, &site)
    }

    pub(super) fn try_escape(&mut self, trigger: Reason) -> Result<()> {
        self.progress.check.trigger = Some(trigger);
        self.ask_along_escape(false)
    }

    /// Takes the value at the trial, whose gradient is in place.
    pub(super) fn take_probe(&mut self, value: f64) -> Result<()> {
        self.progress.evaluations += 1;
        let limits = Arc::clone(&self.limits);
        let site = Site::new(&self.accepted, &limits, self.values())?;
        let gradient = self.space.norms(self.trial.gradient.tensor())?;
        let is_finite = value.is_finite() && gradient.sum.is_finite();
        match self.progress.check.probing.take() {
            Some(Probing::Audit(audit)) => self.continue_audit(audit, &site, value),
            Some(Probing::Random { tried, kept }) => self.continue_at_random(&site, tried, kept),
            Some(Probing::Escape { .. }) if is_finite && self.is_lower(&site, value)? => {
                self.escape(value)
            }
            Some(Probing::Escape { is_backwards: false }) => self.ask_along_escape(true),
            Some(Probing::Escape { .. }) => {
                self.progress.check.findings.iter_mut().for_each(|findings| findings.escape = None);
                self.conclude_round()
            }
            Some(Probing::Detour) if is_finite => self.continue_detour(value, gradient.max),
            Some(Probing::Refinement) if is_finite => {
                swap(&mut self.accepted.gradient, &mut self.trial.gradient);
                self.progress.stationarity =
                    self.geometry.stationarity(&self.accepted, gradient.max);
                self.start_probes_or_conclude()
            }
            _ => self.stop(Reason::Unconfirmed),
        }
    }

    fn start_probes_or_conclude(&mut self) -> Result<()> {
        match self.progress.check.trigger {
            Some(trigger) if trigger.converged() => self.conclude(trigger),
            // It may have been only the rough gradients that a search was stuck on.
            trigger => self.start_probes(trigger),
        }
    }

    fn continue_audit(&mut self, mut audit: Box<Audit>, site: &Site<'_>, value: f64) -> Result<()> {
        let [x, gradient] = [&self.trial.x, &self.trial.gradient].map(|it| host::read(it.tensor()));
        if audit.take(site, &x?, value, &gradient?) {
            return self.ask_along_axis(audit, site);
        }
        self.progress.check.reach = audit.reach;
        let (findings, broyden) = audit.finish(site)?;
        self.progress.check.findings = Some(findings);
        self.change_form(Form::Dense(Box::new(broyden)))?;
        self.conclude_round()
    }

    /// Keeps the probe as a pair. After the last, the pairs give each variable a scale.
    fn continue_at_random(&mut self, site: &Site<'_>, tried: usize, mut kept: usize) -> Result<()> {
        let Self { space, accepted, trial, estimate, .. } = self;
        for (new, old) in [(&mut trial.x, &accepted.x), (&mut trial.gradient, &accepted.gradient)] {
            let new = VectorRef::from(new.tensor_mut());
            space.pass().combine(new, [(1.0, new), (-1.0, old.tensor().into())]).run()?;
        }
        if let Some(curvature) =
            Curvature::with_least_cosine(space, &[trial.x.tensor(), trial.gradient.tensor()], 0.0)?
        {
            estimate.ring.trade(space, [&mut trial.x, &mut trial.gradient], curvature)?;
            kept = kept.saturating_add(1);
        }
        if tried < RANDOM_PROBES - 1 {
            return self.ask_at_random(site, (tried + 1, kept));
        }
        if kept > 0 && !matches!(estimate.form, Form::Dense(_)) {
            let scales = pairs::scales(&estimate.ring, site.x.len(), kept.div_ceil(2))?;
            let differ = pairs::differ(&scales);
            self.change_form(if differ { Form::ScaledPairs(scales) } else { Form::Pairs })?;
        }
        self.conclude_round()
    }

    fn change_form(&mut self, form: Form) -> Result<()> {
        self.estimate.form = form;
        self.adopt(Arc::clone(&self.limits))
    }

    /// By its value, or by the slopes at both ends where rounding hides the change.
    fn is_lower(&self, site: &Site<'_>, value: f64) -> Result<bool> {
        let [x, gradient] = [&self.trial.x, &self.trial.gradient].map(|it| host::read(it.tensor()));
        let step: Vec<_> = x?.iter().zip(&site.x).map(|(to, from)| to - from).collect();
        let bend = dot(&step, &gradient?) - dot(&step, &site.gradient);
        let (change, estimate) = (value - site.values.now, dot(&step, &site.slopes) + 0.5 * bend);
        Ok(if change.abs() <= site.values.noise { estimate < 0.0 } else { change < 0.0 })
    }

    /// Moves to the trial, where nothing that has been measured holds.
    fn escape(&mut self, value: f64) -> Result<()> {
        if self.progress.iterations >= self.options.max_iterations {
            return self.stop(Reason::IterationLimit);
        }
        self.accept(value)?;
        self.progress.iterations += 1;
        self.start_probes(None)
    }

    /// The first probe follows the variables' magnitudes, and each later one the scales so far.
    fn ask_at_random(&mut self, site: &Site<'_>, (tried, kept): (usize, usize)) -> Result<()> {
        let (reach, len) =
            (self.progress.check.reach.max(libm::cbrt(self.epsilon())), site.x.len());
        let scales = (kept > 0).then(|| pairs::scales(&self.estimate.ring, len, kept.div_ceil(2)));
        let scales = scales.transpose()?;
        let effects = scales.iter().flatten().zip(&site.x).map(|(scale, x)| x / scale * x);
        let effect = Some(effects.sum::<f64>() / len as f64).filter(|it| it.is_normal());
        let key = Key(self.progress.evaluations);
        self.ask_for(Probing::Random { tried, kept }, |index| {
            let size = match (&scales, effect) {
                (Some(scales), Some(effect)) => scales[index].sqrt() * effect.sqrt(),
                _ => site.size(index),
            };
            let side = if key.with(index as u64).0 & 1 == 0 { 1.0 } else { -1.0 };
            if site.is_free(index) { site.offset(index, side, reach * size) } else { 0.0 }
        })
    }

    fn ask_along_axis(&mut self, audit: Box<Audit>, site: &Site<'_>) -> Result<()> {
        let (axis, offset) = audit.probe(site);
        self.ask_for(Probing::Audit(audit), |index| if index == axis { offset } else { 0.0 })
    }

    fn ask_along_escape(&mut self, is_backwards: bool) -> Result<()> {
        let findings = self.progress.check.findings.as_ref();
        let Some(step) = findings.and_then(|findings| findings.escape.clone()) else {
            return self.stop(Reason::Unconfirmed);
        };
        let sign = if is_backwards { -1.0 } else { 1.0 };
        self.ask_for(Probing::Escape { is_backwards }, |index| sign * step[index])
    }

    /// Asks for the accepted point with each variable moved by its offset, as far as bounds allow.
    pub(super) fn ask_for(
        &mut self,
        probing: Probing,
        offset: impl Fn(usize) -> f64,
    ) -> Result<()> {
        if self.progress.evaluations >= self.options.max_evaluations {
            return self.stop(Reason::EvaluationLimit);
        }
        let largest = self.space.extent().dtype.limits().max;
        self.space.copy(self.trial.x.tensor_mut(), self.accepted.x.tensor())?;
        host::edit(&mut self.trial.x, |index, x| {
            self.limits.clamp(index, (x + offset(index)).min(largest).max(-largest))
        });
        (self.progress.phase, self.progress.check.probing) = (Phase::Probe, Some(probing));
        Ok(())
    }
}
