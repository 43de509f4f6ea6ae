//! Triangular solves, by recursive halving, which leaves nearly all the work to the matrix product.

use super::for_each_if;
use super::line::line;
use super::product::{Outputs, multiply};
use super::view::{MatMut, MatRef};
use crate::float_mode::DefaultFloatMode;
use crate::isa::Simd;
use crate::lane::Lane;
use crate::settings::{isa, num_threads};
use crate::vector::{MAX_WIDTH, Real, Vector};
use crate::{Result, dispatch, ensure};

/// The largest triangle that is not halved.
pub(super) const LEAF: usize = 24;
/// The fewest multiply-adds that pay for handing some columns to another thread.
const MIN_TASK: usize = 1 << 20;

/// Overwrites `b` with the solution `x` of `l * x = b`. Only the lower triangle of `l` is read.
///
/// A zero or a value that is not finite on the diagonal is a
/// [`Numerical`](crate::ErrorKind::Numerical) error, and leaves `b` unchanged. To solve `x * l = b`,
/// call `solve_upper(b.t(), l.t())`.
pub fn solve_lower<T: Real>(b: MatMut<'_, T>, l: MatRef<'_, T>) -> Result<()> {
    checked_solve(Triangle::Lower, b, l)
}

/// [`solve_lower`] for an upper triangle.
pub fn solve_upper<T: Real>(b: MatMut<'_, T>, u: MatRef<'_, T>) -> Result<()> {
    checked_solve(Triangle::Upper, b, u)
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Triangle {
    Lower,
    Upper,
}

fn checked_solve<T: Real>(triangle: Triangle, b: MatMut<'_, T>, a: MatRef<'_, T>) -> Result<()> {
    let _mode = DefaultFloatMode::enter();
    let n = a.raw.side()?;
    b.raw.expect_shape("the right-hand side", n, b.cols())?;
    for index in 0..n {
        let value = a.get(index, index).to_double();
        let usable = value.is_finite() && value != 0.0;
        ensure!(usable, Numerical, "the triangle has {value} on its diagonal, in row {index}");
    }
    precompiled!(solve::<T> as fn(Triangle, MatMut<T>, MatRef<T>))(triangle, b, a);
    Ok(())
}

/// Where a triangle of more than [`LEAF`] rows is halved: on a whole tile of the product.
pub(super) fn middle(n: usize) -> usize {
    (n / 2).next_multiple_of(LEAF)
}

pub(super) fn solve<T: Real>(triangle: Triangle, b: MatMut<'_, T>, a: MatRef<'_, T>) {
    if b.rows() == 0 || b.cols() == 0 {
        return;
    }
    let work = (b.rows() * b.cols()).saturating_mul(b.rows() / 2);
    let tasks = num_threads().min(work / MIN_TASK).max(1);
    let width = b.cols().div_ceil(tasks).next_multiple_of(2 * line::<T>());
    for_each_if(tasks > 1, b.strips(width), |b| solve_by_halves(triangle, b, a));
}

fn solve_by_halves<T: Real>(triangle: Triangle, b: MatMut<'_, T>, a: MatRef<'_, T>) {
    let n = a.rows();
    if n <= LEAF {
        return solve_leaf(triangle, b, a);
    }
    let (top, bottom) = b.cut_rows(middle(n));
    let (top, bottom) = ((top, 0..middle(n)), (bottom, middle(n)..n));
    let ((mut x, first), (mut rest, second)) =
        if triangle == Triangle::Lower { (top, bottom) } else { (bottom, top) };
    let one = T::from(true);
    solve_by_halves(triangle, x.reborrow(), a.part(first.clone(), first.clone()));
    multiply(Outputs::All, rest.reborrow(), -one, a.part(second.clone(), first), x.share(), one);
    solve_by_halves(triangle, rest, a.part(second.clone(), second));
}

/// Substitutes two lines of right-hand sides at a time, through a tile that evens out their layout.
#[inline(never)]
fn solve_leaf<T: Real>(triangle: Triangle, b: MatMut<'_, T>, a: MatRef<'_, T>) {
    let (isa, n, width) = (isa(), a.rows(), 2 * line::<T>());
    let mut tile = [T::default(); LEAF * 2 * MAX_WIDTH];
    for b in b.strips(width) {
        let cols = b.cols();
        MatMut::of(&mut tile, n, cols, width).assign(b.share());
        dispatch!(isa, simd => substitute(simd, triangle, &mut tile, a));
        b.assign(MatRef::of(&tile, n, cols, width));
    }
}

#[inline(always)]
fn substitute<T: Real, S: Simd>(simd: S, triangle: Triangle, tile: &mut [T], a: MatRef<'_, T>) {
    let (n, width, stride) = (a.rows(), Vector::<T, S>::WIDTH, 2 * line::<T>());
    let nth = |step| if triangle == Triangle::Lower { step } else { n - 1 - step };
    let mut sums = [Vector::splat(simd, T::default()); 8];
    let sums = &mut sums[..stride / width];
    for step in 0..n {
        let row = nth(step);
        for (part, sum) in sums.iter_mut().enumerate() {
            *sum = Vector::load(simd, &tile[row * stride..][..stride][part * width..]);
        }
        for known in (0..step).map(nth) {
            let factor = -Vector::splat(simd, a.get(row, known));
            let x = &tile[known * stride..][..stride];
            for (part, sum) in sums.iter_mut().enumerate() {
                *sum = factor.mul_add(Vector::load(simd, &x[part * width..]), *sum);
            }
        }
        let diagonal = Vector::splat(simd, a.get(row, row));
        for (part, &sum) in sums.iter().enumerate() {
            (sum / diagonal).store(&mut tile[row * stride..][..stride][part * width..]);
        }
    }
}
