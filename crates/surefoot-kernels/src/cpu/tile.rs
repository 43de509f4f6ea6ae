//! The innermost loop of a sweep, and the only code that is compiled once per formula.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::access::{Access, Mixed, Place, Plain};
use super::pair::Bundle;
use super::single::Single;
use super::stage::Aligned;
use crate::dispatch;
use crate::fields::{Fields, Role};
use crate::formula::{Formula, GradientScale, MAX_OPERANDS, evaluate};
use crate::isa::{Isa, Simd};
use crate::lane::Lane;
use crate::order::LANES;
use crate::vector::{Real, Vector};

/// How far ahead each stream is requested, in bytes. Hardware prefetchers stop at page ends.
pub(super) const PREFETCH_BYTES: usize = 2048;

/// Consecutive elements of every operand, in the kernel's precision.
pub struct Tile<'a> {
    pub(super) coefficients: &'a [f64],
    pub(super) scale: GradientScale<f64>,
    /// By role: `len` elements; the `f64` lanes of a sum, from that of the first element on; or the
    /// `f64` maximum so far. Null if the operand is absent. After them comes room for `len` salts,
    /// or null.
    pub(super) operands: [*mut u8; MAX_OPERANDS],
    /// For each operand, memory that will soon be needed. It is requested bit by bit during the
    /// arithmetic, since a burst of requests before it would stall.
    pub(super) upcoming: [*const u8; MAX_OPERANDS],
    /// Set to 1 if the gradient has an element that is not finite.
    pub(super) nonfinite: Option<&'a AtomicU32>,
    /// A multiple of four times every vector width.
    pub(super) len: usize,
}

/// A formula's machine code. As methods, the loops are compiled with the formula's own module, so in
/// parallel and incrementally; free functions would all share one codegen unit.
pub(crate) trait Compiled {
    /// Applies the formula to a tile.
    ///
    /// # Safety
    /// The tile's pointers must be valid for what [`Tile::operands`] describes, with `T` as the precision.
    unsafe fn run<T: Real>(isa: Isa, tile: &Tile<'_>);

    /// The same in `f32` on vectors, where some operands are converted on the way.
    unsafe fn run_mixed(isa: Isa, tile: &Tile<'_>, mixed: &Mixed<'_>);
}

impl<F: Formula> Compiled for F {
    unsafe fn run<T: Real>(isa: Isa, tile: &Tile<'_>) {
        // SAFETY: as for this function.
        unsafe {
            dispatch!(isa, simd => run_with::<F, T, _, _>(simd, tile, Plain), else run_singly::<F, T>(tile))
        }
    }

    unsafe fn run_mixed(isa: Isa, tile: &Tile<'_>, mixed: &Mixed<'_>) {
        // SAFETY: as for this function. It is copied, as the loop copies the tile's pointers.
        unsafe {
            dispatch!(isa, simd => run_with::<F, f32, _, _>(simd, tile, &{ *mixed }), else unreachable!())
        }
    }
}

impl Tile<'_> {
    #[inline(always)]
    fn constants<F: Formula, L: Lane>(&self, kind: L) -> (F::Coefficients<L>, GradientScale<L>) {
        let k = F::Coefficients::from_fn(
            #[inline(always)]
            |field| kind.lit(self.coefficients[field.position]),
        );
        (
            k,
            GradientScale {
                unscale: kind.lit(self.scale.unscale),
                clip: kind.lit(self.scale.clip),
            },
        )
    }

    #[inline(always)]
    fn note_finite<L: Lane>(&self, is_finite: L::Mask) {
        if let Some(flag) = self.nonfinite
            && !L::is_all_set(is_finite)
        {
            flag.store(1, Relaxed);
        }
    }

    /// Out of line, as is `write`, which keeps the scalar loops small and quick to compile.
    #[inline(never)]
    unsafe fn read<T: Real>(&self, operand: usize, position: usize) -> Single<T> {
        let first = self.operands[operand].cast::<T>();
        // SAFETY: an operand that is present has `len` elements.
        Single(if first.is_null() { T::default() } else { unsafe { *first.add(position) } })
    }

