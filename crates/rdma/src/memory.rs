//! The regions that one connection's peer may reach, and the checks on each access.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use bytes::Bytes;

use crate::error::{Error, Status};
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
    pub(crate) fn invalidate(&mut self, key: Key) -> Result<(), Denied> {
        let region = self.regions.get_mut(&key).filter(|r| !r.invalidated);
        region.ok_or(Denied::Key)?.invalidated = true;
        Ok(())
    }

    /// The bytes of `segment`, if the peer may read them all. An empty access needs no key.
    pub(crate) fn readable(&self, segment: Segment) -> Result<Bytes, Denied> {
        if segment.len == 0 {
            return Ok(Bytes::new());
        }
        let region = self.regions.get(&segment.key).filter(|r| !r.invalidated);
        match &region.ok_or(Denied::Key)?.memory {
            Memory::Readable(data) => Ok(data.slice(range(segment, data.len())?)),
            Memory::Writable(_) => Err(Denied::Rights),
        }
    }

    /// The bytes of `segment`, if the peer may write them all. An empty access needs no key.
    pub(crate) fn writable(&mut self, segment: Segment) -> Result<&mut [u8], Denied> {
        if segment.len == 0 {
            return Ok(&mut []);
        }
        let region = self
            .regions
            .get_mut(&segment.key)
            .filter(|r| !r.invalidated);
        match &mut region.ok_or(Denied::Key)?.memory {
            Memory::Writable(buffer) => {
                range(segment, buffer.len()).map(|range| &mut buffer[range])
            }
            Memory::Readable(_) => Err(Denied::Rights),
        }
    }
}

/// What is wrong with an access.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Denied {
    Key,
    Bounds,
    Rights,
}

impl From<Denied> for Status {
    fn from(_: Denied) -> Self {
        Self::LocalAccess
    }
}

fn range(segment: Segment, region_bytes: usize) -> Result<Range<usize>, Denied> {
    let start = segment.addr.checked_sub(BASE_ADDR).ok_or(Denied::Bounds)?;
    match start.checked_add(segment.len.into()) {
        Some(end) if end <= region_bytes as u64 => Ok(start as usize..end as usize),
        _ => Err(Denied::Bounds),
    }
}

/// Where every region starts, as the peer sees it. Our real addresses are none of its business.
const BASE_ADDR: u64 = 1 << 32;
const REGIONS_MAX: usize = 1 << 16;
