//! Runs many calls together: finds their programs, gives them memory, and launches their work.

use std::cmp::Reverse;
use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::all_reduce::{self, Transport};
use super::host::{self, HostJob};
use super::nonfinite::{FLAG_BYTES, Flags, NonFiniteGradients};
use super::schedule::{self, Part, Phase, ProgramCalls};
use super::workspaces::Workspaces;
use super::{CONTROL, FIRST_TENSOR, FLAGS, OUTPUTS, Op, Program, SCRATCH, SCRATCH_ALIGNMENT, View};
use crate::Result;
use crate::classes::{Classes, recycle};
use crate::device::{Batch, Device, DeviceId, Download, JobCalls, Jobs, Launch};
use crate::dtype::Dtype;
use crate::layout::Layout;
use crate::region::Region;
use crate::tensor::{Buffer, Tensor};

/// Keeps its memory from one run to the next, so that a run like the last allocates next to nothing.
#[derive(Default)]
pub struct Runner {
    programs: Classes<ProgramCalls>,
    /// The program of each call, and its position there.
    calls: Vec<(usize, usize)>,
    /// GPUs first. They only queue their work, so the CPU can do its own meanwhile.
    order: Vec<usize>,
    arenas: Vec<Arena>,
    workspaces: Vec<Workspaces>,
    outputs: Vec<f64>,
    parts: Vec<Part>,
    jobs: Vec<JobCalls<'static>>,
    names: Vec<&'static str>,
}

/// The runner's memory on one device: outputs, then flags, then scratch.
struct Arena {
    device: Arc<dyn Device>,
    buffer: Option<Buffer>,
    address: usize,
    /// Its part of the run's outputs.
    outputs: Range<usize>,
    flags: Flags,
}

/// Calls that are being collected. Their tensors stay borrowed until they have run.
pub struct Run<'a> {
    runner: &'a mut Runner,
    names: Vec<&'a str>,
    /// The address of the control.
    control: Option<usize>,
    /// Whether outputs stay on the device.
    is_queued: bool,
}

/// The outputs of a run, on their way from its one device.
pub struct QueuedOutputs {
    download: Box<dyn Download>,
}

impl QueuedOutputs {
    /// All of them, in which each call's start at [`Runner::first_output`]. This waits for the run.
    pub fn wait(&mut self) -> Result<Vec<f64>> {
        Ok(bytemuck::pod_collect_to_vec(self.download.wait()?))
    }
}

/// What a run gives back.
pub struct Outcome {
    /// How many matrices a [routine](Program::linalg) has failed on.
    pub fallbacks: usize,
    /// The [watched](Program::watch) gradients that were not finite.
    pub nonfinite: NonFiniteGradients,
}

