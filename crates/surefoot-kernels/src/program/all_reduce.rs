//! Sums that reach beyond one call: over the calls of a run, or over the shards of a tensor.
//!
//! The first all-reduce of every call in a run is done together, then every second one, and so on.
//! Each round takes one read-back per device.

use std::ops::Range;

use super::{OUTPUTS, Op, Operand, Program, SUM_LEN, View};
use crate::binned::{BinnedSum, StoredSum, Terms};
use crate::{Result, error};

/// Who else adds to a sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Over {
    /// The other calls of the run. They all hold their scratch at once.
    Calls,
    /// The processes that the [`Transport`] knows by this number.
    Peers(usize),
}

/// How a [`Transport`] combines numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// The largest. None is negative.
    Max,
}

/// Replaces numbers with their reductions over a set of peers, the same on each of them.
pub type Transport<'a> = dyn FnMut(usize, Reduction, &mut [f64]) -> Result<()> + 'a;

/// Some of a program's outputs, and who else adds to them.
#[derive(Clone, Debug)]
pub(super) struct AllReduce {
    over: Over,
    /// What they are sums of, unless they are plain numbers.
    terms: Option<Terms>,
    pub outputs: Range<usize>,
}

impl Program {
    /// Replaces [output sums](Self::output_sum), made one after another, with their totals. These
    /// have the bits of one sweep over all the elements.
    pub fn all_reduce(&mut self, sums: &[Operand], terms: Terms, over: Over) {
        let mut ranges = sums.iter().map(|sum| match sum {
            Operand::Sum(view) if view.len() == SUM_LEN => self.among_outputs(view),
            _ => panic!("it is no sum"),
        });
        let first = ranges.next().expect("there is a sum");
        let outputs = ranges.fold(first, |all, next| {
            assert_eq!(all.end, next.start, "the sums are not neighbours");
            all.start..next.end
        });
        self.ops.push(Op::AllReduce(AllReduce { over, terms: Some(terms), outputs }));
    }

    /// Replaces an [output](Self::output) with its sum over peers, in the transport's own order.
    pub fn all_reduce_numbers(&mut self, numbers: &View, peers: usize) {
        let outputs = self.among_outputs(numbers);
        self.ops.push(Op::AllReduce(AllReduce { over: Over::Peers(peers), terms: None, outputs }));
    }

    pub(super) fn among_outputs(&self, view: &View) -> Range<usize> {
        self.check_access(&[(view, true)]);
        assert!(view.argument as usize == OUTPUTS && view.is_dense());
        let first = view.region.address / size_of::<f64>();
        first..first + view.len()
    }

    pub(super) fn all_reduces(&self) -> impl Iterator<Item = &AllReduce> {
        self.ops.iter().filter_map(|op| op.job().downcast_ref())
    }
}

/// Does one round. Its ranges count among the `outputs` of the run, and are in the order of the
/// calls, which is the same on every process.
pub(super) fn run(
    round: impl Iterator<Item = AllReduce> + Clone,
    outputs: &mut [f64],
    mut transport: Option<&mut Transport<'_>>,
) -> Result<()> {
    let mut done = None;
    while let Some(over) = round.clone().map(|it| it.over).filter(|&it| Some(it) > done).min() {
        done = Some(over);
        let members = round.clone().filter(move |it| it.over == over);
        let sums = members.clone().flat_map(|AllReduce { terms, outputs, .. }| {
            terms
                .into_iter()
                .flat_map(move |terms| outputs.clone().step_by(SUM_LEN).map(move |at| (terms, at)))
        });
        let Over::Peers(peers) = over else {
            let each = sums.clone().map(|(terms, at)| BinnedSum::load(terms, stored(outputs, at)));
            let total = each.reduce(BinnedSum::merged).expect("calls add up only sums").store();
            sums.for_each(|(_, at)| *stored(outputs, at) = total);
            continue;
        };

        let transport = transport.as_deref_mut();
        let transport = transport.ok_or_else(|| error!(InvalidInput, "a shard has no peers"))?;
        // Bins can be added once every process has the same ones, which the largest term decides.
        let mut numbers = Vec::from_iter(sums.clone().map(|(_, at)| stored(outputs, at)[1]));
        if !numbers.is_empty() {
            transport(peers, Reduction::Max, &mut numbers)?;
        }
        for ((terms, at), &largest) in sums.clone().zip(&numbers) {
            let mut sum = BinnedSum::load(terms, stored(outputs, at));
            sum.make_room_for(largest);
            *stored(outputs, at) = sum.store();
        }
        let added = members.flat_map(|AllReduce { terms, outputs, .. }| {
            outputs.clone().filter(move |at| terms.is_none() || (at - outputs.start) % SUM_LEN >= 2)
        });
        numbers = added.clone().map(|at| outputs[at]).collect();
        transport(peers, Reduction::Sum, &mut numbers)?;
        added.zip(numbers).for_each(|(at, total)| outputs[at] = total);
        for (terms, at) in sums {
            *stored(outputs, at) = BinnedSum::load(terms, stored(outputs, at)).store();
        }
    }
    Ok(())
}

fn stored(outputs: &mut [f64], at: usize) -> &mut StoredSum {
    outputs[at..].first_chunk_mut().expect("a whole sum")
}
