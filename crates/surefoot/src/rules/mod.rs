//! The first-order family, one file each. `docs/architecture.md` tells how to add to it.
//!
//! In the equations, `w` is the weight, `g` its gradient after the guard, `t` the step from 1, and
//! `x^` an average `x` divided by `1 - beta^t`. A rule gives the direction `d`, and then
//! `w = w * (1 - lr * weight_decay) - lr * d`. Where the decay is an L2 penalty, it is added to the
//! gradient first instead: `g += weight_decay * w`.

mod adafactor;
mod adagrad;
mod adam;
mod adan;
mod ademamix;
mod lamb;
mod lion;
mod mars;
pub(crate) mod maths;
mod nadam;
mod nadamw;
mod qhadamw;
mod radam;
mod rmsprop;
mod rule;
mod schedule_free;
mod sgd;
mod sophia;

pub use adafactor::Adafactor;
pub use adagrad::Adagrad;
pub use adam::{Adam, AdamW};
pub use adan::Adan;
pub use ademamix::AdEMAMix;
pub use lamb::Lamb;
pub use lion::Lion;
pub use mars::Mars;
pub use nadam::NAdam;
pub use nadamw::NAdamW;
pub use qhadamw::QHAdamW;
pub use radam::RAdam;
pub use rmsprop::RmsProp;
pub use schedule_free::AdamWScheduleFree;
pub use sgd::Sgd;
pub use sophia::Sophia;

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
    };
    pub(crate) use crate::options::*;
    pub(crate) use crate::state::Counters;
}
