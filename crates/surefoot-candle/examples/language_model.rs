//! Trains a byte-level language model with Muon and AdamW, behind a guard and under a schedule.
//!
//! ```sh
//! cargo run --release --example language_model -- TEXT [CHECKPOINT]
//! ```
//!
//! With a checkpoint, a run that was stopped goes on from its last save.

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Embedding, Linear, VarBuilder, VarMap, embedding, linear, loss, ops};
use surefoot::{AdamW, Attachments, Guard, Muon, Schedule};
use surefoot_candle::{Optimizer, Variables};

/// The bytes from which the next is predicted.
const CONTEXT: usize = 8;
const EMBEDDING: usize = 16;
const WIDTH: usize = CONTEXT * EMBEDDING;
const BLOCKS: usize = 2;
const BATCH: usize = 256;
const STEPS: u64 = 1000;
const SAVE_EVERY: u64 = 100;

/// The context's embeddings side by side, then residual blocks, then a score for each byte.
struct Model {
    embedding: Embedding,
    blocks: Vec<[Linear; 2]>,
    head: Linear,
}

impl Model {
    fn new(vars: VarBuilder) -> candle_core::Result<Self> {
        let block = |index| {
            let vars = vars.pp("blocks").pp(index);
            Ok([
                linear(WIDTH, 2 * WIDTH, vars.pp("up"))?,
                linear(2 * WIDTH, WIDTH, vars.pp("down"))?,
            ])
        };
        Ok(Self {
            embedding: embedding(256, EMBEDDING, vars.pp("embedding"))?,
            blocks: (0..BLOCKS).map(block).collect::<candle_core::Result<_>>()?,
            head: linear(WIDTH, 256, vars.pp("head"))?,
        })
    }

    /// The mean loss on these windows of the text, in nats per byte.
    fn loss(&self, text: &[u8], windows: std::ops::Range<usize>) -> candle_core::Result<Tensor> {
        // A long stride scatters the windows, and makes each depend on its number alone.
        let start = |window: usize| window.wrapping_mul(2_654_435_761) % (text.len() - CONTEXT);
        let count = windows.len();
        let bytes = windows.flat_map(|window| &text[start(window)..][..=CONTEXT]);
        let bytes = bytes.map(|&byte| u32::from(byte)).collect();
        let bytes = Tensor::from_vec(bytes, (count, CONTEXT + 1), &Device::Cpu)?;

        let gain = Tensor::ones(WIDTH, DType::F32, &Device::Cpu)?;
        // The fused `rms_norm` has no backward pass.
        let normalized = |x: &Tensor| ops::rms_norm_slow(x, &gain, 1e-6);
        let mut x = self.embedding.forward(&bytes.narrow(1, 0, CONTEXT)?)?.flatten_from(1)?;
        for [up, down] in &self.blocks {
            x = (&x + normalized(&x)?.apply(up)?.relu()?.apply(down)?)?;
        }
        let next = bytes.narrow(1, CONTEXT, 1)?.flatten_all()?.contiguous()?;
        loss::cross_entropy(&normalized(&x)?.apply(&self.head)?, &next)
    }
}

fn optimizer(map: &VarMap) -> surefoot_candle::Result<Optimizer> {
    let variables = Variables::from_var_map(map)?;
    let hidden =
        variables.names().filter(|name| name.starts_with("blocks") && name.ends_with("weight"));
    let inner = surefoot::Optimizer::new(AdamW::new().lr(1e-2).weight_decay(0.0))?
        .with_group(hidden, Muon::new().lr(0.02))?
        .with_guard(Guard::new().max_norm(1.0))?
        .with_schedule(Schedule::warmup_stable_decay(20, STEPS / 2 - 20, STEPS / 2, 0.0)?);
    Ok(Optimizer::from_variables(variables, inner))
}

fn train(text: &Path, checkpoint: Option<&Path>) -> Result<(), Box<dyn Error>> {
    let text = std::fs::read(text).map_err(|cause| format!("{}: {cause}", text.display()))?;
    let (training, held_out) = text.split_at(text.len() - text.len() / 10);
    if held_out.len() <= CONTEXT {
        return Err(format!("the text needs at least {} bytes", 10 * (CONTEXT + 1)).into());
    }

    let map = VarMap::new();
    let model = Model::new(VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu))?;
    let mut optimizer = optimizer(&map)?;
    if let Some(path) = checkpoint.filter(|path| path.exists()) {
        optimizer.load_with_weights(path)?;
    }

    let validate = |step| -> candle_core::Result<()> {
        let loss: f32 = model.loss(held_out, 0..16 * BATCH)?.to_scalar()?;
        println!("step {step:4}: validation loss {loss:.4}");
        Ok(())
    };
    let done = optimizer.inner().steps() + optimizer.inner().skipped_steps();
    validate(done)?;
    for step in done + 1..=STEPS {
        let first = step as usize * BATCH;
        let report = optimizer.backward_step(&model.loss(training, first..first + BATCH)?)?;
        if report.skipped() {
            println!("step {step:4}: skipped, for the gradients of {:?}", report.nonfinite());
        }
        if step % SAVE_EVERY == 0 {
            if let Some(path) = checkpoint {
                optimizer.save_with_weights(path, Attachments::new())?;
            }
            validate(step)?;
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    let outcome = match &std::env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [text] => train(text.as_ref(), None),
        [text, checkpoint] => train(text.as_ref(), Some(checkpoint.as_ref())),
        _ => Err("expected the arguments TEXT [CHECKPOINT]".into()),
    };
    if let Err(error) = outcome {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
