//! A PyTorch optimizer in Surefoot's checkpoint format, which the `surefoot` crate writes and reads.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde_json::json;
use surefoot::engine::Precision;
use surefoot::engine::saved::{
    Contents, OwnGroup, Rates, SavedGroup, SavedGuard, SavedOptimizer, SavedParameter, SavedWeight,
};
use surefoot::{Algorithm, Attachments};
use surefoot_kernels::error;

use super::counters;
use super::tensor::Reader;
use crate::error::raise;
use crate::guard::{SavedCounters, guard_of};
use crate::options::{Method, precision};

type Dict<'py> = Bound<'py, PyDict>;
/// Each group's options as JSON, the guard's counters, and each parameter's new entry in the state.
type Fit<'py> = (Vec<String>, Option<SavedCounters>, Dict<'py>);

/// A parameter group, as the algorithm sees it.
struct Group<'py> {
    algorithm: Algorithm,
    precision: Precision,
    params: Vec<(String, Bound<'py, PyAny>)>,
}

impl<'py> Group<'py> {
    fn read(method: &Method, options: &Dict<'py>) -> PyResult<Self> {
        let params: Vec<_> = options.as_any().get_item("params")?.extract()?;
        let names = options.get_item("param_names")?;
        let names: Vec<String> = names.map_or(Ok(Vec::new()), |names| names.extract())?;
        let params = names.into_iter().zip(params).collect();
        Ok(Self { algorithm: method.algorithm(options)?, precision: precision(options)?, params })
    }
}

/// All weights but those of a dtype that no step would take, such as frozen integers.
fn weights<'py>(
    reader: &Reader<'py>,
    groups: &[Group<'py>],
) -> PyResult<BTreeMap<String, SavedWeight>> {
    let mut weights = BTreeMap::new();
    for (name, param) in groups.iter().flat_map(|group| &group.params) {
        if let Some((shape, dtype)) = reader.form(param)? {
            weights.insert(name.clone(), SavedWeight::new(dtype, shape.to_vec()));
        }
    }
    Ok(weights)
}

/// An open checkpoint whose every byte has been verified.
#[pyclass(frozen, module = "surefoot._native")]
pub struct Checkpoint(surefoot::Checkpoint);

#[pymethods]
impl Checkpoint {
    #[new]
    fn open(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        py.detach(|| surefoot::Checkpoint::open(path)).map(Self).map_err(raise)
    }

    /// Saves an optimizer. Each group comes with itself at its base rate, if it has a scheduler,
    /// and with its [`SavedGroup::origins`]. `user_values` has those of [`SavedParameter`] by name.
    #[staticmethod]
    fn write<'py>(
        path: PathBuf,
        method: &Method,
        groups: Vec<(Dict<'py>, Option<Dict<'py>>, Dict<'py>)>,
        state: Dict<'py>,
        mut user_values: BTreeMap<String, String>,
    ) -> PyResult<()> {
        let (py, reader) = (state.py(), Reader::new(state.py())?);
        let own = groups.iter().map(|(options, ..)| Group::read(method, options));
        let own = own.collect::<PyResult<Vec<_>>>()?;
        let (mut saved_groups, mut parameters, mut lent) =
            (Vec::new(), BTreeMap::new(), Vec::new());
        for (group, (_, unscheduled, origins)) in own.iter().zip(&groups) {
            for (name, param) in &group.params {
                let Some(entry) = state.get_item(param)? else { continue };
                let entry: Dict<'py> = entry.cast_into()?;
                let (counters, _) = counters::read(&reader, &entry, &group.algorithm, name)?;
                let mut slots = BTreeSet::new();
                for (slot, tensor) in slots_of(&entry, &group.algorithm)? {
                    slots.insert(slot.clone());
                    // SAFETY: it is only read.
                    lent.push((name, slot, unsafe { reader.lend(name, "state", &tensor, false) }?));
                }
                let user_values = user_values.remove(name);
                if counters.step > 0 || !slots.is_empty() || user_values.is_some() {
                    parameters
                        .insert(name.clone(), SavedParameter { counters, slots, user_values });
                }
            }
            saved_groups.push(SavedGroup {
                algorithm: group.algorithm.clone(),
                unscheduled: unscheduled.as_ref().map(|it| method.algorithm(it)).transpose()?,
                precision: group.precision,
                parameters: Some(group.params.iter().map(|(name, _)| name.clone()).collect()),
                origins: origins.extract()?,
            });
        }
        let contents = Contents {
            groups: saved_groups,
            // PyTorch counts steps per parameter only.
            steps: parameters.values().map(|parameter| parameter.counters.step).max().unwrap_or(0),
            lr_scale: 1.0,
            schedule_factor: None,
            guard: guard_of(groups.first().map(|(options, ..)| options))?
                .as_ref()
                .map(SavedGuard::of),
            parameters,
            weights: weights(&reader, &own)?,
        };
        let slots =
            lent.iter().map(|(name, slot, tensor)| (name.as_str(), slot.as_str(), tensor.share()));
        py.detach(|| contents.write(&path, slots, &Attachments::new())).map_err(raise)
    }

