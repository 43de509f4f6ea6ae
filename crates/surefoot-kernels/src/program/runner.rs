//! Runs many programs together: places their scratch, and batches their like operations.

use std::ops::Range;
use std::sync::Arc;

use super::host::{self, HostJob};
use super::meeting::{self, Meeting, SumOverPeers};
use super::nonfinite::{FLAG_BYTES, Flags, NonFiniteGradients};
use super::station::{self, Station};
use super::{Op, Program, SCRATCH_ALIGNMENT, UNPLACED_OUTPUTS, UNPLACED_SCRATCH};
use crate::device::{Batch, Binding, Device, Launch, Narrowing};
use crate::dtype::Dtype;
use crate::region::Region;
use crate::tensor::Buffer;
use crate::{Result, error};

/// Programs share a launch until their scratch adds up to this. Later ones wait and reuse it, so
/// scratch does not grow with the number of layers.
const WAVE_BYTES: usize = 256 << 20;

/// Keeps scratch memory from one run to the next.
#[derive(Debug, Default)]
pub struct Runner {
    arenas: Vec<Buffer>,
    stations: Vec<Station>,
}

/// What a run gives back.
#[derive(Debug, Default)]
pub struct Outcome {
    /// Every [`Program::output`], in the order of the programs. Fetched with one copy per device.
    pub outputs: Vec<f64>,
    /// The total that host tasks reported.
    pub fallbacks: usize,
    /// The [watched](Program::watch) gradients that were not finite.
    pub nonfinite: NonFiniteGradients,
}

/// Programs that are compiled and have their memory. Nothing has been written yet.
#[derive(Default)]
pub struct Prepared<'a> {
    phases: Vec<Phase<'a>>,
    read_backs: Vec<ReadBack<'a>>,
    flags: Vec<Flags<'a>>,
    outputs: usize,
    stations: &'a mut [Station],
}

enum Phase<'a> {
    Device(Launch<'a>),
    Host { device: &'a dyn Device, jobs: Vec<&'a HostJob>, stations: usize },
    Meetings(Vec<Meeting>),
}

struct ReadBack<'a> {
    device: &'a dyn Device,
    address: usize,
    /// Where each program's outputs go among those of all devices.
    targets: Vec<Range<usize>>,
}

/// A program, where its outputs go among those of all programs, and its own position among them.
type Member<'a, 'p> = (&'a mut Program<'p>, Range<usize>, usize);

/// Where one device's programs have their memory.
struct Placement {
    /// Which programs hold scratch at the same time.
    waves: Vec<Range<usize>>,
    outputs: usize,
    flags: usize,
}

impl Runner {
    /// Prepares and runs programs.
    pub fn run(&mut self, mut programs: Vec<Program<'_>>) -> Result<Outcome> {
        self.prepare(&mut programs)?.run()
    }

