//! What a client may reclaim after a restart. `recovery` keeps the records that say so.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};

use tokio::sync::SetOnce;

use super::{Error, Result};

/// The most that a client holds. Each kind may come with those before it. The numbers are on disk.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum ReclaimLevel {
    Nothing = 0,
    /// Opens that deny nothing. Only a share reservation can collide with them.
    Opens = 1,
    /// Delegations, under which it may have taken read locks by itself. Reading cannot collide.
    Delegations = 2,
    /// Byte-range locks or share reservations.
    Locks = 3,
}

impl ReclaimLevel {
    /// The lowest at which a client may have locks: it takes some by itself under a delegation.
    pub(crate) const MAY_HAVE_LOCKS: Self = Self::Delegations;
}

/// What the records say of a client, where calls can read it without waiting for the disk.
#[derive(Default)]
pub(super) struct RecoveryStatus {
    /// Whether it has sent RECLAIM_COMPLETE.
    is_complete: AtomicBool,
    /// The level in its record.
    pub(super) recorded: AtomicU8,
    /// The highest level that it took since its record was last reviewed.
    recent: AtomicU8,
    /// Whether its record was ever looked at for writing.
    pub(super) was_settled: AtomicBool,
    /// Set once the client has ended and its record is off the disk.
    pub(super) removed: SetOnce<()>,
}

impl RecoveryStatus {
    /// Whether the client has finished reclaiming.
    pub(super) fn is_complete(&self) -> bool {
        self.is_complete.load(SeqCst)
    }

    /// Notes that it has, which it may say only once.
    pub(super) fn complete(&self) -> Result {
        if self.is_complete.swap(true, SeqCst) {
            return Err(Error::CompleteAlready);
        }
        Ok(())
    }

    /// False if this server has written no record for a client that has ended. It then never will.
    pub(super) fn may_be_recorded(&self) -> bool {
        self.was_settled.load(SeqCst)
    }

    /// Notes that the client was just granted something, and tells whether its record falls short.
    pub(super) fn must_raise(&self, level: ReclaimLevel) -> bool {
        self.recent.fetch_max(level as u8, SeqCst);
        // Until it is complete, the record that it came back to covers all that it can have.
        self.is_complete() && self.recorded.load(SeqCst) < level as u8
    }

    /// Whether the client has held less than its record says since the last review.
    pub(super) fn may_lower(&self, held: ReclaimLevel) -> bool {
        let used = self.recent.swap(0, SeqCst).max(held as u8);
        self.is_complete() && used < self.recorded.load(SeqCst)
    }
}
