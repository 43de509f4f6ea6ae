//! The tiny runs that the fixtures record, and that the fuzzer starts from.
//!
//! The committed fixtures depend on all that is here: add runs, and change none.

use std::ops::Range;
use std::path::Path;

use serde_json::json;
use surefoot::lbfgs::{Lbfgs, Method, Solver};
use surefoot::{
    AdamW, Algorithm, Attachments, Checkpoint, Dtype, DynamicLossScale, Guard, Layer, Muon,
    Optimizer, Result, Rounding, Schedule, Tensor, bf16, f16,
};

use crate::model::{Model, Number, lean};

const SHAPES: &[&[usize]] = &[&[4, 3], &[4]];
/// A run is saved after the first steps, and its result is taken after the others.
const BEFORE: Range<u64> = 1..6;
const AFTER: Range<u64> = 6..10;

pub trait Run {
    /// Starts the run, and saves it with its weights and the result that it then goes on to.
    fn record(&self, path: &Path);
    /// Continues from a checkpoint, and gives the weights at the start and at the end.
    fn resume(&self, checkpoint: &Checkpoint) -> Result<[Vec<f64>; 2]>;
    /// Loads a checkpoint and saves it again.
    fn resave(&self, checkpoint: &Checkpoint, path: &Path) -> Result<()>;
}

/// Each run, by the name of its fixture.
pub fn all() -> Vec<(&'static str, Box<dyn Run>)> {
    let plain = |&name| (name, Training::<f32>::boxed(move || alone(name)));
    let mut runs: Vec<_> = Algorithm::NAMES.iter().map(plain).collect();
    runs.extend([
        ("f64", Training::<f64>::boxed(|| Optimizer::new(rich("nadam")))),
        ("bf16-state", Training::<bf16>::boxed(narrow)),
        ("8bit-split", Training::<bf16>::boxed(|| Optimizer::new(rich("adamw")).map(lean))),
        ("f16-master-guard", Training::<f16>::boxed(guarded)),
        ("groups-schedule", Training::<f32>::boxed(grouped)),
        ("lbfgs", Box::new(Minimisation::Plain)),
        ("lbfgs-bounds-l1", Box::new(Minimisation::Limited)),
        ("ssbroyden", Box::new(Minimisation::Dense)),
    ]);
    runs
}

/// An algorithm under options that make it keep all the state that it can, and refresh it often.
fn rich(name: &str) -> Algorithm {
    let mut options = Algorithm::from_options(name, json!({})).unwrap().options();
    let wanted = json!({
        "lr": 0.03, "adamw_lr": 0.01, "momentum": 0.9, "amsgrad": true, "centered": true,
        "precondition_frequency": 3, "precondition_warmup": 0,
    });
    for (option, value) in wanted.as_object().unwrap() {
        if let Some(default) = options.get_mut(option) {
            *default = value.clone();
        }
    }
    Algorithm::from_options(name, options).unwrap()
}

fn alone(name: &str) -> Result<Optimizer> {
    let optimizer = Optimizer::new(rich(name))?;
    if name == "kfac" { optimizer.with_layer(Layer::new("p0").bias("p1")) } else { Ok(optimizer) }
}

fn narrow() -> Result<Optimizer> {
    Ok(Optimizer::new(rich("adamw"))?.with_state_dtype(Dtype::Bf16)?.with_seed(7))
}

/// Its scale grows until the gradients overflow, so it has skipped by the time that it is saved.
fn guarded() -> Result<Optimizer> {
    let scale = DynamicLossScale::new().initial(32768.0).growth(4.0, 2).backoff(0.125);
    let guard = Guard::new().max_norm(1.0).dynamic_loss_scale(scale);
    Optimizer::new(rich("adamw"))?.with_rounding(Rounding::Master).with_guard(guard)
}

fn grouped() -> Result<Optimizer> {
    let optimizer = Optimizer::new(Muon::new().lr(0.05))?
        .with_group(["p1", "frozen"], AdamW::new().lr(0.02).weight_decay(0.0))?;
    Ok(optimizer.with_schedule(Schedule::cosine(1.0, 0.1, 10)?))
}

/// Numbers from -1 to 1 that depend on nothing but the step.
fn numbers<T: Number>(step: u64, scale: f64) -> Vec<Vec<T>> {
    let mut state = step;
    let mut next = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        T::rounded(scale * ((state >> 54) as f64 / 512.0 - 1.0))
    };
    SHAPES
        .iter()
        .map(|shape| (0..shape.iter().product()).map(|_: usize| next()).collect())
        .collect()
}

struct Training<T> {
    build: Box<dyn Fn() -> Result<Optimizer>>,
    start: Model<T>,
}

impl<T: Number> Training<T> {
    fn boxed(build: impl Fn() -> Result<Optimizer> + 'static) -> Box<dyn Run> {
        let start = Model { weights: numbers(0, 1.0), ..Model::new(SHAPES) };
        Box::new(Self { build: Box::new(build), start })
    }

