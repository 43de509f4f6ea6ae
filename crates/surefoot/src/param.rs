//! A named weight with its gradient.

use std::borrow::Cow;

use surefoot_kernels::{Error, Result, error};

use crate::{Element, SparseGrad, Tensor};

/// A weight and its gradient, lent to the optimizer for one call. The name keys its state.
///
/// Making one cannot fail. If the shape does not fit the data, the call that takes it says so.
#[derive(Debug)]
pub struct Param<'a> {
    pub(crate) name: Cow<'a, str>,
    pub(crate) tensors: Result<(Tensor<'a>, Option<Gradient<'a>>)>,
}

/// A gradient in either form.
#[derive(Debug)]
pub enum Gradient<'a> {
    /// Every element.
    Dense(Tensor<'a>),
    /// Some rows.
    Sparse(&'a SparseGrad),
}

impl Gradient<'_> {
    /// The elements that it has.
    pub fn values(&self) -> Tensor<'_> {
        match self {
            Self::Dense(grad) => grad.share(),
            Self::Sparse(grad) => grad.values(),
        }
    }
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
        Self {
            name,
            tensors: tensors.and_then(|(weight, _)| Ok((weight, Some(Gradient::Dense(grad?))))),
        }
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
        Self { name: name.into(), tensors: Ok((weight, grad.map(Gradient::Dense))) }
    }

    /// With this gradient in place of any other.
    ///
    /// [`SparseAdam`](crate::SparseAdam) updates only the rows that it lists, and so do
    /// [`Sgd`](crate::Sgd) and [`Adagrad`](crate::Adagrad) without momentum or decay. To the other
    /// methods it is the same as its dense form.
    ///
    /// ```
    /// use surefoot::{Optimizer, Param, Sgd, SparseGrad, Tensor};
    ///
    /// let mut table = [0.0_f32; 6];
    /// let values = Tensor::from_slice(&[2, 2], &[1.0_f32, 2.0, 3.0, 4.0])?;
    /// let grad = SparseGrad::new(&[1, 1], &values)?;
    /// let param = Param::without_grad("table", &[3, 2], &mut table).with_sparse_grad(&grad);
    /// Optimizer::new(Sgd::new().lr(1.0))?.step([param])?;
    /// assert_eq!(table, [0.0, 0.0, -4.0, -6.0, 0.0, 0.0]);
    /// # Ok::<(), surefoot::Error>(())
    /// ```
    #[must_use]
    pub fn with_sparse_grad(self, grad: &'a SparseGrad) -> Self {
        let tensors = self.tensors.map(|(weight, _)| (weight, Some(Gradient::Sparse(grad))));
        Self { tensors, ..self }
    }
}

fn about(part: &str, cause: Error) -> Error {
    error!(InvalidInput, "its {part}: {cause}")
}
