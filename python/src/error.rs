//! The client's errors as Python's.

use std::ffi::OsStr;

use flitfs_client::Error;
use pyo3::PyErr;
use pyo3::exceptions::PyOSError;

/// The subclass of `OSError` for a failure at the URL `filename`.
pub(crate) fn at(filename: &OsStr, error: &Error) -> PyErr {
    let (number, text) = (error.errno(), error.cause().to_string());
    // Python shows the number itself.
    let text = text.trim_end_matches(&format!(" (os error {number})"));
    PyOSError::new_err((number, text.to_owned(), filename.to_owned()))
}

/// Like [`at`], where only the error knows which of several files is at fault.
pub(crate) fn anywhere(error: &Error) -> PyErr {
    PyOSError::new_err((error.errno(), error.to_string()))
}
