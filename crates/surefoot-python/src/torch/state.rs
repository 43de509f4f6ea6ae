//! A parameter's entry in `Optimizer.state`, lent to the engine for one call.

use std::collections::HashMap;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt, PyString};
use smallvec::SmallVec;
use surefoot::Algorithm;
use surefoot::engine::{Action, Counters, Precision, Shard, Slot, SlotSpecs, Task, slot_specs};
use surefoot_kernels::error;
use surefoot_kernels::layout::Axes;

use super::kfac::Layer;
use super::tensor::{Held, Reader};
use crate::error::raise_in;
use crate::options::{Method, precision};

/// A parameter group, as the package passes it.
#[derive(FromPyObject)]
struct Given<'py>(
    Bound<'py, Method>,
    /// The group's own dict, or one with other values of the options.
    Bound<'py, PyDict>,
    /// `Optimizer.state`.
    Bound<'py, PyDict>,
    /// How many parameters the earlier groups have.
    usize,
    /// What to put before a name to tell it from those of other optimizers.
    String,
    /// What to use in place of each parameter's gradient.
    Option<Vec<Bound<'py, PyAny>>>,
    /// For each parameter that is a shard, the fields of a [`Shard`].
    Option<Vec<Option<(Axes, Axes, usize)>>>,
);

/// What the parameters of a group share.
pub struct Group<'py> {
    algorithm: Algorithm,
    precision: Precision,
    params: Vec<Bound<'py, PyAny>>,
    names: Vec<String>,
    grads: Option<Vec<Bound<'py, PyAny>>>,
    shards: Vec<Option<Shard>>,
    /// K-FAC's layers, by their weights.
    layers: Option<Bound<'py, PyDict>>,
    state: Bound<'py, PyDict>,
    /// The entries of parameters that have none in `state` yet.
    new_entries: Bound<'py, PyDict>,
    first: usize,
    prefix: String,
}

impl<'py> Group<'py> {
    pub fn read(given: &Bound<'py, PyAny>, action: Action) -> PyResult<Self> {
        let Given(method, options, state, first, prefix, grads, shards) = given.extract()?;
        let shard = |(whole, offsets, peers)| Shard { whole, offsets, peers };
        let names = options.get_item(intern!(given.py(), "param_names"))?;
        let layers = options.get_item(intern!(given.py(), "kfac_layers"))?;
        Ok(Self {
            layers: layers.map(Bound::cast_into).transpose()?,
            algorithm: match action {
                Action::Step => method.get().algorithm_for_step(&options)?,
                _ => method.get().algorithm(&options)?,
            },
            precision: precision(&options)?,
            params: options.as_any().get_item(intern!(given.py(), "params"))?.extract()?,
            names: names.map_or(Ok(Vec::new()), |names| names.extract())?,
            grads,
            shards: shards.into_iter().flatten().map(|fields| fields.map(shard)).collect(),
            state,
            new_entries: PyDict::new(given.py()),
            first,
            prefix,
        })
    }

