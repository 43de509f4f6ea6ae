//! Recording sweeps.

use smallvec::SmallVec;

use super::nonfinite::FLAG_BYTES;
use super::{CONTROL, FLAGS, Op, Operand, Program, SUM_LEN, View};
use crate::blocks::Blocks;
use crate::codec::Codec;
use crate::device::{Rows, SweepJob};
use crate::dtype::Dtype;
use crate::fields::{Fields, Role};
use crate::formula::{Formula, MAX_OPERANDS, MAX_SUMS};
use crate::kernel::Kernel;
use crate::lane::Lane;
use crate::layout::{Axes, Layout};
use crate::noise::Numbering;
use crate::region::Region;
use crate::{fields, formulas};

impl Program {
    /// Applies a formula to every element, computing as suits `dtype`.
    ///
    /// The first array gives the shape, and those that are only read are broadcast to it. No
    /// written view may overlap another view. Operands convert to and from the precision, but
    /// codecs other than a cast need `f32`.
    pub fn sweep<F: Formula>(
        &mut self,
        dtype: Dtype,
        k: F::Coefficients<f64>,
        x: F::Operands<Operand>,
    ) {
        let mut job = SweepJob {
            kernel: Kernel::of::<F>(dtype),
            len: 0,
            coefficients: SmallVec::new(),
            scale: self.scale,
            operands: SmallVec::new(),
            partials: None,
            numbering: None,
            is_salted: self.is_salted,
            nonfinite: None,
            control: self.is_controlled.then(|| {
                assert!(self.is_on_gpu);
                let layout = Layout::dense(&[]).expect("one element");
                self.view(CONTROL, false, Region { address: 0, dtype: Dtype::F64, layout })
            }),
            rows: None,
            blocks: None,
        };
        k.for_each(|_, value| job.coefficients.push(value));
        x.for_each(|field, operand| job.operands.push((field.role, operand)));
        let decoded = self.decode_cut_blocks(&mut job);
        self.complete(&mut job);
        self.ops.push(Op::Sweep(job));
        decoded.into_iter().for_each(|(array, scratch)| self.copy(array, scratch));
    }

    /// Replaces the arrays whose blocks the rows of a sparse gradient would cut with `f32` copies.
    /// Returns those that are written, each with its copy.
    fn decode_cut_blocks(&mut self, job: &mut SweepJob) -> Vec<(Operand, View)> {
        let (row, mut written) = (self.sparse_rows(job).map(|(_, row, _)| row), Vec::new());
        for (role, operand) in job.operands.iter_mut().filter(|_| row.is_some()) {
            if let Operand::Array(array) = operand
                && array.codec.has_blocks()
                && Some(Blocks::of(array.view.shape()).row) != row
            {
                let scratch = self.scratch(Dtype::F32, array.view.shape());
                let array = std::mem::replace(operand, (&scratch).into());
                self.copy(&scratch, array.clone());
                written.extend(role.writes().then_some((array, scratch)));
            }
        }
        written
    }

    /// For a sweep over a sparse gradient: the numbers of its rows, their length, and its elements.
    fn sparse_rows(&self, job: &SweepJob) -> Option<(View, usize, usize)> {
        let numbers = self.rows.clone()?;
        let values = job.operands.iter().find_map(|operand| match operand {
            (Role::Gradient, Operand::Array(array)) => Some(array.view.len()),
            _ => None,
        })?;
        let len = (values / numbers.len().max(1)).max(1);
        Some((numbers, len, values))
    }

    /// Copies between any layouts and codecs.
    pub fn copy(&mut self, to: impl Into<Operand>, from: impl Into<Operand>) {
        let (to, from) = (to.into(), from.into());
        let is_wide =
            |it: &Operand| matches!(it, Operand::Array(it) if it.view.dtype() == Dtype::F64);
        let dtype = if is_wide(&to) && is_wide(&from) { Dtype::F64 } else { Dtype::F32 };
        self.sweep::<Copying>(dtype, (), Ends { to, from });
    }

    /// The whole of a sparse gradient, in scratch of this shape. The program then forgets its
    /// [`rows`](Self::rows), and must not have a [`scale`](Self::scale) yet.
    pub fn densify(&mut self, values: &View, shape: &[usize]) -> View {
        let whole = self.scratch(values.dtype(), shape);
        self.sweep::<Copying>(
            values.dtype(),
            (),
            Ends { to: (&whole).into(), from: Operand::Absent },
        );
        let x = Scattered { whole: (&whole).into(), values: values.into() };
        self.sweep::<Scatter>(values.dtype(), (), x);
        self.rows = None;
        whole
    }

    /// The view itself if it is row-major, else a row-major copy.
    pub fn dense(&mut self, view: &View) -> View {
        if view.is_dense() {
            return view.clone();
        }
        let copy = self.scratch(view.dtype(), view.shape());
        self.copy(&copy, view);
        copy
    }

