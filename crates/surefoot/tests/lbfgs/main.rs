//! L-BFGS: the direction, the solver's promises, known traps, checkpoints and memory.

mod batch;
mod cases;
mod direction;
mod memory;
mod properties;
mod resume;

use surefoot::lbfgs::{Lbfgs, Solver};
use surefoot_kernels::testing::uniform;
use surefoot_kernels::vector::Real;

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

fn widened<T: Real>(vector: &[T]) -> Vec<f64> {
    vector.iter().map(|element| element.to_double()).collect()
}

/// A chain of Rosenbrock's valleys, which for two variables is his function.
fn rosenbrock<T: Real>(x: &[T], gradient: &mut [T]) -> T {
    let (mut value, mut carried) = (0.0, 0.0);
    for (out, pair) in gradient.iter_mut().zip(x.windows(2)) {
        let (here, next) = (pair[0].to_double(), pair[1].to_double());
        let (across, along) = (next - here * here, 1.0 - here);
        value += 100.0 * across * across + along * along;
        *out = T::from_double(carried - 400.0 * across * here - 2.0 * along);
        carried = 200.0 * across;
    }
    gradient[x.len() - 1] = T::from_double(carried);
    T::from_double(value)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Free,
    Bounded,
    Penalised,
    Both,
}

const KINDS: [Kind; 4] = [Kind::Free, Kind::Bounded, Kind::Penalised, Kind::Both];

/// A seeded start, and the bounds and weights that go with a kind.
struct Setup<T> {
    start: Vec<T>,
    lower: Vec<T>,
    upper: Vec<T>,
    l1: Vec<T>,
}

impl<T: Real> Setup<T> {
    fn new(kind: Kind, seed: u64, len: usize) -> Self {
        let draw = |offset: u64, used: bool, map: fn(f64) -> f64, otherwise: f64| {
            let numbers = uniform::<f64>(4 * seed + offset, len).into_iter();
            numbers.map(|u| T::from_double(if used { map(u) } else { otherwise })).collect()
        };
        let bounded = matches!(kind, Kind::Bounded | Kind::Both);
        let lower = |u: f64| if u < -0.5 { f64::NEG_INFINITY } else { 0.3 * u };
        let upper = |u: f64| if u > 0.5 { f64::INFINITY } else { (0.8 + u).max(0.3) };
        Self {
            start: draw(0, true, |u| u, 0.0),
            lower: draw(1, bounded, lower, f64::NEG_INFINITY),
            upper: draw(2, bounded, upper, f64::INFINITY),
            l1: draw(
                3,
                matches!(kind, Kind::Penalised | Kind::Both),
                |u| (1.0 + 2.0 * u).max(0.0),
                0.0,
            ),
        }
    }

    fn solver(&self, options: Lbfgs) -> Solver<T> {
        let solver = Solver::new(options, &self.start).unwrap();
        solver.with_bounds(&self.lower, &self.upper).unwrap().with_l1(&self.l1).unwrap()
    }
}

/// Evaluates Rosenbrock's function where the solver asks, and returns that point.
fn evaluate<T: Real>(solver: &mut Solver<T>) -> Option<Vec<T>> {
    let x = solver.ask()?.to_vec();
    let mut gradient = x.clone();
    solver.tell(rosenbrock(&x, &mut gradient), &gradient).unwrap();
    Some(x)
}

/// Multiplies each variable by a unit of its own.
fn in_units(x: &[f64]) -> Vec<f64> {
    x.iter().zip(UNITS.iter().cycle()).map(|(x, unit)| x * unit).collect()
}

const UNITS: [f64; 3] = [1e6, 1.0, 1e3];

/// Rosenbrock's function in those units, and so small that every point meets the tolerances.
fn badly_scaled(x: &[f64], gradient: &mut [f64]) -> f64 {
    let units = || UNITS.iter().cycle();
    let value =
        rosenbrock(&x.iter().zip(units()).map(|(x, unit)| x / unit).collect::<Vec<_>>(), gradient);
    gradient.iter_mut().zip(units()).for_each(|(slope, unit)| *slope *= 1e-9 / unit);
    1e-9 * value
}
