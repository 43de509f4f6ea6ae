//! The memory of host tasks, which is allocated before a step writes anything.

use std::any::Any;

use crate::Result;
use crate::dtype::Dtype;
use crate::linalg::Workspace;
use crate::vector::Real;

/// A decomposition that needs a [`Workspace`].
#[derive(Clone, Copy, Debug)]
pub(super) enum Decomposition {
    /// The QR of a matrix with these rows and columns.
    Qr(usize, usize),
    /// The eigendecomposition or an inverse root of a matrix with this side.
    Eigh(usize),
    /// The inverses of this many blocks with this side.
    Blocks(usize, usize),
}

impl Decomposition {
    pub(super) fn elements(self) -> usize {
        match self {
            Self::Qr(rows, columns) => rows * columns,
            Self::Eigh(side) | Self::Blocks(_, side) => side * side,
        }
    }

    fn reserve<T: Real>(self, workspace: &mut Workspace<T>) -> Result<()> {
        match self {
            Self::Qr(rows, columns) => workspace.reserve_qr(rows, columns),
            Self::Eigh(side) => workspace.reserve_eigh(side),
            Self::Blocks(count, side) => workspace.reserve_blocks(count, side),
        }
    }
}

/// The memory of one thread.
#[derive(Debug, Default)]
pub(super) struct Workspaces {
    single: Workspace<f32>,
    double: Workspace<f64>,
}

impl Workspaces {
    pub fn of<T: Real>(&mut self) -> &mut Workspace<T> {
        let both: [&mut dyn Any; 2] = [&mut self.single, &mut self.double];
        both.into_iter().find_map(<dyn Any>::downcast_mut).expect("f32 or f64")
    }

    pub fn reserve(&mut self, dtype: Dtype, decomposition: Decomposition) -> Result<()> {
        match dtype {
            Dtype::F64 => decomposition.reserve(&mut self.double),
            _ => decomposition.reserve(&mut self.single),
        }
    }
}
