//! Methods that treat a weight as a matrix, or as a tensor with a preconditioner for each axis.
//!
//! The equations use the notation of [`rules`](crate::rules), with capitals for matrices and `'`
//! for the transpose. Muon and Stiefel see a weight through [`unfolding`]. SOAP, Shampoo and Kron
//! share the geometry of [`blocking`], the products of [`blocks`] and the rhythm of [`refresh`].
//! NorMuon and SOAP-Muon are made of the stages of [`muon`] and [`soap`].

mod blocking;
mod blocks;
mod kron;
mod muon;
mod newton_schulz;
mod normuon;
pub(crate) mod refresh;
mod shampoo;
mod soap;
mod soap_muon;
mod splits;
mod stiefel;
pub(crate) mod sweeps;
mod unfolding;
mod whitening;

pub use kron::Kron;
pub use muon::{LrAdjustment, Muon};
pub use newton_schulz::{NewtonSchulz, orthogonalize};
pub use normuon::NorMuon;
pub use shampoo::{Grafting, Shampoo};
pub use soap::{Estimator, Soap};
pub use soap_muon::SoapMuon;
pub use stiefel::Stiefel;

/// What a matrix method's file needs.
mod prelude {
    pub(super) use surefoot_kernels::device::{ProductForm, Routine, Stack as Matrices};
    pub(super) use surefoot_kernels::program::{Program, View};

    pub(super) use crate::rules::prelude::*;
}
