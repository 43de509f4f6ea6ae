//! Plans a batch of sweeps: one launch for each kind of operands, and one to finish the reductions.

use smallvec::SmallVec;
use surefoot_kernels::device::{Binding, Narrowing, SweepJob};
use surefoot_kernels::dtype::Dtype;
use surefoot_kernels::fields::Role;
use surefoot_kernels::formula::{Kernel, MAX_OPERANDS};
use surefoot_kernels::layout::Layout;
use surefoot_kernels::order::CHUNK;
use surefoot_kernels::region::Region;

use crate::launch::Grid;
use crate::print;
use crate::source::{Source, constants};

/// What a sweep's kernel is specialised on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Signature {
    pub kernel: Kernel,
    /// Consecutive elements per thread.
    pub width: usize,
    coefficients: usize,
    numbered: bool,
    operands: SmallVec<[(Role, Shape); MAX_OPERANDS]>,
}

/// An operand's class in `sweep.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Shape {
    Absent,
    Noise,
    Reduction,
    Nearest(Dtype, Access),
    /// With whether it is salted.
    Stochastic(Dtype, Access, bool),
    Master(Dtype, Access, Access),
}

/// How a thread reaches its elements. The names are those of `sweep.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Access {
    /// Contiguous, and aligned for one wide access.
    Packed,
    Contiguous,
    /// One element for all.
    Uniform,
    Strided,
}

pub(crate) fn plan(kernel: Kernel, jobs: &[&SweepJob]) -> Vec<Grid> {
    let (mut grids, mut merges) = (Vec::new(), Grid::new(Source::MergeChunks));
    for job in jobs {
        let chunks = job.len.div_ceil(CHUNK);
        if chunks > 0 {
            let signature = Signature::of(kernel, job);
            let (width, numbered) = (signature.width, signature.numbered);
            write_record(
                Grid::of(&mut grids, Source::Sweep(signature)).job(chunks),
                kernel,
                job,
                width,
                numbered,
            );
        }
        for (role, binding, partials) in job.reductions() {
            if let Binding::Memory(result, _) = binding {
                merges.job(1).words([partials, chunks, result.address, (role == Role::Max).into()]);
            }
        }
    }
    grids.push(merges);
    grids
}

/// In the order in which `sweep.cu` reads it.
fn write_record(grid: &mut Grid, kernel: Kernel, job: &SweepJob, width: usize, numbered: bool) {
    let write_layout = |grid: &mut Grid, layout: &Layout| {
        grid.words([layout.shape().len()]).words(layout.axes().rev().flat_map(<[usize; 2]>::from));
    };
    let write_array = |grid: &mut Grid, region: &Region| {
        grid.words([region.address]);
        if Access::of(region, width) == Access::Strided {
            write_layout(grid, &region.layout);
        }
    };

    grid.words([job.len]);
    for &value in [job.scale.unscale, job.scale.clip].iter().chain(&job.coefficients) {
        grid.real(kernel.precision, value);
    }
    grid.words([job.nonfinite.unwrap_or(0)]);
    if let Some(numbering) = job.numbering.as_ref().filter(|_| numbered) {
        write_layout(grid.words([numbering.first]), &numbering.layout);
    }
    let mut partials = job.reductions().map(|(_, _, address)| address);
    for (role, binding) in &job.operands {
        match binding {
            _ if role.reduces() => drop(grid.words(partials.next())),
            Binding::Absent => {}
            Binding::Noise(key) => drop(grid.bits(key.multiplier().into())),
            Binding::Memory(region, narrowing) => {
                write_array(grid, region);
                match narrowing {
                    Narrowing::Nearest => {}
                    Narrowing::Stochastic(key) => drop(grid.bits(key.multiplier().into())),
                    Narrowing::Master(master) => write_array(grid, master),
                }
            }
        }
    }
}

impl Access {
    fn of(region: &Region, width: usize) -> Self {
        match region.layout.strides() {
            [1] if region.address.is_multiple_of((width * region.dtype.size()).min(16)) => {
                Access::Packed
            }
            [1] => Access::Contiguous,
            [0] => Access::Uniform,
            _ => Access::Strided,
        }
    }
}

impl Signature {
    fn of(kernel: Kernel, job: &SweepJob) -> Self {
        // The widest contiguous operand gets 16 bytes per thread, so that no warp skips memory.
        let is_wide = |(role, binding): &(Role, Binding)| match binding {
            Binding::Memory(_, Narrowing::Master(_)) => true,
            Binding::Memory(region, _) => {
                !role.reduces() && !region.dtype.is_half() && region.layout.is_dense()
            }
            _ => false,
        };
        let width =
            if kernel.precision == Dtype::F64 || job.operands.iter().any(is_wide) { 4 } else { 8 };
        let shape = |(role, binding): &(Role, Binding)| match binding {
            _ if role.reduces() => Shape::Reduction,
            Binding::Absent => Shape::Absent,
            Binding::Noise(_) => Shape::Noise,
            Binding::Memory(region, narrowing) => {
                let (dtype, access) = (region.dtype, Access::of(region, width));
                match narrowing {
                    Narrowing::Nearest => Shape::Nearest(dtype, access),
                    Narrowing::Stochastic(_) => {
                        Shape::Stochastic(dtype, access, job.is_salted && role.is_salted())
                    }
                    Narrowing::Master(master) => {
                        Shape::Master(dtype, access, Access::of(master, width))
                    }
                }
            }
        };
        let operands = job.operands.iter().map(|operand| (operand.0, shape(operand))).collect();
        let numbered = job.numbering.is_some() && job.is_random();
        Self { kernel, width, coefficients: 2 + job.coefficients.len(), numbered, operands }
    }

    /// What `sweep.cu` needs to be told.
    pub fn definitions(&self) -> String {
        let operand = |(index, &(role, shape)): (usize, &(Role, Shape))| {
            let class = match shape {
                Shape::Absent => "Absent".into(),
                Shape::Noise => "Noise".into(),
                Shape::Reduction => format!("Reduction<{role:?}>"),
                Shape::Nearest(dtype, access) => {
                    format!("Nearest<{}, {access:?}>", print::format(dtype))
                }
                Shape::Stochastic(dtype, access, is_salted) => {
                    format!("Stochastic<{}, {access:?}, {is_salted}>", print::format(dtype))
                }
                Shape::Master(dtype, access, master) => {
                    format!("Master<{}, {access:?}, {master:?}>", print::format(dtype))
                }
            };
            format!(
                " EACH({index}, {}, {}, {class})",
                role.reads(),
                !matches!(role, Role::Read | Role::Gradient)
            )
        };
        let operands: String = self.operands.iter().enumerate().map(operand).collect();
        // Loads cannot move ahead of stores, so only a read-only loop gains by unrolling.
        let unroll = if self.operands.iter().any(|(role, _)| role.writes()) { 1 } else { 4 };
        let sizes = constants([
            ("WIDTH", self.width),
            ("UNROLL", unroll),
            ("COEFFICIENTS", self.coefficients),
            ("OPERAND_COUNT", self.operands.len()),
            ("NUMBERED", self.numbered.into()),
        ]);
        let (name, formula) =
            (self.kernel.name, print::formula(&(self.kernel.trace)(), self.kernel.precision));
        format!(
            "{sizes}{}{}// {name}\n{formula}#define OPERANDS(EACH){operands}\n",
            print::halves(),
            print::noise()
        )
    }
}
