//! A fused weight, such as query, key and value in one, as the matrices that it is made of.

use super::prelude::*;

/// The lengths into which an output axis is cut.
pub(super) type Splits = Option<Vec<usize>>;

/// Refuses splits that do not add up to the outputs.
pub(super) fn check(splits: &Splits, outputs: usize) -> Result<()> {
    let Some(splits) = splits else { return Ok(()) };
    ensure!(
        covers(splits, outputs),
        InvalidOption,
        "splits is {splits:?}, but it has {outputs} outputs"
    );
    Ok(())
}

/// The same for a tensor whose outputs come first. A vector, such as the layer's bias, is never cut.
pub(super) fn check_first_axis(splits: &Splits, shape: &[usize]) -> Result<()> {
    if let [outputs, _, ..] = *shape { check(splits, outputs) } else { Ok(()) }
}

pub(super) fn covers(splits: &[usize], len: usize) -> bool {
    splits.iter().try_fold(len, |left, &split| left.checked_sub(split)) == Some(0)
}

/// The place of each part along the axis.
pub(super) fn ranges(splits: &[usize]) -> impl Iterator<Item = std::ops::Range<usize>> {
    splits.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len)..*end))
}
