//! Reduction of a symmetric matrix to tridiagonal form by Householder reflections (Golub and Van
//! Loan, "Matrix Computations", section 8.3).
//!
//! ```text
//! p = tau A v;   w = p - (tau / 2) (p . v) v;   A = A - v w^T - w v^T
//! ```
//!
//! One step's update and the next step's product share one pass over the matrix. That pass covers
//! the upper triangle, with each row extended leftwards to the start of a line.

use super::for_each_if;
use super::householder::make_reflector;
use super::line::{Sums, add_multiple, dot, line, line_start, padded, scale};
use crate::dispatch;
use crate::isa::{Isa, Simd};
use crate::lane::Lane;
use crate::settings::isa;
use crate::vector::{Real, Vector};

/// Rows whose share of the product is summed apart from the others', and may be a thread's task.
const BAND: usize = 128;
/// The smallest remaining matrix whose pass is worth sharing among threads.
const PARALLEL_SIDE: usize = 1024;

/// The rows that the matrix is stored with, since they are taken in pairs.
pub(super) fn stored_rows(n: usize) -> usize {
    n.saturating_add(n % 2)
}

pub(super) fn scratch_len<T>(n: usize) -> usize {
    (3 + n.div_ceil(BAND)).saturating_mul(padded::<T>(n))
}

/// Reduces a normalized matrix, padded with zeros. Row `i` becomes the reflector that has its
/// leading 1 at `i + 1`, and `off_diagonal[i]` joins `i` to `i + 1`.
pub(super) fn reduce<T: Real>(
    matrix: &mut [T],
    diagonal: &mut [f64],
    off_diagonal: &mut [f64],
    taus: &mut [T],
    scratch: &mut [T],
) {
    let (isa, n, zero) = (isa(), diagonal.len(), T::default());
    let stride = padded::<T>(n);
    scratch.fill(zero);
    let mut take = {
        let mut rest = scratch;
        move |len| rest.split_off_mut(..len).expect("enough scratch")
    };
    let (mut next, mut v, w) = (take(stride), take(stride), take(stride));
    let shares = take(n.div_ceil(BAND) * stride);

    for step in 0..n {
        let (row, from) = (&mut matrix[step * stride..][..stride], line_start::<T>(step));
        dispatch!(isa, simd => {
            add_multiple(simd, &mut row[from..], -v[step], &w[from..]);
            add_multiple(simd, &mut row[from..], -w[step], &v[from..]);
        });
        // The pass may include this row as the first of a pair, and must leave it alone.
        (v[step], w[step]) = (zero, zero);
        diagonal[step] = row[step].to_double();
        if step + 1 == n {
            return;
        }
        let reflection = dispatch!(isa, simd => make_reflector(simd, row, step + 1));
        (off_diagonal[step], taus[step]) = (reflection.head.to_double(), reflection.tau);
        next.copy_from_slice(row);

        let (pass, first_band) = (Pass { v, w, next, first: step + 1 }, (step + 1) / BAND);
        let bands = matrix.chunks_mut(BAND * stride).zip(shares.chunks_exact_mut(stride));
        for_each_if(n - step >= PARALLEL_SIDE, bands.enumerate().skip(first_band), |band| {
            let (index, (rows, share)) = band;
            pass.run(isa, rows, index * BAND, share);
        });

        w.fill(zero);
        dispatch!(isa, simd => {
            for (index, share) in shares.chunks_exact(stride).enumerate().skip(first_band) {
                let from = from.max(index * BAND);
                add_multiple(simd, &mut w[from..], T::from(true), &share[from..]);
            }
            w[..=step].fill(zero);
            let (w, next) = (&mut w[from..], &next[from..]);
            scale(w, reflection.tau);
            let excess = T::from_double(0.5) * reflection.tau * dot(simd, w, next);
            add_multiple(simd, w, -excess, next);
        });
        std::mem::swap(&mut v, &mut next);
    }
}

