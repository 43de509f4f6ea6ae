//! Sums over a whole tensor, of which this process may have only a shard.

use surefoot_kernels::binned::Terms;
use surefoot_kernels::fields::Role;
use surefoot_kernels::layout::Axes;
use surefoot_kernels::program::{Operand, Over, View};

use super::recorder::Recorder;
use super::shard::Shard;

impl<'a> Recorder<'a> {
    /// The shape of the whole tensor.
    pub fn whole_shape(&self) -> &'a [usize] {
        self.storage.shard.as_ref().map_or(self.weight.shape(), |shard| &shard.whole)
    }

    /// This shard's part of a view that broadcasts to the whole tensor.
    pub fn part(&self, view: &View) -> View {
        let Some(Shard { whole, offsets, .. }) = &self.storage.shard else { return view.clone() };
        let spanned = (0..view.shape().len()).filter(|&axis| view.shape()[axis] == whole[axis]);
        spanned.fold(view.clone(), |part, axis| {
            part.narrow(axis, offsets[axis]..offsets[axis] + self.weight.shape()[axis])
        })
    }

    /// Sums of squares over the whole tensor. `sweep` records the pass that adds up this shard's.
    pub fn sums_of_squares<const N: usize>(
        &mut self,
        sweep: impl FnOnce(&mut Self, [Operand; N]),
    ) -> [Operand; N] {
        let (shard, program) = (&self.storage.shard, &mut *self.program);
        let sums =
            [(); N].map(|()| if shard.is_some() { program.output_sum() } else { program.sum() });
        sweep(self, sums.clone());
        if let &Some(Shard { peers, .. }) = shard {
            let terms = Terms::of(Role::SumOfSquares, self.dtype());
            self.program.all_reduce(&sums, terms, Over::Peers(peers));
        }
        sums
    }

    /// The sums of squares of each row and each column of the whole gradient, not scaled.
    pub fn gradient_margins(&mut self) -> [View; 2] {
        let grad = self.grad.expect("a step has a gradient");
        let own =
            (!grad.is_empty()).then(|| <[View; 2]>::from(self.program.gradient_margins(grad)));
        let Some(Shard { ref whole, peers, .. }) = self.storage.shard else {
            return own.expect("a whole tensor has elements");
        };
        let shapes = [1, 2].map(|from_end| {
            let mut shape = whole.clone();
            shape[whole.len() - from_end] = 1;
            shape
        });
        let [rows, columns] = shapes.each_ref().map(|shape: &Axes| shape.iter().product::<usize>());
        let packed = self.program.output(&[rows + columns]);
        let sums = [(0..rows, &shapes[0]), (rows..rows + columns, &shapes[1])]
            .map(|(range, shape)| packed.narrow(0, range).reshape(shape));
        self.program.copy(&packed, Operand::Absent);
        for (sum, own) in sums.iter().zip(own.into_iter().flatten()) {
            self.program.copy(self.part(sum), own);
        }
        self.program.all_reduce_numbers(&packed, peers);
        sums
    }
}
