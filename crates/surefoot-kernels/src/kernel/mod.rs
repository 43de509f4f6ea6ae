//! A formula, compiled: into the host's innermost loops, and into a trace for other devices.

pub(crate) mod access;
pub(crate) mod draws;
pub(crate) mod pair;
pub(crate) mod piece;
mod single;

use std::any::{TypeId, type_name};
use std::hash::{Hash, Hasher};

use crate::dtype::Dtype;
use crate::formula::Formula;
use crate::isa::Isa;
use crate::trace::{self, Trace};
use crate::vector::MAX_WIDTH;
use access::Mixed;
use piece::{Compiled, Piece};

/// Elements per tile: few enough that all operands stay in the first-level cache.
pub(crate) const TILE: usize = 1024;
/// The most elements that any loop takes in one turn.
pub(crate) const GRAIN: usize = 4 * MAX_WIDTH;

/// A [`Formula`] in one precision, with its type erased so that a device can take it.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    formula: TypeId,
    /// The formula's path, for messages and profiles.
    pub name: &'static str,
    /// `F32` or `F64`.
    pub precision: Dtype,
    /// Records the formula's operations, for a compiler.
    pub trace: fn() -> Trace,
    pub(crate) run: unsafe fn(Isa, &Piece<'_>),
    pub(crate) run_mixed: Option<unsafe fn(Isa, &Piece<'_>, &Mixed<'_>)>,
}

impl Kernel {
    /// The formula, computed as suits tensors of `dtype`.
    pub fn of<F: Formula>(dtype: Dtype) -> Self {
        let single = Self {
            formula: TypeId::of::<F>(),
            name: type_name::<F>(),
            precision: dtype.computed_in(),
            trace: trace::formula::<F, f32>,
            run: F::run::<f32>,
            run_mixed: const { if F::FUSES_HALVES { Some(F::run_mixed as _) } else { None } },
        };
        if dtype != Dtype::F64 {
            return single;
        }
        Self { trace: trace::formula::<F, f64>, run: F::run::<f64>, run_mixed: None, ..single }
    }
}

impl PartialEq for Kernel {
    fn eq(&self, other: &Self) -> bool {
        (self.formula, self.precision) == (other.formula, other.precision)
    }
}

impl Eq for Kernel {}

impl Hash for Kernel {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.formula, self.precision).hash(state);
    }
}
