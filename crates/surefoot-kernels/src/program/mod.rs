//! A method's step for one tensor, recorded once and run for every tensor like it.
//!
//! A program knows its arguments' shapes, dtypes and layouts, but not their addresses. Each *call*
//! of it supplies those. So a method reads as straight-line code for one tensor, while the
//! [`Runner`] does the same operation of all calls in one launch. And everything can be compiled and
//! allocated before the first write, so that a step happens whole or not at all.
//!
//! Misuse, such as mismatched shapes or a write that overlaps a read, is a bug in the method and
//! panics while recording. Those checks are what make running a program safe.

mod all_reduce;
mod host;
mod inverse;
mod linalg;
mod nonfinite;
mod runner;
mod schedule;
mod sweep;
mod workspaces;

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

pub use all_reduce::{Over, Reduction, Transport};
pub use inverse::block_inverse;
pub use nonfinite::NonFiniteGradients;
pub use runner::{Outcome, QueuedOutputs, Run, Runner};

use crate::binned::{StoredSum, Terms};
use crate::device::{
    InverseJob, LinalgJob, MarginsJob, ProductForm, ProductJob, SweepJob, TotalJob,
};
use crate::dtype::Dtype;
use crate::formula::GradientScale;
use crate::layout::{Axes, Layout};
use crate::noise::Numbering;
use crate::order::BAND;
use crate::region::Region;
use crate::view::SCRATCH;
pub use crate::view::{Array, Operand, View};
use all_reduce::AllReduce;
use host::HostJob;

/// The other arguments that the runner supplies. The caller's tensors follow.
const OUTPUTS: usize = 1;
const FLAGS: usize = 2;
const CONTROL: usize = 3;
const FIRST_TENSOR: usize = 4;

const SCRATCH_ALIGNMENT: usize = 256;
const SUM_LEN: usize = size_of::<StoredSum>() / size_of::<f64>();

/// A list of operations on tensors of one device.
pub struct Program {
    /// What sweeps multiply gradients by.
    pub scale: GradientScale<f64>,
    /// Makes sweeps of this shape draw their random numbers as part of a larger tensor.
    pub numbering: Option<Numbering>,
    /// Whether stochastic rounding takes a [salt](crate::noise::salted). At first it does.
    pub is_salted: bool,
    /// Makes sweeps that take a gradient cover only these rows of a
    /// [`SparseGrad`](crate::sparse::SparseGrad), whose values that gradient must be.
    pub rows: Option<View>,
    /// Its calls run after all those of earlier rounds, and so may write the same memory as they do.
    /// It must be 0 if the program has an all-reduce.
    pub round: usize,
    /// Makes sweeps follow the run's [control](Run::control). The program must have nothing else.
    pub is_controlled: bool,
    id: u64,
    ops: Vec<Op>,
    scratch_bytes: usize,
    outputs: usize,
    /// The arguments that have a flag, in the order of the flags.
    watched: [Option<u32>; 2],
    /// The outputs that say which matrices a routine has failed on.
    statuses: Vec<Range<usize>>,
    is_on_gpu: bool,
}

#[expect(clippy::large_enum_variant, reason = "a box would be allocated in every step")]
enum Op {
    Sweep(SweepJob),
    Margins(MarginsJob),
    Product(ProductJob),
    Inverse(InverseJob),
    Linalg(LinalgJob),
    Total(TotalJob),
    Host(HostJob),
    AllReduce(AllReduce),
}

impl Op {
    fn job(&self) -> &(dyn Any + Send + Sync) {
        match self {
            Op::Sweep(job) => job,
            Op::Margins(job) => job,
            Op::Product(job) => job,
            Op::Inverse(job) => job,
            Op::Linalg(job) => job,
            Op::Total(job) => job,
            Op::Host(job) => job,
            Op::AllReduce(job) => job,
        }
    }

    fn shares_launch_with(&self, other: &Op) -> bool {
        match (self, other) {
            (Op::Sweep(own), Op::Sweep(other)) => own.kernel == other.kernel,
            _ => std::mem::discriminant(self) == std::mem::discriminant(other),
        }
    }
}

