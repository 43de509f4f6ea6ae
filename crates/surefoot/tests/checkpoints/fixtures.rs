//! Files that earlier releases wrote, and that every later one must load. Never rewrite one:
//! `docs/checkpoints.md` says how to add to them.

use std::path::{Path, PathBuf};

use serde_json::Value;
use surefoot::Checkpoint;

use crate::allocations::take_turn;
use crate::file::File;
use crate::runs::{self, Run};

/// A later release may round differently, so a result may be off by this much of the way to it.
const TOLERANCE: f64 = 1e-3;

/// Each fixture's path, with its run.
fn fixtures() -> Vec<(PathBuf, Box<dyn Run>)> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/checkpoints/v1");
    let locate = |(name, run): (&str, Box<dyn Run>)| {
        let path = folder.join(format!("{name}.safetensors"));
        if !path.exists() {
            let is_asked = std::env::var_os("SUREFOOT_ADD_FIXTURES").is_some();
            assert!(is_asked, "{name} has no fixture: add it with SUREFOOT_ADD_FIXTURES=1");
            run.record(&path);
        }
        (path, run)
    };
    let fixtures: Vec<_> = runs::all().into_iter().map(locate).collect();
    assert_eq!(folder.read_dir().unwrap().count(), fixtures.len(), "a fixture has lost its run");
    fixtures
}

fn distance(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b) * (a - b)).sum::<f64>().sqrt()
}

/// Whether `new` has all that `old` has. A later release may add fields.
fn contains(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (_, Value::Object(old)) => old.iter().all(|(key, old)| contains(&new[key], old)),
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| contains(new, old))
        }
        _ => new == old,
    }
}

#[test]
fn every_fixture_continues_to_its_result() {
    let _turn = take_turn();
    for (path, run) in fixtures() {
        let checkpoint = Checkpoint::open(&path).unwrap();
        assert_eq!(checkpoint.metadata("note"), Some("a \"fixture\""));
        let [start, end] = run.resume(&checkpoint).unwrap();
        let mut result = vec![0.0; end.len()];
        checkpoint.read("result", &[end.len()], &mut result).unwrap();
        let (miss, way) = (distance(&end, &result), distance(&start, &result));
        assert!(miss < TOLERANCE * way, "{path:?} is off by {miss} of {way}");
    }
}

#[test]
fn every_fixture_loads_whole() {
    let _turn = take_turn();
    let folder = tempfile::tempdir().unwrap();
    let copy = folder.path().join("copy");
    for (path, run) in fixtures() {
        run.resave(&Checkpoint::open(&path).unwrap(), &copy).unwrap();
        let [mut old, new] = [&path, &copy].map(|path| File::parse(&std::fs::read(path).unwrap()));
        old.tensors.retain(|entry| entry.name.starts_with("surefoot/"));
        assert!(!old.tensors.is_empty() && old.tensors == new.tensors, "{path:?}");
        let [old, new] = [old, new].map(|mut file| file.manifest["contents"].take());
        assert!(contains(&new, &old), "{path:?} had {old}, and now has {new}");
    }
}
