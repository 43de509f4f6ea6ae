//! How weights and state are stored when they are narrower than the arithmetic.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use surefoot_kernels::codec::Codec;
use surefoot_kernels::{Result, ensure};

use crate::Dtype;

/// Gains and biases take little memory, and keep wide moments. A flattened model is longer.
pub const SHORTEST_8BIT_VECTOR: usize = 1 << 16;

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
    /// To nearest, with one more byte for the remainder, which is rounded stochastically. If you
    /// change the weight, the remainder gives way.
    Split,
    /// To nearest. This loses every update under about 0.3% of a `bf16` weight.
    Nearest,
}

/// The options of storage that every algorithm shares.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Precision {
    /// For half-width weights.
    pub rounding: Rounding,
    /// That of moments, if the user chose one: `F32`, `Bf16`, or `U8` for 8 bits. Narrow moments are
    /// always rounded stochastically: to nearest, a second moment would never decay. A
    /// checkpoint says only whether it is `Bf16`, the one width that a load takes over.
    #[serde(rename = "bf16_state", serialize_with = "is_bf16", deserialize_with = "bf16_if_set")]
    pub state_dtype: Option<Dtype>,
    /// Of stochastic rounding and random probes.
    pub seed: u64,
}

fn is_bf16<S: Serializer>(dtype: &Option<Dtype>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bool(*dtype == Some(Dtype::Bf16))
}

fn bf16_if_set<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Dtype>, D::Error> {
    Ok(bool::deserialize(deserializer)?.then_some(Dtype::Bf16))
}

impl Precision {
    /// What a run goes on with after it has loaded `saved`. A width that was chosen stays, and so
    /// does a choice for or against split weights, so that a run can change over.
    #[must_use]
    pub fn resuming(self, saved: Self) -> Self {
        let is_chosen = self.rounding != Rounding::default()
            && [self.rounding, saved.rounding].contains(&Rounding::Split);
        let rounding = if is_chosen { self.rounding } else { saved.rounding };
        Self { rounding, state_dtype: self.state_dtype.or(saved.state_dtype), ..saved }
    }

    /// For a tensor whose shards would cut its 8-bit blocks, so that no other sharding could load them.
    #[must_use]
    pub fn without_blocks(self) -> Self {
        let state_dtype = self.state_dtype.map(|it| if it == Dtype::U8 { Dtype::Bf16 } else { it });
        Self { state_dtype, ..self }
    }

    /// How a weight of this dtype is stored.
    pub(crate) fn weight_codec(&self, weight: Dtype) -> Codec {
        let of_half = match self.rounding {
            Rounding::Stochastic => Codec::Stochastic,
            Rounding::Master => Codec::Master,
            Rounding::Split => Codec::Split,
            Rounding::Nearest => Codec::Nearest,
        };
        Codec::for_dtype(weight, of_half)
    }

    /// The dtype of the moments of a weight with this dtype and whole shape, or `U8` for 8 bits.
    pub(crate) fn moment_dtype(
        &self,
        weight: Dtype,
        shape: &[usize],
        has_products: bool,
    ) -> Result<Dtype> {
        let chosen = self.state_dtype.filter(|&it| it != Dtype::F32);
        ensure!(
            chosen.is_none() || weight != Dtype::F64,
            Unsupported,
            "an f64 weight cannot have bf16 or 8-bit state"
        );
        // A matrix method sends a vector to one rank. The others see it as empty, and must list the
        // same slots.
        let is_short = match *shape {
            [] => true,
            [len] => len < SHORTEST_8BIT_VECTOR || has_products,
            _ => false,
        };
        Ok(chosen.filter(|&it| it != Dtype::U8 || !is_short).unwrap_or(weight.computed_in()))
    }
}
