//! A method's step for one tensor, recorded now and run later.
//!
//! Recording first has two uses. Everything can be compiled and allocated before the first write,
//! so a step happens whole or not at all. And a method reads as straight-line code for one tensor,
//! while the [`Runner`] batches the same operation of all tensors into one launch.
//!
//! Misuse, such as mismatched shapes or a write that overlaps a read, is a bug in the method and
//! panics while recording. Those checks are what make running a program safe.

mod blocks;
mod host;
mod meeting;
mod nonfinite;
mod runner;
mod station;
mod sweep;
mod view;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::SmallVec;

pub use nonfinite::NonFiniteGradients;
pub use runner::{Outcome, Prepared, Runner};
pub use station::Decomposition;
pub use view::{Operand, View};

use crate::device::{Device, InverseJob, MarginsJob, Numbering, ProductForm, ProductJob, SweepJob};
use crate::dtype::Dtype;
use crate::formula::{GradientScale, Kernel};
use crate::layout::Layout;
use crate::order::BAND;
use crate::region::Region;
use crate::tensor::Tensor;
use host::HostJob;
use meeting::Meeting;

/// How many programs are worth a thread, to record them.
pub const RECORDING_BATCH: usize = 128;

/// A list of operations on tensors of one device.
pub struct Program<'a> {
    id: u64,
    device: &'a Arc<dyn Device>,
    tensors: usize,
    ops: Vec<Op>,
    scratch_bytes: usize,
    outputs: usize,
    /// Whether it has a meeting.
    meets: bool,
    scale: GradientScale<f64>,
    numbering: Option<Numbering>,
    is_salted: bool,
    /// The gradients to report on: which tensor each is, and its name.
    watched: SmallVec<[(usize, &'a str); 2]>,
}

enum Op {
    Sweep(Kernel, SweepJob),
    Margins(MarginsJob),
    Product(ProductJob),
    Inverse(InverseJob),
    Host(HostJob),
    Meeting(Meeting),
}

/// Scratch and outputs get their memory only when the program is about to run. Until then their
/// addresses count from these, where no device has memory.
const UNPLACED_SCRATCH: usize = 2 << (usize::BITS - 2);
const UNPLACED_OUTPUTS: usize = 3 << (usize::BITS - 2);
const SCRATCH_ALIGNMENT: usize = 256;

impl<'a> Program<'a> {
    /// An empty program, whose sweeps multiply gradients by `scale`.
    pub fn new(device: &'a Arc<dyn Device>, scale: GradientScale<f64>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self {
            id,
            device,
            tensors: 0,
            // Most programs are one sweep, and there may be thousands of them.
            ops: Vec::with_capacity(1),
            scratch_bytes: 0,
            outputs: 0,
            meets: false,
            scale,
            numbering: None,
            is_salted: true,
            watched: SmallVec::new(),
        }
    }

    /// Makes sweeps of this shape draw their random numbers as part of a larger tensor.
    pub fn number_as(&mut self, numbering: Numbering) {
        self.numbering = Some(numbering);
    }

    /// Makes stochastic rounding depend on its keys alone, with no [salt](crate::noise::salted).
    pub fn omit_salt(&mut self) {
        self.is_salted = false;
    }

    /// Has [`Outcome::nonfinite`] give this name if a later sweep finds that the gradient has an
    /// element that is not finite.
    pub fn watch(&mut self, gradient: &View, name: &'a str) {
        self.watched.push((gradient.tensor, name));
    }

    /// What sweeps multiply gradients by, for the operations that do not.
    pub fn gradient_multiplier(&self) -> f64 {
        self.scale.unscale * self.scale.clip
    }

    /// Takes a tensor into the program.
    pub fn bind(&mut self, tensor: Tensor<'a>) -> View {
        assert_eq!(tensor.place(), self.device.id(), "a program runs on one device");
        assert!(
            tensor.region().bytes().end <= UNPLACED_SCRATCH || tensor.region().layout.is_empty()
        );
        let writable = tensor.is_writable();
        self.view(tensor.into_region(), writable)
    }

    /// A row-major temporary. It holds leftovers until it is written.
    pub fn scratch(&mut self, dtype: Dtype, shape: &[usize]) -> View {
        let layout = Layout::dense(shape).expect("scratch of a possible size");
        let address = UNPLACED_SCRATCH + self.scratch_bytes;
        self.scratch_bytes += (layout.len() * dtype.size()).next_multiple_of(SCRATCH_ALIGNMENT);
        assert!(self.scratch_bytes < UNPLACED_OUTPUTS - UNPLACED_SCRATCH);
        self.view(Region { address, dtype, layout }, true)
    }

    /// A row-major `f64` temporary that comes back in [`Outcome::outputs`].
    pub fn output(&mut self, shape: &[usize]) -> View {
        let layout = Layout::dense(shape).expect("an output of a possible size");
        let address = UNPLACED_OUTPUTS + self.outputs * size_of::<f64>();
        self.outputs += layout.len();
        self.view(Region { address, dtype: Dtype::F64, layout }, true)
    }

    /// How many numbers its outputs hold so far.
    pub fn output_count(&self) -> usize {
        self.outputs
    }

    fn view(&mut self, region: Region, writable: bool) -> View {
        self.tensors += 1;
        View { program: self.id, tensor: self.tensors, writable, region }
    }

    /// The sums of squares of each row and each column of `[.., rows, columns]`, in `f64`, shaped
    /// `[.., rows, 1]` and `[.., 1, columns]`.
    pub fn margins(&mut self, matrices: &View) -> (View, View) {
        self.bounded_margins(matrices, None)
    }

    /// The [`margins`](Self::margins) of a gradient as a sweep sees it, but for the
    /// [multiplier](Self::gradient_multiplier).
    pub fn gradient_margins(&mut self, gradient: &View) -> (View, View) {
        let largest = gradient.dtype().computed_in().limits().max_to_square();
        let bound = largest / self.gradient_multiplier().abs();
        self.bounded_margins(gradient, Some(bound.min(Dtype::F64.limits().max_to_square())))
    }

    fn bounded_margins(&mut self, matrices: &View, bound: Option<f64>) -> (View, View) {
        let [outer @ .., rows, columns] = matrices.shape() else { panic!("margins need matrices") };
        let (stack, rows, columns) = (outer.iter().product(), *rows, *columns);
        let matrices = self.dense(matrices).reshape(&[stack, rows, columns]);
        self.check_access(&[(&matrices, false)]);
        assert!(!matrices.is_empty());
        let row_sums = self.scratch(Dtype::F64, &[outer, &[rows, 1]].concat());
        let column_sums = self.scratch(Dtype::F64, &[outer, &[1, columns]].concat());
        let bands = self.scratch(Dtype::F64, &[stack, rows.div_ceil(BAND), columns]);
        self.ops.push(Op::Margins(MarginsJob {
            matrices: matrices.region,
            rows: row_sums.region.clone(),
            columns: column_sums.region.clone(),
            bands: bands.region,
            bound,
        }));
        (row_sums, column_sums)
    }

    /// `out = alpha * left * right + beta * out`, for matrices or `[stack, rows, columns]` stacks
    /// of them. An operand without a stack axis serves every matrix of the stack. Each matrix needs
    /// contiguous rows or contiguous columns.
    pub fn product(&mut self, out: &View, left: &View, right: &View, form: ProductForm) {
        self.check_access(&[(out, true), (left, false), (right, false)]);
        let stack = if let [stack, _, _] = out.shape() { *stack } else { 1 };
        let [out, left, right] = [out, left, right].map(|view| {
            let [.., rows, columns] = *view.shape() else { panic!("a product needs matrices") };
            let layout = view.region.layout.broadcast(&[stack, rows, columns]);
            let contiguous = layout.axes().skip(1).any(|(len, stride)| len == 1 || stride == 1);
            assert!(contiguous && !layout.is_empty(), "cannot multiply {layout:?}");
            assert!(view.dtype() == out.dtype() && !view.dtype().is_half());
            Region { layout, ..view.region }
        });
        let [o, l, r] = [&out, &left, &right].map(|region| region.layout.shape());
        assert!(
            o[1] == l[1] && l[2] == r[1] && r[2] == o[2],
            "cannot multiply {l:?} by {r:?} into {o:?}"
        );
        assert!(!form.symmetric || o[1] == o[2]);
        self.ops.push(Op::Product(ProductJob { out, left, right, form }));
    }

    /// Inverts the symmetric positive-definite blocks of a row-major `[count, n, n]`, after adding
    /// `damping` to their diagonals. See [`InverseJob`] for `statuses` and for bad blocks.
    pub fn invert_blocks(&mut self, out: &View, statuses: &View, blocks: &View, damping: f64) {
        self.check_access(&[(out, true), (statuses, true), (blocks, false)]);
        let (count, n, dtype) = (blocks.shape()[0], blocks.shape()[1], blocks.dtype());
        for (view, shape, dtype) in [
            (out, &[count, n, n][..], dtype),
            (blocks, &[count, n, n], dtype),
            (statuses, &[count], Dtype::F64),
        ] {
            assert!(
                view.is_dense()
                    && !view.is_empty()
                    && view.shape() == shape
                    && view.dtype() == dtype
            );
        }
        assert!(!dtype.is_half() && (0.0..=dtype.limits().max).contains(&damping));
        let [out, statuses, blocks] = [out, statuses, blocks].map(|view| view.region.clone());
        self.ops.push(Op::Inverse(InverseJob { out, blocks, statuses, damping }));
    }

    /// Panics unless the views, each marked as written or not, can be used by one operation.
    fn check_access(&self, views: &[(&View, bool)]) {
        for (index, &(view, written)) in views.iter().enumerate() {
            assert_eq!(view.program, self.id, "the view belongs to another program");
            assert!(view.writable || !written, "the view is read-only");
            for &(other, other_written) in &views[..index] {
                let at_risk = (written || other_written) && view.tensor == other.tensor;
                assert!(
                    !(at_risk && view.region.overlaps(&other.region)),
                    "a written view is aliased"
                );
            }
        }
    }
}
