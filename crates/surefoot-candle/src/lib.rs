//! Surefoot's optimizers for candle's variables, in place and without copies.
//!
//! Describe the run with a [`surefoot::Optimizer`], and join that to the [`Variables`]:
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use candle_nn::{VarBuilder, VarMap};
//! use surefoot::{AdamW, Guard};
//! use surefoot_candle::{Optimizer, Variables};
//!
//! let map = VarMap::new();
//! let model = candle_nn::linear(4, 2, VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu))?;
//!
//! let adamw = surefoot::Optimizer::new(AdamW::new())?.with_guard(Guard::new().max_norm(1.0))?;
//! let mut optimizer = Optimizer::from_variables(Variables::from_var_map(&map)?, adamw);
//!
//! let loss = model.forward(&Tensor::ones((1, 4), DType::F32, &Device::Cpu)?)?.sum_all()?;
//! let report = optimizer.backward_step(&loss)?;
//! assert_eq!(report.grad_norm(), Some(10_f64.sqrt()));
//! # Ok::<(), surefoot_candle::Error>(())
//! ```
//!
//! [`Optimizer`] also implements [`candle_nn::Optimizer`], and [`minimize`] runs L-BFGS. Variables
//! must be on the CPU.

mod error;
mod lbfgs;
mod lend;
mod optimizer;
mod persist;
mod variables;

pub use error::{Error, Result};
pub use lbfgs::minimize;
pub use optimizer::Optimizer;
pub use variables::Variables;

#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Manual;
