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
use super::sweeps::flush;
use super::unfolding::Unfolding;
use crate::Sgd;

options! {
    /// SGD that keeps each matrix orthonormal, and plain SGD for vectors. The first step begins by
    /// orthonormalising the weight. A tensor counts as its first axis against all the others.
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
    }
}

impl Stiefel {
    fn unfolding(&self, shape: &[usize]) -> Option<Unfolding> {
        Unfolding::new(shape, self.stack_axes, 0).expect("there is an axis 0")
    }
}

impl Fallback for Stiefel {
    type Rule = Sgd;

    fn takes(&self, shape: &[usize], _: bool) -> Result<bool> {
        Ok(self.unfolding(shape).is_some())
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
        self.unfolding(shape).expect("a matrix").sharding(true)
    }

    fn slots(&self, slots: &mut SlotList<'_>) {
        self.fallback().slots(slots);
    }

    fn record(&self, step: &mut Recorder<'_>) {
        let unfolding = self.unfolding(step.weight.shape()).expect("a matrix");
        let (dtype, weight, buffer) = (step.dtype(), step.weight(), step.slot("momentum_buffer"));
        let [w, m] = [(); 2].map(|()| unfolding.scratch(step.program, dtype));
        let (as_weight, as_buffer) = (unfolding.as_weight(&w), unfolding.as_weight(&m));
        step.program.copy(&as_weight, weight.clone());
        if step.clock.is_first {
            step.program.copy(&m, &w);
            step.program.linalg(Routine::Qr, [Matrices::new(w.clone(), m.clone())]);
        }
        let x = Summed { sum: (&as_buffer).into(), buffer: buffer.clone(), grad: step.grad() };
        step.sweep::<Sum>(Rate { rate: self.momentum }, x);

        let (lr, program) = (step.lr, &mut *step.program);
        let tall = |x: &View| if x.shape()[1] < x.shape()[2] { x.t() } else { x.clone() };
        let (tall_w, tall_m) = (tall(&w), tall(&m));
        let &[stack, _, side] = tall_w.shape() else { unreachable!("a stack") };
        let overlap = program.scratch(dtype, &[stack, side, side]);
        let half = ProductForm { alpha: 0.5, ..ProductForm::PLAIN };
        program.product(&overlap, &tall_w.t(), &tall_m, half);
        let symmetric = program.scratch(dtype, overlap.shape());
        let x = Mirrored {
            sum: (&symmetric).into(),
            matrix: (&overlap).into(),
            transpose: overlap.t().into(),
        };
        program.sweep::<Symmetrize>(dtype, (), x);
        program.product(
            &tall_m,
            &tall_w,
            &symmetric,
            ProductForm { alpha: -1.0, beta: 1.0, symmetric: false },
        );
        if self.momentum > 0.0 {
            flush(program, &m);
            program.copy(buffer, as_buffer);
        }

        program.sweep::<Leave>(
            dtype,
            Rate { rate: lr },
            Left { point: (&m).into(), weight: (&w).into() },
        );
        program.linalg(Routine::Qr, [Matrices::new(w, m)]);
        program.copy(weight, as_weight);
    }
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
