//! Files that are wrong behind a true checksum. Each must be refused or run, with no panic and no
//! great allocation.
//!
//! `SUREFOOT_FUZZ_SECONDS=600` goes on for that long, and `SUREFOOT_FUZZ_FROM=N` starts at case N.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use surefoot::Checkpoint;
use surefoot::ops::Generator;

use crate::allocations::{LARGEST, take_turn};
use crate::file::{Entry, File, seal};
use crate::runs;

const CASES: u64 = 3000;
/// The files have a few kilobytes, but buffers and packing panels have sizes of their own.
/// A step on two threads makes sure of 57 MiB.
const MAX_ALLOCATION: usize = 64 << 20;

const DTYPES: [(&str, usize); 7] =
    [("F16", 2), ("BF16", 2), ("F32", 4), ("F64", 8), ("U8", 1), ("I8", 1), ("I64", 8)];

struct Mutator<'a> {
    generator: Generator,
    /// The files that it takes parts from.
    donors: &'a [File],
}

impl<'a> Mutator<'a> {
    fn below(&mut self, bound: usize) -> usize {
        (self.generator.next_u64() % bound as u64) as usize
    }

    fn pick<'b, T>(&mut self, items: &'b [T]) -> &'b T {
        &items[self.below(items.len())]
    }

    fn donor(&mut self) -> &'a File {
        self.pick(self.donors)
    }

    fn number(&mut self) -> Value {
        let power = 1_u64 << self.below(64);
        match self.below(5) {
            0 | 1 => self.below(6).into(),
            2 => (*self.pick(&[power - 1, power, power + 1, u64::MAX])).into(),
            3 => (*self.pick(&[-1, -2, -3, i64::MIN])).into(),
            _ => (*self.pick(&[-0.0, 0.5, 1.0, 5e-324, 1e-46, 3e38, 1e300, -1e300])).into(),
        }
    }

    /// Changes one node of a tree, each node as likely as any other.
    fn tree(&mut self, root: &mut Value) {
        let node = root.pointer_mut(self.pick(&pointers(root)).as_str()).unwrap();
        match (self.below(4), node) {
            (1.., node @ (Value::Number(_) | Value::Null)) => *node = self.number(),
            (1.., Value::Bool(flag)) => *flag = !*flag,
            (1, Value::String(text)) => text.push(*self.pick(&['/', '0', '\0', 'é'])),
            (2, Value::String(text)) => *text = self.pick(surefoot::Algorithm::NAMES).to_string(),
            (1, Value::Array(items)) if !items.is_empty() => items.push(self.pick(items).clone()),
            (2, Value::Array(items)) => drop(items.pop()),
            (action @ (1 | 2), Value::Object(fields)) if !fields.is_empty() => {
                let key = self.pick(&Vec::from_iter(fields.keys().cloned())).clone();
                let value = fields.remove(&key).unwrap();
                if action == 2 {
                    fields.insert(self.pick(&["", "p0", "p1", "a/b", "lr_max"]).to_string(), value);
                }
            }
            (0, node) => *node = self.pick(&[json!(null), json!([]), json!({}), json!("")]).clone(),
            (_, node) => {
                let donor = &self.donor().manifest;
                *node = donor.pointer(self.pick(&pointers(donor)).as_str()).unwrap().clone();
            }
        }
    }

    /// Changes one tensor, and keeps its description true.
    fn tensor(&mut self, tensors: &mut Vec<Entry>) {
        let index = self.below(tensors.len());
        let Entry { dtype, shape, data, .. } = &mut tensors[index];
        match self.below(7) {
            0 => return drop(tensors.remove(index)),
            1 => {
                let donor = self.donor();
                return tensors.push(self.pick(&donor.tensors).clone());
            }
            2 => *dtype = self.pick(&DTYPES).0.into(),
            3 => *shape = (0..self.below(4)).map(|_| self.below(6)).collect(),
            // No elements, but axes that would take all memory if anything were sized by them.
            4 => *shape = vec![0, 1 << self.below(63), 1 << self.below(63)],
            5 => data.fill(*self.pick(&[0x00, 0x01, 0x7e, 0x7f, 0x80, 0xfe, 0xff])),
            _ => data.iter_mut().for_each(|byte| *byte ^= (self.below(8) == 0) as u8 * 0xc0),
        }
        let (_, size) = DTYPES.into_iter().find(|(name, _)| name == dtype).unwrap();
        data.resize(size * shape.iter().product::<usize>(), 0x3f);
    }

    fn file(&mut self, mut file: File) -> Vec<u8> {
        for _ in 0..=self.below(3) {
            match self.below(3) {
                0 => self.tensor(&mut file.tensors),
                _ => self.tree(&mut file.manifest),
            }
        }
        let (mut header, data) = file.lay_out();
        if self.below(10) == 0 {
            self.tree(&mut header);
        }
        let mut header = header.to_string().into_bytes();
        if self.below(20) == 0 {
            let at = self.below(header.len());
            header[at] = self.below(256) as u8;
        }
        seal(&header, &data)
    }
}

