//! A protection domain, and the blocks of a pool that are registered in it.
//!
//! A block is registered when the device first needs it, and stays registered as it passes between
//! the pool and its users. Memory that callers merely hold therefore costs no locked memory that
//! cannot be taken back: when the budget runs short, registrations that no request is using are
//! dropped, in whichever domain they are.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use flitfs_runtime::{Extent, Pool};
use parking_lot::Mutex;

use super::budget::{Charge, MemlockBudget, pinned_bytes};
use super::ffi::{self, CmId, DeviceLimits, MrAccess, ProtectionDomain, Registration};
use crate::error::Error;

pub(super) struct Domain {
    blocks: Mutex<BTreeMap<Extent, Arc<Registration>>>,
    has_windows: bool,
    pub(super) pool: Pool,
    pub(super) protection: Arc<ProtectionDomain>,
}

static DOMAINS: Mutex<Vec<Weak<Domain>>> = Mutex::new(Vec::new());

impl Domain {
    /// A domain for the connection of `id`, whose buffers come from `pool`.
    pub(super) fn of(id: &CmId, limits: &DeviceLimits, pool: &Pool) -> Result<Arc<Self>, Error> {
        // A window's key works on one connection, but a registration's remote key works on every
        // connection of its domain. So connections share a domain only if they never give out a
        // registration's key.
        let is_shared = limits.has_windows && !limits.exposes_read_buffers();
        let fits =
            |domain: &Arc<Self>| domain.pool.is(pool) && domain.protection.is_on_device_of(id);
        if is_shared && let Some(domain) = Self::all().into_iter().find(fits) {
            return Ok(domain);
        }
        let domain = Arc::new(Self {
            blocks: Mutex::default(),
            has_windows: limits.has_windows,
            pool: pool.clone(),
            protection: Arc::new(ProtectionDomain::new(id)?),
        });
        let mut domains = DOMAINS.lock();
        domains.retain(|domain| domain.strong_count() > 0);
        domains.push(Arc::downgrade(&domain));
        Ok(domain)
    }

    /// The cached registration of the pool's block that holds `addresses`. `None` if they are not
    /// in the pool, or the block cannot be registered.
    pub(super) fn block(&self, addresses: &Range<usize>) -> Option<Arc<Registration>> {
        let extent = self.pool.extent_of(addresses)?;
        if let Some(registration) = self.blocks.lock().get(&extent) {
            return Some(registration.clone());
        }
        self.forget_freed_blocks();
        let registration = self.register(extent.addresses(), self.local_access(), None);
        let registration = registration.ok()??;
        self.blocks.lock().insert(extent, registration.clone());
        Some(registration)
    }

    /// A new registration, on borrowed budget or else on `reserve`. `None` if neither has room.
    pub(super) fn register(
        &self,
        addresses: Range<usize>,
        access: MrAccess<'_>,
        reserve: Option<&MemlockBudget>,
    ) -> Result<Option<Arc<Registration>>, Error> {
        let bytes = pinned_bytes(&addresses);
        let register = |charge| {
            Registration::new(&self.protection, addresses.clone(), access, charge).map(Arc::new)
        };
        // A device can run out of registrations before the budget does. That is handled like a full
        // budget.
        if let Some(Ok(registration)) = charge_evicting(|budget| budget.borrow(bytes)).map(register)
        {
            return Ok(Some(registration));
        }
        let charge = reserve.and_then(|reserve| reserve.reserve(bytes));
        Ok(charge.map(register).transpose()?)
    }

    pub(super) fn local_access(&self) -> MrAccess<'static> {
        if self.has_windows {
            MrAccess::Windows
        } else {
            MrAccess::Local
        }
    }

    /// Unpins the pages of blocks that the pool has given back to the allocator.
    pub(super) fn forget_freed_blocks(&self) {
        self.blocks
            .lock()
            .retain(|extent, _| self.pool.extent_of(&extent.addresses()) == Some(*extent));
    }

    /// Drops a registration that nothing is using, if there is one.
    fn evict(&self) -> bool {
        let mut blocks = self.blocks.lock();
        let mut idle = blocks.extract_if(.., |_, block| Arc::strong_count(block) == 1);
        idle.next().is_some()
    }

    fn all() -> Vec<Arc<Self>> {
        DOMAINS.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

/// A pool whose buffers can be registered with a device.
pub(super) fn new_pool() -> Pool {
    if ffi::hides_pages_from_children() {
        Pool::with_own_pages()
    } else {
        Pool::default()
    }
}

/// Takes from the process's budget, and drops idle registrations for as long as that fails.
pub(super) fn charge_evicting(take: impl Fn(&MemlockBudget) -> Option<Charge>) -> Option<Charge> {
    loop {
        let charge = take(MemlockBudget::of_process());
        if charge.is_some() || !Domain::all().iter().any(|domain| domain.evict()) {
            return charge;
        }
    }
}
