//! The regions that one connection's peer may reach.
//!
//! On a device with memory windows, a region is a window onto a block that is registered already.
//! On any other device it is a registration of its own. Either holds the region's buffer for as
//! long as its key works, so a revocation is complete exactly when the buffer has no other holder.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use flitfs_runtime::Pool;

use super::budget::MemlockBudget;
use super::ffi::{DmaBuffer, MrAccess, RegisteredRange};
use super::resources::DeviceResources;
use super::transfers::Transfer;
use crate::error::Error;
use crate::work::{Completion, Key, Memory, Segment};

#[derive(Default)]
pub(super) struct ExposedRegions {
    regions: HashMap<Key, Region>,
    /// Unfinished revocations, in the order posted. A key that we never gave out has no region.
    revoking: VecDeque<(u64, Option<Region>)>,
}

struct Region {
    /// The region's own registration. `None` for a window.
    registered: Option<RegisteredRange>,
    dma: Arc<DmaBuffer>,
    /// The memory may be longer, as a device registers no empty region.
    len: usize,
}

impl ExposedRegions {
    pub(super) fn expose(
        &mut self,
        memory: Memory,
        resources: &mut DeviceResources,
        waiting: &mut VecDeque<Transfer>,
    ) -> Result<Segment, Error> {
        let len = memory.len();
        let segment_len = u32::try_from(len).map_err(|_| Error::RegionTooLong { len })?;
        if self.regions.len() + self.revoking.len() >= REGIONS_MAX {
            return Err(Error::TooManyRegions { max: REGIONS_MAX });
        }
        let has_windows = resources.qp.limits().has_windows;
        let pool = &resources.domain.pool;
        let dma = DmaBuffer::new(exposable(memory, pool, has_windows || pool.has_own_pages()));
        let addresses = dma.addresses();
        let pin = |access| {
            resources
                .pin(
                    &dma,
                    dma.addresses(),
                    access,
                    Some(&resources.exposure_reserve),
                )?
                .ok_or_else(|| MemlockBudget::of_process().shortage(2 * len))
        };
        let (key, registered) = if has_windows {
            let range = match resources.domain.block(&addresses) {
                Some(block) => RegisteredRange::new(&dma, dma.addresses(), block),
                None => pin(MrAccess::Windows)?,
            };
            let key = resources.qp.open_window(range)?;
            waiting.push_back(Transfer::Bind(key));
            (key, None)
        } else {
            let range = pin(MrAccess::Remote(&dma))?;
            (range.remote_key(), Some(range))
        };
        let region = Region {
            registered,
            dma,
            len,
        };
        self.regions.insert(key, region);
        Ok(Segment {
            key,
            len: segment_len,
            addr: addresses.start as u64,
        })
    }

    /// Starts a revocation. `resources` is `None` once the connection has ended, when every key is
    /// invalid already.
    pub(super) fn revoke(
        &mut self,
        id: u64,
        key: Key,
        resources: Option<&mut DeviceResources>,
        waiting: &mut VecDeque<Transfer>,
    ) {
        let mut region = self.regions.remove(&key);
        if let Some(region) = &mut region
            && region.registered.take().is_none()
            && resources.is_some_and(|resources| !resources.qp.close_window(key))
        {
            waiting.push_back(Transfer::Unbind(key));
        }
        self.revoking.push_back((id, region));
    }

    /// The oldest revocation, if its key no longer works.
    pub(super) fn revoked(&mut self) -> Option<Completion> {
        let is_free = |region: &Region| Arc::strong_count(&region.dma) == 1;
        let (id, region) = self
            .revoking
            .pop_front_if(|(_, region)| region.as_ref().is_none_or(is_free))?;
        let buffer = region.and_then(|Region { dma, len, .. }| {
            let mut buffer = Arc::into_inner(dma)?.into_buffer()?;
            buffer.truncate(len);
            Some(buffer)
        });
        Some(Completion::Revoked { id, buffer })
    }

    /// Drops the regions' own registrations, which invalidates their keys. Windows end with the
    /// queue pair.
    pub(super) fn deregister(&mut self) {
        for region in self.regions.values_mut() {
            region.registered = None;
        }
    }
}

/// `memory`, made fit to expose, or a copy of it that is.
fn exposable(memory: Memory, pool: &Pool, needs_pool: bool) -> Memory {
    let addresses = memory.as_ptr_range();
    let is_pooled = || {
        pool.extent_of(&(addresses.start.addr()..addresses.end.addr()))
            .is_some()
    };
    match memory {
        Memory::Writable(buffer) if buffer.is_empty() => Memory::Writable(pool.copy_from(&[0])),
        // A device does not say what the peer wrote, so clear the buffer: its old contents must not
        // pass for the peer's data.
        Memory::Writable(mut buffer) => {
            buffer.fill(0);
            Memory::Writable(buffer)
        }
        Memory::Readable(data) if data.is_empty() => {
            Memory::Readable(pool.copy_from(&[0]).freeze())
        }
        // Copy into the pool, whose blocks can back a window, and share no page with anything that
        // a forked child needs.
        Memory::Readable(data) if needs_pool && !is_pooled() => {
            Memory::Readable(pool.copy_from(&data).freeze())
        }
        memory => memory,
    }
}

const REGIONS_MAX: usize = 1 << 16;
