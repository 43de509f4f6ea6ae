//! Surefoot's errors as Python's exceptions.

use pyo3::exceptions::{
    PyFloatingPointError, PyMemoryError, PyOSError, PyRuntimeError, PyValueError,
};
use pyo3::prelude::*;
use surefoot::{Error, ErrorKind};

pyo3::import_exception!(numpy.linalg, LinAlgError);
pyo3::import_exception!(torch.cuda, OutOfMemoryError);
pyo3::import_exception!(surefoot._checks, UnsupportedError);

/// The exception for an error.
pub fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::InvalidOption
        | ErrorKind::InvalidInput
        | ErrorKind::Mismatch
        | ErrorKind::BadCheckpoint => PyValueError::new_err(message),
        ErrorKind::Unsupported => UnsupportedError::new_err(message),
        ErrorKind::NonFinite => PyFloatingPointError::new_err(message),
        ErrorKind::Numerical => LinAlgError::new_err(message),
        ErrorKind::OutOfMemory if message.contains("CUDA out of memory") => {
            OutOfMemoryError::new_err(message)
        }
        ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
        ErrorKind::Io => PyOSError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}

/// As [`raise`], for errors that concern the named parameter.
pub fn raise_in(name: &str) -> impl Fn(Error) -> PyErr {
    move |error| raise(error.in_parameter(name))
}
