//! Plans decompositions and solves: calls of cuSOLVER and cuBLAS, between the kernels of `linalg.cu`.

use std::sync::Arc;

use surefoot_kernels::Result;
use surefoot_kernels::device::{Jobs, LinalgJob, Routine, Stack};
use surefoot_kernels::dtype::Dtype;
use surefoot_kernels::view::View;

use crate::launch::Grid;
use crate::native::{Allocation, Decomposition, Gemm, Lapack, Matrices, Trsm};
use crate::product::small;
use crate::queue::{Command, Queue};
use crate::source::{Source, THREADS};

/// Commands, and the scratch that they use.
pub(crate) type Plan = (Vec<Command>, Option<Arc<Allocation>>);

/// One matrix, as the `Matrix` of `linalg.cu`.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub dtype: Dtype,
    /// Those of a [`Stack`]'s views, or 0.
    pub addresses: [usize; 4],
    /// The number of vectors, and their length.
    pub sizes: [usize; 2],
    /// From one vector to the next, and from one element to the next.
    pub strides: [usize; 2],
    pub parameters: [f64; 2],
}

/// Writes the commands for matrices that take turns in one scratch.
pub(crate) struct Planner<'q> {
    queue: &'q Queue,
    pub commands: Vec<Command>,
    scratch: usize,
    needed: usize,
}

impl Matrix {
    /// One of a stack, with its rows for vectors.
    pub fn of(stack: &Stack, call: &[usize], index: usize) -> Self {
        let address = |view: &View| view.at(index).address(call);
        let addresses = [&stack.out, &stack.input, &stack.numbers, &stack.statuses]
            .map(|view| view.as_ref().map_or(0, address));
        let &[_, rows, columns, ..] = stack.matrices().shape() else { unreachable!("a stack") };
        Self {
            dtype: stack.matrices().dtype(),
            addresses,
            sizes: [rows, columns],
            strides: [columns, 1],
            parameters: [0.0; 2],
        }
    }
}

