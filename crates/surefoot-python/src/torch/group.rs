//! Parameter groups, lent to the engine's plan for one call.

use std::collections::HashMap;
use std::fmt::Write;
use std::ops::Range;
use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString};
use smallvec::SmallVec;
use surefoot::engine::{Action, Counters, Form, Gradient, Precision, Setup, Shard, StepPlan, Sums};
use surefoot::{Algorithm, Dtype, SparseGrad};
use surefoot_kernels::error;
use surefoot_kernels::layout::Axes;

use super::sparse::lend_gradient;
use super::tensor::{Number, Reader, STATE};
use super::{counters, width};
use crate::error::{raise, raise_in};
use crate::options::{Method, precision};

/// How many parameters have their tensors brought into the cache at a time.
const PREFETCHED: usize = 32;

type Object<'py> = Bound<'py, PyAny>;
type Dict<'py> = Bound<'py, PyDict>;

/// The fields of the package's `NativeGroup`, which says what they are.
#[derive(FromPyObject)]
struct Given<'py>(
    Bound<'py, Method>,
    Dict<'py>,
    Dict<'py>,
    usize,
    String,
    Option<Vec<Object<'py>>>,
    Option<Vec<Option<Placement>>>,
    Option<Dict<'py>>,
);

/// What a stand-in for a parameter is: the fields of a [`Shard`] and whether any shard cuts an 8-bit
/// block, or room for its direction.
#[derive(FromPyObject)]
enum Placement {
    Shard(Axes, Axes, usize, bool),
    Direction(bool),
}

/// A K-FAC layer: whether it is transposed, its bias, and its sums with their rows, examples and
/// loss scale.
type Layer<'py> = (bool, Option<Object<'py>>, Option<([Object<'py>; 2], f64, f64, f64)>);

struct Group<'py> {
    algorithm: Algorithm,
    precision: Precision,
    /// `Optimizer.state`, and the entries that are not in it yet.
    state: Dict<'py>,
    new_entries: Dict<'py>,
}

/// A parameter that the action concerns.
struct Member<'py> {
    group: usize,
    name: Range<usize>,
    weight: Object<'py>,
    grad: Option<Object<'py>>,
    entry: Dict<'py>,
    /// How often its group lists it.
    repeats: usize,
    // These four are filled in when it is lent.
    dtype: Dtype,
    counters: Counters,
    step_count: Option<Number<'py>>,
    sparse_grad: Option<Box<SparseGrad>>,
    shard: Option<Box<Shard>>,
    writes_direction: bool,
    cuts_blocks: bool,
    layer: Option<Box<Layer<'py>>>,
}

/// A parameter's entry in the state, with what it takes to write its counters.
pub struct Entry {
    pub dict: Py<PyDict>,
    pub algorithm: Arc<Algorithm>,
    pub dtype: Dtype,
}

