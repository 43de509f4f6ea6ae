//! Steps, and candle's trait for them.

use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::backprop::GradStore;
use candle_core::{Tensor, Var};
use surefoot::{Param, Report};
use surefoot_kernels::{ensure, error};

use crate::{Result, Variables, lend};

/// A [`surefoot::Optimizer`] joined to the variables that it trains. The [crate] has an example.
///
/// A step updates every variable that has a gradient, or none of them. It holds all their locks at
/// once, so no other thread may compute with them meanwhile: an operation that reads two of them
/// could wait for the step while the step waits for it.
#[derive(Debug)]
pub struct Optimizer {
    pub(crate) variables: Variables,
    pub(crate) inner: surefoot::Optimizer,
    /// The names are mere positions, which another process may give to other variables.
    pub(crate) positional: bool,
    /// Why the last load stopped halfway.
    pub(crate) interruption: Option<surefoot::Error>,
    /// Why the last `set_learning_rate` failed, which its signature cannot say.
    bad_rate: Option<surefoot::Error>,
    /// Whether [`backward`](Self::backward) has been called since the last step.
    scaled: AtomicBool,
}

impl Optimizer {
    /// Trains the variables with the algorithm, groups, guard and schedule of `inner`.
    pub fn from_variables(variables: Variables, inner: surefoot::Optimizer) -> Self {
        let scaled = AtomicBool::new(false);
        Self { variables, inner, positional: false, interruption: None, bad_rate: None, scaled }
    }

    /// The variables that it trains.
    pub fn variables(&self) -> &Variables {
        &self.variables
    }

    /// For counters, rates and the loss scale.
    pub fn inner(&self) -> &surefoot::Optimizer {
        &self.inner
    }

    /// For changing rates, options and groups in mid-run.
    pub fn inner_mut(&mut self) -> &mut surefoot::Optimizer {
        &mut self.inner
    }

    /// The gradients of `loss` times the guard's loss scale, which a step undoes. With a loss
    /// scale, a step is refused unless this has been called since the last.
    pub fn backward(&self, loss: &Tensor) -> Result<GradStore> {
        let scale = self.inner.loss_scale();
        self.scaled.store(true, Ordering::Relaxed);
        Ok(if scale == 1.0 { loss.backward() } else { loss.affine(scale, 0.0)?.backward() }?)
    }

    /// [`backward`](Self::backward), then [`step`](Self::step).
    pub fn backward_step(&mut self, loss: &Tensor) -> Result<Report> {
        self.step(&self.backward(loss)?)
    }

    /// One step. A variable without a gradient neither moves nor decays.
    pub fn step(&mut self, grads: &GradStore) -> Result<Report> {
        self.bad_rate.clone().map_or(Ok(()), Err)?;
        self.check_scaled()?;
        let report = self.run(Some(grads), |inner, params| inner.step(params))?;
        *self.scaled.get_mut() = false;
        Ok(report)
    }

    /// [`surefoot::Optimizer::update_hessian`], with the estimates in place of gradients.
    pub fn update_hessian(&mut self, estimates: &GradStore) -> Result<Report> {
        self.run(Some(estimates), |inner, params| inner.update_hessian(params))
    }

    /// [`surefoot::Optimizer::update_hessian_from_grads`], on gradients from
    /// [`backward`](Self::backward).
    pub fn update_hessian_from_grads(&mut self, grads: &GradStore, factor: f64) -> Result<Report> {
        self.check_scaled()?;
        self.run(Some(grads), |inner, params| inner.update_hessian_from_grads(params, factor))
    }

    /// [`surefoot::Optimizer::observe`], which shows K-FAC one pass through a layer.
    ///
    /// candle keeps the gradients of variables alone. So add a [`Var`] of zeros to the layer's
    /// outputs, and pass its gradient.
    pub fn observe(
        &mut self,
        weight: &str,
        inputs: &Tensor,
        output_grads: &Tensor,
        examples: usize,
    ) -> Result<()> {
        for (part, tensor) in [("input", inputs), ("output's gradient", output_grads)] {
            lend::dtype(part, tensor).map_err(|error| error.in_parameter(weight))?;
        }
        lend::read(&[(weight, inputs), (weight, output_grads)], |views| {
            Ok(self.inner.observe(weight, views[0].share(), views[1].share(), examples)?)
        })
    }