    /// What an optimizer is to become, or why it cannot. This changes nothing: the new entries
    /// share the tensors of the old ones where they can, and [`read`](Self::read) fills them.
    fn fit<'py>(
        &self,
        method: &Method,
        groups: Vec<Dict<'py>>,
        state: Dict<'py>,
    ) -> PyResult<Fit<'py>> {
        let reader = Reader::new(state.py())?;
        let own = groups.iter().map(|options| Group::read(method, options));
        let own = own.collect::<PyResult<Vec<_>>>()?;
        let mut saved = SavedOptimizer::new(&self.0).map_err(raise)?;
        check_names(&saved, &own).map_err(raise)?;
        saved.contents.weights.extend(weights(&reader, &own)?);

        let (mut options, entries) = (Vec::new(), PyDict::new(state.py()));
        for group in &own {
            options.push(saved_options(&saved, group).map_err(raise)?);
            for (name, param) in &group.params {
                if saved.contents.parameters.contains_key(name) {
                    let old = state.get_item(param)?.map(Bound::cast_into).transpose()?;
                    entries.set_item(
                        name,
                        entry(&saved, &reader, &group.algorithm, name, param, old)?,
                    )?;
                }
            }
        }
        let guard = guard_of(groups.first())?.map(|guard| saved.resume(&guard));
        let guard = guard.transpose().map_err(raise)?;
        Ok((options, guard.as_ref().map(SavedCounters::of), entries))
    }

    /// The [`SavedParameter::user_values`], by name.
    fn user_values(&self) -> PyResult<BTreeMap<String, String>> {
        let parameters = SavedOptimizer::new(&self.0).map_err(raise)?.contents.parameters;
        Ok(parameters.into_iter().filter_map(|(name, it)| Some((name, it.user_values?))).collect())
    }

    /// Overwrites the tensors of the entries that [`fit`](Self::fit) gave.
    fn read(&self, entries: Dict<'_>) -> PyResult<()> {
        let (py, reader) = (entries.py(), Reader::new(entries.py())?);
        let saved = SavedOptimizer::new(&self.0).map_err(raise)?;
        for (name, parameter) in &saved.contents.parameters {
            let entry = entries.as_any().get_item(name)?;
            for slot in &parameter.slots {
                let object = entry.get_item(slot)?;
                // SAFETY: one tensor is in use at a time.
                let target = unsafe { reader.lend(name, "state", &object, true) }?;
                py.detach(|| saved.read(name, slot, target)).map_err(raise)?;
                reader.will_write(object);
                reader.finish_writing()?;
            }
        }
        Ok(())
    }
}

