//! Translates between NLM's wire types and those of the layers below.

use std::sync::Arc;
use std::time::Duration;

use flitfs_fs::{self as fs, ByteRange, Lock, LockKind};
use flitfs_nfs::nlm::{Holder, Netobj, Region, Status};
use tokio::time::sleep;

use crate::export::{HandleError, RequestContext};
use crate::state::{self, Client, Error, LockConflict, LockOwner, limits};

/// As in Linux's lockd, a process is known by its number alone. The client's name for it adds
/// nothing, and on macOS it changes whenever the client's lock daemon starts.
pub(super) fn lock_owner(client: &Arc<Client>, region: &Region<'_>) -> LockOwner {
    LockOwner::new(client, region.svid.to_string().as_bytes().into())
}

pub(super) fn lock(region: &Region<'_>, is_exclusive: bool) -> Result<Lock, Status> {
    let kind = if is_exclusive {
        LockKind::Exclusive
    } else {
        LockKind::Shared
    };
    let range = byte_range(region)?;
    Ok(Lock { range, kind })
}

pub(super) fn byte_range(region: &Region<'_>) -> Result<ByteRange, Status> {
    let first = region.offset;
    if first > OFFSET_MAX {
        return Err(Status::FBIG);
    }
    // A length of 0 wraps, and so reaches the end too.
    let last = match first.saturating_add(region.length.wrapping_sub(1)) {
        OFFSET_MAX.. => u64::MAX,
        last => last,
    };
    Ok(ByteRange { first, last })
}

pub(super) fn overlap(a: ByteRange, b: ByteRange) -> bool {
    a.first <= b.last && b.first <= a.last
}

pub(super) fn holder(LockConflict { lock, owner }: LockConflict) -> Holder<'static> {
    let ByteRange { first, last } = lock.range;
    let owner = owner.filter(|owner| owner.client.name.nlm_route().is_some());
    let svid = owner.and_then(|owner| str::from_utf8(&owner.name).ok()?.parse().ok());
    Holder {
        exclusive: lock.kind == LockKind::Exclusive,
        svid: svid.unwrap_or(0),
        owner: Netobj(b""),
        offset: first.min(OFFSET_MAX),
        length: if last < OFFSET_MAX {
            last - first + 1
        } else {
            0
        },
    }
}

pub(super) fn handle_status(request: &RequestContext<'_>, error: HandleError) -> Status {
    match error {
        HandleError::Malformed | HandleError::Foreign => Status::STALE_FH,
        HandleError::Refused(error) => status(request, error.into()),
    }
}

/// The status for `error`. A limit is logged, because the client will report only `ENOLCK`.
pub(super) fn status(request: &RequestContext<'_>, error: Error) -> Status {
    match error {
        // This is NLM's only way to say "try again".
        Error::Grace | Error::Delegated | Error::Expired | Error::Export(fs::Error::TryLater) => {
            Status::DENIED_GRACE_PERIOD
        }
        Error::NoGrace | Error::ReclaimBad | Error::ShareDenied => Status::DENIED,
        Error::Full(limit) => {
            request.log_refusal(limit);
            Status::DENIED_NOLOCKS
        }
        Error::Export(fs::Error::TooManyOpenFiles) => status(request, limits::descriptors().into()),
        Error::Export(fs::Error::Stale | fs::Error::NotFound) => Status::STALE_FH,
        Error::Export(fs::Error::ReadOnly) => Status::ROFS,
        _ => Status::FAILED,
    }
}

/// Repeats `attempt` for a moment while delegations are being returned. A client that is told to
/// try again sleeps for five seconds.
pub(super) async fn outwait_delegations<T, F>(attempt: impl Fn() -> F) -> state::Result<T>
where
    F: Future<Output = state::Result<T>>,
{
    let mut delay = DELAY_FIRST;
    loop {
        match attempt().await {
            Err(Error::Delegated | Error::Export(fs::Error::TryLater)) if delay <= DELAY_LAST => {}
            outcome => return outcome,
        }
        sleep(delay).await;
        delay *= 2;
    }
}

/// The largest offset that a client can lock.
const OFFSET_MAX: u64 = i64::MAX as u64;
const DELAY_FIRST: Duration = Duration::from_millis(2);
const DELAY_LAST: Duration = Duration::from_millis(512);
