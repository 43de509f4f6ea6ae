//! Many independent problems, in lockstep.

use std::sync::Arc;

use surefoot_kernels::vector::Real;
use surefoot_kernels::{ensure, error, pool, settings};

use super::driver::Driver;
use super::host::vector;
use super::limits::Limits;
use super::options::Lbfgs;
use super::solver::{Solver, widened};
use crate::{Error, ErrorKind, Result};

/// Problems with fewer variables in all are not worth a thread.
const TASK_VARIABLES: usize = 128;

/// Minimisations of the same size that share each call of the objective. Each has the bits that it
/// would have alone, and one that fails leaves the others as they are.
///
/// ```
/// use surefoot::lbfgs::{Batch, Lbfgs};
///
/// // Problem `row` is (x − row)², within [0, 1.5].
/// let mut batch = Batch::new(Lbfgs::new(), 1, &[0.5_f64; 3])?.with_bounds(&[0.0], &[1.5])?;
/// batch.minimize(|points, rows, values, gradients| {
///     for (at, &row) in rows.iter().enumerate() {
///         let gap = points[at] - row as f64;
///         (values[at], gradients[at]) = (gap * gap, 2.0 * gap);
///     }
/// })?;
/// for (solver, minimum) in batch.solvers().iter().zip([0.0, 1.0, 1.5]) {
///     assert!(solver.reason().unwrap().converged() && (solver.x()[0] - minimum).abs() < 1e-9);
/// }
/// # Ok::<(), surefoot::Error>(())
/// ```
#[derive(Debug)]
pub struct Batch<T> {
    solvers: Vec<Solver<T>>,
    variables: usize,
    /// The problems that are still running, and their points one after another.
    rows: Vec<usize>,
    points: Vec<T>,
}

impl<T: Real> Batch<T> {
    /// One problem for each run of `variables` numbers in `starts`. A problem whose start, or first
    /// value or gradient, is not finite ends at once with [`Reason::NonFinite`](super::Reason).
    pub fn new(options: Lbfgs, variables: usize, starts: &[T]) -> Result<Self> {
        options.check()?;
        let len = starts.len();
        let is_whole = variables > 0 && len.is_multiple_of(variables);
        ensure!(is_whole, InvalidInput, "{len} numbers are not starts of {variables} variables");
        let solvers =
            starts.chunks(variables).map(|start| match Solver::new(options.clone(), start) {
                Err(error) if error.kind() == ErrorKind::NonFinite => {
                    Driver::abandoned(options.clone(), vector(start)?).map(Solver::driven_by)
                }
                solver => solver,
            });
        let solvers = solvers.collect::<Result<_>>()?;
        let mut batch = Self { solvers, variables, rows: Vec::new(), points: Vec::new() };
        batch.collect_points();
        Ok(batch)
    }

    /// Keeps every point within bounds. Each slice has one number for all, one per variable, or one
    /// per variable of every problem.
    pub fn with_bounds(mut self, lower: &[T], upper: &[T]) -> Result<Self> {
        let (variables, total) = (self.variables, self.variables * self.solvers.len());
        for len in [lower.len(), upper.len()] {
            let fits = [1, variables, total].contains(&len);
            ensure!(fits, InvalidInput, "{len} bounds for problems of {variables} variables");
        }
        let is_shared = lower.len().max(upper.len()) <= variables;
        let mut limits = None;
        for (row, Solver { driver, .. }) in self.solvers.iter_mut().enumerate() {
            if !is_shared || limits.is_none() {
                let own = |all: &[T]| widened(all.chunks(variables).nth(row).unwrap_or(all));
                let own = Limits::new(driver.space.extent(), &own(lower), &own(upper), &[0.0]);
                limits = Some(Arc::new(own.map_err(|cause| about(row, &cause))?));
            }
            if let (None, Some(limits)) = (driver.reason(), &limits) {
                driver.confine(Arc::clone(limits))?;
            }
        }
        self.collect_points();
        Ok(self)
    }

    /// The points to evaluate, one after another, and the problems that they belong to. `None` once
    /// all have ended.
    pub fn ask(&self) -> Option<(&[T], &[usize])> {
        (!self.rows.is_empty()).then_some((&self.points, &self.rows))
    }

    /// Takes a value and a gradient for each point that was asked for.
    pub fn tell(&mut self, values: &[T], gradients: &[T]) -> Result<()> {
        let (found, wanted) =
            ((values.len(), gradients.len()), (self.rows.len(), self.points.len()));
        ensure!(
            found == wanted,
            InvalidInput,
            "the values and gradients have {found:?} elements, not {wanted:?}"
        );
        let running = self.solvers.iter_mut().filter(|solver| solver.reason().is_none());
        let evaluations = values.iter().zip(gradients.chunks(self.variables));
        let mut tasks: Vec<_> = running.zip(evaluations).map(|task| (task, Ok(()))).collect();
        // One run of problems for each thread, which then tends to find them in its own cache.
        let share = self.rows.len().div_ceil(settings::num_threads());
        pool::for_each(
            tasks.chunks_mut(share.max(TASK_VARIABLES.div_ceil(self.variables))),
            |tasks| {
                for ((solver, (value, gradient)), outcome) in tasks {
                    match solver.tell(**value, gradient) {
                        Err(error) if error.kind() == ErrorKind::NonFinite => {
                            solver.driver.abandon()
                        }
                        told => *outcome = told,
                    }
                }
            },
        );
        let outcome = tasks.into_iter().try_for_each(|(_, outcome)| outcome);
        self.collect_points();
        outcome
    }

    /// Runs all to their ends. `objective(points, rows, values, gradients)` overwrites the last two.
    pub fn minimize(
        &mut self,
        mut objective: impl FnMut(&[T], &[usize], &mut [T], &mut [T]),
    ) -> Result<()> {
        let (mut values, mut gradients) = (Vec::new(), Vec::new());
        while let Some((points, rows)) = self.ask() {
            values.resize(rows.len(), T::default());
            gradients.resize(points.len(), T::default());
            objective(points, rows, &mut values, &mut gradients);
            self.tell(&values, &gradients)?;
        }
        Ok(())
    }

    /// Each problem's solver, with its point, value, counts and reason.
    pub fn solvers(&self) -> &[Solver<T>] {
        &self.solvers
    }

    fn collect_points(&mut self) {
        self.rows.clear();
        self.points.clear();
        for (row, solver) in self.solvers.iter().enumerate() {
            if let Some(point) = solver.ask() {
                self.rows.push(row);
                self.points.extend_from_slice(point);
            }
        }
    }
}

fn about(row: usize, cause: &Error) -> Error {
    error!(InvalidInput, "problem {row}: {cause}")
}
