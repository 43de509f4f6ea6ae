//! The suite that every optimizer joins, and the tests of what they share.

mod accumulate;
mod average;
mod bad_gradients;
mod cases;
mod changes;
mod checkpoint;
mod eight_bit;
mod guard;
mod halves;
mod in_backward;
mod kfac;
mod kfac_cases;
mod layout;
mod matrix_cases;
mod model;
mod monitor;
mod plan;
mod references;
mod schedule;
mod sparse;
mod spike;
mod state;
mod suite;
