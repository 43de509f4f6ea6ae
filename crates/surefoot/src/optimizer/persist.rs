//! What an optimizer puts in a checkpoint, and how it takes it back.

use std::collections::HashMap;
use std::path::Path;

use surefoot_kernels::cpu::cpu;
use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::{Result, ensure};

use super::Optimizer;
use super::store::{Slot, State};
use crate::engine::saved::{
    Contents, OwnGroup, Rates, SavedGroup, SavedGuard, SavedOptimizer, SavedParameter,
};
use crate::width::is_other_width;
use crate::{Algorithm, Attachments, Checkpoint};

/// The keys of a group's `base_rates` among its origins, which the PyTorch front uses too.
const BASE_RATES: [&str; 2] = ["base_lr", "adamw_lr"];

impl Optimizer {
    /// Writes a checkpoint. The file is replaced in one step, after the data has reached the disk.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, Attachments::new())
    }

    /// As [`save`](Self::save), with tensors and metadata of your own in the same file.
    pub fn save_with(&self, path: impl AsRef<Path>, attachments: Attachments<'_>) -> Result<()> {
        self.engine.check_whole()?;
        self.queued.as_ref().map(|step| step.outcome().1.clone()).transpose()?;
        let slots = self.store.states.iter().flat_map(|(name, state)| {
            state.slots.iter().map(move |slot| (&**name, &*slot.name, slot.buffer.tensor()))
        });
        self.contents().write(path.as_ref(), slots, &attachments)
    }

    fn contents(&self) -> Contents {
        let groups = self.groups.iter().enumerate().map(|(number, group)| SavedGroup {
            algorithm: group.algorithm.clone(),
            unscheduled: None,
            precision: self.precision,
            parameters: (number > 0).then(|| group.parameters.clone()),
            origins: (BASE_RATES.into_iter().map(str::to_owned))
                .zip(group.base_rates.into_iter().flatten())
                .collect(),
        });
        let mut earlier = self.skipped_on_gpu().into_iter().flat_map(|step| &step.earlier_counters);
        let parameters =
            self.store.states.iter().map(|(name, State { counters, slots, user_values, .. })| {
                let counters = earlier.next().unwrap_or(counters);
                let slots = slots.iter().map(|slot| slot.name.to_string()).collect();
                let (counters, user_values) = (counters.clone(), user_values.clone());
                (name.clone(), SavedParameter { counters, slots, user_values })
            });
        Contents {
            groups: groups.collect(),
            steps: self.steps(),
            lr_scale: self.lr_scale,
            schedule_factor: self.schedule.as_ref().map(|schedule| schedule.factor(self.steps())),
            guard: self.settled_guard().map(SavedGuard::of),
            parameters: parameters.collect(),
            weights: Default::default(),
        }
    }

    /// Continues from a checkpoint: [`Checkpoint::open`], then [`restore`](Self::restore).
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.restore(&Checkpoint::open(path)?)
    }

    /// Takes a checkpoint's state, counters, options, rounding and seed in place of its own.
    ///
    /// The checkpoint may come from any front. Each parameter must have the algorithm that it had,
    /// and those of one group must have had the same options. The groups, the guard and the
    /// schedule stay as you set them, and carry on from the saved counters. So does a dtype that you
    /// chose for the state, to which the next step converts it. A checkpoint that is
    /// refused changes nothing.
    pub fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        // A device's failure is what a checkpoint mends.
        self.settle().ok();
        let saved = SavedOptimizer::new(checkpoint)?;
        let (own, theirs) = (&self.store.states, &saved.contents.parameters);
        ensure!(
            own.is_empty() || theirs.is_empty() || theirs.keys().any(|name| own.contains_key(name)),
            Mismatch,
            "the checkpoint has none of this optimizer's parameters, so it is another model's"
        );
        let names = Vec::from_iter(saved.names());
        let options = self.fitted_options(&saved, &names)?;
        let precision =
            self.precision.resuming(saved.precision(&names, true)?.unwrap_or(self.precision));
        let guard = self.guard.as_ref().map(|guard| saved.resume(guard)).transpose()?;
        let mut created = self.missing_slots(&saved)?;

        // The file has been verified, so from here on only the disk or a device can fail.
        self.engine.set_interrupted(true);
        let mut old = std::mem::take(&mut self.store.states);
        for (name, SavedParameter { counters, slots: wanted, user_values }) in
            &saved.contents.parameters
        {
            let mut slots = old.swap_remove(name).map(|state| state.slots).unwrap_or_default();
            let new = created.remove(name).unwrap_or_default();
            slots.retain(|slot| {
                wanted.contains(&*slot.name) && new.iter().all(|it| it.name != slot.name)
            });
            slots.extend(new);
            for Slot { name: slot, buffer, .. } in &mut slots {
                saved.read(name, slot, buffer.tensor_mut())?;
            }
            let (counters, user_values) = (counters.clone(), user_values.clone());
            self.store
                .states
                .insert(name.clone(), State { counters, slots, user_values, is_new: false });
        }
        for (group, fitted) in self.groups.iter_mut().zip(options) {
            (group.algorithm, group.base_rates) = fitted;
        }
        (self.precision, self.guard) = (precision, guard);
        (self.lr_scale, self.steps) = (saved.contents.lr_scale, saved.contents.steps);
        self.engine.set_interrupted(false);
        Ok(())
    }

    /// What each group's options and base rates are to become.
    fn fitted_options(
        &self,
        saved: &SavedOptimizer<'_>,
        names: &[&str],
    ) -> Result<Vec<(Algorithm, Option<[f64; 2]>)>> {
        let mut members = vec![Vec::new(); self.groups.len()];
        for &name in names {
            members[self.group_number(name)].push(name);
        }
        let rates = if self.schedule.is_some() { Rates::Unscheduled } else { Rates::AsSet };
        let fitted =
            self.groups.iter().zip(&members).enumerate().map(|(number, (group, names))| {
                let own = OwnGroup { algorithm: &group.algorithm, names, is_open: number == 0 };
                let Some(algorithm) = saved.options(&own, rates)? else {
                    return Ok((group.algorithm.clone(), group.base_rates));
                };
                // Before the first step, no name leads to the group of all other parameters.
                let first = names.iter().find_map(|name| saved.group_of(name));
                let base_rates = first.or(saved.contents.groups.first()).and_then(|theirs| {
                    let [lr, adamw_lr] = BASE_RATES.map(|key| theirs.origins.get(key).copied());
                    Some([lr?, adamw_lr?]).filter(|_| theirs.algorithm == algorithm)
                });
                Ok((algorithm, base_rates))
            });
        fitted.collect()
    }

    /// Buffers for the slots that only the checkpoint has. The others are overwritten where they
    /// are, so there is never a second copy.
    fn missing_slots<'a>(
        &self,
        saved: &'a SavedOptimizer<'_>,
    ) -> Result<HashMap<&'a String, Vec<Slot>>> {
        let mut created = HashMap::<_, Vec<_>>::new();
        for (name, parameter) in &saved.contents.parameters {
            let own = self.store.states.get(name).into_iter().flat_map(|state| &state.slots);
            let own: HashMap<_, _> = own.map(|slot| (&*slot.name, slot.buffer.tensor())).collect();
            for slot in &parameter.slots {
                let ((dtype, shape), own) = (saved.slot(name, slot)?, own.get(&**slot));
                if let Some(own) = own {
                    let expected =
                        if is_other_width(own.dtype(), dtype) { dtype } else { own.dtype() };
                    saved.expect_slot(name, slot, (expected, own.shape()))?;
                }
                if own.is_none_or(|own| own.dtype() != dtype) {
                    let buffer = Buffer::zeros(cpu(), dtype, shape)?;
                    created.entry(name).or_default().push(Slot::new(slot.clone().into(), buffer));
                }
            }
        }
        Ok(created)
    }
}
