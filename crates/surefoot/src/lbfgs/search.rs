//! The line search of Moré and Thuente, "Line search algorithms with guaranteed sufficient
//! decrease" (1994). With `φ(t) = f(x + t d) − f(x)`, it looks for the strong Wolfe conditions
//!
//! ```text
//! φ(t) ≤ μ t φ'(0)        |φ'(t)| ≤ η |φ'(0)|
//! ```
//!
//! Departures from the paper:
//! - A trial that is not finite becomes a ceiling, and the search backs away from it.
//! - The auxiliary `ψ(t) = φ(t) − μ t φ'(0)` is used only for a trial that is lower, but not by
//!   enough. Otherwise `φ` is interpolated, which is exact on a quadratic.

use serde::{Deserialize, Serialize};

/// `μ`.
const DECREASE: f64 = 1e-3;
/// `η`.
const CURVATURE: f64 = 0.9;
/// A bracket this narrow, relative to the step, is not worth more evaluations.
const NARROW: f64 = 0.1;
/// Two trials must shrink the bracket to this fraction, or it is bisected.
const SHRINK: f64 = 0.66;
/// Until there is a bracket, each advance is within these multiples of the last.
const ADVANCE: [f64; 2] = [1.1, 4.0];

/// `t`, `φ(t)` and `φ'(t)`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Sample {
    step: f64,
    value: f64,
    slope: f64,
}

impl Sample {
    fn tilted(self, slope: f64) -> Self {
        Self { value: self.value - slope * self.step, slope: self.slope - slope, ..self }
    }

    /// The minimiser of the cubic with both values and slopes. NaN if it has none.
    fn cubic(self, other: Self) -> f64 {
        let span = other.step - self.step;
        let bend = self.slope + other.slope - 3.0 * (other.value - self.value) / span;
        // Scaled, so that the squares cannot overflow.
        let scale = bend.abs().max(self.slope.abs()).max(other.slope.abs());
        let [bend, near, far] = [bend, self.slope, other.slope].map(|term| term / scale);
        let root = (bend * bend - near * far).sqrt().copysign(span);
        self.step + span * (root + bend - near) / (2.0 * root + far - near)
    }

    /// The minimiser of the parabola with both values and this slope.
    fn quadratic(self, other: Self) -> f64 {
        let span = other.step - self.step;
        self.step + 0.5 * span * self.slope / (self.slope - (other.value - self.value) / span)
    }

    /// The minimiser of the parabola with both slopes.
    fn secant(self, other: Self) -> f64 {
        self.step + (other.step - self.step) * self.slope / (self.slope - other.slope)
    }
}

/// What to do after a trial.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    /// The trial meets both conditions.
    Wolfe,
    /// Try [`Search::step`].
    Continue,
    /// Nothing better is in reach.
    GiveUp,
}

/// A search in progress. Every number in it is finite, so that it can be saved as JSON.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Search {
    /// The step to try.
    pub step: f64,
    /// `φ'(0)`, which is negative.
    pub slope: f64,
    pub trials: u64,
    max_step: f64,
    /// The lowest end of the interval.
    low: Sample,
    /// The other end, once a minimiser is known to lie between.
    high: Option<Sample>,
    /// The bracket's width after the last trial, and after the one before.
    widths: [Option<f64>; 2],
    /// The shortest step that was not finite.
    ceiling: Option<f64>,
    /// How many trials in a row were not finite.
    retreats: i32,
}

impl Search {
    pub fn new(slope: f64, step: f64, max_step: f64) -> Self {
        let max_step = max_step.min(f64::MAX);
        let low = Sample { step: 0.0, value: 0.0, slope };
        Self { step: step.min(max_step), slope, max_step, low, ..Self::default() }
    }

    pub fn met_non_finite(&self) -> bool {
        self.ceiling.is_some()
    }

    /// How far a convex `φ` can fall, to judge by the bracket.
    pub fn most_to_gain(&self) -> f64 {
        self.high.map_or(f64::INFINITY, |high| -self.slope * high.step.max(self.low.step))
    }

    /// Backs away from a trial that is not finite, faster each time: an overflow can be far off.
    pub fn retreat(&mut self) -> Verdict {
        (self.ceiling, self.high, self.widths) = (Some(self.step), None, [None; 2]);
        self.retreats += 1;
        if self.step < self.low.step {
            // A hole between the start and the lowest trial. Settle for what has been found.
            return Verdict::GiveUp;
        }
        self.go_to(self.low.step + libm::scalbn(self.step - self.low.step, -self.retreats))
    }

