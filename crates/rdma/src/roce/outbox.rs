//! Packets on their way to the socket, gathered into trains.
//!
//! The kernel takes a run of equally long datagrams to one address, of which the last may be
//! shorter, as a single unit (UDP GSO). Its cost is per unit, so this is where the speed comes from.

use std::io;
use std::net::SocketAddr;

use super::socket::Socket;
use super::sys::{self, Train};
use super::{Path, frame, icrc};
use crate::ib::packet::Packet;

pub(super) struct Outbox {
    bytes: Vec<u8>,
    trains: Vec<Train>,
    /// How many of the trains have left.
    sent: usize,
    segments_max: usize,
}

/// Why a packet did not arrive, with as much of its start as is known.
#[derive(Clone, Debug)]
pub(super) struct Bounce {
    pub(super) destination: SocketAddr,
    pub(super) errno: i32,
    pub(super) quoted: Vec<u8>,
}

impl Outbox {
    pub(super) fn new() -> Self {
        Self {
            bytes: Vec::new(),
            trains: Vec::new(),
            sent: 0,
            segments_max: SEGMENTS_MAX,
        }
    }

    pub(super) fn push(&mut self, path: &Path, packet: &Packet<'_>) {
        let start = self.bytes.len();
        packet.emit(&mut self.bytes);
        let len = self.bytes.len() - start + icrc::BYTES;
        if !self
            .trains
            .last()
            .is_some_and(|train| train.path == *path && self.has_room(train, len))
        {
            self.trains.push(Train {
                path: *path,
                bytes: start..start,
                segment_bytes: len,
            });
        }
        let last = self.trains.len() - 1;
        let train = &mut self.trains[last];
        frame::seal(
            path,
            (train.bytes.len() / train.segment_bytes) as u16,
            &mut self.bytes,
            start,
        );
        train.bytes.end += len;
    }

    fn has_room(&self, train: &Train, len: usize) -> bool {
        let total = train.bytes.len();
        len <= train.segment_bytes
            && total.is_multiple_of(train.segment_bytes)
            && total + len <= TRAIN_BYTES_MAX.min(self.segments_max * train.segment_bytes)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.trains.is_empty()
    }

    /// Whether it is time to send. A train that is under way may be finished first.
    pub(super) fn is_full(&self) -> bool {
        let is_finished = |train| !self.has_room(train, train.segment_bytes);
        self.trains.len() >= sys::TRAINS_MAX
            || (self.bytes.len() >= BATCH_BYTES && self.trains.last().is_some_and(is_finished))
    }

    /// Sends what the socket will take, and drops what it refuses. Returns whether it reported any
    /// error, which may be news of an earlier packet.
    pub(super) fn send(&mut self, socket: &Socket, mut refused: impl FnMut(Bounce)) -> bool {
        let (mut saw_error, mut is_retry) = (false, false);
        while let Some(train) = self.trains.get(self.sent) {
            match socket.send(&self.bytes, &self.trains[self.sent..]) {
                Ok(count) => (self.sent, is_retry) = (self.sent + count, false),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return saw_error,
                // An ICMP error about any earlier packet fails one call. This train's own fails both.
                Err(_) if !is_retry => (saw_error, is_retry) = (true, true),
                Err(error) => {
                    let errno = error.raw_os_error().unwrap_or_default();
                    if errno == libc::EIO {
                        // The route cannot segment: IPsec, or a device with no checksum offload.
                        self.segments_max = 1;
                    }
                    let quoted = self.bytes[train.bytes.clone()]
                        .iter()
                        .take(sys::QUOTED_BYTES);
                    refused(Bounce {
                        destination: train.path.destination,
                        errno,
                        quoted: quoted.copied().collect(),
                    });
                    (self.sent, is_retry) = (self.sent + 1, false);
                }
            }
        }
        self.bytes.clear();
        self.trains.clear();
        self.sent = 0;
        saw_error
    }
}

/// The longest UDP payload over IPv4.
const TRAIN_BYTES_MAX: usize = 65_507;
/// Linux's `UDP_MAX_SEGMENTS` before 6.9.
const SEGMENTS_MAX: usize = 64;
/// Small enough to be still in the second-level cache when the kernel copies it.
const BATCH_BYTES: usize = 240 * 1024;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ib::packet::{Operation, Position};
    use crate::ib::{Psn, Qpn};
    use crate::work::{Key, Segment};

    #[test]
    fn a_write_leaves_as_its_first_two_packets_and_then_trains_of_fifteen() {
        let addr = "10.0.0.1:4791".parse().unwrap();
        let path = Path {
            source: addr,
            destination: addr,
        };
        let mut outbox = Outbox::new();
        for n in 0..34 {
            let target = (n == 0).then_some(Segment {
                key: Key(1),
                len: 34 * 4096,
                addr: 0,
            });
            let operation = Operation::Write(Position::new(n == 0, n == 33), target);
            let (dest_qp, psn) = (Qpn::new(2), Psn::new(n));
            outbox.push(
                &path,
                &Packet {
                    dest_qp,
                    psn,
                    ack_request: false,
                    operation,
                    payload: &[7; 4096],
                },
            );
        }
        let mut counts = Vec::new();
        for train in &outbox.trains {
            let datagrams = outbox.bytes[train.bytes.clone()].chunks(train.segment_bytes);
            counts.push(datagrams.len());
            for (ip_id, datagram) in (0..).zip(datagrams) {
                let (packet, icrc) = datagram.split_last_chunk().unwrap();
                assert_eq!(icrc::compute(&path, ip_id, packet).to_le_bytes(), *icrc);
            }
        }
        assert_eq!(counts, [2, 15, 15, 2]);
    }
}
