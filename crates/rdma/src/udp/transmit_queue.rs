//! Packets on their way to the socket, gathered into GSO batches.
//!
//! With generic segmentation offload (GSO), the kernel takes a run of equally long datagrams to one
//! address, of which the last may be shorter, as one batch. Most of its cost is per batch and not
//! per datagram, so this is where the speed comes from. Long payloads are not copied: the kernel
//! gathers them from their own buffers.

use std::io::{self, IoSlice};
use std::ops::Range;

use bytes::Bytes;
use flitfs_capture as capture;

use super::framing::{Framing, LinkAddress, TRAILER_BYTES_MAX};
use super::socket::{IcmpError, Socket};
use super::steering::Addressee;
use super::sys::{self, Transmit};
use crate::addr::Path;
use crate::gather::{Part, flatten, slices};
use crate::ib::packet::Packet;

pub(super) struct TransmitQueue {
    /// Headers, short payloads and trailers.
    copied: Vec<u8>,
    parts: Vec<Part>,
    batches: Vec<GsoBatch>,
    /// The length of all the batches.
    len: usize,
    /// How many of the batches have been sent.
    sent: usize,
    segments_max: usize,
}

struct GsoBatch {
    path: Path,
    parts: Range<usize>,
    len: usize,
    segments: usize,
    segment_bytes: usize,
}

impl TransmitQueue {
    pub(super) fn new() -> Self {
        Self {
            copied: Vec::new(),
            parts: Vec::new(),
            batches: Vec::new(),
            len: 0,
            sent: 0,
            segments_max: SEGMENTS_MAX,
        }
    }

    pub(super) fn push(&mut self, path: &Path, link: &mut LinkAddress, packet: Packet<Bytes>) {
        let mut start = self.copied.len();
        let trailer = &mut [0; TRAILER_BYTES_MAX][..link.emit_headers(&packet, &mut self.copied)];
        let headers = &self.copied[start..];
        let payload = packet.payload;
        let len = headers.len() + payload.len() + trailer.len();
        if !self
            .batches
            .last()
            .is_some_and(|batch| batch.path == *path && self.has_room(batch, len))
        {
            let parts = self.parts.len()..self.parts.len();
            self.batches.push(GsoBatch {
                path: *path,
                parts,
                len: 0,
                segments: 0,
                segment_bytes: len,
            });
        }
        let last = self.batches.len() - 1;
        let batch = &mut self.batches[last];
        link.seal(path, batch.segments as u16, [headers, &payload], trailer);

        // One packet's trailer and the next one's headers make a single part.
        if batch.segments > 0
            && let Some(Part::Copied(trailer)) = self.parts.pop()
        {
            start = trailer.start;
        }
        if payload.len() < ZERO_COPY_BYTES_MIN {
            self.copied.extend_from_slice(&payload);
        } else {
            self.parts.extend([
                Part::Copied(start..self.copied.len()),
                Part::Referenced(payload),
            ]);
            start = self.copied.len();
        }
        self.copied.extend_from_slice(trailer);
        self.parts.push(Part::Copied(start..self.copied.len()));
        batch.parts.end = self.parts.len();
        batch.segments += 1;
        batch.len += len;
        self.len += len;
    }

    fn has_room(&self, batch: &GsoBatch, len: usize) -> bool {
        len <= batch.segment_bytes
            && batch.len == batch.segments * batch.segment_bytes
            && batch.segments < self.segments_max
            && batch.len + len <= GSO_BATCH_BYTES_MAX
    }

    pub(super) fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// Whether it is time to send. Past `QUEUE_BYTES`, the last batch is filled first.
    pub(super) fn is_full(&self) -> bool {
        let is_finished = |batch| !self.has_room(batch, batch.segment_bytes);
        self.batches.len() >= sys::GSO_BATCHES_MAX
            || (self.len >= QUEUE_BYTES && self.batches.last().is_some_and(is_finished))
    }

