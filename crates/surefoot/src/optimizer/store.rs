//! The state of every parameter, lent to the engine for a step.

use std::collections::{HashMap, HashSet};

use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::{Result, error};

use crate::engine::{Action, Counters, LayerTask, Precision, Slot, SlotSpecs, Task, slot_specs};
use crate::param::Checked;
use crate::{Algorithm, Report};

#[derive(Debug, Default)]
pub(super) struct Store {
    pub states: HashMap<String, State>,
}

#[derive(Debug)]
pub(super) struct State {
    pub counters: Counters,
    pub slots: Vec<(String, Buffer)>,
}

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
        let mut seen = HashSet::with_capacity(params.len());
        if let Some(Checked { name, .. }) = params.iter().find(|param| !seen.insert(&*param.name)) {
            return Err(error!(InvalidInput, "it is passed twice").in_parameter(name));
        }

        let mut loans: Vec<Loan> = params.iter().map(|param| self.take(&param.name)).collect();
        let mut layers = layers.into_iter();
        let tasks = params.iter_mut().zip(&mut loans).map(|(param, loan)| {
            let (algorithm, layer) = (algorithm_of(&param.name), layers.next().flatten());
            loan.equip(param, layer.as_ref(), algorithm, precision, action)
                .map_err(|error| error.in_parameter(&param.name))?;
            Ok(Task { layer: layer.map(Box::new), ..loan.task(param, algorithm, precision) })
        });
        let result = tasks.collect::<Result<_>>().and_then(run);

        let applied = result.as_ref().is_ok_and(|report| !report.skipped());
        for Loan { name, mut state, specs, was_stored, old_slots } in loans {
            if applied {
                state.slots.retain(|(slot, _)| {
                    !specs.iter().any(|spec| spec.consumed && spec.name == *slot)
                });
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
        let (name, state) = stored.unwrap_or_else(|| {
            (name.to_owned(), State { counters: Counters::new(name), slots: Vec::new() })
        });
        Loan { old_slots: state.slots.len(), name, state, specs: SlotSpecs::new(), was_stored }
    }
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
        let (weight, State { counters, slots }) = (&param.weight, &mut self.state);
        self.specs =
            slot_specs(algorithm, precision, action, weight.shape(), weight.dtype(), counters)?;
        if let Some(layer) = layer {
            layer.form.list_slots(algorithm, weight.shape(), weight.dtype(), &mut self.specs)?;
        }
        for spec in &self.specs {
            match slots.iter_mut().find(|(name, _)| *name == spec.name) {
                None => slots.push((
                    spec.name.to_string(),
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
        let Self { state: State { counters, slots }, specs, old_slots, .. } = self;
        let position = |name: &str| specs.iter().position(|spec| spec.name == name);
        let listed = slots.iter_mut().enumerate().filter(|(_, (name, _))| position(name).is_some());
        let lend = |(index, (name, buffer)): (usize, &'a mut (String, Buffer))| Slot {
            name,
            tensor: buffer.tensor_mut(),
            fresh: index >= *old_slots,
        };
        let mut slots: smallvec::SmallVec<_> = listed.map(lend).collect();
        slots.sort_by_key(|slot: &Slot<'_>| position(slot.name));
        Task {
            name: &param.name,
            algorithm,
            precision,
            weight: param.weight.reborrow(),
            grad: param.grad.as_ref().map(|grad| grad.share()),
            slots,
            counters,
            shard: None,
            layer: None,
        }
    }
}