/// The parameters of one call. Their state changes only on [`commit`](Self::commit).
pub struct Groups<'py> {
    action: Action,
    groups: Vec<Group<'py>>,
    members: Vec<Member<'py>>,
    /// The state of parameters without gradients, with their groups, where the step needs it.
    idle: Vec<(usize, Dict<'py>)>,
    /// All their names, one after another.
    names: String,
    /// Entries with a key, and the new slot to put there or `None` to drop it.
    changes: Vec<(Dict<'py>, Bound<'py, PyString>, Option<Object<'py>>)>,
}

impl<'py> Groups<'py> {
    pub fn read(given: &Bound<'py, PyList>, action: Action) -> PyResult<Self> {
        let (groups, members, idle, names, changes) = Default::default();
        let mut all = Self { action, groups, members, idle, names, changes };
        let mut entries = Entries::default();
        given
            .iter()
            .try_for_each(|group| all.add(group.extract()?, given.len() == 1, &mut entries))?;
        Ok(all)
    }

    fn add(
        &mut self,
        given: Given<'py>,
        is_only_group: bool,
        entries: &mut Entries<'py>,
    ) -> PyResult<()> {
        let Given(method, options, state, first, prefix, grads, placements, layers) = given;
        let (py, algorithm) =
            (options.py(), method.get().read(&options, self.action == Action::Step)?);
        let group = Group {
            algorithm,
            precision: precision(&options)?,
            state,
            new_entries: PyDict::new(py),
        };
        let params: Vec<Object<'py>> =
            options.as_any().get_item(intern!(py, "params"))?.extract()?;
        let names = options.get_item(intern!(py, "param_names"))?.map(|names| names.extract());
        let names: Vec<Bound<'py, PyString>> = names.transpose()?.unwrap_or_default();
        let mut placements = placements.into_iter().flatten();
        let is_swap = self.action.is_swap();
        let is_alone = is_only_group && params.len() == 1;
        self.members.reserve(params.len());
        let (first_member, mut seen, mut has_left_order) =
            (self.members.len(), HashMap::new(), false);
        for (index, weight) in params.into_iter().enumerate() {
            // Listing the state would take longer than one lookup, as in a backward pass.
            let in_order = (!is_alone).then(|| entries.next_of(&group.state, &weight)).flatten();
            let placement = placements.next().flatten();
            // Until the order of the state is left, no parameter can have come twice.
            has_left_order |= in_order.is_none();
            if has_left_order {
                let unseen = self.members.iter().enumerate().skip(first_member + seen.len());
                seen.extend(unseen.map(|(at, member)| (member.weight.as_ptr(), at)));
                if let Some(&at) = seen.get(&weight.as_ptr()) {
                    self.members[at].repeats += 1;
                    continue;
                }
            }
            let entry =
                in_order.map_or_else(|| group.state.get_item(&weight), |it| Ok(Some(it)))?;
            let grad = match &grads {
                _ if is_swap => None,
                Some(grads) => grads.get(index).cloned(),
                None => Some(weight.getattr(intern!(py, "grad"))?),
            };
            let grad = grad.filter(|grad| !grad.is_none());
            if grad.is_none() && !(is_swap && entry.is_some()) {
                if let Some(entry) = entry.filter(|_| group.algorithm.shares_estimate()) {
                    self.idle.push((self.groups.len(), entry.cast_into()?));
                }
                continue;
            }
            let entry = match entry {
                Some(entry) => entry.cast_into()?,
                None => {
                    let entry = PyDict::new(py);
                    group.new_entries.set_item(&weight, &entry)?;
                    entry
                }
            };
            let start = self.names.len();
            self.names.push_str(&prefix);
            match names.get(index) {
                Some(name) => self.names.push_str(name.to_str()?),
                None => write!(self.names, "{}", first + index).expect("a string takes any text"),
            }
            let layer = layers.as_ref().filter(|_| self.action.has_slots_of_step());
            let layer = layer.map(|layers| layers.get_item(&weight)).transpose()?.flatten();
            self.members.push(Member {
                group: self.groups.len(),
                name: start..self.names.len(),
                repeats: 1,
                dtype: Dtype::F32,
                counters: Counters::default(),
                step_count: None,
                sparse_grad: None,
                // To allocate, a gradient only says which parameters are meant.
                grad: grad.filter(|_| self.action.takes_gradient()),
                writes_direction: matches!(placement, Some(Placement::Direction(true))),
                cuts_blocks: matches!(placement, Some(Placement::Shard(.., true))),
                shard: match placement {
                    Some(Placement::Shard(whole, offsets, peers, _)) => {
                        Some(Shard { whole, offsets, peers }.into())
                    }
                    _ => None,
                },
                layer: layer.map(|layer| layer.extract().map(Box::new)).transpose()?,
                weight,
                entry,
            });
        }
        self.groups.push(group);
        Ok(())
    }

    /// Adds every parameter to a plan, with the slots that it asks for. Missing ones are made.
    ///
    /// # Safety
    /// As for [`Reader::lend`], while the plan is in use.
    pub unsafe fn lend<'a>(
        &'a mut self,
        reader: &'a Reader<'py>,
        plan: &mut StepPlan<'a>,
    ) -> PyResult<()> {
        let Self { action, groups, members, idle, names, changes } = self;
        for (group, entry) in idle {
            plan.add_idle(&counters::read(reader, entry, &groups[*group].algorithm, "")?.0);
        }
        // SAFETY: the caller's promise. The engine refuses tensors that overlap.
        let lend =
            |name, part, object: &_, writable| unsafe { reader.lend(name, part, object, writable) };
        let has_layers = members.iter().any(|member| member.layer.is_some());
        let weights = members.iter().filter(|_| has_layers).map(|member| member.weight.as_ptr());
        let positions: HashMap<_, _> = weights.zip(0..).collect();
        let (mut layers, mut keys) = (Vec::new(), Keys::default());

        let (has_many, mut objects) = (members.len() > PREFETCHED, Vec::new());
        let members = members.chunks_mut(PREFETCHED).flat_map(|members| {
            for Member { weight, grad, entry, .. } in members.iter().filter(|_| has_many) {
                objects.extend([weight].into_iter().chain(grad).cloned());
                objects.extend(entry.iter().map(|(_, value)| value));
            }
            reader.prefetch(&objects);
            objects.clear();
            members
        });
        for (position, member) in members.enumerate() {
            let Member { weight: object, grad, entry, counters, shard, layer, .. } = member;
            let (name, group) = (&names[member.name.clone()], &groups[member.group]);
            let weight = lend(name, "weight", object, true)?;
            if weight.shape().last() == Some(&2) && reader.is_complex(object)? {
                if layer.is_some() || !group.algorithm.ignores_shape() {
                    let method = group.algorithm.name();
                    return Err(raise_in(name)(error!(
                        Unsupported,
                        "{method} takes no complex weights"
                    )));
                }
                if let Some(shard) = shard {
                    shard.whole.push(2);
                    shard.offsets.push(0);
                }
            }
            let grad = match grad {
                None => None,
                Some(grad) if layer.is_some() => {
                    Some(Gradient::Dense(lend(name, "gradient", grad, false)?))
                }
                Some(grad) => {
                    // SAFETY: as for `lend`.
                    Some(unsafe { lend_gradient(reader, name, grad, &mut member.sparse_grad) }?)
                }
            };
            member.dtype = weight.dtype();
            (*counters, member.step_count) = counters::read(reader, entry, &group.algorithm, name)?;
            let form = layer.as_deref().map(|(transposed, bias, _)| Form {
                has_bias: bias.is_some(),
                transposed: *transposed,
            });
            if let Some(((_, bias, sums), form)) = layer.as_deref().zip(form) {
                let sums = sums.as_ref().map(|&(ref sums, rows, examples, loss_scale)| {
                    let [first, second] =
                        sums.each_ref().map(|sum| lend(name, "observation", sum, false));
                    let widths = form.widths(weight.shape()).map_err(raise_in(name))?;
                    PyResult::Ok(Sums {
                        tensors: [first?, second?],
                        widths,
                        rows,
                        examples,
                        loss_scale,
                    })
                });
                let bias = bias.as_ref().and_then(|bias| positions.get(&bias.as_ptr()).copied());
                layers.push((position, bias, sums.transpose()?));
            }

            let (shard, writes_direction) = (shard.as_deref(), member.writes_direction);
            let precision =
                if member.cuts_blocks { group.precision.without_blocks() } else { group.precision };
            let setup = Setup {
                shard,
                layer: form,
                writes_direction,
                repeats: member.repeats,
                ..Setup::new(&group.algorithm, precision)
            };
            let class = plan.classify(setup, &weight, counters).map_err(raise_in(name))?;
            let is_placeholder =
                member.step_count.as_ref().is_some_and(counters::marks_placeholder);
            let mut slots = SmallVec::<[_; 4]>::new();
            let (specs, earlier_changes, mut is_fitted) = (plan.slots(class), changes.len(), false);
            while let Some(spec) = specs.get(slots.len()) {
                let key = keys.get(entry.py(), spec.name);
                let found = entry.get_item(&key)?.filter(|it| !it.is_none());
                let lent = found.as_ref().map(|slot| lend(name, STATE, slot, true)).transpose()?;
                // State has another width once the option has changed, or once a program has reset
                // it to `zeros_like(weight)`.
                let may_differ = lent.as_ref().is_none_or(|it| it.dtype() != spec.dtype())
                    || (spec.codec.has_blocks()
                        && entry.contains(keys.get(entry.py(), spec.array))?);
                if may_differ && !is_fitted && !entry.is_empty() {
                    width::fit((name, object), entry, specs, shard)?;
                    is_fitted = true;
                    slots.clear();
                    changes.truncate(earlier_changes);
                    continue;
                }
                let is_new = found.is_none();
                if is_new && spec.is_consumed {
                    return Err(raise_in(name)(error!(
                        Mismatch,
                        "its state {:?} is missing", spec.name
                    )));
                }
                let slot =
                    found.map_or_else(|| reader.zeros(object, &spec.shape, spec.dtype()), Ok)?;
                if is_new || spec.is_consumed {
                    changes.push((entry.clone(), key, (!spec.is_consumed).then(|| slot.clone())));
                }
                let lent = lent.map_or_else(|| lend(name, STATE, &slot, true), Ok)?;
                slots.push((lent, is_new || is_placeholder));
                reader.will_write(slot);
            }
            let is_swapped = action.is_swap() && !slots.is_empty();
            if is_swapped || matches!(action, Action::Step | Action::Finish) {
                reader.will_write(object.clone());
            }
            plan.add(name, class, (weight, grad), counters, slots).map_err(raise_in(name))?;
        }
        layers
            .into_iter()
            .try_for_each(|(weight, bias, sums)| plan.add_layer(weight, bias, sums))
            .map_err(raise)
    }

    /// Each parameter's entry, in the order of the plan.
    pub fn entries(&self) -> Vec<Entry> {
        let algorithms =
            Vec::from_iter(self.groups.iter().map(|it| Arc::new(it.algorithm.clone())));
        let entry = |it: &Member<'py>| Entry {
            dict: it.entry.clone().unbind(),
            algorithm: Arc::clone(&algorithms[it.group]),
            dtype: it.dtype,
        };
        self.members.iter().map(entry).collect()
    }

    /// Records an action that was applied. No Python code runs, since no tensor is hashed.
    pub fn commit(self, reader: &Reader<'py>) -> PyResult<()> {
        for Member { group, entry, dtype, counters, step_count, .. } in self.members {
            counters::write(
                reader,
                &entry,
                (&self.groups[group].algorithm, dtype),
                (&counters, step_count),
            )?;
        }
        for (entry, key, slot) in self.changes {
            slot.map_or_else(|| entry.del_item(&key), |slot| entry.set_item(&key, slot))?;
        }
        self.groups.iter().try_for_each(|group| group.state.update(group.new_entries.as_mapping()))
    }
}

