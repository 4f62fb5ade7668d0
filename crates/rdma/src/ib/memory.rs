//! The regions that one connection's peer may reach, and the checks on each access.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use bytes::Bytes;

use crate::error::Error;
use crate::pool::Buffer;
use crate::random;
use crate::work::{Key, Memory, Segment};

/// Exposed regions by key. The table owns their memory, so a revoked region cannot be touched.
#[derive(Default)]
pub(crate) struct MemoryTable {
    regions: BTreeMap<Key, Region>,
}

struct Region {
    memory: Memory,
    invalidated: bool,
}

impl MemoryTable {
    pub(crate) fn expose(&mut self, memory: Memory) -> Result<Segment, Error> {
        let len = memory.len();
        let len = u32::try_from(len).map_err(|_| Error::RegionTooLong { len })?;
        if self.regions.len() >= REGIONS_MAX {
            return Err(Error::TooManyRegions { max: REGIONS_MAX });
        }
        loop {
            // Linux reads a key of 0 as "none" when it picks one to invalidate.
            let key = Key(random::u32().max(1));
            if let Entry::Vacant(entry) = self.regions.entry(key) {
                entry.insert(Region {
                    memory,
                    invalidated: false,
                });
                return Ok(Segment {
                    key,
                    len,
                    addr: BASE_ADDR,
                });
            }
        }
    }

    /// Forgets a region, and gives its memory back if it was writable.
    pub(crate) fn revoke(&mut self, key: Key) -> Option<Buffer> {
        match self.regions.remove(&key)?.memory {
            Memory::Writable(buffer) => Some(buffer),
            Memory::Readable(_) => None,
        }
    }

    /// Ends the peer's access at its own wish. Fails if it had none.
    pub(crate) fn invalidate(&mut self, key: Key) -> Option<()> {
        let region = self.regions.get_mut(&key).filter(|r| !r.invalidated)?;
        region.invalidated = true;
        Some(())
    }

    /// The bytes of `segment`, if the peer may read them all. An empty access needs no key.
    pub(crate) fn readable(&self, segment: Segment) -> Option<Bytes> {
        match self.regions.get(&segment.key) {
            _ if segment.len == 0 => Some(Bytes::new()),
            Some(Region {
                memory: Memory::Readable(data),
                invalidated: false,
            }) => range(segment)
                .filter(|range| range.end <= data.len())
                .map(|range| data.slice(range)),
            _ => None,
        }
    }

    /// The bytes of `segment`, if the peer may write them all. An empty access needs no key.
    pub(crate) fn writable(&mut self, segment: Segment) -> Option<&mut [u8]> {
        match self.regions.get_mut(&segment.key) {
            _ if segment.len == 0 => Some(&mut []),
            Some(Region {
                memory: Memory::Writable(buffer),
                invalidated: false,
            }) => buffer.get_mut(range(segment)?),
            _ => None,
        }
    }
}

fn range(segment: Segment) -> Option<Range<usize>> {
    let start = usize::try_from(segment.addr.checked_sub(BASE_ADDR)?).ok()?;
    Some(start..start.checked_add(segment.len as usize)?)
}

/// Where every region starts, as the peer sees it. Our real addresses are none of its business.
const BASE_ADDR: u64 = 1 << 32;
const REGIONS_MAX: usize = 1 << 16;
