//! What is worked out once for all the parameters that are set up alike.

use surefoot_kernels::classes::recycle;
use surefoot_kernels::codec::Codec;
use surefoot_kernels::layout::Axes;
use surefoot_kernels::{Result, ensure, error};

use crate::kfac::Form;
use crate::method::{Action, Clock, Shard, SlotList, Storage};
use crate::precision::Precision;
use crate::state::{AVERAGE, Counters, EVALUATING, SlotSpec, WEIGHT, WEIGHT_SLOTS};
use crate::{Algorithm, Dtype, Kfac, Rounding, Tensor};

/// All that decides a parameter's step, other than its tensors and counters.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    /// Its algorithm.
    pub algorithm: &'a Algorithm,
    /// How it is stored.
    pub precision: Precision,
    /// Where the weight lies in the whole tensor, if it is a shard.
    pub shard: Option<&'a Shard>,
    /// The form of the K-FAC layer that it is the weight of.
    pub layer: Option<Form>,
    /// Whether the weight is only room for the direction, for [`Action::Finish`] to apply elsewhere.
    /// The method must need the whole gradient, and not the weight.
    pub writes_direction: bool,
    /// How many steps it takes in one, as a weight does that PyTorch was given several times.
    pub repeats: usize,
}

impl<'a> Setup<'a> {
    /// That of a whole weight on its own.
    pub fn new(algorithm: &'a Algorithm, precision: Precision) -> Self {
        Self { algorithm, precision, shard: None, layer: None, writes_direction: false, repeats: 1 }
    }
}

/// The slots that a step needs for a weight.
pub fn slot_specs(setup: Setup<'_>, shape: &[usize], dtype: Dtype) -> Result<Vec<SlotSpec>> {
    Ok(Class::new(setup, Action::Step, shape, dtype, &Counters::default(), None)?.storage.slots)
}

/// The options of a layer's weight or bias.
pub fn kfac_options(algorithm: &Algorithm) -> Result<&Kfac> {
    let name = algorithm.name();
    let refuse = || error!(Mismatch, "it is part of a layer, so it needs kfac and not {name}");
    algorithm.as_kfac().ok_or_else(refuse)
}

/// Whether an action concerns a parameter. This may also refuse it.
fn acts(algorithm: &Algorithm, action: Action, counters: &Counters) -> Result<bool> {
    let (method, is_evaluating) =
        (algorithm.method(), counters.scalars.get(EVALUATING) == Some(1.0));
    let message = "it holds the averaged weights; call train() on the optimizer before a step";
    ensure!(!(is_evaluating && action.has_slots_of_step()), InvalidInput, "{message}");
    let has_average = || method.has_own_average() || method.common().average.is_some();
    Ok(match action {
        Action::Step | Action::Allocate | Action::Finish => true,
        Action::Hessian | Action::HessianFromGradient(_) => method.takes_hessian(),
        Action::Eval => !is_evaluating && counters.step > 0 && has_average(),
        Action::Train => is_evaluating,
    })
}

/// Parameters with one setup, shape and dtype, and with equal counters.
pub(super) struct Class {
    pub algorithm: Algorithm,
    /// The algorithm that runs: `algorithm` or its fallback.
    pub applied: Algorithm,
    /// `None` if the plan's action does not concern them.
    pub action: Option<Action>,
    pub layer: Option<Form>,
    pub repeats: usize,
    pub storage: Storage,
    pub counters: Counters,
    /// Whether their step has matrix products.
    pub has_products: bool,
    shape: Axes,
    dtype: Dtype,
}

impl Class {
    /// `kept` is a class of an earlier step. It is used again if only its counters differ.
    pub fn new(
        setup: Setup<'_>,
        action: Action,
        shape: &[usize],
        dtype: Dtype,
        counters: &Counters,
        kept: Option<Self>,
    ) -> Result<Self> {
        let Setup { algorithm, precision, shard, layer, writes_direction, repeats } = setup;
        counters.check()?;
        let (is_active, average) =
            (acts(algorithm, action, counters)?, algorithm.method().common().average);
        let (counters, active) = (counters.clone(), is_active.then_some(action));
        let slots = match kept {
            Some(kept) if kept.action == active && kept.has(setup, shape, dtype) => {
                return Ok(Self { counters, ..kept });
            }
            kept => kept.map_or(Vec::new(), |mut kept| recycle(&mut kept.storage.slots)),
        };

        shard.map_or(Ok(()), |shard| shard.check(shape))?;
        let whole = shard.map_or(shape, |shard| &shard.whole);
        let applied = algorithm.applied_to(whole, layer.is_some())?;
        applied.method().check_shape(whole)?;
        let has_products = layer.is_some() || applied.method().sharding(whole).needs_whole_tensor();
        ensure!(
            shard.is_none() || !has_products || action == Action::Finish || action.is_swap(),
            Unsupported,
            "{} needs the whole tensor, but has only a shard",
            algorithm.name()
        );

        let moment_dtype = precision.moment_dtype(dtype, whole, has_products)?;
        let mut list = SlotList { action, shape: whole, dtype, moment_dtype, specs: slots };
        if is_active && action != Action::Finish && !(action.is_swap() && average.is_some()) {
            applied.method().slots(&mut list);
        }
        if is_active && action.is_swap() {
            list.parked_weight();
        }
        if is_active && average.is_some() && action.reads_weight() && !writes_direction {
            list.average();
        }
        let [_, second_plane] = precision.weight_codec(dtype).planes();
        if let Some(dtype) = second_plane.filter(|_| is_active && action.reads_weight()) {
            let name = WEIGHT_SLOTS[usize::from(precision.rounding == Rounding::Split)];
            let plane = list.push(name, whole, Codec::nearest(dtype));
            (plane.array, plane.is_optional) = (WEIGHT, true);
        }
        for slot in list.specs.iter_mut().filter(|slot| shard.is_some() && !slot.is_replicated) {
            slot.shape = shape.into();
        }
        list.add_scales();
        layer.map_or(Ok(()), |form| form.list_slots(kfac_options(algorithm)?, &mut list))?;

        let storage = Storage {
            precision,
            shard: shard.cloned(),
            writes_direction,
            average,
            slots: list.specs,
        };
        let (algorithm, shape) = (algorithm.clone(), shape.into());
        Ok(Self {
            algorithm,
            applied,
            action: active,
            layer,
            repeats,
            storage,
            counters,
            has_products,
            shape,
            dtype,
        })
    }

