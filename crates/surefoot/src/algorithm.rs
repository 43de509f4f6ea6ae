//! The registry of algorithms. One line here gives an algorithm its place in checkpoints, in the
//! fronts and in the shared tests.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use surefoot_kernels::{Result, error};

use crate::method::{Method, Reach};
use crate::{kfac, matrix, rules};

/// An algorithm with its options. Every options struct, such as [`AdamW`](crate::AdamW), converts into one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Algorithm(Registered);

macro_rules! registry {
    ($($name:literal => $module:ident::$options:ident,)+) => {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(tag = "name", content = "options")]
        enum Registered {
            $(#[serde(rename = $name)] $options($module::$options),)+
        }

        $(impl From<$module::$options> for Algorithm {
            fn from(options: $module::$options) -> Self {
                Self(Registered::$options(options))
            }
        })+

        impl Algorithm {
            #[doc(hidden)]
            pub const NAMES: &[&str] = &[$($name),+];

            /// The name in checkpoints, such as `"adamw"`.
            pub fn name(&self) -> &'static str {
                match self.0 {
                    $(Registered::$options(_) => $name,)+
                }
            }

            pub(crate) fn method(&self) -> &dyn Method {
                match &self.0 {
                    $(Registered::$options(options) => options,)+
                }
            }
        }
    };
}

registry! {
    "sgd" => rules::Sgd,
    "adam" => rules::Adam,
    "adamw" => rules::AdamW,
    "nadam" => rules::NAdam,
    "nadamw" => rules::NAdamW,
    "radam" => rules::RAdam,
    "qhadamw" => rules::QHAdamW,
    "rmsprop" => rules::RmsProp,
    "adagrad" => rules::Adagrad,
    "lion" => rules::Lion,
    "sophia" => rules::Sophia,
    "mars" => rules::Mars,
    "adan" => rules::Adan,
    "ademamix" => rules::AdEMAMix,
    "adamw_schedule_free" => rules::AdamWScheduleFree,
    "lamb" => rules::Lamb,
    "adafactor" => rules::Adafactor,
    "muon" => matrix::Muon,
    "soap" => matrix::Soap,
    "shampoo" => matrix::Shampoo,
    "kron" => matrix::Kron,
    "stiefel" => matrix::Stiefel,
    "kfac" => kfac::Kfac,
}

impl Algorithm {
    /// A validated algorithm from its name and any of its options, spelled as in checkpoints.
    #[doc(hidden)]
    pub fn from_options(name: &str, options: Value) -> Result<Self> {
        let tagged = Map::from_iter([("name".into(), name.into()), ("options".into(), options)]);
        let parsed = serde_json::from_value::<Self>(tagged.into());
        parsed.map_err(|cause| error!(InvalidOption, "{name}: {cause}"))?.validated()
    }

    /// Every option, spelled as in checkpoints.
    #[doc(hidden)]
    pub fn options(&self) -> Value {
        serde_json::json!(self)["options"].take()
    }

    /// The names of the numbers, other than the step count, that it keeps per parameter.
    #[doc(hidden)]
    pub fn scalar_names(&self) -> impl Iterator<Item = &'static str> + use<> {
        let (common, of_layers) = (self.method().scalars(), self.method().layer_scalar_names());
        common.iter().map(|(name, _)| name).chain(of_layers).copied()
    }

    /// The options that cannot change while a parameter has state.
    #[doc(hidden)]
    pub fn layout_options(&self) -> &'static [&'static str] {
        self.method().layout_options()
    }

    /// Refuses to take over state that was made under other [layout options](Self::layout_options).
    #[doc(hidden)]
    pub fn check_layout(&self, earlier: &Self) -> Result<()> {
        let (now, earlier) = (self.options(), earlier.options());
        let changed = self.layout_options().iter().find(|&&name| now[name] != earlier[name]);
        changed.map_or(Ok(()), |&name| {
            let (now, earlier) = (&now[name], &earlier[name]);
            Err(error!(
                Mismatch,
                "{name} cannot change in mid-run: its state was made for {earlier}, not {now}"
            ))
        })
    }

    /// What it needs of a tensor of this shape.
    #[doc(hidden)]
    pub fn reach(&self, shape: &[usize]) -> Reach {
        self.method().reach(shape)
    }

    pub(crate) fn as_kfac(&self) -> Option<&kfac::Kfac> {
        if let Registered::Kfac(options) = &self.0 { Some(options) } else { None }
    }

    pub(crate) fn validated(self) -> Result<Self> {
        let checked = self.method().check_ranges().and_then(|()| self.method().validate());
        checked.map_err(|cause| error!(InvalidOption, "{}: {cause}", self.name()))?;
        Ok(self)
    }
}
