//! K-FAC's rows of the table, and its curvature as one explicit matrix in plain `f64`.

use surefoot::Kfac;

use crate::cases::{Case, Reference};
use crate::model::{ROWS, observed};
use crate::references::{BETAS, DECAY, EPS, LR, adam};

pub const DAMPING: f64 = 0.3;
const FACTOR_DECAY: f64 = 0.8;
const PERIOD: u64 = 3;
const WARMUP: u64 = 2;

pub fn options() -> Kfac {
    let kfac = Kfac::new().lr(LR).momentum(BETAS.0).weight_decay(DECAY).damping(DAMPING);
    let kfac = kfac.adamw_lr(LR).adamw_betas(BETAS).adamw_eps(EPS).factor_decay(FACTOR_DECAY);
    kfac.precondition_frequency(PERIOD).precondition_warmup(WARMUP).kl_clip(None)
}

pub fn all() -> Vec<Case> {
    let large_shapes: &[&[usize]] = &[&[1], &[0, 3], &[1, 9], &[9, 1], &[2, 3, 5, 7], &[67, 261]];
    let clipped = options().kl_clip(Some(1e-3)).block_size(Some(3)).factor_frequency(2);
    vec![
        Case {
            large_shapes,
            ..Case::new(options(), 0xbac4ba3fd2fda62e, reference(None, usize::MAX, 1, &[7, 2]))
        },
        // One layer, since the clip ties all of them together and a reference sees one tensor.
        Case {
            shapes: &[&[7, 5], &[33]],
            large_shapes,
            ..Case::new(clipped, 0xb07b0e0b23e994c9, reference(Some(1e-3), 3, 2, &[7]))
        },
    ]
}

/// `heights` has the number of outputs of each layer in the model.
fn reference(
    kl_clip: Option<f64>,
    block_size: usize,
    every: u64,
    heights: &[usize],
) -> impl Fn(&[usize]) -> Reference + use<> {
    let first = heights.iter().map(|&outputs| unit(&observed(1, [0, outputs])[1], ROWS));
    let unit = first.fold(0.0, f64::max);
    move |shape| {
        let &[outputs, _, ..] = shape else { return adam(true, false)(shape) };
        let inputs = shape[1..].iter().product();
        let mut layer = Explicit::new([inputs, outputs], block_size, unit);
        Box::new(move |t, w, g| {
            let t = t as u64;
            if t <= WARMUP || t.is_multiple_of(every) {
                layer.observe(observed(t, [inputs, outputs]), ROWS);
            }
            let (direction, size) = layer.direction(t, g);
            let clip = kl_clip.map_or(1.0, |limit| (limit / (LR * LR * size)).sqrt().min(1.0));
            w.iter_mut().zip(direction).for_each(|(w, d)| *w -= LR * (DECAY * *w + clip * d));
        })
    }
}

/// The unit of the loss that a layer's first output gradients would set.
pub fn unit(output_grads: &[f64], examples: usize) -> f64 {
    (examples as f64 * output_grads.iter().map(|dy| dy * dy).sum::<f64>()).sqrt()
}

/// One layer under [`options`]. A bias is one more input, which is always 1.
pub struct Explicit {
    widths: [usize; 2],
    block_size: usize,
    unit: f64,
    /// Averages that start at zero, and the total weight of what is in them.
    factors: ([Vec<f64>; 2], f64),
    momentum: Vec<f64>,
    /// The Kronecker product of the damped factors, as of the last refresh.
    curvature: Vec<Vec<f64>>,
}

impl Explicit {
    pub fn new(widths: [usize; 2], block_size: usize, unit: f64) -> Self {
        let (factors, momentum) = (widths.map(|n| vec![0.0; n * n]), widths[0] * widths[1]);
        let momentum = vec![0.0; momentum];
        Self { widths, block_size, unit, factors: (factors, 0.0), momentum, curvature: Vec::new() }
    }

    pub fn observe(&mut self, batch: [Vec<f64>; 2], examples: usize) {
        let (factors, total) = &mut self.factors;
        let rows = (batch[0].len() / self.widths[0]) as f64;
        let scales = [1.0 / rows, examples as f64 / self.unit.powi(2)];
        for (which, factor) in factors.iter_mut().enumerate() {
            let n = self.widths[which];
            for (at, entry) in factor.iter_mut().enumerate() {
                let sum: f64 = batch[which].chunks(n).map(|row| row[at / n] * row[at % n]).sum();
                *entry = FACTOR_DECAY * *entry + scales[which] * sum;
            }
        }
        *total = FACTOR_DECAY * *total + 1.0;
    }

    /// The direction at step `t` for a gradient of `[outputs, inputs]`, and its squared length in
    /// the curvature.
    pub fn direction(&mut self, t: u64, grad: &[f64]) -> (Vec<f64>, f64) {
        if t <= WARMUP || t.is_multiple_of(PERIOD) {
            self.refresh();
        }
        let moments = self.momentum.iter_mut().zip(grad);
        let average = moments.map(|(m, g)| {
            *m = BETAS.0 * *m + (1.0 - BETAS.0) * g / self.unit;
            *m / (1.0 - BETAS.0.powi(t as i32))
        });
        let direction = solve(self.curvature.clone(), average.collect());
        let along = |row: &[f64]| row.iter().zip(&direction).map(|(f, d)| f * d).sum::<f64>();
        let size = along(&self.curvature.iter().map(|row| along(row)).collect::<Vec<_>>());
        (direction, size)
    }

    fn refresh(&mut self) {
        let ((factors, total), widths @ [inputs, outputs]) = (&self.factors, self.widths);
        let [a, s] = [0, 1].map(|which| {
            factors[which].iter().step_by(widths[which] + 1).sum::<f64>() / widths[which] as f64
        });
        let ridges = [(DAMPING * a / s).sqrt(), (DAMPING * s / a).sqrt()];
        let damped = |which: usize, i: usize, j: usize| {
            let n = widths[which];
            let side = n.div_ceil(n.div_ceil(self.block_size));
            let entry = if i / side == j / side { factors[which][i * n + j] / total } else { 0.0 };
            entry + ridges[which] * f64::from(i == j)
        };
        let entry = |p, q| damped(1, p / inputs, q / inputs) * damped(0, p % inputs, q % inputs);
        let all = 0..inputs * outputs;
        self.curvature = all.clone().map(|p| all.clone().map(|q| entry(p, q)).collect()).collect();
    }
}

/// Gauss-Jordan elimination, which needs no pivoting on a positive-definite matrix.
fn solve(mut a: Vec<Vec<f64>>, mut b: Vec<f64>) -> Vec<f64> {
    for k in 0..b.len() {
        let pivot = a[k].clone();
        for i in (0..b.len()).filter(|&i| i != k) {
            let ratio = a[i][k] / pivot[k];
            a[i].iter_mut().zip(&pivot).for_each(|(entry, above)| *entry -= ratio * above);
            b[i] -= ratio * b[k];
        }
    }
    b.iter().enumerate().map(|(i, b)| b / a[i][i]).collect()
}
