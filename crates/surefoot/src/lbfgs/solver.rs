//! The solver on slices.

use std::marker::PhantomData;
use std::path::Path;
use std::sync::Arc;

use surefoot_kernels::cpu::cpu;
use surefoot_kernels::ensure;
use surefoot_kernels::vector::Real;

use super::driver::Driver;
use super::history::pairs_of;
use super::host::{elements, elements_mut, vector};
use super::inverse_hessian::Form;
use super::options::{Lbfgs, Reason};
use super::persist::Snapshot;
use crate::{Attachments, Checkpoint, Result, checkpoint};

const KIND: &str = "lbfgs";

/// One minimisation, in `f32` or `f64`. It asks for a point, and is told the value and gradient.
///
/// ```
/// use surefoot::lbfgs::{Lbfgs, Reason, Solver};
///
/// // (x − 3)² + (y − 0.1)² + |x| + |y|
/// let mut solver = Solver::new(Lbfgs::new(), &[1.0_f64, 1.0])?.with_l1(&[1.0])?;
/// while let Some(&[x, y]) = solver.ask() {
///     let (dx, dy) = (x - 3.0, y - 0.1);
///     solver.tell(dx * dx + dy * dy, &[2.0 * dx, 2.0 * dy])?;
/// }
/// assert_eq!(solver.reason(), Some(Reason::GradientTolerance));
/// assert!((solver.x()[0] - 2.5).abs() < 1e-5 && solver.x()[1] == 0.0);
/// # Ok::<(), surefoot::Error>(())
/// ```
#[derive(Debug)]
pub struct Solver<T> {
    pub(super) driver: Driver,
    element: PhantomData<T>,
}

impl<T: Real> Solver<T> {
    /// A run from `start`, which must be finite.
    pub fn new(options: Lbfgs, start: &[T]) -> Result<Self> {
        Driver::new(options, vector(start)?).map(Self::driven_by)
    }

    pub(super) fn driven_by(driver: Driver) -> Self {
        Self { driver, element: PhantomData }
    }

    /// Keeps every point that is asked for within bounds, starting with the start.
    ///
    /// Each slice has one number per variable, or one for all. Infinities mean no bound.
    pub fn with_bounds(mut self, lower: &[T], upper: &[T]) -> Result<Self> {
        let limits = Arc::clone(&self.driver.limits);
        self.driver.set_limits(&widened(lower), &widened(upper), &limits.l1.0)?;
        Ok(self)
    }

    /// Adds `Σ weights[i] |x[i]|` to the objective. Leave it out of what you tell the solver.
    ///
    /// There is one weight per variable, or one for all. Variables that it drives to 0 are exactly 0.
    pub fn with_l1(mut self, weights: &[T]) -> Result<Self> {
        let limits = Arc::clone(&self.driver.limits);
        self.driver.set_limits(&limits.lower.0, &limits.upper.0, &widened(weights))?;
        Ok(self)
    }

    /// The point to evaluate, or `None` once the run has ended. Asking changes nothing.
    pub fn ask(&self) -> Option<&[T]> {
        self.reason().is_none().then(|| elements(self.driver.ask()))
    }

    /// Takes the value and the gradient at the point that was asked for.
    ///
    /// If they are not finite the solver backs off, except at the start, where that is an error of
    /// kind [`NonFinite`](crate::ErrorKind::NonFinite). Refused input changes nothing.
    pub fn tell(&mut self, value: T, gradient: &[T]) -> Result<()> {
        self.driver.tell(value.to_double(), vector(gradient)?)
    }

    /// Runs to the end. `objective(x, gradient)` overwrites the gradient and returns the value.
    pub fn minimize(&mut self, mut objective: impl FnMut(&[T], &mut [T]) -> T) -> Result<Reason> {
        loop {
            if let Some(reason) = self.reason() {
                return Ok(reason);
            }
            let trial = &mut self.driver.trial;
            let value = objective(elements(&trial.x), elements_mut(&mut trial.gradient));
            self.driver.absorb(value.to_double())?;
        }
    }

