//! Muon (Jordan et al. 2024): momentum, orthogonalised.
//!
//! ```text
//! M = momentum * M + (1 - momentum) * G
//! U = momentum * M + (1 - momentum) * G      or M, without Nesterov
//! W = W * (1 - lr * weight_decay) - lr * adjustment * orthogonalise(U)
//! ```
//!
//! The options are PyTorch's. PyTorch iterates in `bf16` and takes only matrices; here the iteration
//! has the precision of the arithmetic, other tensors are unfolded, and vectors go to AdamW.

use serde::{Deserialize, Serialize};

use super::newton_schulz::{FINITE, MUON, NewtonSchulz, STEPS};
use super::prelude::*;
use super::splits::{self, Splits};
use super::unfolding::Unfolding;

/// How [`Muon`] scales its learning rate by the shape of a matrix. Weight decay is not scaled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LrAdjustment {
    /// `sqrt(max(1, outputs / inputs))`.
    Original,
    /// `0.2 * sqrt(max(outputs, inputs))`, under which AdamW's rate and decay carry over.
    MatchRmsAdamw,
    /// `sqrt(outputs / inputs)`.
    SpectralUnclamped,
}

/// Declares the options of Muon or of a relative, which adds its own, and has AdamW as its fallback.
macro_rules! muon_options {
    (
        $(#[doc = $about:literal])*
        pub struct $name:ident as $signature:literal with momentum $momentum:literal { $($own:tt)* }
    ) => {
        options! {
            $(#[doc = $about])*
            pub struct $name as $signature {
                /// The learning rate of the matrices.
                lr: f64 = 1e-3, RATE;
                /// Each step shrinks a weight by this times its learning rate, under AdamW too.
                weight_decay: f64 = 0.1, NON_NEGATIVE;
                /// The decay rate of the average of the gradient.
                momentum: f64 = $momentum, FRACTION;
                /// Looks one step ahead in that average.
                nesterov: bool = true;
                /// Each iteration takes a singular value `s` to `a s + b s^3 + c s^5`.
                ns_coefficients: (f64, f64, f64) = MUON, FINITE;
                /// Takes each iteration's coefficients from Polar Express (Amsel et al. 2025) instead.
                polar_express: bool = false;
                /// The least norm that a matrix is divided by.
                eps: f64 = 1e-7, NON_NEGATIVE;
                /// The number of iterations.
                ns_steps: usize = 5, STEPS;
                /// On a GPU, iterates in `f16` with sums in `f32`, which takes a fraction of the time.
                ns_half: bool = true;
                /// How the learning rate follows the shape: `original`, `match_rms_adamw` or `spectral_unclamped`.
                adjust_lr_fn: LrAdjustment = LrAdjustment::Original;
                /// How many leading axes count separate matrices, such as experts.
                stack_axes: usize = 0;
                /// Which of the remaining axes holds the outputs, from the end if negative. The others are
                /// flattened into the inputs.
                output_axis: isize = 0;
                /// Cuts the outputs of a fused weight into these lengths, each a matrix of its own.
                splits: #[into] Option<Vec<usize>> = None, AT_LEAST_ONE;
                /// If this is off, every tensor goes to AdamW.
                use_muon: bool = true;
                /// AdamW's learning rate. Schedules scale it as they do `lr`.
                adamw_lr: f64 = 3e-4, RATE;
                /// AdamW's decay rates.
                adamw_betas: (f64, f64) = (0.9, 0.95), DECAY;
                /// Added to AdamW's denominator.
                adamw_eps: f64 = 1e-8, NON_NEGATIVE;
                $($own)*
            }
        }

        impl $name {
            /// The stages of Muon, under these options.
            pub(super) fn stages(&self, shape: &[usize]) -> Stages<'_> {
                let unfolding = Unfolding::new(shape, self.stack_axes, self.output_axis);
                let iteration = NewtonSchulz::new().steps(self.ns_steps).coefficients(self.ns_coefficients);
                Stages {
                    unfolding: unfolding.ok().flatten().expect("it takes this tensor"),
                    splits: &self.splits,
                    momentum: self.momentum,
                    nesterov: self.nesterov,
                    iteration: iteration.polar_express(self.polar_express),
                    eps: self.eps,
                    is_half: self.ns_half,
                    adjustment: self.adjust_lr_fn,
                }
            }
        }

        impl Fallback for $name {
            type Rule = crate::AdamW;

            fn takes(&self, shape: &[usize], _: bool) -> Result<bool> {
                Ok(self.use_muon && Unfolding::new(shape, self.stack_axes, self.output_axis)?.is_some())
            }

            fn fallback(&self) -> crate::AdamW {
                crate::AdamW::beside(self, self.adamw_lr, self.adamw_betas, self.adamw_eps)
            }
        }
    };
}
pub(super) use muon_options;

muon_options! {
    /// Orthogonalised momentum for matrices and convolutions, and AdamW for vectors.
    ///
    /// # Example
    /// Embeddings and the output head train better under AdamW too:
    /// ```
    /// use surefoot::{Muon, Optimizer};
    ///
    /// let muon = Muon::new().lr(0.02).adamw_lr(3e-3);
    /// let optimizer = Optimizer::new(muon.clone())?
    ///     .with_group(["embedding", "head"], muon.clone().use_muon(false))?
    ///     .with_group(["experts"], muon.stack_axes(1))?;
    /// # Ok::<(), surefoot::Error>(())
    /// ```
    pub struct Muon
        as "Muon(lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn=None)"
        with momentum 0.95 {}
}

impl Method for Muon {
    fn check_shape(&self, shape: &[usize]) -> Result<()> {
        self.stages(shape).check()
    }

    fn sharding(&self, shape: &[usize]) -> Sharding {
        self.stages(shape).unfolding.sharding(false)
    }

    fn slots(&self, slots: &mut SlotList<'_>) {
        slots.moment("momentum_buffer");
    }

    fn record(&self, step: &mut Recorder<'_>) {
        let (stages, dtype) = (self.stages(step.weight.shape()), step.dtype());
        let matrices = stages.unfolding.scratch(step.program, dtype);
        stages.average(step, &matrices);
        stages.finish(step, &matrices, |_, _, direction| direction);
    }
}

/// Muon's step for one weight, in two halves between which a relative can do more.
pub(super) struct Stages<'a> {
    pub unfolding: Unfolding,
    pub splits: &'a Splits,
    pub momentum: f64,
    pub nesterov: bool,
    pub iteration: NewtonSchulz,
    pub eps: f64,
    pub is_half: bool,
    pub adjustment: LrAdjustment,
}

