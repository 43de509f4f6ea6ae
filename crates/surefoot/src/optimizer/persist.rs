//! What an optimizer puts in a checkpoint, and how it takes it back.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use serde::{Deserialize, Serialize};
use surefoot_kernels::cpu::cpu;
use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::{Result, ensure, error};

use super::store::State;
use super::{Group, Optimizer};
use crate::checkpoint::{self, Attachments, Checkpoint};
use crate::engine::{Counters, GuardCounters, GuardState, Precision};
use crate::options::NON_NEGATIVE;

const KIND: &str = "optimizer";

#[derive(Serialize, Deserialize)]
struct Contents {
    groups: Vec<Group>,
    precision: Precision,
    lr_scale: f64,
    steps: u64,
    guard: Option<GuardCounters>,
    dynamic_loss_scale: bool,
    parameters: BTreeMap<String, SavedParameter>,
}

#[derive(Serialize, Deserialize)]
struct SavedParameter {
    #[serde(flatten)]
    counters: Counters,
    slots: Vec<String>,
}

fn key(parameter: &str, slot: &str) -> String {
    format!("state/{parameter}/{slot}")
}

impl Optimizer {
    /// Writes a checkpoint. The file is replaced in one step, after the data has reached the disk.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, &Attachments::new())
    }

    /// As [`save`](Self::save), with tensors and metadata of your own in the same file.
    pub fn save_with(&self, path: impl AsRef<Path>, attachments: &Attachments<'_>) -> Result<()> {
        self.engine.check_whole()?;
        let (mut parameters, mut tensors) = (BTreeMap::new(), Vec::new());
        for (name, State { counters, slots }) in &self.store.states {
            tensors.extend(slots.iter().map(|(slot, buffer)| (key(name, slot), buffer.tensor())));
            let slots = slots.iter().map(|(slot, _)| slot.clone()).collect();
            parameters.insert(name.clone(), SavedParameter { counters: counters.clone(), slots });
        }
        let contents = Contents {
            groups: self.groups.clone(),
            precision: self.precision,
            lr_scale: self.lr_scale,
            steps: self.steps,
            guard: self.guard.as_ref().map(|guard| guard.counters()),
            dynamic_loss_scale: self.guard.as_ref().is_some_and(GuardState::has_dynamic_scale),
            parameters,
        };
        checkpoint::write(path.as_ref(), KIND, &contents, tensors, attachments)
    }

    /// Continues from a checkpoint: [`Checkpoint::open`], then [`restore`](Self::restore).
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.restore(&Checkpoint::open(path)?)
    }

    /// Takes a checkpoint's state, counters, group options, rounding and seed in place of its own.
    ///
    /// The groups must have the same algorithms and parameters as when it was saved. The guard and
    /// the schedule stay as you set them, and carry on from the saved counters. A checkpoint that
    /// is refused changes nothing.
    pub fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let contents: Contents = checkpoint.contents(KIND)?;
        contents.check().map_err(|cause| checkpoint.damaged(cause))?;
        self.check_groups(&contents.groups)?;
        let (own, saved) = (&self.store.states, &contents.parameters);
        ensure!(
            own.is_empty() || saved.is_empty() || saved.keys().any(|name| own.contains_key(name)),
            Mismatch,
            "the checkpoint has none of this optimizer's parameters, so it is another model's"
        );
        let guard = match (&self.guard, contents.guard) {
            (Some(guard), Some(mut saved)) => {
                if !contents.dynamic_loss_scale {
                    saved.loss_scale = guard.loss_scale();
                }
                Some(guard.resumed(saved).map_err(|cause| checkpoint.damaged(cause))?)
            }
            (guard, _) => guard.clone(),
        };

        // Slots that exist are overwritten where they are, so there is never a second copy.
        let mut created = HashMap::new();
        for (name, saved) in &contents.parameters {
            for slot in &saved.slots {
                let (dtype, shape) = checkpoint.describe_own(&key(name, slot))?;
                let slots = self.store.states.get(name).map_or(&[][..], |state| &state.slots);
                match slots
                    .iter()
                    .find(|(other, _)| other == slot)
                    .map(|(_, buffer)| buffer.tensor())
                {
                    None => {
                        drop(created.insert(key(name, slot), Buffer::zeros(cpu(), dtype, shape)?))
                    }
                    Some(own) if (own.dtype(), own.shape()) == (dtype, shape) => {}
                    Some(own) => {
                        let own = format!("{} {:?}", own.dtype(), own.shape());
                        let error = error!(
                            Mismatch,
                            "its state {slot:?} is {own}, but {dtype} {shape:?} in the checkpoint"
                        );
                        return Err(error.in_parameter(name));
                    }
                }
            }
        }

        // The file has been verified, so from here on only the disk or a device can fail.
        self.engine.set_interrupted(true);
        let mut old = std::mem::take(&mut self.store.states);
        for (name, saved) in contents.parameters {
            let mut old_slots: HashMap<_, _> =
                old.remove(&name).into_iter().flat_map(|state| state.slots).collect();
            let mut slots = Vec::new();
            for slot in saved.slots {
                let key = key(&name, &slot);
                let mut buffer = old_slots
                    .remove(&slot)
                    .or_else(|| created.remove(&key))
                    .expect("a buffer for each slot");
                checkpoint.read_own(&key, buffer.tensor_mut())?;
                slots.push((slot, buffer));
            }
            self.store.states.insert(name, State { counters: saved.counters, slots });
        }
        (self.groups, self.precision, self.guard) = (contents.groups, contents.precision, guard);
        (self.lr_scale, self.steps) = (contents.lr_scale, contents.steps);
        self.engine.set_interrupted(false);
        Ok(())
    }

    fn check_groups(&self, saved: &[Group]) -> Result<()> {
        let (ours, theirs) = (self.groups.len(), saved.len());
        ensure!(
            ours == theirs,
            Mismatch,
            "the optimizer has {ours} groups, but the checkpoint has {theirs}"
        );
        for (number, (own, saved)) in self.groups.iter().zip(saved).enumerate() {
            let (ours, theirs) = (own.algorithm.name(), saved.algorithm.name());
            ensure!(
                ours == theirs,
                Mismatch,
                "group {number} uses {ours}, but {theirs} in the checkpoint"
            );
            if let Some(name) = own.parameters.symmetric_difference(&saved.parameters).next() {
                return Err(error!(
                    Mismatch,
                    "only one of the optimizer and the checkpoint has it in group {number}"
                )
                .in_parameter(name));
            }
        }
        Ok(())
    }
}

impl Contents {
    /// A checksum shows that a file is as it was written, not that its writer was right.
    fn check(&self) -> Result<()> {
        NON_NEGATIVE.check("the learning rate's scale", &self.lr_scale)?;
        ensure!(self.steps < 1 << 53, BadCheckpoint, "its step count is {}", self.steps);
        self.groups.iter().try_for_each(|group| group.algorithm.clone().validated().map(drop))?;
        for (name, SavedParameter { counters, slots }) in &self.parameters {
            counters.check().map_err(|error| error.in_parameter(name))?;
            let distinct: std::collections::HashSet<_> =
                slots.iter().filter(|slot| !slot.contains('/')).collect();
            ensure!(
                distinct.len() == slots.len(),
                BadCheckpoint,
                "{name:?} has the slots {slots:?}"
            );
        }
        Ok(())
    }
}
