//! The workspaces of host tasks, which are sized before a step writes anything.

use std::any::Any;

use crate::Result;
use crate::dtype::Dtype;
use crate::linalg::Workspace;
use crate::settings::num_threads;
use crate::vector::Real;

/// A decomposition that needs a [`Workspace`].
#[derive(Clone, Copy, Debug)]
pub enum Decomposition {
    /// The QR of a matrix with these rows and columns.
    Qr(usize, usize),
    /// The eigendecomposition or an inverse root of a matrix with this side.
    Eigh(usize),
}

impl Decomposition {
    fn elements(self) -> usize {
        match self {
            Self::Qr(rows, columns) => rows * columns,
            Self::Eigh(side) => side * side,
        }
    }

    fn reserve<T: Real>(self, workspace: &mut Workspace<T>) -> Result<()> {
        match self {
            Self::Qr(rows, columns) => workspace.reserve_qr(rows, columns),
            Self::Eigh(side) => workspace.reserve_eigh(side),
        }
    }
}

/// The decompositions of one task.
pub(super) struct Demand {
    dtype: Dtype,
    decompositions: Vec<Decomposition>,
}

impl Demand {
    pub fn new(dtype: Dtype, decompositions: impl IntoIterator<Item = Decomposition>) -> Self {
        Self { dtype, decompositions: decompositions.into_iter().collect() }
    }
}

/// Where one thread works.
#[derive(Debug, Default)]
pub(super) struct Station(Workspace<f32>, Workspace<f64>);

impl Station {
    pub fn workspace<T: Real>(&mut self) -> &mut Workspace<T> {
        let both: [&mut dyn Any; 2] = [&mut self.0, &mut self.1];
        both.into_iter().find_map(<dyn Any>::downcast_mut).expect("f32 or f64")
    }
}

/// Makes the first few stations fit each decomposition of tasks that run together, and counts them.
///
/// There is one for each thread, unless that would take more memory than giving each decomposition
/// its own. The other threads then help within the decompositions.
pub(super) fn reserve<'a>(
    stations: &mut Vec<Station>,
    demands: impl Iterator<Item = &'a Demand> + Clone,
) -> Result<usize> {
    let all = demands.flat_map(|it| it.decompositions.iter().map(|&one| (it.dtype, one)));
    let sizes = all.clone().map(|(_, one)| one.elements());
    let worth = sizes.clone().max().map_or(usize::MAX, |most| sizes.sum::<usize>().div_ceil(most));
    let count = worth.min(num_threads());
    stations.resize_with(stations.len().max(count), Station::default);
    for Station(single, double) in &mut stations[..count] {
        all.clone().try_for_each(|(dtype, one)| match dtype {
            Dtype::F64 => one.reserve(double),
            _ => one.reserve(single),
        })?;
    }
    Ok(count)
}
