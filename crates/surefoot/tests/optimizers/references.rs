//! Each first-order method as its paper states it, in plain `f64` and with no code in common with
//! the library.

use crate::cases::Reference;

pub const LR: f64 = 0.02;
pub const BETAS: (f64, f64) = (0.85, 0.95);
pub const EPS: f64 = 1e-3;
/// Sophia's, so large that its Hessian counts.
pub const RHO: f64 = 40.0;
/// Prodigy's first estimate.
pub const D0: f64 = 1e-3;
pub const DECAY: f64 = 0.1;
const B1: f64 = BETAS.0;
const B2: f64 = BETAS.1;

/// From the new weight of one element, given the step, weight, gradient and four numbers of state.
fn each(
    update: impl Fn(i32, f64, f64, &mut [f64; 4]) -> f64 + Copy + 'static,
) -> impl Fn(&[usize]) -> Reference {
    move |shape| {
        let mut state = vec![[0.0; 4]; shape.iter().product()];
        Box::new(move |t, w, g| {
            (0..w.len()).for_each(|i| w[i] = update(t, w[i], g[i], &mut state[i]))
        })
    }
}

/// Updates a moving average, and returns it corrected for its start at zero.
fn average(value: &mut f64, beta: f64, sample: f64, t: i32) -> f64 {
    *value = beta * *value + (1.0 - beta) * sample;
    *value / (1.0 - beta.powi(t))
}

fn norm(values: &[f64]) -> f64 {
    values.iter().map(|x| x * x).sum::<f64>().sqrt()
}

pub fn sgd(momentum: f64, dampening: f64, nesterov: bool) -> impl Fn(&[usize]) -> Reference {
    each(move |t, w, g, [b, ..]| {
        let g = g + DECAY * w;
        *b = if t == 1 || momentum == 0.0 { g } else { momentum * *b + (1.0 - dampening) * g };
        w - LR * if nesterov { g + momentum * *b } else { *b }
    })
}

pub fn adam(decoupled: bool, amsgrad: bool) -> impl Fn(&[usize]) -> Reference {
    each(move |t, w, g, [m, v, peak, _]| {
        let (w, g) = if decoupled { (w - LR * DECAY * w, g) } else { (w, g + DECAY * w) };
        let (mean, mut square) = (average(m, B1, g, t), average(v, B2, g * g, t));
        if amsgrad {
            *peak = peak.max(*v);
            square = *peak / (1.0 - B2.powi(t));
        }
        w - LR * mean / (square.sqrt() + EPS)
    })
}

pub fn adamax() -> impl Fn(&[usize]) -> Reference {
    each(|t, w, g, [m, u, ..]| {
        let g = g + DECAY * w;
        *u = (B2 * *u).max(g.abs() + EPS);
        w - LR * average(m, B1, g, t) / *u
    })
}

pub fn nadam(psi: f64) -> impl Fn(&[usize]) -> Reference {
    each(move |t, w, g, [m, v, ..]| {
        let mu = |t: i32| B1 * (1.0 - 0.5 * 0.96_f64.powf(f64::from(t) * psi));
        let product = |t: i32| (1..=t).map(mu).product::<f64>();
        let g = g + DECAY * w;
        average(m, B1, g, t);
        let mean = mu(t + 1) * *m / (1.0 - product(t + 1)) + (1.0 - mu(t)) * g / (1.0 - product(t));
        w - LR * mean / (average(v, B2, g * g, t).sqrt() + EPS)
    })
}

pub fn nadamw() -> impl Fn(&[usize]) -> Reference {
    each(|t, w, g, [m, v, ..]| {
        let mean = B1 * average(m, B1, g, t + 1) + (1.0 - B1) * g / (1.0 - B1.powi(t));
        w - LR * (mean / (average(v, B2, g * g, t).sqrt() + EPS) + DECAY * w)
    })
}

pub fn radam() -> impl Fn(&[usize]) -> Reference {
    each(|t, w, g, [m, v, ..]| {
        let g = g + DECAY * w;
        let (mean, _) = (average(m, B1, g, t), average(v, B2, g * g, t));
        let limit = 2.0 / (1.0 - B2) - 1.0;
        let rho = limit - 2.0 * f64::from(t) * B2.powi(t) / (1.0 - B2.powi(t));
        let r = ((rho - 4.0) * (rho - 2.0) * limit / ((limit - 4.0) * (limit - 2.0) * rho)).sqrt();
        w - LR
            * mean
            * if rho > 5.0 { r * (1.0 - B2.powi(t)).sqrt() / (v.sqrt() + EPS) } else { 1.0 }
    })
}

