//! Cuts the received byte stream into FPDUs.
//!
//! Bytes are never moved: a read fills the buffer up to a batch, and beyond that only to the end of
//! the current FPDU. When nothing is left over the buffer returns to its pool, so an idle
//! connection holds none.

use flitfs_runtime::{Buffer, Pool};

use super::fpdu;

#[derive(Default)]
pub(super) struct Deframer {
    buffer: Option<Buffer>,
    /// The bytes from `start` to `end` are yet to be taken.
    start: usize,
    end: usize,
}

impl Deframer {
    /// Where to read to. There is room only once every whole FPDU has been taken.
    pub(super) fn room(&mut self, pool: &Pool) -> &mut [u8] {
        let buffer = self
            .buffer
            .get_or_insert_with(|| pool.take(BATCH_BYTES + fpdu::BYTES_MAX));
        let fpdu_end = self.start + fpdu::len(&buffer[self.start..self.end]);
        &mut buffer[self.end..fpdu_end.max(BATCH_BYTES).max(self.end)]
    }

    pub(super) fn fill(&mut self, len: usize) {
        self.end += len;
    }

    pub(super) fn is_empty(&self) -> bool {
        self.start == self.end
    }

    /// The next FPDU, if it is whole.
    pub(super) fn peek(&self) -> Option<&[u8]> {
        let bytes = &self.buffer.as_ref()?[self.start..self.end];
        bytes.get(..fpdu::len(bytes))
    }

    /// Takes `len` bytes, which may be none, and lets the buffer go if that leaves it empty.
    pub(super) fn consume(&mut self, len: usize) {
        self.start += len;
        if self.start == self.end {
            *self = Self::default();
        }
    }
}

/// With the longest FPDU after it, this fills one of the pool's classes.
const BATCH_BYTES: usize = 200 * 1024;
