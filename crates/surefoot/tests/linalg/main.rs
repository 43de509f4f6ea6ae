//! Linear algebra: defining identities, bad input, and the same bits on every path.

mod blocks;
mod cholesky;
mod dense;
mod eigen;
mod product;
mod qr;
mod workspace;
