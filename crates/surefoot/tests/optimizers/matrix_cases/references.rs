//! Each matrix method as its authors state it, with none of the library's shortcuts.

use surefoot::{Grafting, Tensor};
use surefoot_kernels::noise::Key;
use surefoot_kernels::program::{Operand, Runner};

use super::dense::*;
use crate::cases::Reference;
use crate::references::{BETAS, DECAY, EPS, LR, adam, sgd};

pub const PERIOD: u64 = 3;
pub const SHAMPOO_BETA: f64 = 0.9;
pub const RIDGE: f64 = 1e-2;
pub const KRON_SHAPES: &[&[usize]] = &[&[7, 5], &[33], &[2, 6, 4], &[], &[3, 8]];
const B1: f64 = BETAS.0;
const B2: f64 = BETAS.1;

fn average(average: &mut [f64], beta: f64, samples: impl IntoIterator<Item = f64>) {
    average.iter_mut().zip(samples).for_each(|(x, sample)| *x = beta * *x + (1.0 - beta) * sample);
}

fn descend(w: &mut [f64], stride: f64, direction: &[f64]) {
    w.iter_mut().zip(direction).for_each(|(w, u)| *w = *w * (1.0 - LR * DECAY) - stride * u);
}

fn is_refresh(t: i32) -> bool {
    t <= 2 || t % PERIOD as i32 == 0
}

/// An optimizer of its own for each block.
pub fn in_blocks(
    size: usize,
    inner: impl Fn(&[usize]) -> Reference,
) -> impl Fn(&[usize]) -> Reference {
    move |shape| {
        let mut blocks = vec![(Vec::new(), vec![0])];
        for &len in shape {
            let extend = |(shape, places): &(Vec<usize>, Vec<usize>), start: usize| {
                let part = start..len.min(start + size);
                let places =
                    places.iter().flat_map(|place| part.clone().map(move |i| place * len + i));
                ([shape, &[part.len()][..]].concat(), places.collect::<Vec<_>>())
            };
            blocks = blocks
                .iter()
                .flat_map(|block| (0..len).step_by(size).map(|start| extend(block, start)))
                .collect();
        }
        let mut blocks: Vec<_> =
            blocks.into_iter().map(|(shape, places)| (inner(&shape), places)).collect();
        Box::new(move |t, w, g| {
            for (step, places) in &mut blocks {
                let (mut part, g): (Vec<_>, Vec<_>) =
                    places.iter().map(|&at| (w[at], g[at])).unzip();
                step(t, &mut part, &g);
                places.iter().zip(part).for_each(|(&at, value)| w[at] = value);
            }
        })
    }
}

fn orthogonalised(u: &[f64], shape: &[usize]) -> Matrix {
    let mut x = unfold(&u.iter().map(|x| x / norm(u)).collect::<Vec<_>>(), shape, 0);
    for _ in 0..5 {
        let r = product(&x, &transpose(&x));
        x = mix(3.4445, &x, 1.0, &product(&mix(-4.7750, &r, 2.0315, &product(&r, &r)), &x));
    }
    x
}

fn nesterov_momentum(m: &mut [f64], g: &[f64]) -> Vec<f64> {
    average(m, B1, g.to_vec());
    let mut u = m.to_vec();
    average(&mut u, B1, g.to_vec());
    u
}

pub fn original(outputs: f64, inputs: f64) -> f64 {
    (outputs / inputs).max(1.0).sqrt()
}

pub fn muon(nesterov: bool, adjustment: fn(f64, f64) -> f64) -> impl Fn(&[usize]) -> Reference {
    move |shape| {
        if shape.len() < 2 {
            return adam(true, false)(shape);
        }
        let (shape, mut m) = (shape.to_vec(), vec![0.0; shape.iter().product()]);
        Box::new(move |_, w, g| {
            let u = nesterov_momentum(&mut m, g);
            let x = orthogonalised(if nesterov { &u } else { &m }, &shape);
            descend(w, LR * adjustment(x.len() as f64, x[0].len() as f64), &x.concat());
        })
    }
}

