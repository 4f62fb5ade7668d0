//! UDP, with segmentation offload and ICMP errors.

use std::collections::VecDeque;
use std::net::SocketAddrV4;
use std::time::Duration;

use libc::{EPOLLERR, EPOLLIN, EPOLLOUT};
use rustix::io::Errno;

use super::{Event, Id, Kernel, Kind, flag};
use crate::counters::{count, happens};

/// Datagrams of one length, but for the last.
#[derive(Clone)]
pub(super) struct GsoBatch {
    pub(super) from: SocketAddrV4,
    pub(super) to: SocketAddrV4,
    pub(super) bytes: Vec<u8>,
    pub(super) segment_bytes: usize,
}

#[derive(Default)]
pub(super) struct Queues {
    arrived: VecDeque<GsoBatch>,
    arrived_bytes: usize,
    icmp_errors: VecDeque<GsoBatch>,
}

impl Queues {
    pub(super) fn readiness(&self) -> u32 {
        flag(EPOLLOUT, true)
            | flag(EPOLLIN, !self.arrived.is_empty())
            | flag(EPOLLERR, !self.icmp_errors.is_empty())
    }
}

impl Kernel {
    pub(super) fn is_udp(&mut self, id: Id) -> bool {
        is_udp(&self.socket(id).kind)
    }

    /// Sends to `to`, or else to the socket's peer. A full socket loses the datagram.
    pub(super) fn send_datagram(
        &mut self,
        id: Id,
        to: Option<SocketAddrV4>,
        bytes: Vec<u8>,
    ) -> Result<usize, Errno> {
        let len = bytes.len();
        let socket = self.socket(id);
        let batch = GsoBatch {
            from: socket.local,
            to: to.or(socket.peer).ok_or(Errno::DESTADDRREQ)?,
            bytes,
            segment_bytes: len,
        };
        match self.send_batch(id, batch) {
            Ok(()) | Err(Errno::AGAIN) => Ok(len),
            Err(error) => Err(error),
        }
    }

    pub(super) fn send_batch(&mut self, id: Id, batch: GsoBatch) -> Result<(), Errno> {
        self.socket(id).check()?;
        let network = &mut self.network;
        if batch.segment_bytes + HEADERS_BYTES > network.mtu {
            return Err(Errno::MSGSIZE);
        }
        if happens(&mut network.rng, network.faults.backlog, "full sockets") {
            return Err(Errno::AGAIN);
        }
        network.record(batch.from, &batch.bytes);

        let mut parts: Vec<(Duration, Vec<u8>)> = Vec::new();
        for datagram in batch.bytes.chunks(batch.segment_bytes) {
            if !network.passes(batch.from, batch.to) {
                continue;
            }
            let mut bytes = datagram.to_vec();
            // Only RDMA has a check of its own.
            if [batch.from, batch.to]
                .iter()
                .any(|end| RDMA_PORTS.contains(&end.port()))
            {
                network.corrupt(&mut bytes);
            }
            let is_late = happens(&mut network.rng, network.faults.reordering, "reorderings");
            let delay = if is_late {
                network.stray_delay()
            } else {
                network.latency
            };
            match parts.last_mut() {
                Some((after, part)) if network.coalesces && *after == delay => {
                    part.append(&mut bytes)
                }
                _ => parts.push((delay, bytes)),
            }
            if happens(&mut network.rng, network.faults.duplication, "duplicates") {
                parts.push((network.stray_delay(), datagram.to_vec()));
            }
        }
        for (delay, bytes) in parts {
            self.schedule(delay, Event::GsoBatch(GsoBatch { bytes, ..batch }));
        }
        Ok(())
    }

    pub(super) fn receive_batch(&mut self, id: Id) -> Result<GsoBatch, Errno> {
        self.socket(id).check()?;
        let queues = self.queues(id);
        let batch = queues.arrived.pop_front().ok_or(Errno::AGAIN)?;
        queues.arrived_bytes -= batch.bytes.len();
        Ok(batch)
    }

    /// The next batch that found no socket.
    pub(super) fn receive_icmp_error(&mut self, id: Id) -> Result<GsoBatch, Errno> {
        let icmp_errors = &mut self.queues(id).icmp_errors;
        let batch = icmp_errors.pop_front().ok_or(Errno::AGAIN)?;
        let has_more = !icmp_errors.is_empty();
        self.socket(id).error = has_more.then_some(Errno::CONNREFUSED);
        Ok(batch)
    }

    pub(super) fn deliver(&mut self, batch: GsoBatch) {
        if !self.network.is_open(batch.from, batch.to) {
            return;
        }
        let Some(id) = self.find(batch.to, is_udp) else {
            if self.network.carries_icmp && self.network.passes(batch.to, batch.from) {
                self.schedule(self.network.latency, Event::IcmpError(batch));
            }
            return;
        };
        let room = self.network.buffer_bytes;
        let queues = self.queues(id);
        if queues.arrived_bytes >= room {
            return count("overflows");
        }
        queues.arrived_bytes += batch.bytes.len();
        queues.arrived.push_back(batch);
        self.notify(id);
    }

    pub(super) fn deliver_icmp_error(&mut self, batch: GsoBatch) {
        if let Some(id) = self.find(batch.from, is_udp) {
            count("ICMP errors");
            self.queues(id).icmp_errors.push_back(batch);
            self.socket(id).error = Some(Errno::CONNREFUSED);
            self.notify(id);
        }
    }

    fn queues(&mut self, id: Id) -> &mut Queues {
        match &mut self.socket(id).kind {
            Kind::Udp(queues) => queues,
            _ => panic!("not a UDP socket"),
        }
    }
}

fn is_udp(kind: &Kind) -> bool {
    matches!(kind, Kind::Udp(_))
}

/// The headers of IPv4 and UDP.
const HEADERS_BYTES: usize = 28;
/// The ports of RoCE and Omni-Path.
pub(super) const RDMA_PORTS: [u16; 2] = [4791, 4793];
