//! Prodigy's first pass: two sums over all of its parameters, on every process, before any moves.

use std::collections::HashSet;
use std::mem::take;

use surefoot_kernels::Result;
use surefoot_kernels::binned::{BinnedSum, StoredSum, Terms};
use surefoot_kernels::classes::recycle;
use surefoot_kernels::program::Runner;

use super::apply::Shared;
use super::plan::{StepPlan, lend_each};
use crate::estimate::Estimate;

/// The processes that have one estimate between them. Each must take every step.
pub struct Ranks<'a> {
    /// Gives the numbers of all of them, one after another.
    pub all_gather: &'a mut dyn FnMut(&[f64]) -> Result<Vec<f64>>,
    /// The parameters whose elements another process adds to the sums.
    pub repeated: &'a HashSet<String>,
}

/// The estimate before and after a step. A rehearsal only gets the memory for this.
pub(super) fn renew(
    plan: &mut StepPlan<'_>,
    runner: &mut Runner,
    mut shared: Shared,
    mut ranks: Option<&mut Ranks<'_>>,
    is_rehearsal: bool,
) -> Result<[Estimate; 2]> {
    let StepPlan { classes, params, tensors, lent, idle_estimate, .. } = plan;
    let (mut options, mut newest) = (None, *idle_estimate);
    for class in classes.iter() {
        let Some(own) = class.applied.as_prodigy() else { continue };
        options.get_or_insert(own).check_shared(own)?;
        newest = newest.newer(Estimate::read(&class.counters));
    }
    if let Some(ranks) = &mut ranks {
        let all = (ranks.all_gather)(&newest.numbers())?;
        newest = all
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(Estimate::from_numbers)
            .fold(newest, Estimate::newer);
    }

    let mut totals = [BinnedSum::new(Terms::Values); 2];
    let old = options.map_or(newest, |options| options.starting_from(newest));
    if options.is_some() {
        shared.estimates = [old; 2];
        let (mut each, mut run, mut calls) = (lend_each(params, tensors, lent), runner.start(), 0);
        for (param, tensors) in params.iter().zip(&mut each) {
            let class = &classes[param.class];
            let is_counted = ranks.as_ref().is_none_or(|it| !it.repeated.contains(param.name));
            let Some(own) = class.applied.as_prodigy().filter(|_| is_counted) else { continue };
            run.call(Shared::key(param), take(tensors), |program, views| {
                shared.record(program, (class, param), views, |step| own.record_sums(step));
            });
            calls += 1;
        }
        *lent = recycle(&mut each);
        run.execute_if(|| Ok(!is_rehearsal), None)?;
        if is_rehearsal {
            return Ok([old; 2]);
        }
        (0..calls).for_each(|call| add(&mut totals, runner.outputs(call)));
    }
    if let Some(ranks) = ranks {
        let own = totals.map(|sum| sum.store());
        totals = [BinnedSum::new(Terms::Values); 2];
        add(&mut totals, &(ranks.all_gather)(own.as_flattened())?);
    }
    Ok([old, options.map_or(old, |it| it.next_estimate(old, totals.map(|sum| sum.value())))])
}

/// Takes in any number of pairs of sums.
fn add(totals: &mut [BinnedSum; 2], numbers: &[f64]) {
    let sums: &[StoredSum] = numbers.as_chunks().0;
    for (index, sum) in sums.iter().enumerate() {
        totals[index % 2] = totals[index % 2].merged(BinnedSum::load(Terms::Values, sum));
    }
}
