//! The flags that set up the guard, and one that gives it something to catch.

use clap::{ValueEnum, value_parser};
use surefoot::{Guard, NonFinite, Spike};

/// What a bad batch's loss is multiplied by.
const BAD_BATCH_FACTOR: f32 = 1e4;

#[derive(Clone, Copy, Default, clap::Args)]
pub struct GuardFlags {
    /// What becomes of a step whose gradient is far larger than the recent ones
    #[arg(long, value_name = "ACTION", ignore_case = true)]
    spike: Option<SpikeAction>,
    /// Does not clip gradients to a norm of 1
    #[arg(long)]
    no_clip: bool,
    /// Multiplies the loss of every Nth batch by 10,000, to see what that does to a run
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    bad_batch_every: Option<u64>,
}

#[derive(Clone, Copy, ValueEnum)]
enum SpikeAction {
    Skip,
    Clip,
}

impl GuardFlags {
    pub fn guard(self) -> Guard {
        // In f32, a gradient that is not finite means broken weights, which no skip would mend.
        let guard = Guard::new().nonfinite(NonFinite::Raise);
        let guard = if self.no_clip { guard } else { guard.max_norm(1.0) };
        match self.spike {
            None => guard,
            Some(SpikeAction::Skip) => guard.spike(Spike::Skip),
            Some(SpikeAction::Clip) => guard.spike(Spike::Clip),
        }
    }

    /// What the loss of a step, counted from 1, is multiplied by.
    pub fn loss_factor(self, step: u64) -> f32 {
        let is_bad = self.bad_batch_every.is_some_and(|every| step.is_multiple_of(every));
        if is_bad { BAD_BATCH_FACTOR } else { 1.0 }
    }

    /// Each flag with its value, which is [`UNSET`] if it was not given.
    pub fn values(self) -> [(&'static str, String); 3] {
        let spike = self.spike.and_then(|it| Some(it.to_possible_value()?.get_name().to_owned()));
        [
            ("--spike", spike),
            ("--no-clip", self.no_clip.then(|| "set".into())),
            ("--bad-batch-every", self.bad_batch_every.map(|every| every.to_string())),
        ]
        .map(|(flag, value)| (flag, value.unwrap_or(UNSET.into())))
    }
}

pub const UNSET: &str = "unset";
