//! What a sweep's kernel is specialised on, and the definitions that tell `sweep.cu` of it.

use smallvec::SmallVec;
use surefoot_kernels::binned::Terms;
use surefoot_kernels::codec::Codec;
use surefoot_kernels::device::SweepJob;
use surefoot_kernels::dtype::Dtype;
use surefoot_kernels::fields::Role;
use surefoot_kernels::formula::MAX_OPERANDS;
use surefoot_kernels::kernel::Kernel;
use surefoot_kernels::view::{Operand, View};

use crate::print::{self, constants};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Signature {
    pub kernel: Kernel,
    /// Consecutive elements per thread.
    pub width: usize,
    coefficients: usize,
    pub numbered: bool,
    has_blocks: bool,
    operands: SmallVec<[(Role, OperandClass); MAX_OPERANDS]>,
}

/// An operand's class in `sweep.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum OperandClass {
    Absent,
    Noise,
    Sum,
    /// With whether it is salted.
    Array(Codec, [Access; 2], bool),
}

/// How a thread reaches the elements of a plane. The names are those of `sweep.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Access {
    /// Contiguous, and aligned for one wide access.
    Packed,
    Contiguous,
    /// One element for all.
    Uniform,
    Strided,
    /// Strided, and only the rows of a sparse gradient.
    Listed,
    /// The codec has no such plane.
    Unused,
}

impl Access {
    pub fn of(plane: &View, (job, role): (&SweepJob, Role), call: &[usize], width: usize) -> Self {
        // Where there are blocks, threads count their elements from the start of each row.
        let is_aligned = plane.address(call).is_multiple_of((width * plane.dtype().size()).min(16))
            && job.blocks.is_none_or(|it| it.row.is_multiple_of(width) || it.row >= job.len);
        match plane.layout().strides() {
            _ if job.rows_for(role).is_some() => Access::Listed,
            [1] if is_aligned => Access::Packed,
            [1] => Access::Contiguous,
            [0] => Access::Uniform,
            _ => Access::Strided,
        }
    }
}

impl Signature {
    pub fn of(job: &SweepJob, call: &[usize]) -> Self {
        // The widest contiguous plane gets 16 bytes per thread, so that no warp skips memory.
        let is_wide = |plane: &View| plane.dtype().size() >= 4 && plane.is_dense();
        let has_wide = |(_, it): &(Role, Operand)| matches!(it, Operand::Array(it) if it.planes().any(is_wide));
        let kernel = job.kernel;
        let is_narrow = kernel.precision == Dtype::F32 && !job.operands.iter().any(has_wide);
        // A warp takes one block.
        let width = if is_narrow && job.blocks.is_none() { 8 } else { 4 };
        let class = |role: Role, operand: &Operand| match operand {
            Operand::Absent => OperandClass::Absent,
            Operand::Noise(_) => OperandClass::Noise,
            Operand::Sum(_) => OperandClass::Sum,
            Operand::Array(array) => {
                let planes = [Some(&array.view), array.second.as_ref()];
                let accesses = planes.map(|it| {
                    it.map_or(Access::Unused, |it| Access::of(it, (job, role), call, width))
                });
                OperandClass::Array(
                    array.codec,
                    accesses,
                    job.is_salted && role.is_salted() && array.codec.takes_salt(),
                )
            }
        };
        let operands = job.operands.iter().map(|(role, it)| (*role, class(*role, it))).collect();
        Self {
            kernel,
            width,
            coefficients: 2 + job.coefficients.len(),
            numbered: job.numbering.is_some()
                || job.blocks.is_some_and(|it| it.are_ragged(job.len)),
            has_blocks: job.blocks.is_some(),
            operands,
        }
    }

    /// What `sweep.cu` needs to be told.
    pub fn definitions(&self) -> String {
        let (mut codecs, mut operands) = (String::new(), String::new());
        for (index, &(role, class)) in self.operands.iter().enumerate() {
            let class = match class {
                OperandClass::Sum => format!("Sum<{:?}>", Terms::of(role, self.kernel.precision)),
                OperandClass::Array(codec, [first, second], is_salted) => {
                    codecs += &print::codec(&format!("Codec{index}"), codec);
                    let class = if codec.has_blocks() { "ScaledArray" } else { "Array" };
                    format!("{class}<Codec{index}, {first:?}, {second:?}, {is_salted}>")
                }
                other => format!("{other:?}"),
            };
            let is_stored = role.writes() || role.reduces();
            operands += &format!(" EACH({index}, {}, {is_stored}, {class})", role.reads());
        }
        // Loads cannot move ahead of stores, so only a read-only loop gains by unrolling.
        let unroll = if self.operands.iter().any(|(role, _)| role.writes()) { 1 } else { 4 };
        let sizes = constants([
            ("WIDTH", self.width),
            ("UNROLL", unroll),
            ("COEFFICIENTS", self.coefficients),
            ("OPERAND_COUNT", self.operands.len()),
            ("NUMBERED", self.numbered.into()),
            ("HAS_BLOCKS", self.has_blocks.into()),
        ]);
        let (name, noise) = (self.kernel.name, print::noise());
        let formula = print::formula(&(self.kernel.trace)(), self.kernel.precision);
        format!("{sizes}{codecs}{noise}// {name}\n{formula}#define OPERANDS(EACH){operands}\n")
    }
}
