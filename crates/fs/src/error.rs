//! Why an operation on a file system failed.

use std::io;

use rustix::io::Errno;

/// The result of an operation on a file system.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on a file system failed.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Nothing was done, as a limit was reached for now; the client should repeat the call.
    #[error("busy; try again later")]
    TryLater,
    /// The id's file is gone, or has left the export.
    #[error("stale file id")]
    Stale,
    /// `EPERM`.
    #[error("operation not permitted")]
    NotPermitted,
    /// `EACCES`.
    #[error("permission denied")]
    AccessDenied,
    /// The export does not accept the way in which the caller is authenticated. Only the server
    /// itself says this, never a back end.
    #[error("the export demands another kind of security")]
    WrongSecurity,
    /// `ENOENT`.
    #[error("no such file or directory")]
    NotFound,
    /// `EEXIST`.
    #[error("file exists")]
    Exists,
    /// `EXDEV`.
    #[error("the files are on different file systems")]
    CrossDevice,
    /// `ENOTDIR`.
    #[error("not a directory")]
    NotDirectory,
    /// `EISDIR`.
    #[error("is a directory")]
    IsDirectory,
    /// `EINVAL`, which includes I/O on a symlink, device, FIFO or socket.
    #[error("invalid argument")]
    Invalid,
    /// `EFBIG`.
    #[error("file too large")]
    TooLarge,
    /// `ENOSPC`.
    #[error("no space left on device")]
    NoSpace,
    /// `EDQUOT`.
    #[error("disk quota exceeded")]
    QuotaExceeded,
    /// `EROFS`.
    #[error("read-only file system")]
    ReadOnly,
    /// No further file can be held open or locked until another is closed.
    #[error("too many open files")]
    TooManyOpenFiles,
    /// `EMLINK`.
    #[error("too many links")]
    TooManyLinks,
    /// `ENAMETOOLONG`.
    #[error("name too long")]
    NameTooLong,
    /// `ENOTEMPTY`.
    #[error("directory not empty")]
    NotEmpty,
    /// The cookie is not one that a listing of this directory gave out.
    #[error("bad directory cookie")]
    BadCookie,
    /// `ENODATA`.
    #[error("no such extended attribute")]
    NoXattr,
    /// `E2BIG`.
    #[error("extended attribute too large")]
    XattrTooLarge,
    /// `EOPNOTSUPP`.
    #[error("operation not supported")]
    Unsupported,
    /// `EIO`, and every failure that has no better variant.
    #[error("input/output error")]
    Io,
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::AGAIN | Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOLCK => {
                Self::TryLater
            }
            Errno::STALE => Self::Stale,
            Errno::PERM => Self::NotPermitted,
            Errno::ACCESS | Errno::BUSY | Errno::TXTBSY => Self::AccessDenied,
            Errno::NOENT => Self::NotFound,
            Errno::EXIST => Self::Exists,
            Errno::XDEV => Self::CrossDevice,
            Errno::NOTDIR => Self::NotDirectory,
            Errno::ISDIR => Self::IsDirectory,
            Errno::INVAL => Self::Invalid,
            Errno::FBIG => Self::TooLarge,
            Errno::NOSPC => Self::NoSpace,
            Errno::DQUOT => Self::QuotaExceeded,
            Errno::ROFS => Self::ReadOnly,
            Errno::MLINK => Self::TooManyLinks,
            Errno::NAMETOOLONG => Self::NameTooLong,
            Errno::NOTEMPTY => Self::NotEmpty,
            Errno::NODATA => Self::NoXattr,
            Errno::TOOBIG => Self::XattrTooLarge,
            Errno::OPNOTSUPP => Self::Unsupported,
            _ => {
                tracing::warn!("file system error: {errno}");
                Self::Io
            }
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Errno::from_io_error(&error).map_or(Self::Io, Self::from)
    }
}
