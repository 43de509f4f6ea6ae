//! What the matrix methods must do beyond the suite that every optimizer joins.

mod muon;
mod orthogonalize;
mod preconditioned;
mod stiefel;

use surefoot::linalg::{MatMut, MatRef, Workspace, eigh, symmetric_matmul};
use surefoot::{Algorithm, Optimizer, Param};
use surefoot_kernels::testing::uniform;
use surefoot_kernels::vector::Real;

/// One weight, which starts at zero, and its optimizer.
struct Run<T> {
    optimizer: Optimizer,
    shape: Vec<usize>,
    weight: Vec<T>,
    fallbacks: usize,
}

impl<T: Real> Run<T> {
    fn new(algorithm: impl Into<Algorithm>, shape: &[usize]) -> Self {
        let (optimizer, weight) =
            (Optimizer::new(algorithm).unwrap(), vec![T::default(); shape.iter().product()]);
        Self { optimizer, shape: shape.to_vec(), weight, fallbacks: 0 }
    }

    fn step(&mut self, grad: &[T]) -> &[T] {
        let report = self.optimizer.step([Param::new("w", &self.shape, &mut self.weight, grad)]);
        self.fallbacks += report.unwrap().fallbacks();
        &self.weight
    }

    /// The weight after steps on seeded gradients, each of which `prepare` may change.
    fn on_noise(mut self, steps: u64, prepare: impl Fn(Vec<T>) -> Vec<T>) -> Vec<T> {
        for step in 0..steps {
            self.step(&prepare(uniform(step, self.weight.len())));
        }
        assert_eq!(self.fallbacks, 0);
        self.weight
    }
}

fn transposed<T: Copy>(a: &[T], rows: usize) -> Vec<T> {
    (0..a.len()).map(|at| a[at % rows * (a.len() / rows) + at / rows]).collect()
}

fn widened<T: Real>(values: &[T]) -> Vec<f64> {
    values.iter().map(|value| value.to_double()).collect()
}

/// The length of the difference over the length of `expected`.
fn distance<T: Real>(found: &[T], expected: &[f64]) -> f64 {
    let error: f64 = widened(found).iter().zip(expected).map(|(x, y)| (x - y).powi(2)).sum();
    (error / expected.iter().map(|x| x * x).sum::<f64>()).sqrt()
}

/// The least and the largest.
fn singular_values<T: Real>(a: &[T], rows: usize) -> (f64, f64) {
    let (a, columns) = (widened(a), a.len() / rows);
    let (a, n) = (MatRef::new(&a, rows, columns).unwrap(), rows.min(columns));
    let wide = if rows > columns { a.t() } else { a };
    let (mut gram, mut vectors, mut values) = (vec![0.0; n * n], vec![0.0; n * n], vec![0.0; n]);
    symmetric_matmul(MatMut::new(&mut gram, n, n).unwrap(), 1.0, wide, wide.t(), 0.0).unwrap();
    let (vectors, gram) =
        (MatMut::new(&mut vectors, n, n).unwrap(), MatRef::new(&gram, n, n).unwrap());
    eigh(&mut values, vectors, gram, &mut Workspace::new()).unwrap();
    (values[0].max(0.0).sqrt(), values[n - 1].sqrt())
}
