//! The registry of algorithms. One line here gives an algorithm its place in checkpoints, in the
//! fronts and in the shared tests.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use surefoot_kernels::{Result, ensure, error};

use crate::kfac;
use crate::method::{Fallback, Method, Sharding};
use crate::options::{Common, Options, Schema};
use crate::state::EVALUATING;

/// An algorithm with its options. Every options struct, such as [`AdamW`](crate::AdamW), converts into one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Algorithm(Registered);

macro_rules! registry {
    ($($name:literal => $options:ident in $($module:ident)::+ $(or $fallback:ident)?,)+) => {
        /// Each algorithm's options, for the crate to export.
        pub(crate) mod registered {
            $(pub use crate::$($module)::+::$options;)+
        }

        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(tag = "name", content = "options")]
        enum Registered {
            $(#[serde(rename = $name)] $options(registered::$options),)+
        }

        $(impl From<registered::$options> for Algorithm {
            fn from(options: registered::$options) -> Self {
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

            fn options_mut(&mut self) -> &mut dyn Options {
                match &mut self.0 {
                    $(Registered::$options(options) => options,)+
                }
            }

            /// The algorithm of this name, with its default options.
            #[doc(hidden)]
            pub fn named(name: &str) -> Result<Self> {
                match name {
                    $($name => Ok(registered::$options::new().into()),)+
                    _ => Err(error!(InvalidOption, "there is no algorithm {name:?}")),
                }
            }

            /// The algorithm that updates a tensor in the end: this one, or its [`Fallback`].
            pub(crate) fn applied_to(&self, shape: &[usize], is_layer: bool) -> Result<Self> {
                Ok(match &self.0 {
                    $($(Registered::$options(options) if !options.takes(shape, is_layer)? => options.$fallback().into(),)?)+
                    _ => self.clone(),
                })
            }
        }
    };
}

registry! {
    "sgd" => Sgd in rules::sgd,
    "adam" => Adam in rules::adam,
    "adamw" => AdamW in rules::adam,
    "adamax" => Adamax in rules::adamax,
    "nadam" => NAdam in rules::nadam,
    "nadamw" => NAdamW in rules::nadamw,
    "radam" => RAdam in rules::radam,
    "qhadamw" => QHAdamW in rules::qhadamw,
    "rmsprop" => RmsProp in rules::rmsprop,
    "adagrad" => Adagrad in rules::adagrad,
    "adadelta" => Adadelta in rules::adadelta,
    "asgd" => Asgd in rules::asgd,
    "rprop" => Rprop in rules::rprop,
    "sparse_adam" => SparseAdam in rules::sparse_adam,
    "lion" => Lion in rules::lion,
    "sophia" => Sophia in rules::sophia,
    "mars" => Mars in rules::mars,
    "adan" => Adan in rules::adan,
    "ademamix" => AdEMAMix in rules::ademamix,
    "adamw_schedule_free" => AdamWScheduleFree in rules::schedule_free,
    "lamb" => Lamb in rules::lamb,
    "adafactor" => Adafactor in rules::adafactor,
    "prodigy" => Prodigy in rules::prodigy,
    "muon" => Muon in matrix or fallback,
    "normuon" => NorMuon in matrix or fallback,
    "soap_muon" => SoapMuon in matrix or fallback,
    "soap" => Soap in matrix,
    "shampoo" => Shampoo in matrix,
    "kron" => Kron in matrix,
    "stiefel" => Stiefel in matrix or fallback,
    "kfac" => Kfac in kfac or fallback,
}

impl Algorithm {
    /// A validated algorithm from its name and any of its options, spelled as in checkpoints.
    #[doc(hidden)]
    pub fn from_options(name: &str, options: Value) -> Result<Self> {
        let Value::Object(options) = options else {
            return Err(error!(InvalidOption, "{name}: the options must be a map, not {options}"));
        };
        let mut algorithm = Self::named(name)?;
        options.into_iter().try_for_each(|(option, value)| algorithm.set(&option, value))?;
        algorithm.validated()
    }

    /// Changes one option, spelled as in checkpoints. Its range is yet to be checked.
    #[doc(hidden)]
    pub fn set(&mut self, option: &str, value: Value) -> Result<()> {
        let outcome = self.options_mut().set(option, value);
        outcome.map_err(|cause| error!(InvalidOption, "{}: {option}: {cause}", self.name()))
    }

    /// What its options are.
    #[doc(hidden)]
    pub fn schema(&self) -> &'static Schema {
        self.method().schema()
    }

    /// Every option, spelled as in checkpoints.
    #[doc(hidden)]
    pub fn options(&self) -> Value {
        serde_json::json!(self)["options"].take()
    }

    /// The names of the numbers, other than the step count, that it keeps per parameter.
    #[doc(hidden)]
    pub fn scalar_names(&self) -> impl Iterator<Item = &'static str> {
        let of_layers = self.as_kfac().into_iter().flat_map(|_| kfac::LAYER_SCALARS);
        let of_average = self.method().common().average.map(|_| EVALUATING);
        self.method().scalars().iter().map(|&(name, _)| name).chain(of_layers).chain(of_average)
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

    /// How a tensor of this shape can be spread over processes.
    #[doc(hidden)]
    pub fn sharding(&self, shape: &[usize]) -> Sharding {
        // A step will refuse a tensor that has no algorithm.
        self.applied_to(shape, false)
            .map_or(Sharding::Elementwise, |it| it.method().sharding(shape))
    }

    /// Whether it would do the same to a tensor under any other shape.
    #[doc(hidden)]
    pub fn ignores_shape(&self) -> bool {
        self.applied_to(&[2; 8], false).is_ok_and(|it| it.method().ignores_shape())
    }

    pub(crate) fn as_kfac(&self) -> Option<&kfac::Kfac> {
        if let Registered::Kfac(options) = &self.0 { Some(options) } else { None }
    }

    /// Whether all of its parameters share one estimate of the rate.
    #[doc(hidden)]
    pub fn shares_estimate(&self) -> bool {
        self.as_prodigy().is_some()
    }

    pub(crate) fn as_prodigy(&self) -> Option<&registered::Prodigy> {
        if let Registered::Prodigy(options) = &self.0 { Some(options) } else { None }
    }

    /// Refuses options that are out of range, or do not go together.
    #[doc(hidden)]
    pub fn validated(self) -> Result<Self> {
        let checked = self.method().check_ranges().and_then(|()| self.method().validate());
        checked.map_err(|cause| error!(InvalidOption, "{}: {cause}", self.name()))?;
        let Common { weight_decay, cautious_weight_decay, .. } = self.method().common();
        ensure!(
            !cautious_weight_decay || weight_decay == 0.0 || self.method().has_decoupled_decay(),
            InvalidOption,
            "{}: cautious_weight_decay needs a decoupled decay, such as AdamW's",
            self.name()
        );
        Ok(self)
    }

    /// The same for the options that a run starts with, of which some methods ask more.
    #[doc(hidden)]
    pub fn validated_for_start(self) -> Result<Self> {
        let checked = self.method().validate_start();
        checked.map_err(|cause| error!(InvalidOption, "{}: {cause}", self.name()))?;
        self.validated()
    }
}
