//! Whether `f` rises on both sides of a variable that has next to no effect where it is.
//!
//! Such a variable may have its minimum at 0, or be unused. Or it may have run onto a plateau, as
//! a decay rate does once it is so large that nothing is left to decay. Only longer probes can tell.

use serde::{Deserialize, Serialize};

/// The least and the most by which a probe outgrows the last.
const GROWTH: [f64; 2] = [8.0, 1e12];
/// The same after a probe that has seen no curvature.
const BLIND_GROWTH: f64 = 1e4;
const MAX_GROWTHS: u32 = 10;
const MAX_BISECTIONS: u32 = 30;

/// What a probe along the variable found.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub length: f64,
    /// The change of `f`, which is NaN if the probe was not finite.
    pub change: f64,
    /// The slopes away from the point, at the point itself and at the probe.
    pub slopes: [f64; 2],
    pub is_at_bound: bool,
}

/// The changes of `f` that count.
#[derive(Clone, Copy)]
pub(super) struct Thresholds {
    /// As slopes show it.
    pub by_slope: f64,
    /// As values do.
    pub by_value: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Shape {
    Valley,
    Unused,
    Plateau,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
enum End {
    #[default]
    Open,
    /// `f` has risen at this length.
    Rise(f64),
    /// The variable is next to its bound.
    Bound,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Side {
    /// The longest probe at which `f` had not risen.
    level: f64,
    end: End,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Bracket {
    /// The next probe.
    pub offset: f64,
    /// The offset and the change of the lowest value that was found.
    pub lowest: Option<(f64, f64)>,
    /// The length of the audit's own probe.
    shortest: f64,
    /// Towards lower values of the variable, and towards higher.
    sides: [Side; 2],
    /// How many sides are done. After both, it looks between a plateau and the rise at its edge.
    done: u32,
    tries: u32,
    has_effect: bool,
    /// A side was level until `f` ceased to be finite, which is no valley's wall.
    has_overflowed: bool,
}

impl Bracket {
    /// From a first probe at `offset`, which has found this slope away from the point and curvature.
    pub fn new(offset: f64, slope: f64, curvature: f64, least_rise: f64) -> Self {
        let (sides, shortest) = (Default::default(), offset.abs());
        let offset = longer(shortest, slope, curvature, least_rise).copysign(offset);
        Self {
            offset,
            lowest: None,
            shortest,
            sides,
            done: 0,
            tries: 0,
            has_effect: false,
            has_overflowed: false,
        }
    }

    /// Takes the probe at [`offset`](Self::offset). Gives the shape once no more are needed.
    pub fn take(&mut self, sample: Sample, least: Thresholds) -> Option<Shape> {
        let Sample { length, change, slopes: [first, last], is_at_bound } = sample;
        let rises = change.is_nan() || change > least.by_value || last * length >= least.by_slope;
        let lowest = self.lowest.map_or(0.0, |(_, lowest)| lowest);
        // A slope that leads to a bound, however faint, has its minimum there.
        if change < lowest - least.by_value || (is_at_bound && last < 0.0 && change <= lowest) {
            self.lowest = Some((length.copysign(self.offset), change));
        }
        self.has_effect |= rises || -last * length >= least.by_slope || change < -least.by_value;
        // A slope that has not changed at all is real, and the probe far too short for it.
        self.has_effect |= last == first && last != 0.0;
        self.tries += 1;
        self.has_overflowed |= change.is_nan() && self.tries > 1;
        let side = &mut self.sides[usize::from(self.offset > 0.0)];
        match (rises, is_at_bound && self.tries == 1) {
            (true, _) => side.end = End::Rise(length),
            (_, true) => side.end = End::Bound,
            _ => side.level = length,
        }

        if self.done < 2 && side.end == End::Open && !is_at_bound && self.tries < MAX_GROWTHS {
            let curvature = (last - first) / length;
            self.offset = longer(length, first, curvature, least.by_slope).copysign(self.offset);
            return None;
        }
        if self.done < 2 {
            (self.done, self.tries) = (self.done + 1, 0);
        }
        if self.done == 1 {
            let length = if rises { length } else { BLIND_GROWTH * self.shortest };
            self.offset = length.copysign(-self.offset);
            return None;
        }
        self.conclude()
    }

    fn conclude(&mut self) -> Option<Shape> {
        if !self.has_effect {
            return Some(Shape::Unused);
        }
        if self.sides.iter().all(|side| side.end != End::Open) && !self.has_overflowed {
            return Some(Shape::Valley);
        }
        for (side, sign) in self.sides.iter().zip([-1.0, 1.0]) {
            if let (End::Rise(length), None) = (side.end, self.lowest)
                && self.tries < MAX_BISECTIONS
            {
                let level = side.level.max(self.shortest);
                let mean = if length > 4.0 * level {
                    level.sqrt() * length.sqrt()
                } else {
                    level.midpoint(length)
                };
                self.offset = sign * mean;
                return None;
            }
        }
        Some(Shape::Plateau)
    }
}

/// The length at which a parabola has risen.
fn longer(length: f64, slope: f64, curvature: f64, least_rise: f64) -> f64 {
    let enough = (2.0 * (least_rise / curvature).sqrt()).max(-4.0 * slope / curvature);
    // Where the slope alone makes a change that counts.
    let to_show =
        if slope == 0.0 || curvature < 0.0 { 0.0 } else { least_rise / slope.abs() / length };
    let growth = if curvature > 0.0 { enough / length } else { BLIND_GROWTH.max(to_show) };
    let growth = if growth.is_nan() { BLIND_GROWTH } else { growth.clamp(GROWTH[0], GROWTH[1]) };
    (length * growth).min(f64::MAX)
}
