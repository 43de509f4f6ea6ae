//! The adapter against candle's own optimizers, and against Surefoot on plain slices.

mod checkpoints;
mod lbfgs;
mod lending;
mod steps;

use std::fmt::Debug;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Shape, Tensor, Var};
use surefoot::{Algorithm, ErrorKind};
use surefoot_candle::{Error, Optimizer, Result, Variables};
use surefoot_kernels::testing::uniform;

fn random(seed: u64, shape: impl Into<Shape>, dtype: DType) -> Tensor {
    let shape = shape.into();
    let values = uniform::<f64>(seed, shape.elem_count());
    Tensor::from_vec(values, shape, &Device::Cpu).unwrap().to_dtype(dtype).unwrap()
}

fn variable(seed: u64, shape: impl Into<Shape>, dtype: DType) -> Var {
    Var::from_tensor(&random(seed, shape, dtype)).unwrap()
}

/// A matrix `w` and a vector `b`.
fn layer(seed: u64, dtype: DType) -> Variables {
    let (w, b) = (variable(seed, (4, 3), dtype), variable(seed + 1, 4, dtype));
    Variables::new([("w", w), ("b", b)]).unwrap()
}

fn join(variables: &Variables, algorithm: impl Into<Algorithm>) -> Optimizer {
    Optimizer::from_variables(variables.clone(), surefoot::Optimizer::new(algorithm).unwrap())
}

fn get<'a>(variables: &'a Variables, name: &str) -> &'a Var {
    variables.iter().find(|(other, _)| *other == name).unwrap().1
}

/// A seeded gradient for every variable.
fn gradients(variables: &Variables, seed: u64) -> GradStore {
    let mut grads = GradStore::default();
    for (index, (_, var)) in (0..).zip(variables.iter()) {
        grads.insert(var, random(1000 * (seed + 1) + index, var.shape(), var.dtype()));
    }
    grads
}

/// Widened exactly, so equal values are equal bits but for the sign of zero.
fn elements(tensor: &Tensor) -> Vec<f64> {
    tensor.to_dtype(DType::F64).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

fn values(variables: &Variables) -> Vec<f64> {
    variables.iter().flat_map(|(_, var)| elements(var)).collect()
}

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T>, kind: ErrorKind, parameter: Option<&str>) {
    match result {
        Err(Error::Surefoot(error)) => {
            assert_eq!((error.kind(), error.parameter()), (kind, parameter), "{error}");
        }
        other => panic!("expected a refusal, got {other:?}"),
    }
}
