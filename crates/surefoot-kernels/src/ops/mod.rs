//! Neural-network operations on slices of `f32`.
//!
//! Each is vectorised, uses threads when its input is large, and gives the same bits for any thread
//! count and instruction set. Results go to a buffer of the caller's, which an error leaves as it
//! was. Operations along rows take many rows at once, laid end to end.
//!
//! Error bounds are against exact arithmetic on the same inputs, in units of *u* = 2⁻²⁴, the
//! relative error of one `f32` rounding. A result may be off by a further 2⁻¹²⁶, the smallest
//! normal number.
//!
//! The element-wise functions keep NaN as NaN, and have the right limit at either infinity. Empty
//! input gives empty output.
//!
//! ```
//! # use surefoot_kernels as surefoot;
//! use surefoot::ops;
//!
//! let logits = [1.0, 1.0, f32::NEG_INFINITY, 0.0, 2.0, 1.0];
//! let mut probabilities = [0.0; 6];
//! ops::softmax(&mut probabilities, &logits, 3)?;
//! assert_eq!(probabilities[..3], [0.5, 0.5, 0.0]);
//! assert_eq!(ops::argmax(&probabilities[3..])?, 1);
//! # Ok::<(), surefoot::Error>(())
//! ```

mod activation;
mod elementary;
mod loops;
mod normalize;
mod product;
mod random;
mod sample;

pub use activation::{elu, exp, gelu, softcap, softplus};
pub use normalize::{layer_norm, rms_norm, softmax};
pub use product::{dot, matvec, vecmat};
pub use random::Generator;
pub use sample::{argmax, argmax_rows, sample_top_k};
