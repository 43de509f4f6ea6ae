//! Finds tensors that share memory.

use std::ops::Range;

use crate::Tensor;

/// Each tensor's bytes and position, in the order of their addresses. That order mostly holds in
/// the next step too, which makes sorting quick.
#[derive(Default)]
pub(super) struct Extents(Vec<(Range<usize>, usize)>);

impl Extents {
    /// The positions of any two tensors that share a byte, if at least one of them is writable. Each
    /// pair is in order, and so is the list.
    pub fn overlaps(&mut self, tensors: &[Tensor<'_>]) -> Vec<[usize; 2]> {
        let extents = &mut self.0;
        extents.retain(|&(_, position)| position < tensors.len());
        extents.extend((extents.len()..tensors.len()).map(|position| (0..0, position)));
        extents
            .iter_mut()
            .for_each(|(bytes, position)| *bytes = tensors[*position].region().bytes());
        extents.sort_unstable_by_key(|(bytes, position)| (bytes.start, *position));

        let mut pairs = Vec::new();
        for (index, &(ref bytes, position)) in extents.iter().enumerate() {
            let near = extents[index + 1..].iter().take_while(|(next, _)| next.start < bytes.end);
            for &(_, other) in near {
                let (first, second) = (&tensors[position], &tensors[other]);
                let is_shared = first.place() == second.place()
                    && (first.is_writable() || second.is_writable())
                    && first.region().overlaps(second.region());
                pairs.extend(is_shared.then_some([position.min(other), position.max(other)]));
            }
        }
        pairs.sort_unstable();
        pairs
    }
}
