//! Puts a Call together again from its inline bytes and Read chunks (RFC 8166 §3.4.5).
//!
//! The result is one flat XDR stream, so the decoder never learns that there were chunks. The
//! *base* is the stream with its chunks cut out: the inline bytes, or else the position-zero chunk.
//! Each other chunk goes in at its position and is rounded up with zeros, which gives the same
//! stream whether or not the requester included the padding.
//!
//! The Read list is checked first, as a [`ReadPlan`], which takes no buffer.

use std::ops::Range;

use bytes::Bytes;
use flitfs_rdma::Segment;
use flitfs_runtime::{Buffer, Pool};
use flitfs_xdr::{padded, padding};

use super::header::ReadSegment;
use crate::MESSAGE_BYTES_MAX;
use crate::error::RdmaErrorCode;
use crate::transport::HEAD_BYTES;

/// A Read list that has been validated.
#[derive(Debug)]
pub(super) struct ReadPlan {
    /// The start of the base: all of it if it came inline, and otherwise the part that has been
    /// read.
    known: Bytes,
    /// The Read list, sorted by position.
    list: Vec<ReadSegment>,
    base_bytes: usize,
    call_bytes: usize,
}

impl ReadPlan {
    /// `inline` is `None` for a Call whose base is in a position-zero chunk.
    pub(super) fn new(
        inline: Option<Bytes>,
        mut list: Vec<ReadSegment>,
    ) -> Result<Self, RdmaErrorCode> {
        // The sort is stable, so the segments of each chunk stay in order.
        list.sort_by_key(|read| read.position);
        let (zero, placed) = split(&list);
        let base_bytes = match &inline {
            Some(bytes) if zero.is_empty() => bytes.len(),
            None if !zero.is_empty() => chunk_bytes(zero),
            _ => return Err(RdmaErrorCode::Chunk),
        };
        let mut at = 0;
        let mut base_left = base_bytes;
        for chunk in chunks(placed) {
            let position = chunk[0].position as usize;
            let is_valid = |&gap: &usize| position.is_multiple_of(4) && gap <= base_left;
            let gap = position.checked_sub(at).filter(is_valid);
            base_left -= gap.ok_or(RdmaErrorCode::Chunk)?;
            at = position + padded(chunk_bytes(chunk));
        }
        let call_bytes = at + base_left;
        if call_bytes > MESSAGE_BYTES_MAX {
            return Err(RdmaErrorCode::Chunk);
        }
        Ok(Self {
            known: inline.unwrap_or_default(),
            list,
            base_bytes,
            call_bytes,
        })
    }

    /// The memory that [`Self::assemble`] takes from the pool, including up to a page that is
    /// skipped for alignment.
    pub(super) fn buffer_bytes(&self) -> usize {
        self.call_bytes + PAGE_BYTES
    }

    /// The start of the Call, as far as it is known and comes before the first chunk.
    pub(super) fn head(&self) -> Bytes {
        let len = self.bulk_position().unwrap_or(usize::MAX);
        self.known.slice(..len.min(self.known.len()))
    }

    /// The RDMA Reads that fetch the Call's head, if the head lies in a position-zero chunk.
    pub(super) fn assemble_head(&self, pool: &Pool) -> Option<Assembly> {
        let len = self.base_bytes.min(HEAD_BYTES);
        (self.known.len() < len).then(|| {
            let mut assembly = Assembly::new(pool.take(len));
            assembly.pull(0, split(&self.list).0, 0..len);
            assembly
        })
    }

    /// Stores the head that [`Self::assemble_head`] fetched. The head is not read again, since the
    /// peer could have changed it.
    pub(super) fn set_head(&mut self, head: Bytes) {
        self.known = head;
    }

    pub(super) fn assemble(self, pool: &Pool) -> Assembly {
        let buffer = pool.take_aligned_at(self.call_bytes, self.bulk_position().unwrap_or(0));
        let mut assembly = Assembly::new(buffer);
        let (zero, placed) = split(&self.list);
        let mut at = 0;
        let mut base_used = 0;
        for chunk in chunks(placed) {
            let position = chunk[0].position as usize;
            let len = chunk_bytes(chunk);
            let gap = position - at;
            assembly.place_base(at, &self.known, zero, base_used..base_used + gap);
            assembly.pull(position, chunk, 0..len);
            at = position + padded(len);
            base_used += gap;
            assembly.buffer[position + len..at].copy_from_slice(padding(len));
        }
        assembly.place_base(at, &self.known, zero, base_used..self.base_bytes);
        assembly
    }

    fn bulk_position(&self) -> Option<usize> {
        let (_, placed) = split(&self.list);
        placed.first().map(|read| read.position as usize)
    }
}

/// A Call with its local bytes in place, and the RDMA Reads that will complete it.
pub(super) struct Assembly {
    pub(super) buffer: Buffer,
    pub(super) reads: Vec<(usize, Segment)>,
}

impl Assembly {
    fn new(buffer: Buffer) -> Self {
        Self {
            buffer,
            reads: Vec::new(),
        }
    }

    /// Puts `range` of the base at offset `at`. It copies what `known` holds, and plans to read the
    /// rest from the position-zero chunk `zero`.
    fn place_base(&mut self, at: usize, known: &[u8], zero: &[ReadSegment], range: Range<usize>) {
        let local = &known[range.start.min(known.len())..range.end.min(known.len())];
        self.buffer[at..][..local.len()].copy_from_slice(local);
        self.pull(at + local.len(), zero, range.start + local.len()..range.end);
    }

    /// Plans to read `range` of `chunk` to `at`.
    fn pull(&mut self, at: usize, chunk: &[ReadSegment], range: Range<usize>) {
        let mut start = 0;
        for ReadSegment { segment, .. } in chunk {
            let end = start + segment.len as usize;
            let from = range.start.max(start);
            let to = range.end.min(end);
            if from < to {
                let addr = segment.addr.wrapping_add((from - start) as u64);
                let part = Segment {
                    addr,
                    len: (to - from) as u32,
                    ..*segment
                };
                self.reads.push((at + from - range.start, part));
            }
            start = end;
        }
    }
}

/// The position-zero chunk of a sorted list, and the rest.
fn split(list: &[ReadSegment]) -> (&[ReadSegment], &[ReadSegment]) {
    list.split_at(list.partition_point(|read| read.position == 0))
}

fn chunks(list: &[ReadSegment]) -> impl Iterator<Item = &[ReadSegment]> {
    list.chunk_by(|a, b| a.position == b.position)
}

fn chunk_bytes(chunk: &[ReadSegment]) -> usize {
    chunk.iter().map(|read| read.segment.len as usize).sum()
}

const PAGE_BYTES: usize = 4096;
