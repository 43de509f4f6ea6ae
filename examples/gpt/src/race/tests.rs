//! Whole races, on a model small enough to take a moment.

use clap::Parser;
use tempfile::TempDir;

use super::*;
use crate::train::{Recipe, Trainer};

const TINY: Config = Config { layers: 1, width: 16, heads: 2, context: 8 };
const BATCH: usize = 8;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    args: Args,
}

fn args(flags: &str) -> Args {
    Command::parse_from(["race"].into_iter().chain(flags.split_whitespace())).args
}

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.write_text("pack my box with five dozen liquor jugs. ");
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write_text(&self, sentence: &str) {
        fs::write(self.path("text"), sentence.repeat(10)).unwrap();
    }

    /// The cells of the table of best runs, and of the table of all.
    fn race(&self, flags: &str) -> [Vec<Vec<String>>; 2] {
        let [_, best, all] = self.tables(flags);
        [best, all]
    }

    fn tables(&self, flags: &str) -> [Vec<Vec<String>>; 3] {
        let args = Args { text: Some(self.path("text")), out: self.path("out"), ..args(flags) };
        let tables = race(&args, TINY, BATCH).unwrap();
        assert_eq!(fs::read_to_string(self.path("out/race.md")).unwrap(), tables);
        let cells = |line: &str| line.split('|').skip(1).map(|cell| cell.trim().into()).collect();
        let mut tables = tables.split("\n\n").map(|it| it.lines().skip(2).map(cells).collect());
        [(); 3].map(|()| tables.next().unwrap())
    }

    fn runs(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path("out/runs")).unwrap();
        entries.map(|entry| entry.unwrap().path()).collect()
    }
}

#[test]
fn the_default_field_has_a_longer_adamw_and_nobody_enters_twice() {
    let field = |flags| -> Vec<_> {
        args(flags).field().into_iter().map(|(choice, steps)| (choice.name, steps)).collect()
    };
    assert_eq!(field("")[..3], [("adamw", 500), ("adamw", 250), ("muon", 250)]);
    assert_eq!(field("--steps 13")[..2], [("adamw", 26), ("adamw", 13)]);
    assert_eq!(field("--optimizers Lion,sgd:7,lion:250"), [("lion", 250), ("sgd", 7)]);
}

#[test]
fn a_row_has_the_loss_of_a_run_that_never_stopped_to_validate() {
    let folder = Folder::new();
    let [best, all] =
        folder.race("--optimizers schedule-free,muon:9 --steps 12 --validate-every 5");
    assert_eq!((best.len(), all.len()), (2, 6));

    let text = Text::load(Some(&folder.path("text")), TINY.context).unwrap();
    for row in &all {
        let optimizer = Choice::from_str(&row[0], false).unwrap();
        let (steps, lr) = (row[1].parse().unwrap(), row[2].parse().unwrap());
        let recipe = Recipe {
            config: TINY,
            batch: BATCH,
            optimizer,
            lr,
            steps,
            seed: 0,
            guard: Default::default(),
        };
        let mut trainer = Trainer::new(&text, recipe).unwrap();
        (0..steps).try_for_each(|_| trainer.step().map(drop)).unwrap();
        assert_eq!(row[3], format!("{:.4}", trainer.evaluate(Trainer::validation_loss).unwrap()));

        let winner = best.iter().find(|other| other[0] == row[0]).unwrap();
        assert!(winner[3] <= row[3] && (row[5] == "best") == (winner[2] == row[2]));
    }

    let svg = fs::read_to_string(folder.path("out/race.svg")).unwrap();
    assert!(best[0][3] <= best[1][3] && svg.contains("muon, 9 steps: "));
}

#[test]
fn a_best_rate_at_an_edge_is_flagged_and_widening_goes_past_it() {
    let folder = Folder::new();
    let race = |flags: &str| folder.race(&format!("--optimizers adamw --steps 20 {flags}"));
    assert_eq!(race("--rates 0.1,0.2")[0][0][5], "the highest rate tried");
    assert_eq!(race("--rates 300,900")[0][0][5], "the lowest rate tried");
    assert_eq!(race("--rates 1")[0][0][5], "the only rate tried");

    let [best, all] = race("--rates 0.1,0.2 --widen 20");
    assert!(best[0][5].is_empty() && all[all.len() - 2][5] == "best", "{all:?}");
}

#[test]
fn a_run_that_diverges_is_a_row() {
    let folder = Folder::new();
    let [best, all] = folder.race("--steps 4 --rates 1,1e32");
    assert_eq!(all.len(), 2 * best.len());
    for pair in all.chunks(2) {
        assert!(pair[0][5] == "best" && pair[1][5].starts_with("diverged after"), "{pair:?}");
    }

    let [best, _] = folder.race("--steps 4 --rates 1e32");
    assert!(best.iter().all(|row| row[5] == "every rate diverged"));
}

#[test]
fn a_repeated_race_trains_only_what_it_lacks() {
    let folder = Folder::new();
    let race = |flags: &str| folder.race(&format!("--optimizers sgd --steps 3 {flags}"));
    let loss = race("--rates 1")[0][0][3].clone();

    // A loss that no training gives shows where a row came from.
    let [path] = &folder.runs()[..] else { panic!("one run, one file") };
    let mut run: Run = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    run.curve[0].loss = 0.125;
    let marked = serde_json::to_string(&run).unwrap();
    fs::write(path, &marked).unwrap();
    assert_eq!(race("--rates 1,2")[0][0][3], "0.1250");

    assert_ne!(race("--rates 1 --seed 1")[0][0][3], "0.1250");
    assert_ne!(race("--rates 1 --validate-every 2")[0][0][3], "0.1250");
    fs::write(path, &marked[..marked.len() / 2]).unwrap();
    assert_eq!(race("--rates 1")[0][0][3], loss);
    folder.write_text("sphinx of black quartz, judge my vow now. ");
    assert_ne!(race("--rates 1")[0][0][3], loss);
    assert_eq!(folder.runs().len(), 5);
}

#[test]
fn further_seeds_give_a_mean_a_range_and_the_way_to_adamws_loss() {
    let folder = Folder::new();
    let flags = "--optimizers adamw:10,muon:40,sgd:1 --rates 1 --validate-every 4";
    let [outcomes, ..] = folder.tables(&format!("{flags} --seeds 2"));
    let number = |text: &String| text.parse::<f64>().unwrap();
    let mut losses =
        [1, 2].map(|seed| folder.race(&format!("{flags} --seed {seed}"))[1][0][3].clone());
    losses.sort();
    let [adamw, muon, sgd] = &outcomes[..] else { panic!("{outcomes:?}") };
    assert_eq!(adamw[3], losses.join(" to "));
    assert!((number(&adamw[2]) - losses.iter().map(number).sum::<f64>() / 2.0).abs() < 1e-4);
    assert!(adamw[4] == "10" && number(&muon[4]) < 40.0 && sgd[4].is_empty(), "{outcomes:?}");
}
