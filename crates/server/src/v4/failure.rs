//! How an operation fails.

use flitfs_fs::Error;
use flitfs_nfs::v4::Status;
use flitfs_xdr::{self as xdr, Encode, Message};

use super::state::Limit;
use crate::export::HandleError;

/// An operation's results.
pub(super) type Reply<T = ()> = Result<T, Failure>;

#[derive(Debug)]
pub(super) enum Failure {
    /// The operation has had no effect, and needs a worker.
    WouldBlock,
    Status(Status),
    Full(Limit),
    /// A status that results follow.
    WithBody(Status, Box<Message>),
}

impl Failure {
    pub(super) fn with_body(status: Status, body: &impl Encode) -> Self {
        Self::WithBody(status, Box::new(body.to_message()))
    }

    pub(super) fn status(&self) -> Status {
        match *self {
            Self::WouldBlock => Status::DELAY,
            Self::Full(_) => Status::NOSPC,
            Self::Status(status) | Self::WithBody(status, _) => status,
        }
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self::Status(status)
    }
}

impl From<Limit> for Failure {
    fn from(limit: Limit) -> Self {
        Self::Full(limit)
    }
}

impl From<xdr::Error> for Failure {
    fn from(_: xdr::Error) -> Self {
        Status::BADXDR.into()
    }
}

impl From<HandleError> for Failure {
    fn from(error: HandleError) -> Self {
        Self::Status(match error {
            HandleError::Malformed => Status::BADHANDLE,
            HandleError::Foreign => Status::STALE,
            HandleError::Refused(error) => return error.into(),
        })
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Status(match error {
            Error::WouldBlock => return Self::WouldBlock,
            Error::TryLater => Status::DELAY,
            Error::Stale => Status::STALE,
            Error::NotPermitted => Status::PERM,
            Error::AccessDenied => Status::ACCESS,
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
            Error::NoXattr => Status::NOXATTR,
            Error::XattrTooLarge => Status::XATTR2BIG,
            _ => Status::IO,
        })
    }
}
