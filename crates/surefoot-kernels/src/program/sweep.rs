//! Recording sweeps.

use smallvec::SmallVec;

use super::{Op, Operand, Program, View};
use crate::device::{Binding, Narrowing, Numbering, SweepJob};
use crate::dtype::Dtype;
use crate::fields::{Fields, Role};
use crate::formula::{Formula, Kernel, MAX_OPERANDS, MAX_SUMS};
use crate::layout::{Axes, Layout};
use crate::order::CHUNK;
use crate::region::Region;
use crate::{fields, formulas};

type Operands = SmallVec<[(Role, Operand); MAX_OPERANDS]>;

impl Program<'_> {
    /// Applies a formula to every element, computing as suits `dtype`.
    ///
    /// The first view that is not a reduction gives the shape. Views that are only read are
    /// broadcast to it, and a reduction's view is one `f64`. No written view may overlap another
    /// view. Operands convert to and from the precision, but halves need `f32`.
    pub fn sweep<F: Formula>(
        &mut self,
        dtype: Dtype,
        k: F::Coefficients<f64>,
        x: F::Operands<Operand>,
    ) {
        let mut coefficients = SmallVec::new();
        k.for_each(|_, value| coefficients.push(value));
        let mut operands = Operands::new();
        x.for_each(|field, operand| operands.push((field.role, operand)));
        self.record_sweep(Kernel::of::<F>(dtype), coefficients, &operands);
    }

    /// Copies between any layouts, and converts the dtype.
    pub fn copy(&mut self, to: impl Into<Operand>, from: impl Into<Operand>) {
        let (to, from) = (to.into(), from.into());
        let is_wide = |operand: &Operand| matches!(operand, Operand::Tensor(view, _) if view.dtype() == Dtype::F64);
        let dtype = if is_wide(&to) && is_wide(&from) { Dtype::F64 } else { Dtype::F32 };
        self.sweep::<Copying>(dtype, (), Ends { to, from });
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

    fn record_sweep(
        &mut self,
        kernel: Kernel,
        coefficients: SmallVec<[f64; 12]>,
        operands: &Operands,
    ) {
        self.check_operands(kernel, operands);
        let lead = operands.iter().find_map(|(role, operand)| match operand {
            Operand::Tensor(view, _) if !role.reduces() => Some(&view.region.layout),
            _ => None,
        });
        let lead = lead.expect("a sweep needs a tensor");
        let shape = lead.shape();

        // Without a reduction the order of elements is free, so follow the lead's memory.
        let reductions = operands.iter().filter(|(role, _)| role.reduces()).count();
        let order: Option<Axes> =
            (reductions == 0 && !lead.is_dense()).then(|| lead.memory_order());
        let arrange = |layout: &Layout| match &order {
            None if layout.shape() == shape => layout.coalesced(),
            None => layout.broadcast(shape).coalesced(),
            Some(order) => layout.broadcast(shape).permuted(order).coalesced(),
        };
        let place = |role: Role, view: &View| {
            assert!(!role.writes() || view.shape() == shape, "written views share one shape");
            Region { layout: arrange(&view.region.layout), ..view.region }
        };
        let bind = |role: Role, operand: &Operand| match operand {
            Operand::Absent => Binding::Absent,
            Operand::Noise(key) => Binding::Noise(*key),
            Operand::Tensor(view, _) if role.reduces() => {
                Binding::Memory(view.region.clone(), Narrowing::Nearest)
            }
            Operand::Tensor(view, narrowing) => Binding::Memory(
                place(role, view),
                match narrowing {
                    Narrowing::Master(master) => Narrowing::Master(Box::new(place(role, master))),
                    Narrowing::Stochastic(key) if role.writes() && view.dtype().is_half() => {
                        Narrowing::Stochastic(*key)
                    }
                    _ => Narrowing::Nearest,
                },
            ),
        };

        let shard = self.numbering.clone().filter(|numbering| numbering.layout.shape() == shape);
        let reordered =
            || Some(Numbering { first: 0, layout: order.as_ref().and(Layout::dense(shape).ok())? });
        let numbering = shard.or_else(reordered).map(|Numbering { first, layout }| {
            Box::new(Numbering { first, layout: arrange(&layout) })
        });
        // Which of the program's flags it is, until the runner gives those their addresses.
        let nonfinite = operands.iter().find_map(|operand| match operand {
            (Role::Gradient, Operand::Tensor(view, _)) => {
                self.watched.iter().position(|&(tensor, _)| tensor == view.tensor)
            }
            _ => None,
        });
        let operands =
            operands.iter().map(|(role, operand)| (*role, bind(*role, operand))).collect();
        let len = lead.len();
        let partials = (reductions > 0)
            .then(|| self.scratch(Dtype::F64, &[reductions, len.div_ceil(CHUNK)]).region);
        let (scale, is_salted) = (self.scale, self.is_salted);
        let job = SweepJob {
            len,
            coefficients,
            scale,
            operands,
            partials,
            numbering,
            is_salted,
            nonfinite,
        };
        self.ops.push(Op::Sweep(kernel, job));
    }

    fn check_operands(&self, kernel: Kernel, operands: &Operands) {
        let sums =
            operands.iter().filter(|(role, _)| matches!(role, Role::Sum | Role::SumOfSquares));
        assert!(operands.len() < MAX_OPERANDS && sums.count() <= MAX_SUMS);
        let mut views = SmallVec::<[(&View, bool); MAX_OPERANDS]>::new();
        for (role, operand) in operands {
            let written = role.writes() || role.reduces();
            let Operand::Tensor(view, narrowing) = operand else {
                assert!(!(written && matches!(operand, Operand::Noise(_))), "noise is read-only");
                continue;
            };
            assert!(!role.reduces() || (view.dtype(), view.len()) == (Dtype::F64, 1));
            assert!(!view.dtype().is_half() || kernel.precision == Dtype::F32);
            views.push((view, written));
            if let Narrowing::Master(master) = narrowing {
                assert!(view.dtype().is_half() && master.dtype() == Dtype::F32);
                views.push((master, written));
            }
        }
        self.check_access(&views);
    }
}

fields! {
    struct Ends { to: Write, from: Read }
}

formulas! {
    fn Copying<L>(_: (), x: Ends<L>) {
        x.to = x.from;
    }
}
