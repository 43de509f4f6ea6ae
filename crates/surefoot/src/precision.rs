//! How weights and state are stored when they are narrower than the arithmetic.

use serde::{Deserialize, Serialize};
use surefoot_kernels::codec::Codec;
use surefoot_kernels::{Result, ensure};

use crate::Dtype;

/// How a new `bf16` or `f16` weight is made from its `f32` value. Wider weights are not rounded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Rounding {
    /// To either neighbour, in proportion to nearness, so that small updates add up on average.
    #[default]
    Stochastic,
    /// Through an `f32` copy of the weight, at 4 more bytes each. If you change the weight, the
    /// copy gives way.
    Master,
    /// To nearest. This loses every update under about 0.3% of a `bf16` weight.
    Nearest,
}

/// The options of storage that every algorithm shares.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Precision {
    /// For half-width weights.
    pub rounding: Rounding,
    /// Keeps moments in `bf16`. They are always rounded stochastically: to nearest, a second
    /// moment would never decay.
    pub bf16_state: bool,
    /// Of stochastic rounding and random probes.
    pub seed: u64,
}

impl Precision {
    /// How a weight of this dtype is stored.
    pub(crate) fn weight_codec(&self, weight: Dtype) -> Codec {
        let of_half = match self.rounding {
            Rounding::Stochastic => Codec::Stochastic,
            Rounding::Master => Codec::Master,
            Rounding::Nearest => Codec::Nearest,
        };
        Codec::for_dtype(weight, of_half)
    }

    /// How its moments are stored.
    pub(crate) fn moment_codec(&self, weight: Dtype) -> Result<Codec> {
        ensure!(
            !(self.bf16_state && weight == Dtype::F64),
            Unsupported,
            "an f64 weight cannot have bf16 state"
        );
        let dtype = if self.bf16_state { Dtype::Bf16 } else { weight.computed_in() };
        Ok(Codec::for_dtype(dtype, Codec::Stochastic))
    }
}
