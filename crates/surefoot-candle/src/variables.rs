//! A model's variables, by name.

use std::collections::{BTreeMap, HashSet};
use std::sync::PoisonError;

use candle_core::Var;
use candle_nn::VarMap;
use surefoot_kernels::error;

use crate::{Result, lend};

/// Named variables on the CPU, each of `f32`, `f64`, `bf16` or `f16`, in the order of their names.
///
/// A variable with several names, such as a tied embedding, is listed once, under the name that
/// sorts first. A clone shares the variables' memory.
///
/// ```
/// use candle_core::{DType, Device, Var};
/// use surefoot_candle::Variables;
///
/// let table = Var::zeros((256, 8), DType::F32, &Device::Cpu)?;
/// let variables = Variables::new([("head", table.clone()), ("embedding", table)])?;
/// assert!(variables.names().eq(["embedding"]));
/// # Ok::<(), surefoot_candle::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Variables(Vec<(String, Var)>);

impl Variables {
    /// These variables. Leave one out to freeze it.
    pub fn new(named: impl IntoIterator<Item = (impl Into<String>, Var)>) -> Result<Self> {
        let mut sorted = BTreeMap::new();
        for (name, var) in named {
            let name = name.into();
            lend::dtype("weight", &var).map_err(|error| error.in_parameter(&name))?;
            if sorted.get(&name).is_some_and(|other: &Var| other.id() != var.id()) {
                let error = error!(InvalidInput, "two variables have this name");
                return Err(error.in_parameter(&name).into());
            }
            sorted.insert(name, var);
        }
        // candle gives every new variable new storage, so what remains shares none.
        let mut seen = HashSet::new();
        Ok(Self(sorted.into_iter().filter(|(_, var)| seen.insert(var.id())).collect()))
    }

    /// All that the map holds now, so build the model first.
    pub fn from_var_map(map: &VarMap) -> Result<Self> {
        Self::new(map.data().lock().unwrap_or_else(PoisonError::into_inner).clone())
    }

    /// The names that key state, groups and checkpoints.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.iter().map(|(name, _)| name)
    }

    /// Each variable with its name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Var)> {
        self.0.iter().map(|(name, var)| (name.as_str(), var))
    }
}
