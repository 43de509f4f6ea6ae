//! How much of a step's observations enters the factors, and the unit that the loss is measured in.
//!
//! A factor forgets slowly and the unit never falls, so no single batch may decide either. A
//! layer's first observation is therefore provisional: a second of another size replaces it. Once
//! two agree, an outlier is scaled down.

use super::{Kfac, OBSERVATIONS, UNIT};
use crate::slices;
use crate::state::Counters;

/// An observation is an outlier if its trace is this many times that of its factor.
const OUTLIER: f64 = 16.0;
/// As the loss vanishes, the largest output factor keeps this trace. The empirical Fisher would
/// vanish too, where the true curvature does not, and a run that had converged would spike.
const LEAST_TRACE: f64 = 0.03;
/// The square of a unit in this range is a normal number.
const UNITS: (f64, f64) = (1e-150, 1e150);

/// The traces of a layer's sums, and of its factors before the step.
type Traces = [f64; 4];

/// What is known of a layer before its step.
#[derive(Debug)]
pub(crate) struct Prior {
    options: Kfac,
    observations: f64,
    saved_unit: f64,
    /// The traces, and what turns each sum into a factor, if the step brings observations.
    observed: Option<(Traces, [f64; 2])>,
    /// Set by [`agree_on_unit`]: whether its factors are kept, and the new [`UNIT`].
    continues: bool,
    next_unit: f64,
}

/// `factor = keep * factor + add * sum`, for the inputs and then for the outputs.
pub(super) struct FactorUpdate {
    pub keep: [f64; 2],
    pub add: [f64; 2],
    /// The layer's new [`OBSERVATIONS`] and [`UNIT`].
    pub observations: f64,
    pub unit: f64,
}

/// The unit that a saved value stands for.
pub(super) fn unit_of(saved: f64) -> f64 {
    if saved == 0.0 { 1.0 } else { saved.clamp(UNITS.0, UNITS.1) }
}

/// Decides what the layers share. Their order changes no bit.
pub(crate) fn agree_on_unit(layers: &mut [Prior]) {
    let is_legacy = layers.iter().any(Prior::predates_units);
    let settled = layers.iter().filter(|it| it.is_settled()).map(Prior::unit).reduce(f64::max);
    // The largest, since all layers but the last may start with output gradients of zero.
    let traces = layers.iter().filter_map(Prior::sizes).map(|(seen, _)| seen[1]);
    let largest = traces.fold(0.0, f64::max);
    if let Some(unit) = settled.filter(|_| !is_legacy && largest > 0.0) {
        let boost = (LEAST_TRACE * unit * unit / largest).clamp(1.0, UNITS.1);
        layers.iter_mut().flat_map(|it| &mut it.observed).for_each(|(_, by)| by[1] *= boost);
    }

    let has_unit = settled.is_some();
    let continues = |it: &Prior| {
        it.is_settled()
            || (it.is_confirmed() && (has_unit || agree(largest, slices::square(it.unit()))))
    };
    let unit = if is_legacy {
        0.0
    } else {
        let needed =
            layers.iter().filter(|it| continues(it)).map(Prior::needed_unit).reduce(f64::max);
        unit_of(needed.unwrap_or(largest.sqrt()))
    };
    layers.iter_mut().for_each(|it| (it.continues, it.next_unit) = (continues(it), unit));
}

/// Zero agrees with nothing, since it says nothing of scale.
fn agree(a: f64, b: f64) -> bool {
    a < OUTLIER * b && b < OUTLIER * a
}

impl Prior {
    pub fn new(options: &Kfac, counters: &Counters, observed: Option<(Traces, [f64; 2])>) -> Self {
        let [observations, saved_unit] =
            [OBSERVATIONS, UNIT].map(|name| counters.scalars.get(name).unwrap_or(0.0));
        Self {
            options: options.clone(),
            observations,
            saved_unit,
            observed,
            continues: false,
            next_unit: 0.0,
        }
    }

    fn unit(&self) -> f64 {
        unit_of(self.saved_unit)
    }

    fn predates_units(&self) -> bool {
        self.observations > 0.0 && self.saved_unit == 0.0
    }

    fn is_settled(&self) -> bool {
        self.observations > 1.0 || self.predates_units()
    }

    /// Whether this step's observation is of about the size of an earlier one.
    fn is_confirmed(&self) -> bool {
        let agrees = |(seen, held): ([f64; 2], [f64; 2])| (0..2).all(|i| agree(seen[i], held[i]));
        self.observations > 0.0 && self.sizes().is_some_and(agrees)
    }

    /// The traces of this step's factors and of the averaged ones, both without the unit.
    fn sizes(&self) -> Option<([f64; 2], [f64; 2])> {
        let ([sums @ .., inputs, outputs], multipliers) = self.observed?;
        Some((
            [0, 1].map(|i| sums[i] * multipliers[i]),
            [inputs, outputs * slices::square(self.unit())],
        ))
    }

    /// Its unit, raised if output gradients that began small have outgrown it.
    fn needed_unit(&self) -> f64 {
        let held = self.sizes().map_or(0.0, |(_, held)| held[1]);
        self.unit().max((held / OUTLIER).sqrt())
    }

    /// What becomes of its observations, if it has any.
    pub(super) fn factor_update(&self) -> Option<FactorUpdate> {
        let (continues, unit) = (self.continues, self.next_unit);
        let ((seen, held), (_, multipliers)) = (self.sizes()?, self.observed?);
        let (square, decay) = (slices::square(unit_of(unit)), self.options.factor_decay);
        let observations = if continues { self.observations + 1.0 } else { 1.0 };
        // This rate keeps the average free of its start at zero.
        let rate = (1.0 - decay) / (1.0 - libm::pow(decay, observations));
        let add = [0, 1].map(|i| {
            // Curvature below the damping does no harm, so a factor can always grow back from zero.
            let harmless = self.options.damping * square / held[1 - i].max(seen[1 - i]);
            let limit = OUTLIER * held[i].max(harmless);
            let share = if continues && seen[i] > limit { limit / seen[i] } else { 1.0 };
            rate * share * multipliers[i] / [1.0, square][i]
        });
        let keep = [1.0 - rate, (1.0 - rate) * slices::square(self.unit()) / square];
        Some(FactorUpdate { keep, add, observations, unit })
    }
}
