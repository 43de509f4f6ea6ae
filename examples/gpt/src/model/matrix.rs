//! A matrix that owns its elements.

use std::ops::AddAssign;
use std::slice::{ChunksExact, ChunksExactMut};
use std::sync::Mutex;

use surefoot::Result;
use surefoot::linalg::{MatMut, MatRef, matmul};

/// Stored row after row. Activations have one row for each token.
pub struct Matrix {
    pub data: Vec<f32>,
    pub cols: usize,
}

/// The memory of dropped matrices. Every step needs the same sizes again, and the allocator would
/// map and clear them each time.
static SPARE: Mutex<Vec<Vec<f32>>> = Mutex::new(Vec::new());

impl Drop for Matrix {
    fn drop(&mut self) {
        SPARE.lock().unwrap().push(std::mem::take(&mut self.data));
    }
}

impl Matrix {
    /// A matrix of leftover values, for a caller who will overwrite them all.
    pub fn scratch(rows: usize, cols: usize) -> Self {
        let mut spare = SPARE.lock().unwrap();
        let latest = spare.iter().rposition(|data| data.len() == rows * cols);
        Self { data: latest.map_or_else(|| vec![0.0; rows * cols], |at| spare.remove(at)), cols }
    }

    pub fn zeros(rows: usize, cols: usize) -> Self {
        let mut matrix = Self::scratch(rows, cols);
        matrix.data.fill(0.0);
        matrix
    }

    pub fn product(a: MatRef<f32>, b: MatRef<f32>) -> Result<Self> {
        let mut c = Self::scratch(a.rows(), b.cols());
        matmul(c.view_mut(), 1.0, a, b, 0.0)?;
        Ok(c)
    }

    /// A matrix of this shape, as `op` writes it given this one's elements.
    pub fn apply(&self, op: impl FnOnce(&mut [f32], &[f32]) -> Result<()>) -> Result<Self> {
        let mut out = Self::scratch(self.height(), self.cols);
        op(&mut out.data, &self.data)?;
        Ok(out)
    }

    pub fn height(&self) -> usize {
        self.data.len() / self.cols
    }

    pub fn row(&self, index: usize) -> &[f32] {
        &self.data[index * self.cols..][..self.cols]
    }

    pub fn row_mut(&mut self, index: usize) -> &mut [f32] {
        &mut self.data[index * self.cols..][..self.cols]
    }

    pub fn rows(&self) -> ChunksExact<'_, f32> {
        self.data.chunks_exact(self.cols)
    }

    pub fn rows_mut(&mut self) -> ChunksExactMut<'_, f32> {
        self.data.chunks_exact_mut(self.cols)
    }

    pub fn view(&self) -> MatRef<'_, f32> {
        MatRef::new(&self.data, self.height(), self.cols).expect("whole rows")
    }

    pub fn view_mut(&mut self) -> MatMut<'_, f32> {
        let rows = self.height();
        MatMut::new(&mut self.data, rows, self.cols).expect("whole rows")
    }
}

impl Clone for Matrix {
    fn clone(&self) -> Self {
        let mut copy = Self::scratch(self.height(), self.cols);
        copy.data.copy_from_slice(&self.data);
        copy
    }
}

impl AddAssign<&Matrix> for Matrix {
    fn add_assign(&mut self, other: &Matrix) {
        add(&mut self.data, &other.data);
    }
}

pub fn add(sum: &mut [f32], term: &[f32]) {
    sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += term);
}
