//! What a device must do, and the jobs that it is given.

use std::fmt::{self, Debug};

use smallvec::SmallVec;

use crate::Result;
use crate::fields::Role;
use crate::formula::{GradientScale, Kernel};
use crate::layout::Layout;
use crate::noise::Key;
use crate::order::CHUNK;
use crate::region::Region;
use crate::vectors::Vectors;

/// An address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceId {
    /// The host.
    Cpu,
    /// The GPU with this ordinal.
    Cuda(usize),
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            DeviceId::Cpu => f.write_str("cpu"),
            DeviceId::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// Memory, and the few operations that every method is made of. Work happens in the order given,
/// though not necessarily before the call returns.
///
/// # Safety
/// Buffers and tensors rely on each method doing just what it says.
pub unsafe trait Device: Vectors + Debug + Send + Sync {
    /// Whose addresses this device understands.
    fn id(&self) -> DeviceId;

    /// The address of `bytes` (not 0) new bytes, all zero and aligned to 64.
    fn allocate(&self, bytes: usize) -> Result<usize>;

    /// Gives back an allocation.
    ///
    /// # Safety
    /// The arguments must be those of a live allocation of this device, which is not used again.
    unsafe fn free(&self, address: usize, bytes: usize);

    /// Copies from the host.
    ///
    /// # Safety
    /// The bytes at `address` must be this device's, and the caller's to write.
    unsafe fn upload(&self, address: usize, source: &[u8]) -> Result<()>;

    /// Copies to the host, after all earlier work.
    ///
    /// # Safety
    /// The bytes at `address` must be this device's, and the caller's to read.
    unsafe fn download(&self, address: usize, target: &mut [u8]) -> Result<()>;

    /// Gets what it takes to copy `bytes` (not 0) to the host without waiting.
    fn prepare_download(&self, bytes: usize) -> Result<Box<dyn Download>>;

    /// Does all that can be refused, such as compiling and allocating, and writes to no region.
    ///
    /// # Safety
    /// Every region must stay valid on this device until the launch has run or is dropped. A region
    /// that a job writes may overlap no other in the batch.
    unsafe fn prepare<'a>(&'a self, batch: Batch<'a>) -> Result<Launch<'a>>;
}

/// A copy to the host that is queued like other work, and read later.
pub trait Download: Send {
    /// Queues the copy.
    ///
    /// # Safety
    /// The bytes at `address` must be the device's, and the caller's to read.
    unsafe fn start(&mut self, address: usize) -> Result<()>;

    /// Whether [`wait`](Self::wait) would return at once.
    fn is_done(&self) -> bool;

    /// The bytes, once the copy and all earlier work have ended.
    fn wait(&mut self) -> Result<&[u8]>;
}

/// Prepared work. It fails only if the device does.
pub type Launch<'a> = Box<dyn FnOnce() -> Result<()> + 'a>;