    /// Does everything that can be refused. Each program can be prepared once.
    pub fn prepare<'a, 'p: 'a>(
        &'a mut self,
        programs: impl IntoIterator<Item = &'a mut Program<'p>>,
    ) -> Result<Prepared<'a>> {
        self.prepare_all(&mut programs.into_iter())
    }

    fn prepare_all<'a, 'p: 'a>(
        &'a mut self,
        programs: &mut dyn Iterator<Item = &'a mut Program<'p>>,
    ) -> Result<Prepared<'a>> {
        let mut prepared = Prepared::default();
        let mut by_device: Vec<Vec<Member<'a, '_>>> = Vec::new();
        for (position, program) in programs.enumerate() {
            assert!(
                std::mem::replace(&mut program.id, u64::MAX) != u64::MAX,
                "a program runs once"
            );
            let target = prepared.outputs..prepared.outputs + program.outputs;
            prepared.outputs = target.end;
            match by_device
                .iter_mut()
                .find(|others| Arc::ptr_eq(others[0].0.device, program.device))
            {
                Some(others) => others.push((program, target, position)),
                None => by_device.push(vec![(program, target, position)]),
            }
        }
        // A GPU only queues its work, so it goes first and the CPU works meanwhile.
        by_device.sort_by_key(|members| std::cmp::Reverse(members[0].0.device.id()));

        let mut waiting = Vec::new();
        for mut members in by_device {
            // Those that meet form the last wave, so that nothing reuses their scratch meanwhile.
            members.sort_by_key(|(program, ..)| program.meets);
            let labels = Vec::from_iter(members.iter().flat_map(|(program, _, position)| {
                program.watched.iter().map(|&(_, name)| (*position, name))
            }));
            let (mut programs, targets): (Vec<_>, Vec<_>) =
                members.into_iter().map(|(program, target, _)| (program, target)).unzip();
            let device = programs[0].device;
            let Placement { waves, outputs: address, flags } = self.place(device, &mut programs)?;
            if !labels.is_empty() {
                prepared.flags.push(Flags::new(&**device, flags, labels)?);
            }
            let mut pending: Vec<&[Op]> = programs.into_iter().map(|it| &it.ops[..]).collect();
            for wave in waves {
                batch(&**device, &mut pending[wave], &mut prepared.phases)?;
            }
            if pending.iter().any(|ops| !ops.is_empty()) {
                waiting.push((&**device, pending, targets.clone()));
            }
            if targets.iter().any(|target| !target.is_empty()) {
                prepared.read_backs.push(ReadBack { device: &**device, address, targets });
            }
        }

        loop {
            let mut meetings = Vec::new();
            for (_, pending, targets) in &mut waiting {
                for (ops, target) in pending.iter_mut().zip(targets) {
                    if let Some(Op::Meeting(meeting)) = ops.split_off_first() {
                        meetings.push(meeting.after(target.start));
                    }
                }
            }
            if meetings.is_empty() {
                break;
            }
            prepared.phases.push(Phase::Meetings(meetings));
            for (device, pending, _) in &mut waiting {
                batch(*device, pending, &mut prepared.phases)?;
            }
        }

        for phase in &mut prepared.phases {
            if let Phase::Host { jobs, stations, .. } = phase {
                *stations =
                    station::reserve(&mut self.stations, jobs.iter().map(|job| &job.demand))?;
            }
        }
        Ok(Prepared { stations: &mut self.stations, ..prepared })
    }

    /// Gives outputs, flags and scratch their addresses, in that order.
    fn place(
        &mut self,
        device: &Arc<dyn Device>,
        programs: &mut [&mut Program<'_>],
    ) -> Result<Placement> {
        let output_bytes =
            programs.iter().map(|program| program.outputs * size_of::<f64>()).sum::<usize>();
        let flag_bytes = programs.iter().map(|it| it.watched.len() * FLAG_BYTES).sum::<usize>();
        let scratch_start = (output_bytes + flag_bytes).next_multiple_of(SCRATCH_ALIGNMENT);
        let (mut waves, mut offsets) =
            (Vec::<Range<usize>>::new(), Vec::with_capacity(programs.len()));
        let (mut used, mut most) = (0, 0);
        for (index, program) in programs.iter().enumerate() {
            let fits = program.scratch_bytes == 0 || used + program.scratch_bytes <= WAVE_BYTES;
            match waves.last_mut() {
                Some(wave) if fits || programs[index - 1].meets => wave.end += 1,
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
            return Ok(Placement { waves, outputs: 0, flags: 0 });
        }

        let arena = self.arena(device, scratch_start + most)?;
        let (mut outputs, mut flags) = (arena, arena + output_bytes);
        for (program, offset) in programs.iter_mut().zip(offsets) {
            let mut settle = |region: &mut Region| match region.address {
                UNPLACED_OUTPUTS.. => region.address = region.address - UNPLACED_OUTPUTS + outputs,
                UNPLACED_SCRATCH.. => {
                    region.address = region.address - UNPLACED_SCRATCH + arena + offset
                }
                _ => {}
            };
            for op in &mut program.ops {
                op.for_each_region(&mut settle);
                if let Op::Sweep(_, job) = op {
                    job.nonfinite = job.nonfinite.map(|index| flags + index * FLAG_BYTES);
                }
            }
            outputs += program.outputs * size_of::<f64>();
            flags += program.watched.len() * FLAG_BYTES;
        }
        Ok(Placement { waves, outputs: arena, flags: arena + output_bytes })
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
/// that is about to do the same, until each is done or has come to a meeting.
fn batch<'a>(
    device: &'a dyn Device,
    pending: &mut [&'a [Op]],
    phases: &mut Vec<Phase<'a>>,
) -> Result<()> {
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
    let is_work = |op: &&Op| !matches!(op, Op::Meeting(_));
    while let Some(next) = pending.iter().find_map(|&ops| ops.first().filter(is_work)) {
        let batch = match next {
            Op::Sweep(kernel, _) => {
                Batch::Sweep(*kernel, take!(Op::Sweep(other, job) if other == kernel => job))
            }
            Op::Margins(_) => Batch::Margins(take!(Op::Margins(job) => job)),
            Op::Product(_) => Batch::Product(take!(Op::Product(job) => job)),
            Op::Inverse(_) => Batch::Inverse(take!(Op::Inverse(job) => job)),
            Op::Host(_) => {
                phases.push(Phase::Host { device, jobs: take!(Op::Host(job) => job), stations: 0 });
                continue;
            }
            Op::Meeting(_) => unreachable!("a meeting is not work"),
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
            Op::Meeting(_) => {}
        }
    }
}

impl Prepared<'_> {
    /// Runs the programs. After an error, their tensors may be half written.
    pub fn run(self) -> Result<Outcome> {
        self.run_with_peers(&mut |_, _| Err(error!(InvalidInput, "a shard has no peers")))
    }

    /// The same, for programs that sum over shards.
    pub fn run_with_peers(self, sum: SumOverPeers<'_>) -> Result<Outcome> {
        let Self { phases, read_backs, flags, outputs, stations: all } = self;
        let (mut outputs, mut fallbacks) = (vec![0.0; outputs], 0);
        // SAFETY: `place` put the flags in the arena, which is still borrowed.
        flags.iter().try_for_each(|flags| unsafe { flags.clear() })?;
        for phase in phases {
            match phase {
                Phase::Device(launch) => launch()?,
                Phase::Host { device, jobs, stations } => {
                    // SAFETY: as for the batches.
                    fallbacks += unsafe { host::run_all(device, jobs, &mut all[..stations]) }?;
                }
                Phase::Meetings(meetings) => {
                    read_backs.iter().try_for_each(|back| back.fetch(&mut outputs))?;
                    meeting::hold(&meetings, &mut outputs, sum)?;
                    read_backs.iter().try_for_each(|back| back.put_back(&outputs))?;
                }
            }
        }
        read_backs.iter().try_for_each(|back| back.fetch(&mut outputs))?;
        // SAFETY: the same.
        let nonfinite = unsafe { NonFiniteGradients::collect(flags) }?;
        Ok(Outcome { outputs, fallbacks, nonfinite })
    }
}

impl ReadBack<'_> {
    fn fetch(&self, outputs: &mut [f64]) -> Result<()> {
        let mut values = vec![0.0_f64; self.targets.iter().map(Range::len).sum()];
        // SAFETY: `place` put that many outputs at the start of the arena, which is still borrowed.
        unsafe { self.device.download(self.address, bytemuck::cast_slice_mut(&mut values)) }?;
        self.positions().zip(values).for_each(|(position, value)| outputs[position] = value);
        Ok(())
    }

    fn put_back(&self, outputs: &[f64]) -> Result<()> {
        let values: Vec<f64> = self.positions().map(|position| outputs[position]).collect();
        // SAFETY: as in `fetch`.
        unsafe { self.device.upload(self.address, bytemuck::cast_slice(&values)) }
    }

    fn positions(&self) -> impl Iterator<Item = usize> {
        self.targets.iter().cloned().flatten()
    }
}