pub fn qhadamw(nu1: f64, nu2: f64) -> impl Fn(&[usize]) -> Reference {
    each(move |t, w, g, [m, v, ..]| {
        let mean = (1.0 - nu1) * g + nu1 * average(m, B1, g, t);
        let square = (1.0 - nu2) * g * g + nu2 * average(v, B2, g * g, t);
        w - LR * (mean / (square.sqrt() + EPS) + DECAY * w)
    })
}

pub fn rmsprop(alpha: f64, momentum: f64, centered: bool) -> impl Fn(&[usize]) -> Reference {
    each(move |t, w, g, [v, mean, b, _]| {
        let g = g + DECAY * w;
        average(v, alpha, g * g, t);
        average(mean, alpha, g, t);
        *b = momentum * *b + g / ((*v - if centered { mean.powi(2) } else { 0.0 }).sqrt() + EPS);
        w - LR * *b
    })
}

pub fn adagrad(lr_decay: f64, initial: f64) -> impl Fn(&[usize]) -> Reference {
    each(move |t, w, g, [sum, ..]| {
        let g = g + DECAY * w;
        *sum += g * g;
        w - LR / (1.0 + f64::from(t - 1) * lr_decay) * g / ((initial + *sum).sqrt() + EPS)
    })
}

pub fn adadelta(lr: f64, rho: f64) -> impl Fn(&[usize]) -> Reference {
    each(move |t, w, g, [v, u, ..]| {
        let g = g + DECAY * w;
        average(v, rho, g * g, t);
        let delta = ((*u + EPS) / (*v + EPS)).sqrt() * g;
        average(u, rho, delta * delta, t);
        w - lr * delta
    })
}

pub fn asgd(lambda: f64, alpha: f64) -> impl Fn(&[usize]) -> Reference {
    each(move |t, w, g, _| {
        let eta = LR / (1.0 + lambda * LR * f64::from(t - 1)).powf(alpha);
        w - eta * (g + (DECAY + lambda) * w)
    })
}

pub fn rprop(etas: (f64, f64), limits: (f64, f64)) -> impl Fn(&[usize]) -> Reference {
    each(move |t, w, g, [size, last, ..]| {
        let (has_turned, has_kept) = (g * *last < 0.0, g * *last > 0.0);
        let eta = if has_turned {
            etas.0
        } else if has_kept {
            etas.1
        } else {
            1.0
        };
        *size = (eta * if t == 1 { LR } else { *size }).clamp(limits.0, limits.1);
        *last = if has_turned { 0.0 } else { g };
        if has_turned { w } else { w - size.copysign(g) }
    })
}

pub fn sparse_adam() -> impl Fn(&[usize]) -> Reference {
    each(|t, w, g, [m, v, ..]| {
        let (mean, _) = (average(m, B1, g, t), average(v, B2, g * g, t));
        w - LR * mean * (1.0 - B2.powi(t)).sqrt() / (v.sqrt() + EPS)
    })
}

pub fn lion() -> impl Fn(&[usize]) -> Reference {
    each(|t, w, g, [m, ..]| {
        let sign = (B1 * *m + (1.0 - B1) * g).signum();
        average(m, B2, g, t);
        w - LR * (sign + DECAY * w)
    })
}

pub fn sophia(eps: f64) -> impl Fn(&[usize]) -> Reference {
    each(move |t, w, g, [m, ..]| {
        average(m, B1, g, t);
        let hessian = if t as u64 > crate::model::HESSIAN_STEP { 1.0 - B2 } else { 0.0 };
        w - LR * ((*m / eps.max(RHO * hessian)).clamp(-1.0, 1.0) + DECAY * w)
    })
}

pub fn adan(beta: f64, eps_root: f64) -> impl Fn(&[usize]) -> Reference {
    each(move |t, w, g, [m, v, n, last]| {
        let d = if t == 1 { 0.0 } else { g - *last };
        *last = g;
        let mean = average(m, B1, g, t) + (1.0 - beta) * average(v, beta, d, t);
        let square = average(n, B2, (g + (1.0 - beta) * d).powi(2), t);
        w - LR * (mean / ((square + eps_root).sqrt() + EPS) + DECAY * w)
    })
}

pub fn ademamix(beta3: f64, alpha: f64, warmup: f64) -> impl Fn(&[usize]) -> Reference {
    each(move |t, w, g, [m, v, slow, _]| {
        let p = (f64::from(t) / warmup).min(1.0);
        let beta = (B1.ln() * beta3.ln() / ((1.0 - p) * beta3.ln() + p * B1.ln())).exp();
        average(slow, beta, g, t);
        let mean = average(m, B1, g, t) + p * alpha * *slow;
        w - LR * (mean / (average(v, B2, g * g, t).sqrt() + EPS) + DECAY * w)
    })
}

