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

mod copy;
mod product;
mod tile;
mod view;

pub use copy::copy;
pub use product::{matmul, symmetric_matmul};
pub use view::{MatMut, MatRef};
