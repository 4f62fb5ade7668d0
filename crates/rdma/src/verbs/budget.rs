//! Shares out the memory that this process may pin.
//!
//! The kernel counts each page of each registration against `RLIMIT_MEMLOCK`. A connection
//! *reserves* what it needs to make progress alone, and is refused if it cannot. For speed it
//! *borrows* more, and falls back on its reserve when there is none to borrow. So no connection
//! ever waits for another. Borrowers share only half of what is not reserved, which leaves room for
//! new connections however busy the old ones are.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::error::Error;

/// How many bytes this process may register with RDMA devices, or `None` if there is no limit.
///
/// That is the hard locked-memory limit, to which using a device raises the soft one.
pub fn locked_memory_limit() -> Option<usize> {
    // The kernel honours the capability only in the first user namespace, which has a fixed inode.
    const FIRST_USER_NAMESPACE: u64 = 0xefff_fffd;
    let is_exempt = capabilities(None)
        .is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
        && rustix::fs::stat("/proc/self/ns/user").is_ok_and(|ns| ns.st_ino == FIRST_USER_NAMESPACE);
    let limit = getrlimit(Resource::Memlock).maximum;
    limit.filter(|_| !is_exempt)?.try_into().ok()
}

/// Bytes that may be pinned. Clones share them.
#[derive(Clone)]
pub(super) struct MemlockBudget(Arc<Mutex<Usage>>);

struct Usage {
    limit: usize,
    reserved: usize,
    borrowed: usize,
    /// The charge on the budget that this one was split from.
    _parent: Option<Charge>,
}

impl MemlockBudget {
    pub(super) fn of_process() -> &'static Self {
        static BUDGET: LazyLock<MemlockBudget> = LazyLock::new(|| {
            let mut limit = getrlimit(Resource::Memlock);
            limit.current = limit.maximum;
            if let Err(error) = setrlimit(Resource::Memlock, limit) {
                tracing::warn!("cannot raise the locked-memory limit: {error}");
            }
            MemlockBudget::new(locked_memory_limit().unwrap_or(usize::MAX), None)
        });
        &BUDGET
    }

    fn new(limit: usize, parent: Option<Charge>) -> Self {
        Self(Arc::new(Mutex::new(Usage {
            limit,
            reserved: 0,
            borrowed: 0,
            _parent: parent,
        })))
    }

    pub(super) fn limit(&self) -> usize {
        self.0.lock().limit
    }

    pub(super) fn is_unused(&self) -> bool {
        let usage = self.0.lock();
        usage.reserved + usage.borrowed == 0
    }

    pub(super) fn reserve(&self, bytes: usize) -> Option<Charge> {
        let mut usage = self.0.lock();
        (bytes <= usage.limit - usage.reserved - usage.borrowed).then(|| {
            usage.reserved += bytes;
            self.charge(bytes, false)
        })
    }

    pub(super) fn borrow(&self, bytes: usize) -> Option<Charge> {
        let mut usage = self.0.lock();
        (usage.borrowed + bytes <= (usage.limit - usage.reserved) / 2).then(|| {
            usage.borrowed += bytes;
            self.charge(bytes, true)
        })
    }

    /// The error for when `bytes` more could not be had.
    pub(super) fn shortage(&self, bytes: usize) -> Error {
        let usage = self.0.lock();
        Error::LockedMemory {
            limit: usage.limit,
            needed: usage.reserved + usage.borrowed + bytes,
        }
    }

    fn charge(&self, bytes: usize, is_borrowed: bool) -> Charge {
        Charge {
            budget: self.clone(),
            bytes,
            is_borrowed,
        }
    }
}

/// Bytes of a [`MemlockBudget`], which gets them back when this is dropped.
pub(super) struct Charge {
    budget: MemlockBudget,
    bytes: usize,
    is_borrowed: bool,
}

impl Charge {
    /// Makes a budget of its own out of some of the bytes.
    pub(super) fn split_off(&mut self, bytes: usize) -> MemlockBudget {
        self.bytes -= bytes;
        MemlockBudget::new(bytes, Some(self.budget.charge(bytes, self.is_borrowed)))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut usage = self.budget.0.lock();
        if self.is_borrowed {
            usage.borrowed -= self.bytes
        } else {
            usage.reserved -= self.bytes
        }
    }
}

/// What the kernel counts for a registration.
pub(super) fn pinned_bytes(addresses: &Range<usize>) -> usize {
    let page = rustix::param::page_size();
    addresses.end.next_multiple_of(page) - addresses.start / page * page
}

/// The most that the kernel counts for a registration of `len` bytes, wherever they lie.
pub(super) fn pinned_bytes_max(len: usize) -> usize {
    pinned_bytes(&(0..len)) + rustix::param::page_size()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn borrowers_leave_room_for_another_connection() {
        let budget = MemlockBudget::new(100, None);
        let _first = budget.reserve(20).unwrap();
        let borrowed: Vec<_> = std::iter::from_fn(|| budget.borrow(10)).collect();
        assert_eq!(borrowed.len(), 4);
        let _second = budget.reserve(40).unwrap();
        assert!(budget.reserve(1).is_none());
        drop(borrowed);
        assert!(budget.borrow(21).is_none() && budget.borrow(20).is_some());
    }

    #[test]
    fn a_split_off_budget_returns_to_its_parent_once_it_and_its_charges_are_dropped() {
        let budget = MemlockBudget::new(100, None);
        let part = budget.reserve(100).unwrap().split_off(30);
        let charge = part.reserve(30).unwrap();
        assert!(part.reserve(1).is_none() && !part.is_unused());
        drop(part);
        assert!(budget.reserve(71).is_none() && budget.reserve(70).is_some());
        drop(charge);
        assert!(budget.is_unused());
    }

    #[test]
    fn a_registration_is_charged_in_whole_pages() {
        let page = rustix::param::page_size();
        assert_eq!(pinned_bytes(&(page..2 * page)), page);
        assert_eq!(pinned_bytes(&(page - 1..page + 1)), 2 * page);
        assert_eq!(pinned_bytes_max(2), 2 * page);
    }
}
