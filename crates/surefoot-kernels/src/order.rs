//! The order of every reduction. Each device follows it, so all of them get the same bits.
//!
//! A tensor is cut into chunks of [`CHUNK`] elements, in row-major order. Element `i` of a chunk is
//! added to lane `i % LANES` in `f64`, and the lanes are merged by [`merge_lanes`]. The chunks'
//! results are then summed as if they were the elements of one chunk.

use std::ops::Range;

/// Elements per chunk: the unit of work for a thread or a GPU block.
pub const CHUNK: usize = 16384;
/// Running sums per chunk: enough for each thread of a GPU block to load 16 bytes at a time.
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

/// Several tensors as one numbered list of chunks.
pub struct ChunkList {
    lens: Vec<usize>,
    /// The number of each tensor's first chunk, and then the total.
    starts: Vec<usize>,
}

impl ChunkList {
    /// The chunks of tensors with these numbers of elements.
    pub fn new(lens: Vec<usize>) -> Self {
        let mut starts = Vec::with_capacity(lens.len() + 1);
        starts.push(0);
        for (tensor, len) in lens.iter().enumerate() {
            starts.push(starts[tensor] + len.div_ceil(CHUNK));
        }
        Self { lens, starts }
    }

    /// The number of chunks.
    pub fn total(&self) -> usize {
        self.starts[self.lens.len()]
    }

    /// The numbers of one tensor's chunks.
    pub fn of_tensor(&self, tensor: usize) -> Range<usize> {
        self.starts[tensor]..self.starts[tensor + 1]
    }

    /// The tensor that a chunk belongs to, and the positions that it covers there.
    pub fn locate(&self, chunk: usize) -> (usize, Range<usize>) {
        let tensor = self.starts.partition_point(|&start| start <= chunk) - 1;
        let first = (chunk - self.starts[tensor]) * CHUNK;
        (tensor, first..self.lens[tensor].min(first + CHUNK))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::uniform;

    #[test]
    fn chunks_cover_every_index_once() {
        let lens = vec![0, 3, (1 << 31) + 5, 0, CHUNK, 0];
        let chunks = ChunkList::new(lens.clone());
        let mut covered = vec![0; lens.len()];
        for chunk in 0..chunks.total() {
            let (tensor, positions) = chunks.locate(chunk);
            assert!(chunks.of_tensor(tensor).contains(&chunk) && !positions.is_empty());
            assert_eq!(positions.start, covered[tensor]);
            covered[tensor] = positions.end;
        }
        assert_eq!(covered, lens);
    }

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
