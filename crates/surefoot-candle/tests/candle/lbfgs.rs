//! Minimising a closure.

use surefoot::lbfgs::{Lbfgs, Solver};
use surefoot_candle::minimize;

use super::*;

/// Rosenbrock's usual start, and a variable that it does not use.
fn start(dtype: DType) -> Result<Variables> {
    let number = |value: f64| Var::from_tensor(&Tensor::new(value, &Device::Cpu)?.to_dtype(dtype)?);
    Variables::new([("y", number(1.0)?), ("x", number(-1.2)?), ("unused", number(7.0)?)])
}

fn rosenbrock(variables: &Variables) -> candle_core::Result<Tensor> {
    let (x, y) = (get(variables, "x"), get(variables, "y"));
    (y.sub(&x.sqr()?)?.sqr()? * 100.0)? + x.affine(1.0, -1.0)?.sqr()?
}

#[test]
fn it_reaches_the_minimum() -> Result<()> {
    let variables = start(DType::F32)?;
    let mut solver = Solver::new(Lbfgs::new(), &variables.to_vec::<f32>()?)?;
    assert!(minimize(&variables, &mut solver, || rosenbrock(&variables))?.converged());
    let found = values(&variables);
    assert!(
        found.iter().zip([7.0, 1.0, 1.0]).all(|(x, best)| (x - best).abs() < 1e-2),
        "{found:?}"
    );
    Ok(())
}

#[test]
fn bounds_go_by_the_order_of_names() -> Result<()> {
    let variables = start(DType::F64)?;
    let mut solver = Solver::new(Lbfgs::new(), &variables.to_vec::<f64>()?)?
        .with_bounds(&[-9.0], &[9.0, 0.5, 9.0])?;
    assert!(minimize(&variables, &mut solver, || rosenbrock(&variables))?.converged());
    let found = values(&variables);
    assert!(found[..2] == [7.0, 0.5] && (found[2] - 0.25).abs() < 1e-5, "{found:?}");
    Ok(())
}

#[test]
fn a_failed_closure_leaves_the_accepted_point_and_the_run_goes_on() -> Result<()> {
    let variables = start(DType::F64)?;
    let fresh = || Solver::new(Lbfgs::new(), &[7.0, -1.2, 1.0]);
    minimize(&variables, &mut fresh()?, || rosenbrock(&variables))?;
    let expected = values(&variables);

    let (mut solver, mut calls) = (fresh()?, 0);
    let failure = minimize(&variables, &mut solver, || {
        calls += 1;
        if calls == 6 { Err(candle_core::Error::UnwrapNone) } else { rosenbrock(&variables) }
    });
    assert!(matches!(failure, Err(Error::Candle(candle_core::Error::UnwrapNone))));
    assert_eq!(values(&variables), solver.x());
    minimize(&variables, &mut solver, || rosenbrock(&variables))?;
    assert_eq!(values(&variables), expected);
    Ok(())
}

#[test]
fn what_cannot_be_minimised_is_refused() -> Result<()> {
    let variables = start(DType::F64)?;
    let loss = || rosenbrock(&variables);
    let mut solver = Solver::new(Lbfgs::new(), &variables.to_vec::<f64>()?)?;
    let detached = minimize(&variables, &mut solver, || Ok(loss()?.detach()));
    assert_refused(detached, ErrorKind::InvalidInput, None);
    let vector = minimize(&variables, &mut solver, || loss()?.broadcast_as(2));
    assert_refused(vector, ErrorKind::InvalidInput, None);

    let short = minimize(&variables, &mut Solver::new(Lbfgs::new(), &[0.0_f64; 2])?, loss);
    assert_refused(short, ErrorKind::Mismatch, None);
    let narrow = minimize(&variables, &mut Solver::new(Lbfgs::new(), &[0.0_f32; 3])?, loss);
    assert_refused(narrow, ErrorKind::Unsupported, Some("unused"));
    assert_eq!(values(&variables), [7.0, -1.2, 1.0]);
    Ok(())
}
