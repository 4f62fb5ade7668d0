//! What all users and lockers share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

use crate::disk::Disk;
use crate::plan::Plan;

pub(crate) struct Environment {
    pub(crate) plan: Plan,
    /// The export `/main`.
    pub(crate) disk: Arc<Disk>,
    /// The export `/other`, which only ever stalls.
    pub(crate) other_disk: Arc<Disk>,
    /// Random bytes, of which every write sends a slice.
    pub(crate) noise: Bytes,
    /// The files in `/main/source`, which nobody changes.
    pub(crate) sources: Vec<Bytes>,
    /// How many believe that they hold the lock of `/main/shared`.
    pub(crate) lock_holders: AtomicUsize,
}

/// Counts among the [`Environment::lock_holders`].
pub(crate) struct LockHolder(Arc<Environment>);

impl Environment {
    pub(crate) fn hold_lock(self: Arc<Self>) -> LockHolder {
        let is_alone = self.lock_holders.fetch_add(1, Relaxed) == 0;
        assert!(is_alone || self.plan.may_lose_locks(), "two hold one lock");
        LockHolder(self)
    }
}

impl Drop for LockHolder {
    fn drop(&mut self) {
        self.0.lock_holders.fetch_sub(1, Relaxed);
    }
}
