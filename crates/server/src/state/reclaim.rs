//! What a client may reclaim after a restart. `recovery` keeps the records that say so.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};

use tokio::sync::SetOnce;

use super::{Error, Result};

/// The strongest kind of state that a client holds. It may hold the weaker kinds too. The numbers
/// are stored on disk.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum ReclaimLevel {
    Nothing = 0,
    /// Opens that deny nothing. Only a share reservation can collide with them.
    Opens = 1,
    /// Delegations, under which the client may have granted itself read locks. Reads by others
    /// cannot collide with them.
    Delegations = 2,
    /// Byte-range locks or share reservations.
    Locks = 3,
}

impl ReclaimLevel {
    /// The lowest level at which a client may have locks. Under a delegation, it takes them without
    /// telling the server.
    pub(crate) const MAY_HAVE_LOCKS: Self = Self::Delegations;
}

/// A client's standing in the recovery records, kept where calls can read it without waiting for
/// the disk.
#[derive(Default)]
pub(super) struct RecoveryStatus {
    /// Whether the client has sent RECLAIM_COMPLETE.
    is_complete: AtomicBool,
    /// The [`ReclaimLevel`] in the client's record.
    pub(super) recorded: AtomicU8,
    /// The highest level that the client was granted since its record was last reviewed.
    recent: AtomicU8,
    /// Whether this server has ever begun to bring the client's record up to date.
    pub(super) was_synced: AtomicBool,
    /// Set once the client has ended and its record is off the disk.
    pub(super) removed: SetOnce<()>,
}

impl RecoveryStatus {
    /// Whether the client has finished reclaiming.
    pub(super) fn is_complete(&self) -> bool {
        self.is_complete.load(SeqCst)
    }

    /// Notes a RECLAIM_COMPLETE, which a client may send only once.
    pub(super) fn complete(&self) -> Result {
        if self.is_complete.swap(true, SeqCst) {
            return Err(Error::CompleteAlready);
        }
        Ok(())
    }

    /// Whether this server may have written a record for the client. Once the client has ended, a
    /// false answer stays false.
    pub(super) fn may_be_recorded(&self) -> bool {
        self.was_synced.load(SeqCst)
    }

    /// Notes that the client was just granted state of this level. Returns whether its record must
    /// be raised to cover that.
    pub(super) fn must_raise(&self, level: ReclaimLevel) -> bool {
        self.recent.fetch_max(level as u8, SeqCst);
        // While the client is reclaiming, its record from before the restart covers all that it can
        // get.
        self.is_complete() && self.recorded.load(SeqCst) < level as u8
    }

    /// Whether the client has held less than its record says ever since the last review. Starts the
    /// next review period.
    pub(super) fn may_lower(&self, held: ReclaimLevel) -> bool {
        let used = self.recent.swap(0, SeqCst).max(held as u8);
        self.is_complete() && used < self.recorded.load(SeqCst)
    }
}