    /// Checks a sweep's operands, gives them one order of elements, and fills in the rest of it.
    fn complete(&mut self, job: &mut SweepJob) {
        for (role, operand) in &mut job.operands {
            if let (Operand::Sum(sum), Role::Read) = (&operand, role) {
                *operand = sum.at(0).into();
            }
        }
        self.check_operands(job);
        let lead = job.operands.iter().find_map(|(_, operand)| match operand {
            Operand::Array(array) => Some(array.view.layout().clone()),
            _ => None,
        });
        let lead = lead.expect("a sweep needs an array");
        let shape = lead.shape();
        job.len = lead.len();
        if let Some((numbers, len, values)) = self.sparse_rows(job) {
            self.check_access(&[(&numbers, false)]);
            assert!(numbers.is_dense() && numbers.dtype() == Dtype::F64);
            assert!(values == 0 || (values == len * numbers.len() && values <= lead.len()));
            (job.len, job.rows) = (values, Some(Rows { numbers, len, count: lead.len() / len }));
        }
        let is_sparse = job.rows.is_some();
        let has_blocks = |it: &Operand| matches!(it, Operand::Array(it) if it.codec.has_blocks());
        job.blocks = job.operands.iter().any(|(_, it)| has_blocks(it)).then(|| Blocks::of(shape));

        // Unless there are rows or blocks, any order gives the same result, so follow the lead's memory.
        let is_free = !is_sparse && job.blocks.is_none();
        let order: Option<Axes> = (is_free && !lead.is_dense()).then(|| lead.memory_order());
        let arrange = |layout: &Layout| match &order {
            None if layout.shape() == shape => layout.coalesced(),
            None => layout.broadcast(shape).coalesced(),
            Some(order) => layout.broadcast(shape).permuted(order).coalesced(),
        };
        for (role, operand) in &mut job.operands {
            let Operand::Array(array) = operand else { continue };
            let mut second = array.second.as_mut();
            if let Some(scales) = second.take_if(|_| array.codec.has_blocks()) {
                assert!(array.view.shape() == shape && scales.is_dense());
                assert_eq!(scales.shape(), &Blocks::shape_of_scales(shape)[..]);
                scales.region.layout = scales.layout().coalesced();
            }
            for plane in std::iter::once(&mut array.view).chain(second) {
                assert!(!role.writes() || plane.shape() == shape, "written views share one shape");
                plane.region.layout = match role {
                    Role::Gradient if is_sparse => plane.layout().coalesced(),
                    _ => arrange(plane.layout()),
                };
            }
            if !role.writes() {
                array.codec = array.codec.for_reading();
            }
            let flag = self.watched.iter().position(|&it| it == Some(array.view.argument));
            if let (Role::Gradient, Some(flag)) = (role, flag) {
                let layout = Layout::dense(&[]).expect("one element");
                let region = Region { address: flag * FLAG_BYTES, dtype: Dtype::F32, layout };
                job.nonfinite = Some(self.view(FLAGS, true, region));
            }
        }

        if job.is_random() {
            let shard =
                self.numbering.clone().filter(|it| it.layout.shape() == shape && !is_sparse);
            let own = || Some(Numbering { first: 0, layout: Layout::dense(shape).ok()? });
            job.numbering = (shard.or_else(|| order.as_ref().and_then(|_| own())))
                .map(|Numbering { first, layout }| Numbering { first, layout: arrange(&layout) });
        }
        let sums = job.operands.iter().filter(|(_, it)| matches!(it, Operand::Sum(_))).count();
        assert!(job.operands.len() < MAX_OPERANDS && sums <= MAX_SUMS);
        if sums > 0 && job.chunks() != 1 {
            job.partials = Some(self.scratch(Dtype::F64, &[sums, job.chunks(), SUM_LEN]));
        }
    }

    fn check_operands(&self, job: &SweepJob) {
        let mut views = SmallVec::<[(&View, bool); MAX_OPERANDS]>::new();
        for (role, operand) in &job.operands {
            if matches!(operand, Operand::Absent) {
                continue;
            }
            assert_eq!(role.reduces(), matches!(operand, Operand::Sum(_)), "only a sum reduces");
            match operand {
                Operand::Absent => {}
                Operand::Noise(_) => assert!(!role.writes(), "noise is read-only"),
                Operand::Sum(sum) => {
                    assert!(sum.is_dense() && (sum.dtype(), sum.len()) == (Dtype::F64, SUM_LEN));
                    views.push((sum, true));
                }
                Operand::Array(array) => {
                    let dtypes = array.codec.planes().into_iter().flatten();
                    assert!(
                        array.planes().map(View::dtype).eq(dtypes),
                        "the codec has other planes"
                    );
                    match array.codec {
                        Codec::Cast(dtype) => assert!(!dtype.is_half()),
                        _ => assert_eq!(job.kernel.precision, Dtype::F32),
                    }
                    views.extend(array.planes().map(|plane| (plane, role.writes())));
                }
            }
        }
        self.check_access(&views);
    }
}

fields! {
    struct Ends { to: Write, from: Read }
    struct Scattered { whole: Write, values: Gradient }
}

struct Scatter;

impl Formula for Scatter {
    type Coefficients<T> = ();
    type Operands<T> = Scattered<T>;

    const CLAMPS_GRADIENT: bool = false;

    #[inline(always)]
    fn apply<L: Lane>((): &(), x: &mut Scattered<L>) {
        x.whole = x.values;
    }
}

formulas! {
    fn Copying<L>(_: (), x: Ends<L>) {
        x.to = x.from;
    }
}
