//! The layers, each beside its backward pass.
//!
//! A layer maps `x` to `y`. Its backward pass takes `dy`, the gradient of the loss with respect to
//! `y`, and returns `dx` and the gradients of its weights.
//!
//! Plain Rust arithmetic is the same on every platform, but std's `exp`, `ln` and the like are not.
//! Those come from `surefoot::ops` or `libm`.

use std::f32::consts::{FRAC_2_SQRT_PI, SQRT_2};

use surefoot::{Result, ops};

use super::matrix::{Matrix, add};

const NORM_EPS: f32 = 1e-5;
const LOGIT_CAP: f32 = 30.0;

/// Each byte's row of `tokens`, plus the row of `positions` for its place in a sequence of `length`.
pub fn embed(bytes: &[u8], length: usize, tokens: &Matrix, positions: &Matrix) -> Matrix {
    let mut y = Matrix::scratch(bytes.len(), tokens.cols);
    for (index, (y, &byte)) in y.rows_mut().zip(bytes).enumerate() {
        y.copy_from_slice(tokens.row(byte.into()));
        add(y, positions.row(index % length));
    }
    y
}

pub fn embed_backward(
    bytes: &[u8],
    length: usize,
    tokens: &Matrix,
    positions: &Matrix,
    dy: &Matrix,
) -> (Matrix, Matrix) {
    let mut d_tokens = Matrix::zeros(tokens.height(), dy.cols);
    let mut d_positions = Matrix::zeros(positions.height(), dy.cols);
    for (index, (dy, &byte)) in dy.rows().zip(bytes).enumerate() {
        add(d_tokens.row_mut(byte.into()), dy);
        add(d_positions.row_mut(index % length), dy);
    }
    (d_tokens, d_positions)
}

/// y = x Wᵀ: weights have one row for each output.
pub fn linear(x: &Matrix, weight: &Matrix) -> Result<Matrix> {
    Matrix::product(x.view(), weight.view().t())
}

/// Is shown the `x` and `dy` of each linear layer, which K-FAC makes its factors of.
pub type Watcher<'a> = &'a mut dyn FnMut(&Matrix, &Matrix);

pub fn linear_backward(
    x: &Matrix,
    weight: &Matrix,
    dy: &Matrix,
    watch: Watcher,
) -> Result<(Matrix, Matrix)> {
    watch(x, dy);
    Ok((Matrix::product(dy.view(), weight.view())?, Matrix::product(dy.view().t(), x.view())?))
}

/// y = gain x s, where s = 1 / √(mean(x²) + eps).
pub fn rms_norm(x: &Matrix, gain: &Matrix) -> Result<Matrix> {
    x.apply(|y, x| ops::rms_norm(y, x, &gain.data, NORM_EPS))
}

/// With g = gain dy, dx = s g - s³ x mean(g x).
pub fn rms_norm_backward(x: &Matrix, gain: &Matrix, mut dy: Matrix) -> Result<(Matrix, Matrix)> {
    let (mut d_gain, width) = (Matrix::zeros(1, x.cols), x.cols as f32);
    for (x, dy) in x.rows().zip(dy.rows_mut()) {
        let s = 1.0 / (ops::dot(x, x)? / width + NORM_EPS).sqrt();
        for (((dy, x), gain), d_gain) in dy.iter_mut().zip(x).zip(&gain.data).zip(&mut d_gain.data)
        {
            *d_gain += *dy * x * s;
            *dy *= gain;
        }
        let along_x = s * s * s * ops::dot(dy, x)? / width;
        dy.iter_mut().zip(x).for_each(|(g, x)| *g = s * *g - along_x * x);
    }
    Ok((dy, d_gain))
}

/// y = x σ(z), where σ is the logistic function and z = √(8/π) (x + 0.044715 x³).
pub fn gelu(x: &Matrix) -> Result<Matrix> {
    x.apply(ops::gelu)
}

/// dy/dx = σ + y (1 - σ) dz/dx. The forward pass has paid for σ already: it is y / x.
pub fn gelu_backward(x: &Matrix, y: &Matrix, mut dy: Matrix) -> Matrix {
    for ((dy, &x), &y) in dy.data.iter_mut().zip(&x.data).zip(&y.data) {
        let sigma = if x.abs() < 1e-20 { 0.5 } else { y / x };
        let slope = SQRT_2 * FRAC_2_SQRT_PI * (1.0 + 3.0 * 0.044715 * x * x);
        *dy *= sigma + y * (1.0 - sigma) * slope;
    }
    dy
}

/// y = cap tanh(x / cap), which keeps every probability well above zero.
pub fn softcap(x: &Matrix) -> Result<Matrix> {
    x.apply(|y, x| ops::softcap(y, x, LOGIT_CAP))
}

pub fn softcap_backward(y: &Matrix, mut dy: Matrix) -> Matrix {
    for (dy, y) in dy.data.iter_mut().zip(&y.data) {
        let tanh = y * (1.0 / LOGIT_CAP);
        *dy *= 1.0 - tanh * tanh;
    }
    dy
}

/// The sum over rows of -ln softmax(logits)\[target\], and the gradient of `scale` times that sum.
pub fn cross_entropy(logits: &Matrix, targets: &[u8], scale: f32) -> Result<(f64, Matrix)> {
    let mut gradient = logits.apply(|y, x| ops::softmax(y, x, logits.cols))?;
    let mut loss = 0.0;
    for (row, &target) in gradient.rows_mut().zip(targets) {
        let probability = &mut row[usize::from(target)];
        loss -= libm::log(f64::from(*probability));
        *probability -= 1.0;
        row.iter_mut().for_each(|d| *d *= scale);
    }
    Ok((loss, gradient))
}
