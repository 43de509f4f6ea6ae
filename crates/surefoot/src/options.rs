//! Declares an algorithm's options once: builder, defaults, validation, saved form and Python class.

use serde_json::Value;
use surefoot_kernels::{Result, error};

/// What every algorithm's options can do.
pub(crate) trait Options {
    /// Refuses the first option that is out of its range.
    fn check_ranges(&self) -> Result<()>;
    /// The options that the engine itself applies.
    fn common(&self) -> Common;
    /// Changes an option, which is spelled as in checkpoints.
    fn set(&mut self, name: &str, value: Value) -> serde_json::Result<()>;
    /// What the options are.
    fn schema(&self) -> &'static Schema;
}

/// The options that every algorithm has. One without a `weight_decay` has 0.
pub(crate) struct Common {
    pub lr: f64,
    pub weight_decay: f64,
    pub cautious_weight_decay: bool,
    pub average: Option<f64>,
    pub maximize: bool,
}

/// An algorithm's options as its source states them. Python's classes are made from this.
pub struct Schema {
    /// The name of the Python class, with the arguments that it takes by position.
    pub signature: &'static str,
    /// The documentation, in Markdown.
    pub doc: &'static str,
    /// The name, the Rust type and the documentation of each option but the three that all have.
    pub options: &'static [[&'static str; 3]],
}

