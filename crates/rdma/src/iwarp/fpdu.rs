//! MPA's framing (RFC 5044 §4): a length, one DDP segment, padding and a CRC32c.

use std::ops::Range;

use bytes::Bytes;
use crc32c::{crc32c, crc32c_append};

use super::batch::FpduBatch;

/// The length of the FPDU that starts `bytes`, or of its length field while that is incomplete.
pub(super) fn len(bytes: &[u8]) -> usize {
    let stated = bytes.first_chunk().map(|&len| u16::from_be_bytes(len));
    stated.map_or(LENGTH_BYTES, |len| framed(len.into()))
}

/// The segment in a whole FPDU, and whether the CRC is right.
pub(super) fn parse(fpdu: &[u8]) -> (&[u8], bool) {
    let (covered, crc) = fpdu.split_at(fpdu.len() - CRC_BYTES);
    let len = u16::from_be_bytes([fpdu[0], fpdu[1]]);
    let segment = &covered[LENGTH_BYTES..][..len.into()];
    (segment, crc32c(covered).to_le_bytes() == crc)
}

/// Where the padding and the CRC lie in an FPDU without markers.
pub(super) fn trailer(segment_bytes: usize) -> Range<usize> {
    LENGTH_BYTES + segment_bytes..framed(segment_bytes)
}

/// Frames the segments of one direction.
pub(super) struct Framer {
    /// How many bytes come before the next marker, if the peer asked for markers.
    until_marker: Option<usize>,
}

impl Framer {
    pub(super) fn new(has_markers: bool) -> Self {
        Self {
            until_marker: has_markers.then_some(0),
        }
    }

    /// The longest segment whose FPDU surely fits in `room` bytes (RFC 5044 §4.5).
    pub(super) fn segment_bytes_max(&self, room: usize) -> usize {
        let markers = self
            .until_marker
            .map_or(0, |_| room.div_ceil(MARKER_PERIOD));
        let overhead = LENGTH_BYTES + CRC_BYTES + room % 4 + markers * MARKER_BYTES;
        room.saturating_sub(overhead).min(SENT_SEGMENT_BYTES_MAX)
    }

    /// Frames the segment that consists of `headers` and `payload`.
    pub(super) fn push(&mut self, headers: &[u8], payload: Bytes, batch: &mut FpduBatch) {
        let len = headers.len() + payload.len();
        let padding = &[0; 3][..framed(len) - LENGTH_BYTES - len - CRC_BYTES];
        let length = u16::try_from(len).expect("segments are cut to fit");
        let length = &length.to_be_bytes();
        let crc = match &mut self.until_marker {
            Some(until_marker) => {
                copy_with_markers([length, headers, &payload, padding], until_marker, batch)
            }
            None => {
                let start = batch.copy(&[length, headers]);
                let crc = crc32c_append(crc32c(start), &payload);
                batch.push_payload(payload);
                crc32c_append(crc, batch.copy(&[padding]))
            }
        };
        batch.copy(&[&crc.to_le_bytes()]);
        batch.end_fpdu();
    }
}

/// Copies all of an FPDU but its CRC, which is returned, and puts markers where they are due.
fn copy_with_markers(parts: [&[u8]; 4], until_marker: &mut usize, batch: &mut FpduBatch) -> u32 {
    // A marker points back to the length field, or is 0 if that comes next (RFC 5044 §4.3).
    let mut crc = 0;
    let mut distance = 0;
    for mut part in parts {
        loop {
            if *until_marker == 0 {
                crc = crc32c_append(crc, batch.copy(&[&(distance as u32).to_be_bytes()]));
                distance += if distance > 0 { MARKER_BYTES } else { 0 };
                *until_marker = MARKER_PERIOD - MARKER_BYTES;
            }
            if part.is_empty() {
                break;
            }
            let run;
            (run, part) = part.split_at(part.len().min(*until_marker));
            crc = crc32c_append(crc, batch.copy(&[run]));
            distance += run.len();
            *until_marker -= run.len();
        }
    }
    // Markers and FPDUs both keep to multiples of four, so none falls inside the CRC.
    *until_marker -= CRC_BYTES;
    crc
}

const fn framed(segment_bytes: usize) -> usize {
    (LENGTH_BYTES + segment_bytes).next_multiple_of(4) + CRC_BYTES
}

pub(super) const BYTES_MAX: usize = framed(u16::MAX as usize);
/// No receiver need take more (RFC 5044 §3), though the loopback interface's MSS has room for it.
const SENT_SEGMENT_BYTES_MAX: usize = 64_768;
const LENGTH_BYTES: usize = 2;
const CRC_BYTES: usize = 4;
const MARKER_BYTES: usize = 4;
const MARKER_PERIOD: usize = 512;
