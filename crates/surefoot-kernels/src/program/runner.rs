//! Runs many programs together: places their scratch, and batches their like operations.

use std::ops::Range;
use std::sync::Arc;

use super::host::{self, HostJob};
use super::{Op, Program, SCRATCH_ALIGNMENT, UNPLACED_OUTPUTS, UNPLACED_SCRATCH};
use crate::Result;
use crate::device::{Batch, Binding, Device, Launch, Narrowing};
use crate::dtype::Dtype;
use crate::region::Region;
use crate::tensor::Buffer;

/// Programs share a launch until their scratch adds up to this. Later ones wait and reuse it, so
/// scratch does not grow with the number of layers.
const WAVE_BYTES: usize = 256 << 20;

/// Keeps scratch memory from one run to the next.
#[derive(Debug, Default)]
pub struct Runner {
    arenas: Vec<Buffer>,
}

/// What a run gives back.
#[derive(Debug, Default)]
pub struct Outcome {
    /// Every [`Program::output`], in the order of the programs. Fetched with one copy per device.
    pub outputs: Vec<f64>,
    /// The total that host tasks reported.
    pub fallbacks: usize,
}

/// Programs that are compiled and have their memory. Nothing has been written yet.
pub struct Prepared<'a> {
    phases: Vec<Phase<'a>>,
    read_backs: Vec<ReadBack<'a>>,
    outputs: usize,
}

enum Phase<'a> {
    Device(Launch<'a>),
    Host(&'a dyn Device, Vec<&'a HostJob>),
}

struct ReadBack<'a> {
    device: &'a dyn Device,
    address: usize,
    /// Where each program's outputs go among those of all devices.
    targets: Vec<Range<usize>>,
}

impl Runner {
    /// Prepares and runs programs.
    pub fn run(&mut self, mut programs: Vec<Program<'_>>) -> Result<Outcome> {
        self.prepare(&mut programs)?.run()
    }

    /// Does everything that can be refused. Each program can be prepared once.
    pub fn prepare<'a>(&'a mut self, programs: &'a mut [Program<'_>]) -> Result<Prepared<'a>> {
        let mut prepared = Prepared { phases: Vec::new(), read_backs: Vec::new(), outputs: 0 };
        let mut by_device: Vec<(Vec<&mut Program<'_>>, Vec<Range<usize>>)> = Vec::new();
        for program in programs {
            assert!(
                std::mem::replace(&mut program.id, u64::MAX) != u64::MAX,
                "a program runs once"
            );
            let known = by_device
                .iter()
                .position(|(others, _)| Arc::ptr_eq(others[0].device, program.device));
            let group = known.unwrap_or_else(|| {
                by_device.push(Default::default());
                by_device.len() - 1
            });
            by_device[group].1.push(prepared.outputs..prepared.outputs + program.outputs);
            prepared.outputs += program.outputs;
            by_device[group].0.push(program);
        }
        // A GPU only queues its work, so it goes first and the CPU works meanwhile.
        by_device.sort_by_key(|(programs, _)| std::cmp::Reverse(programs[0].device.id()));

        for (mut programs, targets) in by_device {
            let device = programs[0].device;
            let (waves, address) = self.place(device, &mut programs)?;
            let programs: Vec<&Program<'_>> =
                programs.into_iter().map(|program| &*program).collect();
            for wave in waves {
                batch(&**device, &programs[wave], &mut prepared.phases)?;
            }
            if targets.iter().any(|target| !target.is_empty()) {
                prepared.read_backs.push(ReadBack { device: &**device, address, targets });
            }
        }
        Ok(prepared)
    }

    /// Gives scratch and outputs their addresses. Returns the waves, and where the outputs start.
    fn place(
        &mut self,
        device: &Arc<dyn Device>,
        programs: &mut [&mut Program<'_>],
    ) -> Result<(Vec<Range<usize>>, usize)> {
        let output_bytes =
            programs.iter().map(|program| program.outputs * size_of::<f64>()).sum::<usize>();
        let scratch_start = output_bytes.next_multiple_of(SCRATCH_ALIGNMENT);
        let (mut waves, mut offsets) =
            (Vec::<Range<usize>>::new(), Vec::with_capacity(programs.len()));
        let (mut used, mut most) = (0, 0);
        for (index, program) in programs.iter().enumerate() {
            match waves.last_mut() {
                Some(wave)
                    if program.scratch_bytes == 0 || used + program.scratch_bytes <= WAVE_BYTES =>
                {
                    wave.end += 1
                }
                _ => {
                    waves.push(index..index + 1);
                    used = 0;
                }
            }
            offsets.push(scratch_start + used);
            used += program.scratch_bytes;
            most = most.max(used);
        }
        if scratch_start + most == 0 {
            return Ok((waves, 0));
        }

        let arena = self.arena(device, scratch_start + most)?;
        let mut outputs = arena;
        for (program, offset) in programs.iter_mut().zip(offsets) {
            let mut settle = |region: &mut Region| match region.address {
                UNPLACED_OUTPUTS.. => region.address = region.address - UNPLACED_OUTPUTS + outputs,
                UNPLACED_SCRATCH.. => {
                    region.address = region.address - UNPLACED_SCRATCH + arena + offset
                }
                _ => {}
            };
            program.ops.iter_mut().for_each(|op| op.for_each_region(&mut settle));
            outputs += program.outputs * size_of::<f64>();
        }
        Ok((waves, arena))
    }

    /// The address of at least `bytes` of this device's scratch.
    fn arena(&mut self, device: &Arc<dyn Device>, bytes: usize) -> Result<usize> {
        let is_ours = |arena: &Buffer| Arc::ptr_eq(arena.tensor().device(), device);
        self.arenas
            .retain(|arena| !is_ours(arena) || arena.tensor().region().bytes().len() >= bytes);
        let index = match self.arenas.iter().position(is_ours) {
            Some(index) => index,
            None => {
                self.arenas.push(Buffer::zeros(
                    device,
                    Dtype::F64,
                    &[bytes.div_ceil(size_of::<f64>())],
                )?);
                self.arenas.len() - 1
            }
        };
        Ok(self.arenas[index].tensor().region().address)
    }
}

