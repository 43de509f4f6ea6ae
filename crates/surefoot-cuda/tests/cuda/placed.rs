//! A model with its tensors on devices.

use std::sync::Arc;

use surefoot::{Algorithm, Guard, Optimizer, Param, Report, Result};
use surefoot_kernels::device::Device;
use surefoot_kernels::tensor::Buffer;

use crate::model::{Model, Number};
use crate::{download, upload};

/// A model whose tensors take turns among some devices.
pub struct Placed<T> {
    pub model: Model<T>,
    weights: Vec<Buffer>,
}

impl<T: Number> Placed<T> {
    pub fn new(devices: &[&Arc<dyn Device>], shapes: &[&[usize]]) -> Self {
        let model = Model::<T>::new(shapes);
        let tensors = shapes.iter().zip(&model.weights).zip(devices.iter().cycle());
        Self {
            weights: tensors
                .map(|((shape, weight), device)| upload(device, shape, weight))
                .collect(),
            model,
        }
    }

    pub fn step_with(&mut self, optimizer: &mut Optimizer, grads: &[Vec<T>]) -> Result<Report> {
        let devices: Vec<_> = self.weights.iter().map(|weight| weight.tensor().device()).collect();
        self.model.show_layers(optimizer, &devices);
        self.step_as_observed(optimizer, grads)
    }

    pub fn step_as_observed(
        &mut self,
        optimizer: &mut Optimizer,
        grads: &[Vec<T>],
    ) -> Result<Report> {
        self.step_placed(optimizer, &self.place(grads))
    }

    /// Puts each gradient where its weight is.
    pub fn place(&self, grads: &[Vec<T>]) -> Vec<Buffer> {
        let place = |(weight, grad): (&Buffer, &Vec<T>)| {
            upload(weight.tensor().device(), weight.tensor().shape(), grad)
        };
        self.weights.iter().zip(grads).map(place).collect()
    }

    pub fn step_placed(&mut self, optimizer: &mut Optimizer, grads: &[Buffer]) -> Result<Report> {
        let tensors = self.weights.iter_mut().zip(grads).enumerate();
        optimizer.step(tensors.map(|(index, (weight, grad))| {
            Param::from_tensors(format!("p{index}"), weight.tensor_mut(), Some(grad.tensor()))
        }))
    }

    pub fn step(&mut self, optimizer: &mut Optimizer, step: u64) -> Result<Report> {
        self.step_with(optimizer, &self.model.grads(step))
    }

    pub fn weights(&self) -> Vec<Vec<T>> {
        self.weights.iter().map(download).collect()
    }
}

pub fn guarded(algorithm: impl Into<Algorithm>) -> Optimizer {
    Optimizer::new(algorithm)
        .unwrap()
        .with_guard(Guard::new().max_norm(3.0).loss_scale(2.0))
        .unwrap()
}

/// Asserts that each weight is off by at most this share of the distance that it should have moved.
pub fn assert_follows<T: Number>(
    found: &Placed<T>,
    expected: &Placed<T>,
    share: f64,
    what: impl std::fmt::Debug,
) {
    let distance = |a: &[T], b: &[T]| {
        a.iter().zip(b).map(|(a, b)| (a.value() - b.value()).powi(2)).sum::<f64>().sqrt()
    };
    for ((found, expected), start) in
        found.weights().iter().zip(expected.weights()).zip(&expected.model.weights)
    {
        let (error, moved) = (distance(found, &expected), distance(start, &expected));
        assert!(
            error <= share * moved,
            "{}: {:.1e} of the distance, {what:?}",
            T::DTYPE,
            error / moved
        );
    }
}
