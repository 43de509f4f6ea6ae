//! The state of every parameter, lent to the engine for a step.

use std::borrow::Cow;
use std::mem::take;

use indexmap::IndexMap;
use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::{Result, error};

use crate::Param;
use crate::engine::{Setup, StepPlan};
use crate::state::{Counters, SlotSpec, WEIGHT_SLOTS};
use crate::width::recode;

/// By name. The parameters of the last step come first, in their order, so a step like it finds
/// each one's state without a search.
#[derive(Debug, Default)]
pub(super) struct Store {
    pub states: IndexMap<String, State>,
}

#[derive(Debug, Default)]
pub(super) struct State {
    pub counters: Counters,
    pub slots: Vec<Slot>,
    /// As in [`SavedParameter`](crate::engine::saved::SavedParameter).
    pub user_values: Option<String>,
    /// Whether it was made for the action that is under way.
    pub is_new: bool,
}

#[derive(Debug)]
pub(super) struct Slot {
    pub name: Cow<'static, str>,
    pub buffer: Buffer,
    /// Whether it was made for the action that is under way, and whether that uses it up.
    is_new: bool,
    is_consumed: bool,
}

impl Slot {
    pub fn new(name: Cow<'static, str>, buffer: Buffer) -> Self {
        Self { name, buffer, is_new: false, is_consumed: false }
    }
}

impl Store {
    pub fn contains(&self, name: &str) -> bool {
        self.states.contains_key(name)
    }

    /// Puts the states of these parameters first, and makes those that are missing.
    pub fn arrange(&mut self, params: &[Param<'_>]) -> Result<()> {
        for (position, Param { name, .. }) in params.iter().enumerate() {
            if self.states.get_index(position).is_some_and(|(own, _)| own == name) {
                continue;
            }
            let found = self.states.get_index_of(&**name).unwrap_or_else(|| {
                self.states
                    .insert_full(name.to_string(), State { is_new: true, ..State::default() })
                    .0
            });
            if found < position {
                return Err(error!(InvalidInput, "it is passed twice").in_parameter(name));
            }
            self.states.swap_indices(position, found);
        }
        Ok(())
    }

    /// Adds parameters that have been arranged to a plan, with the slots that it asks for.
    pub fn lend<'a, 'p: 'a, 's>(
        &'a mut self,
        params: impl Iterator<Item = Param<'p>>,
        plan: &mut StepPlan<'a>,
        setup_of: impl Fn(&str) -> Setup<'s>,
    ) -> Result<()> {
        for (param, (name, State { counters, slots, .. })) in params.zip(&mut self.states) {
            let added = param.tensors.and_then(|(weight, grad)| {
                let class = plan.classify(setup_of(name), &weight, counters)?;
                let specs = plan.slots(class);
                specs.iter().try_for_each(|spec| fit_width(slots, spec, specs))?;
                for (position, spec) in specs.iter().enumerate() {
                    if slots.iter().all(|slot| slot.name != spec.name) {
                        let buffer = Buffer::zeros(weight.device(), spec.dtype(), &spec.shape)?;
                        slots.push(Slot { is_new: true, ..Slot::new(spec.name.into(), buffer) });
                    }
                    let found = slots.iter().position(|slot| slot.name == spec.name);
                    slots.swap(position, found.expect("it is there now"));
                    slots[position].is_consumed = spec.is_consumed;
                    slots[position].buffer.move_to(weight.device())?;
                }
                let lent =
                    slots[..specs.len()].iter_mut().map(|it| (it.buffer.tensor_mut(), it.is_new));
                plan.add(name, class, (weight, grad), counters, lent)
            });
            added.map_err(|error| error.in_parameter(name))?;
        }
        Ok(())
    }

    /// Keeps what was made for an action on the first `count` states if it was applied, or drops it.
    pub fn settle(&mut self, count: usize, is_applied: bool) {
        for position in (0..count.min(self.states.len())).rev() {
            let State { counters, slots, is_new, .. } = &mut self.states[position];
            slots.retain_mut(|slot| {
                let (is_new, is_consumed) = (take(&mut slot.is_new), take(&mut slot.is_consumed));
                if is_applied { !is_consumed } else { !is_new }
            });
            if take(is_new) && counters.step == 0 && slots.is_empty() {
                self.states.swap_remove_index(position);
            }
        }
    }
}

/// Converts the array of a slot, if it is there in another width. A weight keeps only the second
/// plane that it uses.
fn fit_width(slots: &mut Vec<Slot>, spec: &SlotSpec, specs: &[SlotSpec]) -> Result<()> {
    if spec.is_plane_of_weight() {
        slots.retain(|slot| slot.name == spec.name || !WEIGHT_SLOTS.contains(&&*slot.name));
    }
    let find = |name: &str| Some(slots.iter().find(|slot| slot.name == name)?.buffer.tensor());
    let Some(old) = spec.in_other_width(|name| Some(find(name)?.dtype())) else { return Ok(()) };
    let from = Vec::from_iter(old.iter().filter_map(|name| find(name)));
    let make = |it: &SlotSpec| {
        Ok(Slot::new(it.name.into(), Buffer::zeros(from[0].device(), it.dtype(), &it.shape)?))
    };
    let mut new = spec.planes(specs).map(make).collect::<Result<Vec<_>>>()?;
    recode(new.iter_mut().map(|slot| slot.buffer.tensor_mut()).collect(), from, None)?;
    slots.retain(|slot| !old.contains(&&*slot.name) && new.iter().all(|it| it.name != slot.name));
    slots.extend(new);
    Ok(())
}
