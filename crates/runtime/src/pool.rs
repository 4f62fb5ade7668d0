//! Reusable buffers for bulk data.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::{fmt, mem};

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};

/// A source of [`Buffer`]s. Clones share their idle memory, which is bounded.
///
/// The buffer dropped last is handed out first, while the processor's cache still holds it. An RDMA
/// device registers a buffer's memory once, however often it is handed out, and needs no copy of
/// bytes that lie in it.
#[derive(Clone, Default)]
pub struct Pool(Arc<Blocks>);

#[derive(Default)]
struct Blocks {
    idle: [Mutex<Vec<Vec<u8>>>; CLASSES.len()],
    /// Every block of a size class, idle or in use, by the address where its buffers start.
    extents: Mutex<BTreeMap<usize, Extent>>,
    has_own_pages: bool,
    /// Where long buffers come from, if not from here.
    parent: Option<Pool>,
}

impl Pool {
    /// A pool for a process in which registered memory is marked `MADV_DONTFORK`, so that forked
    /// children lack those pages.
    ///
    /// A child would crash on anything else that lay in such a page. So each buffer has its pages
    /// to itself, and a block, which may stay registered while idle, is freed only with the pool.
    pub fn with_own_pages() -> Self {
        Self(Arc::new(Blocks {
            has_own_pages: true,
            ..Blocks::default()
        }))
    }

    /// A pool for one of several event loops. Short buffers are its own, so that the loops seldom
    /// contend for a lock. Long buffers come from `self`, so that idle memory does not grow with
    /// the loops.
    pub fn child(&self) -> Self {
        Self(Arc::new(Blocks {
            parent: Some(self.clone()),
            ..Blocks::default()
        }))
    }

    /// Whether the pool was made by [`Self::with_own_pages`].
    pub fn has_own_pages(&self) -> bool {
        self.0.has_own_pages
    }

    /// A buffer of `len` bytes, page-aligned if it is a page or longer.
    ///
    /// It is not cleared: it holds zeros, or what an earlier user of this pool left in it.
    pub fn take(&self, len: usize) -> Buffer {
        if let Some(parent) = &self.0.parent
            && len > SHORT_BYTES_MAX
        {
            return parent.take(len);
        }
        let class = CLASSES.iter().position(|class| len <= class.bytes);
        let capacity = Self::capacity_for(len);
        let (align, spare) = if self.0.has_own_pages {
            let page = rustix::param::page_size();
            (page, page - 1 + capacity.wrapping_neg() % page)
        } else if capacity >= PAGE_BYTES {
            (PAGE_BYTES, PAGE_BYTES - 1)
        } else {
            (1, 0)
        };
        let idle = class.and_then(|class| self.idle(class).pop());
        let is_new = idle.is_none();
        let block = idle.unwrap_or_else(|| vec![0; capacity.saturating_add(spare)]);
        let start = block.as_ptr().addr().wrapping_neg() % align;
        if is_new && class.is_some() {
            let extent = Extent::new(block.as_ptr().addr() + start, capacity);
            self.0.extents.lock().insert(extent.start, extent);
        }
        Buffer {
            start,
            skipped: 0,
            len,
            block,
            home: class.map(|class| (self.clone(), class)),
        }
    }

    /// How much memory a buffer of `len` bytes takes.
    pub fn capacity_for(len: usize) -> usize {
        let class = CLASSES.iter().find(|class| len <= class.bytes);
        class.map_or(len, |class| class.bytes)
    }

    /// Like [`take`](Self::take), but a long buffer is placed so that the byte at `offset` starts a
    /// page. Only an RDMA Read to whole pages can become TID RDMA.
    pub fn take_aligned_at(&self, len: usize, offset: usize) -> Buffer {
        let skipped = match len {
            ..ALIGNED_BYTES_MIN => 0,
            _ => offset.wrapping_neg() % PAGE_BYTES,
        };
        let mut buffer = self.take(len.saturating_add(skipped));
        buffer.skipped = skipped;
        buffer.len = len;
        buffer
    }

