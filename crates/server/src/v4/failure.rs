//! How an operation fails.

use flitfs_fs::Error;
use flitfs_nfs::v4::Status;
use flitfs_xdr::{self as xdr, Encode, Message};

use crate::export::HandleError;
use crate::state::{self, Limit, limits};

/// An operation's results, or why it failed.
pub(super) type OpReply<T = ()> = Result<T, OpFailure>;

#[derive(Clone, Debug)]
pub(super) enum OpFailure {
    Status(Status),
    /// A limit was reached. The client gets `NOSPC`, and the limit is logged.
    Full(Limit),
    /// A status that is followed by results, such as LOCK's `DENIED`.
    WithBody(Status, Box<Message>),
}

impl OpFailure {
    pub(super) fn with_body(status: Status, body: &impl Encode) -> Self {
        Self::WithBody(status, Box::new(body.to_message()))
    }

    pub(super) fn status(&self) -> Status {
        match *self {
            Self::Full(_) => Status::NOSPC,
            Self::Status(status) | Self::WithBody(status, _) => status,
        }
    }
}

impl From<Status> for OpFailure {
    fn from(status: Status) -> Self {
        Self::Status(status)
    }
}

impl From<Limit> for OpFailure {
    fn from(limit: Limit) -> Self {
        Self::Full(limit)
    }
}

impl From<xdr::Error> for OpFailure {
    fn from(_: xdr::Error) -> Self {
        Status::BADXDR.into()
    }
}

impl From<HandleError> for OpFailure {
    fn from(error: HandleError) -> Self {
        Self::Status(match error {
            HandleError::Malformed => Status::BADHANDLE,
            HandleError::Foreign => Status::STALE,
            HandleError::Refused(error) => return error.into(),
        })
    }
}

impl From<state::Error> for OpFailure {
    fn from(error: state::Error) -> Self {
        Self::Status(match error {
            state::Error::BadStateid => Status::BAD_STATEID,
            state::Error::OldStateid => Status::OLD_STATEID,
            state::Error::Revoked => Status::DELEG_REVOKED,
            state::Error::Expired => Status::EXPIRED,
            state::Error::OpenMode => Status::OPENMODE,
            state::Error::NotHeld => Status::INVAL,
            state::Error::Locked => Status::LOCKED,
            state::Error::ShareDenied => Status::SHARE_DENIED,
            state::Error::Delegated => Status::DELAY,
            state::Error::LocksHeld => Status::LOCKS_HELD,
            state::Error::Grace => Status::GRACE,
            state::Error::NoGrace => Status::NO_GRACE,
            state::Error::ReclaimBad => Status::RECLAIM_BAD,
            state::Error::CompleteAlready => Status::COMPLETE_ALREADY,
            state::Error::Full(limit) => return limit.into(),
            state::Error::Export(error) => return error.into(),
        })
    }
}

impl From<Error> for OpFailure {
    fn from(error: Error) -> Self {
        Self::Status(match error {
            Error::TryLater => Status::DELAY,
            Error::Stale => Status::STALE,
            Error::NotPermitted => Status::PERM,
            Error::WrongSecurity => Status::WRONGSEC,
            Error::AccessDenied => Status::ACCESS,
            Error::NotFound => Status::NOENT,
            Error::Exists => Status::EXIST,
            Error::CrossDevice => Status::XDEV,
            Error::NotDirectory => Status::NOTDIR,
            Error::IsDirectory => Status::ISDIR,
            Error::Invalid => Status::INVAL,
            Error::TooLarge => Status::FBIG,
            Error::NoSpace => Status::NOSPC,
            Error::TooManyOpenFiles => return limits::descriptors().into(),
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