/// Independent jobs of one kind.
pub enum Batch<'a> {
    /// Sweeps with one kernel.
    Sweep(Kernel, Vec<&'a SweepJob>),
    /// Sums of squares along rows and columns.
    Margins(Vec<&'a MarginsJob>),
    /// Matrix products.
    Product(Vec<&'a ProductJob>),
    /// Inverses of positive-definite blocks.
    Inverse(Vec<&'a InverseJob>),
}

/// One formula over the elements of equally long tensors.
#[derive(Debug)]
pub struct SweepJob {
    /// The number of elements.
    pub len: usize,
    /// The formula's coefficients, in order.
    pub coefficients: SmallVec<[f64; 12]>,
    /// What multiplies gradients.
    pub scale: GradientScale<f64>,
    /// The formula's operands, in order. A reduction's region is one `f64`.
    pub operands: Vec<(Role, Binding)>,
    /// Scratch for each reduction's result in each chunk: `f64`, `[reductions, chunks]`.
    pub partials: Option<Region>,
    /// Numbers the elements for randomness, where their positions do not.
    pub numbering: Option<Box<Numbering>>,
    /// Whether stochastic rounding is [salted](crate::noise::salted), in the roles that can be.
    pub is_salted: bool,
    /// The address of a `u32` to set to 1 if the gradient has an element that is not finite.
    pub nonfinite: Option<usize>,
}

impl SweepJob {
    /// Each reduction's role and result, and the address of its partial results.
    pub fn reductions(&self) -> impl Iterator<Item = (Role, &Binding, usize)> {
        let first = self.partials.as_ref().map_or(0, |partials| partials.address);
        let row_bytes = self.len.div_ceil(CHUNK) * size_of::<f64>();
        let reductions = self.operands.iter().filter(|(role, _)| role.reduces()).enumerate();
        reductions.map(move |(row, (role, binding))| (*role, binding, first + row * row_bytes))
    }

    /// Whether any operand takes random numbers.
    pub fn is_random(&self) -> bool {
        self.operands.iter().any(|(_, binding)| {
            matches!(binding, Binding::Noise(_) | Binding::Memory(_, Narrowing::Stochastic(_)))
        })
    }
}

/// What stands behind an operand.
#[derive(Debug)]
pub enum Binding {
    /// Nothing: it reads as zero, and what is written is dropped.
    Absent,
    /// Random numbers in (-1, 1).
    Noise(Key),
    /// Memory, and how it is rounded if it holds halves.
    Memory(Region, Narrowing<Box<Region>>),
}

/// How an `f32` result is stored in a tensor of halves.
#[derive(Clone, Debug)]
pub enum Narrowing<Master> {
    /// To nearest.
    Nearest,
    /// Stochastically.
    Stochastic(Key),
    /// To nearest, and unrounded in an `f32` master copy, which is also what is read.
    Master(Master),
}

/// An element's number is `first` plus its offset in `layout`. This lets a shard, or a tensor swept
/// in another order, draw the random numbers of the whole tensor in row-major order.
#[derive(Clone, Debug)]
pub struct Numbering {
    /// The number of the first element.
    pub first: usize,
    /// The whole tensor's strides.
    pub layout: Layout,
}

/// The sums of squares of each row and each column of a row-major stack of matrices, in `f64`.
///
/// Column `j` of a row goes to lane `j % ROW_LANES`, and the lanes are merged as a chunk's are. A
/// column is summed in order within each `BAND` of rows, and then the bands are summed in order.
#[derive(Debug)]
pub struct MarginsJob {
    /// The matrices: `[stack, rows, columns]`, none of them 0.
    pub matrices: Region,
    /// The result for each row: `[stack, rows]`.
    pub rows: Region,
    /// The result for each column: `[stack, columns]`.
    pub columns: Region,
    /// Scratch for the columns' partial sums: `[stack, bands, columns]`.
    pub bands: Region,
    /// For a gradient: larger magnitudes count as this, and those that are not finite as zero.
    pub bound: Option<f64>,
}

/// `out = alpha * left * right + beta * out`, for each matrix of a stack.
///
/// The regions have three axes, none of length 0, and one dtype, `F32` or `F64`. In each matrix,
/// either the rows or the columns are contiguous.
#[derive(Debug)]
pub struct ProductJob {
    /// `[stack, m, n]`.
    pub out: Region,
    /// `[stack, m, k]`.
    pub left: Region,
    /// `[stack, k, n]`.
    pub right: Region,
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

/// The inverse of each symmetric positive-definite block, after damping. The regions are row-major.
#[derive(Debug)]
pub struct InverseJob {
    /// `[count, n, n]`. The place of a block that has no inverse is left as it was.
    pub out: Region,
    /// `[count, n, n]`, none of them 0, in the same dtype: `F32` or `F64`.
    pub blocks: Region,
    /// `[count]`: the code of each block's [`BlockStatus`](crate::linalg::BlockStatus), as `f64`.
    pub statuses: Region,
    /// Added to each diagonal. Finite, and 0 or more.
    pub damping: f64,
}
