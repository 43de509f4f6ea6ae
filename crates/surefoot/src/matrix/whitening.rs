//! The factors by which KL-SOAP (Lin et al. 2025) whitens a gradient along one axis, before it
//! averages that gradient's covariance along another.
//!
//! ```text
//! e = diag(B S B')                     the eigenvalues of a covariance S, estimated in its basis B
//! F = diag(sqrt(FLOOR / (seen * e / mean(e) + 1 - seen + FLOOR))) B
//! ```
//!
//! The paper divides by `e` alone, which starts at a constant. Only the bases are used, so the scale
//! of `F` is free, and here nothing depends on that of the gradient. `seen` is the total weight of
//! the gradients in `S`: the rest of it stands for the paper's constant.

use super::blocking::Blocking;
use super::prelude::*;
use super::sweeps::{fill, multiply};

/// Smaller eigenvalues than this share of the mean are mostly rounding error in `f32`.
const FLOOR: f64 = 1e-4;

/// The packed factors `F`. None lengthens a vector, so no covariance can overflow.
pub(super) fn whitening_factors(
    program: &mut Program,
    blocking: &Blocking,
    [covariances, bases]: &[View; 2],
    seen: f64,
) -> View {
    let dtype = bases.dtype();
    let [packed, images] = [(); 2].map(|()| program.scratch(dtype, bases.shape()));
    for factors in blocking.factors() {
        let [out, image, basis, covariance] =
            [&packed, &images, bases, covariances].map(|it| factors.of(it));
        let (count, side) = (factors.count, factors.side);
        let [ones, values, mean] = [&[side, 1][..], &[count, side, 1], &[count, 1, 1]]
            .map(|it| program.scratch(dtype, it));
        fill(program, &ones, 1.0);
        program.product(&image, &basis, &covariance, ProductForm::PLAIN);
        multiply(program, &out, &image, &basis);
        program.product(&values, &out, &ones, ProductForm::PLAIN);
        program.product(
            &mean,
            &ones.t(),
            &values,
            ProductForm { alpha: 1.0 / side as f64, ..ProductForm::PLAIN },
        );
        let k = Mixture { seen, rest: 1.0 - seen + FLOOR };
        program.sweep::<Gain>(dtype, k, Eigenvalues { value: (&values).into(), mean: mean.into() });
        multiply(program, &out, &basis, &values);
    }
    packed
}

fields! {
    struct Mixture { seen, rest }
    struct Eigenvalues { value: Update, mean: Read }
}

formulas! {
    fn Gain<L>(k: Mixture<L>, x: Eigenvalues<L>) {
        let relative = x.value.max(x.value.lit(0.0)) / nonzero(x.mean);
        x.value = (x.value.lit(FLOOR) / relative.mul_add(k.seen, k.rest)).sqrt();
    }
}
