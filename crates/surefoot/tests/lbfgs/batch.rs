use surefoot::ErrorKind;
use surefoot::lbfgs::{Batch, Lbfgs, Reason, Solver};
use surefoot_kernels::testing::{same_on_every_path, uniform};

use crate::rosenbrock;

const LEN: usize = 6;

#[test]
fn each_problem_ends_as_it_would_alone_even_beside_failures() {
    let mut starts = uniform::<f64>(0, 100 * LEN);
    starts[0] = f64::NAN;
    let ends = same_on_every_path("a batch", || {
        let batch = Batch::new(Lbfgs::new(), LEN, &starts).unwrap();
        let mut batch = batch.with_bounds(&[-2.0], &[0.9]).unwrap();
        let objective = |points: &[f64], rows: &[usize], values: &mut [f64], out: &mut [f64]| {
            for (at, (x, gradient)) in points.chunks(LEN).zip(out.chunks_mut(LEN)).enumerate() {
                values[at] = if rows[at] == 1 { f64::NAN } else { rosenbrock(x, gradient) };
            }
        };
        batch.minimize(objective).unwrap();
        let (failed, others) = batch.solvers().split_at(2);
        assert!(
            failed.iter().all(|it| (it.reason(), it.value()) == (Some(Reason::NonFinite), None))
        );
        others.iter().map(|it| (it.x().to_vec(), it.evaluations())).collect::<Vec<_>>()
    });
    for (start, end) in starts.chunks(LEN).skip(2).zip(ends) {
        let solver = Solver::new(Lbfgs::new(), start).unwrap();
        let mut solver = solver.with_bounds(&[-2.0], &[0.9]).unwrap();
        assert!(solver.minimize(rosenbrock).unwrap().converged());
        assert_eq!((solver.x().to_vec(), solver.evaluations()), end);
    }
}

#[test]
fn lengths_that_do_not_fit_are_refused() {
    let new = |variables| Batch::new(Lbfgs::new(), variables, &[0.0_f32; 6]);
    let errors = [
        new(4).unwrap_err(),
        new(0).unwrap_err(),
        new(3).unwrap().with_bounds(&[0.0; 2], &[1.0]).unwrap_err(),
        new(3).unwrap().tell(&[0.0; 2], &[0.0; 5]).unwrap_err(),
    ];
    assert!(errors.iter().all(|error| error.kind() == ErrorKind::InvalidInput), "{errors:?}");
}
