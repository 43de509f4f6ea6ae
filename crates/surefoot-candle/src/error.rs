//! One error for both libraries, so that `?` works on either side.

use std::fmt;

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of either library. It converts from both, and into candle's.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// Surefoot refused something. This has a kind, and names the variable at fault.
    Surefoot(surefoot::Error),
    /// One of candle's operations failed.
    Candle(candle_core::Error),
}

impl Error {
    /// What went wrong, if it was Surefoot that refused.
    pub fn kind(&self) -> Option<surefoot::ErrorKind> {
        match self {
            Self::Surefoot(error) => Some(error.kind()),
            Self::Candle(_) => None,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Surefoot(error) => error.fmt(f),
            Self::Candle(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Error {}

impl From<surefoot::Error> for Error {
    fn from(error: surefoot::Error) -> Self {
        Self::Surefoot(error)
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::Candle(error)
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Surefoot(error) => Self::wrap(error),
            Error::Candle(error) => error,
        }
    }
}
