//! The results of a race, as Markdown that also lines up in a terminal.

use super::result::Outcome;
use super::run::Run;
use super::{Edge, Sweep};

type Row = [String; 6];

/// Each optimizer's final loss, and when it reaches that of AdamW's longest run.
pub fn outcomes(outcomes: &[Outcome]) -> String {
    let longest = outcomes.iter().filter(|it| it.name == "adamw").max_by_key(|it| it.steps);
    let mark = longest.and_then(|it| it.curve.last());
    let rows = outcomes.iter().map(|it| {
        let [lowest, highest] = it.range;
        let [loss, range] = it.curve.last().map_or(["diverged".into(), String::new()], |end| {
            [format!("{:.4}", end.loss), format!("{lowest:.4} to {highest:.4}")]
        });
        let reached = mark.and_then(|mark| it.reaches(mark.loss));
        let [steps, seconds] = reached.map_or(Default::default(), |[steps, seconds]| {
            [format!("{:.0}", steps.ceil()), format!("{seconds:.1}")]
        });
        [it.name.into(), it.steps.to_string(), loss, range, steps, seconds]
    });
    table(["Optimizer", "Steps", "Loss", "Range", "Steps to the mark", "Seconds to the mark"], rows)
}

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
    table(["Optimizer", "Steps", "Best rate", "Loss", "Seconds", "Note"], rows)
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
    table(["Optimizer", "Steps", "Rate", "Loss", "Seconds", "Note"], rows)
}

fn row(sweep: &Sweep, run: &Run, note: &str) -> Row {
    let finish = run.finish().map(|it| (format!("{:.4}", it.loss), format!("{:.1}", it.seconds)));
    let (loss, seconds) = finish.unwrap_or_default();
    let (name, steps, rate) = (sweep.optimizer.name, sweep.steps, run.lr);
    [name.into(), steps.to_string(), format!("{rate:e}"), loss, seconds, note.into()]
}

fn table(heads: [&str; 6], rows: impl Iterator<Item = Row>) -> String {
    let mut rows: Vec<Row> = [heads.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; 6] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).fold(0, usize::max));
    rows.insert(1, widths.map(|width| "-".repeat(width)));
    let line = |row: &Row| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("| {cell:width$} "));
        cells.collect::<String>() + "|\n"
    };
    rows.iter().map(line).collect()
}