/// With cautious decay.
pub fn normuon(shape: &[usize]) -> Reference {
    let (shape, mut m, mut v) =
        (shape.to_vec(), vec![0.0; shape.iter().product()], vec![0.0; shape[0]]);
    Box::new(move |_, w, g| {
        let x = orthogonalised(&nesterov_momentum(&mut m, g), &shape);
        average(&mut v, B2, x.iter().map(|row| dot(row, row) / row.len() as f64));
        let u = matrix(x.len(), x[0].len(), |i, j| x[i][j] / (v[i].sqrt() + 1e-10)).concat();
        let stride =
            LR * original(x.len() as f64, x[0].len() as f64) * norm(&x.concat()) / norm(&u);
        w.iter_mut()
            .zip(u)
            .for_each(|(w, u)| *w -= stride * u + LR * DECAY * *w * f64::from(u * *w >= 0.0));
    })
}

pub fn soap_muon(shape: &[usize]) -> Reference {
    if shape.len() < 2 {
        return adam(true, false)(shape);
    }
    let (len, rows): (usize, _) = (shape.iter().product(), shape[0]);
    let shape = [rows, len / rows];
    let mut covariances = shape.map(|n| matrix(n, n, |_, _| 0.0));
    let (mut bases, mut m, mut v) = (Vec::new(), vec![0.0; len], vec![0.0; len]);
    Box::new(move |t, w, g| {
        for (axis, covariance) in covariances.iter_mut().enumerate() {
            *covariance = mix(B2, covariance, 1.0 - B2, &gram(g, &shape, axis));
        }
        let mut u = nesterov_momentum(&mut m, g);
        if t == 1 {
            bases = covariances.iter().map(|covariance| eigen(covariance).1).collect();
        } else {
            let rotated = along_axes(&u, &shape, &bases);
            average(&mut v, B2, rotated.iter().map(|p| p * p));
            let rotated: Vec<_> =
                rotated.iter().zip(&v).map(|(p, v)| p / (v.sqrt() + EPS)).collect();
            u = along_axes(&rotated, &shape, &bases.iter().map(transpose).collect::<Vec<_>>());
        }
        descend(
            w,
            LR * original(shape[0] as f64, shape[1] as f64),
            &orthogonalised(&u, &shape).concat(),
        );
        if t % PERIOD as i32 == 0 {
            let permutations: Vec<_> = bases.iter_mut().zip(&covariances).map(turn).collect();
            v = along_axes(&v, &shape, &permutations);
        }
    })
}

/// One step of the power method, which gives the permutation that sorted the basis.
fn turn((basis, covariance): (&mut Matrix, &Matrix)) -> Matrix {
    let (image, n) = (product(basis, covariance), basis.len());
    let mut order: Vec<_> = (0..n).collect();
    order.sort_by(|&i, &j| dot(&basis[j], &image[j]).total_cmp(&dot(&basis[i], &image[i])));
    *basis = orthonormal_rows(order.iter().map(|&i| image[i].clone()).collect());
    matrix(n, n, |i, j| f64::from(order[i] == j))
}

/// The average of the gradient stays unrotated.
pub fn soap(shape: &[usize]) -> Reference {
    soap_with(shape, false)
}

pub fn kl_soap(shape: &[usize]) -> Reference {
    soap_with(shape, true)
}

/// Divides by the root of a covariance, with its eigenvalues as estimated in a basis. `seen` is the
/// weight of its gradients, and the rest is the identity that it starts from.
fn whitening(covariance: &Matrix, basis: &Matrix, seen: f64) -> Matrix {
    let (n, rotated) = (basis.len(), product(&product(basis, covariance), &transpose(basis)));
    let mean = (0..n).map(|i| rotated[i][i]).sum::<f64>() / n as f64;
    let value = |i: usize| if seen > 0.0 { seen * rotated[i][i] / mean } else { 0.0 } + 1.0 - seen;
    matrix(n, n, |i, j| basis[i][j] / (value(i) + 1e-4).sqrt())
}

