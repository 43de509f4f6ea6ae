//! Memory that a step leaves for the next: numbered classes of equal things, and empty lists.

use std::collections::HashMap;
use std::ops::{Deref, DerefMut};

/// A few numbers that equal things share, and others seldom do.
pub type Digest = [u64; 2];

/// The distinct values of one step, numbered in the order in which they first appear.
///
/// Steps mostly repeat, so each new value is made from the one that had its number before.
#[derive(Debug)]
pub struct Classes<T> {
    values: Vec<T>,
    /// Those of earlier steps, with the next to be used last.
    spare: Vec<T>,
    /// The last value with each digest, and for each value the one before it with its digest.
    last_with: HashMap<Digest, usize>,
    earlier: Vec<Option<usize>>,
    latest_found: usize,
}

impl<T> Classes<T> {
    /// Starts another step.
    pub fn clear(&mut self) {
        self.spare.extend(self.values.drain(..).rev());
        self.last_with.clear();
        self.earlier.clear();
    }

    /// The number of the value that matches. If none does, `make` gives it, from a spare one.
    pub fn find_or_add<E>(
        &mut self,
        digest: Digest,
        matches: impl Fn(&T) -> bool,
        make: impl FnOnce(Option<T>) -> Result<T, E>,
    ) -> Result<usize, E> {
        if self.values.get(self.latest_found).is_some_and(&matches) {
            return Ok(self.latest_found);
        }
        let last = self.last_with.get(&digest).copied();
        let mut alike = std::iter::successors(last, |&number| self.earlier[number]);
        let found = alike.find(|&number| matches(&self.values[number]));
        self.latest_found = found.unwrap_or(self.values.len());
        if found.is_none() {
            self.values.push(make(self.spare.pop())?);
            self.spare.reserve(self.values.len());
            self.earlier.push(self.last_with.insert(digest, self.latest_found));
        }
        Ok(self.latest_found)
    }
}

impl<T> Default for Classes<T> {
    fn default() -> Self {
        let (values, spare, last_with, earlier) = Default::default();
        Self { values, spare, last_with, earlier, latest_found: 0 }
    }
}

impl<T> Deref for Classes<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.values
    }
}

impl<T> DerefMut for Classes<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.values
    }
}

/// An empty list in the memory of another. This lets a list of borrows be kept between steps, as
/// one whose elements differ only in their lifetimes.
pub fn recycle<T, U>(list: &mut Vec<T>) -> Vec<U> {
    list.clear();
    // Collecting reuses the allocation, since the elements have the same size.
    std::mem::take(list).into_iter().map(|_| unreachable!()).collect()
}