/// The tensors of an entry, but for the counters.
fn slots_of<'py>(
    entry: &Dict<'py>,
    algorithm: &Algorithm,
) -> PyResult<Vec<(String, Bound<'py, PyAny>)>> {
    let (tensor, mut slots) = (entry.py().import("torch")?.getattr("Tensor")?, Vec::new());
    for (key, value) in entry {
        let key: String = key.extract()?;
        let is_counter = key == "step" || algorithm.scalar_names().any(|name| name == key);
        if !is_counter && value.is_instance(&tensor)? {
            slots.push((key, value));
        }
    }
    Ok(slots)
}

/// State that no parameter takes would be lost without a word.
fn check_names(saved: &SavedOptimizer<'_>, groups: &[Group<'_>]) -> surefoot::Result<()> {
    let own: BTreeSet<_> = groups.iter().flat_map(|it| &it.params).map(|(name, _)| name).collect();
    let Contents { parameters: theirs, weights, .. } = &saved.contents;
    surefoot_kernels::ensure!(
        !theirs.is_empty() || weights.is_empty() || weights.keys().any(|name| own.contains(name)),
        Mismatch,
        "the checkpoint has none of this optimizer's parameters, so it is another model's"
    );
    let Some(stray) = theirs.keys().find(|name| !own.contains(name)) else { return Ok(()) };
    let unmatched = own.into_iter().find(|name| !theirs.contains_key(*name));
    let hint = unmatched.map_or(String::new(), |name| format!(", and none for its {name:?}"));
    Err(error!(Mismatch, "the checkpoint has state for {stray:?}, which the optimizer lacks{hint}"))
}

/// What the group's options are to become, for the package to spell in its own way.
fn saved_options(saved: &SavedOptimizer<'_>, group: &Group<'_>) -> surefoot::Result<String> {
    let names: Vec<_> = group.params.iter().map(|(name, _)| name.as_str()).collect();
    // Before its first step, a Rust optimizer knows only the names that its later groups list.
    let is_open = saved.contents.parameters.is_empty();
    let own = OwnGroup { algorithm: &group.algorithm, names: &names, is_open };
    let (next, base) = (saved.options(&own, Rates::Next)?, saved.options(&own, Rates::Base)?);
    let next = next.as_ref().unwrap_or(&group.algorithm).options();
    let base = base.as_ref().map(Algorithm::options);
    let precision =
        group.precision.resuming(saved.precision(&names, is_open)?.unwrap_or(group.precision));
    let origins = names.iter().find_map(|name| saved.group_of(name)).map(|it| &it.origins);
    Ok(json!({ "next": next, "base": base, "precision": precision, "origins": origins })
        .to_string())
}

/// A parameter's saved counters, with a tensor for each saved slot to be read into.
fn entry<'py>(
    saved: &SavedOptimizer<'_>,
    reader: &Reader<'py>,
    algorithm: &Algorithm,
    name: &str,
    weight: &Bound<'py, PyAny>,
    old: Option<Dict<'py>>,
) -> PyResult<Dict<'py>> {
    let SavedParameter { counters, slots, .. } = &saved.contents.parameters[name];
    let entry = PyDict::new(weight.py());
    // SAFETY: only their descriptions are used.
    let describe = |part, object: &_| unsafe { reader.lend(name, part, object, true) };
    let (place, weight_dtype) = describe("weight", weight).map(|it| (it.place(), it.dtype()))?;
    counters::write(reader, &entry, (algorithm, weight_dtype), (counters, None))?;
    for slot in slots {
        let (dtype, shape) = saved.slot(name, slot).map_err(raise)?;
        let old = old.as_ref().map(|old| old.get_item(slot)).transpose()?.flatten();
        let fits = |old: &_| {
            describe("state", old)
                .is_ok_and(|it| (it.dtype(), it.shape(), it.place()) == (dtype, shape, place))
        };
        entry.set_item(
            slot,
            old.filter(fits).map_or_else(|| reader.zeros(weight, shape, dtype), Ok)?,
        )?;
    }
    Ok(entry)
}