    fn train(model: &mut Model<T>, optimizer: &mut Optimizer, steps: Range<u64>) -> Result<()> {
        for step in steps {
            let grads = numbers(step, optimizer.loss_scale());
            optimizer.update_hessian_from_grads(model.params(&grads), 100.0)?;
            if optimizer.algorithm(0)?.name() == "kfac" {
                let [inputs, grads] = [100, 200].map(|offset| numbers::<T>(offset + step, 1.0));
                let inputs = Tensor::from_slice(&[3, 3], &inputs[0][..9])?;
                optimizer.observe("p0", inputs, Tensor::from_slice(&[3, 4], &grads[0])?, 3)?;
            }
            optimizer.step(model.params(&grads))?;
        }
        Ok(())
    }

    fn values(model: &Model<T>) -> Vec<f64> {
        model.weights.iter().flatten().map(|weight| weight.value()).collect()
    }
}

impl<T: Number> Run for Training<T> {
    fn record(&self, path: &Path) {
        let until = |end| {
            let (mut model, mut optimizer) = (self.start.clone(), (self.build)().unwrap());
            Self::train(&mut model, &mut optimizer, BEFORE.start..end).unwrap();
            (model, optimizer)
        };
        let ((model, optimizer), result) = (until(BEFORE.end), Self::values(&until(AFTER.end).0));
        let mut attachments = with_result(&result);
        for (index, (shape, weight)) in SHAPES.iter().zip(&model.weights).enumerate() {
            attachments = attachments.attach(format!("p{index}"), shape, weight);
        }
        optimizer.save_with(path, attachments).unwrap();
    }

    fn resume(&self, checkpoint: &Checkpoint) -> Result<[Vec<f64>; 2]> {
        let (mut model, mut optimizer) = (self.start.clone(), (self.build)()?);
        optimizer.restore(checkpoint)?;
        for (index, (shape, weight)) in SHAPES.iter().zip(&mut model.weights).enumerate() {
            checkpoint.read(&format!("p{index}"), shape, weight)?;
        }
        let start = Self::values(&model);
        Self::train(&mut model, &mut optimizer, AFTER)?;
        Ok([start, Self::values(&model)])
    }

    fn resave(&self, checkpoint: &Checkpoint, path: &Path) -> Result<()> {
        // Over other state, which must leave no trace.
        let mut optimizer = (self.build)()?;
        Self::train(&mut self.start.clone(), &mut optimizer, 20..21)?;
        optimizer.restore(checkpoint)?;
        optimizer.save(path)
    }
}

enum Minimisation {
    Plain,
    Limited,
    Dense,
}

impl Minimisation {
    /// Some evaluations of a quartic whose variables are coupled.
    fn evaluate(solver: &mut Solver<f64>, evaluations: Range<u64>) -> Result<()> {
        for _ in evaluations {
            let Some(x) = solver.ask() else { break };
            let (mut value, mut gradient) = (0.0, vec![0.0; x.len()]);
            for index in 1..x.len() {
                let (gap, miss) = (x[index] - x[index - 1] * x[index - 1], x[index - 1] - 1.0);
                value += 10.0 * gap * gap + miss * miss;
                gradient[index] += 20.0 * gap;
                gradient[index - 1] += 2.0 * miss - 40.0 * gap * x[index - 1];
            }
            solver.tell(value, &gradient)?;
        }
        Ok(())
    }
}

impl Run for Minimisation {
    fn record(&self, path: &Path) {
        let until = |end| -> Result<_> {
            let start = [-1.2, 1.0, 0.3, -0.5, 0.7];
            let method = if let Self::Dense = self { Method::SsBroyden } else { Method::Lbfgs };
            let mut solver = Solver::new(Lbfgs::new().history_size(3).method(method), &start)?;
            if let Self::Limited = self {
                solver = solver.with_bounds(&[-2.0], &[0.9])?.with_l1(&[0.01])?;
            }
            Self::evaluate(&mut solver, BEFORE.start..end).map(|()| solver)
        };
        let finished = until(AFTER.end).unwrap();
        until(BEFORE.end).unwrap().save_with(path, with_result(finished.x())).unwrap();
    }

    fn resume(&self, checkpoint: &Checkpoint) -> Result<[Vec<f64>; 2]> {
        let mut solver = Solver::from_checkpoint(checkpoint)?;
        let start = solver.x().to_vec();
        Self::evaluate(&mut solver, AFTER)?;
        Ok([start, solver.x().to_vec()])
    }

    fn resave(&self, checkpoint: &Checkpoint, path: &Path) -> Result<()> {
        Solver::<f64>::from_checkpoint(checkpoint)?.save(path)
    }
}

fn with_result(result: &[f64]) -> Attachments<'_> {
    Attachments::new().attach("result", &[result.len()], result).metadata("note", "a \"fixture\"")
}
