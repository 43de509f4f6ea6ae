//! How work is cut up, and the order of the sums along rows and columns. Every device follows it.

/// Elements per chunk: the unit of work for a thread or a GPU block.
pub const CHUNK: usize = 16384;
/// The elements that a GPU block takes at a time: enough for each thread to load 16 bytes.
pub const LANES: usize = 1024;
/// Running sums per row in a margin: one GPU warp.
pub const ROW_LANES: usize = 32;
/// Rows whose squares are summed in order into one partial result of a column's margin.
pub const BAND: usize = 128;

/// Adds neighbours in pairs until one number is left, and leaves the lanes in disarray.
///
/// A lane that took no element holds +0, which changes no sum, so such lanes may be left off the end.
#[inline(always)]
pub fn merge_lanes(lanes: &mut [f64]) -> f64 {
    let mut len = lanes.len();
    // Three levels of the tree at a time, while there are that many.
    while len > 0 && len.is_multiple_of(8) {
        len /= 8;
        for index in 0..len {
            let x = &lanes[8 * index..][..8];
            lanes[index] = ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
        }
    }
    while len > 1 {
        for index in 0..len / 2 {
            lanes[index] = lanes[2 * index] + lanes[2 * index + 1];
        }
        lanes[len / 2] = if len % 2 == 1 { lanes[len - 1] } else { 0.0 };
        len = len.div_ceil(2);
    }
    lanes.first().copied().unwrap_or(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::uniform;

    #[test]
    fn lanes_merge_as_a_full_tree_however_many_are_used() {
        fn tree(lanes: &[f64]) -> f64 {
            let (left, right) = lanes.split_at(lanes.len() / 2);
            if left.is_empty() { right[0] } else { tree(left) + tree(right) }
        }
        for used in (0..200).chain([1000, LANES]) {
            let mut lanes: Vec<f64> = uniform::<f64>(1, used).iter().map(|x| x / 3.0).collect();
            lanes.resize(LANES, 0.0);
            assert_eq!(tree(&lanes), merge_lanes(&mut lanes[..used]), "{used} lanes");
        }
    }
}
