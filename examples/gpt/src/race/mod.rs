//! `surefoot-gpt race`: one model, trained on the same batches by several optimizers, each at
//! several rates.

mod result;
mod run;
mod table;
#[cfg(test)]
mod tests;

use std::fs;
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow};
use clap::{ValueEnum, value_parser};

use crate::model::Config;
use crate::optimizers::Choice;
use crate::plot::Point;
use crate::text::Text;
use crate::{plot, positive};
use result::Outcome;
use run::{Run, Track};

/// Who races unless the user says otherwise.
const FIELD: &[&str] = &["adamw", "muon", "soap-muon", "soap", "shampoo", "kron", "kfac"];
const STEPS: u64 = 250;
/// AdamW also runs this long for every [`STEPS`] of the others, to set a mark for them to reach.
const LONG_STEPS: u64 = 500;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// The text to learn; its last tenth is held out [default: Surefoot's own sources]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// Who races, each for --steps unless it says otherwise [default: AdamW, Muon, SOAPMuon,
    /// SOAP, Shampoo, Kron and K-FAC, and AdamW again for twice as long]
    #[arg(long, value_name = "NAME[:STEPS],...", value_delimiter = ',')]
    optimizers: Vec<Entry>,
    /// The length of a run, over which the rate rises and falls
    #[arg(long, value_name = "N", default_value_t = STEPS, value_parser = value_parser!(u64).range(1..))]
    steps: u64,
    /// The peak rates to try, as multiples of each optimizer's default
    #[arg(long, value_name = "X,...", value_delimiter = ',', default_value = "0.5,1,2")]
    #[arg(value_parser = positive)]
    rates: Vec<f64>,
    /// While the best rate is the highest or lowest, doubles or halves it, up to this many times
    #[arg(long, value_name = "N", default_value_t = 0)]
    widen: u8,
    /// Steps between the points of a curve
    #[arg(long, value_name = "N", default_value_t = 25, value_parser = value_parser!(u64).range(1..))]
    validate_every: u64,
    /// Decides the first weights and the order of the data
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Repeats each best rate with this many further seeds, and reports their mean and range
    #[arg(long, value_name = "N", default_value_t = 0)]
    seeds: u64,
    /// Gets race.md, race.svg and the finished runs, from which a repeated command goes on
    #[arg(long, value_name = "DIR", default_value = "race")]
    out: PathBuf,
}

/// One item of `--optimizers`.
#[derive(Clone, Copy)]
struct Entry {
    optimizer: Choice,
    steps: Option<u64>,
}

impl FromStr for Entry {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, steps) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let optimizer = Choice::from_str(name.trim(), true).map_err(|_| {
            let names: Vec<_> = Choice::value_variants().iter().map(|choice| choice.name).collect();
            anyhow!("expected one of {}", names.join(", "))
        })?;
        let count = |text: &str| text.trim().parse().ok().filter(|&steps| steps > 0);
        let steps = steps.map(|text| count(text).context("expected 1 or more steps after the ':'"));
        Ok(Self { optimizer, steps: steps.transpose()? })
    }
}

impl Args {
    /// Each optimizer that races, with the length of its runs.
    fn field(&self) -> Vec<(Choice, u64)> {
        let mut field: Vec<(Choice, u64)> = Vec::new();
        let mut enter = |optimizer: Choice, steps| {
            if !field.iter().any(|other| (other.0.name, other.1) == (optimizer.name, steps)) {
                field.push((optimizer, steps));
            }
        };
        for entry in &self.optimizers {
            enter(entry.optimizer, entry.steps.unwrap_or(self.steps));
        }
        if self.optimizers.is_empty() {
            for &choice in Choice::value_variants().iter().filter(|it| FIELD.contains(&it.name)) {
                if choice.name == "adamw" {
                    enter(choice, self.steps.saturating_mul(LONG_STEPS).div_ceil(STEPS));
                }
                enter(choice, self.steps);
            }
        }
        field
    }
}

/// One optimizer's runs of one length, by rising rate.
struct Sweep {
    optimizer: Choice,
    steps: u64,
    runs: Vec<Run>,
}

/// An end of a sweep.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Edge {
    Lowest,
    Highest,
}

