//! Choosing one element of a row.

use super::loops::{LANES, TASK, check_len, count_rows, maximum};
use super::random::Generator;
use crate::float_mode::DefaultFloatMode;
use crate::settings::isa;
use crate::{Result, dispatch, ensure, error, pool};

/// The position of the first maximum. As in NumPy, NaN counts as larger than any number.
///
/// An empty `x` is an error.
pub fn argmax(x: &[f32]) -> Result<usize> {
    let mut position = [0];
    argmax_rows(&mut position, x, x.len())?;
    Ok(position[0])
}

/// The [`argmax`] of each row of `width` elements.
pub fn argmax_rows(out: &mut [usize], x: &[f32], width: usize) -> Result<()> {
    ensure!(width > 0, InvalidInput, "argmax: an empty row has no maximum");
    check_len("argmax", "out", out.len(), count_rows("argmax", x, width)?)?;
    let rows = TASK.div_ceil(width);
    pool::for_each(x.chunks(rows * width).zip(out.chunks_mut(rows)), |(x, out)| {
        dispatch!(isa(), simd => for (x, out) in x.chunks(width).zip(out) {
            *out = first_match(x, maximum(simd, x));
        })
    });
    Ok(())
}

/// The first position that holds NaN, else the first that holds `largest`.
#[inline(always)]
fn first_match(x: &[f32], largest: f32) -> usize {
    let mut first = None;
    // Whole blocks are tested without branches, which vectorises. Few have anything to find.
    for (index, block) in x.chunks(4 * LANES).enumerate() {
        if block.iter().fold(true, |below, &x| below & (x < largest)) {
            continue;
        }
        for (position, &x) in (index * 4 * LANES..).zip(block) {
            if x.is_nan() {
                return position;
            }
            first = first.or((x == largest).then_some(position));
        }
    }
    first.expect("a row without NaN holds its maximum")
}

/// Draws a position from the softmax of `logits` / `temperature`, kept to the `k` largest logits.
///
/// `k` is clamped to between 1 and the number of logits, and ties with the k-th are kept. At a
/// temperature of 0 or less the result is the [`argmax`], and `generator` is not advanced. A logit
/// of minus infinity is never chosen. It is an error if there is no other, or if any is NaN.
pub fn sample_top_k(
    logits: &[f32],
    k: usize,
    temperature: f32,
    generator: &mut Generator,
) -> Result<usize> {
    let _mode = DefaultFloatMode::enter();
    ensure!(!temperature.is_nan(), InvalidOption, "sample_top_k: the temperature is NaN");
    ensure!(!logits.is_empty(), InvalidInput, "sample_top_k: there are no logits to choose from");
    let greedy = argmax(logits)?;
    let largest = logits[greedy];
    ensure!(!largest.is_nan(), InvalidInput, "sample_top_k: logit {greedy} is NaN");
    ensure!(largest >= f32::MIN, InvalidInput, "sample_top_k: every logit is minus infinity");
    if temperature <= 0.0 {
        return Ok(greedy);
    }

    // The Gumbel-max trick: add -ln(-ln U) to each scaled logit, and the largest sum is a sample.
    let threshold = kth_largest(logits, k.max(1))?.max(f32::MIN);
    let (mut best, mut best_score) = (greedy, f64::NEG_INFINITY);
    for (position, &logit) in logits.iter().enumerate().filter(|(_, logit)| **logit >= threshold) {
        // Measured from the largest, even an infinite one, so the noise is not lost to rounding.
        let gap = if logit == largest { 0.0 } else { f64::from(logit) - f64::from(largest) };
        let score = gap / f64::from(temperature) - libm::log(-libm::log(generator.uniform()));
        if score > best_score {
            (best, best_score) = (position, score);
        }
    }
    Ok(best)
}

/// Minus infinity if `k` leaves nothing out.
fn kth_largest(x: &[f32], k: usize) -> Result<f32> {
    if k >= x.len() {
        return Ok(f32::NEG_INFINITY);
    }
    let mut copy = Vec::new();
    copy.try_reserve_exact(x.len())
        .map_err(|_| error!(OutOfMemory, "sample_top_k: no memory to rank {} logits", x.len()))?;
    copy.extend_from_slice(x);
    Ok(*copy.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a)).1)
}
