//! The client's record of what the server holds for one open owner: an open, and perhaps locks.
//!
//! Every stateid here has sequence number 0, which stands for the latest (RFC 8881 §8.2.2).

use std::collections::BTreeMap;
use std::ops::Range;

use flitfs_nfs::v4::Stateid;
use rangemap::RangeMap;
use tracing::warn;

use crate::model::Handle;
use crate::{Cause, LockKind};

pub(super) struct OpenState {
    /// The epoch in which the server granted all of this.
    pub(super) epoch: u64,
    /// Whether the stateids are from an earlier epoch, and have yet to be reclaimed.
    pub(super) needs_reclaim: bool,
    pub(super) open: Option<ServerOpen>,
    /// The access for which OPEN was denied. Such a READ or WRITE goes with the anonymous stateid,
    /// for the server to judge by itself. That lets a file's owner through, as NFSv3 does.
    pub(super) denied_access: u32,
    pub(super) lock_owners: BTreeMap<LockOwnerId, LockState>,
}

/// An open that the server has granted.
#[derive(Clone, Copy)]
pub(super) struct ServerOpen {
    pub(super) file: Handle,
    pub(super) stateid: Stateid,
    pub(super) access: u32,
}

/// Tells apart the lock owners that share an open.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct LockOwnerId(pub(super) u64);

impl LockOwnerId {
    /// The lock owner that every open file has from the start.
    pub(crate) const DEFAULT: Self = Self(0);
}

/// What the server holds for one lock owner.
#[derive(Default)]
pub(super) struct LockState {
    pub(super) stateid: Option<Stateid>,
    /// The locked bytes, kept so that they can be reclaimed.
    pub(super) ranges: RangeMap<u64, LockKind>,
    /// Whether the server has dropped a lock, and the caller has not unlocked the file since.
    pub(super) has_lost_locks: bool,
    /// A LOCK that got no reply, and that the server may or may not have granted.
    pub(super) unanswered: Option<LockRequest>,
    /// Whether the owner has ever tried to lock, so that the server may know of it.
    pub(super) has_tried: bool,
}

#[derive(Clone)]
pub(super) struct LockRequest {
    pub(super) owner: LockOwnerId,
    pub(super) range: Range<u64>,
    pub(super) kind: LockKind,
    /// Whether the client will ask again if it is denied.
    pub(super) waits: bool,
    pub(super) reclaims: bool,
}

impl OpenState {
    pub(super) fn new() -> Self {
        Self {
            epoch: 0,
            needs_reclaim: false,
            open: None,
            denied_access: 0,
            lock_owners: [(LockOwnerId::DEFAULT, LockState::default())].into(),
        }
    }

    pub(super) fn locks(&mut self, owner: LockOwnerId) -> &mut LockState {
        self.lock_owners.entry(owner).or_default()
    }

    /// Fails if any of the lock owners has lost a lock.
    pub(super) fn check_locks(&self) -> Result<(), Cause> {
        self.lock_owners.values().try_for_each(LockState::check)
    }

    /// The stateid for a READ or WRITE, or `None` if the file must be opened first.
    ///
    /// A lock stateid is preferred, because the server then fails the call if the locks are gone
    /// (RFC 8881 §8.2.5). It is not known for which lock owner a call is made, so any is taken that
    /// holds a lock.
    pub(super) fn io_stateid(&self, access: u32) -> Result<Option<Stateid>, Cause> {
        self.check_locks()?;
        Ok(match self.open {
            Some(open) if open.access & access != 0 => {
                let mut holders = self.lock_owners.values().filter(|it| !it.ranges.is_empty());
                Some(holders.find_map(|it| it.stateid).unwrap_or(open.stateid))
            }
            _ => (self.denied_access & access != 0).then_some(Stateid::ANONYMOUS),
        })
    }

    pub(super) fn has_locks(&self) -> bool {
        self.lock_owners.values().any(|it| !it.ranges.is_empty())
    }

    /// Every stateid, with those of the locks first.
    pub(super) fn stateids(&self) -> Vec<Stateid> {
        let of_locks = self.lock_owners.values().filter_map(|locks| locks.stateid);
        of_locks.chain(self.open.map(|open| open.stateid)).collect()
    }

    /// Records that the server no longer honours `stateid`. Returns whether it was still in use.
    pub(super) fn lose(&mut self, stateid: Stateid) -> bool {
        if self.open.is_some_and(|open| open.stateid == stateid) {
            self.lose_open();
            return true;
        }
        let mut all = self.lock_owners.values_mut();
        let Some(locks) = all.find(|locks| locks.stateid == Some(stateid)) else {
            return false;
        };
        locks.stateid = None;
        locks.lose_ranges();
        true
    }

    /// Records that the open is gone, and with it every lock.
    pub(super) fn lose_open(&mut self) {
        self.open = None;
        for locks in self.lock_owners.values_mut() {
            locks.stateid = None;
            locks.lose_ranges();
        }
    }
}

impl LockState {
    /// Fails if a lock was lost.
    pub(super) fn check(&self) -> Result<(), Cause> {
        if self.has_lost_locks {
            return Err(Cause::LockLost);
        }
        Ok(())
    }

    pub(super) fn lose_ranges(&mut self) {
        if !self.ranges.is_empty() {
            warn!("the server no longer holds a lock of ours");
            self.ranges.clear();
            self.has_lost_locks = true;
        }
    }
}

/// The same stateid with sequence number 0.
pub(super) fn latest(stateid: Stateid) -> Stateid {
    Stateid {
        seqid: 0,
        ..stateid
    }
}
