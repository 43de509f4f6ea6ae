//! How Surefoot's maths runs: vector lanes, threads, sweeps, reductions and linear algebra.
//!
//! Every kernel gives the same bits for any thread count and instruction set. This crate is an
//! implementation detail with no stable interface; `surefoot` re-exports the parts that have one.

pub mod binned;
pub mod blocks;
pub mod classes;
pub mod codec;
pub mod cpu;
pub mod device;
pub mod dtype;
pub mod error;
pub mod fields;
pub mod float_mode;
pub mod formula;
pub mod isa;
pub mod kernel;
pub mod lane;
pub mod layout;
pub mod linalg;
pub mod minifloat;
pub mod noise;
pub mod ops;
pub mod order;
pub mod pool;
pub mod program;
pub mod region;
pub mod round;
pub mod settings;
pub mod sparse;
pub mod tensor;
pub mod testing;
pub mod trace;
pub mod vector;
pub mod vectors;
pub mod view;

pub use error::{Error, ErrorKind, Result};
