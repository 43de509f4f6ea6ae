//! L-BFGS over variables, which the solver sees as one flat vector.

use candle_core::{Tensor, WithDType};
use surefoot::lbfgs::{Reason, Solver};
use surefoot_kernels::vector::Real;
use surefoot_kernels::{ensure, error};

use crate::{Result, Variables};

/// Minimises `loss`, which computes one number from the variables, and says why it stopped.
///
/// The solver supplies the start, the options, and any bounds or penalty. Whether the run ends or
/// fails, the variables are left at the last point that the solver accepted, and it can go on.
///
/// ```
/// use candle_core::{Device, Var};
/// use surefoot::lbfgs::{Lbfgs, Solver};
/// use surefoot_candle::{Variables, minimize};
///
/// let x = Var::new(&[5.0_f64, -4.0], &Device::Cpu)?;
/// let variables = Variables::new([("x", x.clone())])?;
/// let mut solver = Solver::new(Lbfgs::new(), &variables.to_vec::<f64>()?)?;
/// let reason = minimize(&variables, &mut solver, || x.affine(1.0, -3.0)?.sqr()?.sum_all())?;
/// assert!(reason.converged());
/// assert!(x.to_vec1::<f64>()?.iter().all(|x| (x - 3.0).abs() < 1e-5));
/// # Ok::<(), surefoot_candle::Error>(())
/// ```
pub fn minimize<T: Real + WithDType>(
    variables: &Variables,
    solver: &mut Solver<T>,
    mut loss: impl FnMut() -> candle_core::Result<Tensor>,
) -> Result<Reason> {
    let (len, expected) = (variables.flat_len::<T>()?, solver.x().len());
    if len != expected {
        let error = error!(Mismatch, "the variables have {len} elements, the solver {expected}");
        return Err(error.into());
    }
    let mut gradient = zeros(len)?;
    let mut run = || -> Result<Reason> {
        while let Some(point) = solver.ask() {
            variables.assign(point)?;
            let value = variables.differentiate(&loss()?, &mut gradient)?;
            solver.tell(value, &gradient)?;
        }
        Ok(solver.reason().expect("a solver that asks for nothing has a reason"))
    };
    let outcome = run();
    variables.assign(solver.x())?;
    outcome
}

impl Variables {
    /// All elements, variable after variable, which is how [`minimize`] numbers them. Every variable
    /// must be of this type, `f32` or `f64`.
    pub fn to_vec<T: Real + WithDType>(&self) -> Result<Vec<T>> {
        let mut flat = zeros(self.flat_len::<T>()?)?;
        self.gather(Some, &mut flat)?;
        Ok(flat)
    }

    fn flat_len<T: WithDType>(&self) -> surefoot::Result<usize> {
        if let Some((name, var)) = self.iter().find(|(_, var)| var.dtype() != T::DTYPE) {
            let (own, wanted) = (var.dtype().as_str(), T::DTYPE.as_str());
            let error = error!(Unsupported, "it is {own}, but the solver works in {wanted}");
            return Err(error.in_parameter(name));
        }
        Ok(self.iter().map(|(_, var)| var.elem_count()).sum())
    }

    fn assign<T: WithDType>(&self, mut flat: &[T]) -> Result<()> {
        for (_, var) in self.iter() {
            let part = flat.split_off(..var.elem_count()).expect("the length has been checked");
            var.set(&Tensor::from_slice(part, var.shape(), var.device())?)?;
        }
        Ok(())
    }

    /// Lays out one tensor for each variable, or zeros where there is none.
    fn gather<'a, T: WithDType>(
        &'a self,
        tensor_of: impl Fn(&'a Tensor) -> Option<&'a Tensor>,
        mut flat: &mut [T],
    ) -> Result<()> {
        for (_, var) in self.iter() {
            let part = flat.split_off_mut(..var.elem_count()).expect("the length has been checked");
            match tensor_of(var) {
                Some(tensor) => part.copy_from_slice(&tensor.reshape(part.len())?.to_vec1()?),
                None => part.fill(T::zero()),
            }
        }
        Ok(())
    }

    fn differentiate<T: WithDType>(&self, loss: &Tensor, gradient: &mut [T]) -> Result<T> {
        check_scalar(loss)?;
        let grads = loss.backward()?;
        // A gradient of zeros would pass for convergence.
        if self.iter().all(|(_, var)| grads.get(var).is_none()) {
            return Err(error!(InvalidInput, "the loss has a gradient for no variable").into());
        }
        self.gather(|var| grads.get(var), gradient)?;
        Ok(loss.reshape(())?.to_dtype(T::DTYPE)?.to_scalar()?)
    }
}

fn check_scalar(loss: &Tensor) -> surefoot::Result<()> {
    let shape = loss.dims();
    ensure!(loss.elem_count() == 1, InvalidInput, "the loss must be one number, not {shape:?}");
    Ok(())
}

fn zeros<T: WithDType>(len: usize) -> surefoot::Result<Vec<T>> {
    let mut flat = Vec::new();
    flat.try_reserve_exact(len).map_err(|_| error!(OutOfMemory, "no room for {len} elements"))?;
    flat.resize(len, T::zero());
    Ok(flat)
}
