//! Sums that reach beyond one program: over the tensors of a step, or over the shards of a tensor.
//!
//! The first meeting of every program in a run is held together, then every second one, and so on.
//! Each takes one read-back per device, and one collective per set of peers.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Op, Program, UNPLACED_OUTPUTS, View};
use crate::Result;

/// Replaces numbers with their sums over a set of processes, the same on each of them.
pub type SumOverPeers<'a> = &'a mut dyn FnMut(usize, &mut [f64]) -> Result<()>;

/// Some of a program's outputs, and who else adds to them.
pub(super) struct Meeting {
    /// Without peers, it is the other programs of the run.
    peers: Option<usize>,
    outputs: Range<usize>,
}

impl Meeting {
    /// With its range counted in a run where this many outputs come before its program's.
    pub fn after(&self, earlier: usize) -> Self {
        Self {
            peers: self.peers,
            outputs: earlier + self.outputs.start..earlier + self.outputs.end,
        }
    }
}

impl Program<'_> {
    /// Replaces a one-element [`output`](Self::output) with its sum over all the programs of the
    /// run that call this. Their order changes no bit. They all hold their scratch at once.
    pub fn sum_over_tensors(&mut self, number: &View) {
        assert_eq!(number.len(), 1);
        self.meet(None, number);
    }

    /// Replaces an [`output`](Self::output) with its sum over the processes that the caller of
    /// [`run_with_peers`](super::Prepared::run_with_peers) knows as `peers`.
    pub fn sum_over_shards(&mut self, numbers: &View, peers: usize) {
        self.meet(Some(peers), numbers);
    }

    fn meet(&mut self, peers: Option<usize>, numbers: &View) {
        self.check_access(&[(numbers, true)]);
        assert!(numbers.region.address >= UNPLACED_OUTPUTS && numbers.is_dense());
        let first = (numbers.region.address - UNPLACED_OUTPUTS) / size_of::<f64>();
        self.ops.push(Op::Meeting(Meeting { peers, outputs: first..first + numbers.len() }));
        self.meets = true;
    }
}

/// Holds meetings whose ranges count among the `outputs` of the whole run.
pub(super) fn hold(meetings: &[Meeting], outputs: &mut [f64], sum: SumOverPeers<'_>) -> Result<()> {
    let mut positions = BTreeMap::<_, Vec<usize>>::new();
    for Meeting { peers, outputs } in meetings {
        positions.entry(*peers).or_default().extend(outputs.clone());
    }
    for (peers, mut positions) in positions {
        // Into the order of the programs, whichever devices they are on.
        positions.sort_unstable();
        let mut values: Vec<f64> = positions.iter().map(|&position| outputs[position]).collect();
        match peers {
            Some(peers) => sum(peers, &mut values)?,
            None => {
                values.sort_unstable_by(f64::total_cmp);
                let total = values.iter().sum();
                values.fill(total);
            }
        }
        positions.into_iter().zip(values).for_each(|(position, value)| outputs[position] = value);
    }
    Ok(())
}
