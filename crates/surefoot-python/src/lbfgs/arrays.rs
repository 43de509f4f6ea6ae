//! L-BFGS on NumPy arrays.

use numpy::{Element, PyArray1, PyArray2, PyArrayMethods, PyReadonlyArray1};
use pyo3::prelude::*;
use surefoot::lbfgs;
use surefoot_kernels::vector::Real;

use super::{Ending, Options, ending};
use crate::error::raise;

pub(super) type Input<'py> = PyReadonlyArray1<'py, f64>;
pub(super) type Output<'py> = Bound<'py, PyArray1<f64>>;

/// One minimisation. Every array that it returns is new.
#[pyclass(module = "surefoot._native.lbfgs")]
pub struct Solver(lbfgs::Solver<f64>);

#[pymethods]
impl Solver {
    #[new]
    fn new(options: &Options, start: Input, limits: [Input; 3]) -> PyResult<Self> {
        let [lower, upper, l1] = limits.each_ref().map(|numbers| numbers.as_slice());
        let solver = lbfgs::Solver::new(options.0.clone(), start.as_slice()?).map_err(raise)?;
        // The penalty first: with one, bounds need none of the memory of L-BFGS-B.
        let solver = solver.with_l1(l1?).map_err(raise)?;
        solver.with_bounds(lower?, upper?).map(Self).map_err(raise)
    }

    fn ask<'py>(&self, py: Python<'py>) -> Option<Output<'py>> {
        self.0.ask().map(|x| PyArray1::from_slice(py, x))
    }

    /// Returns the number of iterations so far.
    fn tell(&mut self, py: Python<'_>, value: f64, gradient: Input) -> PyResult<u64> {
        let gradient = gradient.as_slice()?;
        py.detach(|| self.0.tell(value, gradient)).map_err(raise)?;
        Ok(self.0.iterations())
    }

    fn x<'py>(&self, py: Python<'py>) -> Output<'py> {
        PyArray1::from_slice(py, self.0.x())
    }

    fn value(&self) -> Option<f64> {
        self.0.value()
    }

    fn gradient<'py>(&self, py: Python<'py>) -> Option<Output<'py>> {
        self.0.gradient().map(|gradient| PyArray1::from_slice(py, gradient))
    }

    fn ending(&self) -> Option<Ending> {
        self.0.reason().map(ending)
    }

    fn pairs<'py>(&self, py: Python<'py>) -> Vec<[Output<'py>; 2]> {
        pairs(py, &self.0)
    }

    fn dense_product<'py>(&self, vector: Input<'py>) -> PyResult<Option<Output<'py>>> {
        dense_product(&self.0, vector)
    }

    fn is_checking(&self) -> bool {
        self.0.is_checking()
    }
}

pub(super) fn pairs<'py>(py: Python<'py>, solver: &lbfgs::Solver<f64>) -> Vec<[Output<'py>; 2]> {
    solver.pairs().map(|(s, y)| [s, y].map(|vector| PyArray1::from_slice(py, vector))).collect()
}

pub(super) fn dense_product<'py>(
    solver: &lbfgs::Solver<f64>,
    vector: Input<'py>,
) -> PyResult<Option<Output<'py>>> {
    let product = solver.dense_product(vector.as_slice()?).map_err(raise)?;
    Ok(product.map(|product| PyArray1::from_vec(vector.py(), product)))
}

/// `[g, s, y, out]` are row-major and of one dtype, with a pair in each row of `s` and `y`.
#[pyfunction]
pub fn direction(arrays: [Bound<'_, PyAny>; 4]) -> PyResult<()> {
    fn run<T: Real + Element>([g, s, y, out]: &[Bound<'_, PyAny>; 4]) -> PyResult<()> {
        let py = g.py();
        let g = g.cast::<PyArray1<T>>()?.try_readonly()?;
        let s = s.cast::<PyArray2<T>>()?.try_readonly()?;
        let y = y.cast::<PyArray2<T>>()?.try_readonly()?;
        let mut out = out.cast::<PyArray1<T>>()?.try_readwrite()?;
        let (g, out) = (g.as_slice()?, out.as_slice_mut()?);
        let [s, y] = [s.as_slice()?, y.as_slice()?].map(|rows| rows.chunks(g.len().max(1)));
        let pairs: Vec<_> = s.zip(y).collect();
        py.detach(|| lbfgs::direction(out, g, &pairs)).map_err(raise)
    }
    if arrays[0].is_instance_of::<PyArray1<f32>>() {
        run::<f32>(&arrays)
    } else {
        run::<f64>(&arrays)
    }
}
