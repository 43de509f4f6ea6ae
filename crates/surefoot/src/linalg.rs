//! Dense linear algebra in `f32` and `f64`, with the same bits on any machine and thread count.
//!
//! Matrices are views of the caller's slices, and results go into the caller's memory.
//!
//! ```
//! use surefoot::linalg::{MatMut, MatRef, matmul};
//!
//! let x = MatRef::new(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0], 2, 3)?;
//! let mut gram = [0.0; 4];
//! matmul(MatMut::new(&mut gram, 2, 2)?, 1.0, x, x.t(), 0.0)?;
//! assert_eq!(gram, [14.0, 32.0, 32.0, 77.0]);
//! # Ok::<(), surefoot::Error>(())
//! ```

pub use surefoot_kernels::linalg::{
    MatMut, MatRef, Workspace, block_inverse, block_solve, cholesky, eigh, inverse_root, matmul,
    qr, solve_lower, solve_upper, symmetric_matmul,
};