    /// Adds a loan for each parameter that the action concerns. No state is changed yet.
    pub fn borrow<'g>(
        &'g self,
        reader: &mut Reader<'py>,
        action: Action,
        loans: &mut Vec<Loan<'g, 'py>>,
    ) -> PyResult<()> {
        let is_swap = matches!(action, Action::Eval | Action::Train);
        loans.reserve(self.params.len());
        for (index, param) in self.params.iter().enumerate() {
            let grad = match &self.grads {
                _ if is_swap => None,
                Some(grads) => grads.get(index).cloned(),
                None => Some(param.getattr(intern!(param.py(), "grad"))?),
            };
            let grad = grad.filter(|grad| !grad.is_none());
            if grad.is_some() || (is_swap && self.state.contains(param)?) {
                // To allocate, a gradient only says which parameters are meant.
                let grad = grad.filter(|_| action != Action::Allocate);
                loans.push(self.loan(reader, action, index, grad)?);
            }
        }
        Ok(())
    }

    /// Adds the new entries to the state. Unlike setting them one by one, this hashes no tensor,
    /// which would run Python code.
    pub fn commit(&self) -> PyResult<()> {
        self.state.update(self.new_entries.as_mapping())
    }

    fn loan(
        &self,
        reader: &mut Reader<'py>,
        action: Action,
        index: usize,
        grad: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Loan<'_, 'py>> {
        let name = match self.names.get(index) {
            Some(name) => [&self.prefix, &**name].concat(),
            None => format!("{}{}", self.prefix, self.first + index),
        };
        let weight = reader.output(&name, "weight", self.params[index].clone())?;
        let grad = grad.map(|grad| reader.input(&name, "gradient", grad)).transpose()?;
        let entry = match self.state.get_item(&weight.object)? {
            Some(entry) => entry.cast_into()?,
            None => {
                let entry = PyDict::new(self.state.py());
                self.new_entries.set_item(&weight.object, &entry)?;
                entry
            }
        };
        let counters = read_counters(&entry, &self.algorithm, &name)?;

        let (shape, dtype) = (weight.region.layout.shape(), weight.region.dtype);
        let shard = self.shards.get(index).and_then(Option::as_ref);
        let whole = shard.map_or(shape, |shard| &shard.whole);
        let mut specs =
            slot_specs(&self.algorithm, self.precision, action, whole, dtype, &counters)
                .map_err(raise_in(&name))?;
        if shard.is_some() {
            Shard::localize(&mut specs, shape);
        }
        let layer = match &self.layers {
            Some(layers) if action.has_slots_of_step() => layers.get_item(&weight.object)?,
            _ => None,
        };
        let layer = layer.map(|it| Layer::read(reader, &name, &it).map(Box::new)).transpose()?;
        if let Some(layer) = &layer {
            layer
                .form
                .list_slots(&self.algorithm, shape, dtype, &mut specs)
                .map_err(raise_in(&name))?;
        }
        let mut slots = SmallVec::new();
        for spec in &specs {
            let found = entry.get_item(reader.key(&spec.name))?.filter(|slot| !slot.is_none());
            let fresh = found.is_none();
            let slot = match found {
                Some(slot) => slot,
                None if spec.consumed => {
                    Err(raise_in(&name)(error!(Mismatch, "its state {:?} is missing", spec.name)))?
                }
                None => reader.zeros(&weight, &spec.shape, spec.dtype)?,
            };
            slots.push((reader.output(&name, "state", slot)?, fresh));
        }
        Ok(Loan { group: self, name, weight, grad, shard, layer, entry, counters, specs, slots })
    }
}

/// One parameter with its gradient and state. New slots join the state only on [`Loan::commit`].
pub struct Loan<'g, 'py> {
    group: &'g Group<'py>,
    name: String,
    weight: Held<'py>,
    grad: Option<Held<'py>>,
    shard: Option<&'g Shard>,
    layer: Option<Box<Layer<'py>>>,
    entry: Bound<'py, PyDict>,
    counters: Counters,
    specs: SlotSpecs,
    /// Each with whether it is new.
    slots: SmallVec<[(Held<'py>, bool); 3]>,
}

impl<'py> Loan<'_, 'py> {
    /// # Safety
    /// The task must go to the engine, which refuses tensors that overlap, and no other code may
    /// use the tensors meanwhile.
    pub unsafe fn task(&mut self) -> PyResult<Task<'_>> {
        let Self { group, name, weight, grad, shard, layer, counters, specs, slots, .. } = self;
        // SAFETY: the caller's promise.
        let lend = |held, writable| unsafe { Held::lend(held, writable) }.map_err(raise_in(name));
        let mut lent = SmallVec::new();
        for (spec, (held, fresh)) in specs.iter().zip(&*slots) {
            lent.push(Slot { spec, tensor: lend(held, true)?, fresh: *fresh });
        }
        // SAFETY: the same.
        let layer = layer.as_ref().map(|it| unsafe { it.task(weight.region.layout.shape()) });
        Ok(Task {
            name,
            algorithm: &group.algorithm,
            precision: group.precision,
            weight: lend(weight, true)?,
            grad: grad.as_ref().map(|grad| lend(grad, false)).transpose()?,
            slots: lent,
            counters,
            shard: *shard,
            layer: layer.transpose().map_err(raise_in(name))?.map(Box::new),
        })
    }

