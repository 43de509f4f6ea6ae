//! Surefoot turns gradients into new weights: at memory speed, behind one gradient guard, and with
//! the same bits on any machine.
//!
//! ```
//! use surefoot::{AdamW, Guard, Optimizer, Param};
//!
//! let mut optimizer = Optimizer::new(AdamW::new().lr(3e-4).weight_decay(0.1))?
//!     .with_guard(Guard::new().max_norm(1.0))?;
//!
//! let (mut weight, weight_grad) = ([0.5_f32; 6], [0.1_f32; 6]);
//! let (mut bias, bias_grad) = ([0.0_f32; 2], [0.2_f32; 2]);
//! let report = optimizer.step([
//!     Param::new("fc.weight", &[2, 3], &mut weight, &weight_grad),
//!     Param::new("fc.bias", &[2], &mut bias, &bias_grad),
//! ])?;
//! assert!(!report.skipped() && weight[0] < 0.5);
//! # Ok::<(), surefoot::Error>(())
//! ```
//!
//! Start at [`Optimizer`]. A step happens whole or not at all, and a run that is saved and loaded
//! continues exactly as if it had never stopped.
#![doc = include_str!("guide.md")]
#![forbid(unsafe_code)]

mod accumulate;
mod algorithm;
mod checkpoint;
#[doc(hidden)]
pub mod engine;
mod estimate;
mod guard;
mod info;
mod kfac;
pub mod lbfgs;
pub mod linalg;
mod matrix;
mod method;
mod optimizer;
mod options;
mod param;
mod precision;
mod report;
mod rules;
mod schedule;
mod slices;
mod state;
mod width;

pub use surefoot_kernels::dtype::{Dtype, Element, bf16, f16};
pub use surefoot_kernels::settings::set_num_threads;
pub use surefoot_kernels::sparse::SparseGrad;
pub use surefoot_kernels::tensor::Tensor;
pub use surefoot_kernels::vector::Real;
pub use surefoot_kernels::{Error, ErrorKind, Result, ops};

pub use accumulate::Accumulator;
pub use algorithm::Algorithm;
pub use algorithm::registered::*;
pub use checkpoint::{Attachments, Checkpoint};
pub use guard::{DynamicLossScale, GradStats, Guard, NonFinite, Spike, clip_multiplier, l2_norm};
pub use info::{Info, info};
pub use matrix::{Estimator, Grafting, LrAdjustment};
pub use optimizer::{InBackward, Layer, Optimizer};
pub use param::Param;
pub use precision::Rounding;
pub use report::{Report, SkipReason, TensorNorms};
pub use schedule::Schedule;
