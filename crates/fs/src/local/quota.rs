//! One export's part of the process's [descriptors](flitfs_runtime::descriptors).

use std::sync::{LazyLock, Once};

use flitfs_runtime::{
    Account, Reservation, Share, Threshold, descriptors, descriptors_kept_from_opens,
};

use crate::{Error, Result};

/// The descriptors that clients make an export hold between calls.
pub(super) struct DescriptorQuota {
    account: Account,
    watches: Share,
    warning: Once,
}

/// A share of the one account of all caches, so that many exports cannot crowd out the opens.
pub(super) fn cache_share() -> Share {
    static CACHES: LazyLock<Account> = LazyLock::new(|| descriptors().account());
    CACHES.share()
}

impl DescriptorQuota {
    pub(super) fn new() -> Self {
        let account = descriptors().account_with(Threshold {
            weight: WEIGHT,
            reserved: descriptors_kept_from_opens(),
        });
        Self {
            watches: account.share(),
            account,
            warning: Once::new(),
        }
    }

    pub(super) fn try_reserve(&self, amount: usize) -> Option<Reservation> {
        self.account.try_reserve(amount)
    }

    /// Reserves for an open or a lock holder, calling `evict` to make room if there is none.
    pub(super) fn reserve(&self, amount: usize, evict: impl FnOnce()) -> Result<Reservation> {
        let reserved = self.try_reserve(amount).or_else(|| {
            evict();
            self.try_reserve(amount)
        });
        reserved.ok_or_else(|| {
            self.warning.call_once(|| {
                tracing::warn!("no descriptors are left for opens and locks; raise `ulimit -n`");
            });
            Error::TooManyOpenFiles
        })
    }

    /// A client can do without a delegation, so a watch is refused long before an open would be.
    pub(super) fn reserve_for_watch(&self) -> Option<Reservation> {
        let has_room = self.watches.used() < WATCHES_MAX;
        let mut reserved = has_room.then(|| self.watches.try_reserve(WATCH_HEADROOM))??;
        reserved.shrink_to(1);
        Some(reserved)
    }
}

/// The weight is high, so that a lone export gets nearly all the descriptors that opens may use: a
/// refused open fails in the application, whereas a call that lacks descriptors only waits.
const WEIGHT: usize = 15;
/// Watches are limited because each lease break makes the watcher check every lease.
const WATCHES_MAX: usize = 4096;
const WATCH_HEADROOM: usize = 32;
