//! The failure of a procedure: its status, and the results that NFSv3 sends even then.

use flitfs_fs::Error;
use flitfs_nfs::v3::Status;

use crate::export::HandleError;

/// A procedure's results: `T`, or a failure that carries `B`.
pub(super) type Reply<T, B> = Result<T, Failure<B>>;

pub(super) struct Failure<B> {
    pub(super) cause: FailureCause,
    pub(super) body: B,
}

/// Lets `?` fail a procedure without attributes, which NFSv3 always allows.
impl<B: Default, C: Into<FailureCause>> From<C> for Failure<B> {
    fn from(cause: C) -> Self {
        cause.into().with(B::default())
    }
}

/// Attaches the part of the results that is sent with a failure.
pub(super) trait OrFailWith<T> {
    fn or_fail_with<B>(self, body: B) -> Reply<T, B>;
}

impl<T, C: Into<FailureCause>> OrFailWith<T> for Result<T, C> {
    fn or_fail_with<B>(self, body: B) -> Reply<T, B> {
        self.map_err(|cause| cause.into().with(body))
    }
}

#[derive(Clone, Copy)]
pub(super) enum FailureCause {
    Fs(Error),
    /// A status for which the file system has no error.
    Protocol(Status),
}

impl FailureCause {
    pub(super) fn with<B>(self, body: B) -> Failure<B> {
        Failure { cause: self, body }
    }

    pub(super) fn status(self) -> Status {
        let error = match self {
            Self::Protocol(status) => return status,
            Self::Fs(error) => error,
        };
        match error {
            Error::TryLater => Status::JUKEBOX,
            Error::Stale => Status::STALE,
            Error::NotPermitted => Status::PERM,
            Error::AccessDenied | Error::WrongSecurity => Status::ACCES,
            Error::NotFound => Status::NOENT,
            Error::Exists => Status::EXIST,
            Error::CrossDevice => Status::XDEV,
            Error::NotDirectory => Status::NOTDIR,
            Error::IsDirectory => Status::ISDIR,
            Error::Invalid => Status::INVAL,
            Error::TooLarge => Status::FBIG,
            Error::NoSpace => Status::NOSPC,
            Error::QuotaExceeded => Status::DQUOT,
            Error::ReadOnly => Status::ROFS,
            Error::TooManyLinks => Status::MLINK,
            Error::NameTooLong => Status::NAMETOOLONG,
            Error::NotEmpty => Status::NOTEMPTY,
            Error::BadCookie => Status::BAD_COOKIE,
            Error::Unsupported => Status::NOTSUPP,
            _ => Status::IO,
        }
    }
}

impl From<Error> for FailureCause {
    fn from(error: Error) -> Self {
        Self::Fs(error)
    }
}

impl From<Status> for FailureCause {
    fn from(status: Status) -> Self {
        Self::Protocol(status)
    }
}

impl From<HandleError> for FailureCause {
    fn from(error: HandleError) -> Self {
        Self::Protocol(match error {
            HandleError::Malformed => Status::BADHANDLE,
            HandleError::Foreign => Status::STALE,
            HandleError::Refused(error) => return Self::Fs(error),
        })
    }
}
