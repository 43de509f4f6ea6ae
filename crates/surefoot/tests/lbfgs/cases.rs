//! Inputs on which minimisers are known to go wrong.

use surefoot::ErrorKind;
use surefoot::lbfgs::{Lbfgs, Reason, Solver};

use crate::rosenbrock;

const EVERYWHERE: [f64; 2] = [f64::NEG_INFINITY, f64::INFINITY];

/// Minimises a function of one variable, given as its value and slope.
fn minimize(start: f64, [lower, upper]: [f64; 2], f: impl Fn(f64) -> (f64, f64)) -> Solver<f64> {
    let solver = Solver::new(Lbfgs::new(), &[start]).unwrap();
    let mut solver = solver.with_bounds(&[lower], &[upper]).unwrap();
    while let Some(&[x]) = solver.ask() {
        assert!(x.is_finite() && (lower..=upper).contains(&x), "asked for {x}");
        let (value, slope) = f(x);
        solver.tell(value, &[slope]).unwrap();
    }
    solver
}

fn assert_reaches(solver: &Solver<f64>, minimum: f64) {
    let (x, reason) = (solver.x()[0], solver.reason().unwrap());
    assert!(reason.converged() && (x - minimum).abs() < 1e-4, "{reason}, at {x}");
}

#[test]
fn backs_off_from_non_finite_trials() {
    for bounds in [EVERYWHERE, [0.0, 10.0]] {
        for start in [5.0, 1e-6, 9.9] {
            assert_reaches(&minimize(start, bounds, |x| (x - x.ln(), 1.0 - 1.0 / x)), 1.0);
        }
        // The value stays finite, and only the gradient fails.
        let root = |x: f64| (x.abs() - 2.0 * x.abs().sqrt(), 1.0 - 1.0 / x.sqrt());
        assert_reaches(&minimize(9.0, bounds, root), 1.0);
    }
    let narrow = |x: f64| if x.abs() < 1e-9 { (1e18 * x * x, 2e18 * x) } else { (f64::NAN, 0.0) };
    assert!(minimize(5e-10, EVERYWHERE, narrow).value().unwrap() < 1e-9);
}

#[test]
fn ends_exactly_on_a_bound() {
    for start in [-4.0, 0.1, 0.2, 0.29, 0.3] {
        for slope in [-1.0, -1e-3, -7e5] {
            let solver = minimize(start, [0.1, 0.3], |x| (slope * x, slope));
            assert_eq!(
                (solver.x(), solver.reason()),
                (&[0.3][..], Some(Reason::GradientTolerance))
            );
        }
    }
}

#[test]
fn the_budget_holds() {
    for budget in 1..=30 {
        let mut solver = Solver::new(Lbfgs::new().max_evaluations(budget), &[-1.2, 1.0]).unwrap();
        let mut calls = 0;
        let reason = solver.minimize(|x, gradient| {
            calls += 1;
            rosenbrock::<f64>(x, gradient)
        });
        assert_eq!(
            (reason, calls, solver.evaluations()),
            (Ok(Reason::EvaluationLimit), budget, budget)
        );
        let value = rosenbrock(solver.x(), &mut [0.0; 2]);
        assert!(solver.value() == Some(value) && value <= 24.2);
    }
}

#[test]
fn concave_starts_and_solved_starts() {
    assert!(minimize(0.1, EVERYWHERE, |x| (x.cos(), -x.sin())).value().unwrap() < -1.0 + 1e-9);
    let solver = minimize(0.0, EVERYWHERE, |x| (x * x, 2.0 * x));
    assert_eq!((solver.iterations(), solver.reason()), (0, Some(Reason::GradientTolerance)));
    assert!(minimize(0.0, EVERYWHERE, |x| (x.cos(), -x.sin())).value().unwrap() < -1.0 + 1e-9);
    let mut empty = Solver::<f32>::new(Lbfgs::new(), &[]).unwrap();
    assert_eq!(empty.minimize(|_, _| 1.0), Ok(Reason::GradientTolerance));
}

#[test]
fn no_false_success() {
    let reason = |f: fn(f64) -> (f64, f64)| minimize(3.0, EVERYWHERE, f).reason().unwrap();
    assert_eq!(reason(|x| (x * x, -2.0 * x)), Reason::Stalled);
    assert_eq!(reason(|x| (x, 1.0)), Reason::EvaluationLimit);
    assert!(!reason(|x| (if x < 1.0 { f64::NAN } else { x * x }, 2.0 * x)).converged());
    assert!(!reason(|x| (if x < 1.0 { 1e30 } else { x * x }, 2.0 * x)).converged());
}