impl Program {
    /// An empty program, in the memory of `ops`.
    fn new(mut ops: Vec<Op>, is_on_gpu: bool) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        ops.clear();
        Self {
            scale: GradientScale::NONE,
            numbering: None,
            is_salted: true,
            rows: None,
            round: 0,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            ops,
            scratch_bytes: 0,
            outputs: 0,
            watched: [None; 2],
            statuses: Vec::new(),
            is_on_gpu,
            is_controlled: false,
        }
    }

    fn view(&self, argument: usize, writable: bool, region: Region) -> View {
        View { program: self.id, argument: argument as u32, writable, region }
    }

    /// Whether its device is one, and so multiplies halves many times as fast as `f32`.
    pub fn is_on_gpu(&self) -> bool {
        self.is_on_gpu
    }

    /// Has sweeps report whether this gradient has an element that is not finite. Each call must
    /// then [name](Run::name) the watched gradients, of which there can be two.
    pub fn watch(&mut self, gradient: &View) {
        let free = self.watched.iter_mut().find(|argument| argument.is_none());
        *free.expect("too many watched gradients") = Some(gradient.argument);
    }

    /// What sweeps multiply gradients by, for the operations that do not.
    pub fn gradient_multiplier(&self) -> f64 {
        self.scale.unscale * self.scale.clip
    }

    /// A row-major temporary. It holds leftovers until it is written.
    pub fn scratch(&mut self, dtype: Dtype, shape: &[usize]) -> View {
        let layout = Layout::dense(shape).expect("scratch of a possible size");
        let (address, bytes) = (self.scratch_bytes, layout.len() * dtype.size());
        let end = address.checked_add(bytes.next_multiple_of(SCRATCH_ALIGNMENT));
        self.scratch_bytes = end.filter(|&end| end < usize::MAX / 4).expect("a possible size");
        self.view(SCRATCH, true, Region { address, dtype, layout })
    }

    /// A row-major `f64` temporary that comes back in [`Runner::outputs`].
    pub fn output(&mut self, shape: &[usize]) -> View {
        let layout = Layout::dense(shape).expect("an output of a possible size");
        let address = self.outputs * size_of::<f64>();
        self.outputs += layout.len();
        self.view(OUTPUTS, true, Region { address, dtype: Dtype::F64, layout })
    }

    /// How many numbers its outputs have so far, which is where the next will start.
    pub fn output_len(&self) -> usize {
        self.outputs
    }

    /// A sum in scratch.
    pub fn sum(&mut self) -> Operand {
        Operand::Sum(self.scratch(Dtype::F64, &[SUM_LEN]))
    }

    /// A sum among the outputs, where it is a [`StoredSum`].
    pub fn output_sum(&mut self) -> Operand {
        Operand::Sum(self.output(&[SUM_LEN]))
    }

    /// On a GPU, the total of the [`StoredSum`]s that a row-major view of `f64` holds.
    pub fn total(&mut self, sums: &View, terms: Terms) -> Operand {
        self.check_access(&[(sums, false)]);
        assert!(self.is_on_gpu && sums.is_dense() && sums.dtype() == Dtype::F64);
        let total = self.scratch(Dtype::F64, &[SUM_LEN]);
        self.ops.push(Op::Total(TotalJob { sums: sums.clone(), terms, total: total.clone() }));
        Operand::Sum(total)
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
        let with = |rows, columns| Axes::from_iter(outer.iter().copied().chain([rows, columns]));
        let row_sums = self.scratch(Dtype::F64, &with(rows, 1));
        let column_sums = self.scratch(Dtype::F64, &with(1, columns));
        let bands = self.scratch(Dtype::F64, &[stack, rows.div_ceil(BAND), columns]);
        self.ops.push(Op::Margins(MarginsJob {
            matrices,
            rows: row_sums.clone(),
            columns: column_sums.clone(),
            bands,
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
            let layout = view.layout().broadcast(&[stack, rows, columns]);
            let contiguous = layout.axes().skip(1).any(|(len, stride)| len == 1 || stride == 1);
            assert!(contiguous && !layout.is_empty(), "cannot multiply {layout:?}");
            view.with_layout(0, layout)
        });
        match (left.dtype(), right.dtype(), out.dtype()) {
            (Dtype::F16, Dtype::F16, Dtype::F16 | Dtype::F32) => {
                assert!(self.is_on_gpu && !form.symmetric)
            }
            (left, right, out) => assert!(left == out && right == out && out.size() >= 4),
        }
        let [o, l, r] = [&out, &left, &right].map(View::shape);
        assert!(
            o[1] == l[1] && l[2] == r[1] && r[2] == o[2],
            "cannot multiply {l:?} by {r:?} into {o:?}"
        );
        assert!(!form.symmetric || o[1] == o[2]);
        self.ops.push(Op::Product(ProductJob { out, left, right, form }));
    }

    /// Panics unless the views, each marked as written or not, can be used by one operation.
    fn check_access(&self, views: &[(&View, bool)]) {
        for (index, &(view, written)) in views.iter().enumerate() {
            assert_eq!(view.program, self.id, "the view belongs to another program");
            assert!(view.writable || !written, "the view is read-only");
            for &(other, other_written) in &views[..index] {
                let at_risk = (written || other_written) && view.argument == other.argument;
                assert!(
                    !(at_risk && view.region.overlaps(&other.region)),
                    "a written view is aliased"
                );
            }
        }
    }
}
