//! A tensor in scratch that is cut into blocks and multiplied along their axes.

use surefoot_kernels::layout::Axes;

use super::blocking::{Blocking, Factors, Stack};
use super::prelude::*;
use super::sweeps::{divide, fill, flush, multiply, squared_norms};

/// As many elements as the weight has. Each operation writes them to a spare buffer, which then
/// changes places with the first, so two buffers serve a whole step.
pub(super) struct Blocks<'a> {
    blocking: &'a Blocking,
    shape: Axes,
    data: View,
    spare: View,
}

/// Whether a factor multiplies as it is stored.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Factor {
    Plain,
    Transposed,
}

impl<'a> Blocks<'a> {
    pub fn new(step: &mut Recorder<'_>, blocking: &'a Blocking) -> Self {
        Self::with_shape(step, blocking, step.weight.shape())
    }

    /// For the weight's elements under another shape.
    pub fn with_shape(step: &mut Recorder<'_>, blocking: &'a Blocking, shape: &[usize]) -> Self {
        let (dtype, len) = (step.dtype(), step.weight.len());
        let [data, spare] = [(); 2].map(|()| step.program.scratch(dtype, &[len]));
        Self { blocking, shape: shape.into(), data, spare }
    }

    /// The elements under their own shape: before [`cut`](Self::cut), or after [`join`](Self::join).
    pub fn whole(&self) -> View {
        self.data.reshape(&self.shape)
    }

    /// The elements, block after block.
    pub fn flat(&self) -> &View {
        &self.data
    }

    /// Lays the elements out block after block.
    pub fn cut(&mut self, program: &mut Program) {
        self.rearrange(|stack, shape, from, to| {
            let grid = grid(stack, &from.reshape(shape));
            program.copy(part(to, stack).reshape(grid.shape()), grid);
        });
    }

    /// Undoes [`cut`](Self::cut).
    pub fn join(&mut self, program: &mut Program) {
        self.rearrange(|stack, shape, from, to| {
            let grid = grid(stack, &to.reshape(shape));
            program.copy(&grid, part(from, stack).reshape(grid.shape()));
        });
    }

    fn rearrange(&mut self, mut copy: impl FnMut(&Stack, &[usize], &View, &View)) {
        let Blocking { stacks, shape, .. } = self.blocking;
        // Cutting the first axis alone moves nothing.
        if stacks[0].cuts.iter().zip(shape).skip(1).any(|(cut, &len)| cut.len < len) {
            stacks.iter().for_each(|stack| copy(stack, shape, &self.data, &self.spare));
            self.swap();
        }
    }

    /// Multiplies each block along each preconditioned axis by its factor in `packed`.
    pub fn multiply(&mut self, program: &mut Program, packed: &View, form: Factor) {
        for axis in &self.blocking.axes {
            for factors in axis {
                self.multiply_along(program, factors, packed, form);
            }
            self.swap();
        }
    }

    /// [`multiply`](Self::multiply), from and to the whole tensor.
    pub fn rotate(&mut self, program: &mut Program, packed: &View, form: Factor) {
        self.cut(program);
        self.multiply(program, packed, form);
        self.join(program);
    }

    /// Leaves the result in the spare buffer.
    fn multiply_along(
        &self,
        program: &mut Program,
        factors: &Factors,
        packed: &View,
        form: Factor,
    ) {
        let &Factors { count, before, side, after, .. } = factors;
        let (from, to, by) =
            (around(&self.data, factors), around(&self.spare, factors), factors.of(packed));
        if factors.is_diagonal {
            return multiply(program, &to, &from, &by.reshape(&[count, 1, side, 1]));
        }
        let by = if form == Factor::Transposed { by.t() } else { by };
        let unfolded = self.unfolded(program, factors);
        if after == 1 {
            program.product(
                &to.reshape(&[count, before, side]),
                &unfolded.t(),
                &by.t(),
                ProductForm::PLAIN,
            );
        } else if before == 1 {
            program.product(&to.reshape(unfolded.shape()), &by, &unfolded, ProductForm::PLAIN);
        } else {
            program.product(&from.reshape(unfolded.shape()), &by, &unfolded, ProductForm::PLAIN);
            program.copy(to, from.reshape(&[count, side, before, after]).permute(&[0, 2, 1, 3]));
        }
    }

    /// The blocks as `[count, side, everything else]`. A middle axis needs a copy, in the spare buffer.
    fn unfolded(&self, program: &mut Program, factors: &Factors) -> View {
        let &Factors { count, before, side, after, .. } = factors;
        let mut axis_first = around(&self.data, factors).permute(&[0, 2, 1, 3]);
        if before > 1 && after > 1 {
            let copy = around(&self.spare, factors).reshape(axis_first.shape());
            program.copy(&copy, axis_first);
            axis_first = copy;
        }
        axis_first.reshape(&[count, side, before * after])
    }

    /// Multiplies each block along each axis by the inverse of the transpose of its upper triangle.
    pub fn solve(&mut self, program: &mut Program, triangles: &View) {
        for factors in self.blocking.factors() {
            let &Factors { count, before, side, after, .. } = factors;
            let (x, triangle) = (around(&self.data, factors), factors.of(triangles));
            if factors.is_diagonal {
                divide(program, &x, &triangle.reshape(&[count, 1, side, 1]));
                continue;
            }
            let (unfolded, by_rows) = (self.unfolded(program, factors), after == 1);
            let stored = if by_rows { unfolded.t() } else { unfolded.clone() };
            program.linalg(Routine::Solve { by_rows }, [Matrices::new(stored, triangle)]);
            if before > 1 && after > 1 {
                program.copy(
                    x,
                    unfolded.reshape(&[count, side, before, after]).permute(&[0, 2, 1, 3]),
                );
            }
        }
    }