    /// Whether it has this setup, shape and dtype.
    pub fn has(&self, setup: Setup<'_>, shape: &[usize], dtype: Dtype) -> bool {
        let Storage { precision, ref shard, writes_direction, .. } = self.storage;
        (&self.shape[..], self.dtype, &self.algorithm) == (shape, dtype, setup.algorithm)
            && self.repeats == setup.repeats
            && (precision, shard.as_ref(), self.layer, writes_direction)
                == (setup.precision, setup.shard, setup.layer, setup.writes_direction)
    }

    /// Whether its step is nothing but sweeps, with no sum over other processes or parameters.
    pub fn has_only_sweeps(&self) -> bool {
        !self.has_products
            && self.storage.shard.is_none()
            && self.applied.method().ignores_shape()
            && self.applied.as_prodigy().is_none()
    }

    /// The clock of a member. `new_slots` has a bit for each slot that was made for this action.
    pub fn clock(&self, new_slots: u32, lr_scale: f64) -> Clock {
        let own = self.storage.slots.iter().enumerate().filter(|(_, slot)| !slot.is_of_weight());
        let mut each = own.map(|(index, _)| new_slots & (1 << index) != 0);
        let is_first = each.clone().any(|is_new| is_new);
        let (is_new, dtype) = (is_first && each.all(|is_new| is_new), self.dtype.computed_in());
        let average = self.storage.slots.iter().position(|slot| slot.name == AVERAGE);
        let is_average_new = average.is_some_and(|index| new_slots & (1 << index) != 0);
        let (counters, (estimates, monitored)) = (self.counters.clone(), Default::default());
        let mut clock = Clock {
            counters,
            is_first,
            lr_scale,
            is_new,
            dtype,
            is_average_new,
            estimates,
            monitored,
        };
        if self.action == Some(Action::Step) {
            // Moments that start from zero late in a run need their bias corrections all the same.
            if is_new {
                clock.counters = Counters { stream: self.counters.stream, ..Counters::default() };
            }
            clock.is_first |= clock.counters.step == 0;
            clock.counters.step += 1;
            self.layer.inspect(|form| form.start(&mut clock));
        }
        if self.action.is_some_and(Action::has_slots_of_step) {
            clock.counters.scalars.fill_in(self.applied.method().scalars().iter().copied());
            clock.counters.scalars.fill_in(self.layer.into_iter().flat_map(Form::initial_scalars));
        }
        clock
    }

    /// Refuses a member's tensors if they do not go together.
    pub fn check(
        &self,
        weight: &Tensor<'_>,
        (grad, is_sparse): (Option<&Tensor<'_>>, bool),
        slots: &[Tensor<'_>],
    ) -> Result<()> {
        let (shape, dtype, place) = (weight.shape(), weight.dtype(), weight.place());
        ensure!(weight.is_writable(), InvalidInput, "the weight is read-only");
        if let Some(grad) = grad {
            let (its_shape, its_dtype, its_place) = (grad.shape(), grad.dtype(), grad.place());
            ensure!(
                its_shape == shape || is_sparse,
                InvalidInput,
                "the weight has shape {shape:?}, but its gradient has {its_shape:?}"
            );
            ensure!(
                its_place == place,
                InvalidInput,
                "the weight is on {place}, but its gradient is on {its_place}"
            );
            ensure!(
                its_dtype.computed_in() == dtype.computed_in(),
                Unsupported,
                "the weight is {dtype} and its gradient {its_dtype}, but f64 goes only with f64"
            );
        }

        assert_eq!(slots.len(), self.storage.slots.len(), "the front lends each slot");
        let slots = self.storage.slots.iter().zip(slots);
        self.layer.map_or(Ok(()), |form| form.check_state(shape, &self.counters, slots.clone()))?;
        for (spec @ SlotSpec { name, .. }, found) in slots {
            ensure!(
                found.shape() == &spec.shape[..] && found.dtype() == spec.dtype(),
                Mismatch,
                "its state {name:?} is {} {:?}, but the weight, which is {dtype} {shape:?}, needs {} {:?}",
                found.dtype(),
                found.shape(),
                spec.dtype(),
                spec.shape
            );
            let its_place = found.place();
            ensure!(
                its_place == place,
                Mismatch,
                "the weight is on {place}, but its state {name:?} is on {its_place}"
            );
            ensure!(found.is_writable(), InvalidInput, "its state {name:?} is read-only");
            // Only slots shaped like the weight are sure to be used by sweeps alone.
            let is_scales = spec.codec == Codec::Cast(Dtype::U8);
            let is_usable =
                (found.shape() == shape && !is_scales) || found.region().layout.is_dense();
            ensure!(is_usable, Mismatch, "its state {name:?} is not row-major");
        }
        Ok(())
    }
}
