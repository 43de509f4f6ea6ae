//! The parameters of one step, checked and sorted into classes.

use std::ops::Range;

use surefoot_kernels::classes::{Classes, recycle};
use surefoot_kernels::{Result, ensure, error};

use super::class::{Class, Setup, kfac_options};
use super::overlap::Extents;
use crate::Tensor;
use crate::estimate::Estimate;
use crate::kfac::{self, Prior, Sums};
use crate::method::{Action, Clock};
use crate::param::Gradient;
use crate::state::{Counters, SlotSpec};

/// An action, and the parameters that are lent for it.
///
/// Nothing about a tensor is trusted from one step to the next: each is compared with its class,
/// and has its address taken anew. What is kept is the classes, and the memory of every list.
#[derive(Default)]
pub struct StepPlan<'a> {
    pub(super) action: Action,
    pub(super) classes: Classes<Class>,
    pub(super) params: Vec<Parameter<'a>>,
    /// Each parameter's weight, then its gradient if the action takes one, then its slots, and
    /// then the numbers of the rows if that gradient is sparse.
    pub(super) tensors: Vec<Tensor<'a>>,
    pub(super) layers: Vec<Layer<'a>>,
    /// For each layer, what is known of it before its step.
    pub(super) priors: Vec<Prior>,
    /// For each layer's weight and bias, and then each other program, what recording has left: the counters that its parameters will have, and
    /// the places of any monitored sums.
    pub(super) clocks: Vec<Clock>,
    /// Memory for [`lend_each`].
    pub(super) lent: Vec<&'static mut [Tensor<'static>]>,
    /// Prodigy's newest estimate among the parameters that sit this step out.
    pub(super) idle_estimate: Estimate,
    extents: Extents,
    is_checked: bool,
}

pub(super) struct Parameter<'a> {
    pub name: &'a str,
    pub class: usize,
    pub counters: &'a mut Counters,
    pub tensors: Range<usize>,
    /// A bit for each slot that was made for this action.
    pub new_slots: u32,
    pub is_in_layer: bool,
    pub is_sparse: bool,
    /// It is updated after the weights of earlier rounds, with which it shares memory.
    pub round: usize,
    /// The numbers of its clock and of its call, once it has been recorded.
    pub clock: usize,
    pub call: usize,
}

/// A K-FAC layer that has elements. Its weight and its bias take their step in one program.
pub(super) struct Layer<'a> {
    /// The positions of its weight and of any bias.
    pub weight: usize,
    pub bias: Option<usize>,
    pub sums: Option<Sums<'a>>,
    /// Those of its sums and of its factors, once it has been measured.
    pub traces: [f64; 4],
    /// What [`kfac::record`] returned, once it has been recorded.
    pub statuses: Option<usize>,
}

impl<'a> StepPlan<'a> {
    /// An empty plan in this one's memory.
    pub(super) fn renewed<'b>(&mut self, action: Action) -> StepPlan<'b> {
        let mut old = std::mem::take(self);
        old.classes.clear();
        let Self { classes, priors, clocks, lent, extents, .. } = old;
        let (params, tensors) = (recycle(&mut old.params), recycle(&mut old.tensors));
        let (layers, is_checked) = (recycle(&mut old.layers), false);
        StepPlan {
            action,
            classes,
            params,
            tensors,
            layers,
            priors,
            clocks,
            lent,
            idle_estimate: Estimate::default(),
            extents,
            is_checked,
        }
    }

    /// The class of a parameter, which says what [`slots`](Self::slots) it needs.
    pub fn classify(
        &mut self,
        setup: Setup<'_>,
        weight: &Tensor<'_>,
        counters: &Counters,
    ) -> Result<usize> {
        let (shape, dtype) = (weight.shape(), weight.dtype());
        let group = std::ptr::from_ref(setup.algorithm).addr() as u64;
        self.classes.find_or_add(
            [group ^ counters.stream, counters.step << 40 ^ weight.region().layout.len() as u64],
            |class| class.has(setup, shape, dtype) && class.counters == *counters,
            |kept| Class::new(setup, self.action, shape, dtype, counters, kept),
        )
    }

    /// The slots of a class. An action other than a step leaves alone a weight that needs none.
    pub fn slots(&self, class: usize) -> &[SlotSpec] {
        &self.classes[class].storage.slots
    }

