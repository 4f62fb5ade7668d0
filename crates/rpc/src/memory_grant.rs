//! The memory that a server has set aside for one call, from its arrival until its reply has left.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use flitfs_runtime::Reservation;

/// Memory that is reserved for a call. Dropping the grant releases it.
#[derive(Debug)]
pub(crate) enum MemoryGrant {
    /// For a message that no call accounts for, such as a callback.
    None,
    /// A number of bytes from the connection's allowance.
    Allowance(Allowance, usize),
    /// A part of the server's budget.
    Budget(Reservation),
}

impl MemoryGrant {
    /// Releases all but `bytes`.
    pub(crate) fn shrink_to(&mut self, bytes: usize) {
        match self {
            Self::Allowance(Allowance(free), held) if *held > bytes => {
                free.fetch_add(std::mem::replace(held, bytes) - bytes, Relaxed);
            }
            Self::Budget(reservation) => reservation.shrink_to(bytes),
            _ => {}
        }
    }
}

impl Drop for MemoryGrant {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

/// The bytes that one connection may still use without asking the server's budget.
#[derive(Clone, Debug)]
pub(crate) struct Allowance(Arc<AtomicUsize>);

impl Allowance {
    pub(crate) fn new(bytes: usize) -> Self {
        Self(Arc::new(bytes.into()))
    }

    pub(crate) fn try_take(&self, bytes: usize) -> Option<MemoryGrant> {
        let take = |free: usize| free.checked_sub(bytes);
        self.0.fetch_update(Relaxed, Relaxed, take).ok()?;
        Some(MemoryGrant::Allowance(self.clone(), bytes))
    }
}
