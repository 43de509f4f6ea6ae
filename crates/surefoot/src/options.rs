//! Declares an algorithm's options once: builder, defaults, validation and saved form.

use surefoot_kernels::{Result, error};

/// What every algorithm's options can do.
pub(crate) trait Options {
    /// Refuses the first option that is out of its range.
    fn check_ranges(&self) -> Result<()>;
    /// Whether to climb the gradient.
    fn maximizes(&self) -> bool;
}

/// Declares a public options struct. Each line is `name: type = default, range;`, where the range
/// is one of this module's constants and may be left out. After `#[into]`, a type has a builder
/// that converts its argument. Every struct gets `maximize`.
macro_rules! options {
    (@argument $type:ty) => { $type };
    (@argument $type:ty, into) => { impl Into<$type> };
    (
        $(#[$meta:meta])*
        pub struct $name:ident {
            $($(#[$doc:meta])* $field:ident: $(#[$into:ident])? $type:ty = $default:expr $(, $range:expr)?;)+
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        #[must_use]
        pub struct $name {
            $(pub(crate) $field: $type,)+
            pub(crate) maximize: bool,
        }

        impl $name {
            /// The default options.
            pub fn new() -> Self {
                Self { $($field: $default,)+ maximize: false }
            }

            $(
                $(#[$doc])*
                #[doc = concat!("\n\nThe default is `", stringify!($default), "`.")]
                pub fn $field(self, $field: $crate::options::options!(@argument $type $(, $into)?)) -> Self {
                    Self { $field: $field$(.$into())?, ..self }
                }
            )+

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
                Ok(())
            }

            fn maximizes(&self) -> bool {
                self.maximize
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
