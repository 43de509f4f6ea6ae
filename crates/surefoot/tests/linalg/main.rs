//! Linear algebra: defining identities, bad input, and the same bits on every path.

mod product;
