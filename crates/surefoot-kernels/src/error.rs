//! The one error type of every Surefoot crate.

use std::fmt;

/// A result whose error is Surefoot's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs. The error's `Display` tells people.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option or a setting is out of range.
    InvalidOption,
    /// Data has the wrong length, shape, layout or value, or a call came out of turn.
    InvalidInput,
    /// A dtype or a device, or a combination of them, is not supported.
    Unsupported,
    /// Gradients were not finite, under a guard that was told to raise or for too many steps in a row.
    NonFinite,
    /// A decomposition met a matrix that it cannot factor.
    Numerical,
    /// State or scratch could not be allocated.
    OutOfMemory,
    /// A file could not be read or written.
    Io,
    /// A checkpoint is truncated, corrupted, too new, or not a checkpoint.
    BadCheckpoint,
    /// Saved or existing state does not fit the optimizer or the parameter.
    Mismatch,
    /// A device, its driver or one of its libraries failed.
    Device,
    /// An earlier failure left the state half written; only loading a checkpoint clears it.
    Interrupted,
}

/// An error that names its cause and, where there is one, the parameter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    parameters: Vec<String>,
}

impl Error {
    #[doc(hidden)]
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), parameters: Vec::new() }
    }

    #[doc(hidden)]
    #[cold]
    pub fn in_parameter(self, name: &str) -> Self {
        self.in_parameters(vec![name.to_owned()])
    }

    #[doc(hidden)]
    #[cold]
    pub fn in_parameters(self, parameters: Vec<String>) -> Self {
        Self { parameters, ..self }
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The parameter at fault, if the error concerns one.
    pub fn parameter(&self) -> Option<&str> {
        self.parameters.first().map(String::as_str)
    }

    /// All the parameters at fault. There can be several where gradients are not finite.
    pub fn parameters(&self) -> &[String] {
        &self.parameters
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(name) = self.parameter() {
            write!(f, "parameter {name:?}: ")?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Builds an [`Error`] of the given kind from a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`Error`] of the given kind unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::error!($kind, $($message)+)),
        }
    };
}
