//! The choices of `--optimizer`: each one's default rate, and its algorithm for each parameter.

use clap::ValueEnum;
use clap::builder::PossibleValue;
use surefoot::{
    AdEMAMix, Adafactor, Adagrad, Adam, AdamW, AdamWScheduleFree, Adan, Algorithm, Kfac, Kron,
    Lamb, Layer, Lion, LrAdjustment, Mars, Muon, NAdam, NAdamW, NorMuon, Optimizer, Prodigy,
    QHAdamW, RAdam, Result, RmsProp, Schedule, Sgd, Shampoo, Soap, SoapMuon, Sophia, Stiefel,
};

use crate::model::{Kind, Parameter};

/// A short run needs a shorter memory than the usual 0.999.
const BETAS: (f64, f64) = (0.9, 0.99);

/// The options that suit Muon and its relatives here. Under this adjustment, the rate of the hidden
/// matrices and that of AdamW's part are on one scale.
macro_rules! tuned {
    ($algorithm:ident, $lr:expr, $parameter:expr) => {
        $algorithm::new()
            .lr($lr)
            .adjust_lr_fn(LrAdjustment::MatchRmsAdamw)
            .momentum(0.9)
            .polar_express(true)
            .splits(splits($parameter))
            .use_muon(is_hidden($parameter))
            .adamw_lr(0.5 * $lr)
            .adamw_betas((0.7, BETAS.1))
            .weight_decay(decay($parameter))
            .cautious_weight_decay(true)
    };
}

#[rustfmt::skip]
const CHOICES: &[Choice] = &[
    Choice::new("sgd", 0.3, |lr, _| Sgd::new().lr(lr).momentum(0.9).nesterov(true).into()),
    Choice::new("adam", 6e-3, |lr, _| Adam::new().lr(lr).betas(BETAS).into()),
    Choice::new("adamw", 6e-3, |lr, p| AdamW::new().lr(lr).betas(BETAS).weight_decay(decay(p)).into()),
    Choice::new("nadam", 6e-3, |lr, _| NAdam::new().lr(lr).betas(BETAS).into()),
    Choice::new("nadamw", 6e-3, |lr, p| NAdamW::new().lr(lr).betas(BETAS).weight_decay(decay(p)).into()),
    Choice::new("radam", 1e-2, |lr, _| RAdam::new().lr(lr).betas(BETAS).into()),
    Choice::new("qhadamw", 6e-3, |lr, p| QHAdamW::new().lr(lr).betas(BETAS).nus((0.7, 1.0)).weight_decay(decay(p)).into()),
    Choice::new("rmsprop", 2e-3, |lr, _| RmsProp::new().lr(lr).into()),
    Choice::new("adagrad", 2e-2, |lr, _| Adagrad::new().lr(lr).into()),
    Choice::new("lion", 1e-3, |lr, p| Lion::new().lr(lr).weight_decay(decay(p)).into()),
    Choice::new("sophia", 1e-3, |lr, p| Sophia::new().lr(lr).weight_decay(decay(p)).into()).with_hessian_every(10),
    Choice::new("mars", 6e-3, |lr, p| Mars::new().lr(lr).weight_decay(decay(p)).into()),
    Choice::new("adan", 1e-2, |lr, p| Adan::new().lr(lr).weight_decay(decay(p)).into()),
    Choice::new("ademamix", 6e-3, |lr, p| AdEMAMix::new().lr(lr).weight_decay(decay(p)).into()),
    Choice::new("schedule-free", 1e-2, |lr, p| AdamWScheduleFree::new().lr(lr).betas(BETAS).weight_decay(decay(p)).into()).without_cooldown(),
    Choice::new("lamb", 3e-2, |lr, p| Lamb::new().lr(lr).betas(BETAS).weight_decay(decay(p)).into()),
    Choice::new("adafactor", 3e-2, |lr, _| Adafactor::new().lr(lr).into()),
    // Its rate multiplies the one that it finds.
    Choice::new("prodigy", 1.0, |lr, p| Prodigy::new().lr(lr).betas(BETAS).weight_decay(decay(p)).into()),
    Choice::new("muon", 1.4e-2, |lr, p| tuned!(Muon, lr, p).into()),
    Choice::new("normuon", 2e-2, |lr, p| tuned!(NorMuon, lr, p).into()),
    // Factors for the long side of a feed-forward layer would cost more time than they save steps.
    Choice::new("soap-muon", 2e-2, |lr, p| tuned!(SoapMuon, lr, p).max_precondition_dim(128).into()),
    Choice::new("soap", 1.2e-2, |lr, p| Soap::new().lr(lr).weight_decay(decay(p)).into()),
    Choice::new("shampoo", 6e-3, |lr, p| Shampoo::new().lr(lr).weight_decay(decay(p)).into()),
    Choice::new("kron", 2e-3, |lr, p| Kron::new().lr(lr).weight_decay(decay(p)).into()),
    // The rate is 50 times AdamW's, so AdamW's part and the decay are scaled back.
    Choice::new("kfac", 0.3, |lr, p| Kfac::new().lr(lr).factor_frequency(5).adamw_lr(0.02 * lr).adamw_betas(BETAS).weight_decay(0.02 * decay(p)).into()).observing_layers(),
    Choice::new("stiefel", 0.1, |lr, p| if is_hidden(p) { Stiefel::new().lr(lr).momentum(0.9).into() } else { AdamW::new().lr(0.06 * lr).betas(BETAS).into() }),
];

