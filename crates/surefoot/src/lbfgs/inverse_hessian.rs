//! The estimate `H` of the inverse Hessian, in each form that a run can give it.

use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::vectors::{Space, VectorRef};

use super::broyden::Broyden;
use super::host;
use super::ring::Ring;
use crate::Result;
use crate::slices::zeros;

#[derive(Debug)]
pub(super) struct InverseHessian {
    /// Every form keeps the last pairs, since the check of a result reads them.
    pub ring: Ring,
    pub form: Form,
}

#[derive(Debug)]
pub(super) enum Form {
    /// The pairs update a multiple of the identity.
    Pairs,
    /// They update a multiple of this diagonal matrix.
    ScaledPairs(Vec<f64>),
    /// The whole matrix.
    Dense(Box<Broyden>),
}

impl InverseHessian {
    /// Whether a step of 1 along its direction means anything.
    pub fn has_scale(&self) -> bool {
        match &self.form {
            Form::Pairs => !self.ring.is_empty(),
            Form::ScaledPairs(_) => true,
            Form::Dense(broyden) => broyden.has_scale(),
        }
    }

    /// Goes back to the estimate that it started from. Tells whether that is a change.
    pub fn forget(&mut self) -> bool {
        let had_pairs = !self.ring.is_empty();
        self.ring.retire();
        match &mut self.form {
            Form::Dense(broyden) => broyden.forget(),
            _ => had_pairs,
        }
    }

    /// Writes `−H g`, and returns the slope along it.
    pub fn descend(&mut self, space: &mut Space, g: &Buffer, out: &mut Buffer) -> Result<f64> {
        match &mut self.form {
            Form::Pairs => return self.ring.descend(space, g.tensor(), out.tensor_mut()),
            Form::ScaledPairs(diagonal) => two_loop(space, &self.ring, diagonal, g, out)?,
            Form::Dense(broyden) => {
                let direction = broyden.direction(g.tensor())?;
                host::edit(out, |index, _| direction[index]);
            }
        }
        space.dot(g.tensor(), out.tensor())
    }
}

/// Nocedal's recursion, which unlike the compact form takes any matrix to start from.
fn two_loop(
    space: &mut Space,
    ring: &Ring,
    diagonal: &[f64],
    gradient: &Buffer,
    out: &mut Buffer,
) -> Result<()> {
    let add = |space: &mut Space, out: &mut Buffer, factor: f64, vector: &Buffer| {
        let out = VectorRef::from(out.tensor_mut());
        space.pass().combine(out, [(1.0, out), (factor, vector.tensor().into())]).run().map(drop)
    };
    let mut scale = 1.0;
    if let Some(newest) = ring.len().checked_sub(1) {
        let [_, y] = ring.pair(newest);
        space.copy(out.tensor_mut(), y.share())?;
        host::edit(out, |index, y| diagonal[index] * y);
        scale = ring.curvature(newest).sy / space.dot(y, out.tensor())?;
    }

    space.combine(out.tensor_mut(), [(-1.0, gradient.tensor())])?;
    let mut shares = zeros::<f64>(ring.len())?;
    for (index, share) in shares.iter_mut().enumerate().rev() {
        let [s, y] = ring.buffers(index);
        *share = space.dot(s.tensor(), out.tensor())? / ring.curvature(index).sy;
        add(space, out, -*share, y)?;
    }
    host::edit(out, |index, element| scale * diagonal[index] * element);
    for (index, share) in shares.into_iter().enumerate() {
        let [s, y] = ring.buffers(index);
        let excess = space.dot(y.tensor(), out.tensor())? / ring.curvature(index).sy;
        add(space, out, share - excess, s)?;
    }
    Ok(())
}
