//! The operations that a device is given.

use std::any::Any;
use std::marker::PhantomData;
use std::ops::Range;
use std::slice::ChunksExact;

use smallvec::SmallVec;

use crate::binned::{StoredSum, Terms};
use crate::blocks::{BLOCK, Blocks};
use crate::fields::Role;
use crate::formula::{GradientScale, MAX_OPERANDS};
use crate::kernel::Kernel;
use crate::noise::Numbering;
use crate::order::CHUNK;
use crate::view::{Operand, View};

/// Independent jobs of one kind.
pub enum Batch<'a> {
    /// Sweeps with one kernel.
    Sweep(Kernel, Jobs<'a, SweepJob>),
    /// Sums of squares along rows and columns.
    Margins(Jobs<'a, MarginsJob>),
    /// Matrix products.
    Product(Jobs<'a, ProductJob>),
    /// Inverses of positive-definite blocks. The CPU gets these as tasks of the runner's instead.
    Inverse(Jobs<'a, InverseJob>),
    /// Other linear algebra, of which the same holds.
    Linalg(Jobs<'a, LinalgJob>),
    /// Totals of sums. Only a GPU is asked for these.
    Total(Jobs<'a, TotalJob>),
}

/// A job of any kind, and the calls to do it for. A call is the addresses of a program's arguments.
pub(crate) type JobCalls<'a> = (&'a (dyn Any + Send + Sync), ChunksExact<'a, usize>);

/// Jobs of type `J`, each to be done for one or more calls.
pub struct Jobs<'a, J>(&'a [JobCalls<'a>], PhantomData<J>);

impl<'a, J: Any> Jobs<'a, J> {
    pub(crate) fn new(jobs: &'a [JobCalls<'a>]) -> Self {
        Self(jobs, PhantomData)
    }

    /// Each job, with its calls.
    pub fn iter(
        &self,
    ) -> impl Iterator<Item = (&'a J, ChunksExact<'a, usize>)> + Clone + use<'a, J> {
        self.0.iter().map(|(job, calls)| (job.downcast_ref().expect("one kind"), calls.clone()))
    }

    /// Each call, with its job.
    pub fn calls(&self) -> impl Iterator<Item = (&'a J, &'a [usize])> + Clone + use<'a, J> {
        self.iter().flat_map(|(job, calls)| calls.map(move |call| (job, call)))
    }
}

/// One formula over the elements of equally long tensors.
#[derive(Debug)]
pub struct SweepJob {
    /// The formula.
    pub kernel: Kernel,
    /// The number of elements.
    pub len: usize,
    /// The formula's coefficients, in order.
    pub coefficients: SmallVec<[f64; 16]>,
    /// What multiplies gradients.
    pub scale: GradientScale<f64>,
    /// The formula's operands, in order. Only one whose role reduces can be a sum.
    pub operands: SmallVec<[(Role, Operand); MAX_OPERANDS - 1]>,
    /// Scratch for each sum's part in each chunk: `[sums, chunks]` of [`StoredSum`].
    pub partials: Option<View>,
    /// Numbers the elements for randomness, where their positions do not.
    pub numbering: Option<Numbering>,
    /// Whether stochastic rounding is [salted](crate::noise::salted), in the roles that can be.
    pub is_salted: bool,
    /// Four bytes, to be made non-zero if the gradient has an element that is not finite.
    pub nonfinite: Option<View>,
    /// One `f64` that multiplies the scale's `clip`. If it is negative, the sweep does nothing. Only a
    /// GPU is given one.
    pub control: Option<View>,
    /// The rows that the gradient has, if it is sparse.
    pub rows: Option<Rows>,
    /// The blocks of its arrays, if any has them. The elements are then in row-major order, any
    /// `rows` are the rows of the blocks, and the planes of scales are contiguous.
    pub blocks: Option<Blocks>,
}

/// The elements of a sweep over some rows. Its gradient has just those, and its other arrays are
/// whole: element `i` of the sweep is their element `numbers[i / len] * len + i % len`.
#[derive(Debug)]
pub struct Rows {
    /// Row-major `f64`, ascending.
    pub numbers: View,
    /// The elements in a row.
    pub len: usize,
    /// The rows in a whole array. A device must stay within them, whatever the numbers are.
    pub count: usize,
}

/// Where one call has a sum.
pub struct SumPlace {
    /// What it adds up.
    pub terms: Terms,
    /// The address of each chunk's part. With one chunk, that is the result itself.
    pub partials: usize,
    /// The address of the result.
    pub result: usize,
}

impl SweepJob {
    /// The number of chunks.
    pub fn chunks(&self) -> usize {
        match self.blocks {
            Some(blocks) => blocks.count(self.len).div_ceil(CHUNK / BLOCK),
            None => self.len.div_ceil(CHUNK),
        }
    }

    /// The elements of a chunk, which never cuts a block.
    pub fn chunk(&self, chunk: usize) -> Range<usize> {
        let start = |chunk: usize| match self.blocks {
            Some(blocks) => blocks.start(chunk * (CHUNK / BLOCK)),
            None => chunk * CHUNK,
        };
        start(chunk)..start(chunk + 1).min(self.len)
    }

    /// The rows by which an array in this role is reached, unless that has the sweep's own elements.
    pub fn rows_for(&self, role: Role) -> Option<&Rows> {
        self.rows.as_ref().filter(|_| role != Role::Gradient)
    }

    /// The sums of one call, in order.
    pub fn sums(&self, call: &[usize]) -> impl Iterator<Item = SumPlace> {
        let sums = self.operands.iter().filter_map(move |(role, operand)| match operand {
            Operand::Sum(view) => {
                Some((Terms::of(*role, self.kernel.precision), view.address(call)))
            }
            _ => None,
        });
        sums.enumerate().map(move |(row, (terms, result))| {
            let offset = row * self.chunks() * size_of::<StoredSum>();
            let partials = self.partials.as_ref().map_or(result, |it| it.address(call) + offset);
            SumPlace { terms, partials, result }
        })
    }

    /// Whether any operand takes random numbers.
    pub fn is_random(&self) -> bool {
        self.operands.iter().any(|(_, operand)| match operand {
            Operand::Array(array) => array.codec.is_random(),
            other => matches!(other, Operand::Noise(_)),
        })
    }
}

/// The sums of squares of each row and each column of a row-major stack of matrices, in `f64`.
///
/// Column `j` of a row goes to lane `j % ROW_LANES`, and the lanes are merged as a chunk's are. A
/// column is summed in order within each `BAND` of rows, and then the bands are summed in order.
#[derive(Debug)]
pub struct MarginsJob {
    /// The matrices: `[stack, rows, columns]`, none of them 0.
    pub matrices: View,
    /// The result for each row: `[stack, rows]`.
    pub rows: View,
    /// The result for each column: `[stack, columns]`.
    pub columns: View,
    /// Scratch for the columns' partial sums: `[stack, bands, columns]`.
    pub bands: View,
    /// For a gradient: larger magnitudes count as this, and those that are not finite as zero.
    pub bound: Option<f64>,
}

/// `out = alpha * left * right + beta * out`, for each matrix of a stack.
///
/// The views have three axes, none of length 0, and one dtype, `F32` or `F64`. A GPU also multiplies
/// `F16` into that or `F32`, and adds in `f32`. In each matrix, either the rows or the columns are
/// contiguous.
#[derive(Debug)]
pub struct ProductJob {
    /// `[stack, m, n]`.
    pub out: View,
    /// `[stack, m, k]`.
    pub left: View,
    /// `[stack, k, n]`.
    pub right: View,
    /// The factors and the promise of symmetry.
    pub form: ProductForm,
}

/// The scalars of a product, and what is known about it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ProductForm {
    /// Multiplies the product.
    pub alpha: f64,
    /// Multiplies what `out` held. With 0, `out` is not read.
    pub beta: f64,
    /// The result is symmetric in exact arithmetic, so one triangle may be computed and mirrored.
    pub symmetric: bool,
}

impl ProductForm {
    /// `out = left * right`.
    pub const PLAIN: Self = Self { alpha: 1.0, beta: 0.0, symmetric: false };
    /// `out = left * right`, known to be symmetric.
    pub const SYMMETRIC: Self = Self { symmetric: true, ..Self::PLAIN };
}

/// The inverse of each symmetric positive-definite block, after damping. The views are row-major.
#[derive(Debug)]
pub struct InverseJob {
    /// `[count, n, n]`. The place of a block that has no inverse is left as it was.
    pub out: View,
    /// `[count, n, n]`, none of them 0, in the same dtype: `F32` or `F64`.
    pub blocks: View,
    /// `[count]`: the code of each block's [`BlockStatus`](crate::linalg::BlockStatus), as `f64`.
    pub statuses: View,
    /// Added to each diagonal. Finite, and 0 or more.
    pub damping: f64,
}

/// The total of some sums.
#[derive(Debug)]
pub struct TotalJob {
    /// Each a [`StoredSum`], side by side.
    pub sums: View,
    /// What they add up.
    pub terms: Terms,
    /// One more.
    pub total: View,
}

/// One routine, for each matrix of some stacks.
#[derive(Debug)]
pub struct LinalgJob {
    /// What is done.
    pub routine: Routine,
    /// To what.
    pub stacks: Vec<Stack>,
}

/// The operands of a [`Routine`]. They are row-major, and their first axis counts the matrices.
#[derive(Clone, Debug)]
pub struct Stack {
    /// The matrices that are written, in `F32` or `F64`.
    pub out: Option<View>,
    /// Those that are only read, in the same dtype.
    pub input: Option<View>,
    /// Some `f64` for each matrix.
    pub numbers: Option<View>,
    /// For a routine that can fail, an `f64` for each matrix: 0 if it did not. A failure leaves that
    /// matrix of `out` as it was.
    pub statuses: Option<View>,
}

impl Stack {
    /// Either of its matrices.
    pub fn matrices(&self) -> &View {
        self.out.as_ref().or(self.input.as_ref()).expect("a routine takes matrices")
    }
}

/// What can be done to a matrix besides a product. The CPU has each in [`linalg`](crate::linalg).
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Routine {
    /// `out` gets the orthonormal factor of the QR of `input`, or of its transpose if it is wide.
    Qr,
    /// `out` is a square of orthonormal rows, and `input` their images under a symmetric matrix. The
    /// images are sorted by falling Rayleigh quotient and orthonormalised, and replace the rows.
    /// `numbers` gets the row that each came from, which after a failure is itself.
    SortedQr,
    /// The rows of `out` get the eigenvectors of the positive-semidefinite `input`, by rising eigenvalue.
    Eigenvectors,
    /// `out` gets the [`inverse_root`](crate::linalg::inverse_root) of `input`, scaled so that the
    /// largest entry of its diagonal is 1.
    InverseRoot {
        /// The order of the root.
        order: u32,
        /// Relative to the largest eigenvalue.
        ridge: f64,
    },
    /// `numbers` gets an estimate of the spectral norm of the positive-semidefinite `input`, or 0
    /// after a failure. It is no less than any entry of the diagonal. One column stands for a diagonal.
    SpectralNorm,
    /// Multiplies each column of `out` by the inverse of the transpose of the upper triangle `input`.
    /// A singular triangle gives numbers that are not finite.
    Solve {
        /// Each row, in place of each column.
        by_rows: bool,
    },
    /// In `[before, side, after]`, position `i` of the middle axis of `out` gets position `numbers[i]`
    /// of `input`.
    Permute,
    /// Zeroes `out` below its diagonal.
    UpperTriangle,
}

impl Routine {
    /// Whether its stacks have statuses.
    pub fn can_fail(self) -> bool {
        !matches!(self, Self::Solve { .. } | Self::Permute | Self::UpperTriangle)
    }
}