fn is_hidden(parameter: &Parameter) -> bool {
    matches!(parameter.kind, Kind::Hidden)
}

/// Query, key and value are three matrices in one weight.
fn splits(parameter: &Parameter) -> Option<Vec<usize>> {
    parameter.name.ends_with("qkv").then(|| vec![parameter.shape[0] / 3; 3])
}

fn decay(parameter: &Parameter) -> f64 {
    match parameter.kind {
        Kind::Hidden | Kind::Head => 0.1,
        Kind::Embedding | Kind::Vector => 0.0,
    }
}

/// One way to train the model.
#[derive(Clone, Copy)]
pub struct Choice {
    pub name: &'static str,
    pub default_lr: f64,
    /// The algorithm and options for one parameter, given the peak rate.
    pub algorithm: fn(f64, &Parameter) -> Algorithm,
    /// The steps between estimates of the Hessian, if it takes them.
    pub hessian_every: Option<u64>,
    /// Whether it takes the inputs and output gradients of the linear layers.
    pub observes_layers: bool,
    /// Whether the rate falls to zero as the run ends.
    cooldown: bool,
}

impl Choice {
    const fn new(name: &'static str, lr: f64, algorithm: fn(f64, &Parameter) -> Algorithm) -> Self {
        Self {
            name,
            default_lr: lr,
            algorithm,
            hessian_every: None,
            observes_layers: false,
            cooldown: true,
        }
    }

    const fn with_hessian_every(self, steps: u64) -> Self {
        Self { hessian_every: Some(steps), ..self }
    }

    const fn observing_layers(self) -> Self {
        Self { observes_layers: true, ..self }
    }

    const fn without_cooldown(self) -> Self {
        Self { cooldown: false, ..self }
    }

    /// An optimizer for a run of `steps`, with each parameter in a group of its own.
    pub fn build(self, lr: f64, steps: u64, parameters: &[Parameter]) -> Result<Optimizer> {
        let mut optimizer = Optimizer::new((self.algorithm)(lr, &parameters[0]))?;
        for parameter in &parameters[1..] {
            optimizer.add_group([&parameter.name], (self.algorithm)(lr, parameter))?;
        }
        for parameter in parameters.iter().filter(|p| self.observes_layers && p.is_linear()) {
            optimizer.add_layer(Layer::new(&parameter.name))?;
        }
        let (warmup, cooldown) = (steps / 10, steps / 2);
        let end = if self.cooldown { 0.0 } else { 1.0 };
        let schedule =
            Schedule::warmup_stable_decay(warmup, steps - warmup - cooldown, cooldown, end)?;
        Ok(optimizer.with_schedule(schedule))
    }
}

impl ValueEnum for Choice {
    fn value_variants<'a>() -> &'a [Self] {
        CHOICES
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(self.name))
    }
}
