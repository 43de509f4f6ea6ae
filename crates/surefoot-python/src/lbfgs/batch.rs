//! A batch of minimisations on NumPy arrays, which are flat with one problem after another.

use std::collections::HashMap;

use numpy::{Element, PyArray1};
use pyo3::prelude::*;
use surefoot::lbfgs::{self, Solver};

use super::arrays::{self, Input, Output};
use super::{Ending, Options, ending};
use crate::error::raise;

type Array<'py, T> = Bound<'py, PyArray1<T>>;

/// Every array that it returns is new.
#[pyclass(module = "surefoot._native.lbfgs")]
pub struct Batch(lbfgs::Batch<f64>);

impl Batch {
    fn each<'py, T: Element, I: IntoIterator<Item = T>>(
        &self,
        py: Python<'py>,
        numbers: impl Fn(&Solver<f64>) -> I,
    ) -> Array<'py, T> {
        PyArray1::from_iter(py, self.0.solvers().iter().flat_map(numbers))
    }
}

#[pymethods]
impl Batch {
    #[new]
    fn new(
        options: &Options,
        variables: usize,
        starts: Input,
        bounds: [Input; 2],
    ) -> PyResult<Self> {
        let batch = lbfgs::Batch::new(options.0.clone(), variables, starts.as_slice()?);
        let (lower, upper) = (bounds[0].as_slice()?, bounds[1].as_slice()?);
        batch.and_then(|batch| batch.with_bounds(lower, upper)).map(Self).map_err(raise)
    }

    fn ask<'py>(&self, py: Python<'py>) -> Option<(Output<'py>, Array<'py, isize>)> {
        let (points, rows) = self.0.ask()?;
        let rows = PyArray1::from_iter(py, rows.iter().map(|&row| row as isize));
        Some((PyArray1::from_slice(py, points), rows))
    }

    fn tell(&mut self, py: Python<'_>, values: Input, gradients: Input) -> PyResult<()> {
        let (values, gradients) = (values.as_slice()?, gradients.as_slice()?);
        py.detach(|| self.0.tell(values, gradients)).map_err(raise)
    }

    fn is_checking<'py>(&self, py: Python<'py>) -> Array<'py, bool> {
        self.each(py, |solver| [solver.is_checking()])
    }

    fn x<'py>(&self, py: Python<'py>) -> Output<'py> {
        self.each(py, |solver| solver.x().to_vec())
    }

    /// NaN for a problem that has none.
    fn values<'py>(&self, py: Python<'py>) -> Output<'py> {
        self.each(py, |solver| [solver.value().unwrap_or(f64::NAN)])
    }

    /// NaN for a problem that has none.
    fn gradients<'py>(&self, py: Python<'py>) -> Output<'py> {
        self.each(py, |solver| {
            solver.gradient().map_or_else(|| vec![f64::NAN; solver.x().len()], <[f64]>::to_vec)
        })
    }

    fn iterations<'py>(&self, py: Python<'py>) -> Array<'py, i64> {
        self.each(py, |solver| [solver.iterations() as i64])
    }

    /// The endings that occur, and each problem's position among them.
    fn endings<'py>(&self, py: Python<'py>) -> (Vec<Option<Ending>>, Array<'py, usize>) {
        let (mut endings, mut positions) = (Vec::new(), HashMap::new());
        let each = self.0.solvers().iter().map(|solver| {
            *positions.entry(solver.reason()).or_insert_with(|| {
                endings.push(solver.reason().map(ending));
                endings.len() - 1
            })
        });
        let each = PyArray1::from_iter(py, each);
        (endings, each)
    }

    fn pairs<'py>(&self, py: Python<'py>, row: usize) -> Vec<[Output<'py>; 2]> {
        arrays::pairs(py, &self.0.solvers()[row])
    }

    fn dense_product<'py>(&self, row: usize, vector: Input<'py>) -> PyResult<Option<Output<'py>>> {
        arrays::dense_product(&self.0.solvers()[row], vector)
    }
}
