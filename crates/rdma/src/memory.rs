//! The regions that one connection's peer may reach, and the checks on each access.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use bytes::Bytes;
use flitfs_runtime::Buffer;

use crate::error::{Error, Status};
use crate::random;
use crate::work::{Atomic, Key, Memory, Segment};

/// Exposed regions by key. The table owns their memory, so a revoked region cannot be touched.
#[derive(Default)]
pub(crate) struct MemoryTable {
    regions: BTreeMap<Key, Region>,
}

struct Region {
    memory: Memory,
    invalidated: bool,
    /// Where the peer's furthest write ended. The bytes beyond that are left over from the buffer's
    /// last user.
    written: usize,
}

impl MemoryTable {
    pub(crate) fn expose(&mut self, memory: Memory) -> Result<Segment, Error> {
        let len = memory.size();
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
                    written: 0,
                });
                return Ok(Segment {
                    key,
                    len,
                    addr: BASE_ADDR,
                });
            }
        }
    }

    /// Forgets a region, and gives its memory back if it was writable, cut to the part that the
    /// peer wrote.
    pub(crate) fn revoke(&mut self, key: Key) -> Option<Buffer> {
        let region = self.regions.remove(&key)?;
        match region.memory {
            Memory::Readable(_) => None,
            Memory::Writable(mut buffer) => {
                buffer.truncate(region.written);
                Some(buffer)
            }
            Memory::Deferred(pool, _) => Some(pool.take(0)),
            Memory::Atomic(buffer) => Some(buffer),
        }
    }

    /// Ends the peer's access, for its Send with Invalidate. Fails if the key is not valid.
    pub(crate) fn invalidate(&mut self, key: Key) -> Result<(), AccessViolation> {
        let region = self.regions.get_mut(&key).filter(|r| !r.invalidated);
        region.ok_or(AccessViolation::Key)?.invalidated = true;
        Ok(())
    }

    /// The bytes of `segment`, if the peer may read them all. An empty access needs no key.
    pub(crate) fn readable(&self, segment: Segment) -> Result<Bytes, AccessViolation> {
        if segment.len == 0 {
            return Ok(Bytes::new());
        }
        let region = self.regions.get(&segment.key).filter(|r| !r.invalidated);
        match &region.ok_or(AccessViolation::Key)?.memory {
            Memory::Readable(data) => Ok(data.slice(range(segment, data.len())?)),
            Memory::Writable(_) | Memory::Deferred(..) | Memory::Atomic(_) => {
                Err(AccessViolation::Rights)
            }
        }
    }

    /// Puts `data` at the start of `segment`, if the peer may write the whole segment. `data` must
    /// fit in it. An empty access needs no key.
    pub(crate) fn write(&mut self, segment: Segment, data: &[u8]) -> Result<(), AccessViolation> {
        if segment.len == 0 {
            return Ok(());
        }
        self.place(segment, data, |region| !region.invalidated)
    }

    /// Checks that the peer may write all of `segment`, whose data comes later.
    pub(crate) fn check_write(&self, segment: Segment) -> Result<(), AccessViolation> {
        let region = self.regions.get(&segment.key).filter(|r| !r.invalidated);
        match &region.ok_or(AccessViolation::Key)?.memory {
            memory @ (Memory::Writable(_) | Memory::Deferred(..)) => {
                range(segment, memory.size()).map(drop)
            }
            Memory::Readable(_) | Memory::Atomic(_) => Err(AccessViolation::Rights),
        }
    }

    /// Like `write`, for part of a segment that passed `check_write`. A key that the peer has
    /// invalidated since then still works, because the invalidation came in a later request. A
    /// revoked key does not.
    pub(crate) fn write_checked(
        &mut self,
        segment: Segment,
        data: &[u8],
    ) -> Result<(), AccessViolation> {
        self.place(segment, data, |_| true)
    }

    fn place(
        &mut self,
        segment: Segment,
        data: &[u8],
        is_open: impl Fn(&Region) -> bool,
    ) -> Result<(), AccessViolation> {
        let region = self.regions.get_mut(&segment.key);
        let region = region.filter(|r| is_open(r)).ok_or(AccessViolation::Key)?;
        region.memory.allocate();
        let Memory::Writable(buffer) = &mut region.memory else {
            return Err(AccessViolation::Rights);
        };
        let start = range(segment, buffer.len())?.start;
        if start > region.written {
            buffer[region.written..start].fill(0);
        }
        buffer[start..][..data.len()].copy_from_slice(data);
        region.written = region.written.max(start + data.len());
        Ok(())
    }

    /// Applies `atomic` to the number at `addr`, and returns the number's previous value.
    pub(crate) fn apply(
        &mut self,
        key: Key,
        addr: u64,
        atomic: Atomic,
    ) -> Result<u64, AccessViolation> {
        let region = self.regions.get_mut(&key).filter(|r| !r.invalidated);
        let Memory::Atomic(buffer) = &mut region.ok_or(AccessViolation::Key)?.memory else {
            return Err(AccessViolation::Rights);
        };
        let len = Atomic::BYTES;
        let start = range(Segment { key, len, addr }, buffer.len())?.start;
        let number = buffer[start..]
            .first_chunk_mut()
            .ok_or(AccessViolation::Bounds)?;
        let original = u64::from_ne_bytes(*number);
        *number = atomic.apply(original).to_ne_bytes();
        Ok(original)
    }
}

