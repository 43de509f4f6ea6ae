use surefoot::lbfgs::{Lbfgs, Method, Reason, Solver, direction};
use surefoot_kernels::testing::{fingerprint, same_on_every_path, uniform};
use surefoot_kernels::vector::Real;

use crate::{KINDS, Kind, Setup, badly_scaled, dot, evaluate, in_units, rosenbrock, widened};

fn keeps_its_promises<T: Real>(kind: Kind, seed: u64) {
    let (len, size) = ([2, 5, 70][seed as usize % 3], 1 + seed as usize % 7);
    let setup = Setup::<T>::new(kind, seed, len);
    let [lower, upper] = [&setup.lower, &setup.upper].map(|bound| widened(bound));
    let mut solver = setup.solver(Lbfgs::new().history_size(size));
    let (mut value, mut iterations) = (f64::INFINITY, 0);
    while let Some(trial) = evaluate(&mut solver) {
        let inside = |(i, x): (usize, &f64)| lower[i] <= *x && *x <= upper[i];
        assert!(widened(&trial).iter().enumerate().all(inside), "{kind:?} {seed}");

        let now = solver.value().unwrap().to_double();
        // In f32, the penalised value that is reported has been rounded.
        let moved = solver.iterations() > iterations && size_of::<T>() == 8;
        assert!(now < value || (now == value && !moved), "{kind:?} {seed}");
        (value, iterations) = (now, solver.iterations());

        let pairs: Vec<_> = solver.pairs().collect();
        assert!(pairs.len() <= size);
        assert!(pairs.iter().all(|(s, y)| dot(&widened(s), &widened(y)) > 0.0));
        if let Some(&(s, y)) = pairs.last().filter(|_| size_of::<T>() == 8) {
            let mut out = trial.clone();
            direction(&mut out, y, &pairs).unwrap();
            let (s, out) = (widened(s), widened(&out));
            let gap: Vec<f64> = s.iter().zip(out).map(|(s, out)| s + out).collect();
            assert!(dot(&gap, &gap) <= 1e-12 * dot(&s, &s), "the secant equation: {kind:?} {seed}");
        }
        if let Some(next) = solver.ask().filter(|_| kind == Kind::Free && size_of::<T>() == 8) {
            let step =
                next.iter().zip(solver.x()).map(|(to, from)| to.to_double() - from.to_double());
            let step: Vec<_> = step.collect();
            let is_probe = step.iter().filter(|&&it| it != 0.0).count() == 1;
            assert!(is_probe || dot(&step, &widened(solver.gradient().unwrap())) < 0.0);
        }
    }
    let reason = solver.reason().unwrap();
    let at_the_floor = size_of::<T>() == 4 && reason == Reason::Stalled;
    assert!(reason.converged() || at_the_floor, "{kind:?} {seed}: {reason}");

    let mut gradient = solver.x().to_vec();
    rosenbrock(solver.x(), &mut gradient);
    assert_eq!(widened(&gradient), widened(solver.gradient().unwrap()));
}

#[test]
fn every_iteration_keeps_its_promises() {
    for (kind, seed) in KINDS.into_iter().flat_map(|kind| (0..42).map(move |seed| (kind, seed))) {
        keeps_its_promises::<f64>(kind, seed);
        keeps_its_promises::<f32>(kind, seed);
    }
}

/// The minimum is far from 0, so the last digits of the gradient change no digit of the value.
#[test]
fn f64_reaches_a_gradient_norm_under_1e_10() {
    const LEN: usize = 100;
    for (kind, seed) in KINDS.into_iter().flat_map(|kind| (0..10).map(move |seed| (kind, seed))) {
        let (setup, pull) = (Setup::<f64>::new(kind, seed, LEN), uniform::<f64>(99, LEN));
        let mut solver = setup.solver(Lbfgs::new().gradient_tolerance(1e-12).value_tolerance(0.0));
        let reason = solver.minimize(|x, gradient| {
            let terms = (0..LEN).map(|i| {
                let (before, after) = (x[(i + LEN - 1) % LEN], x[(i + 1) % LEN]);
                gradient[i] = 3.0 * x[i] + x[i].powi(3) - before - after - 4.0 * pull[i];
                x[i] * (1.5 * x[i] + x[i].powi(3) / 4.0 - after - 4.0 * pull[i])
            });
            terms.sum()
        });
        assert_eq!(reason, Ok(Reason::GradientTolerance), "{kind:?} {seed}");

        // A minimum is a fixed point of the proximal gradient step.
        let residuals = solver.x().iter().zip(solver.gradient().unwrap()).enumerate();
        let residuals = residuals.map(|(i, (x, g))| {
            let shrunk = ((x - g).abs() - setup.l1[i]).max(0.0).copysign(x - g);
            (shrunk.clamp(setup.lower[i], setup.upper[i]) - x).powi(2)
        });
        assert!(residuals.sum::<f64>().sqrt() < 1e-10, "{kind:?} {seed}");
    }
}

fn fingerprints<T: Real>(len: usize, iterations: u64) -> [u64; 4] {
    KINDS.map(|kind| {
        let options = Lbfgs::new().history_size(4).max_iterations(iterations);
        let mut solver = Setup::<T>::new(kind, 1, len).solver(options);
        assert_eq!(solver.minimize(rosenbrock), Ok(Reason::IterationLimit));
        fingerprint(solver.x())
    })
}

#[test]
fn threads_and_instruction_sets_change_no_bit() {
    same_on_every_path("L-BFGS", || {
        (fingerprints::<f32>(70_001, 5), fingerprints::<f64>(70_001, 5))
    });
}

/// Of the whole of runs that the check must rescale or audit, and of a dense matrix in several bands.
#[test]
fn golden_checks_and_dense_iterates() {
    let results = same_on_every_path("the checks", || {
        [(5, Method::Lbfgs, 900), (300, Method::Lbfgs, 40), (600, Method::SsBroyden, 6)].map(
            |(len, method, iterations)| {
                let options = Lbfgs::new().method(method).max_iterations(iterations);
                let start = in_units(&uniform::<f64>(3, len));
                let mut solver = Solver::new(options, &start).unwrap();
                solver.minimize(badly_scaled).unwrap();
                fingerprint(solver.x())
            },
        )
    });
    assert_eq!(fingerprint::<f64>(bytemuck::cast_slice(&results)), 3_300_809_129_133_361_595);
}

#[test]
fn golden_iterates() {
    let both = || [fingerprints::<f32>(37, 8), fingerprints::<f64>(37, 8)];
    let hash = fingerprint::<f64>(bytemuck::cast_slice(&same_on_every_path("L-BFGS", both)));
    assert_eq!(hash, 342_471_743_279_135_412);
}
