//! What a checkpoint says of an optimizer. Every front writes and reads it through this.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use serde::{Deserialize, Serialize};
use surefoot_kernels::{Result, ensure, error};

use super::{Attachments, Checkpoint, stored_dtype};
use crate::guard::{GuardCounters, GuardState};
use crate::options::NON_NEGATIVE;
use crate::precision::Precision;
use crate::state::Counters;
use crate::{Algorithm, Dtype, Tensor};

const KIND: &str = "optimizer";

/// All of an optimizer but the elements of its slots.
#[derive(Debug, Serialize, Deserialize)]
pub struct Contents {
    /// No parameter is in two.
    pub groups: Vec<SavedGroup>,
    /// The steps that were applied.
    pub steps: u64,
    /// Multiplies every rate.
    pub lr_scale: f64,
    /// Multiplies every rate of the next step too, if there is a [`Schedule`](crate::Schedule).
    pub schedule_factor: Option<f64>,
    /// The guard's counters.
    pub guard: Option<SavedGuard>,
    /// The parameters that have state.
    pub parameters: BTreeMap<String, SavedParameter>,
    /// The weights, as far as the front knows them between steps.
    pub weights: BTreeMap<String, SavedWeight>,
}

/// Parameters that share their options.
#[derive(Debug, Serialize, Deserialize)]
pub struct SavedGroup {
    /// The options as they are set.
    pub algorithm: Algorithm,
    /// The options at the base rate, if a scheduler works by overwriting the rate, as PyTorch's do.
    pub unscheduled: Option<Algorithm>,
    /// How its weights and state are stored.
    pub precision: Precision,
    /// `None` stands for all that no other group names.
    pub parameters: Option<BTreeSet<String>>,
    /// The numbers that a front derived its rates from, which other fronts can ignore.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub origins: BTreeMap<String, f64>,
}

/// A guard's counters.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SavedGuard {
    /// The numbers.
    #[serde(flatten)]
    pub counters: GuardCounters,
    /// Whether the loss scale is state. If not, it was an option.
    pub dynamic: bool,
}

/// One parameter's state.
#[derive(Debug, Serialize, Deserialize)]
pub struct SavedParameter {
    /// Its plain numbers.
    #[serde(flatten)]
    pub counters: Counters,
    /// The names of its tensors.
    pub slots: BTreeSet<String>,
    /// What else the user keeps in the state, as the front's own text. Other fronts pass it on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user_values: Option<String>,
}

/// What decides which options reach a weight.
#[derive(Debug, Serialize, Deserialize)]
pub struct SavedWeight {
    pub(super) dtype: safetensors::Dtype,
    pub(super) shape: Vec<usize>,
}

impl SavedGuard {
    /// What to save of a guard.
    pub fn of(guard: &GuardState) -> Self {
        Self { counters: guard.counters(), dynamic: guard.has_dynamic_scale() }
    }

    /// `guard` as it carries on from these counters.
    pub fn resume(self, guard: &GuardState) -> Result<GuardState> {
        let loss_scale = if self.dynamic { self.counters.loss_scale } else { guard.loss_scale() };
        guard.resumed(GuardCounters { loss_scale, ..self.counters })
    }
}

impl SavedWeight {
    /// A weight of this dtype and shape.
    pub fn new(dtype: Dtype, shape: Vec<usize>) -> Self {
        Self { dtype: stored_dtype(dtype), shape }
    }
}

fn key(parameter: &str, slot: &str) -> String {
    format!("state/{parameter}/{slot}")
}

impl Contents {
    /// Writes a checkpoint. `slots` has each listed slot after its parameter's name and its own.
    pub fn write<'a>(
        &self,
        path: &Path,
        slots: impl IntoIterator<Item = (&'a str, &'a str, Tensor<'a>)>,
        attachments: &Attachments<'_>,
    ) -> Result<()> {
        // Never a file that could not be loaded.
        self.check()?;
        let tensors = slots.into_iter().map(|(name, slot, tensor)| (key(name, slot), tensor));
        super::write(path, KIND, self, tensors.collect(), attachments)
    }

