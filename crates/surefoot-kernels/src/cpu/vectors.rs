//! [`Vectors`] on the host.

use super::Cpu;
use crate::vectors::Vectors;

impl Vectors for Cpu {}