    /// Reorders each block along each preconditioned axis. There is an order for each stack of factors.
    pub fn permute(&mut self, program: &mut Program, orders: &[View]) {
        let mut orders = orders.iter();
        for axis in &self.blocking.axes {
            let stacks = axis.iter().zip(&mut orders).map(|(factors, order)| {
                Matrices::new(around(&self.spare, factors), around(&self.data, factors))
                    .with_numbers(order)
            });
            program.linalg(Routine::Permute, stacks);
            self.swap();
        }
    }

    /// Moves each factor in `packed` to `beta` times itself plus `1 - beta` times `X X'`, where `X`
    /// is its block unfolded along its axis. Diagonals are always overwritten.
    pub fn average_grams(&self, program: &mut Program, packed: &View, beta: f64) {
        self.average_grams_of(program, self.blocking.factors(), packed, beta);
        if beta > 0.0 {
            flush(program, packed);
        }
    }

    /// The same, where `X` has first been multiplied along each other axis by its factor in `by`.
    pub fn average_whitened_grams(
        &self,
        program: &mut Program,
        packed: &View,
        beta: f64,
        by: &View,
    ) {
        let [data, spare] = [(); 2].map(|()| program.scratch(self.data.dtype(), self.data.shape()));
        let mut whitened = Self { blocking: self.blocking, shape: self.shape.clone(), data, spare };
        for (own, factors) in self.blocking.axes.iter().enumerate() {
            program.copy(&whitened.data, &self.data);
            for (_, axis) in
                self.blocking.axes.iter().enumerate().filter(|(other, _)| *other != own)
            {
                axis.iter().for_each(|it| whitened.multiply_along(program, it, by, Factor::Plain));
                whitened.swap();
            }
            whitened.average_grams_of(program, factors.iter(), packed, beta);
        }
        flush(program, packed);
    }

    fn average_grams_of<'f>(
        &self,
        program: &mut Program,
        factors: impl Iterator<Item = &'f Factors>,
        packed: &View,
        beta: f64,
    ) {
        for factors in factors {
            let (x, gram) = (self.unfolded(program, factors), factors.of(packed));
            if factors.is_diagonal {
                let sums = if x.is_dense() {
                    program.margins(&x).0
                } else {
                    program.margins(&x.t()).1.t()
                };
                program.copy(gram, sums);
            } else {
                program.product(
                    &gram,
                    &x,
                    &x.t(),
                    ProductForm { alpha: 1.0 - beta, beta, symmetric: true },
                );
            }
        }
    }

    /// For each stack, the squared norm of each block.
    pub fn squared_norms(&self, program: &mut Program) -> Vec<View> {
        let norms = |stack| squared_norms(program, &matrices(&self.data, stack));
        self.blocking.stacks.iter().map(norms).collect()
    }

    /// Multiplies each block by a number, given as [`squared_norms`](Self::squared_norms) gives them.
    pub fn scale(&mut self, program: &mut Program, by: &[View]) {
        for (stack, by) in self.blocking.stacks.iter().zip(by) {
            multiply(program, &matrices(&self.spare, stack), &matrices(&self.data, stack), by);
        }
        self.swap();
    }

    fn swap(&mut self) {
        std::mem::swap(&mut self.data, &mut self.spare);
    }
}

/// Makes every factor in `packed` the identity.
pub(super) fn set_identities(program: &mut Program, blocking: &Blocking, packed: &View) {
    fill(program, packed, 0.0);
    blocking.factors().for_each(|factors| fill(program, &diagonals(factors, packed), 1.0));
}

/// The diagonal entries of these factors.
pub(super) fn diagonals(factors: &Factors, packed: &View) -> View {
    if factors.is_diagonal { factors.of(packed) } else { factors.of(packed).diagonal() }
}

/// A stack's blocks where they lie in the whole tensor: the axes of the grid, then those of a block.
fn grid(stack: &Stack, whole: &View) -> View {
    let rank = stack.cuts.len();
    let covered = stack.cuts.iter().enumerate().fold(whole.clone(), |view, (axis, cut)| {
        view.narrow(axis, cut.start..cut.start + cut.count * cut.len)
    });
    let split: Axes = stack.cuts.iter().flat_map(|cut| [cut.count, cut.len]).collect();
    let order: Axes =
        (0..rank).map(|axis| 2 * axis).chain((0..rank).map(|axis| 2 * axis + 1)).collect();
    covered.reshape(&split).permute(&order)
}

fn part(flat: &View, stack: &Stack) -> View {
    flat.narrow(0, stack.elements.clone())
}

fn matrices(flat: &View, stack: &Stack) -> View {
    let (count, rows) = (stack.count(), stack.cuts[0].len);
    part(flat, stack).reshape(&[count, rows, stack.elements.len() / count / rows])
}

fn around(flat: &View, factors: &Factors) -> View {
    let &Factors { count, before, side, after, .. } = factors;
    flat.narrow(0, factors.elements.clone()).reshape(&[count, before, side, after])
}
