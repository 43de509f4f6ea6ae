//! A plain `f64` matrix that shares no code with the library, to state identities in.

use std::ops::Mul;

use surefoot::linalg::{MatMut, MatRef};
use surefoot::{ErrorKind, Result};
use surefoot_kernels::testing::uniform;
use surefoot_kernels::vector::Real;

#[derive(Clone, Debug, PartialEq)]
pub struct Dense<T = f64> {
    pub rows: usize,
    pub cols: usize,
    pub data: Vec<T>,
}

impl<T: Real> Dense<T> {
    pub fn from_fn(rows: usize, cols: usize, element: impl Fn(usize, usize) -> f64) -> Self {
        let data =
            (0..rows * cols).map(|at| T::from_double(element(at / cols, at % cols))).collect();
        Self { rows, cols, data }
    }

    /// An output that shows whether it was written.
    pub fn sevens(rows: usize, cols: usize) -> Self {
        Self::from_fn(rows, cols, |_, _| 7.0)
    }

    pub fn at(&self, row: usize, col: usize) -> f64 {
        self.data[row * self.cols + col].to_double()
    }

    pub fn cast<U: Real>(&self) -> Dense<U> {
        Dense::from_fn(self.rows, self.cols, |row, col| self.at(row, col))
    }

    pub fn view(&self) -> MatRef<'_, T> {
        MatRef::new(&self.data, self.rows, self.cols).unwrap()
    }

    pub fn view_mut(&mut self) -> MatMut<'_, T> {
        MatMut::new(&mut self.data, self.rows, self.cols).unwrap()
    }
}

impl Dense {
    pub fn random(seed: u64, rows: usize, cols: usize) -> Self {
        Self { rows, cols, data: uniform(seed, rows * cols) }
    }

    pub fn diagonal(values: &[f64]) -> Self {
        Self::from_fn(values.len(), values.len(), |i, j| if i == j { values[i] } else { 0.0 })
    }

    pub fn identity(n: usize) -> Self {
        Self::diagonal(&vec![1.0; n])
    }

    /// A dense symmetric matrix with these eigenvalues. The seed alone sets its eigenvectors.
    pub fn with_spectrum(seed: u64, values: &[f64]) -> Self {
        let n = values.len();
        let mut a = Self::diagonal(values);
        for round in 0..n.min(12) as u64 {
            let v = Self::random(seed * 100 + round, n, 1);
            let v = v.map(|_, _, value| value / v.norm());
            let p = &a * &v;
            let along = (&v.t() * &p).data[0];
            let w = p.map(|row, _, value| 2.0 * (value - along * v.data[row]));
            a = a.map(|i, j, value| value - (v.data[i] * w.data[j] + w.data[i] * v.data[j]));
        }
        a
    }

    /// Positive definite, with eigenvalues spread evenly in their logarithm.
    pub fn with_condition(seed: u64, n: usize, condition: f64) -> Self {
        let value = |index| libm::pow(condition, -(index as f64) / (n.max(2) - 1) as f64);
        Self::with_spectrum(seed, &(0..n).map(value).collect::<Vec<_>>())
    }

    pub fn map(&self, change: impl Fn(usize, usize, f64) -> f64) -> Self {
        Self::from_fn(self.rows, self.cols, |row, col| change(row, col, self.at(row, col)))
    }

    pub fn times(&self, factor: f64) -> Self {
        self.map(|_, _, value| value * factor)
    }

    pub fn with(&self, row: usize, col: usize, value: f64) -> Self {
        self.map(|i, j, old| if (i, j) == (row, col) { value } else { old })
    }

    pub fn t(&self) -> Self {
        Self::from_fn(self.cols, self.rows, |row, col| self.at(col, row))
    }

    pub fn norm(&self) -> f64 {
        self.data.iter().map(|value| value * value).sum::<f64>().sqrt()
    }

    pub fn largest(&self) -> f64 {
        self.data.iter().fold(0.0, |max, value| value.abs().max(max))
    }

    #[track_caller]
    pub fn assert_near(&self, expected: &Self, bound: f64, what: &str) {
        assert_eq!((self.rows, self.cols), (expected.rows, expected.cols), "{what}");
        for (at, (value, expected)) in self.data.iter().zip(&expected.data).enumerate() {
            let error = (value - expected).abs();
            assert!(error <= bound, "{what}: element {at} is off by {error:e}, past {bound:e}");
        }
    }
}

impl Mul for &Dense {
    type Output = Dense;

    fn mul(self, other: &Dense) -> Dense {
        assert_eq!(self.cols, other.rows);
        let (cols, mut data) = (other.cols, vec![0.0; self.rows * other.cols]);
        for (row, step) in (0..self.rows).flat_map(|row| (0..self.cols).map(move |k| (row, k))) {
            let (sums, factor) = (&mut data[row * cols..][..cols], self.at(row, step));
            sums.iter_mut().zip(&other.data[step * cols..]).for_each(|(sum, b)| *sum += factor * b);
        }
        Dense { rows: self.rows, cols, data }
    }
}

/// The rounding that a stable method may leave in an element of a size-`n` problem of scale 1.
pub fn rounding<T: Real>(n: usize) -> f64 {
    6.0 * (n as f64).sqrt() * T::LIMITS.epsilon
}

#[track_caller]
pub fn assert_refused<R>(result: Result<R>, kind: ErrorKind, cause: &str) {
    let Err(error) = result else { panic!("expected an error about {cause:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(cause), "{error} does not mention {cause:?}");
}