impl Planner<'_> {
    /// Plans once to learn how much scratch that takes, and again with its address.
    pub fn plan(queue: &Queue, write: impl Fn(&mut Planner<'_>) -> Result<()>) -> Result<Plan> {
        let mut planner = Planner { queue, commands: Vec::new(), scratch: 0, needed: 0 };
        write(&mut planner)?;
        let scratch = (planner.needed > 0)
            .then(|| queue.scratch.reserve(&queue.gpu, planner.needed))
            .transpose()?;
        if let Some(scratch) = &scratch {
            (planner.commands, planner.scratch) = (Vec::new(), scratch.address);
            write(&mut planner)?;
        }
        Ok((planner.commands, scratch))
    }

    /// The addresses of a matrix's faults, values, notes, copy and product, and of cuSOLVER's workspace.
    fn scratch_for(&mut self, matrix: &Matrix) -> [usize; 6] {
        let ([count, len], size, mut end) = (matrix.sizes, matrix.dtype.size(), self.scratch);
        let bytes = [
            16,
            count * size,
            count * size_of::<f64>(),
            count * len * size,
            count * count.min(len) * size,
            0,
        ];
        let addresses = bytes.map(|bytes| {
            end += bytes.next_multiple_of(256);
            end - bytes.next_multiple_of(256)
        });
        self.needed = self.needed.max(end - self.scratch);
        addresses
    }

    /// Clears the matrix's faults, and launches its first kernel.
    pub fn begin(&mut self, entry: &'static str, matrix: &Matrix) {
        let [faults, ..] = self.scratch_for(matrix);
        self.commands.push(Command::Clear(faults, 16));
        self.each_vector(entry, matrix);
    }

    pub fn each_vector(&mut self, entry: &'static str, matrix: &Matrix) {
        let scratch = self.scratch_for(matrix);
        self.launch(entry, matrix.sizes[0], matrix, scratch);
    }

    fn launch(&mut self, entry: &'static str, blocks: usize, matrix: &Matrix, scratch: [usize; 6]) {
        let mut grid = Grid::new(Source::Linalg(entry, matrix.dtype));
        grid.job(blocks).words(matrix.addresses).words(scratch.into_iter().take(5));
        grid.words(matrix.sizes).words(matrix.strides);
        matrix.parameters.into_iter().for_each(|value| _ = grid.real(Dtype::F64, value));
        self.commands.push(Command::Kernel(grid));
    }

    /// Has cuSOLVER work on the copy, whose vectors it takes for columns.
    pub fn decompose(&mut self, routine: Lapack, matrix: &Matrix) -> Result<()> {
        let [info, values, _, copy, _, work] = self.scratch_for(matrix);
        let (dtype, sizes) = (matrix.dtype, [small(matrix.sizes[1])?, small(matrix.sizes[0])?]);
        let mut call = Decomposition {
            routine,
            dtype,
            sizes,
            matrix: copy,
            values,
            info,
            workspace: (work, 0),
        };
        call.workspace.1 = self.queue.gpu.with_solver(|solver| solver.workspace(&call))?;
        self.needed =
            self.needed.max(work - self.scratch + call.workspace.1 as usize * dtype.size());
        self.commands.push(Command::Decompose(call));
        Ok(())
    }

    /// `product = left * right`, where `left` is square, and `right` a vector or the transpose of one
    /// like it.
    fn multiply(
        &mut self,
        matrix: &Matrix,
        [left, right]: [usize; 2],
        is_vector: bool,
    ) -> Result<()> {
        let ([.., product, _], n) = (self.scratch_for(matrix), small(matrix.sizes[0])?);
        let operands =
            [(left, false), (right, !is_vector), (product, false)].map(|(address, transposed)| {
                Matrices { dtype: matrix.dtype, address, transposed, leading: n, stride: 0 }
            });
        let sizes = [n, if is_vector { 1 } else { n }, n];
        self.commands.push(Command::Gemm(Gemm {
            tf32: false,
            stack: 1,
            sizes,
            alpha: 1.0,
            beta: 0.0,
            operands,
        }));
        Ok(())
    }

    fn apply(&mut self, routine: Routine, mut matrix: Matrix) -> Result<()> {
        let ([rows, columns], [out, input, ..]) = (matrix.sizes, matrix.addresses);
        match routine {
            Routine::Qr | Routine::SortedQr => {
                if routine == Routine::SortedQr {
                    matrix.parameters[0] = 1.0;
                    self.each_vector("rayleigh_quotients", &matrix);
                    self.each_vector("sort_by_quotient", &matrix);
                } else if rows >= columns {
                    (matrix.sizes, matrix.strides) = ([columns, rows], [1, columns]);
                }
                self.begin("load_vectors", &matrix);
                self.decompose(Lapack::Geqrf, &matrix)?;
                self.each_vector("note_signs", &matrix);
                self.decompose(Lapack::Orgqr, &matrix)?;
                self.each_vector("store_vectors", &matrix);
            }
            Routine::Eigenvectors => {
                self.begin("load_symmetric", &matrix);
                self.decompose(Lapack::Syevd, &matrix)?;
                self.each_vector("store_eigenvectors", &matrix);
            }
            Routine::InverseRoot { order, ridge } => {
                matrix.parameters = [-0.5 / f64::from(order), ridge];
                self.begin("load_symmetric", &matrix);
                self.decompose(Lapack::Syevd, &matrix)?;
                self.each_vector("weigh_eigenvectors", &matrix);
                let copy = self.scratch_for(&matrix)[3];
                self.multiply(&matrix, [copy, copy], false)?;
                self.each_vector("store_root", &matrix);
            }
            Routine::SpectralNorm if columns == 1 => {
                self.launch("norm_of_diagonal", 1, &matrix, [0; 6])
            }
            Routine::SpectralNorm => {
                let scratch = self.scratch_for(&matrix);
                self.launch("start_power_method", 1, &matrix, scratch);
                for _ in 0..2 {
                    self.multiply(&matrix, [input, scratch[3]], true)?;
                    self.launch("continue_power_method", 1, &matrix, scratch);
                }
            }
            // To cuBLAS every matrix is transposed, so the upper triangle is a lower one.
            Routine::Solve { by_rows } => {
                let (dtype, sizes) = (matrix.dtype, [small(columns)?, small(rows)?]);
                self.commands.push(Command::Trsm(Trsm {
                    dtype,
                    is_on_right: !by_rows,
                    sizes,
                    triangle: input,
                    x: out,
                }));
            }
            Routine::Permute | Routine::UpperTriangle => unreachable!("these take whole stacks"),
        }
        Ok(())
    }

    fn each_element(&mut self, entry: &'static str, stack: &Stack, call: &[usize]) {
        let (shape, len) = (stack.matrices().shape(), stack.matrices().len());
        let sizes = *shape.last_chunk().expect("a stack");
        let matrix = Matrix { sizes, strides: [len, len / shape[0]], ..Matrix::of(stack, call, 0) };
        self.launch(entry, len.div_ceil(THREADS), &matrix, [0; 6]);
    }
}

pub(crate) fn plan(queue: &Queue, jobs: &Jobs<'_, LinalgJob>) -> Result<Plan> {
    Planner::plan(queue, |planner| {
        for (LinalgJob { routine, stacks }, call) in jobs.calls() {
            for stack in stacks {
                match routine {
                    Routine::Permute => planner.each_element("permute", stack, call),
                    Routine::UpperTriangle => planner.each_element("upper_triangle", stack, call),
                    _ => (0..stack.matrices().shape()[0]).try_for_each(|index| {
                        planner.apply(*routine, Matrix::of(stack, call, index))
                    })?,
                }
            }
        }
        Ok(())
    })
}
