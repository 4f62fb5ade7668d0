//! Why a request for state is refused.

use super::Limit;

pub(crate) type Result<T = (), E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Error {
    /// The stateid is unknown, or is of another client, file or kind.
    BadStateid,
    /// What the stateid stands for has changed since it was given out.
    OldStateid,
    /// The stateid is of a delegation that was taken away.
    Revoked,
    /// The client has ended.
    Expired,
    /// The open does not allow this access.
    OpenMode,
    /// OPEN_DOWNGRADE asks for a share that the open does not have.
    NotHeld,
    /// A share reservation forbids this I/O.
    Locked,
    /// A share reservation forbids this open.
    ShareDenied,
    /// Delegations are in the way and are being recalled. Nothing was done.
    Delegated,
    /// The stateid cannot be freed, because it still stands for an open, a lock or a delegation.
    LocksHeld,
    /// The request could collide with a reclaim.
    Grace,
    /// The client may not reclaim.
    NoGrace,
    /// The client reclaims more than its record covers, or state that another client has had since.
    ReclaimBad,
    /// The client has already sent RECLAIM_COMPLETE.
    CompleteAlready,
    /// The request would exceed a limit.
    Full(Limit),
    /// The export or its back end refused.
    Export(flitfs_fs::Error),
}

impl From<Limit> for Error {
    fn from(limit: Limit) -> Self {
        Self::Full(limit)
    }
}

impl From<flitfs_fs::Error> for Error {
    fn from(error: flitfs_fs::Error) -> Self {
        Self::Export(error)
    }
}
