//! A step that takes each parameter as soon as its gradient is complete.

use std::collections::HashSet;
use std::mem::take;

use surefoot_kernels::{Result, error};

use super::Optimizer;
use crate::engine::{Action, Parts, check_parts};
use crate::{Param, Report};

/// A step that has begun. It gives the bits of [`Optimizer::step`], without needing all gradients at
/// once. Dropping it ends the step too.
///
/// ```
/// use surefoot::{AdamW, Optimizer, Param};
///
/// let mut optimizer = Optimizer::new(AdamW::new())?;
/// let (mut first, mut last) = ([1.0_f32; 4], [1.0_f32; 4]);
/// let mut step = optimizer.in_backward()?;
/// for (name, weight) in [("last", &mut last), ("first", &mut first)] {
///     let grad = [0.5_f32; 4];
///     step.apply([Param::new(name, &[4], weight, &grad)])?;
/// }
/// assert!(step.finish().nonfinite().is_empty());
/// # Ok::<(), surefoot::Error>(())
/// ```
#[derive(Debug)]
pub struct InBackward<'a> {
    optimizer: &'a mut Optimizer,
    parts: Parts,
    moved: HashSet<String>,
}

impl Optimizer {
    /// Begins a step that takes its parameters a few at a time, so that each gradient can be freed
    /// before the next is computed. K-FAC is refused, and so is a guard that clips or skips.
    pub fn in_backward(&mut self) -> Result<InBackward<'_>> {
        self.settle()?;
        check_parts(self.groups.iter().map(|group| &group.algorithm), self.guard.as_ref())?;
        Ok(InBackward { optimizer: self, parts: Parts::default(), moved: HashSet::new() })
    }
}

impl InBackward<'_> {
    /// Updates all of these weights or none. Those of earlier calls stay updated in either case.
    pub fn apply<'p>(&mut self, params: impl IntoIterator<Item = Param<'p>>) -> Result<()> {
        let params = Vec::from_iter(params);
        let names = Vec::from_iter(params.iter().map(|param| param.name.to_string()));
        if let Some(name) = names.iter().find(|name| self.moved.contains(*name)) {
            return Err(
                error!(InvalidInput, "it has already moved in this step").in_parameter(name)
            );
        }
        self.optimizer.with_plan(params, Action::Step, None, |engine, plan, request| {
            engine.run_part(&mut self.parts, plan, request)
        })?;
        self.moved.extend(names);
        Ok(())
    }

    /// Ends the step, and reports on all of it.
    pub fn finish(mut self) -> Report {
        self.end()
    }

    fn end(&mut self) -> Report {
        self.moved.clear();
        let Optimizer { engine, guard, .. } = self.optimizer;
        let report = engine.finish_parts(take(&mut self.parts), guard.as_mut());
        self.optimizer.conclude(Action::Step, report)
    }
}

impl Drop for InBackward<'_> {
    fn drop(&mut self) {
        if !self.moved.is_empty() {
            self.end();
        }
    }
}