/// Keeps the average `x` itself, which the library never stores.
pub fn schedule_free(warmup: f64, r: f64) -> impl Fn(&[usize]) -> Reference {
    each(move |t, y, g, [x, z, v, total]| {
        if t == 1 {
            (*x, *z) = (y, y);
        }
        let lr = LR * (f64::from(t) / warmup).min(1.0);
        *z -= lr * (g / (average(v, B2, g * g, t).sqrt() + EPS) + DECAY * y);
        let weight = lr * lr * f64::from(t).powf(r);
        *total += weight;
        *x += weight / *total * (*z - *x);
        (1.0 - B1) * *z + B1 * *x
    })
}

pub fn mars(gamma: f64) -> impl Fn(&[usize]) -> Reference {
    move |shape| {
        let mut state = vec![[0.0; 3]; shape.iter().product()];
        Box::new(move |t, w, g| {
            let c: Vec<f64> = g
                .iter()
                .zip(&state)
                .map(|(g, s)| g + gamma * B1 / (1.0 - B1) * (g - s[2]))
                .collect();
            for (i, [m, v, last]) in state.iter_mut().enumerate() {
                let c = c[i] / norm(&c).max(1.0);
                let (mean, _) = (average(m, B1, c, t), average(v, B2, c * c, t));
                w[i] -= LR * (mean * (1.0 - B2.powi(t)).sqrt() / (v.sqrt() + EPS) + DECAY * w[i]);
                *last = g[i];
            }
        })
    }
}

pub fn lamb() -> impl Fn(&[usize]) -> Reference {
    |shape| {
        let mut state = vec![[0.0; 2]; shape.iter().product()];
        Box::new(move |t, w, g| {
            let direction = |(i, [m, v]): (usize, &mut [f64; 2])| {
                average(m, B1, g[i], t) / (average(v, B2, g[i] * g[i], t).sqrt() + EPS)
                    + DECAY * w[i]
            };
            let u: Vec<f64> = state.iter_mut().enumerate().map(direction).collect();
            let trust = norm(w) / norm(&u);
            w.iter_mut().zip(u).for_each(|(w, u)| *w -= LR * trust * u);
        })
    }
}

pub fn adafactor(eps: f64) -> impl Fn(&[usize]) -> Reference {
    move |shape| {
        let factored = if let [.., rows, columns] = *shape { Some((rows, columns)) } else { None };
        // The row and column averages are those of this unfactored one, since averaging is linear.
        let mut v = vec![0.0; shape.iter().product()];
        Box::new(move |t, w, g| {
            let (t, root_len) = (f64::from(t), (w.len() as f64).sqrt());
            v.iter_mut().zip(g).for_each(|(v, g)| *v += t.powf(-0.8) * (g * g - *v));
            let estimate = |i: usize| {
                let Some((rows, columns)) = factored else { return v[i] };
                let matrix = v.chunks(rows * columns).nth(i / (rows * columns)).unwrap();
                let row: f64 = v[i - i % columns..][..columns].iter().sum();
                let column: f64 = matrix[i % columns..].iter().step_by(columns).sum();
                row * column / matrix.iter().sum::<f64>()
            };
            let u: Vec<f64> =
                (0..w.len()).map(|i| g[i] / f64::sqrt(estimate(i)).max(eps)).collect();
            let stride = (norm(w) / root_len).max(1e-3) * LR.min(1.0 / t.sqrt())
                / (norm(&u) / root_len).max(1.0);
            w.iter_mut().zip(u).for_each(|(w, u)| *w -= LR * DECAY * *w + stride * u);
        })
    }
}

pub fn prodigy(lr: f64, d_coef: f64, slice: usize) -> impl Fn(&[usize]) -> Reference {
    move |shape| {
        let [mut m, mut v, mut s, mut start] = [(); 4].map(|()| vec![0.0; shape.iter().product()]);
        let (mut d, mut numerator, beta3) = (D0, 0.0, B2.sqrt());
        Box::new(move |t, w, g| {
            if t == 1 {
                start = w.to_vec();
            }
            numerator *= beta3;
            for i in (0..w.len()).step_by(slice) {
                numerator += lr * d * d * g[i] * (start[i] - w[i]);
                s[i] = beta3 * s[i] + lr * d * d * g[i];
            }
            let next = d.max(d_coef * numerator / s.iter().map(|s| s.abs()).sum::<f64>());
            for i in 0..w.len() {
                average(&mut m[i], B1, d * g[i], t);
                average(&mut v[i], B2, (d * g[i]).powi(2), t);
                w[i] -= lr * d * (m[i] / (v[i].sqrt() + next * EPS) + DECAY * w[i]);
            }
            d = next;
            assert!(t < 50 || d > 1.5 * D0, "the case must make the estimate grow: {d}");
        })
    }
}
