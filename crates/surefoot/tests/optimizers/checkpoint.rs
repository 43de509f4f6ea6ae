//! The checkpoint file, and what happens when it is not as it was written.

use proptest::prelude::*;
use surefoot::*;

use crate::model::{Model, load, saved, seeded, step};

const SHAPES: &[&[usize]] = &[&[3, 2], &[5], &[0]];

fn trained(steps: u64) -> Optimizer {
    let mut optimizer = Optimizer::new(AdamW::new()).unwrap().with_guard(Guard::new()).unwrap();
    Model::<f32>::new(SHAPES).run(&mut optimizer, 1..=steps);
    optimizer
}

/// Loads into an optimizer that has other state, and checks that a refusal leaves it as it was.
fn refusal(bytes: &[u8]) -> Option<Error> {
    let mut optimizer = trained(1);
    let before = saved(&optimizer);
    let error = load(&mut optimizer, bytes).err()?;
    assert!(saved(&optimizer) == before, "{error}");
    Some(error)
}

/// The file with its header edited, and with the length and checksum that go with that.
fn edited(bytes: &[u8], edit: impl FnOnce(String) -> String) -> Vec<u8> {
    let (len, rest) = bytes.split_first_chunk().unwrap();
    let (header, data) = rest[..rest.len() - 8].split_at(u64::from_le_bytes(*len) as usize);
    let header = edit(String::from_utf8(header.to_vec()).unwrap());
    let mut file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat();
    file.extend(xxhash_rust::xxh3::xxh3_64(&file).to_le_bytes());
    file
}

#[test]
fn attachments_come_back() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.safetensors");
    let (long, halves) = (surefoot_kernels::testing::uniform::<f64>(1, 100_000), [bf16::ONE; 3]);
    let text = "quotes \" and \u{1f9b6}\n";
    let attachments = Attachments::new()
        .attach("a/b", &[3], &halves)
        .attach("long", &[1000, 100], &long)
        .metadata(text, text);
    trained(2).save_with(&path, attachments).unwrap();

    let checkpoint = Checkpoint::open(&path).unwrap();
    let mut found = vec![0.0; long.len()];
    checkpoint.read("long", &[1000, 100], &mut found).unwrap();
    assert!(found == long && checkpoint.metadata(text) == Some(text));
    let listed: Vec<_> = checkpoint.tensors().collect();
    assert_eq!(listed, [("long", Dtype::F64, &[1000, 100][..]), ("a/b", Dtype::Bf16, &[3])]);
    for wrong in [
        checkpoint.read("long", &[100, 1000], &mut found),
        checkpoint.read("a/b", &[3], &mut [0.0_f32; 3]),
        checkpoint.read("c", &[1], &mut [0.0_f32]),
    ] {
        assert_eq!(wrong.unwrap_err().kind(), ErrorKind::Mismatch);
    }
}

#[test]
fn a_failed_save_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    trained(1).save(&path).unwrap();
    let one = |name: &str| Attachments::new().attach(name, &[1], &[0.0_f32]);
    for bad in [
        one("surefoot/x"),
        one("__metadata__"),
        one("a").attach("a", &[1], &[0.0_f32]),
        one("a").attach("b", &[2], &[0.0_f32]),
    ] {
        assert_eq!(trained(2).save_with(&path, bad).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    std::fs::create_dir(folder.path().join("folder")).unwrap();
    for unwritable in ["folder", "missing/run"] {
        assert_eq!(
            trained(2).save(folder.path().join(unwritable)).unwrap_err().kind(),
            ErrorKind::Io
        );
    }
    assert!(std::fs::read(&path).unwrap() == saved(&trained(1)));
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 2);
}

#[test]
fn each_kind_of_bad_file_is_named() {
    let good = saved(&trained(2));
    let mut flipped = good.clone();
    flipped[good.len() - 20] ^= 1;
    let foreign =
        safetensors::serialize(Vec::<(&str, safetensors::tensor::TensorView<'_>)>::new(), None)
            .unwrap();
    let files = [
        (Vec::new(), "truncated"),
        (good[..good.len() - 1].to_vec(), "truncated"),
        ([&good[..], b"x"].concat(), "followed by other data"),
        (flipped, "checksum"),
        ([&u64::MAX.to_le_bytes(), &good[8..]].concat(), "header claims"),
        (foreign, "Surefoot did not write it"),
        (edited(&good, |header| header.replace(r#"version\":1"#, r#"version\":2"#)), "version 2"),
        (
            edited(&good, |header| header.replace("[3,2]", "[3000000000,2000000000]")),
            "header is corrupted",
        ),
        (edited(&good, |header| header.replace(r#"lr\":0.001"#, r#"lr\":-1"#)), "lr must be"),
    ];
    for (bytes, cause) in files {
        let error = refusal(&bytes).expect(cause);
        assert!(
            error.kind() == ErrorKind::BadCheckpoint && error.to_string().contains(cause),
            "{error}"
        );
    }
    assert_eq!(trained(1).load("no/such/file").unwrap_err().kind(), ErrorKind::Io);
}

#[test]
fn another_optimizers_file_is_a_mismatch() {
    let mut reshaped = Optimizer::new(AdamW::new()).unwrap();
    Model::<f32>::new(&[&[2, 3]]).run(&mut reshaped, 1..=1);
    let mut renamed = Optimizer::new(AdamW::new()).unwrap();
    step(&mut renamed, &mut [0.0_f32], &[1.0_f32]).unwrap();
    assert!(renamed.parameter_names().eq(["w"]));
    let others = [
        renamed,
        Optimizer::new(Sgd::new()).unwrap(),
        trained(0).with_group(["x"], Sgd::new()).unwrap(),
        reshaped,
    ];
    for other in others {
        assert_eq!(refusal(&saved(&other)).unwrap().kind(), ErrorKind::Mismatch);
    }
}

#[test]
fn loading_replaces_all_state_and_shares_none() {
    let (mut source, mut target) = (trained(2), trained(5));
    step(&mut target, &mut [0.0_f32], &[1.0_f32]).unwrap();
    let bytes = saved(&source);
    load(&mut target, &bytes).unwrap();
    Model::<f32>::new(SHAPES).run(&mut source, 3..=3);
    assert!(saved(&target) == bytes);
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn any_damage_is_refused(at in any::<prop::sample::Index>(), flip in 1..=255_u8, truncate in any::<bool>()) {
        let mut bytes = saved(&trained(2));
        let at = at.index(bytes.len());
        if truncate { bytes.truncate(at) } else { bytes[at] ^= flip }
        prop_assert_eq!(refusal(&bytes).map(|error| error.kind()), Some(ErrorKind::BadCheckpoint));
    }

    /// With a true checksum, only the reader's own checks stand between a header and a panic.
    #[test]
    fn any_number_in_the_header_can_be_wrong(
        which in any::<prop::sample::Index>(),
        number in prop::sample::select(vec!["0", "1", "7", "-1", "1e400", "4294967296", "18446744073709551615", "null"]),
    ) {
        let bytes = edited(&saved(&trained(2)), |mut header| {
            let digits: Vec<_> = header.match_indices(|c: char| c.is_ascii_digit()).map(|(at, _)| at).collect();
            let at = *which.get(&digits);
            header.replace_range(at..=at, number);
            header
        });
        if refusal(&bytes).is_none() {
            let mut optimizer = trained(0);
            load(&mut optimizer, &bytes).unwrap();
            let stepped = Model::<f32>::new(SHAPES).step(&mut optimizer, 3);
            prop_assert!(stepped.is_ok() || stepped.unwrap_err().kind() == ErrorKind::Mismatch);
        }
    }
}
