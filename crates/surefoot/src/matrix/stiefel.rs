//! SGD on the Stiefel manifold (Absil et al. 2008): a matrix keeps orthonormal columns, or rows if
//! it is wide.
//!
//! ```text
//! M = momentum * M + G
//! M = M - W (W' M + M' W) / 2        the projection to the tangent space
//! W = the Q of (W - lr * M) = Q R, where R has a positive diagonal
//! ```
//!
//! This is `geoopt`'s Riemannian SGD under the Euclidean metric. It projects the gradient and
//! transports the momentum separately; both are the same linear map, so here their sum is projected.

use super::prelude::*;
use super::splits;
use super::sweeps::flush;
use super::unfolding::Unfolding;
use crate::Sgd;

options! {
    /// SGD that keeps each matrix orthonormal, and plain SGD for vectors. The first step begins by
    /// orthonormalising the weight. A tensor counts as its output axis against all the others.
    ///
    /// # Example
    /// ```
    /// use surefoot::{Optimizer, Param, Stiefel};
    ///
    /// let mut optimizer = Optimizer::new(Stiefel::new().lr(0.1))?;
    /// let mut weight = [1.0_f64, 0.0];
    /// optimizer.step([Param::new("direction", &[2, 1], &mut weight, &[0.5, -1.0])])?;
    /// assert!(weight[1] > 0.0 && (weight[0].hypot(weight[1]) - 1.0).abs() < 1e-15);
    /// # Ok::<(), surefoot::Error>(())
    /// ```
    pub struct Stiefel as "Stiefel(lr, momentum, weight_decay)" {
        /// The learning rate.
        lr: f64 = 1e-2, RATE;
        /// How much of the last step's direction is kept.
        momentum: f64 = 0.0, DECAY;
        /// An L2 penalty on vectors. An orthonormal matrix has no size to lose.
        weight_decay: f64 = 0.0, NON_NEGATIVE;
        /// How many leading axes count separate matrices.
        stack_axes: usize = 0;
        /// Which of the remaining axes holds the outputs, from the end if negative.
        output_axis: isize = 0;
        /// Cuts the outputs of a fused weight into these lengths, each a matrix of its own.
        splits: #[into] Option<Vec<usize>> = None, AT_LEAST_ONE;
        /// If this is off, every tensor takes plain SGD's step.
        use_stiefel: bool = true;
    }
}

impl Stiefel {
    fn unfolding(&self, shape: &[usize]) -> Unfolding {
        let unfolding = Unfolding::new(shape, self.stack_axes, self.output_axis);
        unfolding.ok().flatten().expect("it takes this tensor")
    }
}

impl Fallback for Stiefel {
    type Rule = Sgd;

    fn takes(&self, shape: &[usize], _: bool) -> Result<bool> {
        Ok(self.use_stiefel && Unfolding::new(shape, self.stack_axes, self.output_axis)?.is_some())
    }

    fn fallback(&self) -> Sgd {
        let &Self { lr, momentum, weight_decay, maximize, .. } = self;
        Sgd { lr, momentum, weight_decay, maximize, ..Sgd::new() }
    }
}

impl Method for Stiefel {
    fn has_decoupled_decay(&self) -> bool {
        false
    }

    fn sharding(&self, shape: &[usize]) -> Sharding {
        self.unfolding(shape).sharding(true)
    }

    fn check_shape(&self, shape: &[usize]) -> Result<()> {
        splits::check(&self.splits, self.unfolding(shape).outputs)
    }

    fn slots(&self, slots: &mut SlotList<'_>) {
        self.fallback().slots(slots);
    }

    fn record(&self, step: &mut Recorder<'_>) {
        let unfolding = self.unfolding(step.weight.shape());
        let (dtype, buffer) = (step.dtype(), step.slot("momentum_buffer"));
        let [w, m] = [(); 2].map(|()| unfolding.scratch(step.program, dtype));
        let (as_weight, as_buffer) = (unfolding.as_weight(&w), unfolding.as_weight(&m));
        let orthonormalise = |program: &mut Program, [to, from]: [&View; 2]| {
            program.linalg(Routine::Qr, [Matrices::new(to.clone(), from.clone())]);
        };
        let parts = (&self.splits, unfolding.axis_of_outputs());
        step.program.copy(&as_weight, step.weight());
        if step.clock.is_first {
            step.program.copy(&m, &w);
            splits::for_each_part(step.program, parts, [&w, &m], orthonormalise);
        }
        let x = Summed { sum: (&as_buffer).into(), buffer: buffer.clone(), grad: step.grad() };
        step.sweep::<Sum>(Rate { rate: self.momentum }, x);
        splits::for_each_part(step.program, parts, [&m, &w], project);
        if self.momentum > 0.0 {
            flush(step.program, &m);
            step.program.copy(buffer, as_buffer);
        }

        step.sweep::<Leave>(
            Rate { rate: step.lr },
            Left { point: (&m).into(), weight: (&w).into() },
        );
        splits::for_each_part(step.program, parts, [&w, &m], orthonormalise);
        step.replace_weight(&as_weight);
    }
}

/// Projects each matrix of a stack to the tangent space at its weight.
fn project(program: &mut Program, matrices_and_weights: [&View; 2]) {
    let [m, w] =
        matrices_and_weights.map(|x| if x.shape()[1] < x.shape()[2] { x.t() } else { x.clone() });
    let &[stack, _, side] = w.shape() else { unreachable!("a stack") };
    let [overlap, symmetric] = [(); 2].map(|()| program.scratch(w.dtype(), &[stack, side, side]));
    program.product(&overlap, &w.t(), &m, ProductForm { alpha: 0.5, ..ProductForm::PLAIN });
    let x = Mirrored {
        sum: (&symmetric).into(),
        matrix: (&overlap).into(),
        transpose: overlap.t().into(),
    };
    program.sweep::<Symmetrize>(w.dtype(), (), x);
    program.product(&m, &w, &symmetric, ProductForm { alpha: -1.0, beta: 1.0, symmetric: false });
}

fields! {
    struct Rate { rate }
    struct Summed { sum: Write, buffer: Read, grad: Gradient }
    struct Mirrored { sum: Write, matrix: Read, transpose: Read }
    struct Left { point: Update, weight: Read }
}

formulas! {
    fn Sum<L>(k: Rate<L>, x: Summed<L>) {
        x.sum = x.buffer.mul_add(k.rate, x.grad);
    }

    fn Symmetrize<L>(_: (), x: Mirrored<L>) {
        x.sum = x.matrix + x.transpose;
    }

    fn Leave<L>(k: Rate<L>, x: Left<L>) {
        x.point = x.point.mul_add(-k.rate, x.weight);
    }
}