/// Takes the next operation of the first unfinished program, along with that of every program
/// that is about to do the same, until all are done.
fn batch<'a>(
    device: &'a dyn Device,
    programs: &[&'a Program<'_>],
    phases: &mut Vec<Phase<'a>>,
) -> Result<()> {
    let mut pending: Vec<&[Op]> = programs.iter().map(|program| &program.ops[..]).collect();
    macro_rules! take {
        ($pattern:pat $(if $guard:expr)? => $job:ident) => {
            pending.iter_mut().filter_map(|ops| match *ops {
                [$pattern, rest @ ..] $(if $guard)? => {
                    *ops = rest;
                    Some($job)
                }
                _ => None,
            }).collect()
        };
    }
    while let Some(next) = pending.iter().find_map(|&ops| ops.first()) {
        let batch = match next {
            Op::Sweep(kernel, _) => {
                Batch::Sweep(*kernel, take!(Op::Sweep(other, job) if other == kernel => job))
            }
            Op::Margins(_) => Batch::Margins(take!(Op::Margins(job) => job)),
            Op::Product(_) => Batch::Product(take!(Op::Product(job) => job)),
            Op::Inverse(_) => Batch::Inverse(take!(Op::Inverse(job) => job)),
            Op::Host(_) => {
                phases.push(Phase::Host(device, take!(Op::Host(job) => job)));
                continue;
            }
        };
        // SAFETY: each job comes from another program. Programs hold their written tensors
        // exclusively, have scratch of their own within a wave, and checked each job's views.
        phases.push(Phase::Device(unsafe { device.prepare(batch) }?));
    }
    Ok(())
}

impl Op {
    fn for_each_region(&mut self, visit: &mut impl FnMut(&mut Region)) {
        match self {
            Op::Sweep(_, job) => {
                job.partials.iter_mut().for_each(&mut *visit);
                for (_, binding) in &mut job.operands {
                    if let Binding::Memory(region, narrowing) = binding {
                        visit(region);
                        if let Narrowing::Master(master) = narrowing {
                            visit(master);
                        }
                    }
                }
            }
            Op::Margins(job) => {
                [&mut job.matrices, &mut job.rows, &mut job.columns, &mut job.bands]
                    .into_iter()
                    .for_each(visit)
            }
            Op::Product(job) => {
                [&mut job.out, &mut job.left, &mut job.right].into_iter().for_each(visit)
            }
            Op::Inverse(job) => {
                [&mut job.out, &mut job.blocks, &mut job.statuses].into_iter().for_each(visit)
            }
            Op::Host(job) => job.regions.iter_mut().for_each(visit),
        }
    }
}

impl Prepared<'_> {
    /// Runs the programs. After an error, their tensors may be half written.
    pub fn run(self) -> Result<Outcome> {
        let mut outcome = Outcome { outputs: vec![0.0; self.outputs], fallbacks: 0 };
        for phase in self.phases {
            match phase {
                Phase::Device(launch) => launch()?,
                Phase::Host(device, jobs) => {
                    // SAFETY: as for the batches.
                    outcome.fallbacks += unsafe { host::run_all(device, &jobs) }?
                }
            }
        }
        for ReadBack { device, address, targets } in self.read_backs {
            let mut values = vec![0.0_f64; targets.iter().map(Range::len).sum()];
            // SAFETY: `place` put that many outputs at the start of the arena, which is still borrowed.
            unsafe { device.download(address, bytemuck::cast_slice_mut(&mut values)) }?;
            for (target, value) in targets.into_iter().flatten().zip(values) {
                outcome.outputs[target] = value;
            }
        }
        Ok(outcome)
    }
}