    /// Takes `φ` and `φ'` at the step, both finite.
    pub fn advance(&mut self, value: f64, slope: f64) -> Verdict {
        self.retreats = 0;
        let trial = Sample { step: self.step, value, slope };
        let enough = value <= DECREASE * self.step * self.slope;
        if enough && slope.abs() <= CURVATURE * -self.slope {
            return Verdict::Wolfe;
        }
        let tilt = if !enough && value <= self.low.value { DECREASE * self.slope } else { 0.0 };
        let (low, tilted) = (self.low.tilted(tilt), trial.tilted(tilt));
        let step = choose(low, tilted, self.high.map(|high| high.tilted(tilt)));

        if tilted.value > low.value {
            self.high = Some(trial);
        } else {
            if turns(low, tilted) {
                self.high = Some(self.low);
            }
            self.low = trial;
        }
        self.safeguard(step)
    }

    fn safeguard(&mut self, step: f64) -> Verdict {
        let low = self.low.step;
        let Some(Sample { step: high, .. }) = self.high else {
            let limit = self.ceiling.map_or(self.max_step, |ceiling| low.midpoint(ceiling));
            return self.go_to(step.min(limit));
        };
        let (left, right) = (low.min(high), low.max(high));
        if right - left <= NARROW * right {
            return Verdict::GiveUp;
        }
        let slow = self.widths[1].is_some_and(|before| right - left >= SHRINK * before);
        self.widths = [Some(right - left), self.widths[0]];
        self.go_to(if !slow && left < step && step < right { step } else { low.midpoint(high) })
    }

    fn go_to(&mut self, step: f64) -> Verdict {
        if step == self.step || step == self.low.step {
            return Verdict::GiveUp;
        }
        self.step = step;
        Verdict::Continue
    }
}

/// Whether the function rises at the trial, seen from the lowest point.
fn turns(low: Sample, trial: Sample) -> bool {
    trial.slope * (trial.step - low.step).signum() > 0.0
}

/// The paper's four cases for the next trial.
fn choose(low: Sample, trial: Sample, high: Option<Sample>) -> f64 {
    let by_distance = |from: Sample, [a, b]: [f64; 2]| {
        if (a - from.step).abs() < (b - from.step).abs() { [a, b] } else { [b, a] }
    };
    let cubic = low.cubic(trial);
    if trial.value > low.value {
        let [nearer, farther] = by_distance(low, [cubic, low.quadratic(trial)]);
        return if nearer == cubic { cubic } else { nearer.midpoint(farther) };
    }
    if turns(low, trial) {
        return by_distance(trial, [cubic, trial.secant(low)])[1];
    }
    let advance = trial.step - low.step;
    let [least, most] = ADVANCE.map(|factor| trial.step + factor * advance);
    if trial.slope.abs() >= low.slope.abs() {
        return high.map_or(most, |high| trial.cubic(high));
    }
    // Still falling, but less steeply. The cubic counts only if its minimum lies ahead.
    let end = high.map_or(most, |high| high.step);
    let cubic = if (cubic - trial.step) * advance.signum() > 0.0 { cubic } else { end };
    let [nearer, farther] = by_distance(trial, [cubic, trial.secant(low)]);
    match high {
        Some(_) => by_distance(trial, [nearer, trial.step + SHRINK * (end - trial.step)])[0],
        None => farther.max(least).min(most),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The paper's first two test functions, from first steps that are far too short and too long.
    #[test]
    fn finds_a_wolfe_step_from_any_start() {
        let functions: [fn(f64) -> (f64, f64); 2] = [
            |t| (-t / (t * t + 2.0), (t * t - 2.0) / (t * t + 2.0).powi(2)),
            |t| {
                let t = t + 0.004;
                (t.powi(5) - 2.0 * t.powi(4), 5.0 * t.powi(4) - 8.0 * t.powi(3))
            },
        ];
        for (function, first) in
            functions.iter().flat_map(|f| [1e-3, 0.1, 10.0, 1e3].map(|t| (f, t)))
        {
            let (start, start_slope) = function(0.0);
            let mut search = Search::new(start_slope, first, f64::INFINITY);
            let end = (0..20).find_map(|_| {
                let (value, slope) = function(search.step);
                (search.advance(value - start, slope) != Verdict::Continue)
                    .then_some((value, slope))
            });
            let (value, slope) = end.expect("the search ends");
            assert!(value <= start + DECREASE * search.step * start_slope, "from {first}");
            // The second function's slope at 0 is so small that the bracket gets narrow first.
            let bracketed = (search.low.step - 1.596).abs() < NARROW * 1.596;
            assert!(slope.abs() <= CURVATURE * -start_slope || bracketed, "from {first}");
        }
    }
}
