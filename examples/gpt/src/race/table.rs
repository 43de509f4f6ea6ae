//! The results of a race, as Markdown that also lines up in a terminal.

use super::run::Run;
use super::{Edge, Sweep};

type Row = [String; 6];

/// Each sweep's best run, lowest loss first.
pub fn best(sweeps: &[Sweep]) -> String {
    let loss = |sweep: &Sweep| sweep.best().map_or(f64::INFINITY, |(_, finish)| finish.loss);
    let mut ranked: Vec<_> = sweeps.iter().collect();
    ranked.sort_by(|a, b| loss(a).total_cmp(&loss(b)));
    let rows = ranked.into_iter().map(|sweep| {
        let Some((run, _)) = sweep.best() else {
            return row(sweep, &sweep.runs[0], "every rate diverged");
        };
        let note = match sweep.edge() {
            _ if sweep.runs.len() == 1 => "the only rate tried",
            Some(Edge::Lowest) => "the lowest rate tried",
            Some(Edge::Highest) => "the highest rate tried",
            None => "",
        };
        row(sweep, run, note)
    });
    table("Best rate", rows)
}

/// Every run.
pub fn all(sweeps: &[Sweep]) -> String {
    let rows = sweeps.iter().flat_map(|sweep| {
        let best = sweep.best().map(|(run, _)| run.lr);
        sweep.runs.iter().map(move |run| match run.diverged_after {
            Some(step) => row(sweep, run, &format!("diverged after step {step}")),
            None => row(sweep, run, if best == Some(run.lr) { "best" } else { "" }),
        })
    });
    table("Rate", rows)
}

fn row(sweep: &Sweep, run: &Run, note: &str) -> Row {
    let finish = run.finish().map(|it| (format!("{:.4}", it.loss), format!("{:.1}", it.seconds)));
    let (loss, seconds) = finish.unwrap_or_default();
    let (name, steps, rate) = (sweep.optimizer.name, sweep.steps, run.lr);
    [name.into(), steps.to_string(), format!("{rate:e}"), loss, seconds, note.into()]
}

fn table(rate: &str, rows: impl Iterator<Item = Row>) -> String {
    let heads = ["Optimizer", "Steps", rate, "Loss", "Seconds", "Note"].map(String::from);
    let mut rows: Vec<Row> = [heads].into_iter().chain(rows).collect();
    let widths: [usize; 6] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).fold(0, usize::max));
    rows.insert(1, widths.map(|width| "-".repeat(width)));
    let line = |row: &Row| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("| {cell:width$} "));
        cells.collect::<String>() + "|\n"
    };
    rows.iter().map(line).collect()
}