    /// The tensors that the action changes.
    pub fn written(&self, action: Action) -> impl Iterator<Item = &Held<'py>> {
        let moves_weight = match action {
            Action::Step => true,
            Action::Eval | Action::Train => !self.slots.is_empty(),
            Action::Allocate | Action::Hessian | Action::HessianFromGradient(_) => false,
        };
        moves_weight
            .then_some(&self.weight)
            .into_iter()
            .chain(self.slots.iter().map(|(slot, _)| slot))
    }

    /// Records an action that was applied.
    pub fn commit(&self) -> PyResult<()> {
        let (entry, py) = (&self.entry, self.entry.py());
        entry.set_item(intern!(py, "step"), self.counters.step)?;
        for (name, value) in &self.counters.scalars {
            entry.set_item(name, value)?;
        }
        for (spec, (slot, fresh)) in self.specs.iter().zip(&self.slots) {
            if spec.consumed {
                entry.del_item(&spec.name)?;
            } else if *fresh {
                entry.set_item(PyString::intern(py, &spec.name), &slot.object)?;
            }
        }
        Ok(())
    }
}

/// Tells each layer where among the loans its bias is.
pub fn link_biases(loans: &mut [Loan<'_, '_>]) {
    if loans.iter().any(|loan| loan.layer.is_some()) {
        let positions: HashMap<_, _> =
            loans.iter().map(|loan| loan.weight.object.as_ptr()).zip(0..).collect();
        for layer in loans.iter_mut().filter_map(|loan| loan.layer.as_mut()) {
            let bias = layer.bias.as_ref().and_then(|bias| positions.get(&bias.as_ptr()));
            layer.bias_position = bias.copied();
        }
    }
}

/// Ours are plain numbers. PyTorch's are tensors, or missing, and its step count is a float.
pub fn read_counters(
    entry: &Bound<'_, PyDict>,
    algorithm: &Algorithm,
    name: &str,
) -> PyResult<Counters> {
    let py = entry.py();
    let mut counters = Counters::default();
    if let Some(stream) = entry.get_item(intern!(py, "stream"))? {
        counters.stream = whole(name, "stream", &stream)?;
    }
    counters.step = match entry.get_item(intern!(py, "step"))? {
        Some(step) => whole(name, "step", &step)?,
        // PyTorch's SGD and Muon count no steps, but a buffer shows that they have taken one.
        None => entry.get_item("momentum_buffer")?.is_some_and(|it| !it.is_none()).into(),
    };
    for scalar in algorithm.scalar_names() {
        if let Some(value) = entry.get_item(scalar)? {
            let number = value.extract().map_err(|_| bad_state(name, scalar, &value))?;
            counters.scalars.insert(scalar.into(), number);
        }
    }
    Ok(counters)
}

fn whole(name: &str, key: &str, value: &Bound<'_, PyAny>) -> PyResult<u64> {
    if let Some(Ok(number)) = value.cast_exact::<PyInt>().ok().map(|value| value.extract()) {
        return Ok(number);
    }
    let number = value.extract::<f64>().ok().filter(|&number| number as u64 as f64 == number);
    number.map(|number| number as u64).ok_or_else(|| bad_state(name, key, value))
}

fn bad_state(name: &str, key: &str, value: &Bound<'_, PyAny>) -> PyErr {
    raise_in(name)(error!(Mismatch, "its state {key:?} is {value:?}"))
}

/// A slot's name, shape and dtype, and whether each shard of the weight keeps all of it.
type TorchSpec = (String, Vec<usize>, &'static Py<PyAny>, bool);

/// The slots that the next step of a parameter needs.
#[pyfunction]
pub fn slots<'py>(
    method: &Method,
    options: &Bound<'py, PyDict>,
    name: &str,
    param: &Bound<'py, PyAny>,
    entry: &Bound<'py, PyDict>,
) -> PyResult<Vec<TorchSpec>> {
    let (reader, algorithm) = (Reader::new(param.py())?, method.algorithm(options)?);
    let Some(dtype) = reader.dtype(param)? else { return Ok(Vec::new()) };
    let shape: Vec<usize> = param.getattr("shape")?.extract()?;
    // Without the scalars, which can say that no step may be taken just now.
    let counters =
        Counters { step: read_counters(entry, &algorithm, name)?.step, ..Counters::default() };
    let specs = slot_specs(&algorithm, precision(options)?, Action::Step, &shape, dtype, &counters);
    let specs = specs.map_err(raise_in(name))?.into_iter();
    Ok(specs
        .map(|it| (it.name.into(), it.shape.to_vec(), reader.torch_dtype(it.dtype), it.replicated))
        .collect())
}
