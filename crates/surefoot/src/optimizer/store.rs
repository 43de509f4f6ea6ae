//! The state of every parameter, lent to the engine for a step.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use smallvec::SmallVec;
use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::{Result, error};

use super::collect;
use crate::engine::{Action, Counters, LayerTask, Precision, Slot, SlotSpecs, Task, slot_specs};
use crate::param::Checked;
use crate::{Algorithm, Report};

#[derive(Debug, Default)]
pub(super) struct Store {
    pub states: HashMap<String, State>,
}

#[derive(Debug, Default)]
pub(super) struct State {
    pub counters: Counters,
    pub slots: Slots,
    /// As in [`SavedParameter`](crate::engine::saved::SavedParameter).
    pub user_values: Option<String>,
}

/// Each with its name.
pub(super) type Slots = Vec<(Cow<'static, str>, Buffer)>;

/// A parameter's state while it is out of the store, and what it takes to undo its changes.
struct Loan {
    name: String,
    state: State,
    specs: SlotSpecs,
    was_stored: bool,
    old_slots: usize,
}

impl Store {
    pub fn contains(&self, name: &str) -> bool {
        self.states.contains_key(name)
    }

    /// Makes the slots that are missing and calls `run`. They are kept only if it applies the action.
    pub fn lend<'g>(
        &mut self,
        params: &mut [Checked<'_>],
        layers: Vec<Option<LayerTask<'_>>>,
        algorithm_of: impl Fn(&str) -> &'g Algorithm,
        precision: Precision,
        action: Action,
        run: impl FnOnce(Vec<Task<'_>>) -> Result<Report>,
    ) -> Result<Report> {
        let mut loans: Vec<Loan> = params.iter().map(|param| self.take(&param.name)).collect();
        let distinct = check_distinct(&loans);
        let mut layers = layers.into_iter();
        let tasks = params.iter_mut().zip(&mut loans).map(|(param, loan)| {
            let (algorithm, layer) = (algorithm_of(&param.name), layers.next().flatten());
            loan.equip(param, layer.as_ref(), algorithm, precision, action)
                .map_err(|error| error.in_parameter(&param.name))?;
            Ok(Task { layer: layer.map(Box::new), ..loan.task(param, algorithm, precision) })
        });
        let result = distinct.and_then(|()| collect(tasks)).and_then(run);

        let applied = result.as_ref().is_ok_and(|report| !report.skipped());
        for Loan { name, mut state, specs, was_stored, old_slots } in loans {
            if applied {
                for spec in specs.iter().filter(|spec| spec.consumed) {
                    state.slots.retain(|(slot, _)| *slot != spec.name);
                }
            } else {
                state.slots.truncate(old_slots);
            }
            if was_stored || state.counters.step > 0 || !state.slots.is_empty() {
                self.states.insert(name, state);
            }
        }
        result
    }

    fn take(&mut self, name: &str) -> Loan {
        let stored = self.states.remove_entry(name);
        let was_stored = stored.is_some();
        let (name, state) = stored.unwrap_or_else(|| (name.to_owned(), State::default()));
        Loan { old_slots: state.slots.len(), name, state, specs: SlotSpecs::new(), was_stored }
    }
}

fn check_distinct(loans: &[Loan]) -> Result<()> {
    // State can be taken out only once.
    if loans.iter().all(|loan| loan.was_stored) {
        return Ok(());
    }
    let mut seen = HashSet::with_capacity(loans.len());
    let twice = loans.iter().find(|loan| !seen.insert(&loan.name));
    twice.map_or(Ok(()), |loan| {
        Err(error!(InvalidInput, "it is passed twice").in_parameter(&loan.name))
    })
}

impl Loan {
    /// Sees that every slot exists, on the weight's device.
    fn equip(
        &mut self,
        param: &Checked<'_>,
        layer: Option<&LayerTask<'_>>,
        algorithm: &Algorithm,
        precision: Precision,
        action: Action,
    ) -> Result<()> {
        let (weight, State { counters, slots, .. }) = (&param.weight, &mut self.state);
        self.specs =
            slot_specs(algorithm, precision, action, weight.shape(), weight.dtype(), counters)?;
        if let Some(layer) = layer {
            layer.form.list_slots(algorithm, weight.shape(), weight.dtype(), &mut self.specs)?;
        }
        for spec in &self.specs {
            match slots.iter_mut().find(|(name, _)| *name == spec.name) {
                None => slots.push((
                    spec.name.clone(),
                    Buffer::zeros(weight.device(), spec.dtype, &spec.shape)?,
                )),
                Some((_, buffer)) => buffer.move_to(weight.device())?,
            }
        }
        Ok(())
    }

    fn task<'a>(
        &'a mut self,
        param: &'a mut Checked<'_>,
        algorithm: &'a Algorithm,
        precision: Precision,
    ) -> Task<'a> {
        let Self { state: State { counters, slots, .. }, specs, old_slots, .. } = self;
        let mut lent = SmallVec::new();
        for (index, (name, buffer)) in slots.iter_mut().enumerate() {
            if let Some(spec) = specs.iter().find(|spec| spec.name == *name) {
                lent.push(Slot { spec, tensor: buffer.tensor_mut(), fresh: index >= *old_slots });
            }
        }
        Task {
            name: &param.name,
            algorithm,
            precision,
            weight: param.weight.reborrow(),
            grad: param.grad.as_ref().map(|grad| grad.share()),
            slots: lent,
            counters,
            shard: None,
            layer: None,
        }
    }
}