impl Stages<'_> {
    pub fn check(&self) -> Result<()> {
        splits::check(self.splits, self.unfolding.outputs)
    }

    /// Updates the momentum, and writes `U` to the matrices.
    pub fn average(&self, step: &mut Recorder<'_>, matrices: &View) {
        let ahead = if self.nesterov { self.momentum } else { 1.0 };
        let k =
            Mixing { momentum: self.momentum, rate: 1.0 - self.momentum, ahead, now: 1.0 - ahead };
        let x = Averaged {
            momentum_buffer: step.slot("momentum_buffer"),
            grad: step.grad(),
            update: self.unfolding.as_weight(matrices).into(),
        };
        step.sweep::<Average>(k, x);
    }

    /// Orthogonalises each split of the matrices, and moves the weight along what `refine` makes of
    /// that. It is told which outputs the split has.
    pub fn finish(
        &self,
        step: &mut Recorder<'_>,
        matrices: &View,
        refine: impl Fn(&mut Program, std::ops::Range<usize>, View) -> View,
    ) {
        let direction_of = |program: &mut Program, outputs: std::ops::Range<usize>, part: &View| {
            let gain = self.adjustment.gain(outputs.len() as f64, self.unfolding.inputs() as f64);
            let direction = self.iteration.record(program, part, (self.eps, gain), self.is_half);
            refine(program, outputs, direction)
        };
        let direction = match self.splits {
            None => direction_of(step.program, 0..self.unfolding.outputs, matrices),
            Some(splits) => {
                for outputs in splits::ranges(splits) {
                    let place = matrices.narrow(self.unfolding.axis_of_outputs(), outputs.clone());
                    let part = step.program.scratch(place.dtype(), place.shape());
                    step.program.copy(&part, &place);
                    let direction = direction_of(step.program, outputs, &part);
                    step.program.copy(place, direction);
                }
                matrices.clone()
            }
        };
        step.finish_along(&self.unfolding.as_weight(&direction));
    }
}

impl LrAdjustment {
    fn gain(self, outputs: f64, inputs: f64) -> f64 {
        match self {
            Self::Original => (outputs / inputs).max(1.0).sqrt(),
            Self::MatchRmsAdamw => 0.2 * outputs.max(inputs).sqrt(),
            Self::SpectralUnclamped => (outputs / inputs).sqrt(),
        }
    }
}

fields! {
    struct Mixing { momentum, rate, ahead, now }
    struct Averaged { momentum_buffer, grad: Gradient, update: Write }
}

formulas! {
    fn Average<L>(k: Mixing<L>, x: Averaged<L>) {
        // Not `lerp`, whose difference can overflow where neither operand does.
        x.momentum_buffer = x.momentum_buffer.mul_add(k.momentum, x.grad * k.rate);
        x.update = x.momentum_buffer.mul_add(k.ahead, x.grad * k.now).flush_subnormal();
    }
}
