//! The regions that one connection's peer may reach.
//!
//! On a device with memory windows, a region is a window onto a block that is registered already.
//! On any other it is a registration of its own. Either holds the region's loan for as long as its
//! key works, so a revocation is complete exactly when the loan has no other holder.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use flitfs_runtime::Pool;

use super::budget::Budget;
use super::ffi::{Access, Loan, Span};
use super::link::Link;
use super::transfers::Transfer;
use crate::error::Error;
use crate::work::{Completion, Key, Memory, Segment};

#[derive(Default)]
pub(super) struct Exposure {
    regions: HashMap<Key, Region>,
    /// In the order posted. A key that we never gave out has no region.
    revoking: VecDeque<(u64, Option<Region>)>,
}

struct Region {
    /// Unless the region is a window.
    registered: Option<Span>,
    loan: Arc<Loan>,
    /// The memory may be longer, as a device registers no empty region.
    len: usize,
}

impl Exposure {
    pub(super) fn expose(
        &mut self,
        memory: Memory,
        link: &mut Link,
        waiting: &mut VecDeque<Transfer>,
    ) -> Result<Segment, Error> {
        let len = memory.len();
        let segment_len = u32::try_from(len).map_err(|_| Error::RegionTooLong { len })?;
        if self.regions.len() + self.revoking.len() >= REGIONS_MAX {
            return Err(Error::TooManyRegions { max: REGIONS_MAX });
        }
        let has_windows = link.pair.limits().has_windows;
        let pool = &link.domain.pool;
        let loan = Loan::new(exposable(memory, pool, has_windows || pool.has_own_pages()));
        let addresses = loan.addresses();
        let pin = |access| {
            link.pin(
                &loan,
                loan.addresses(),
                access,
                Some(&link.exposure_reserve),
            )?
            .ok_or_else(|| Budget::of_process().shortage(2 * len))
        };
        let (key, registered) = if has_windows {
            let span = match link.domain.block(&addresses) {
                Some(block) => Span::new(&loan, loan.addresses(), block),
                None => pin(Access::Windows)?,
            };
            let key = link.pair.open_window(span)?;
            waiting.push_back(Transfer::Bind(key));
            (key, None)
        } else {
            let span = pin(Access::Remote(&loan))?;
            (span.remote_key(), Some(span))
        };
        let region = Region {
            registered,
            loan,
            len,
        };
        self.regions.insert(key, region);
        Ok(Segment {
            key,
            len: segment_len,
            addr: addresses.start as u64,
        })
    }

    /// Without a link, every key is dead already.
    pub(super) fn revoke(
        &mut self,
        id: u64,
        key: Key,
        link: Option<&mut Link>,
        waiting: &mut VecDeque<Transfer>,
    ) {
        let mut region = self.regions.remove(&key);
        if let Some(region) = &mut region
            && region.registered.take().is_none()
            && link.is_some_and(|link| !link.pair.close_window(key))
        {
            waiting.push_back(Transfer::Unbind(key));
        }
        self.revoking.push_back((id, region));
    }

    /// The oldest revocation, if its key is dead.
    pub(super) fn revoked(&mut self) -> Option<Completion> {
        let is_free = |region: &Region| Arc::strong_count(&region.loan) == 1;
        let (id, region) = self
            .revoking
            .pop_front_if(|(_, region)| region.as_ref().is_none_or(is_free))?;
        let buffer = region.and_then(|Region { loan, len, .. }| {
            let mut buffer = Arc::into_inner(loan)?.into_buffer()?;
            buffer.truncate(len);
            Some(buffer)
        });
        Some(Completion::Revoked { id, buffer })
    }

    /// Kills the keys that are not those of windows.
    pub(super) fn deregister(&mut self) {
        for region in self.regions.values_mut() {
            region.registered = None;
        }
    }
}

/// `memory`, made fit to expose, or a stand-in for it.
fn exposable(memory: Memory, pool: &Pool, needs_pool: bool) -> Memory {
    let addresses = memory.as_ptr_range();
    let is_pooled = || {
        pool.extent_of(&(addresses.start.addr()..addresses.end.addr()))
            .is_some()
    };
    match memory {
        Memory::Writable(buffer) if buffer.is_empty() => Memory::Writable(pool.copy_from(&[0])),
        // A device does not say what the peer wrote, and the rest must not pass for its data.
        Memory::Writable(mut buffer) => {
            buffer.fill(0);
            Memory::Writable(buffer)
        }
        Memory::Readable(data) if data.is_empty() => {
            Memory::Readable(pool.copy_from(&[0]).freeze())
        }
        // The pool's memory can take a window, and shares no page with what a forked child needs.
        Memory::Readable(data) if needs_pool && !is_pooled() => {
            Memory::Readable(pool.copy_from(&data).freeze())
        }
        memory => memory,
    }
}

const REGIONS_MAX: usize = 1 << 16;
