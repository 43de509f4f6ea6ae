//! Recording [routines](Routine): as a job for a GPU, or else as a task for the host.

use std::cmp::Reverse;
use std::slice::from_raw_parts_mut;

use smallvec::SmallVec;

use super::workspaces::{Decomposition, Workspaces};
use super::{Op, Program, View};
use crate::device::{LinalgJob, Routine, Stack};
use crate::dtype::Dtype;
use crate::linalg::routines::{self, Operands};
use crate::pool;
use crate::vector::Real;

impl Stack {
    /// The operands of a routine that writes `out` from `input`.
    pub fn new(out: impl Into<Option<View>>, input: impl Into<Option<View>>) -> Self {
        Self { out: out.into(), input: input.into(), numbers: None, statuses: None }
    }

    /// For a routine that takes or gives numbers.
    #[must_use]
    pub fn with_numbers(self, numbers: &View) -> Self {
        Self { numbers: Some(numbers.clone()), ..self }
    }

    /// Each of its views, with whether a routine may write it.
    fn views(&self) -> [Option<(&View, bool)>; 4] {
        let views = [&self.out, &self.input, &self.numbers, &self.statuses];
        std::array::from_fn(|index| views[index].as_ref().zip(Some(index != 1)))
    }

    /// Panics unless its views are what the routine needs.
    fn check(&self, routine: Routine) {
        let (dtype, shape) = (self.matrices().dtype(), self.matrices().shape());
        let (count, rows, columns) = (shape[0], shape[1], shape[2]);
        let square = |side| Some(vec![count, side, side]);
        let (own, sides) = (Some(shape.to_vec()), |side| Some(vec![count, side]));
        let expected = match routine {
            Routine::Qr => [own.clone(), own, None],
            Routine::SortedQr => [square(rows), square(rows), sides(rows)],
            Routine::Eigenvectors | Routine::InverseRoot { .. } => {
                [square(rows), square(rows), None]
            }
            Routine::SpectralNorm => {
                [None, if columns == 1 { own } else { square(rows) }, sides(1)]
            }
            Routine::Solve { by_rows } => [own, square(if by_rows { columns } else { rows }), None],
            Routine::Permute => [own.clone(), own, sides(columns)],
            Routine::UpperTriangle => [square(rows), None, None],
        };
        assert!(dtype.size() >= 4 && shape.len() == 3 + usize::from(routine == Routine::Permute));
        let given = [(&self.out, dtype), (&self.input, dtype), (&self.numbers, Dtype::F64)];
        for ((view, dtype), shape) in given.into_iter().zip(expected) {
            assert_eq!(view.as_ref().map(|it| it.shape().to_vec()), shape, "{routine:?}");
            assert!(view.iter().all(|it| it.dtype() == dtype && it.is_dense() && !it.is_empty()));
        }
    }
}

impl Program {
    /// Applies a routine to every matrix of some stacks. Each failure counts among the run's
    /// [fallbacks](super::Outcome::fallbacks), so a run with a routine that can fail waits for a GPU.
    pub fn linalg(&mut self, routine: Routine, stacks: impl IntoIterator<Item = Stack>) {
        let mut stacks = Vec::from_iter(stacks);
        for stack in &mut stacks {
            stack.check(routine);
            stack.statuses =
                routine.can_fail().then(|| self.output(&stack.matrices().shape()[..1]));
            let range = stack.statuses.as_ref().map(|it| self.among_outputs(it));
            self.statuses.extend(range);
        }
        // The largest first, so that threads finish together.
        stacks.sort_by_key(|stack| Reverse(stack.matrices().at(0).len()));
        let Some(dtype) = stacks.first().map(|it| it.matrices().dtype()) else { return };
        assert!(stacks.iter().all(|it| it.matrices().dtype() == dtype));
        let views = Vec::from_iter(stacks.iter().flat_map(|it| it.views()).flatten());
        if self.is_on_gpu {
            self.check_access(&views);
            return self.ops.push(Op::Linalg(LinalgJob { routine, stacks }));
        }

        let decompositions = stacks.iter().flat_map(|stack| {
            let &[count, rows, columns, ..] = stack.matrices().shape() else {
                unreachable!("checked")
            };
            let each = match routine {
                Routine::Qr | Routine::SortedQr => {
                    Some(Decomposition::Qr(rows.max(columns), rows.min(columns)))
                }
                Routine::Eigenvectors | Routine::InverseRoot { .. } => {
                    Some(Decomposition::Eigh(rows))
                }
                _ => None,
            };
            std::iter::repeat_n(each, count).flatten()
        });
        let (run, own) =
            (if dtype == Dtype::F64 { run::<f64> } else { run::<f32> }, stacks.clone());
        let task = move |addresses: &[usize], workspaces: &mut [Workspaces]| {
            // SAFETY: the addresses are those of the views, which `push_host` checks.
            unsafe { run(routine, &own, addresses, workspaces) };
            Ok(())
        };
        self.push_host(&views, dtype, decompositions.collect(), Box::new(task));
    }
}

/// # Safety
/// The addresses must be those of the stacks' views in order, and the written ones overlap no other.
unsafe fn run<T: Real>(
    routine: Routine,
    stacks: &[Stack],
    addresses: &[usize],
    workspaces: &mut [Workspaces],
) {
    /// One matrix's part of a view. Each is asked for once.
    fn part<E>(view: Option<(usize, usize)>, index: usize) -> (*mut E, usize) {
        let (address, len) = view.unwrap_or((align_of::<E>(), 0));
        (std::ptr::with_exposed_provenance_mut::<E>(address).wrapping_add(index * len), len)
    }
    let (mut addresses, mut matrices) = (addresses.iter(), SmallVec::<[_; 2]>::new());
    for stack in stacks {
        let shape = stack.matrices().shape();
        let [out, input, numbers, statuses] = stack.views().map(|view| {
            view.map(|(view, _)| {
                (*addresses.next().expect("one for each view"), view.len() / shape[0])
            })
        });
        matrices.extend((0..shape[0]).map(|index| {
            let ((out, out_len), (input, input_len)) =
                (part::<T>(out, index), part::<T>(input, index));
            let [numbers, status] = [numbers, statuses].map(|view| part::<f64>(view, index));
            // SAFETY: as for this function.
            unsafe {
                let (out, input) = (
                    from_raw_parts_mut(out, out_len),
                    std::slice::from_raw_parts(input, input_len),
                );
                let [numbers, status] =
                    [numbers, status].map(|(first, len)| from_raw_parts_mut(first, len));
                (Operands { shape: &shape[1..], out, input, numbers }, status)
            }
        }));
    }
    let workspaces = workspaces.iter_mut().map(Workspaces::of::<T>);
    pool::for_each_with(workspaces, matrices, |workspace, (operands, status)| {
        status.fill(f64::from(u8::from(routines::apply(routine, operands, workspace).is_err())));
    });
}