    /// Adds a parameter of a class. Each of its slots comes with whether it was made for this
    /// action. Its counters change only if the action is applied.
    pub fn add(
        &mut self,
        name: &'a str,
        class: usize,
        (weight, grad): (Tensor<'a>, Option<Gradient<'a>>),
        counters: &'a mut Counters,
        slots: impl IntoIterator<Item = (Tensor<'a>, bool)>,
    ) -> Result<()> {
        let (takes_gradient, first) = (self.action.takes_gradient(), self.tensors.len());
        ensure!(grad.is_some() || !takes_gradient, InvalidInput, "there is no gradient");
        let (grad, rows) = match grad.filter(|_| takes_gradient) {
            None => (None, None),
            Some(Gradient::Dense(grad)) => (Some(grad), None),
            Some(Gradient::Sparse(grad)) => {
                (Some(grad.values()), Some(grad.rows_of(weight.shape())?))
            }
        };
        self.tensors.push(weight);
        self.tensors.extend(grad);
        let (first_slot, mut new_slots) = (self.tensors.len(), 0);
        for (index, (slot, is_new)) in slots.into_iter().enumerate() {
            self.tensors.push(slot);
            new_slots |= u32::from(is_new) << index;
        }
        let (given, slots) = self.tensors[first..].split_at(first_slot - first);
        let is_sparse = rows.is_some();
        self.classes[class].check(&given[0], (given.get(1), is_sparse), slots)?;
        self.tensors.extend(rows);
        let tensors = first..self.tensors.len();
        self.params.push(Parameter {
            name,
            class,
            counters,
            tensors,
            new_slots,
            is_in_layer: false,
            is_sparse,
            round: 0,
            clock: 0,
            call: 0,
        });
        self.is_checked = false;
        Ok(())
    }

    /// Completes the layer of a weight whose setup has one, with what has been observed of it
    /// since the last step. Parameters go by the order in which they were added.
    pub fn add_layer(
        &mut self,
        weight: usize,
        bias: Option<usize>,
        sums: Option<Sums<'a>>,
    ) -> Result<()> {
        let parts = |position: usize| {
            let Parameter { name, class, ref tensors, is_in_layer, is_sparse, .. } =
                self.params[position];
            let class = &self.classes[class];
            let refusal = match () {
                () if class.storage.shard.is_some() => {
                    Err(error!(Unsupported, "a layer cannot be sharded"))
                }
                () if is_sparse => Err(error!(Unsupported, "a layer's gradient cannot be sparse")),
                () if is_in_layer || (position != weight && class.layer.is_some()) => {
                    Err(error!(InvalidInput, "it is part of two layers"))
                }
                () => kfac_options(&class.algorithm),
            };
            refusal
                .map(|options| (&self.tensors[tensors.start], options))
                .map_err(|it| it.in_parameter(name))
        };
        let (own, Parameter { name, class, .. }) = (parts(weight)?, &self.params[weight]);
        let form = self.classes[*class].layer.expect("the weight's setup has a layer");
        if let Some(sums) = &sums {
            form.check_sums(own.1, own.0, sums).map_err(|error| error.in_parameter(name))?;
        }
        if let Some(bias) = bias {
            let checked = kfac::check_bias(parts(bias)?, own, name, form);
            checked.map_err(|error| error.in_parameter(self.params[bias].name))?;
        }
        if self.action == Action::Step && !own.0.shape().contains(&0) {
            [weight].into_iter().chain(bias).for_each(|at| self.params[at].is_in_layer = true);
            let (traces, statuses) = Default::default();
            let at = self.layers.partition_point(|layer| layer.weight < weight);
            self.layers.insert(at, Layer { weight, bias, sums, traces, statuses });
        }
        Ok(())
    }

    /// Takes the counters of a parameter that may not be added, if its algorithm
    /// [shares an estimate](crate::Algorithm::shares_estimate). Its copy may be the only newest one.
    pub fn add_idle(&mut self, counters: &Counters) {
        self.idle_estimate = self.idle_estimate.newer(Estimate::read(counters));
    }

    /// Each gradient, with its parameter's name.
    pub fn gradients(&self) -> impl Iterator<Item = (&str, Tensor<'_>)> {
        let params = self.params.iter().filter(|_| self.action.takes_gradient());
        params.map(|param| (param.name, self.tensors[param.tensors.start + 1].share()))
    }

    /// Whether its step has matrix products.
    pub(super) fn has_products(&self) -> bool {
        self.classes.iter().any(|class| class.has_products)
    }

    /// Each slot of a parameter, with what it is.
    pub(super) fn slots_of(
        &self,
        param: &Parameter<'_>,
    ) -> impl Iterator<Item = (&SlotSpec, &Tensor<'a>)> {
        let first = param.tensors.start + 1 + usize::from(self.action.takes_gradient());
        self.slots(param.class).iter().zip(&self.tensors[first..])
    }

    /// Puts weights that share memory into successive rounds, in the order in which they were added,
    /// and refuses any other tensors that do. Safe Rust cannot lend the same memory twice, but a
    /// front that passes addresses can.
    pub(super) fn check_overlap(&mut self) -> Result<()> {
        if self.is_checked {
            return Ok(());
        }
        for pair in self.extents.overlaps(&self.tensors) {
            let [earlier, later] = pair.map(|tensor| self.owner_of(tensor));
            let can_take_turns = |tensor: usize| {
                let param = &self.params[self.owner_of(tensor)];
                let is_alone =
                    !param.is_in_layer && self.classes[param.class].storage.shard.is_none();
                tensor == param.tensors.start && is_alone
            };
            if self.action.is_swap() || !pair.into_iter().all(can_take_turns) {
                let [(name, first), (other, second)] = pair.map(|tensor| self.describe(tensor));
                let error = error!(
                    InvalidInput,
                    "its {first} shares memory with the {second} of {other:?}"
                );
                return Err(error.in_parameter(name));
            }
            self.params[later].round = self.params[later].round.max(self.params[earlier].round + 1);
        }
        self.is_checked = true;
        Ok(())
    }

    fn owner_of(&self, tensor: usize) -> usize {
        self.params.partition_point(|param| param.tensors.end <= tensor)
    }

    /// Whose tensor this is, and which.
    fn describe(&self, tensor: usize) -> (&str, &str) {
        let param = &self.params[self.owner_of(tensor)];
        let given =
            ["weight", "gradient"].into_iter().take(1 + usize::from(self.action.takes_gradient()));
        let mut parts = given.chain(self.slots_of(param).map(|(spec, _)| spec.name));
        (param.name, parts.nth(tensor - param.tensors.start).expect("it is one of them"))
    }
}

/// Each parameter's tensors, in a list from which they can be taken in any order.
pub(super) fn lend_each<'t, 'a>(
    params: &[Parameter<'_>],
    mut tensors: &'t mut [Tensor<'a>],
    memory: &mut Vec<&'static mut [Tensor<'static>]>,
) -> Vec<&'t mut [Tensor<'a>]> {
    let mut each = recycle(memory);
    each.extend(params.iter().map_while(|param| tensors.split_off_mut(..param.tensors.len())));
    each
}