    /// Refuses what no run can have produced, and finds each named parameter's group.
    fn check(&self) -> Result<HashMap<String, usize>> {
        NON_NEGATIVE.check("the learning rate's scale", &self.lr_scale)?;
        ensure!(self.steps < 1 << 53, InvalidInput, "the step count is {}", self.steps);
        let open = self.groups.iter().filter(|group| group.parameters.is_none()).count();
        ensure!(open <= 1, InvalidInput, "{open} groups claim all other parameters");

        let mut group_of = HashMap::new();
        for (number, group) in self.groups.iter().enumerate() {
            for algorithm in group.unscheduled.iter().chain([&group.algorithm]) {
                algorithm.clone().validated()?;
            }
            for name in group.parameters.iter().flatten() {
                if group_of.insert(name.clone(), number).is_some() {
                    return Err(error!(InvalidInput, "it is in two groups").in_parameter(name));
                }
            }
        }
        for (name, SavedParameter { counters, slots, .. }) in &self.parameters {
            let checked = match slots.iter().find(|slot| slot.contains('/')) {
                Some(slot) => Err(error!(InvalidInput, "its state {slot:?} has a '/' in its name")),
                None if open == 0 && !group_of.contains_key(name) => {
                    Err(error!(InvalidInput, "it is in no group"))
                }
                None => counters.check(),
            };
            checked.map_err(|error| error.in_parameter(name))?;
        }
        Ok(group_of)
    }
}

impl Checkpoint {
    /// The names of the parameters whose state an optimizer saved here, in order. A new optimizer
    /// knows no names, so compare these with your model's to refuse another model's checkpoint.
    pub fn parameter_names(&self) -> Result<Vec<String>> {
        Ok(SavedOptimizer::new(self)?.contents.parameters.into_keys().collect())
    }
}

/// The optimizer in an open checkpoint.
pub struct SavedOptimizer<'a> {
    /// What the file says. A front may add what it knows of the weights.
    pub contents: Contents,
    checkpoint: &'a Checkpoint,
    group_of: HashMap<String, usize>,
    open_group: Option<usize>,
}

impl<'a> SavedOptimizer<'a> {
    /// Checks the contents: a checksum shows that a file is whole, not that its writer was right.
    pub fn new(checkpoint: &'a Checkpoint) -> Result<Self> {
        let contents: Contents = checkpoint.contents(KIND)?;
        let group_of = contents.check().map_err(|cause| checkpoint.damaged(cause))?;
        let open_group = contents.groups.iter().position(|group| group.parameters.is_none());
        Ok(Self { contents, checkpoint, group_of, open_group })
    }

    /// The parameters that a group names or that have state, in order.
    pub(crate) fn names(&self) -> BTreeSet<&str> {
        self.group_of.keys().chain(self.contents.parameters.keys()).map(String::as_str).collect()
    }

    /// The group of one of the [`names`](Self::names).
    pub fn group_of(&self, name: &str) -> Option<&SavedGroup> {
        match self.group_of.get(name) {
            Some(&number) => Some(&self.contents.groups[number]),
            None => self.open_group().filter(|_| self.contents.parameters.contains_key(name)),
        }
    }

    /// The group of all parameters that no other names.
    pub(super) fn open_group(&self) -> Option<&SavedGroup> {
        self.open_group.map(|number| &self.contents.groups[number])
    }

    /// `guard` as it carries on from the saved counters.
    pub fn resume(&self, guard: &GuardState) -> Result<GuardState> {
        let resumed = self.contents.guard.map_or(Ok(guard.clone()), |saved| saved.resume(guard));
        resumed.map_err(|cause| self.checkpoint.damaged(cause))
    }

    /// The dtype and shape of a slot.
    pub fn slot(&self, name: &str, slot: &str) -> Result<(Dtype, &'a [usize])> {
        self.checkpoint.describe_own(&key(name, slot))
    }

    /// Refuses a slot that does not have this dtype and shape.
    pub fn expect_slot(&self, name: &str, slot: &str, own: (Dtype, &[usize])) -> Result<()> {
        let (dtype, shape) = self.slot(name, slot)?;
        if own == (dtype, shape) {
            return Ok(());
        }
        let own = format!("{} {:?}", own.0, own.1);
        let error = error!(
            Mismatch,
            "its state {slot:?} is {own}, but {dtype} {shape:?} in the checkpoint"
        );
        Err(error.in_parameter(name))
    }

    /// Overwrites `target` with a slot.
    pub fn read(&self, name: &str, slot: &str, target: Tensor<'_>) -> Result<()> {
        self.checkpoint.read_own(&key(name, slot), target)
    }
}
