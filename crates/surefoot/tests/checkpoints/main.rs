//! Checkpoints over time: those of earlier releases, those that are wrong, and thousands in a row.

mod allocations;
mod file;
mod fixtures;
mod fuzz;
#[allow(dead_code)]
#[path = "../optimizers/model.rs"]
mod model;
mod runs;
mod soak;
