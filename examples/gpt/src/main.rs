//! Trains a small byte-level GPT with Surefoot, on its public interface alone.
//!
//! Start reading at `train.rs`, which holds the training step. `optimizers.rs` sets up each
//! optimizer, and `model/` is the network with its backward passes. `race/` compares optimizers.

mod checkpoint;
mod guard;
mod history;
mod model;
mod optimizers;
mod plot;
mod race;
mod text;
mod train;

use std::fs;
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand, ValueEnum, value_parser};
use indicatif::{ProgressBar, ProgressStyle};
use sha2::{Digest, Sha256};
use surefoot::Dtype;

use checkpoint::RunFile;
use guard::GuardFlags;
use history::History;
use model::Config;
use optimizers::Choice;
use text::Text;
use train::{Recipe, Trainer};

const CONFIG: Config = Config { layers: 4, width: 128, heads: 4, context: 64 };
const BATCH: usize = 32;
const SAMPLE_BYTES: usize = 400;

/// Trains a small byte-level GPT with Surefoot, then prints a sample.
#[derive(Parser)]
#[command(version, allow_negative_numbers = true, args_conflicts_with_subcommands = true)]
struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// The text to learn; its last tenth is held out [default: Surefoot's own sources]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// The optimizer
    #[arg(long, value_name = "NAME", default_value = "adamw", ignore_case = true)]
    optimizer: Choice,
    /// The peak learning rate [default: one that suits the optimizer]
    #[arg(long, value_name = "X", value_parser = positive)]
    lr: Option<f64>,
    /// The width of the optimizer's moments
    #[arg(long, value_name = "WIDTH", default_value = "f32", ignore_case = true)]
    state_dtype: StateDtype,
    /// The length of the run, over which the rate rises and falls
    #[arg(long, value_name = "N", default_value_t = 250, value_parser = value_parser!(u64).range(1..))]
    steps: u64,
    /// Decides the first weights and the order of the data
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Saves the run in this directory, and resumes it from there
    #[arg(long, value_name = "DIR")]
    checkpoint: Option<PathBuf>,
    /// Steps between checkpoints
    #[arg(long, value_name = "N", default_value_t = 50, requires = "checkpoint")]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    checkpoint_every: u64,
    #[command(flatten)]
    guard: GuardFlags,
    /// Draws the loss, the norm of the gradient, and how far each weight moves
    #[arg(long, value_name = "FILE.svg", value_parser = plot_path)]
    plot: Option<PathBuf>,
    /// Prints the result as one JSON object, with no sample
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum StateDtype {
    F32,
    Bf16,
    #[value(name = "8bit")]
    EightBit,
}

#[derive(Subcommand)]
enum Command {
    /// Trains with several optimizers, each at several rates, and writes a table and a plot
    Race(race::Args),
}

fn positive(text: &str) -> Result<f64> {
    let number = text.parse().ok().filter(|x: &f64| *x > 0.0 && x.is_finite());
    number.context("expected a positive number, such as 0.003 or 3e-3")
}

/// Checked now, since the plot is written only after all the training.
fn plot_path(text: &str) -> Result<PathBuf> {
    let path = Path::new(text);
    let is_svg = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg"));
    ensure!(is_svg, "the plot is SVG, so its name must end in .svg");
    let directory = path.with_file_name(".");
    ensure!(directory.is_dir(), "its directory does not exist");
    Ok(path.into())
}

