//! Decides which calls hold scratch together, and which operations share a launch.

use std::cmp::Reverse;
use std::ops::Range;

use super::host::HostJob;
use super::{FIRST_TENSOR, Op, Program, SCRATCH};
use crate::device::JobCalls;
use crate::view::View;

/// Calls run together until their scratch adds up to this. Later ones wait and reuse it, so
/// scratch does not grow with the number of layers.
const WAVE_BYTES: usize = 256 << 20;

/// A program, with all the calls of it in one run.
pub(super) struct ProgramCalls {
    pub key: u64,
    /// Its device's position in the runner.
    pub device: usize,
    pub tensors: Vec<View>,
    pub program: Program,
    /// For each call in turn, the addresses of its arguments.
    pub addresses: Vec<usize>,
    /// Where its calls' outputs start among those of the run.
    pub first_output: usize,
}

impl ProgramCalls {
    pub fn arguments(&self) -> usize {
        FIRST_TENSOR + self.tensors.len()
    }

    pub fn calls(&self) -> usize {
        self.addresses.len() / self.arguments()
    }

    /// How many of its calls' statuses, among the outputs of the run, are not 0.
    pub fn failures(&self, outputs: &[f64]) -> usize {
        let Program { outputs: each, statuses, .. } = &self.program;
        let places = statuses.iter().cloned().flatten();
        let places = places.flat_map(|at| (0..self.calls()).map(move |call| call * each + at));
        places.filter(|at| outputs[self.first_output + at] != 0.0).count()
    }
}

/// Some calls of one program, and how far through it they are.
pub(super) struct Part {
    shared: usize,
    calls: Range<usize>,
    wave: usize,
    next_op: usize,
}

/// Adds the parts of one device's programs, and makes each call's scratch address its offset.
/// Returns the bytes of scratch.
pub(super) fn cut_into_waves(
    programs: &mut [ProgramCalls],
    device: usize,
    parts: &mut Vec<Part>,
) -> usize {
    let (mut wave, mut used, mut most) = (parts.last().map_or(0, |part| part.wave + 1), 0, 0);
    // Those that wait for each other come last and in one wave, so that nothing reuses their scratch.
    let last_round = programs.iter().map(|shared| shared.program.round).max().unwrap_or(0);
    for (waits, round) in (0..=last_round).map(|round| (false, round)).chain([(true, 0)]) {
        if round > 0 {
            (wave, used) = (wave + 1, 0);
        }
        let mut can_cut = true;
        for (number, shared) in programs.iter_mut().enumerate() {
            let own_waits = shared.program.all_reduces().next().is_some();
            assert!(!own_waits || shared.program.round == 0);
            if (shared.device, own_waits, shared.program.round) != (device, waits, round) {
                continue;
            }
            let (bytes, arguments) = (shared.program.scratch_bytes, shared.arguments());
            for (index, call) in shared.addresses.chunks_exact_mut(arguments).enumerate() {
                if can_cut && bytes > 0 && used + bytes > WAVE_BYTES {
                    (wave, used) = (wave + 1, 0);
                }
                can_cut = !waits;
                call[SCRATCH] = used;
                used = used.saturating_add(bytes);
                most = most.max(used);
                match parts.last_mut() {
                    Some(part) if (part.shared, part.wave) == (number, wave) => part.calls.end += 1,
                    _ => parts.push(Part {
                        shared: number,
                        calls: index..index + 1,
                        wave,
                        next_op: 0,
                    }),
                }
            }
        }
    }
    most
}

/// One thing that a run does.
pub(super) enum Phase<'a> {
    /// Jobs like this operation, on the device with this position.
    Jobs(&'a Op, usize, Range<usize>),
    /// Each call's all-reduce with this number.
    AllReduce(usize),
}

/// Orders all the work. Each phase of jobs is a range of `jobs`.
pub(super) fn phases<'a>(
    programs: &'a [ProgramCalls],
    parts: &mut [Part],
    jobs: &mut Vec<JobCalls<'a>>,
) -> Vec<Phase<'a>> {
    let next = |part: &Part| programs[part.shared].program.ops.get(part.next_op);
    let is_work = |op: &&Op| !matches!(op, Op::AllReduce(_));
    let mut phases = Vec::new();
    for round in 0.. {
        for wave in parts.chunk_by_mut(|a, b| a.wave == b.wave) {
            // The next operation of the first unfinished part, and of all that are about to do the same.
            while let Some(lead) = wave.iter().find_map(|part| next(part).filter(is_work)) {
                let first = jobs.len();
                for part in wave.iter_mut() {
                    let Some(op) = next(part).filter(|op| op.shares_launch_with(lead)) else {
                        continue;
                    };
                    let (shared, Range { start, end }) =
                        (&programs[part.shared], part.calls.clone());
                    let addresses =
                        &shared.addresses[start * shared.arguments()..end * shared.arguments()];
                    jobs.push((op.job(), addresses.chunks_exact(shared.arguments())));
                    part.next_op += 1;
                }
                if let Op::Host(_) = lead {
                    // The largest first, so that the threads finish together.
                    let size = |job: &JobCalls<'_>| job.0.downcast_ref().map(HostJob::elements);
                    jobs[first..].sort_unstable_by_key(|job| Reverse(size(job)));
                }
                phases.push(Phase::Jobs(lead, programs[wave[0].shared].device, first..jobs.len()));
            }
        }
        let waiting = parts.iter_mut().filter(|part| next(part).is_some());
        if waiting.map(|part| part.next_op += 1).count() == 0 {
            break;
        }
        phases.push(Phase::AllReduce(round));
    }
    phases
}
