//! How Surefoot's maths runs: vector lanes, threads, sweeps, reductions and linear algebra.
//!
//! Every kernel gives the same bits for any thread count and instruction set. This crate is an
//! implementation detail with no stable interface; `surefoot` re-exports the parts that have one.

pub mod dtype;
pub mod error;
pub mod isa;
pub mod lane;
pub mod linalg;
pub mod ops;
pub mod pool;
pub mod settings;
pub mod testing;
pub mod vector;

pub use error::{Error, ErrorKind, Result};
