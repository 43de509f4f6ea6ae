//! Finds tensors that share memory.

use std::ops::Range;

use crate::Tensor;

/// Each tensor's bytes and position, in the order of their addresses. That order mostly holds in
/// the next step too, which makes sorting quick.
#[derive(Default)]
pub(super) struct Extents(Vec<(Range<usize>, usize)>);

impl Extents {
    /// The positions of two tensors that share a byte, if at least one of them is writable.
    pub fn find_overlap(&mut self, tensors: &[Tensor<'_>]) -> Option<[usize; 2]> {
        let extents = &mut self.0;
        extents.retain(|&(_, position)| position < tensors.len());
        extents.extend((extents.len()..tensors.len()).map(|position| (0..0, position)));
        extents
            .iter_mut()
            .for_each(|(bytes, position)| *bytes = tensors[*position].region().bytes());
        extents.sort_unstable_by_key(|(bytes, position)| (bytes.start, *position));

        extents.iter().enumerate().find_map(|(index, (bytes, position))| {
            let mut near =
                extents[index + 1..].iter().take_while(|(next, _)| next.start < bytes.end);
            near.find_map(|&(_, other)| {
                let (first, second) = (&tensors[*position], &tensors[other]);
                let is_shared = first.place() == second.place()
                    && (first.is_writable() || second.is_writable())
                    && first.region().overlaps(second.region());
                is_shared.then_some([*position, other])
            })
        })
    }
}
