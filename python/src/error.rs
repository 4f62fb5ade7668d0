//! The client's errors as Python's.

use std::ffi::OsStr;
use std::io::ErrorKind;

use flitfs_client::{Cause, Error};
use pyo3::PyErr;
use pyo3::exceptions::PyOSError;

/// The subclass of `OSError` for a failure at the URL `filename`.
pub(crate) fn at(filename: &OsStr, error: &Error) -> PyErr {
    let (number, text) = (errno(error), error.cause().to_string());
    // Python shows the number itself.
    let text = text.trim_end_matches(&format!(" (os error {number})"));
    PyOSError::new_err((number, text.to_owned(), filename.to_owned()))
}

/// Like [`at`], where only the error knows which of several files is at fault.
pub(crate) fn anywhere(error: &Error) -> PyErr {
    PyOSError::new_err((errno(error), error.to_string()))
}

fn errno(error: &Error) -> i32 {
    let known = match error.cause() {
        Cause::Io(error) | Cause::Unreachable(_, error) => error.raw_os_error(),
        Cause::UnknownHost(_) => Some(libc::EHOSTUNREACH),
        Cause::NoRdma(..) | Cause::OtherServer => Some(libc::ECONNREFUSED),
        Cause::NoVersion | Cause::VersionRefused(_) => Some(libc::EPROTONOSUPPORT),
        Cause::SymlinkLoop => Some(libc::ELOOP),
        Cause::OutsideExport(_) => Some(libc::EXDEV),
        Cause::ExportRoot => Some(libc::EBUSY),
        Cause::DanglingSymlink => Some(libc::ENOENT),
        Cause::NoName | Cause::OntoItself | Cause::IntoItself => Some(libc::EINVAL),
        _ => None,
    };
    known.unwrap_or(match error.kind() {
        ErrorKind::NotFound => libc::ENOENT,
        ErrorKind::PermissionDenied => libc::EACCES,
        ErrorKind::AlreadyExists => libc::EEXIST,
        ErrorKind::NotADirectory => libc::ENOTDIR,
        ErrorKind::IsADirectory => libc::EISDIR,
        ErrorKind::DirectoryNotEmpty => libc::ENOTEMPTY,
        ErrorKind::ReadOnlyFilesystem => libc::EROFS,
        ErrorKind::InvalidFilename => libc::ENAMETOOLONG,
        ErrorKind::InvalidInput => libc::EINVAL,
        ErrorKind::TimedOut => libc::ETIMEDOUT,
        ErrorKind::Unsupported => libc::EOPNOTSUPP,
        _ => libc::EIO,
    })
}
