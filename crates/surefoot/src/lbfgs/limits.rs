//! Bounds and L1 weights, and motion up to the walls that they make.
//!
//! A variable's wall is the first bound, or kink of the penalty, that it meets in the direction it
//! moves. A variable that reaches its wall lands on it exactly.

use std::hint::select_unpredictable as select;

use surefoot_kernels::device::Extent;
use surefoot_kernels::tensor::Buffer;
use surefoot_kernels::vector::Real;
use surefoot_kernels::{ensure, error};

use super::geometry::Ray;
use super::host::{elements_mut, zip};
use crate::{Dtype, Result};

/// One number for each variable, or one for all.
#[derive(Debug)]
pub(super) struct PerVariable(pub Vec<f64>);

impl PerVariable {
    /// Rounds the numbers to the variables' dtype, so that a variable can equal them.
    fn new(name: &str, numbers: &[f64], Extent { dtype, len }: Extent) -> Result<Self> {
        let count = numbers.len();
        ensure!(count == 1 || count == len, InvalidInput, "{count} {name} for {len} variables");
        let mut values = Vec::new();
        values
            .try_reserve_exact(count)
            .map_err(|_| error!(OutOfMemory, "cannot allocate {count} {name}"))?;
        let round = if dtype == Dtype::F32 { rounded::<f32> } else { rounded::<f64> };
        values.extend(numbers.iter().copied().map(round));
        Ok(Self(values))
    }

    #[inline]
    pub fn at(&self, index: usize) -> f64 {
        self.0[index.min(self.0.len() - 1)]
    }
}

#[derive(Debug)]
pub(super) struct Limits {
    pub lower: PerVariable,
    pub upper: PerVariable,
    pub l1: PerVariable,
}

impl Default for Limits {
    fn default() -> Self {
        let [lower, upper, l1] =
            [f64::NEG_INFINITY, f64::INFINITY, 0.0].map(|number| PerVariable(vec![number]));
        Self { lower, upper, l1 }
    }
}

impl Limits {
    pub fn new(extent: Extent, lower: &[f64], upper: &[f64], l1: &[f64]) -> Result<Self> {
        let lower = PerVariable::new("lower bounds", lower, extent)?;
        let upper = PerVariable::new("upper bounds", upper, extent)?;
        let l1 = PerVariable::new("L1 weights", l1, extent)?;
        for index in 0..lower.0.len().max(upper.0.len()).min(extent.len) {
            let (lower, upper) = (lower.at(index), upper.at(index));
            ensure!(
                lower <= upper && lower < f64::INFINITY && upper > f64::NEG_INFINITY,
                InvalidInput,
                "no finite number lies within the bounds ({lower}, {upper}) of variable {index}"
            );
        }
        match l1.0.iter().find(|weight| !(weight.is_finite() && **weight >= 0.0)) {
            Some(weight) => {
                Err(error!(InvalidInput, "an L1 weight must be finite and 0 or more, got {weight}"))
            }
            None => Ok(Self { lower, upper, l1 }),
        }
    }

    pub fn bounds(&self) -> impl Iterator<Item = &f64> {
        self.lower.0.iter().chain(&self.upper.0)
    }

    pub fn has_penalty(&self) -> bool {
        self.l1.0.iter().any(|&weight| weight > 0.0)
    }

    /// The bound that lies in this direction. Signs are as good as random, hence no branches.
    #[inline]
    pub fn bound(&self, index: usize, direction: f64) -> f64 {
        select(direction > 0.0, &self.upper, &self.lower).at(index)
    }

    #[inline]
    pub fn wall(&self, index: usize, x: f64, direction: f64) -> f64 {
        let bound = self.bound(index, direction);
        let kinked = self.l1.at(index) > 0.0;
        if kinked && ((x > 0.0 && bound < 0.0) || (x < 0.0 && bound > 0.0)) { 0.0 } else { bound }
    }

    #[inline]
    pub fn clamp(&self, index: usize, x: f64) -> f64 {
        between(x, self.lower.at(index), self.upper.at(index))
    }

    pub fn confine<T: Real>(&self, x: &mut Buffer) {
        for (index, x) in elements_mut::<T>(x).iter_mut().enumerate() {
            *x = T::from_double(self.clamp(index, x.to_double()));
        }
    }

    /// Passes each element of a direction through `edit`, and cuts it so that a step of 1 passes no
    /// wall. The slope is taken against `gradient`.
    pub fn truncate<T: Real>(
        &self,
        [x, gradient]: [&Buffer; 2],
        direction: &mut Buffer,
        edit: impl Fn(usize, f64) -> f64,
    ) -> Ray {
        let (mut slope, mut max_step) = (0.0, f64::INFINITY);
        for ((index, x, gradient), out) in zip::<T>(x, gradient).zip(elements_mut::<T>(direction)) {
            let wanted = edit(index, out.to_double());
            let room = rounded::<T>(self.wall(index, x, wanted) - x).abs();
            *out = T::from_double(between(wanted, -room, room));
            slope += gradient * out.to_double();
            // NaN, and so ignored, for a variable that rests against its wall.
            let reach = room / out.to_double().abs();
            max_step = if reach < max_step { reach } else { max_step };
        }
        Ray { slope, penalty_slope: 0.0, first_step: 1.0, max_step }
    }

    /// Moves along a direction up to the walls, and tells whether the result is finite.
    pub fn advance<T: Real>(
        &self,
        [x, direction]: [&Buffer; 2],
        step: f64,
        out: &mut Buffer,
    ) -> bool {
        /// Makes up for the rounding of `max_step` and of its product with the direction.
        const SLACK: f64 = 1.0 - 4.0 * f64::EPSILON;
        let mut finite = true;
        for ((index, x, direction), out) in zip::<T>(x, direction).zip(elements_mut::<T>(out)) {
            let (wall, motion) = (self.wall(index, x, direction), step * direction);
            // The true room may be less than what was rounded into the direction, or more.
            let room = between((wall - x).abs(), 0.0, rounded::<T>(wall - x).abs());
            *out = T::from_double(select(motion.abs() >= SLACK * room, wall, x + motion));
            finite &= out.to_double().is_finite();
        }
        finite
    }
}

/// As `clamp`, which would panic on bounds that are NaN. A NaN `value` stays NaN.
#[inline]
fn between(value: f64, least: f64, most: f64) -> f64 {
    let value = if value < least { least } else { value };
    if value > most { most } else { value }
}

#[inline]
fn rounded<T: Real>(value: f64) -> f64 {
    T::from_double(value).to_double()
}
