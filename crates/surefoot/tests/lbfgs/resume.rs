use surefoot::ErrorKind;
use surefoot::lbfgs::{Lbfgs, Solver};
use surefoot_kernels::vector::Real;

use crate::{KINDS, Setup, evaluate, widened};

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
fn another_dtype_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("solver.safetensors");
    Solver::new(Lbfgs::new(), &[1.0_f32]).unwrap().save(&path).unwrap();
    assert_eq!(Solver::<f64>::load(&path).unwrap_err().kind(), ErrorKind::Mismatch);
}
