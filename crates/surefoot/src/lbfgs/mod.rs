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
//! search direction alone, for loops of your own. They leave out pairs without positive curvature.
//!
//! ```
//! # use surefoot::lbfgs::{Lbfgs, Solver};
//! let mut solver = Solver::new(Lbfgs::new().history_size(20), &[3.0_f64])?;
//! while let Some(&[x]) = solver.ask() {
//!     solver.tell(x * x, &[2.0 * x])?;
//! }
//! # Ok::<(), surefoot::Error>(())
//! ```
//!
//! # Cost
//!
//! With `m` pairs, an iteration passes over them twice. With bounds it passes three times, or up to
//! `m + 2` times when more than 1 variable in 32 meets or leaves a bound. After a check has rescaled
//! the variables, the two passes take `4m` dependent steps. SSBroyden passes once over a triangle of
//! its matrix. Pairs are allocated as they come, and a check takes eight vectors of `f64` on the host.
//! Dot products and the small matrices are in `f64` whatever the dtype.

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
