use surefoot::ErrorKind;
use surefoot::lbfgs::{Lbfgs, Reason, Solver};
use surefoot_kernels::vector::Real;

use crate::{KINDS, Setup, evaluate, rosenbrock, widened};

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
