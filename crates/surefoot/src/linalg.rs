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
//!
//! Decompositions take their scratch from a [`Workspace`], which is worth keeping between calls.
//!
//! ```
//! use surefoot::linalg::{MatMut, MatRef, Workspace, block_inverse, eigh};
//!
//! let (a, mut workspace) = ([2.0f64, 1.0, 1.0, 2.0], Workspace::new());
//! let (mut values, mut vectors) = ([0.0; 2], [0.0; 4]);
//! eigh(&mut values, MatMut::new(&mut vectors, 2, 2)?, MatRef::new(&a, 2, 2)?, &mut workspace)?;
//! assert!((values[0] - 1.0).abs() < 1e-14 && (values[1] - 3.0).abs() < 1e-14);
//!
//! let (blocks, mut inverses) = ([a, [1.0; 4]].concat(), [0.0; 8]);
//! let error = block_inverse(&mut inverses, &blocks, 2, 0.0, &mut workspace).unwrap_err();
//! assert_eq!(error.to_string(), "block 1 is singular or not positive definite");
//! block_inverse(&mut inverses, &blocks, 2, 1e-3, &mut workspace)?;
//! # Ok::<(), surefoot::Error>(())
//! ```
#![doc = include_str!("linalg.md")]

pub use surefoot_kernels::linalg::{
    MatMut, MatRef, Workspace, block_inverse, block_solve, cholesky, eigh, inverse_root, matmul,
    qr, solve_lower, solve_upper, symmetric_matmul,
};

pub use crate::matrix::{NewtonSchulz, orthogonalize};
