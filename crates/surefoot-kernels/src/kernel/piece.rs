//! The innermost loop of a sweep, and the only code that is compiled once per formula.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::access::{Access, Mixed, Place, Plain};
use super::single::Single;
use crate::dispatch;
use crate::fields::Fields;
use crate::formula::{Formula, GradientScale, MAX_OPERANDS, evaluate};
use crate::isa::{Aligned, Isa, Simd};
use crate::lane::Lane;
use crate::vector::Real;

/// Consecutive elements of every operand, in the kernel's precision.
pub struct Piece<'a> {
    pub(crate) coefficients: &'a [f64],
    pub(crate) scale: GradientScale<f64>,
    /// `len` elements of each, or null if it is absent. A sum's terms are written like any result.
    /// After the operands comes room for `len` salts, or null.
    pub(crate) operands: [*mut u8; MAX_OPERANDS],
    /// For each operand, memory that will soon be needed. It is requested bit by bit during the
    /// arithmetic, since a burst of requests before it would stall.
    pub(crate) upcoming: [*const u8; MAX_OPERANDS],
    /// Set to 1 if the gradient has an element that is not finite.
    pub(crate) nonfinite: Option<&'a AtomicU32>,
    /// A multiple of four times every vector width.
    pub(crate) len: usize,
    /// A rough sum has this many partial sums in place of `len` terms, or `len` if that is fewer. It is
    /// a power of two, and at least a grain.
    pub(crate) sum_lanes: usize,
}

/// A formula's machine code. As methods, the loops are compiled with the formula's own module, so in
/// parallel and incrementally; free functions would all share one codegen unit.
pub(crate) trait Compiled {
    /// Applies the formula to a piece.
    ///
    /// # Safety
    /// The piece's pointers must be valid for what [`Piece::operands`] describes, with `T` as the precision.
    unsafe fn run<T: Real>(isa: Isa, piece: &Piece<'_>);

    /// The same in `f32` on vectors, where some operands are converted on the way.
    unsafe fn run_mixed(isa: Isa, piece: &Piece<'_>, mixed: &Mixed<'_>);
}

impl<F: Formula> Compiled for F {
    unsafe fn run<T: Real>(isa: Isa, piece: &Piece<'_>) {
        // SAFETY: as for this function.
        unsafe {
            dispatch!(isa, simd => run_with::<F, T, _, _>(simd, piece, Plain), else run_singly::<F, T>(piece))
        }
    }

    unsafe fn run_mixed(isa: Isa, piece: &Piece<'_>, mixed: &Mixed<'_>) {
        // SAFETY: as for this function.
        unsafe {
            dispatch!(isa, simd => run_with::<F, f32, _, _>(simd, piece, mixed), else unreachable!())
        }
    }
}

impl Piece<'_> {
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
    unsafe fn write<T: Real>(&self, operand: usize, position: usize, value: T) {
        let first = self.operands[operand].cast::<T>();
        if !first.is_null() {
            // SAFETY: an operand that is present has `len` elements.
            unsafe { *first.add(position) = value };
        }
    }
}

#[inline(always)]
unsafe fn run_singly<F: Formula, T: Real>(piece: &Piece<'_>) {
    let (k, scale) = piece.constants::<F, _>(Single(T::default()));
    for position in 0..piece.len {
        evaluate::<F, _>(
            &k,
            scale,
            // SAFETY: the position lies in the piece.
            |operand, _| unsafe { piece.read::<T>(operand, position) },
            |is_finite| piece.note_finite::<Single<T>>(is_finite),
            // SAFETY: the same.
            |operand, role, value, _| unsafe {
                if role.is_rough() {
                    let lane = position % piece.sum_lanes;
                    piece.write(operand, lane, value.mul_add(value, piece.read(operand, lane)).0);
                } else {
                    piece.write(operand, position, value.0);
                }
            },
        );
    }
}

#[inline(always)]
unsafe fn run_with<F: Formula, T: Real, S: Simd, A: Access<T>>(
    simd: S,
    piece: &Piece<'_>,
    access: A,
) {
    // Aligns the stack. Registers that are spilled across cache lines are slow to read back.
    std::hint::black_box(&mut Aligned(0_u8));
    let zero = A::zero(simd);
    let (k, scale) = piece.constants::<F, _>(zero);
    // A copy, so that stores through the pointers cannot be thought to change them.
    let (operands, upcoming, last_lane) = (piece.operands, piece.upcoming, piece.sum_lanes - 1);

    let width = size_of::<A::Lanes<S>>() / size_of::<T>();
    for position in (0..piece.len / width).map(|turn| turn * width) {
        evaluate::<F, _>(
            &k,
            scale,
            #[inline(always)]
            |operand, role| match operands[operand] {
                first if first.is_null() => zero,
                // SAFETY: the operand has `len` elements.
                first => unsafe {
                    access.load(simd, Place { operand, role, first, position }, upcoming[operand])
                },
            },
            #[inline(always)]
            |is_finite| piece.note_finite::<A::Lanes<S>>(is_finite),
            #[inline(always)]
            |operand, role, value, salt| match operands[operand] {
                first if first.is_null() => {}
                // SAFETY: the operand has these partial sums.
                first if role.is_rough() => unsafe {
                    let sums = first.cast::<T>().add(position & last_lane).cast::<A::Lanes<S>>();
                    sums.write_unaligned(value.mul_add(value, sums.read_unaligned()))
                },
                // SAFETY: the operand has `len` elements.
                first => unsafe {
                    access.store(simd, Place { operand, role, first, position }, value, salt)
                },
            },
        );
    }
}