    #[inline(never)]
    unsafe fn write<T: Real>(&self, operand: usize, position: usize, role: Role, value: T) {
        let (first, wide) = (self.operands[operand], value.to_double());
        // SAFETY: the pointer leads to what the role says, and a sum has a lane for this position.
        unsafe {
            match role {
                _ if first.is_null() => {}
                Role::Max => *first.cast() = wide.max(*first.cast()),
                Role::SumOfSquares => {
                    let lane = first.cast::<f64>().add(position % LANES);
                    *lane = f64::fused(wide, wide, *lane);
                }
                Role::Sum => *first.cast::<f64>().add(position % LANES) += wide,
                _ => *first.cast::<T>().add(position) = value,
            }
        }
    }
}

#[inline(always)]
unsafe fn run_singly<F: Formula, T: Real>(tile: &Tile<'_>) {
    let (k, scale) = tile.constants::<F, _>(Single(T::default()));
    for position in 0..tile.len {
        evaluate::<F, _>(
            &k,
            scale,
            // SAFETY: the position lies in the tile.
            |operand| unsafe { tile.read::<T>(operand, position) },
            |is_finite| tile.note_finite::<Single<T>>(is_finite),
            // SAFETY: the same.
            |operand, role, value, _| unsafe { tile.write(operand, position, role, value.0) },
        );
    }
}

#[inline(always)]
unsafe fn run_with<F: Formula, T: Real, S: Simd, A: Access<T>>(
    simd: S,
    tile: &Tile<'_>,
    access: A,
) {
    // Aligns the stack. Registers that are spilled across cache lines are slow to read back.
    std::hint::black_box(&mut Aligned(0_u8));
    let mut maxima = [Vector::splat(simd, T::default()); MAX_OPERANDS];
    let zero = A::Lanes::repeat(maxima[0]);
    let (k, scale) = tile.constants::<F, _>(zero);
    // A copy, so that stores through the pointers cannot be thought to change them.
    let (operands, upcoming) = (tile.operands, tile.upcoming);

    let width = A::Lanes::<S>::LEN;
    for position in (0..tile.len / width).map(|turn| turn * width) {
        evaluate::<F, _>(
            &k,
            scale,
            #[inline(always)]
            |operand| match operands[operand] {
                first if first.is_null() => zero,
                // SAFETY: the operand has `len` elements.
                first => unsafe {
                    access.load(Place { operand, first, position }, upcoming[operand])
                },
            },
            #[inline(always)]
            |is_finite| tile.note_finite::<A::Lanes<S>>(is_finite),
            #[inline(always)]
            |operand, role, value, salt| match (role, operands[operand]) {
                (Role::Max, _) => value.for_each(
                    #[inline(always)]
                    |_, vector| maxima[operand] = vector.max_of_magnitudes(maxima[operand]),
                ),
                (_, first) if first.is_null() => {}
                (Role::Sum | Role::SumOfSquares, lanes) => value.for_each(
                    #[inline(always)]
                    // SAFETY: the sum has a lane for this position, and for the rest of the bundle.
                    |offset, vector| unsafe {
                        accumulate(role, lanes.cast::<f64>().add(position % LANES + offset), vector)
                    },
                ),
                // SAFETY: the operand has `len` elements.
                (_, first) => unsafe {
                    let salt = if role.is_salted() { Some(salt) } else { None };
                    access.store(simd, Place { operand, first, position }, value, salt)
                },
            },
        );
    }

    F::Operands::from_fn(
        #[inline(always)]
        |field| {
            if field.role == Role::Max
                // SAFETY: a maximum's pointer is null or leads to one `f64`.
                && let Some(largest) = unsafe { operands[field.position].cast::<f64>().as_mut() }
            {
                *largest = largest.max(maxima[field.position].largest_magnitude().to_double());
            }
        },
    );
}

/// Adds each element of `value`, or its square, to its own lane.
///
/// # Safety
/// `lanes` must be valid for as many `f64` as `value` has elements.
#[inline(always)]
unsafe fn accumulate<T: Real, S: Simd>(role: Role, lanes: *mut f64, value: Vector<T, S>) {
    T::widen(
        value,
        #[inline(always)]
        // SAFETY: as for this function.
        |offset, wide| unsafe {
            let lanes = lanes.add(offset).cast::<Vector<f64, S>>();
            let sum = lanes.read_unaligned();
            lanes.write_unaligned(if role == Role::Sum {
                sum + wide
            } else {
                wide.mul_add(wide, sum)
            });
        },
    );
}
