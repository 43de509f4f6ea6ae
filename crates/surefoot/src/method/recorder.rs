//! What a method records one tensor's step with.

use surefoot_kernels::codec::Codec;
use surefoot_kernels::fields::Fields;
use surefoot_kernels::formula::Formula;
use surefoot_kernels::noise::Key;
use surefoot_kernels::program::{Array, Operand, Program, View};
use surefoot_kernels::{fields, formulas};
use xxhash_rust::xxh3::xxh3_64;

use super::Method;
use super::shard::Shard;
use crate::Dtype;
use crate::estimate::Estimate;
use crate::precision::Precision;
use crate::state::{Counters, SlotSpec, WEIGHT};

/// Where one parameter stands in time.
pub(crate) struct Clock {
    /// A copy, kept only if the step is applied. Its `step` already counts this one.
    pub counters: Counters,
    /// Whether this is the first step, or a slot of the method's is new.
    pub is_first: bool,
    /// What the schedule multiplies the learning rate by.
    pub lr_scale: f64,
    /// Whether all of the method's slots are new.
    pub is_new: bool,
    /// That of the arithmetic.
    pub dtype: Dtype,
    /// Whether the slot of the running average is new.
    pub is_average_new: bool,
    /// Prodigy's estimate, before and after this step.
    pub estimates: [Estimate; 2],
    /// `None` unless this step is monitored.
    pub monitored: Option<MonitoredSums>,
}

/// Where a monitored step's sums of squares start among its program's outputs, once it has them.
#[derive(Clone, Copy, Default)]
pub(crate) struct MonitoredSums {
    /// Whether it is given a gradient, and not a direction in its place.
    pub has_gradient: bool,
    pub gradient: Option<usize>,
    pub weight: Option<usize>,
    pub update: Option<usize>,
}

impl Clock {
    /// This step's number, from 1.
    pub fn step(&self) -> f64 {
        self.counters.step as f64
    }

    /// `1 - beta^step`: the total weight of a moving average that started at zero.
    pub fn bias_correction(&self, beta: f64) -> f64 {
        1.0 - libm::pow(beta, self.step())
    }

    /// One of the numbers that the method keeps from step to step.
    pub fn scalar(&mut self, name: &'static str) -> &mut f64 {
        self.counters.scalars.entry(name, 0.0)
    }

    /// Sets one of those that PyTorch keeps in a tensor, which may be no wider than the arithmetic.
    pub fn set_rounded(&mut self, name: &'static str, value: f64) {
        *self.scalar(name) = if self.dtype == Dtype::F64 { value } else { f64::from(value as f32) };
    }
}

/// How one tensor and its state are stored.
pub(crate) struct Storage {
    pub precision: Precision,
    pub shard: Option<Shard>,
    /// As in [`Setup`](crate::engine::Setup).
    pub writes_direction: bool,
    /// The decay rate of its running average, if it has one.
    pub average: Option<f64>,
    pub slots: Vec<SlotSpec>,
}

/// One tensor's step, while it is being recorded.
pub(crate) struct Recorder<'a> {
    pub program: &'a mut Program,
    pub clock: &'a mut Clock,
    /// The learning rate, after the schedule.
    pub lr: f64,
    /// What decoupled decay multiplies the weight by.
    pub decay_factor: f64,
    pub is_decay_cautious: bool,
    /// The first plane of the weight. Sweep it through [`Recorder::weight`], which has its codec.
    pub weight: &'a View,
    /// As given. It is unscaled and clipped only where a formula takes it as a `Gradient`.
    pub grad: Option<&'a View>,
    pub storage: &'a Storage,
    slots: &'a [View],
}

impl<'a> Recorder<'a> {
    /// `views` are the weight, the gradient if there is one, and then the slots.
    pub fn new(
        program: &'a mut Program,
        method: &dyn Method,
        clock: &'a mut Clock,
        storage: &'a Storage,
        views: &'a [View],
    ) -> Self {
        let (given, slots) = views.split_at(views.len() - storage.slots.len());
        let lr = method.common().lr.max(0.0) * clock.lr_scale;
        let decay_factor = 1.0 - lr * method.decoupled_decay(clock);
        Self {
            program,
            clock,
            lr,
            decay_factor,
            is_decay_cautious: method.common().cautious_weight_decay,
            weight: &given[0],
            grad: given.get(1),
            storage,
            slots,
        }
    }

    /// The dtype of the arithmetic.
    pub fn dtype(&self) -> Dtype {
        self.weight.dtype().computed_in()
    }

    /// A sweep in the step's own precision.
    pub fn sweep<F: Formula>(&mut self, k: F::Coefficients<f64>, x: F::Operands<Operand>) {
        self.program.sweep::<F>(self.dtype(), k, x);
    }

    /// Gives every element of a slot this value.
    pub fn fill(&mut self, name: &str, value: f64) {
        self.sweep::<Fill>(Constant { value }, Filled { slot: self.slot(name) });
    }

    /// One `f64` of scratch.
    pub fn number(&mut self) -> View {
        self.program.scratch(Dtype::F64, &[])
    }

    /// The whole weight, stored as the user chose.
    pub fn weight(&self) -> Operand {
        self.as_weight(self.weight)
    }

    /// A view like the weight, in place of the first plane of its codec.
    pub fn as_weight(&self, view: &View) -> Operand {
        let codec = self.storage.precision.weight_codec(self.weight.dtype());
        self.array(WEIGHT, codec, view, self.planes(WEIGHT).next())
    }

    fn array(
        &self,
        name: &str,
        codec: Codec,
        view: &View,
        second: Option<(&SlotSpec, &View)>,
    ) -> Operand {
        let key = if codec.is_random() { self.key(name) } else { Key(0) };
        let second = second.map(|(_, view)| view.clone());
        Operand::Array(Array { codec, view: view.clone(), second, key })
    }

    /// The whole gradient.
    pub fn grad(&self) -> Operand {
        self.grad.map_or(Operand::Absent, Operand::from)
    }

    /// A whole slot, or nothing if the method did not list it.
    pub fn slot(&self, name: &str) -> Operand {
        let mut planes = self.planes(name);
        planes.next().map_or(Operand::Absent, |(spec, view)| {
            self.array(name, spec.codec, view, planes.next())
        })
    }

    /// The slots that the fields of `S` name.
    pub fn state<S: Fields<Operand>>(&self) -> S {
        S::from_fn(|field| self.slot(field.name))
    }

    /// A slot that the method listed.
    pub fn view(&self, name: &str) -> &'a View {
        self.planes(name).next().expect("the method listed this slot").1
    }

    fn planes(&self, array: &str) -> impl Iterator<Item = (&'a SlotSpec, &'a View)> {
        self.storage.slots.iter().zip(self.slots).filter(move |(spec, _)| spec.array == array)
    }

    /// The key to this step's random numbers for one purpose.
    pub fn key(&self, purpose: &str) -> Key {
        let Counters { stream, step, .. } = self.clock.counters;
        Key(self.storage.precision.seed).with(stream).with(xxh3_64(purpose.as_bytes())).with(step)
    }
}

fields! {
    struct Constant { value }
    struct Filled { slot: Write }
}

formulas! {
    fn Fill<L>(k: Constant<L>, x: Filled<L>) {
        x.slot = k.value;
    }
}