#[test]
fn a_pair_across_a_steep_wall_is_not_trusted() {
    for bounds in [EVERYWHERE, [-2.0, f64::INFINITY]] {
        for scale in [50.0_f64, 100.0, 200.0] {
            for start in [0.2, 0.3, 0.4, 0.45, 0.6, 0.7] {
                let wall = |x: f64| ((scale * x).cosh(), scale * (scale * x).sinh());
                assert_reaches(&minimize(start, bounds, wall), 0.0);
            }
        }
    }
}

#[test]
fn flat_steps_far_from_the_minimum_are_no_success() {
    // Powell's badly scaled function, on which SciPy reports success at 0.135.
    let mut solver = Solver::new(Lbfgs::new(), &[0.0_f64, 1.0]).unwrap();
    let reason = solver.minimize(|x, gradient| {
        let decays = [(-x[0]).exp(), (-x[1]).exp()];
        let (first, second) = (1e4 * x[0] * x[1] - 1.0, decays[0] + decays[1] - 1.0001);
        for i in 0..2 {
            gradient[i] = 2e4 * first * x[1 - i] - 2.0 * second * decays[i];
        }
        first * first + second * second
    });
    assert!(reason.unwrap().converged() && solver.value().unwrap() < 1e-6, "{:?}", solver.value());

    // Here every step is within both tolerances.
    let mut solver = Solver::new(Lbfgs::new(), &[-1.2, 1.0]).unwrap();
    let reason = solver.minimize(|x, gradient| {
        let value: f64 = rosenbrock(x, gradient);
        gradient.iter_mut().for_each(|slope| *slope *= 1e-12);
        1e-12 * value
    });
    assert!(reason.unwrap().converged() && (solver.x()[0] - 1.0).abs() < 0.05, "{:?}", solver.x());
}

#[test]
fn single_precision_converges_with_the_default_options() {
    for seed in 0..100 {
        let weight = |index: usize| 1.0 + ((7 * index + 13 * seed) % 31) as f32;
        let centre = |index: usize| 0.37 * weight(49 - index);
        let mut solver = Solver::new(Lbfgs::new(), &[0.0_f32; 50]).unwrap();
        let reason = solver.minimize(|x, gradient| {
            let terms = gradient.iter_mut().enumerate().map(|(index, slope)| {
                let gap = x[index] - centre(index);
                *slope = weight(index) * gap.tanh();
                weight(index) * (gap.abs() + (-2.0 * gap.abs()).exp().ln_1p())
            });
            terms.sum()
        });
        assert!(reason.unwrap().converged(), "{:?} with seed {seed}", solver.reason());
        let errors = solver.x().iter().enumerate().map(|(index, x)| (x - centre(index)).abs());
        let error = errors.fold(0.0, f32::max);
        assert!(error < 0.1, "{error} with seed {seed}");
    }
}

#[test]
fn bad_input_is_an_error_that_changes_nothing() {
    let new = || Solver::new(Lbfgs::new(), &[1.0, 2.0]).unwrap();
    let message = |result: surefoot::Result<Solver<f64>>| result.unwrap_err().to_string();
    assert!(message(Solver::new(Lbfgs::new(), &[f64::NAN])).contains("not finite"));
    assert!(message(Solver::new(Lbfgs::new().history_size(0), &[1.0])).contains("history_size"));
    assert!(message(new().with_bounds(&[0.0, 3.0], &[2.0])).contains("(3, 2) of variable 1"));
    assert!(message(new().with_bounds(&[0.0; 3], &[2.0])).contains("3 lower bounds"));
    assert!(message(new().with_l1(&[f64::NAN])).contains("L1 weight"));

    let mut solver = new();
    assert_eq!(solver.tell(1.0, &[1.0]).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(solver.tell(f64::NAN, &[1.0; 2]).unwrap_err().kind(), ErrorKind::NonFinite);
    assert_eq!(solver.tell(1.0, &[1.0, f64::INFINITY]).unwrap_err().kind(), ErrorKind::NonFinite);
    assert_eq!((solver.evaluations(), solver.ask()), (0, Some(&[1.0, 2.0][..])));
    assert!(solver.minimize(rosenbrock).unwrap().converged());
    assert_eq!(solver.tell(1.0, &[0.0; 2]).unwrap_err().kind(), ErrorKind::InvalidInput);
}
