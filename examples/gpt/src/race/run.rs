//! One run of a race: trained once, and then kept in a file.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use surefoot::Info;

use super::{Args, replace};
use crate::model::Config;
use crate::optimizers::Choice;
use crate::plot::Point;
use crate::text::Text;
use crate::train::{Diverged, Recipe, Trainer};
use crate::{progress_bar, sha256};

/// A run that has ended, one way or the other.
#[derive(Serialize, Deserialize)]
pub struct Run {
    /// Everything that decides the curve.
    settings: Value,
    pub lr: f64,
    pub curve: Vec<Point>,
    pub diverged_after: Option<u64>,
}

impl Run {
    /// The last point, unless the run diverged.
    pub fn finish(&self) -> Option<Point> {
        self.curve.last().copied().filter(|_| self.diverged_after.is_none())
    }
}

/// What all runs of a race have in common.
pub struct Track<'a> {
    text: &'a Text,
    text_sha256: String,
    config: Config,
    batch: usize,
    args: &'a Args,
    machine: Info,
    folder: PathBuf,
}

impl<'a> Track<'a> {
    pub fn new(text: &'a Text, config: Config, batch: usize, args: &'a Args) -> Result<Self> {
        let folder = args.out.join("runs");
        fs::create_dir_all(&folder)
            .with_context(|| format!("cannot make the directory {folder:?}"))?;
        let (text_sha256, machine) = (sha256([text.bytes()]), surefoot::info()?);
        Ok(Self { text, text_sha256, config, batch, args, machine, folder })
    }

    /// A footnote for the tables.
    pub fn describe(&self) -> String {
        let (seed, isa, threads) = (self.args.seed, self.machine.isa(), self.machine.threads());
        let of_results = match self.args.seeds {
            0 => String::new(),
            count => format!(" The first table has the means of {count} other seeds."),
        };
        format!(
            "Loss is in nats per held-out byte. Rates are chosen with seed {seed}.{of_results} The \
             mark is the final loss of AdamW's longest run. Seconds are of training alone, on {isa} \
             (threads: {threads}).\n"
        )
    }

    /// The run from its file, or else trained now.
    pub fn run(&self, optimizer: Choice, lr: f64, steps: u64, seed: u64) -> Result<Run> {
        let Self { config, batch, args, .. } = *self;
        let recipe =
            Recipe { config, batch, optimizer, lr, steps, seed, guard: Default::default() };
        let mut trainer = Trainer::new(self.text, recipe)?;

        // The settings are in the name, so a race under other ones overwrites no run of this one.
        let settings = self.settings(&trainer);
        let (name, digest) = (optimizer.name, sha256([settings.to_string()]));
        let path = self.folder.join(format!("{name}-{steps}-{lr:e}-{}.json", &digest[..12]));
        let label = format!("{name}, {steps} steps at {lr:e}, seed {seed}");
        if let Some(run) = read(&path).filter(|run| run.settings == settings) {
            eprintln!("{label}: done before");
            return Ok(run);
        }

        eprintln!("{label}");
        let mut curve = Vec::new();
        let diverged_after = match train(&mut trainer, args.validate_every, &mut curve) {
            Ok(()) => None,
            Err(error) => Some(error.downcast::<Diverged>()?.step),
        };
        let run = Run { settings, lr, curve, diverged_after };
        replace(&path, &serde_json::to_string_pretty(&run)?)?;
        Ok(run)
    }

    fn settings(&self, trainer: &Trainer) -> Value {
        let Recipe { config, batch, optimizer, lr, steps, seed, .. } = trainer.recipe;
        let Config { layers, width, heads, context } = config;
        let parameters = trainer.model.parameters.iter();
        let options = parameters.map(|it| json!((optimizer.algorithm)(lr, it)).to_string());
        json!({
            "version": env!("CARGO_PKG_VERSION"), "text_sha256": self.text_sha256,
            "layers": layers, "width": width, "heads": heads, "context": context, "batch": batch,
            "optimizer": optimizer.name, "options_sha256": sha256(options), "lr": lr,
            "steps": steps, "seed": seed, "validate_every": self.args.validate_every,
            // These change only the seconds.
            "isa": self.machine.isa(), "threads": self.machine.threads(),
        })
    }
}

/// `None` for a file that is missing or damaged, since training again mends both.
fn read(path: &Path) -> Option<Run> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn train(trainer: &mut Trainer, validate_every: u64, curve: &mut Vec<Point>) -> Result<()> {
    let steps = trainer.recipe.steps;
    let bar = progress_bar(steps)?;
    for step in 1..=steps {
        bar.set_message(format!("loss {:.3}", trainer.step()?.0));
        bar.inc(1);
        if step % validate_every == 0 || step == steps {
            let loss = trainer.evaluate(Trainer::validation_loss)?;
            curve.push(Point { step, seconds: trainer.seconds, loss });
        }
    }
    Ok(())
}