    /// [`surefoot::Optimizer::eval`], which swaps in the averaged weights.
    pub fn eval(&mut self) -> Result<()> {
        self.run(None, |inner, params| inner.eval(params))
    }

    /// Undoes [`eval`](Self::eval), bit for bit.
    pub fn train(&mut self) -> Result<()> {
        self.run(None, |inner, params| inner.train(params))
    }

    /// Lends `action` the variables that have a gradient, or with no `grads` all of them.
    fn run<R>(
        &mut self,
        grads: Option<&GradStore>,
        action: impl FnOnce(&mut surefoot::Optimizer, Vec<Param<'_>>) -> surefoot::Result<R>,
    ) -> Result<R> {
        self.check_whole()?;
        let (variables, gradients): (Vec<_>, Vec<_>) = match grads {
            Some(grads) => (self.variables.iter())
                .filter_map(|(name, var)| Some(((name, var), (name, grads.get(var)?))))
                .unzip(),
            None => (self.variables.iter().collect(), Vec::new()),
        };
        lend::weights_and_gradients(&variables, &gradients, |weights, gradients| {
            let mut gradients = gradients.into_iter();
            let params = (variables.iter().zip(weights))
                .map(|(&(name, _), weight)| Param::from_tensors(name, weight, gradients.next()));
            action(&mut self.inner, params.collect())
        })
    }

    pub(crate) fn check_whole(&self) -> surefoot::Result<()> {
        self.interruption.as_ref().map_or(Ok(()), |cause| {
            Err(error!(Interrupted, "a load stopped halfway, so load the weights again: {cause}"))
        })
    }

    fn check_scaled(&self) -> surefoot::Result<()> {
        ensure!(
            self.inner.loss_scale() == 1.0 || self.scaled.load(Ordering::Relaxed),
            InvalidInput,
            "the guard has a loss scale, so gradients must come from `optimizer.backward(&loss)`"
        );
        Ok(())
    }

    fn base_rate(&self) -> f64 {
        self.inner.lr(0).expect("there is always a group 0")
    }

    fn scale_rates_to(&mut self, lr: f64) -> surefoot::Result<()> {
        let base = self.base_rate();
        ensure!(base > 0.0, InvalidOption, "it scales the rate of group 0, which is 0");
        self.inner.set_lr_scale(lr / base)
    }
}

impl candle_nn::Optimizer for Optimizer {
    type Config = surefoot::Optimizer;

    /// Names the variables by position, from `"0"`, and like candle's own optimizers leaves out
    /// those of integers. Since `VarMap::all_vars` has no stable order, the result refuses to save
    /// or load. Prefer [`Optimizer::from_variables`].
    fn new(vars: Vec<Var>, inner: surefoot::Optimizer) -> candle_core::Result<Self> {
        let floats = vars.into_iter().enumerate().filter(|(_, var)| var.dtype().is_float());
        let variables = Variables::new(floats.map(|(index, var)| (index.to_string(), var)))?;
        Ok(Self { positional: true, ..Self::from_variables(variables, inner) })
    }

    fn step(&mut self, grads: &GradStore) -> candle_core::Result<()> {
        Ok(Self::step(self, grads).map(drop)?)
    }

    fn backward_step(&mut self, loss: &Tensor) -> candle_core::Result<()> {
        Ok(Self::backward_step(self, loss).map(drop)?)
    }

    /// The rate of group 0, before any schedule.
    fn learning_rate(&self) -> f64 {
        self.base_rate() * self.inner.lr_scale()
    }

    /// Scales every group's rate alike, so that group 0 has this one. If that cannot be done, steps
    /// are refused until a later call succeeds.
    fn set_learning_rate(&mut self, lr: f64) {
        let refused = |cause| error!(InvalidOption, "set_learning_rate({lr}) failed: {cause}");
        self.bad_rate = self.scale_rates_to(lr).err().map(refused);
    }
}