/// The names of slots as Python's strings, each made once.
#[derive(Default)]
struct Keys<'py>(SmallVec<[(&'static str, Bound<'py, PyString>); 8]>);

impl<'py> Keys<'py> {
    fn get(&mut self, py: Python<'py>, name: &'static str) -> Bound<'py, PyString> {
        let known = self.0.iter().position(|(own, _)| *own == name).unwrap_or_else(|| {
            self.0.push((name, PyString::intern(py, name)));
            self.0.len() - 1
        });
        self.0[known].1.clone()
    }
}

/// Finds entries in a state dict. It is mostly in the order of the parameters, and following that
/// order saves hashing each tensor, which is a call of Python code.
#[derive(Default)]
struct Entries<'py> {
    state: Option<Dict<'py>>,
    /// The keys and values that have not been asked for, last first.
    unread: Vec<(Object<'py>, Object<'py>)>,
}

impl<'py> Entries<'py> {
    /// The parameter's entry, if that is the next.
    fn next_of(&mut self, state: &Dict<'py>, param: &Object<'py>) -> Option<Object<'py>> {
        if !self.state.as_ref().is_some_and(|own| own.is(state)) {
            (self.state, self.unread) = (Some(state.clone()), state.iter().collect());
            self.unread.reverse();
        }
        self.unread.pop_if(|(key, _)| key.is(param)).map(|(_, entry)| entry)
    }
}
