//! Saving and resuming a run. Weights, optimizer and data position share one file, which Surefoot
//! replaces atomically, so a crash cannot leave them out of step.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use surefoot::ops::Generator;
use surefoot::{Attachments, Checkpoint};

use crate::guard::UNSET;
use crate::history::History;
use crate::sha256;
use crate::train::{Recipe, Trainer};

/// The checkpoint of one run.
pub struct RunFile {
    path: PathBuf,
    /// The flags that decide the weights. Under other values, the file is another run's.
    flags: Vec<(&'static str, String)>,
}

impl RunFile {
    pub fn new(directory: &Path, trainer: &Trainer) -> Result<Self> {
        fs::create_dir_all(directory)
            .with_context(|| format!("cannot make the checkpoint directory {directory:?}"))?;
        let Recipe { optimizer, lr, steps, seed, guard, .. } = trainer.recipe;
        let text = trainer.text.bytes();
        let flags = [
            ("--text", format!("of {} bytes (SHA-256 {})", text.len(), sha256([text]))),
            ("--optimizer", optimizer.name.into()),
            ("--lr", lr.to_string()),
            ("--steps", steps.to_string()),
            ("--seed", seed.to_string()),
        ];
        let flags = flags.into_iter().chain(guard.values()).collect();
        Ok(Self { path: directory.join("checkpoint.safetensors"), flags })
    }

    pub fn save(&self, trainer: &Trainer, history: &History) -> Result<()> {
        let mut attachments = history
            .attach(Attachments::new())
            .attach("losses", &[trainer.losses.len()], &trainer.losses)
            .metadata("generator", serde_json::to_string(&trainer.generator.state())?)
            .metadata("seconds", trainer.seconds.to_string());
        for (flag, value) in &self.flags {
            attachments = attachments.metadata(*flag, value);
        }
        for (parameter, weight) in trainer.model.parameters.iter().zip(&trainer.model.weights) {
            attachments = attachments.attach(&parameter.name, &parameter.shape, &weight.data);
        }
        Ok(trainer.optimizer.save_with(&self.path, attachments)?)
    }

    /// Brings `trainer` to where the run was saved. False if it has not been saved yet.
    pub fn resume(&self, trainer: &mut Trainer, history: &mut History) -> Result<bool> {
        let failed = || format!("cannot resume from {:?}", self.path);
        let exists = self.path.try_exists().with_context(failed)?;
        if exists {
            self.load(trainer, history).with_context(failed)?;
        }
        Ok(exists)
    }

    fn load(&self, trainer: &mut Trainer, history: &mut History) -> Result<()> {
        let checkpoint = Checkpoint::open(&self.path)?;
        let metadata = |key| checkpoint.metadata(key).context("another program wrote it");
        let generator = metadata("generator")?;
        for (flag, value) in &self.flags {
            let saved = checkpoint.metadata(flag).unwrap_or(UNSET);
            ensure!(
                saved == value,
                "it belongs to a run with {flag} {}, not {value}. Repeat that run's flags, or \
                 choose another directory",
                saved.escape_debug()
            );
        }
        trainer.optimizer.restore(&checkpoint)?;
        for (parameter, weight) in trainer.model.parameters.iter().zip(&mut trainer.model.weights) {
            checkpoint.read(&parameter.name, &parameter.shape, &mut weight.data)?;
        }
        trainer.generator = Generator::from_state(serde_json::from_str(generator)?)?;
        trainer.seconds = metadata("seconds")?.parse()?;

        let losses = checkpoint.tensors().find(|&(name, ..)| name == "losses");
        let steps = losses.context("it has no losses")?.2.iter().product();
        history.load(&checkpoint, steps)?;
        trainer.losses = vec![0.0; steps];
        Ok(checkpoint.read("losses", &[steps], &mut trainer.losses)?)
    }
}
