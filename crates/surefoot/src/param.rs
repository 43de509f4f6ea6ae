//! A named weight with its gradient.

use std::borrow::Cow;

use surefoot_kernels::{Error, Result, error};

use crate::{Element, Tensor};

/// A weight and its gradient, lent to the optimizer for one call. The name keys its state.
///
/// Making one cannot fail. If the shape does not fit the data, the call that takes it says so.
#[derive(Debug)]
pub struct Param<'a> {
    pub(crate) name: Cow<'a, str>,
    pub(crate) tensors: Result<(Tensor<'a>, Option<Tensor<'a>>)>,
}

impl<'a> Param<'a> {
    /// A row-major weight and gradient on the CPU. `f32`, `bf16` and `f16` mix freely, and are
    /// computed in `f32`; `f64` goes with `f64`.
    pub fn new<W: Element, G: Element>(
        name: impl Into<Cow<'a, str>>,
        shape: &[usize],
        weight: &'a mut [W],
        grad: &'a [G],
    ) -> Self {
        let Self { name, tensors } = Self::without_grad(name, shape, weight);
        let grad = Tensor::from_slice(shape, grad).map_err(|cause| about("gradient", cause));
        Self { name, tensors: tensors.and_then(|(weight, _)| Ok((weight, Some(grad?)))) }
    }

    /// A weight alone, for [`Optimizer::eval`](crate::Optimizer::eval) and
    /// [`Optimizer::train`](crate::Optimizer::train).
    pub fn without_grad<W: Element>(
        name: impl Into<Cow<'a, str>>,
        shape: &[usize],
        weight: &'a mut [W],
    ) -> Self {
        let weight = Tensor::from_mut_slice(shape, weight).map_err(|cause| about("weight", cause));
        Self { name: name.into(), tensors: weight.map(|weight| (weight, None)) }
    }

    /// Tensors of any layout on any device, such as those of `surefoot-cuda`.
    pub fn from_tensors(
        name: impl Into<Cow<'a, str>>,
        weight: Tensor<'a>,
        grad: Option<Tensor<'a>>,
    ) -> Self {
        Self { name: name.into(), tensors: Ok((weight, grad)) }
    }
}

fn about(part: &str, cause: Error) -> Error {
    error!(InvalidInput, "its {part}: {cause}")
}
