//! The first-order family, one file each. `docs/architecture.md` tells how to add to it.
//!
//! In the equations, `w` is the weight, `g` its gradient after the guard, `t` the step from 1, and
//! `x^` an average `x` divided by `1 - beta^t`. A rule gives the direction `d`, and then
//! `w = w * (1 - lr * weight_decay) - lr * d`. Where the decay is an L2 penalty, it is added to the
//! gradient first instead: `g += weight_decay * w`.

pub(crate) mod adadelta;
pub(crate) mod adafactor;
pub(crate) mod adagrad;
pub(crate) mod adam;
pub(crate) mod adamax;
pub(crate) mod adan;
pub(crate) mod ademamix;
pub(crate) mod asgd;
pub(crate) mod lamb;
pub(crate) mod lion;
pub(crate) mod mars;
pub(crate) mod maths;
pub(crate) mod nadam;
pub(crate) mod nadamw;
pub(crate) mod prodigy;
pub(crate) mod qhadamw;
pub(crate) mod radam;
pub(crate) mod rmsprop;
pub(crate) mod rprop;
mod rule;
pub(crate) mod schedule_free;
pub(crate) mod sgd;
pub(crate) mod sophia;
pub(crate) mod sparse_adam;

/// What a method's file needs.
pub(crate) mod prelude {
    pub(crate) use surefoot_kernels::lane::Lane;
    pub(crate) use surefoot_kernels::program::Operand;
    pub(crate) use surefoot_kernels::{Result, ensure, fields, formulas};

    pub(crate) use super::maths::*;
    pub(crate) use super::rule::Rule;
    pub(crate) use crate::Dtype;
    pub(crate) use crate::method::{
        Action, Clock, Direction, Fallback, Method, Recorder, Sharding, SlotList, SuppliedSlot,
        Update,
    };
    pub(crate) use crate::options::*;
    pub(crate) use crate::state::Counters;
}
