//! Dense linear algebra on strided views, in `f32` and `f64`.
//!
//! Block sizes that affect the order of arithmetic are constants. Those that follow the instruction
//! set or the thread count only divide the outputs, so they change no bit.

/// A generic function, through a pointer to its copy in this crate. Callers' crates would
/// otherwise each compile every kernel again, for every instruction set.
macro_rules! precompiled {
    ($function:ident::<$real:ident> as $signature:ty) => {{
        type Signature<$real> = $signature;
        static COPIES: [&(dyn std::any::Any + Sync); 2] =
            [&($function as Signature<f32>), &($function as Signature<f64>)];
        let mut copies = COPIES.iter().map(|&copy| copy as &dyn std::any::Any);
        copies.find_map(|copy| copy.downcast_ref::<Signature<$real>>()).expect("f32 or f64")
    }};
}

mod blocks;
mod cholesky;
mod copy;
mod eigen;
mod householder;
mod interleaved;
mod line;
pub mod packed;
mod product;
mod qr;
mod rotations;
pub(crate) mod routines;
mod thin;
mod tile;
mod triangular;
mod tridiagonal;
mod view;
mod workspace;

pub use blocks::{block_inverse, block_inverse_with_status, block_solve, count_blocks};
pub(crate) use blocks::{check_damping, name_faults};
pub use cholesky::{BlockStatus, cholesky, pivot_tolerance};
pub use copy::copy;
pub use eigen::{eigh, inverse_root};
pub(crate) use product::{Outputs, Product, multiply_all};
pub use product::{matmul, symmetric_matmul};
pub use qr::qr;
pub use triangular::{solve_lower, solve_upper};
pub use view::{MatMut, MatRef};
pub use workspace::Workspace;

pub use eigen::{NEGATIVE_TOLERANCE, SIGN_TIE};

/// A matrix is clearly not symmetric where an element and its mirror image differ by more than this
/// fraction of their scale. In a positive-definite matrix that scale is `sqrt(a[i][i] * a[j][j])`,
/// after damping. In any other it is the largest magnitude.
pub const SYMMETRY_TOLERANCE: f64 = 1e-3;

/// Runs tasks on the pool if they are large enough to pay for it, and else in order.
fn for_each_if<I>(large: bool, items: I, task: impl Fn(I::Item) + Sync)
where
    I: ExactSizeIterator + Send,
{
    if large { crate::pool::for_each(items, task) } else { items.for_each(task) }
}