/// Declares a public options struct, and after `as` the [signature](Schema::signature) of its
/// Python class. Python's docstring ends before `# Example`.
///
/// Each line is `name: type = default, range;`, where the range is one of this module's constants
/// and may be left out. After `#[into]`, a type has a builder that converts its argument. Every
/// struct must have `lr`, and gets `cautious_weight_decay`, `average` and `maximize`.
macro_rules! options {
    (@decay weight_decay $value:expr) => { $value };
    (@decay $other:ident $value:expr) => { 0.0 };
    (@argument $type:ty) => { $type };
    (@argument $type:ty, into) => { impl Into<$type> };
    (
        $(#[doc = $about:literal])*
        pub struct $name:ident as $signature:literal {
            $($(#[doc = $doc:literal])* $field:ident: $(#[$into:ident])? $type:ty = $default:expr $(, $range:expr)?;)+
        }
    ) => {
        $(#[doc = $about])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        #[must_use]
        pub struct $name {
            $(pub(crate) $field: $type,)+
            pub(crate) cautious_weight_decay: bool,
            pub(crate) average: Option<f64>,
            pub(crate) maximize: bool,
        }

        impl $name {
            /// The default options.
            pub fn new() -> Self {
                Self { $($field: $default,)+ cautious_weight_decay: false, average: None, maximize: false }
            }

            $(
                $(#[doc = $doc])*
                #[doc = concat!("\n The default is `", stringify!($default), "`.")]
                pub fn $field(self, $field: $crate::options::options!(@argument $type $(, $into)?)) -> Self {
                    Self { $field: $field$(.$into())?, ..self }
                }
            )+

            /// Decays an element only where the step shrinks it too (Chen et al. 2025). The
            /// algorithm's decay must be decoupled.
            pub fn cautious_weight_decay(self, cautious_weight_decay: bool) -> Self {
                Self { cautious_weight_decay, ..self }
            }

            /// Keeps a running average of the weights with this decay rate, for
            /// [`eval`](crate::Optimizer::eval) to swap in. It starts at the first step's result.
            pub fn average(self, decay: impl Into<Option<f64>>) -> Self {
                Self { average: decay.into(), ..self }
            }

            /// Climbs the gradient instead of descending it.
            pub fn maximize(self, maximize: bool) -> Self {
                Self { maximize, ..self }
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self::new()
            }
        }

        impl $crate::options::Options for $name {
            fn check_ranges(&self) -> $crate::Result<()> {
                $($($range.check(stringify!($field), &self.$field)?;)?)+
                $crate::options::DECAY.check("average", &self.average)
            }

            fn common(&self) -> $crate::options::Common {
                let &Self { lr, cautious_weight_decay, average, maximize, .. } = self;
                let weight_decay = 0.0 $(+ $crate::options::options!(@decay $field self.$field))+;
                $crate::options::Common { lr, weight_decay, cautious_weight_decay, average, maximize }
            }

            fn set(&mut self, name: &str, value: serde_json::Value) -> serde_json::Result<()> {
                match name {
                    $(stringify!($field) => self.$field = serde_json::from_value(value)?,)+
                    "cautious_weight_decay" => self.cautious_weight_decay = serde_json::from_value(value)?,
                    "average" => self.average = serde_json::from_value(value)?,
                    "maximize" => self.maximize = serde_json::from_value(value)?,
                    _ => return Err(serde::de::Error::custom("there is no such option")),
                }
                Ok(())
            }

            fn schema(&self) -> &'static $crate::options::Schema {
                &$crate::options::Schema {
                    signature: $signature,
                    doc: concat!($($about, "\n"),*),
                    options: &[$([stringify!($field), stringify!($type), concat!($($doc),*)]),+],
                }
            }
        }
    };
}
pub(crate) use options;

/// The values that an option may take.
pub(crate) struct Range {
    pub description: &'static str,
    pub contains: fn(f64) -> bool,
}

/// Options become `f32` coefficients, so anything larger would act as infinity.
const LARGEST: f64 = f32::MAX as f64;

pub(crate) const NON_NEGATIVE: Range =
    Range { description: "finite and 0 or more", contains: |x| (0.0..=LARGEST).contains(&x) };
/// A schedule that falls to 0 can miss it by a rounding error. Such a rate counts as 0.
pub(crate) const RATE: Range =
    Range { description: NON_NEGATIVE.description, contains: |x| (-1e-12..=LARGEST).contains(&x) };
pub(crate) const POSITIVE: Range =
    Range { description: "finite and more than 0", contains: |x| x > 0.0 && x <= LARGEST };
pub(crate) const NON_POSITIVE: Range =
    Range { description: "finite and 0 or less", contains: |x| (-LARGEST..=0.0).contains(&x) };
pub(crate) const AT_LEAST_ONE: Range =
    Range { description: "finite and 1 or more", contains: |x| (1.0..=LARGEST).contains(&x) };
pub(crate) const FRACTION: Range =
    Range { description: "from 0 to 1", contains: |x| (0.0..=1.0).contains(&x) };
pub(crate) const DECAY: Range =
    Range { description: "0 or more and less than 1", contains: |x| (0.0..1.0).contains(&x) };

impl Range {
    pub fn check(&self, option: &str, value: &impl Numbers) -> Result<()> {
        match value.outside(self) {
            Some(number) => {
                Err(error!(InvalidOption, "{option} must be {}, got {number:?}", self.description))
            }
            None => Ok(()),
        }
    }
}

/// An option that is made of numbers.
pub(crate) trait Numbers {
    /// The first of them that is out of range.
    fn outside(&self, range: &Range) -> Option<f64>;
}

impl Numbers for f64 {
    fn outside(&self, range: &Range) -> Option<f64> {
        (!(range.contains)(*self)).then_some(*self)
    }
}

impl Numbers for u64 {
    fn outside(&self, range: &Range) -> Option<f64> {
        (*self as f64).outside(range)
    }
}

impl Numbers for usize {
    fn outside(&self, range: &Range) -> Option<f64> {
        (*self as f64).outside(range)
    }
}

impl<T: Numbers> Numbers for Option<T> {
    fn outside(&self, range: &Range) -> Option<f64> {
        self.as_ref()?.outside(range)
    }
}

impl<T: Numbers> Numbers for Vec<T> {
    fn outside(&self, range: &Range) -> Option<f64> {
        self.iter().find_map(|value| value.outside(range))
    }
}

impl<A: Numbers, B: Numbers> Numbers for (A, B) {
    fn outside(&self, range: &Range) -> Option<f64> {
        self.0.outside(range).or(self.1.outside(range))
    }
}

impl<T: Numbers> Numbers for (T, T, T) {
    fn outside(&self, range: &Range) -> Option<f64> {
        [&self.0, &self.1, &self.2].into_iter().find_map(|value| value.outside(range))
    }
}