    /// Sends what the socket will take. A batch that the socket refuses is dropped, and reported to
    /// `refused`. Returns whether any call failed, in which case the error queue may hold
    /// something.
    pub(super) fn send(&mut self, socket: &Socket, mut refused: impl FnMut(IcmpError)) -> bool {
        let slices = slices(&self.parts, &self.copied);
        let mut saw_error = false;
        let mut is_retry = false;
        while let Some(batch) = self.batches.get(self.sent) {
            match socket.send(
                self.batches[self.sent..]
                    .iter()
                    .map(|batch| batch.transmit(&slices)),
            ) {
                Ok(count) => {
                    if capture::is_on() {
                        let sent = &self.batches[self.sent..][..count];
                        sent.iter()
                            .for_each(|batch| batch.capture(socket.framing(), &slices));
                    }
                    self.sent += count;
                    is_retry = false;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return saw_error,
                // An ICMP error about any earlier packet fails one call, so try again. Only a
                // second failure is this batch's own.
                Err(_) if !is_retry => {
                    saw_error = true;
                    is_retry = true;
                }
                Err(error) => {
                    let errno = error.raw_os_error().unwrap_or_default();
                    if errno == libc::EIO {
                        // The route cannot segment: IPsec, or a device with no checksum offload.
                        self.segments_max = 1;
                    }
                    refused(IcmpError {
                        destination: batch.path.destination,
                        errno,
                        addressee: Addressee::of(socket.framing(), &slices[batch.parts.start]),
                    });
                    self.sent += 1;
                    is_retry = false;
                }
            }
        }
        drop(slices);
        self.copied.clear();
        self.parts.clear();
        self.batches.clear();
        self.len = 0;
        self.sent = 0;
        saw_error
    }
}

impl GsoBatch {
    fn capture(&self, framing: Framing, slices: &[IoSlice<'_>]) {
        let bytes = flatten(&slices[self.parts.clone()]);
        for (batch_index, datagram) in (0..).zip(bytes.chunks(self.segment_bytes)) {
            framing.capture(&self.path, batch_index, datagram);
        }
    }

    fn transmit<'a>(&'a self, slices: &'a [IoSlice<'a>]) -> Transmit<'a> {
        let segment_bytes = (self.segments > 1).then_some(self.segment_bytes as u16);
        Transmit {
            path: &self.path,
            parts: &slices[self.parts.clone()],
            segment_bytes,
        }
    }
}

/// Below this, a copy is cheaper than two more parts.
const ZERO_COPY_BYTES_MIN: usize = 2048;
/// The longest UDP payload over IPv4.
const GSO_BATCH_BYTES_MAX: usize = 65_507;
/// Linux's `UDP_MAX_SEGMENTS` before 6.9.
const SEGMENTS_MAX: usize = 64;
/// Small enough to be still in the second-level cache when the kernel copies it.
const QUEUE_BYTES: usize = 240 * 1024;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ib::packet::{Operation, Position};
    use crate::ib::{Psn, Qpn};
    use crate::roce::icrc;
    use crate::work::{Key, Segment};

    #[test]
    fn a_write_leaves_in_gso_batches_of_two_and_then_fifteen_packets() {
        let addr = "10.0.0.1:4791".parse().unwrap();
        let path = Path {
            source: addr,
            destination: addr,
        };
        let mut transmit_queue = TransmitQueue::new();
        for n in 0..34 {
            let target = (n == 0).then_some(Segment {
                key: Key(1),
                len: 34 * 4096,
                addr: 0,
            });
            let operation = Operation::Write(Position::new(n == 0, n == 33), target, None);
            let psn = Psn::new(n);
            transmit_queue.push(
                &path,
                &mut LinkAddress::Roce,
                Packet::new(Qpn::new(2), psn, operation, Bytes::from_static(&[7; 4096])),
            );
        }
        let mut counts = Vec::new();
        let slices = slices(&transmit_queue.parts, &transmit_queue.copied);
        for batch in &transmit_queue.batches {
            let bytes = flatten(batch.transmit(&slices).parts);
            let datagrams = bytes.chunks(batch.segment_bytes);
            counts.push(datagrams.len());
            for (ip_id, datagram) in (0..).zip(datagrams) {
                let (packet, icrc) = datagram.split_last_chunk().unwrap();
                assert_eq!(icrc::compute(&path, ip_id, &[packet]).to_le_bytes(), *icrc);
            }
        }
        assert_eq!(counts, [2, 15, 15, 2]);
    }
}