    /// Goes on from [`x`](Self::x) with new options, for instance after a limit was reached.
    ///
    /// The pairs, bounds and penalty stay, and the counts start from 0. The first point asked for
    /// is `x` again, so the objective may have changed.
    ///
    /// ```
    /// use surefoot::lbfgs::{Lbfgs, Reason, Solver};
    ///
    /// let cosh = |x: &[f64], gradient: &mut [f64]| {
    ///     gradient[0] = x[0].sinh();
    ///     x[0].cosh()
    /// };
    /// let mut solver = Solver::new(Lbfgs::new().max_iterations(2), &[5.5])?;
    /// assert_eq!(solver.minimize(cosh)?, Reason::IterationLimit);
    /// solver.restart(Lbfgs::new())?;
    /// assert!(solver.minimize(cosh)?.converged());
    /// # Ok::<(), surefoot::Error>(())
    /// ```
    pub fn restart(&mut self, options: Lbfgs) -> Result<()> {
        let start = self.x().to_vec();
        self.driver.restart(options, vector(&start)?)
    }

    /// Why the run ended, if it has.
    pub fn reason(&self) -> Option<Reason> {
        self.driver.reason()
    }

    /// The last accepted point, which at first is the start.
    pub fn x(&self) -> &[T] {
        elements(self.driver.x())
    }

    /// The value at [`x`](Self::x), with the penalty. `None` before the first evaluation.
    pub fn value(&self) -> Option<T> {
        self.driver.evaluation().map(|(value, _)| T::from_double(value))
    }

    /// The gradient at [`x`](Self::x), as it was told. `None` before the first evaluation.
    pub fn gradient(&self) -> Option<&[T]> {
        self.driver.evaluation().map(|(_, gradient)| elements(gradient))
    }

    /// The number of accepted steps.
    pub fn iterations(&self) -> u64 {
        self.driver.counts().0
    }

    /// The number of evaluations.
    pub fn evaluations(&self) -> u64 {
        self.driver.counts().1
    }

    /// The pairs `(s, y)`, oldest first. [`direction`](super::direction()) applies their estimate of
    /// the inverse Hessian.
    pub fn pairs(&self) -> impl ExactSizeIterator<Item = (&[T], &[T])> {
        pairs_of(&self.driver.estimate.ring)
    }

    /// The product of the dense inverse Hessian with a vector, if the run has one: under
    /// [`Method::SsBroyden`](super::Method::SsBroyden), or once it has measured the Hessian.
    pub fn dense_product(&self, vector: &[f64]) -> Result<Option<Vec<f64>>> {
        let (len, variables) = (vector.len(), self.x().len());
        ensure!(len == variables, InvalidInput, "the vector has {len} elements, not {variables}");
        let Form::Dense(broyden) = &self.driver.estimate.form else { return Ok(None) };
        Ok(Some(broyden.multiply(vector)))
    }

    /// Whether a run with [rough gradients](Lbfgs::rough_gradients) now wants better ones.
    #[doc(hidden)]
    pub fn is_checking(&self) -> bool {
        self.driver.is_checking()
    }

    /// Writes a checkpoint, even in mid-search. The file is replaced in one step.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(path, Attachments::new())
    }

    /// As [`save`](Self::save), with tensors and metadata of your own in the same file.
    pub fn save_with(&self, path: impl AsRef<Path>, attachments: Attachments<'_>) -> Result<()> {
        let (snapshot, tensors) = self.driver.export()?;
        checkpoint::write(path.as_ref(), KIND, &snapshot, tensors, &attachments)
    }

    /// The solver that was saved, with its options and bounds. It asks for the same points as one
    /// that never stopped.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_checkpoint(&Checkpoint::open(path)?)
    }

    /// As [`load`](Self::load), from a checkpoint that is open.
    pub fn from_checkpoint(checkpoint: &Checkpoint) -> Result<Self> {
        let snapshot: Snapshot = checkpoint.contents(KIND)?;
        // So that a small file cannot ask for a great deal of memory.
        for (name, len) in snapshot.lengths() {
            if checkpoint.describe_own(name)?.1 != [len] {
                return Err(checkpoint.damaged(format_args!("{name:?} is not of length {len}")));
            }
        }
        let driver = Driver::import(snapshot, (cpu(), T::DTYPE), &|name, out| {
            checkpoint.read_own(name, out)
        })?;
        Ok(Self::driven_by(driver))
    }
}

pub(super) fn widened<T: Real>(numbers: &[T]) -> Vec<f64> {
    numbers.iter().map(|number| number.to_double()).collect()
}
