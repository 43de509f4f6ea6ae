//! Scratch memory for the decompositions.

use std::fmt;

use super::line::line;
use crate::vector::Real;
use crate::{Result, error};

/// Scratch memory that decompositions reuse from call to call. It never affects a result.
///
/// A call grows it as needed, and reports a failure to do so before writing anything. To allocate
/// ahead of time instead, use the `reserve` methods: the workspace then fits each call that it was
/// reserved for. Calls that run at the same time need one each.
#[derive(Default)]
pub struct Workspace<T> {
    elements: Vec<T>,
    doubles: Vec<f64>,
    indices: Vec<usize>,
}

/// Arrays on loan from a [`Workspace`], holding whatever was left in them.
pub(super) struct Loan<'a, T, const N: usize> {
    /// Each begins on a cache line.
    pub arrays: [&'a mut [T]; N],
    pub doubles: &'a mut [f64],
    pub indices: &'a mut [usize],
}

impl<T: Real> Workspace<T> {
    /// An empty workspace.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lends arrays of the given lengths. A length that overflowed should have saturated.
    pub(super) fn arrays<const N: usize>(&mut self, lens: [usize; N]) -> Result<[&mut [T]; N]> {
        Ok(self.lend(lens, 0, 0)?.arrays)
    }

    pub(super) fn lend<const N: usize>(
        &mut self,
        lens: [usize; N],
        doubles: usize,
        indices: usize,
    ) -> Result<Loan<'_, T, N>> {
        let padded = |len: usize| len.checked_next_multiple_of(line::<T>()).unwrap_or(usize::MAX);
        let total = lens.into_iter().map(padded).fold(line::<T>(), usize::saturating_add);
        let elements = grow(&mut self.elements, total)?;
        let past_line = elements.as_ptr().addr() / size_of::<T>() % line::<T>();
        let mut rest = &mut elements[line::<T>() - past_line..];
        Ok(Loan {
            arrays: lens.map(|len| &mut rest.split_off_mut(..padded(len)).expect("counted")[..len]),
            doubles: grow(&mut self.doubles, doubles)?,
            indices: grow(&mut self.indices, indices)?,
        })
    }
}

fn grow<U: Copy + Default>(buffer: &mut Vec<U>, len: usize) -> Result<&mut [U]> {
    if buffer.len() < len {
        buffer.try_reserve_exact(len - buffer.len()).map_err(|_| {
            let bytes = len.saturating_mul(size_of::<U>());
            error!(OutOfMemory, "could not allocate {bytes} bytes of workspace")
        })?;
        buffer.resize(len, U::default());
    }
    Ok(&mut buffer[..len])
}

impl<T> fmt::Debug for Workspace<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Workspace").field("elements", &self.elements.len()).finish_non_exhaustive()
    }
}