/// What is wrong with an access.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum AccessViolation {
    Key,
    Bounds,
    Rights,
}

impl From<AccessViolation> for Status {
    fn from(_: AccessViolation) -> Self {
        Self::LocalAccess
    }
}

fn range(segment: Segment, region_bytes: usize) -> Result<Range<usize>, AccessViolation> {
    let start = segment
        .addr
        .checked_sub(BASE_ADDR)
        .ok_or(AccessViolation::Bounds)?;
    match start.checked_add(segment.len.into()) {
        Some(end) if end <= region_bytes as u64 => Ok(start as usize..end as usize),
        _ => Err(AccessViolation::Bounds),
    }
}

/// Where every region starts, as the peer sees it. Our real addresses are never revealed.
const BASE_ADDR: u64 = 1 << 32;
const REGIONS_MAX: usize = 1 << 16;

#[cfg(test)]
mod tests {
    use flitfs_runtime::Pool;

    use super::*;

    /// What is left of a used buffer after `writes`, each the first packet of a longer Write.
    fn revoked_after(writes: &[(u32, &[u8])]) -> Vec<u8> {
        let mut table = MemoryTable::default();
        let used = Pool::default().copy_from(b"old secrets");
        let region = table.expose(Memory::Writable(used)).unwrap();
        for &(offset, data) in writes {
            table.write(region.skip(offset), data).unwrap();
        }
        table.revoke(region.key).unwrap().to_vec()
    }

    #[test]
    fn a_deferred_region_takes_the_most_recently_freed_buffer_at_its_first_write() {
        let mut table = MemoryTable::default();
        let pool = Pool::default();
        let regions = [(); 3].map(|()| table.expose(Memory::Deferred(pool.clone(), 9000)).unwrap());
        let [first, second] = [regions[0], regions[1]].map(|region| {
            table.write(region, b"data").unwrap();
            let buffer = table.revoke(region.key).unwrap();
            assert_eq!(&*buffer, b"data");
            buffer.as_ptr()
        });
        assert_eq!(first, second);
        let beyond = Segment {
            len: 9001,
            ..regions[2]
        };
        assert_eq!(table.check_write(regions[2]), Ok(()));
        assert_eq!(table.check_write(beyond), Err(AccessViolation::Bounds));
        assert!(table.revoke(regions[2].key).unwrap().is_empty());
    }

    #[test]
    fn a_revoked_region_holds_nothing_but_what_the_peer_wrote() {
        assert_eq!(revoked_after(&[]), b"");
        assert_eq!(revoked_after(&[(0, b"ab"), (2, b"c")]), b"abc");
        assert_eq!(revoked_after(&[(0, b"a"), (3, b"b")]), b"a\0\0b");
        assert_eq!(revoked_after(&[(3, b"b"), (1, b"a")]), b"\0a\0b");
    }
}