fn main() -> ExitCode {
    let args = Args::parse();
    let result = in_thread_pool(|| match &args.command {
        Some(Command::Race(args)) => race::run(args, CONFIG, BATCH),
        None => run(&args),
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Surefoot stays in the pool that it is called from, so its threads and ours do not compete.
fn in_thread_pool(work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let threads = surefoot::info()?.threads();
    rayon::ThreadPoolBuilder::new().num_threads(threads).build()?.install(work)
}

fn run(args: &Args) -> Result<()> {
    let start = Instant::now();
    let text = Text::load(args.text.as_deref(), CONFIG.context)?;
    let Args { optimizer, steps, seed, guard, .. } = *args;
    let lr = args.lr.unwrap_or(optimizer.default_lr);
    let recipe = Recipe { config: CONFIG, batch: BATCH, optimizer, lr, steps, seed, guard };
    let mut trainer = Trainer::new(&text, recipe)?;
    trainer.optimizer = trainer.optimizer.with_state_dtype(match args.state_dtype {
        StateDtype::F32 => Dtype::F32,
        StateDtype::Bf16 => Dtype::Bf16,
        StateDtype::EightBit => Dtype::U8,
    })?;
    let history = train(&mut trainer, args)?;
    trainer.evaluate(|trainer| report(trainer, &history, args, start))
}

/// Takes the steps that are left, from the checkpoint if there is one.
fn train(trainer: &mut Trainer, args: &Args) -> Result<History> {
    let names = trainer.model.parameters.iter().map(|it| it.name.clone()).collect();
    let mut history = History::new(args.steps, names);
    let checkpoint = args.checkpoint.as_deref().map(|d| RunFile::new(d, trainer)).transpose()?;
    if let Some(checkpoint) = &checkpoint
        && checkpoint.resume(trainer, &mut history)?
    {
        eprintln!("resuming after step {} of {}", trainer.steps_done(), args.steps);
    }

    let bar = progress_bar(args.steps)?.with_position(trainer.steps_done());
    for step in trainer.steps_done()..args.steps {
        trainer.optimizer.set_monitoring(history.wants_norms());
        let (loss, report) = trainer.step()?;
        history.add(&report);
        bar.set_message(format!("loss {loss:.3}"));
        bar.inc(1);
        if let Some(checkpoint) = &checkpoint
            && ((step + 1) % args.checkpoint_every == 0 || step + 1 == args.steps)
        {
            checkpoint.save(trainer, &history)?;
        }
    }
    Ok(history)
}

fn progress_bar(steps: u64) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{bar:40} {pos}/{len}  {msg}  {eta} left")?;
    Ok(ProgressBar::new(steps).with_style(style))
}

fn report(trainer: &Trainer, history: &History, args: &Args, start: Instant) -> Result<()> {
    let Recipe { optimizer, lr, steps, .. } = trainer.recipe;
    let val_loss = trainer.validation_loss()?;
    let weights = trainer.model.weights.iter().flat_map(|weight| &weight.data);
    let weights_sha256 = sha256(weights.map(|x| x.to_le_bytes()));
    let ms_per_step = 1e3 * trainer.seconds / steps as f64;
    let (seconds, info) = (start.elapsed().as_secs_f64(), surefoot::info()?);

    let mut out = stdout().lock();
    if args.json {
        let report = serde_json::json!({
            "optimizer": optimizer.name, "lr": lr, "steps": steps, "val_loss": val_loss,
            "seconds": seconds, "ms_per_step": ms_per_step, "isa": info.isa(),
            "threads": info.threads(), "weights_sha256": weights_sha256,
            "skipped": trainer.optimizer.skipped_steps(),
        });
        writeln!(out, "{report}")?;
    } else {
        writeln!(out, "validation loss  {val_loss:.4} nats per byte")?;
        writeln!(out, "time             {seconds:.1} s, {ms_per_step:.0} ms per step")?;
        writeln!(out, "skipped steps    {}", trainer.optimizer.skipped_steps())?;
        writeln!(out, "ran on           {}, threads: {}", info.isa(), info.threads())?;
        writeln!(out, "weights SHA-256  {weights_sha256}\n")?;
        writeln!(out, "The model continues {} bytes of held-out text:\n", CONFIG.context)?;
        writeln!(out, "{}", printable(&trainer.sample(SAMPLE_BYTES)?))?;
    }
    if let Some(path) = &args.plot {
        let title = format!("{} at a peak rate of {lr}", optimizer.name);
        let svg = plot::run(&title, &trainer.losses, val_loss as f32, history)?;
        fs::write(path, svg).with_context(|| format!("cannot write the plot {path:?}"))?;
    }
    Ok(())
}

fn sha256(pieces: impl IntoIterator<Item: AsRef<[u8]>>) -> String {
    let digest = pieces.into_iter().fold(Sha256::new(), Digest::chain_update).finalize();
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The model can write any byte, and a terminal would obey some of them.
fn printable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace(|c: char| c.is_control() && c != '\n' && c != '\t', "")
}
