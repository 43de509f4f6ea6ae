//! The search direction on its own, on slices.

use std::marker::PhantomData;

use surefoot_kernels::cpu::cpu;
use surefoot_kernels::vector::Real;
use surefoot_kernels::vectors::Space;

use super::compact;
use super::host::{elements, vector};
use super::ring::Ring;
use crate::{Result, Tensor};

/// Writes the L-BFGS direction for a gradient and pairs `(s, y)`, oldest first, that you keep.
///
/// Pairs whose curvature `s·y` is not positive are left out, so the direction descends. With no
/// pairs it is `−gradient`. Each call multiplies all pairs with each other; in a loop, a [`History`]
/// does less work.
///
/// ```
/// let mut direction = [0.0; 2];
/// surefoot::lbfgs::direction(&mut direction, &[1.0, 0.0], &[(&[1.0, 0.0], &[2.0, 0.0])])?;
/// assert_eq!(direction, [-0.5, 0.0]);
/// # Ok::<(), surefoot::Error>(())
/// ```
pub fn direction<T: Real>(out: &mut [T], gradient: &[T], pairs: &[(&[T], &[T])]) -> Result<()> {
    let pairs = pairs.iter().map(|(s, y)| Ok([vector(s)?, vector(y)?]));
    let out = Tensor::from_mut_slice(&[out.len()], out)?;
    compact::direction(vector(gradient)?, &pairs.collect::<Result<Vec<_>>>()?, out)
}

/// The last few steps `s` and changes of gradient `y`, in `f32` or `f64`: an estimate `H` of the
/// inverse Hessian, which starts from `s·y / y·y` of the newest pair.
///
/// A direction takes two passes over the pairs. Once the history is full, nothing is allocated.
///
/// ```
/// let mut history = surefoot::lbfgs::History::new(2, 10)?;
/// assert!(history.push(&[1.0_f32, 0.0], &[2.0, 0.0])?);
///
/// let mut direction = [0.0; 2];
/// history.direction(&mut direction, &[1.0, 0.0])?;
/// assert_eq!(direction, [-0.5, 0.0]);
/// # Ok::<(), surefoot::Error>(())
/// ```
#[derive(Debug)]
pub struct History<T> {
    space: Space,
    ring: Ring,
    element: PhantomData<T>,
}

impl<T: Real> History<T> {
    /// An empty history that keeps up to `size` pairs.
    pub fn new(variables: usize, size: usize) -> Result<Self> {
        let space = Space::new(cpu(), T::DTYPE, variables)?;
        Ok(Self { space, ring: Ring::new(size)?, element: PhantomData })
    }

    /// Keeps a pair, in place of the oldest if need be, and returns `true`. A pair is refused unless
    /// it is finite and `s·y` is positive relative to `|s||y|`.
    pub fn push(&mut self, s: &[T], y: &[T]) -> Result<bool> {
        self.ring.push(&mut self.space, [vector(s)?, vector(y)?])
    }

    /// Writes `−H gradient`, which is `−gradient` when there are no pairs.
    pub fn direction(&mut self, out: &mut [T], gradient: &[T]) -> Result<()> {
        let out = Tensor::from_mut_slice(&[out.len()], out)?;
        self.ring.direction(&mut self.space, vector(gradient)?, out)
    }

    /// The pairs `(s, y)`, oldest first.
    pub fn pairs(&self) -> impl ExactSizeIterator<Item = (&[T], &[T])> {
        pairs_of(&self.ring)
    }

    /// Forgets every pair.
    pub fn clear(&mut self) {
        self.ring.clear();
    }
}

pub(super) fn pairs_of<T: Real>(ring: &Ring) -> impl ExactSizeIterator<Item = (&[T], &[T])> {
    ring.recent().map(|pair| pair.each_ref().map(elements).into())
}