fn soap_with(shape: &[usize], is_kl: bool) -> Reference {
    let (shape, len) = (shape.to_vec(), shape.iter().product());
    let sides = if shape.len() < 2 { &[] } else { &shape[..] };
    let mut covariances: Vec<_> = sides.iter().map(|&n| matrix(n, n, |_, _| 0.0)).collect();
    let (mut bases, mut m, mut v) = (Vec::new(), vec![0.0; len], vec![0.0; len]);
    Box::new(move |call, w, g| {
        let (t, before) = (call - 1, covariances.clone());
        for (axis, covariance) in covariances.iter_mut().enumerate() {
            let factor = |(other, covariance): (usize, &Matrix)| {
                let (seen, plain) = (1.0 - SHAMPOO_BETA.powi(t), identity(covariance.len()));
                match is_kl && other != axis {
                    true => whitening(covariance, bases.get(other).unwrap_or(&plain), seen),
                    false => plain,
                }
            };
            let g = along_axes(g, &shape, &Vec::from_iter(before.iter().enumerate().map(factor)));
            *covariance =
                mix(SHAMPOO_BETA, covariance, 1.0 - SHAMPOO_BETA, &gram(&g, &shape, axis));
        }
        if t == 0 {
            bases = covariances.iter().map(|covariance| eigen(covariance).1).collect();
            return;
        }
        average(&mut m, B1, g.to_vec());
        average(&mut v, B2, along_axes(g, &shape, &bases).iter().map(|g| g * g));
        let rotated = along_axes(&m, &shape, &bases);
        let rotated: Vec<_> = rotated.iter().zip(&v).map(|(m, v)| m / (v.sqrt() + EPS)).collect();
        let u = along_axes(&rotated, &shape, &bases.iter().map(transpose).collect::<Vec<_>>());
        let stride = LR * (1.0 - B2.powi(t)).sqrt() / (1.0 - B1.powi(t));
        w.iter_mut().zip(u).for_each(|(w, u)| *w = (*w - stride * u) * (1.0 - LR * DECAY));

        if t % PERIOD as i32 == 0 {
            let permutations: Vec<_> = bases.iter_mut().zip(&covariances).map(turn).collect();
            v = along_axes(&v, &shape, &permutations);
        }
    })
}

pub fn shampoo(grafting: Grafting, longest: usize) -> impl Fn(&[usize]) -> Reference {
    move |shape| {
        let (shape, len) = (shape.to_vec(), shape.iter().product());
        let axes: Vec<_> = (0..shape.len())
            .filter(|&axis| shape.len() > 1 && (2..=longest).contains(&shape[axis]))
            .collect();
        let mut covariances: Vec<_> = shape.iter().map(|&n| matrix(n, n, |_, _| 0.0)).collect();
        let mut roots: Vec<_> = shape.iter().map(|&n| identity(n)).collect();
        let (mut m, mut v, mut sum) = (vec![0.0; len], vec![0.0; len], vec![0.0; len]);
        // A block that is one position wide still counts that axis, as the rest of its tensor does.
        let order = 2 * shape.iter().filter(|&&len| len <= longest).count();
        Box::new(move |t, w, g| {
            for &axis in &axes {
                covariances[axis] = mix(B2, &covariances[axis], 1.0 - B2, &gram(g, &shape, axis));
                if is_refresh(t) {
                    let (values, vectors) = eigen(&covariances[axis]);
                    let ridge = RIDGE * values.iter().copied().fold(0.0, f64::max);
                    let power = |i: usize| (values[i] + ridge).powf(-1.0 / order as f64);
                    let scaled = matrix(shape[axis], shape[axis], |i, j| power(i) * vectors[i][j]);
                    roots[axis] = product(&transpose(&vectors), &scaled);
                }
            }
            average(&mut m, B1, g.to_vec());
            average(&mut v, B2, g.iter().map(|g| g * g));
            sum.iter_mut().zip(g).for_each(|(sum, g)| *sum += g * g);
            let divisor = |i: usize| match grafting {
                Grafting::Adam => (v[i] / (1.0 - B2.powi(t))).sqrt() + EPS,
                Grafting::Adagrad => sum[i].sqrt() + EPS,
                _ => 1.0,
            };
            let graft: Vec<_> = (0..len).map(|i| m[i] / (1.0 - B1.powi(t)) / divisor(i)).collect();
            let u = if axes.is_empty() { graft.clone() } else { along_axes(&m, &shape, &roots) };
            descend(w, LR * norm(&graft) / norm(&u), &u);
        })
    }
}

