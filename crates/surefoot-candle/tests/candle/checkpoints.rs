//! Stopping and going on, here or in plain Rust.

use surefoot::{AdamW, Attachments, Checkpoint, Lion, Param};

use super::*;

fn advance(optimizer: &mut Optimizer, steps: std::ops::Range<u64>) -> Result<Vec<f64>> {
    for seed in steps {
        optimizer.step(&gradients(optimizer.variables(), seed))?;
    }
    Ok(values(optimizer.variables()))
}

#[test]
fn resuming_is_exact() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (state, whole) = (folder.path().join("state"), folder.path().join("whole"));
    let adamw = || AdamW::new().lr(0.05);
    for dtype in [DType::F32, DType::F64, DType::BF16, DType::F16] {
        let mut first = join(&layer(0, dtype), adamw());
        advance(&mut first, 0..3)?;
        first.save(&state)?;
        first.save_with_weights(&whole, Attachments::new().metadata("epoch", "3"))?;

        let mut second = join(&layer(7, dtype), adamw());
        assert_eq!(second.load_with_weights(&whole)?.metadata("epoch"), Some("3"));
        let mut third = join(&layer(9, dtype), adamw());
        for (name, var) in third.variables().iter() {
            var.set(get(first.variables(), name))?;
        }
        third.load(&state)?;

        let expected = advance(&mut first, 3..6)?;
        assert_eq!(advance(&mut second, 3..6)?, expected);
        assert_eq!(advance(&mut third, 3..6)?, expected);
    }
    Ok(())
}

#[test]
fn a_run_moves_to_plain_rust_and_back() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    let variables = Variables::new([("fc.weight", variable(0, (2, 3), DType::F32))])?;
    let mut optimizer = join(&variables, AdamW::new());
    advance(&mut optimizer, 0..2)?;
    optimizer.save_with_weights(&path, Attachments::new())?;
    let expected = advance(&mut optimizer, 2..4)?;

    let (mut plain, mut weight) = (surefoot::Optimizer::new(AdamW::new())?, [0.0_f32; 6]);
    let checkpoint = Checkpoint::open(&path)?;
    plain.restore(&checkpoint)?;
    checkpoint.read("fc.weight", &[2, 3], &mut weight)?;
    let grad = gradients(&variables, 2).remove(get(&variables, "fc.weight")).unwrap();
    let grad: Vec<f32> = grad.flatten_all()?.to_vec1()?;
    plain.step([Param::new("fc.weight", &[2, 3], &mut weight, &grad)])?;
    let back = folder.path().join("back");
    plain.save_with(&back, Attachments::new().attach("fc.weight", &[2, 3], &weight))?;

    optimizer.load_with_weights(&back)?;
    assert_eq!(advance(&mut optimizer, 3..4)?, expected);
    Ok(())
}

#[test]
fn candle_reads_the_weights_of_a_checkpoint() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (path, variables) = (folder.path().join("run"), layer(0, DType::F32));
    let mut optimizer = join(&variables, AdamW::new());
    advance(&mut optimizer, 0..1)?;
    optimizer.save_with_weights(&path, Attachments::new())?;

    let mut map = candle_nn::VarMap::new();
    let weight = map.get((4, 3), "w", candle_nn::init::ZERO, DType::F32, &Device::Cpu)?;
    map.load(&path)?;
    assert_eq!(elements(&weight), elements(get(&variables, "w")));
    Ok(())
}

#[test]
fn a_refused_file_changes_nothing() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    let mut saver = join(&layer(0, DType::F32), AdamW::new());
    advance(&mut saver, 0..1)?;
    saver.save_with_weights(&path, Attachments::new())?;

    let beside_b = |name, var| Variables::new([("b", variable(5, 4, DType::F32)), (name, var)]);
    let cases = [
        (join(&beside_b("w", variable(6, (3, 4), DType::F32))?, AdamW::new()), Some("w")),
        (join(&beside_b("w", variable(6, (4, 3), DType::F16))?, AdamW::new()), Some("w")),
        (join(&beside_b("x", variable(6, (4, 3), DType::F32))?, AdamW::new()), Some("w")),
        (join(&layer(5, DType::F32), Lion::new()), Some("b")),
    ];
    for (mut optimizer, culprit) in cases {
        let start = values(optimizer.variables());
        assert_refused(optimizer.load_with_weights(&path), ErrorKind::Mismatch, culprit);
        assert_eq!((values(optimizer.variables()), optimizer.inner().steps()), (start, 0));
    }

    let mut stranger = join(&Variables::new([("x", variable(0, 4, DType::F32))])?, AdamW::new());
    assert_refused(stranger.load(&path), ErrorKind::Mismatch, Some("b"));
    assert_eq!(stranger.inner().steps(), 0);
    Ok(())
}

#[test]
fn variables_without_names_have_no_checkpoints() -> Result<()> {
    use candle_nn::Optimizer as _;

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    let vars = vec![variable(0, 2, DType::F32)];
    let mut optimizer = Optimizer::new(vars, surefoot::Optimizer::new(AdamW::new())?)?;
    assert_refused(optimizer.save(&path), ErrorKind::InvalidInput, None);
    let saved = optimizer.save_with_weights(&path, Attachments::new());
    assert_refused(saved, ErrorKind::InvalidInput, None);
    assert_refused(optimizer.load(&path), ErrorKind::InvalidInput, None);
    Ok(())
}