impl Sweep {
    fn run(track: &Track, optimizer: Choice, steps: u64, args: &Args) -> Result<Self> {
        let mut sweep = Self { optimizer, steps, runs: Vec::new() };
        for multiple in &args.rates {
            sweep.add(track, multiple * optimizer.default_lr, args.seed)?;
        }
        for _ in 0..args.widen {
            let Some(edge) = sweep.edge() else { break };
            let lr = match edge {
                Edge::Lowest => sweep.runs[0].lr / 2.0,
                Edge::Highest => sweep.runs[sweep.runs.len() - 1].lr * 2.0,
            };
            sweep.add(track, lr, args.seed)?;
        }
        Ok(sweep)
    }

    fn add(&mut self, track: &Track, lr: f64, seed: u64) -> Result<()> {
        // To 6 digits, so that the rate in the table, given to `--lr`, repeats the run exactly.
        let lr: f64 = format!("{lr:.5e}").parse()?;
        if let Err(index) = self.runs.binary_search_by(|run| run.lr.total_cmp(&lr)) {
            self.runs.insert(index, track.run(self.optimizer, lr, self.steps, seed)?);
        }
        Ok(())
    }

    /// The run that ends lowest, and its end. `None` if all diverged.
    fn best(&self) -> Option<(&Run, Point)> {
        let finished = self.runs.iter().filter_map(|run| Some((run, run.finish()?)));
        finished.min_by(|a, b| a.1.loss.total_cmp(&b.1.loss))
    }

    /// What the best rate gives: with seeds that did not choose it, if any are asked for.
    fn outcome(&self, track: &Track, args: &Args) -> Result<Option<Outcome>> {
        let Some((best, _)) = self.best() else { return Ok(None) };
        let seeds = (1..=args.seeds).map(|offset| args.seed.wrapping_add(offset));
        let others = seeds.map(|seed| track.run(self.optimizer, best.lr, self.steps, seed));
        let others = others.collect::<Result<Vec<_>>>()?;
        let runs = if others.is_empty() { std::slice::from_ref(best) } else { &others };
        Ok(Some(Outcome::of(self.optimizer.name, self.steps, runs)))
    }

    /// The end beyond which a better rate may lie, if there is one.
    fn edge(&self) -> Option<Edge> {
        match self.best() {
            Some((best, _)) if best.lr == self.runs[self.runs.len() - 1].lr => Some(Edge::Highest),
            Some((best, _)) if best.lr > self.runs[0].lr => None,
            _ => Some(Edge::Lowest),
        }
    }
}

/// Runs the race, and prints its tables.
pub fn run(args: &Args, config: Config, batch: usize) -> Result<()> {
    let tables = race(args, config, batch)?;
    eprintln!("wrote race.md and race.svg in {:?}\n", args.out);
    Ok(write!(stdout(), "{tables}")?)
}

fn race(args: &Args, config: Config, batch: usize) -> Result<String> {
    let text = Text::load(args.text.as_deref(), config.context)?;
    let track = Track::new(&text, config, batch, args)?;
    let sweep = |(optimizer, steps)| Sweep::run(&track, optimizer, steps, args);
    let sweeps = args.field().into_iter().map(sweep).collect::<Result<Vec<_>>>()?;

    let outcomes = sweeps.iter().filter_map(|sweep| sweep.outcome(&track, args).transpose());
    let outcomes = outcomes.collect::<Result<Vec<_>>>()?;

    let tables =
        [table::outcomes(&outcomes), table::best(&sweeps), table::all(&sweeps), track.describe()]
            .join("\n");
    replace(&args.out.join("race.md"), &tables)?;
    let curves = outcomes.iter().filter_map(|it| {
        Some((
            format!("{}, {} steps: {:.3}", it.name, it.steps, it.curve.last()?.loss),
            &it.curve[..],
        ))
    });
    replace(&args.out.join("race.svg"), &plot::race(&curves.collect::<Vec<_>>())?)?;
    Ok(tables)
}

/// Writes a file so that an interruption leaves the old one or the new one.
fn replace(path: &Path, contents: &str) -> Result<()> {
    let partial = path.with_extension("partial");
    fs::write(&partial, contents)
        .and_then(|()| fs::rename(&partial, path))
        .with_context(|| format!("cannot write {path:?}"))
}
