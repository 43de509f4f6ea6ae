//! Prodigy's estimate of the distance to the solution, which all of its parameters share.
//!
//! Each parameter keeps a copy among its counters, so every kind of checkpoint has it. One that has
//! missed steps has an old copy, and the newest counts.

use crate::state::Counters;

/// The names are those of the authors' code.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub(crate) struct Estimate {
    /// The steps that have gone into it. This comes first, so that the newest is the greatest.
    pub k: f64,
    pub d: f64,
    pub d_max: f64,
    pub d_numerator: f64,
}

impl Estimate {
    pub const SCALARS: [(&str, f64); 4] =
        [("k", 0.0), ("d", 0.0), ("d_max", 0.0), ("d_numerator", 0.0)];

    pub fn from_numbers([k, d, d_max, d_numerator]: [f64; 4]) -> Self {
        Self { k, d, d_max, d_numerator }
    }

    pub fn numbers(self) -> [f64; 4] {
        [self.k, self.d, self.d_max, self.d_numerator]
    }

    pub fn read(counters: &Counters) -> Self {
        Self::from_numbers(
            Self::SCALARS.map(|(name, zero)| counters.scalars.get(name).unwrap_or(zero)),
        )
    }

    pub fn write(self, counters: &mut Counters) {
        for ((name, _), value) in Self::SCALARS.into_iter().zip(self.numbers()) {
            *counters.scalars.entry(name, value) = value;
        }
    }

    pub fn newer(self, other: Self) -> Self {
        if other > self { other } else { self }
    }
}
