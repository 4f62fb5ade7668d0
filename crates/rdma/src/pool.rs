//! Reusable buffers for bulk data.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fmt, mem};

use bytes::Bytes;

/// A source of [`Buffer`]s. Clones share their idle memory, which is bounded.
///
/// The buffer dropped last is handed out first, while the processor's cache still holds it.
#[derive(Clone, Default)]
pub struct Pool {
    idle: Arc<[Mutex<Vec<Vec<u8>>>; CLASSES.len()]>,
}

impl Pool {
    /// A buffer of `len` bytes, page-aligned if it is a page or longer.
    ///
    /// It is not cleared: it holds zeros, or what an earlier user of this pool left in it.
    pub fn take(&self, len: usize) -> Buffer {
        let class = CLASSES.iter().position(|class| len <= class.bytes);
        let capacity = class.map_or(len, |class| CLASSES[class].bytes);
        let align = if capacity < PAGE_BYTES { 1 } else { PAGE_BYTES };
        let block = class
            .and_then(|class| self.idle(class).pop())
            .unwrap_or_else(|| vec![0; capacity.saturating_add(align - 1)]);
        Buffer {
            start: block.as_ptr().addr().wrapping_neg() % align,
            len,
            block,
            home: class.map(|class| (self.clone(), class)),
        }
    }

    /// A buffer that holds a copy of `data`.
    pub fn copy_from(&self, data: &[u8]) -> Buffer {
        let mut buffer = self.take(data.len());
        buffer.copy_from_slice(data);
        buffer
    }

    fn idle(&self, class: usize) -> MutexGuard<'_, Vec<Vec<u8>>> {
        crate::lock(&self.idle[class])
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
    start: usize,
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
        &self.block[self.start..][..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.block[self.start..][..self.len]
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
            if idle.len() < CLASSES[*class].idle_max {
                idle.push(mem::take(&mut self.block));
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
    fn a_frozen_buffer_returns_with_its_last_clone() {
        let pool = Pool::default();
        let bytes = pool.copy_from(b"first").freeze();
        let (address, clone) = (bytes.as_ptr(), bytes.slice(1..));
        drop(bytes);
        let other = pool.take(5);
        assert_ne!(other.as_ptr(), address);
        drop(clone);
        assert_eq!(pool.take(5).as_ptr(), address);
    }

    #[test]
    fn truncating_never_lengthens() {
        let mut buffer = Pool::default().copy_from(b"abc");
        buffer.truncate(2);
        buffer.truncate(3);
        assert_eq!(*buffer, *b"ab");
    }

    #[test]
    fn idle_memory_is_bounded() {
        let pool = Pool::default();
        drop((0..1000).map(|_| pool.take(1)).collect::<Vec<_>>());
        assert_eq!(pool.idle(0).len(), CLASSES[0].idle_max);
    }
}