/// Subtracts `v w^T + w v^T` from the rows from `first` on, and multiplies the result by `next`.
struct Pass<'a, T> {
    v: &'a [T],
    w: &'a [T],
    next: &'a [T],
    first: usize,
}

impl<T: Real> Pass<'_, T> {
    /// Runs over the band that begins at row `top`, and writes its share of the product.
    #[inline(never)]
    fn run(&self, isa: Isa, band: &mut [T], top: usize, share: &mut [T]) {
        let stride = share.len();
        share[top..].fill(T::default());
        let pairs = band.chunks_exact_mut(2 * stride).enumerate();
        dispatch!(isa, simd => {
            for (index, pair) in pairs.skip(self.first.saturating_sub(top) / 2) {
                self.pair(simd, pair.split_at_mut(stride).into(), top + 2 * index, share);
            }
        });
    }

    #[inline(always)]
    fn pair<S: Simd>(&self, simd: S, rows: [&mut [T]; 2], top: usize, share: &mut [T]) {
        let (width, from) = (Vector::<T, S>::WIDTH, line_start::<T>(top));
        let lines = (share.len() - from) / line::<T>();
        let span = from..from + lines * line::<T>();
        let [v, w, next] = [&self.v[span.clone()], &self.w[span.clone()], &self.next[span.clone()]];
        let [upper, lower] = rows;
        let (rows, share) =
            ([&mut upper[span.clone()], &mut lower[span.clone()]], &mut share[span]);

        let own = top - from;
        let minus_v = [Vector::splat(simd, -v[own]), Vector::splat(simd, -v[own + 1])];
        let minus_w = [Vector::splat(simd, -w[own]), Vector::splat(simd, -w[own + 1])];
        let own_next = [Vector::splat(simd, next[own]), Vector::splat(simd, next[own + 1])];
        let mut sums = [Sums::new(simd); 2];

        // The line on the diagonal holds both triangles. Without fusing, they stay exactly equal.
        for part in 0..Sums::<T, S>::PARTS {
            let at = part * width;
            let (v, w) = (Vector::load(simd, &v[at..]), Vector::load(simd, &w[at..]));
            for row in 0..2 {
                let a =
                    Vector::load(simd, &rows[row][at..]) + (minus_v[row] * w + minus_w[row] * v);
                a.store(&mut rows[row][at..]);
                sums[row].0[part] = a * Vector::load(simd, &next[at..]);
            }
        }
        // Each element beyond it also stands for its mirror image.
        let [upper, lower] = rows;
        let written = (upper[line::<T>()..].chunks_exact_mut(line::<T>()))
            .zip(lower[line::<T>()..].chunks_exact_mut(line::<T>()))
            .zip(share[line::<T>()..].chunks_exact_mut(line::<T>()));
        let read = (v[line::<T>()..].chunks_exact(line::<T>()))
            .zip(w[line::<T>()..].chunks_exact(line::<T>()))
            .zip(next[line::<T>()..].chunks_exact(line::<T>()));
        for (((upper, lower), share), ((v, w), next)) in written.zip(read) {
            let rows = [upper, lower];
            for part in 0..Sums::<T, S>::PARTS {
                let at = part * width;
                let (v, w) = (Vector::load(simd, &v[at..]), Vector::load(simd, &w[at..]));
                let next = Vector::load(simd, &next[at..]);
                let mut mirrored = Vector::load(simd, &share[at..]);
                for row in 0..2 {
                    let a = Vector::load(simd, &rows[row][at..]);
                    let a = minus_w[row].mul_add(v, minus_v[row].mul_add(w, a));
                    a.store(&mut rows[row][at..]);
                    sums[row].0[part] = a.mul_add(next, sums[row].0[part]);
                    mirrored = a.mul_add(own_next[row], mirrored);
                }
                mirrored.store(&mut share[at..]);
            }
        }
        share[own] += sums[0].total();
        share[own + 1] += sums[1].total();
    }
}
