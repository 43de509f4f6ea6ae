//! The training step, and the judging of its result.

use std::fmt;
use std::time::Instant;

use anyhow::Result;
use rayon::prelude::*;
use surefoot::ops::{self, Generator};
use surefoot::{ErrorKind, Optimizer, Param, Report, Tensor};

use crate::guard::GuardFlags;
use crate::model::{Config, Matrix, Model, cross_entropy};
use crate::optimizers::Choice;
use crate::text::{Text, inputs_and_targets};

/// The windows of one batch that a thread takes through the model together. This is fixed, and the
/// shards' gradients are added in order, so the number of threads changes no bit.
const SHARD: usize = 8;
/// Enough to judge by, so that a huge text does not take long to validate.
const MAX_VALIDATION_WINDOWS: usize = 2048;

/// With the text, everything that decides the weights.
#[derive(Clone, Copy)]
pub struct Recipe {
    pub config: Config,
    /// The windows in one step.
    pub batch: usize,
    pub optimizer: Choice,
    pub lr: f64,
    pub steps: u64,
    pub seed: u64,
    pub guard: GuardFlags,
}

/// A run in progress.
pub struct Trainer<'a> {
    pub text: &'a Text,
    pub recipe: Recipe,
    pub model: Model,
    pub optimizer: Optimizer,
    /// Draws the batches, so its state is the position in the data.
    pub generator: Generator,
    /// The training loss of each step so far.
    pub losses: Vec<f32>,
    /// The time that those steps took.
    pub seconds: f64,
}

/// The error of a run whose loss or gradients are no longer finite.
#[derive(Debug)]
pub struct Diverged {
    /// The last step that was taken.
    pub step: u64,
    lr: f64,
}

impl fmt::Display for Diverged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { step, lr } = self;
        write!(f, "training diverged after step {step}: try a lower --lr than {lr:e}")
    }
}

impl std::error::Error for Diverged {}

/// What the model's predictions are scored against.
#[derive(Clone, Copy)]
enum Labels {
    Text,
    /// Bytes drawn from the predictions themselves. The squares of those gradients estimate the
    /// Hessian's diagonal.
    Sampled,
}

impl<'a> Trainer<'a> {
    pub fn new(text: &'a Text, recipe: Recipe) -> Result<Self> {
        let mut generator = Generator::new(recipe.seed);
        let model = Model::new(recipe.config, &mut generator);
        let optimizer = recipe.optimizer.build(recipe.lr, recipe.steps, &model.parameters)?;
        let optimizer = optimizer.with_guard(recipe.guard.guard())?.with_seed(recipe.seed);
        Ok(Self { text, recipe, model, optimizer, generator, losses: Vec::new(), seconds: 0.0 })
    }

    pub fn steps_done(&self) -> u64 {
        self.losses.len() as u64
    }

    /// Learns from one batch, and returns the loss on it with the optimizer's report.
    pub fn step(&mut self) -> Result<(f32, Report)> {
        let start = Instant::now();
        let windows = self.text.training_windows(self.recipe.batch, &mut self.generator);

        let hessian_every = self.recipe.optimizer.hessian_every;
        if hessian_every.is_some_and(|every| self.steps_done().is_multiple_of(every)) {
            let (_, gradients) = self.loss_and_gradients(&windows, Labels::Sampled)?;
            let labels = self.labels_per_batch() as f64;
            self.optimizer
                .update_hessian_from_grads(params(&mut self.model, &gradients), labels)?;
        }

        let (loss, gradients) = self.loss_and_gradients(&windows, Labels::Text)?;
        let report = match self.optimizer.step(params(&mut self.model, &gradients)) {
            Err(error) if error.kind() == ErrorKind::NonFinite => return Err(self.diverged()),
            result => result?,
        };
        self.losses.push(loss);
        self.seconds += start.elapsed().as_secs_f64();
        Ok((loss, report))
    }

    fn labels_per_batch(&self) -> usize {
        self.recipe.batch * self.recipe.config.context
    }

    /// The mean loss over a batch, and its gradient for each weight. An optimizer that observes
    /// layers is shown the batch.
    fn loss_and_gradients(
        &mut self,
        windows: &[&[u8]],
        labels: Labels,
    ) -> Result<(f32, Vec<Matrix>)> {
        let (model, context) = (&self.model, self.recipe.config.context);
        let (scale, step) = (1.0 / self.labels_per_batch() as f32, self.steps_done());
        let factor = self.recipe.guard.loss_factor(step + 1);
        let through_model = |(shard, windows): (usize, &[&[u8]])| {
            let (inputs, mut targets) = inputs_and_targets(windows);
            let pass = model.forward(&inputs, context)?;
            if let Labels::Sampled = labels {
                // Not from `self.generator`: every optimizer should see the same batches.
                let mut generator = Generator::new(step << 32 | shard as u64);
                for (target, logits) in targets.iter_mut().zip(pass.logits.rows()) {
                    let drawn = ops::sample_top_k(logits, logits.len(), 1.0, &mut generator);
                    *target = drawn.map_err(|_| self.diverged())? as u8;
                }
            }
            let (loss, d_logits) = cross_entropy(&pass.logits, &targets, factor * scale)?;
            let mut seen = Vec::new();
            let gradients = model.backward(pass, d_logits, &mut |x, dy| {
                if self.recipe.optimizer.observes_layers {
                    seen.push([x.clone(), dy.clone()]);
                }
            })?;
            Ok((loss, gradients, seen))
        };
        let shards = windows.par_chunks(SHARD).enumerate().map(through_model);
        let (mut losses, mut gradients) = (Vec::new(), Vec::new());
        for (loss, of_shard, seen) in shards.collect::<Result<Vec<_>>>()? {
            losses.push(loss);
            gradients.push(of_shard);
            self.observe(&seen)?;
        }

        let mut total = gradients.remove(0);
        total.par_iter_mut().enumerate().for_each(|(index, total)| {
            gradients.iter().for_each(|shard| *total += &shard[index]);
        });
        Ok((losses.iter().sum::<f64>() as f32 * scale, total))
    }

