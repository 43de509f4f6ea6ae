//! Minimises smooth functions by L-BFGS, with box bounds (L-BFGS-B) and L1 penalties (OWL-QN).
//!
//! ```
//! use surefoot::lbfgs::{Lbfgs, Solver};
//!
//! let mut solver = Solver::new(Lbfgs::new(), &[5.0_f64])?.with_bounds(&[0.0], &[10.0])?;
//! let reason = solver.minimize(|x, gradient| {
//!     gradient[0] = 1.0 - 1.0 / x[0];
//!     x[0] - x[0].ln()
//! })?;
//! assert!(reason.converged() && (solver.x()[0] - 1.0).abs() < 1e-4);
//! # Ok::<(), surefoot::Error>(())
//! ```
//!
//! [`Solver`] can also be driven one evaluation at a time, and saved between any two. It checks a
//! point before it calls it a minimum. A [`Batch`] runs many problems at once, and
//! [`Method::SsBroyden`] keeps a dense inverse Hessian. [`History`] and [`direction`] give the
//! search direction alone, for loops of your own.

mod batch;
mod bounded;
mod broyden;
mod check;
mod compact;
mod driver;
mod geometry;
mod history;
mod host;
mod inverse_hessian;
mod limits;
mod options;
mod orthant;
mod persist;
mod ring;
mod search;
mod solver;
mod triangle;
mod walk;

pub use batch::Batch;
pub use history::{History, direction};
pub use options::{Lbfgs, Method, Reason};
pub use solver::Solver;

/// The same on tensors of any device, for the fronts. Unstable.
#[doc(hidden)]
pub mod raw {
    pub use super::compact::direction;
    pub use super::driver::Driver;
    pub use super::options::TorchRules;
    pub use super::persist::Snapshot;
}
