//! Declares an algorithm's options once: builder, defaults, validation and saved form.

use std::fmt::Debug;

use surefoot_kernels::{Result, ensure};

/// What every algorithm's options can do.
pub(crate) trait Options {
    /// Refuses the first option that is out of its range.
    fn check_ranges(&self) -> Result<()>;
    /// Whether to climb the gradient.
    fn maximizes(&self) -> bool;
}

/// Declares a public options struct. Each line is `name: type = default, range;`, where the range
/// is one of this module's constants and may be left out. Every struct gets `maximize`.
macro_rules! options {
    (
        $(#[$meta:meta])*
        pub struct $name:ident {
            $($(#[$doc:meta])* $field:ident: $type:ty = $default:expr $(, $range:expr)?;)+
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
                pub fn $field(self, $field: $type) -> Self {
                    Self { $field, ..self }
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
    pub fn check(&self, option: &str, value: &(impl Numbers + Debug)) -> Result<()> {
        let description = self.description;
        ensure!(
            value.all(self.contains),
            InvalidOption,
            "{option} must be {description}, got {value:?}"
        );
        Ok(())
    }
}

/// An option that is made of numbers.
pub(crate) trait Numbers {
    fn all(&self, test: fn(f64) -> bool) -> bool;
}

impl Numbers for f64 {
    fn all(&self, test: fn(f64) -> bool) -> bool {
        test(*self)
    }
}

impl Numbers for u64 {
    fn all(&self, test: fn(f64) -> bool) -> bool {
        test(*self as f64)
    }
}

impl Numbers for usize {
    fn all(&self, test: fn(f64) -> bool) -> bool {
        test(*self as f64)
    }
}

impl<T: Numbers> Numbers for Option<T> {
    fn all(&self, test: fn(f64) -> bool) -> bool {
        self.as_ref().is_none_or(|value| value.all(test))
    }
}

impl<A: Numbers, B: Numbers> Numbers for (A, B) {
    fn all(&self, test: fn(f64) -> bool) -> bool {
        self.0.all(test) && self.1.all(test)
    }
}

impl<T: Numbers> Numbers for (T, T, T) {
    fn all(&self, test: fn(f64) -> bool) -> bool {
        self.0.all(test) && self.1.all(test) && self.2.all(test)
    }
}
