//! A fused weight, such as query, key and value in one, as the matrices that it is made of.

use surefoot_kernels::error;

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

/// The same for outputs that come first, or last in a matrix. A vector, such as the layer's bias, is
/// never cut.
pub(super) fn check_along(splits: &Splits, axis: isize, shape: &[usize]) -> Result<()> {
    match (axis, shape) {
        (0, &[outputs, _, ..]) | (1 | -1, &[_, outputs]) => check(splits, outputs),
        _ if splits.is_none() || shape.len() < 2 => Ok(()),
        _ => Err(error!(
            InvalidOption,
            "splits cannot cut axis {axis} of a tensor of shape {shape:?}"
        )),
    }
}

/// Records `work` on each part of some stacks of matrices, in row-major scratch.
pub(super) fn for_each_part<const N: usize>(
    program: &mut Program,
    (splits, axis): (&Splits, usize),
    stacks: [&View; N],
    work: impl Fn(&mut Program, [&View; N]),
) {
    let Some(splits) = splits else { return work(program, stacks) };
    for outputs in ranges(splits) {
        let places = stacks.map(|stack| stack.narrow(axis, outputs.clone()));
        let parts = places.each_ref().map(|place| program.dense(place));
        work(program, parts.each_ref());
        for (place, part) in places.iter().zip(parts).filter(|(place, _)| !place.is_dense()) {
            program.copy(place, part);
        }
    }
}

pub(super) fn covers(splits: &[usize], len: usize) -> bool {
    splits.iter().try_fold(len, |left, &split| left.checked_sub(split)) == Some(0)
}

/// The place of each part along the axis.
pub(super) fn ranges(splits: &[usize]) -> impl Iterator<Item = std::ops::Range<usize>> {
    splits.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len)..*end))
}