impl Runner {
    /// Starts to collect calls.
    pub fn start(&mut self) -> Run<'_> {
        self.programs.clear();
        self.calls.clear();
        Run { names: recycle(&mut self.names), runner: self, control: None, is_queued: false }
    }

    /// Records one program and runs it once. Returns its outputs.
    pub fn run_once<const N: usize>(
        &mut self,
        mut tensors: [Tensor<'_>; N],
        record: impl FnOnce(&mut Program, &[View; N]),
    ) -> Result<Vec<f64>> {
        let mut run = self.start();
        run.call(0, &mut tensors, |program, views| {
            record(program, views.first_chunk().expect("N"))
        });
        run.execute()?;
        Ok(self.outputs(0).to_vec())
    }

    /// The [outputs](Program::output) of one of the last run's calls, which count in the order in
    /// which they were added.
    pub fn outputs(&self, call: usize) -> &[f64] {
        &self.outputs[self.first_output(call)..]
            [..self.programs[self.calls[call].0].program.outputs]
    }

    /// Where a call's outputs start among those of the last run.
    pub fn first_output(&self, call: usize) -> usize {
        let (shared, position) = self.calls[call];
        let ProgramCalls { program, first_output, .. } = &self.programs[shared];
        first_output + position * program.outputs
    }

    /// The outputs of a [queued](Run::queue) run where they lie, and a copy that is on its way.
    pub fn queued_outputs(&self) -> Result<(Tensor<'_>, QueuedOutputs)> {
        let [arena] = self.order[..] else { panic!("the run had several devices") };
        let Arena { device, address, outputs, .. } = &self.arenas[arena];
        let region = Region {
            address: *address,
            dtype: Dtype::F64,
            layout: Layout::dense(&[outputs.len()])?,
        };
        let mut download = device.prepare_download(region.bytes().len())?;
        // SAFETY: `place` put that many outputs at the start of the arena, which no run can use
        // while the runner is borrowed.
        unsafe {
            download.start(*address)?;
            Ok((Tensor::from_raw(device, region, false)?, QueuedOutputs { download }))
        }
    }

    fn arena_of(&mut self, device: &Arc<dyn Device>) -> usize {
        let known = self.arenas.iter().position(|arena| Arc::ptr_eq(&arena.device, device));
        known.unwrap_or_else(|| {
            let (device, flags) = (Arc::clone(device), Flags::default());
            self.arenas.push(Arena { device, buffer: None, address: 0, outputs: 0..0, flags });
            self.arenas.len() - 1
        })
    }

    /// Gives every call's outputs, flags and scratch their addresses.
    fn place(&mut self, flags: usize, control: Option<usize>) -> Result<()> {
        let Self { programs, order, arenas, parts, .. } = self;
        order.clear();
        order.extend(
            (0..arenas.len()).filter(|&at| programs.iter().any(|shared| shared.device == at)),
        );
        order.sort_unstable_by_key(|&at| Reverse(arenas[at].device.id()));
        parts.clear();
        let mut outputs = 0;
        for &device in &*order {
            let (arena, first) = (&mut arenas[device], outputs);
            for shared in programs.iter_mut().filter(|shared| shared.device == device) {
                shared.first_output = outputs;
                outputs += shared.calls() * shared.program.outputs;
            }
            arena.outputs = first..outputs;
            let header = arena.outputs.len() * size_of::<f64>() + flags * FLAG_BYTES;
            let header = header.next_multiple_of(SCRATCH_ALIGNMENT);
            arena.reserve(
                header.saturating_add(schedule::cut_into_waves(programs, device, parts)),
            )?;
            if flags > 0 {
                arena.flags.reserve(&*arena.device, flags)?;
            }
            for shared in programs.iter_mut().filter(|shared| shared.device == device) {
                let starts =
                    (0..).map(|call| shared.first_output - first + call * shared.program.outputs);
                let arguments = shared.arguments();
                for (call, output) in shared.addresses.chunks_exact_mut(arguments).zip(starts) {
                    call[SCRATCH] += arena.address + header;
                    call[OUTPUTS] = arena.address + output * size_of::<f64>();
                    call[FLAGS] += arena.flags_address();
                    assert!(control.is_some() || !shared.program.is_controlled);
                    call[CONTROL] = control.unwrap_or(0);
                }
            }
        }
        self.outputs.resize(outputs, 0.0);
        Ok(())
    }
}

impl std::fmt::Debug for Runner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Runner").finish_non_exhaustive()
    }
}

impl Arena {
    fn reserve(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.buffer.as_ref().map_or(0, |it| it.tensor().region().bytes().len()) {
            // The old one goes first, so that the two need not fit together.
            self.buffer = None;
            let buffer =
                Buffer::zeros(&self.device, Dtype::F64, &[bytes.div_ceil(size_of::<f64>())])?;
            self.address = self.buffer.insert(buffer).tensor().region().address;
        }
        Ok(())
    }

    fn flags_address(&self) -> usize {
        self.address + self.outputs.len() * size_of::<f64>()
    }
}