    /// A buffer that holds a copy of `data`.
    pub fn copy_from(&self, data: &[u8]) -> Buffer {
        let mut buffer = self.take(data.len());
        buffer.copy_from_slice(data);
        buffer
    }

    /// The block that `addresses` lie in, if they lie in one of this pool's.
    pub fn extent_of(&self, addresses: &Range<usize>) -> Option<Extent> {
        let extents = self.0.extents.lock();
        let (_, extent) = extents.range(..=addresses.start).next_back()?;
        (addresses.end <= extent.addresses().end).then_some(*extent)
    }

    /// Whether both are clones of one pool.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// A reference that does not keep the pool alive.
    pub fn downgrade(&self) -> WeakPool {
        WeakPool(Arc::downgrade(&self.0))
    }

    fn idle(&self, class: usize) -> MutexGuard<'_, Vec<Vec<u8>>> {
        self.0.idle[class].lock()
    }
}

/// A reference that does not keep a [`Pool`] alive.
pub struct WeakPool(Weak<Blocks>);

impl WeakPool {
    /// The pool, if it is still in use.
    pub fn upgrade(&self) -> Option<Pool> {
        self.0.upgrade().map(Pool)
    }
}

/// The identity of one block of a pool.
///
/// A later block at the same address compares unequal: it may be on other physical pages, so this
/// block's registration is not valid for it.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Extent {
    serial: u64,
    start: usize,
    len: usize,
}

impl Extent {
    fn new(start: usize, len: usize) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        Self { serial, start, len }
    }

    /// Where the block's buffers lie.
    pub fn addresses(&self) -> Range<usize> {
        self.start..self.start + self.len
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").finish_non_exhaustive()
    }
}

/// Bytes that return to their [`Pool`] when dropped.
pub struct Buffer {
    block: Vec<u8>,
    /// The offset in `block` of its aligned part.
    start: usize,
    /// The offset of the buffer in that aligned part.
    skipped: usize,
    len: usize,
    /// The pool and size class; none for a buffer too long to keep.
    home: Option<(Pool, usize)>,
}

impl Buffer {
    /// Shortens the buffer to `len` bytes, if it is longer.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Makes the buffer shareable, without a copy. It returns to the pool with its last clone.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.block[self.start + self.skipped..][..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.block[self.start + self.skipped..][..self.len]
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some((pool, class)) = &self.home {
            let mut idle = pool.idle(*class);
            if idle.len() < CLASSES[*class].idle_max || pool.0.has_own_pages {
                idle.push(mem::take(&mut self.block));
            } else {
                pool.0
                    .extents
                    .lock()
                    .remove(&(self.block.as_ptr().addr() + self.start));
            }
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len)
    }
}

struct Class {
    bytes: usize,
    idle_max: usize,
}

const KIB: usize = 1024;
const PAGE_BYTES: usize = 4 * KIB;
/// The longest buffer that a child pool keeps to itself. The size classes up to this length keep at
/// most 3 MiB idle.
const SHORT_BYTES_MAX: usize = 8 * KIB;
/// The shortest buffer that [`Pool::take_aligned_at`] aligns. From this length up, the size classes
/// have room for the part of a page that is skipped.
const ALIGNED_BYTES_MIN: usize = 16 * KIB;

