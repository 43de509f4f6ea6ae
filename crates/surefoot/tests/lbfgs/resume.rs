use surefoot::ErrorKind;
use surefoot::lbfgs::{Lbfgs, Method, Reason, Solver};
use surefoot_kernels::vector::Real;

use crate::{KINDS, Setup, badly_scaled, evaluate, in_units, rosenbrock, widened};

fn resumes_after_every_evaluation<T: Real>() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("solver.safetensors");
    for kind in KINDS {
        let (setup, options) = (Setup::<T>::new(kind, 5, 130), Lbfgs::new().history_size(3));
        let [mut steady, mut resumed] =
            [(); 2].map(|()| setup.solver(options.clone().max_evaluations(25)));
        loop {
            resumed.save(&path).unwrap();
            resumed = Solver::load(&path).unwrap();
            let points = [&mut steady, &mut resumed].map(|run| evaluate(run).map(|x| widened(&x)));
            assert_eq!(points[0], points[1], "{kind:?}");
            if points[0].is_none() {
                break;
            }
        }
        let [steady, resumed] =
            [steady, resumed].map(|run| (widened(run.x()), run.reason(), run.iterations()));
        assert_eq!(steady, resumed);
    }
}

#[test]
fn resume_is_exact() {
    resumes_after_every_evaluation::<f32>();
    resumes_after_every_evaluation::<f64>();
}

#[test]
fn resume_is_exact_throughout_the_checks() {
    type Objective = fn(&[f64], &mut [f64]) -> f64;
    // It starts on a saddle, has a variable that it ignores, and ends in a flat valley.
    let degenerate: Objective = |x, gradient| {
        let (gap, well) = (x[0] + 3.0 * x[1] - 1.0, x[2] * x[2] - 1.0);
        gradient.copy_from_slice(&[2.0 * gap, 6.0 * gap, 4.0 * well * x[2], 0.0]);
        1.0 + gap * gap + well * well
    };
    let runs: [(Objective, _, _); 4] = [
        (degenerate, vec![9.0, -7.0, 0.0, 2.0], Lbfgs::new()),
        (badly_scaled, in_units(&[0.5; 4]), Lbfgs::new()),
        (badly_scaled, in_units(&[0.5; 260]), Lbfgs::new().max_evaluations(25)),
        (rosenbrock, vec![0.5; 9], Lbfgs::new().method(Method::SsBroyden)),
    ];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("solver.safetensors");
    for (objective, start, options) in runs {
        let new = || Solver::new(options.clone(), &start)?.with_bounds(&[-9e6], &[9e6]);
        let (mut steady, mut resumed, mut gradient) =
            (new().unwrap(), new().unwrap(), start.clone());
        let reason = steady.minimize(objective).unwrap();
        assert!(reason.converged() || start.len() > 256, "{reason}");
        while let Some(x) = resumed.ask() {
            resumed.tell(objective(x, &mut gradient), &gradient).unwrap();
            resumed.save(&path).unwrap();
            resumed = Solver::load(&path).unwrap();
        }
        assert_eq!((resumed.x(), resumed.evaluations()), (steady.x(), steady.evaluations()));
    }
}

#[test]
fn a_restart_goes_on_from_a_limit() {
    for kind in KINDS {
        let setup = Setup::<f64>::new(kind, 5, 30);
        let [mut steady, mut halted] =
            [15_000, 5].map(|limit| setup.solver(Lbfgs::new().max_iterations(limit)));
        assert_eq!(halted.minimize(rosenbrock), Ok(Reason::IterationLimit));
        halted.restart(Lbfgs::new()).unwrap();
        for solver in [&mut steady, &mut halted] {
            assert!(solver.minimize(rosenbrock).unwrap().converged());
        }
        assert_eq!((halted.x(), halted.iterations() + 5), (steady.x(), steady.iterations()));
    }
}

#[test]
fn another_dtype_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("solver.safetensors");
    Solver::new(Lbfgs::new(), &[1.0_f32]).unwrap().save(&path).unwrap();
    assert_eq!(Solver::<f64>::load(&path).unwrap_err().kind(), ErrorKind::Mismatch);
}
