//! Seeded weights and gradients to step, and a look inside an optimizer by way of its checkpoint.

use surefoot::{Element, Optimizer, Param, Report, Result, bf16, f16};
use surefoot_kernels::testing::{fingerprint, uniform};

pub trait Number: Element + PartialEq + std::fmt::Debug {
    fn rounded(value: f64) -> Self;
    fn value(self) -> f64;
}

macro_rules! numbers {
    ($($type:ty: $from:expr),*) => {$(
        impl Number for $type {
            fn rounded(value: f64) -> Self {
                $from(value)
            }

            fn value(self) -> f64 {
                self.into()
            }
        }
    )*};
}
// Halves go by way of f32, since the crate's direct conversion varies with the CPU.
numbers!(f64: |x| x, f32: |x| x as f32, bf16: |x| bf16::from_f32(x as f32), f16: |x| f16::from_f32(x as f32));

#[derive(Clone, Debug, PartialEq)]
pub struct Model<T> {
    pub shapes: Vec<Vec<usize>>,
    pub weights: Vec<Vec<T>>,
}

impl<T: Number> Model<T> {
    pub fn new(shapes: &[&[usize]]) -> Self {
        let mut model = Self {
            shapes: shapes.iter().map(|shape| shape.to_vec()).collect(),
            weights: Vec::new(),
        };
        model.weights = model.grads(0);
        model
    }

    /// The gradients of a step from 1, which depend on nothing else.
    pub fn grads(&self, step: u64) -> Vec<Vec<T>> {
        let tensor = |(index, shape): (usize, &Vec<usize>)| {
            uniform(1000 * step + index as u64, shape.iter().product())
                .into_iter()
                .map(T::rounded)
                .collect()
        };
        self.shapes.iter().enumerate().map(tensor).collect()
    }

    pub fn params<'a>(&'a mut self, grads: &'a [Vec<T>]) -> Vec<Param<'a>> {
        let parts = self.shapes.iter().zip(&mut self.weights).zip(grads).enumerate();
        parts
            .map(|(index, ((shape, weight), grad))| {
                Param::new(format!("p{index}"), shape, weight, grad)
            })
            .collect()
    }

    pub fn step(&mut self, optimizer: &mut Optimizer, step: u64) -> Result<Report> {
        let grads = self.grads(step);
        optimizer.step(self.params(&grads))
    }

    pub fn run(&mut self, optimizer: &mut Optimizer, steps: std::ops::RangeInclusive<u64>) -> u64 {
        for step in steps {
            assert!(!self.step(optimizer, step).unwrap().skipped());
        }
        self.fingerprint()
    }

    pub fn fingerprint(&self) -> u64 {
        let all = self.weights.concat();
        assert!(all.iter().all(|weight| weight.value().is_finite()));
        fingerprint(&all)
    }
}

/// One step of a lone vector named "w".
pub fn step<W: Element, G: Element>(
    optimizer: &mut Optimizer,
    weight: &mut [W],
    grad: &[G],
) -> Result<Report> {
    optimizer.step([Param::new("w", &[weight.len()], weight, grad)])
}

/// The bytes of a checkpoint, which are equal exactly when the optimizers are.
pub fn saved(optimizer: &Optimizer) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    optimizer.save(folder.path().join("saved")).unwrap();
    std::fs::read(folder.path().join("saved")).unwrap()
}

pub fn load(optimizer: &mut Optimizer, bytes: &[u8]) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("saved"), bytes).unwrap();
    optimizer.load(folder.path().join("saved"))
}

/// Every slot's name, dtype and bytes.
pub fn slots(optimizer: &Optimizer) -> Vec<(String, safetensors::Dtype, Vec<u8>)> {
    let bytes = saved(optimizer);
    let mut tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    let slot = |(name, view): (String, safetensors::tensor::TensorView<'_>)| {
        Some((name.strip_prefix("surefoot/state/")?.to_owned(), view.dtype(), view.data().to_vec()))
    };
    tensors.into_iter().filter_map(slot).collect()
}

/// Settings for property tests: seeded, and quick.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
