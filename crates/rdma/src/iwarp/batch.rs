//! A batch of FPDUs on their way to the socket.
//!
//! Some adapters take only FPDUs that lie within one TCP segment, and Linux's siw miscomputes the
//! CRC of one that is split near its end. TCP starts a new segment for each batch and cuts the rest
//! at multiples of its MSS, so the batch tells the sender how far it is to the next cut.
//!
//! An FPDU's length is a multiple of four. If the MSS is not, FPDUs still fit in a segment, but
//! drift out of step with the cuts, so the sender ends the batch before an FPDU whose padding and
//! CRC would be split.

use std::ops::Range;

use bytes::Bytes;

use crate::gather::{self, Part};

#[derive(Default)]
pub(super) struct FpduBatch {
    /// Headers, short payloads and trailers.
    copied: Vec<u8>,
    parts: Vec<Part>,
    fpdu_ends: Vec<usize>,
    len: usize,
    tcp_mss: usize,
}

impl FpduBatch {
    /// Starts a batch, for TCP segments that hold `mss` bytes.
    pub(super) fn start(&mut self, mss: usize) {
        self.clear();
        self.tcp_mss = mss.clamp(MSS_MIN, u16::MAX.into());
    }

    pub(super) fn clear(&mut self) {
        self.copied.clear();
        self.parts.clear();
        self.fpdu_ends.clear();
        self.len = 0;
    }

    /// As much of a TCP segment as FPDUs can fill.
    pub(super) fn mss(&self) -> usize {
        self.tcp_mss / 4 * 4
    }

    /// What is left of the current TCP segment.
    pub(super) fn room(&self) -> usize {
        self.mss() - self.len % self.mss()
    }

    /// Whether TCP would cut between any two of `bytes`, which count from the end of the batch.
    pub(super) fn would_split(&self, bytes: Range<usize>) -> bool {
        (self.len + bytes.start) / self.tcp_mss != (self.len + bytes.end - 1) / self.tcp_mss
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn is_full(&self) -> bool {
        self.len >= BATCH_BYTES || self.parts.len() >= PARTS_MAX
    }

    /// Appends a copy of each slice in `runs`, and returns the bytes that were appended.
    pub(super) fn copy(&mut self, runs: &[&[u8]]) -> &[u8] {
        let start = self.copied.len();
        runs.iter()
            .for_each(|run| self.copied.extend_from_slice(run));
        let end = self.copied.len();
        match self.parts.last_mut() {
            Some(Part::Copied(range)) => range.end = end,
            _ => self.parts.push(Part::Copied(start..end)),
        }
        self.len += end - start;
        &self.copied[start..]
    }

    /// Appends `payload`, without a copy if it is long.
    pub(super) fn push_payload(&mut self, payload: Bytes) {
        if payload.len() < ZERO_COPY_BYTES_MIN {
            self.copy(&[&payload]);
        } else {
            self.len += payload.len();
            self.parts.push(Part::Referenced(payload));
        }
    }

    pub(super) fn end_fpdu(&mut self) {
        self.fpdu_ends.push(self.len);
    }

    pub(super) fn slices(&self) -> gather::Slices<'_> {
        gather::slices(&self.parts, &self.copied)
    }

    /// A copy of each FPDU, for a capture.
    pub(super) fn fpdus(&self) -> impl Iterator<Item = Vec<u8>> {
        let bytes = gather::flatten(&self.slices());
        let starts = [&0].into_iter().chain(&self.fpdu_ends);
        starts
            .zip(&self.fpdu_ends)
            .map(move |(&start, &end)| bytes[start..end].to_vec())
    }
}

/// Room for the 128-byte segment that MPA always allows (RFC 5044 §4.5), a marker included.
const MSS_MIN: usize = 140;
/// A shorter payload is copied, which costs less than two more slices in the vectored write.
const ZERO_COPY_BYTES_MIN: usize = 1024;
/// Small enough to be still in the second-level cache when the kernel copies it.
const BATCH_BYTES: usize = 240 * 1024;
/// Leaves room for the parts of one more FPDU.
const PARTS_MAX: usize = gather::SLICES_MAX - 3;