/// A phase that can no longer be refused.
enum Prepared<'a> {
    Launch(Launch<'a>),
    /// With the number of its workspaces.
    Host(Jobs<'a, HostJob>, usize),
    AllReduce(usize),
}

impl<'a> Run<'a> {
    /// Adds a call on one or more tensors of one device, and returns the number of its program.
    ///
    /// Calls share a program if they have the same `key` and their tensors differ only in their
    /// addresses. The first of them records it, and programs are numbered in that order.
    pub fn call<'t: 'a>(
        &mut self,
        key: u64,
        tensors: impl IntoIterator<Item = &'a mut Tensor<'t>>,
        record: impl FnOnce(&mut Program, &[View]),
    ) -> usize {
        let tensors: SmallVec<[&Tensor<'_>; 16]> = tensors.into_iter().map(|it| &*it).collect();
        let (runner, lead) = (&mut *self.runner, tensors[0]);
        let is_beside = |it: &&Tensor<'_>| {
            Arc::ptr_eq(it.device(), lead.device()) || it.place() == lead.place()
        };
        assert!(tensors.iter().all(is_beside), "a program runs on one device");
        let device = runner.arena_of(lead.device());
        let fits = |(view, tensor): (&View, &&Tensor<'_>)| {
            (view.dtype(), view.writable) == (tensor.dtype(), tensor.is_writable())
                && *view.layout() == tensor.region().layout
        };
        let matches = |shared: &ProgramCalls| {
            (shared.key, shared.device, shared.tensors.len()) == (key, device, tensors.len())
                && shared.tensors.iter().zip(&tensors).all(fits)
        };
        let make = |spare: Option<ProgramCalls>| {
            let memory = spare.map(|it| (it.program.ops, it.tensors, it.addresses));
            let (ops, mut views, mut addresses) = memory.unwrap_or_default();
            let mut program = Program::new(ops, lead.place() != DeviceId::Cpu);
            views.clear();
            views.extend((FIRST_TENSOR..).zip(&tensors).map(|(argument, tensor)| {
                let region = Region { address: 0, ..tensor.region().clone() };
                program.view(argument, tensor.is_writable(), region)
            }));
            addresses.clear();
            record(&mut program, &views);
            Ok::<_, Infallible>(ProgramCalls {
                key,
                device,
                tensors: views,
                program,
                addresses,
                first_output: 0,
            })
        };
        let digest = [key, lead.region().layout.len() as u64];
        let Ok(number) = runner.programs.find_or_add(digest, matches, make);

        let shared = &mut runner.programs[number];
        runner.calls.push((number, shared.calls()));
        shared.addresses.extend([0, 0, self.names.len() * FLAG_BYTES, 0]);
        shared.addresses.extend(tensors.iter().map(|tensor| tensor.region().address));
        let watched = shared.program.watched.iter().flatten();
        self.names.extend(watched.map(|_| ""));
        number
    }

    /// Names the latest call's [watched](Program::watch) gradients, in order.
    pub fn name(&mut self, names: impl DoubleEndedIterator<Item = &'a str>) {
        self.names.iter_mut().rev().zip(names.rev()).for_each(|(own, name)| *own = name);
    }

    /// Gives [controlled](Program::is_controlled) programs their control: one `f64` on their device,
    /// which multiplies the clip, or which skips them if it is negative.
    pub fn control(&mut self, control: &'a Buffer) {
        let (control, arenas) = (control.tensor(), &self.runner.arenas);
        let is_beside = |it: &ProgramCalls| arenas[it.device].device.id() == control.place();
        assert!(control.dtype() == Dtype::F64 && self.runner.programs.iter().all(is_beside));
        self.control = Some(control.region().address);
    }

    /// Runs the calls, and leaves their outputs for [`Runner::queued_outputs`].
    pub fn queue(self) -> Result<()> {
        Self { is_queued: true, ..self }.execute().map(drop)
    }

    /// Runs the calls. After an error, their tensors may be half written.
    pub fn execute(self) -> Result<Outcome> {
        self.execute_if(|| Ok(true), None)
    }

    /// Does everything that can be refused, and then runs the calls if `go_ahead` says so. No
    /// tensor is written before that.
    pub fn execute_if(
        mut self,
        go_ahead: impl FnOnce() -> Result<bool>,
        mut transport: Option<&mut Transport<'_>>,
    ) -> Result<Outcome> {
        let (runner, is_watched) = (self.runner, !self.names.is_empty());
        runner.place(self.names.len(), self.control)?;
        let Runner { programs, calls, order, arenas, workspaces, outputs, parts, .. } = runner;
        let mut jobs = recycle(&mut runner.jobs);
        let phases = schedule::phases(programs, parts, &mut jobs).into_iter().map(|phase| {
            let (lead, device, jobs) = match phase {
                Phase::Jobs(lead, device, range) => (lead, &*arenas[device].device, &jobs[range]),
                Phase::AllReduce(round) => return Ok(Prepared::AllReduce(round)),
            };
            let batch = match lead {
                Op::Sweep(job) => Batch::Sweep(job.kernel, Jobs::new(jobs)),
                Op::Margins(_) => Batch::Margins(Jobs::new(jobs)),
                Op::Product(_) => Batch::Product(Jobs::new(jobs)),
                Op::Inverse(_) => Batch::Inverse(Jobs::new(jobs)),
                Op::Linalg(_) => Batch::Linalg(Jobs::new(jobs)),
                Op::Total(_) => Batch::Total(Jobs::new(jobs)),
                _ => {
                    let count = host::reserve(&Jobs::new(jobs), workspaces)?;
                    return Ok(Prepared::Host(Jobs::new(jobs), count));
                }
            };
            // SAFETY: calls hold their written tensors exclusively, have scratch of their own
            // within a wave, and fit the program that checked each job's views.
            unsafe { device.prepare(batch) }.map(Prepared::Launch)
        });
        let phases = phases.collect::<Result<Vec<_>>>()?;
        let is_run = go_ahead()?;

        let in_use = || order.iter().map(|&at| &arenas[at]).filter(|_| is_run);
        let with_outputs = || in_use().filter(|arena| !arena.outputs.is_empty());
        let fetch = |outputs: &mut [f64]| {
            with_outputs().try_for_each(|arena| {
                let target = bytemuck::cast_slice_mut(&mut outputs[arena.outputs.clone()]);
                // SAFETY: `place` put that many outputs at the start of the arena.
                unsafe { arena.device.download(arena.address, target) }
            })
        };
        for arena in in_use().filter(|_| is_watched) {
            // SAFETY: `place` put the flags there.
            unsafe { arena.flags.clear(&*arena.device, arena.flags_address()) }?;
        }
        for phase in phases.into_iter().filter(|_| is_run) {
            match phase {
                Prepared::Launch(launch) => launch()?,
                Prepared::Host(jobs, count) => {
                    // SAFETY: as for the batches.
                    unsafe { host::run(&jobs, &mut workspaces[..count]) }?
                }
                Prepared::AllReduce(round) => {
                    fetch(outputs)?;
                    let members = calls.iter().filter_map(|&(shared, position)| {
                        let ProgramCalls { program, first_output, .. } = &programs[shared];
                        let mut member = program.all_reduces().nth(round)?.clone();
                        let first = first_output + position * program.outputs;
                        member.outputs = first + member.outputs.start..first + member.outputs.end;
                        Some(member)
                    });
                    all_reduce::run(members, outputs, transport.as_deref_mut())?;
                    for arena in with_outputs() {
                        let source = bytemuck::cast_slice(&outputs[arena.outputs.clone()]);
                        // SAFETY: as in `fetch`.
                        unsafe { arena.device.upload(arena.address, source) }?;
                    }
                }
            }
        }
        if !self.is_queued {
            fetch(outputs)?;
        }
        let fallbacks = programs.iter().map(|shared| shared.failures(outputs)).sum();
        runner.jobs = recycle(&mut jobs);

        let flagged = arenas
            .iter_mut()
            .enumerate()
            .filter(|(at, _)| is_run && is_watched && order.contains(at));
        let flags = flagged.map(|(_, arena)| {
            let address = arena.flags_address();
            (&mut arena.flags, address)
        });
        // SAFETY: `place` put the flags there.
        let nonfinite = unsafe { NonFiniteGradients::collect(flags, &self.names) }?;
        runner.names = recycle(&mut self.names);
        Ok(Outcome { fallbacks, nonfinite })
    }
}
