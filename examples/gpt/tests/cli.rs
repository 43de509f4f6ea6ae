//! The program as its users run it.

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

const CHECKPOINT: &str = "run/checkpoint.safetensors";

/// A directory that holds a short `text`, with bytes that are not UTF-8 and a terminal escape.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.write("text", &b"the quick brown fox \xff\x1b[2J jumps\r\n".repeat(25));
        folder
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.0.path().join(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn command(&self, args: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_surefoot-gpt"));
        command.current_dir(self.0.path()).args(args.split(' '));
        command
    }

    #[track_caller]
    fn assert_fails(&self, args: &str, cause: &str) {
        let output = self.command(args).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(matches!(output.status.code(), Some(1 | 2)), "{args}: {message}");
        assert!(message.contains(cause) && output.stdout.is_empty(), "{args}: {message}");
    }
}

/// Stdout and stderr of a run that must succeed.
fn run(command: &mut Command) -> (String, String) {
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{command:?}: {err}");
    (out, err)
}

fn report(command: &mut Command) -> Value {
    serde_json::from_str(&run(command.arg("--json")).0).unwrap()
}

#[test]
fn it_learns_and_reports_as_json_and_as_a_plot() {
    let folder = Folder::new();
    let report = report(&mut folder.command("--text text --steps 12 --plot loss.svg"));
    let number = |key: &str| report[key].as_f64().unwrap();
    // Knowing only how common each byte is gives 3.1.
    assert!(number("val_loss") < 2.0, "{report}");
    assert!(0.0 < number("ms_per_step") && 12.0 * number("ms_per_step") < 1e3 * number("seconds"));
    assert_eq!(report["isa"], surefoot::info().unwrap().isa());
    assert_eq!(report["weights_sha256"].as_str().unwrap().len(), 64);

    let svg = String::from_utf8(folder.read("loss.svg")).unwrap();
    assert!(svg.starts_with("<svg") && svg.trim_end().ends_with("</svg>"));
    assert!(svg.contains(&format!("validation: {:.3}", number("val_loss"))));
    assert!(svg.lines().any(|line| line.contains("polyline") && line.matches(',').count() == 12));
}

#[test]
fn a_race_agrees_with_a_plain_run_and_is_not_run_twice() {
    let folder = Folder::new();
    let race = "race --text text --optimizers lion:2 --rates 1";
    let (tables, _) = run(&mut folder.command(race));
    let plain = report(&mut folder.command("--text text --optimizer lion --steps 2"));
    assert!(tables.contains(&format!("| {:.4} |", plain["val_loss"].as_f64().unwrap())));
    assert!(folder.read("race/race.svg").starts_with(b"<svg"));

    let (again, progress) = run(&mut folder.command(race));
    assert!(again == tables && progress.contains("done before"), "{progress}");
}

#[test]
fn it_needs_no_text_and_prints_a_sample_that_is_safe_for_a_terminal() {
    let (out, _) = run(&mut Folder::new().command("--steps 1"));
    let (_, sample) = out.split_once("held-out text:\n").unwrap();
    assert!(sample.len() > 200 && !sample.contains(|c: char| c.is_control() && !c.is_whitespace()));
}

#[test]
fn weights_depend_on_the_seed_and_not_on_threads() {
    let folder = Folder::new();
    let weights = |seed: u32, threads: &str| {
        let mut command = folder.command(&format!("--text text --steps 2 --seed {seed}"));
        report(command.env("SUREFOOT_NUM_THREADS", threads))["weights_sha256"].clone()
    };
    let expected = weights(0, "1");
    for threads in ["2", "3", "7"] {
        assert_eq!(weights(0, threads), expected, "{threads} threads");
    }
    assert_ne!(weights(1, "2"), expected);
}

#[test]
fn scalar_and_vector_code_give_the_same_weights() {
    let folder = Folder::new();
    let vector = report(&mut folder.command("--text text --steps 1"));
    let scalar = report(folder.command("--text text --steps 1").env("SUREFOOT_ISA", "scalar"));
    assert_eq!(scalar["isa"], "scalar");
    assert_eq!(scalar["weights_sha256"], vector["weights_sha256"]);
}

