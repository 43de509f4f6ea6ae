//! The few operations on long vectors that L-BFGS needs of a device.

/// Operations that run at once, without a program, since an iteration must not allocate.
pub trait Vectors {}
