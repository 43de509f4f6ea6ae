//! Checkpoints, which are those of plain Rust.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use surefoot::{Attachments, Checkpoint};
use surefoot_kernels::{ensure, error};

use crate::{Optimizer, Result, lend};

impl Optimizer {
    /// Writes the optimizer's state. The file is replaced in one step.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.check_named()?;
        self.check_whole()?;
        Ok(self.inner.save(path)?)
    }

    /// As [`save`](Self::save), with every variable under its name in the same file, and with any
    /// attachments of your own.
    pub fn save_with_weights(
        &self,
        path: impl AsRef<Path>,
        attachments: Attachments<'_>,
    ) -> Result<()> {
        self.check_named()?;
        self.check_whole()?;
        let weights: Vec<_> = self.variables.iter().map(|(name, var)| (name, &**var)).collect();
        lend::read(&weights, |weights| {
            let all = (self.variables.names().zip(weights))
                .fold(attachments, |all, (name, weight)| all.attach_tensor(name, weight));
            Ok(self.inner.save_with(path, all)?)
        })
    }

    /// Takes a checkpoint's state, as [`surefoot::Optimizer::load`] does, and leaves the variables
    /// alone. A file that is refused changes nothing.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let checkpoint = self.open(path.as_ref())?;
        Ok(self.inner.restore(&checkpoint)?)
    }

    /// As [`load`](Self::load), and overwrites every variable with the tensor of its name. Returns
    /// the open file, for your own attachments.
    pub fn load_with_weights(&mut self, path: impl AsRef<Path>) -> Result<Checkpoint> {
        let checkpoint = self.open(path.as_ref())?;
        let saved: HashMap<_, _> =
            checkpoint.tensors().map(|(name, dtype, shape)| (name, (dtype, shape))).collect();
        let variables: Vec<_> = self.variables.iter().collect();
        for &(name, var) in &variables {
            let (dtype, shape) = (lend::dtype("weight", var)?, var.dims());
            let error = match saved.get(name) {
                Some(&theirs) if theirs == (dtype, shape) => continue,
                Some((other, size)) => error!(
                    Mismatch,
                    "it is {dtype} {shape:?}, but {other} {size:?} in the checkpoint"
                ),
                None => error!(Mismatch, "the checkpoint has no weight of this name"),
            };
            return Err(error.in_parameter(name).into());
        }

        lend::write(&variables, |weights| {
            self.inner.restore(&checkpoint)?;
            // From here on only the disk can fail.
            let read = (variables.iter().zip(weights))
                .try_for_each(|((name, _), weight)| checkpoint.read_tensor(name, weight));
            self.interruption = read.clone().err();
            read
        })?;
        Ok(checkpoint)
    }

    fn open(&self, path: &Path) -> surefoot::Result<Checkpoint> {
        self.check_named()?;
        let checkpoint = Checkpoint::open(path)?;
        let (own, saved): (HashSet<_>, _) =
            (self.variables.names().collect(), checkpoint.parameter_names()?);
        // State that no variable takes would be lost without a word.
        match saved.iter().find(|name| !own.contains(name.as_str())) {
            Some(stray) => {
                Err(error!(Mismatch, "the checkpoint has its state, but no variable has this name")
                    .in_parameter(stray))
            }
            None => Ok(checkpoint),
        }
    }

    fn check_named(&self) -> surefoot::Result<()> {
        ensure!(
            !self.positional,
            InvalidInput,
            "checkpoints go by name, so build the optimizer with `from_variables`, not `new`"
        );
        Ok(())
    }
}