#[test]
fn a_killed_run_resumes_exactly() {
    // Besides AdamW, the two that do more in a run than step.
    for optimizer in ["adamw", "sophia", "schedule-free"] {
        let folder = Folder::new();
        let args = format!("--text text --steps 7 --optimizer {optimizer}");
        let whole = report(&mut folder.command(&format!("{args} --plot whole.svg")));

        let args = format!("{args} --checkpoint run --checkpoint-every 2 --plot parts.svg --json");
        let mut child = folder.command(&args).stdout(Stdio::null()).spawn().unwrap();
        while !folder.0.path().join(CHECKPOINT).exists() {
            assert!(child.try_wait().unwrap().is_none(), "the run ended without a checkpoint");
            std::thread::sleep(Duration::from_millis(2));
        }
        child.kill().unwrap();
        assert!(!child.wait().unwrap().success());

        // The second time, there is nothing left to do.
        for finished in [false, true] {
            let (out, err) = run(&mut folder.command(&args));
            assert!(err.contains("resuming") && err.contains("7 of 7") == finished, "{err}");
            let resumed: Value = serde_json::from_str(&out).unwrap();
            assert_eq!(resumed["weights_sha256"], whole["weights_sha256"], "{optimizer}");
            assert_eq!(resumed["val_loss"], whole["val_loss"]);
            assert!(folder.read("parts.svg") == folder.read("whole.svg"));
        }
    }
}

#[test]
fn a_checkpoint_of_another_run_is_refused_and_kept() {
    let folder = Folder::new();
    let args = "--checkpoint run --text text --steps 1 --seed 0 --lr 0.001 --optimizer adamw";
    report(&mut folder.command(args));
    let saved = folder.read(CHECKPOINT);
    folder.write("other", &folder.read("text").to_ascii_uppercase());
    for (flag, old, new) in [
        ("--text", "text", "other"),
        ("--steps", "1", "2"),
        ("--seed", "0", "1"),
        ("--lr", "0.001", "0.002"),
        ("--optimizer", "adamw", "lion"),
    ] {
        folder
            .assert_fails(&args.replace(&format!("{flag} {old}"), &format!("{flag} {new}")), flag);
        assert!(folder.read(CHECKPOINT) == saved);
    }

    folder.write(CHECKPOINT, &saved[..saved.len() / 2]);
    folder.assert_fails(args, "cannot resume");
    assert_eq!(folder.read(CHECKPOINT).len(), saved.len() / 2);
}

#[test]
fn bad_input_gets_a_message_that_names_the_cause() {
    let folder = Folder::new();
    folder.write("empty", b"");
    folder.write("short", &[b'a'; 649]);
    for (args, cause) in [
        ("--text missing", "cannot read the text \"missing\""),
        ("--text .", "cannot read the text \".\""),
        ("--text empty", "too short: it has 0 bytes"),
        ("--text short", "it has 649 bytes and needs 650"),
        ("--optimizer adamx", "adamw"),
        ("--lr nan", "positive number"),
        ("--lr -1", "positive number"),
        ("--steps 0", "--steps"),
        ("--checkpoint-every 5", "--checkpoint <DIR>"),
        ("--checkpoint run --checkpoint-every 0", "--checkpoint-every"),
        ("--checkpoint text", "checkpoint directory \"text\""),
        ("--plot loss.png", "end in .svg"),
        ("--plot missing/loss.svg", "directory does not exist"),
        ("--text text --lr 1e30", "diverged"),
        ("race --text short", "too short"),
        ("race --optimizers adamw,adamx", "one of sgd, adam"),
        ("race --optimizers adamw:0", "1 or more steps"),
        ("race --rates 1,-2", "positive number"),
        ("race --out text", "cannot make the directory"),
    ] {
        folder.assert_fails(args, cause);
    }
    folder.write("shortest", &[b'a'; 650]);
    report(&mut folder.command("--text shortest --steps 1"));
}

#[test]
fn a_bad_batch_is_skipped_and_marked_and_the_plot_changes_no_weight() {
    let folder = Folder::new();
    let flags = "--text text --steps 8 --no-clip --bad-batch-every 4 --spike skip";
    let plotted = report(&mut folder.command(&format!("{flags} --plot run.svg")));
    assert_eq!(plotted["skipped"], 2);
    assert_eq!(plotted["weights_sha256"], report(&mut folder.command(flags))["weights_sha256"]);
    let svg = String::from_utf8(folder.read("run.svg")).unwrap();
    assert!(svg.contains("update / weight") && svg.contains("qkv"));
}
