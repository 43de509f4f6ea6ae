//! Surefoot turns gradients into new weights.

#![forbid(unsafe_code)]

pub mod linalg;

pub use surefoot_kernels::dtype::{Dtype, Element, bf16, f16};
pub use surefoot_kernels::settings::set_num_threads;
pub use surefoot_kernels::{Error, ErrorKind, Result, ops};

mod info;
pub use info::{Info, info};
