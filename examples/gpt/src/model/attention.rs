//! Causal self-attention and its backward pass.
//!
//! For each head of each sequence, P = softmax(Q Kᵀ / √size) with later positions masked, and
//! Y = P V. A row of `qkv` holds every head's query, then their keys, then their values.

use std::ops::Range;

use surefoot::linalg::{MatMut, MatRef, matmul};
use surefoot::{Result, ops};

use super::matrix::Matrix;

/// How a matrix of activations divides into sequences and heads.
#[derive(Clone, Copy)]
pub struct Attention {
    pub length: usize,
    pub heads: usize,
    pub head_size: usize,
}

/// One head of one sequence: a block of Y, and of each third of `qkv`.
struct Head {
    rows: Range<usize>,
    cols: Range<usize>,
    width: usize,
}

const QUERY: usize = 0;
const KEY: usize = 1;
const VALUE: usize = 2;

impl Head {
    fn cols(&self, third: usize) -> Range<usize> {
        third * self.width + self.cols.start..third * self.width + self.cols.end
    }

    fn of<'a>(&self, matrix: &'a Matrix, third: usize) -> Result<MatRef<'a, f32>> {
        matrix.view().block(self.rows.clone(), self.cols(third))
    }

    fn of_mut<'a>(&self, matrix: &'a mut Matrix, third: usize) -> Result<MatMut<'a, f32>> {
        matrix.view_mut().block(self.rows.clone(), self.cols(third))
    }
}

impl Attention {
    fn split(self, rows: usize) -> impl Iterator<Item = Head> {
        let Self { length, heads, head_size } = self;
        (0..rows).step_by(length).flat_map(move |top| {
            (0..heads).map(move |head| Head {
                rows: top..top + length,
                cols: head * head_size..(head + 1) * head_size,
                width: heads * head_size,
            })
        })
    }

    fn scale(self) -> f32 {
        1.0 / (self.head_size as f32).sqrt()
    }

    /// Y, and each head's P.
    pub fn forward(self, qkv: &Matrix) -> Result<(Matrix, Vec<Matrix>)> {
        let (mut y, mut weights) = (Matrix::scratch(qkv.height(), qkv.cols / 3), Vec::new());
        let mut scores = Matrix::scratch(self.length, self.length);
        for head in self.split(qkv.height()) {
            let (q, k, v) = (head.of(qkv, QUERY)?, head.of(qkv, KEY)?, head.of(qkv, VALUE)?);
            matmul(scores.view_mut(), self.scale(), q, k.t(), 0.0)?;
            for (position, row) in scores.rows_mut().enumerate() {
                row[position + 1..].fill(f32::NEG_INFINITY);
            }
            let p = scores.apply(|p, scores| ops::softmax(p, scores, self.length))?;
            matmul(head.of_mut(&mut y, 0)?, 1.0, p.view(), v, 0.0)?;
            weights.push(p);
        }
        Ok((y, weights))
    }

    /// The gradient of `qkv`.
    pub fn backward(self, qkv: &Matrix, weights: &[Matrix], dy: &Matrix) -> Result<Matrix> {
        let mut d_qkv = Matrix::scratch(qkv.height(), qkv.cols);
        for (head, p) in self.split(qkv.height()).zip(weights) {
            let (q, k, v) = (head.of(qkv, QUERY)?, head.of(qkv, KEY)?, head.of(qkv, VALUE)?);
            let dy = head.of(dy, 0)?;
            matmul(head.of_mut(&mut d_qkv, VALUE)?, 1.0, p.view().t(), dy, 0.0)?;

            // dP = dY Vᵀ, and through the softmax each row of scores gets p (dp - p · dp).
            let mut ds = Matrix::product(dy, v.t())?;
            for (dp, p) in ds.rows_mut().zip(p.rows()) {
                let mean = ops::dot(p, dp)?;
                dp.iter_mut().zip(p).for_each(|(dp, p)| *dp = p * (*dp - mean));
            }
            matmul(head.of_mut(&mut d_qkv, QUERY)?, self.scale(), ds.view(), k, 0.0)?;
            matmul(head.of_mut(&mut d_qkv, KEY)?, self.scale(), ds.view().t(), q, 0.0)?;
        }
        Ok(d_qkv)
    }
}