/// The random numbers that the library draws for a shape, at a variance of 1.
fn probe(shape: &[usize], t: i32) -> Vec<f64> {
    let key = Key(0).with(0).with(xxhash_rust::xxh3::xxh3_64(b"probe")).with(t as u64);
    let mut noise = vec![0.0_f32; shape.iter().product()];
    let target = Tensor::from_mut_slice(shape, &mut noise).unwrap();
    Runner::default()
        .run_once([target], |program, [target]| program.copy(target, Operand::Noise(key)))
        .unwrap();
    noise.into_iter().map(|x| f64::from(x) * 3_f64.sqrt()).collect()
}

pub fn kron(longest: usize) -> impl Fn(&[usize]) -> Reference {
    move |given| {
        let (given, shape) =
            (given.to_vec(), if given.is_empty() { vec![1] } else { given.to_vec() });
        let mut m = vec![0.0; shape.iter().product()];
        let mut qs: Vec<_> = shape.iter().map(|&n| identity(n)).collect();
        let rms = |x: &[f64]| norm(x) / (x.len() as f64).sqrt();
        Box::new(move |t, w, g| {
            average(&mut m, B1, g.to_vec());
            let mean: Vec<_> = m.iter().map(|m| m / (1.0 - B1.powi(t))).collect();
            if t == 1 {
                qs[0] = mix((rms(&mean) + EPS).powf(-0.5), &qs[0], 0.0, &qs[0]);
            }
            if is_refresh(t) {
                let (v, damping) = (probe(&given, t), rms(&mean) / 8192.0 + EPS);
                let damped: Vec<_> = mean.iter().zip(&v).map(|(m, v)| m + damping * v).collect();
                let a = along_axes(&damped, &shape, &qs);
                let inverses: Vec<_> = qs.iter().map(|q| transpose(&invert_upper(q))).collect();
                let b = along_axes(&v, &shape, &inverses);
                for (axis, q) in qs.iter_mut().enumerate() {
                    let (n, is_diagonal) = (q.len(), shape.len() < 2 || q.len() > longest);
                    let [a, b] = [&a, &b].map(|x| gram(x, &shape, axis));
                    let [a, b] = [a, b].map(|x| {
                        matrix(n, n, |i, j| if is_diagonal && i != j { 0.0 } else { x[i][j] })
                    });
                    let sum = mix(1.0, &a, 1.0, &b);
                    let row = (0..n).max_by(|&i, &j| sum[i][i].total_cmp(&sum[j][j])).unwrap();
                    let square = product(&sum, &sum);
                    let bound = norm(&product(&square, &sum)[row]) / norm(&square[row]);
                    let change = matrix(n, n, |i, j| if i <= j { a[i][j] - b[i][j] } else { 0.0 });
                    *q = mix(1.0, q, -0.1 / bound, &product(&change, q));
                }
            }
            let transposes: Vec<_> = qs.iter().map(transpose).collect();
            let u = along_axes(&along_axes(&mean, &shape, &qs), &shape, &transposes);
            descend(w, LR * (1.1 / rms(&u)).min(1.0), &u);
        })
    }
}

/// The gradient is projected, and the momentum transported, each by itself.
pub fn stiefel(momentum: f64) -> impl Fn(&[usize]) -> Reference {
    move |shape| {
        if shape.len() < 2 {
            return sgd(momentum, 0.0, false)(shape);
        }
        let (shape, is_wide) = (shape.to_vec(), shape[0] < shape[1..].iter().product());
        let by_rows = move |x: Matrix| if is_wide { x } else { transpose(&x) };
        let project = |w: &Matrix, u: &Matrix| {
            let overlap = product(u, &transpose(w));
            mix(1.0, u, -0.5, &product(&mix(1.0, &overlap, 1.0, &transpose(&overlap)), w))
        };
        let mut m: Option<Matrix> = None;
        Box::new(move |_, weight, g| {
            let w = orthonormal_rows(by_rows(unfold(weight, &shape, 0)));
            let g = project(&w, &by_rows(unfold(g, &shape, 0)));
            let direction = m.as_ref().map_or(g.clone(), |m| mix(momentum, m, 1.0, &g));
            let w = orthonormal_rows(mix(1.0, &w, -LR, &direction));
            m = Some(project(&w, &direction));
            weight.copy_from_slice(&by_rows(w).concat());
        })
    }
}
