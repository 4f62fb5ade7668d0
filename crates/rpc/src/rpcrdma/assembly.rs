//! Puts a Call together again from its inline bytes and Read chunks (RFC 8166 §3.4.5).
//!
//! The result is one flat XDR stream, so the decoder never learns that there were chunks. The
//! *base* is the stream with its chunks cut out: the inline bytes, or else the position-zero chunk.
//! Each other chunk goes in at its position and is rounded up with zeros, which gives the same
//! stream whether or not the requester included the padding.

use std::ops::Range;

use flitfs_rdma::{Buffer, Pool, Segment};
use flitfs_xdr::{padded, padding};

use super::header::{Complaint, ReadSegment};
use crate::MESSAGE_BYTES_MAX;

/// Where the base of a Call is.
#[derive(Clone, Copy)]
pub(super) enum Base<'a> {
    Inline(&'a [u8]),
    PositionZero,
}

/// A Call with its local bytes in place, and the RDMA Reads that will complete it.
pub(super) struct Assembly {
    pub(super) buffer: Buffer,
    pub(super) reads: Vec<(usize, Segment)>,
}

impl Assembly {
    pub(super) fn plan(
        base: Base<'_>,
        mut list: Vec<ReadSegment>,
        pool: &Pool,
    ) -> Result<Self, Complaint> {
        // The sort is stable, so the segments of each chunk stay in order.
        list.sort_by_key(|read| read.position);
        let (zero, placed) = list.split_at(list.partition_point(|read| read.position == 0));
        let base_bytes = match base {
            Base::Inline(bytes) if zero.is_empty() => bytes.len(),
            Base::PositionZero if !zero.is_empty() => chunk_bytes(zero),
            _ => return Err(Complaint::Chunk),
        };
        let chunks = placed.chunk_by(|a, b| a.position == b.position);
        let call_bytes = base_bytes
            + chunks
                .clone()
                .map(|chunk| padded(chunk_bytes(chunk)))
                .sum::<usize>();
        if call_bytes > MESSAGE_BYTES_MAX {
            return Err(Complaint::Chunk);
        }

        let bulk_position = placed.first().map_or(0, |read| read.position as usize);
        let mut assembly = Self {
            buffer: pool.take_aligned_at(call_bytes, bulk_position),
            reads: Vec::new(),
        };
        let (mut at, mut base_used) = (0, 0);
        for chunk in chunks {
            let (position, len) = (chunk[0].position as usize, chunk_bytes(chunk));
            let gap = (position.checked_sub(at))
                .filter(|gap| position.is_multiple_of(4) && base_used + gap <= base_bytes)
                .ok_or(Complaint::Chunk)?;
            assembly.place_base(at, base, zero, base_used..base_used + gap);
            assembly.pull(position, chunk, 0..len);
            (at, base_used) = (position + padded(len), base_used + gap);
            assembly.buffer[position + len..at].copy_from_slice(padding(len));
        }
        assembly.place_base(at, base, zero, base_used..base_bytes);
        Ok(assembly)
    }

    fn place_base(&mut self, at: usize, base: Base<'_>, zero: &[ReadSegment], range: Range<usize>) {
        match base {
            Base::Inline(bytes) => self.buffer[at..][..range.len()].copy_from_slice(&bytes[range]),
            Base::PositionZero => self.pull(at, zero, range),
        }
    }

    /// Plans to read `range` of `chunk` to `at`.
    fn pull(&mut self, at: usize, chunk: &[ReadSegment], range: Range<usize>) {
        let mut start = 0;
        for ReadSegment { segment, .. } in chunk {
            let end = start + segment.len as usize;
            let (from, to) = (range.start.max(start), range.end.min(end));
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

fn chunk_bytes(chunk: &[ReadSegment]) -> usize {
    chunk.iter().map(|read| read.segment.len as usize).sum()
}