/// The large classes are a power of two of data and 16 KiB for the headers around it. A pool
/// keeps at most 49 MiB idle, two thirds of it for 32 transfers of 1 MiB in flight.
#[rustfmt::skip]
const CLASSES: [Class; 7] = [
    Class { bytes: 512, idle_max: 512 },
    Class { bytes: 2 * KIB, idle_max: 256 },
    Class { bytes: 8 * KIB, idle_max: 256 },
    Class { bytes: (16 + 16) * KIB, idle_max: 64 },
    Class { bytes: (128 + 16) * KIB, idle_max: 32 },
    Class { bytes: (256 + 16) * KIB, idle_max: 16 },
    Class { bytes: (1024 + 16) * KIB, idle_max: 32 },
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_have_the_length_asked_for_and_large_ones_are_page_aligned() {
        let pool = Pool::default();
        for len in [0, 1, 512, 513, 4096, 70_001, 1040 * KIB, 1040 * KIB + 1] {
            let buffer = pool.take(len);
            assert_eq!(buffer.len(), len);
            assert!(len < PAGE_BYTES || buffer.as_ptr().addr().is_multiple_of(PAGE_BYTES));
        }
    }

    #[test]
    fn a_long_buffer_can_have_any_offset_on_a_page_and_stays_in_its_class() {
        let pool = Pool::default();
        for offset in [0, 4, 148, 4096, 5000] {
            let buffer = pool.take_aligned_at(offset + 1024 * KIB, offset);
            assert_eq!(buffer[offset..].len(), 1024 * KIB);
            assert!(buffer[offset..].as_ptr().addr().is_multiple_of(PAGE_BYTES));
        }
        assert_eq!(pool.0.extents.lock().len(), 1);
    }

    #[test]
    fn a_frozen_buffer_returns_with_its_last_clone() {
        let pool = Pool::default();
        let bytes = pool.copy_from(b"first").freeze();
        let address = bytes.as_ptr();
        let clone = bytes.slice(1..);
        drop(bytes);
        let other = pool.take(5);
        assert_ne!(other.as_ptr(), address);
        drop(clone);
        assert_eq!(pool.take(5).as_ptr(), address);
    }

    #[test]
    fn child_pools_share_only_their_long_buffers() {
        let parent = Pool::default();
        let one = parent.child();
        let other = parent.child();
        for (len, is_shared) in [(SHORT_BYTES_MAX, false), (SHORT_BYTES_MAX + 1, true)] {
            let address = one.take(len).as_ptr();
            assert_eq!(other.take(len).as_ptr() == address, is_shared);
        }
    }

    #[test]
    fn truncating_a_buffer_never_lengthens_it() {
        let mut buffer = Pool::default().copy_from(b"abc");
        buffer.truncate(2);
        buffer.truncate(3);
        assert_eq!(*buffer, *b"ab");
    }

    #[test]
    fn a_pools_idle_memory_is_bounded() {
        let pool = Pool::default();
        drop((0..1000).map(|_| pool.take(1)).collect::<Vec<_>>());
        assert_eq!(pool.idle(0).len(), CLASSES[0].idle_max);
        assert_eq!(pool.0.extents.lock().len(), CLASSES[0].idle_max);
    }

    fn addresses(bytes: &[u8]) -> Range<usize> {
        bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len()
    }

    #[test]
    fn a_pool_with_its_own_pages_shares_none_with_the_allocator() {
        let pool = Pool::with_own_pages();
        let page = rustix::param::page_size();
        for len in [1, 513, 4097, 70_001, 1040 * KIB + 1] {
            let buffer = pool.take(len);
            let used = addresses(&buffer);
            let owned = addresses(&buffer.block);
            assert!(used.start.is_multiple_of(page));
            assert!(used.end.next_multiple_of(page) <= owned.end);
        }
        drop((0..1000).map(|_| pool.take(1)).collect::<Vec<_>>());
        assert_eq!(pool.idle(0).len(), 1000);
    }

    #[test]
    fn a_block_is_recognised_by_any_part_of_it_for_as_long_as_the_pool_keeps_it() {
        let pool = Pool::default();
        let len = CLASSES[3].bytes;
        let buffer = pool.take(len);
        let whole = addresses(&buffer);
        let extent = pool.extent_of(&whole).unwrap();
        assert_eq!(pool.extent_of(&addresses(&buffer[9..99])), Some(extent));
        assert_eq!(pool.extent_of(&(whole.start..whole.end + 1)), None);
        assert_eq!(pool.extent_of(&addresses(b"foreign")), None);
        assert_eq!(Pool::default().extent_of(&whole), None);

        drop(buffer);
        let buffer = pool.take(len);
        assert_eq!(pool.extent_of(&addresses(&buffer)), Some(extent));
        drop(Vec::from_iter(
            (0..CLASSES[3].idle_max).map(|_| pool.take(len)),
        ));
        drop(buffer);
        assert_eq!(pool.extent_of(&whole), None);
    }
}
