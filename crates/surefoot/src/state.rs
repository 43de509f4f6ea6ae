//! What a parameter's state is made of: named tensors, called slots, and a few plain numbers.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use surefoot_kernels::codec::Codec;
use surefoot_kernels::layout::Axes;
use surefoot_kernels::{Result, error};

use crate::Dtype;

/// The [`array`](SlotSpec::array) of the weight's second plane.
pub(crate) const WEIGHT: &str = "weight";
/// The slots that can be the second plane of a weight: under a master copy, and when it is split.
pub const WEIGHT_SLOTS: [&str; 2] = ["master", "remainder"];

/// The slot of a weight's running average.
pub(crate) const AVERAGE: &str = "average";
/// The slot that holds a weight while an average is in its place,
pub(crate) const PARKED: &str = "train_weight";
/// and the scalar that is 1 for that time.
pub(crate) const EVALUATING: &str = "evaluating";

/// One slot that a parameter needs. A new one is all zeros.
#[derive(Clone, Debug, PartialEq)]
pub struct SlotSpec {
    /// Its key in checkpoints. It holds no `/`.
    pub name: &'static str,
    /// What the method calls the array that it is a plane of. That is its own name, but for the
    /// planes of an 8-bit moment and the second plane of the weight.
    pub array: &'static str,
    /// Its shape.
    pub shape: Axes,
    /// How it is stored.
    pub codec: Codec,
    /// Whether an option can ask for it in mid-run, so that saved state may lack it.
    pub is_optional: bool,
    /// Whether the action uses it up, so that its owner drops it afterwards.
    pub is_consumed: bool,
    /// Whether each shard of the weight keeps all of it, and not just its own elements.
    pub is_replicated: bool,
}

impl SlotSpec {
    /// Whether it goes with the weight, as its average and its second plane do, and is not the
    /// method's own.
    pub fn is_of_weight(&self) -> bool {
        self.is_plane_of_weight() || self.array == AVERAGE
    }

    /// Whether it is the second plane of the weight's codec.
    pub fn is_plane_of_weight(&self) -> bool {
        self.array == WEIGHT
    }

    /// The type of its elements.
    pub fn dtype(&self) -> Dtype {
        self.codec.planes()[0].expect("a codec has a plane")
    }
}

/// The part of a parameter's state that is plain numbers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    /// How many steps have been applied to this parameter.
    pub step: u64,
    /// 0, but for a run that began in release 0.1. That gave each parameter random numbers of its
    /// own in place of a salt, and such a run goes on with them.
    pub stream: u64,
    /// The algorithm's own.
    pub scalars: Scalars,
}

impl Counters {
    /// Refuses numbers that no run can have produced.
    pub(crate) fn check(&self) -> Result<()> {
        match self.scalars.iter().find(|(_, value)| !value.is_finite()) {
            Some((name, value)) => Err(error!(Mismatch, "its state {name:?} is {value}")),
            None if self.step >= 1 << 53 => {
                Err(error!(Mismatch, "its step count is {}", self.step))
            }
            None => Ok(()),
        }
    }
}

type Name = Cow<'static, str>;

/// Numbers by name, in the order of their names. Unlike a map, it is copied without allocating.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "BTreeMap<Name, f64>", into = "BTreeMap<Name, f64>")]
pub struct Scalars(SmallVec<[(Name, f64); 6]>);

impl Scalars {
    /// Each name, with its number.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, value)| (&**name, *value))
    }

    /// The number of this name, if there is one.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.iter().find_map(|(own, value)| (own == name).then_some(value))
    }

    /// The number of this name, which is added with an `initial` value if there is none.
    pub fn entry(&mut self, name: &'static str, initial: f64) -> &mut f64 {
        let at = self.0.binary_search_by(|(own, _)| (**own).cmp(name)).unwrap_or_else(|at| {
            self.0.insert(at, (name.into(), initial));
            at
        });
        // A name that was loaded is a `String`, which each copy would allocate.
        self.0[at].0 = name.into();
        &mut self.0[at].1
    }

    /// Adds those that are missing.
    pub(crate) fn fill_in(&mut self, initial: impl IntoIterator<Item = (&'static str, f64)>) {
        initial.into_iter().for_each(|(name, value)| _ = self.entry(name, value));
    }
}

impl From<BTreeMap<Name, f64>> for Scalars {
    fn from(map: BTreeMap<Name, f64>) -> Self {
        Self(map.into_iter().collect())
    }
}

impl From<Scalars> for BTreeMap<Name, f64> {
    fn from(scalars: Scalars) -> Self {
        scalars.0.into_iter().collect()
    }
}