/// The JSON pointer of every node.
fn pointers(node: &Value) -> Vec<String> {
    let children: Vec<(String, &Value)> = match node {
        Value::Array(items) => (0..).map(|index: u32| index.to_string()).zip(items).collect(),
        Value::Object(fields) => fields.iter().map(|(k, v)| (k.replace('/', "~1"), v)).collect(),
        _ => Vec::new(),
    };
    let below = children.into_iter().flat_map(|(key, child)| {
        pointers(child).into_iter().map(move |rest| format!("/{key}{rest}"))
    });
    below.chain([String::new()]).collect()
}

fn setting(name: &str) -> u64 {
    std::env::var(name).map_or(0, |text| text.parse().expect(name))
}

#[test]
fn a_wrong_file_is_refused_or_runs() {
    let _turn = take_turn();
    surefoot::set_num_threads(2).unwrap();
    let (folder, runs) = (tempfile::tempdir().unwrap(), runs::all());
    let [path, unwritable] = ["case", "missing/copy"].map(|name| folder.path().join(name));
    let record = |(_, run): &(_, Box<dyn runs::Run>)| {
        run.record(&path);
        File::parse(&std::fs::read(&path).unwrap())
    };
    let donors: Vec<_> = runs.iter().map(record).collect();

    let first = setting("SUREFOOT_FUZZ_FROM");
    let end = Instant::now() + Duration::from_secs(setting("SUREFOOT_FUZZ_SECONDS"));
    let (mut tried, mut opened, mut ran, mut slowest) = (0, 0, 0, (Duration::ZERO, first));
    for case in (first..).take_while(|&case| case < first + CASES || Instant::now() < end) {
        let mut mutator = Mutator { generator: Generator::new(case), donors: &donors };
        let index = mutator.below(runs.len());
        let (name, run) = &runs[index];
        // A new file, since some file systems flush one that is truncated and rewritten.
        std::fs::remove_file(&path).unwrap();
        std::fs::write(&path, mutator.file(donors[index].clone())).unwrap();

        let start = Instant::now();
        LARGEST.store(0, Relaxed);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let Ok(checkpoint) = Checkpoint::open(&path) else { return };
            opened += 1;
            ran += u64::from(run.resume(&checkpoint).is_ok());
            let _ = (checkpoint.tensors().count(), checkpoint.parameter_names());
            // All of a save but the wait for the disk.
            assert!(run.resave(&checkpoint, &unwritable).is_err());
        }));
        let largest = LARGEST.load(Relaxed);
        assert!(outcome.is_ok(), "case {case}, from {name}, panicked");
        assert!(largest <= MAX_ALLOCATION, "case {case}, from {name}, asked for {largest} bytes");
        (tried, slowest) = (tried + 1, slowest.max((start.elapsed(), case)));
    }
    println!("{tried} files, {opened} opened, {ran} ran; the slowest and its case: {slowest:?}");
    // Else the mutations are too coarse to get far, or too mild to matter.
    assert!(ran > tried / 20 && opened > 2 * ran, "{tried} files, {opened} opened, {ran} ran");
}