    /// Hands over the inputs and output gradients of the linear layers, from the last to the first.
    fn observe(&mut self, seen: &[[Matrix; 2]]) -> Result<()> {
        let layers = self.model.parameters.iter().filter(|p| p.is_linear()).rev();
        for (layer, matrices) in layers.zip(seen) {
            let tokens = matrices[0].height();
            let [x, dy] =
                matrices.each_ref().map(|m| Tensor::from_slice(&[tokens, m.cols], &m.data));
            self.optimizer.observe(&layer.name, x?, dy?, tokens)?;
        }
        Ok(())
    }

    /// Lends `judge` the weights that are meant for use. Schedule-Free's are an average, which the
    /// optimizer swaps in and out. For the others, `eval` and `train` do nothing.
    pub fn evaluate<T>(&mut self, judge: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        self.optimizer.eval(weights(&mut self.model))?;
        let result = judge(self);
        self.optimizer.train(weights(&mut self.model))?;
        result
    }

    /// The mean loss on the held-out text, in nats per byte.
    pub fn validation_loss(&self) -> Result<f64> {
        let windows = self.text.validation_windows(MAX_VALIDATION_WINDOWS);
        let context = self.recipe.config.context;
        let losses = windows.par_chunks(SHARD).map(|windows| {
            let (inputs, targets) = inputs_and_targets(windows);
            Ok(cross_entropy(&self.model.forward(&inputs, context)?.logits, &targets, 1.0)?.0)
        });
        let total: f64 = losses.collect::<Result<Vec<_>>>()?.iter().sum();
        let loss = total / (windows.len() * context) as f64;
        if loss.is_finite() { Ok(loss) } else { Err(self.diverged()) }
    }

    /// The start of the held-out text, and how the model goes on from there.
    pub fn sample(&self, count: usize) -> Result<Vec<u8>> {
        let (prompt, _) = inputs_and_targets(&self.text.validation_windows(1));
        Ok(self.model.write(&prompt, count, &mut Generator::new(self.recipe.seed))?)
    }

    fn diverged(&self) -> anyhow::Error {
        Diverged { step: self.steps_done(), lr: self.recipe.lr }.into()
    }
}

/// Each weight with its name, shape and gradient, as the optimizer takes them.
fn params<'a>(model: &'a mut Model, gradients: &'a [Matrix]) -> impl Iterator<Item = Param<'a>> {
    let all = model.parameters.iter().zip(&mut model.weights).zip(gradients);
    all.map(|((p, weight), grad)| Param::new(&p.name, &p.shape, &mut weight.data, &grad.data))
}

fn weights(model: &mut Model) -> impl Iterator<Item = Param<'_>> {
    let all = model.parameters.iter().zip(&mut model.weights);
    all.map(|(p, weight)| Param::without_grad(&p.name, &p.shape, &mut weight.data))
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    fn text() -> Text {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "pack my box with five dozen liquor jugs. ".repeat(20)).unwrap();
        Text::load(Some(file.path()), 16).unwrap()
    }

    /// A model small enough to train with every optimizer in a moment.
    fn train(text: &Text, optimizer: Choice, steps: u64) -> Trainer<'_> {
        let config = Config { layers: 1, width: 32, heads: 2, context: 16 };
        let recipe = Recipe {
            config,
            batch: 12,
            optimizer,
            lr: optimizer.default_lr,
            steps,
            seed: 0,
            guard: GuardFlags::default(),
        };
        let mut trainer = Trainer::new(text, recipe).unwrap();
        for _ in 0..steps {
            trainer.step().unwrap();
        }
        trainer
    }

    #[test]
    fn every_optimizer_learns_at_its_default_rate() {
        let text = text();
        for &optimizer in Choice::value_variants() {
            let loss = train(&text, optimizer, 150).evaluate(Trainer::validation_loss).unwrap();
            // Knowing only how common each byte is gives 3.1.
            assert!(loss < 2.0, "{}: {loss}", optimizer.name);
        }
    }

    #[test]
    fn schedule_free_is_judged_on_its_average_and_then_goes_back() {
        let text = text();
        let mut trainer = train(&text, Choice::from_str("schedule-free", false).unwrap(), 5);
        let first_weight = |trainer: &Trainer| Ok(trainer.model.weights[0].data.clone());
        let training = first_weight(&trainer).unwrap();
        assert_ne!(trainer.evaluate(first_weight).unwrap(), training);
        assert_eq!(first_weight(&trainer).unwrap(), training);
    }
}
