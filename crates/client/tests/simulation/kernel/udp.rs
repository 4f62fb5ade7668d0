//! UDP, with segmentation offload and ICMP errors.

use std::collections::VecDeque;
use std::net::SocketAddrV4;
use std::time::Duration;

use libc::{EPOLLERR, EPOLLIN};
use rustix::io::Errno;

use super::{Event, Id, Kernel, Kind, flag};
use crate::tally::{count, happens};

/// Datagrams of one length, but for the last.
#[derive(Clone)]
pub(super) struct Train {
    pub(super) from: SocketAddrV4,
    pub(super) to: SocketAddrV4,
    pub(super) bytes: Vec<u8>,
    pub(super) segment_bytes: usize,
}

#[derive(Default)]
pub(super) struct Queues {
    arrived: VecDeque<Train>,
    arrived_bytes: usize,
    bounced: VecDeque<Train>,
}

impl Queues {
    pub(super) fn readiness(&self) -> u32 {
        flag(EPOLLIN, !self.arrived.is_empty()) | flag(EPOLLERR, !self.bounced.is_empty())
    }
}

impl Kernel {
    pub(super) fn send_train(&mut self, id: Id, train: Train) -> Result<(), Errno> {
        self.socket(id).check()?;
        let link = &mut self.link;
        if train.segment_bytes + HEADERS_BYTES > link.mtu {
            return Err(Errno::MSGSIZE);
        }
        if happens(&mut link.rng, link.weather.backlog, "full sockets") {
            return Err(Errno::AGAIN);
        }
        link.record(train.from, &train.bytes);

        let mut parts: Vec<(Duration, Vec<u8>)> = Vec::new();
        for datagram in train.bytes.chunks(train.segment_bytes) {
            if !link.passes(train.from, train.to) {
                continue;
            }
            let mut bytes = datagram.to_vec();
            link.corrupt(&mut bytes);
            let is_late = happens(&mut link.rng, link.weather.reordering, "reorderings");
            let delay = if is_late { link.detour() } else { link.latency };
            match parts.last_mut() {
                Some((after, part)) if link.coalesces && *after == delay => part.append(&mut bytes),
                _ => parts.push((delay, bytes)),
            }
            if happens(&mut link.rng, link.weather.duplication, "duplicates") {
                parts.push((link.detour(), datagram.to_vec()));
            }
        }
        for (delay, bytes) in parts {
            self.schedule(delay, Event::Train(Train { bytes, ..train }));
        }
        Ok(())
    }

    pub(super) fn receive_train(&mut self, id: Id) -> Result<Train, Errno> {
        self.socket(id).check()?;
        let queues = self.queues(id);
        let train = queues.arrived.pop_front().ok_or(Errno::AGAIN)?;
        queues.arrived_bytes -= train.bytes.len();
        Ok(train)
    }

    /// The next train that found no socket.
    pub(super) fn receive_bounce(&mut self, id: Id) -> Result<Train, Errno> {
        let bounced = &mut self.queues(id).bounced;
        let train = bounced.pop_front().ok_or(Errno::AGAIN)?;
        let has_more = !bounced.is_empty();
        self.socket(id).error = has_more.then_some(Errno::CONNREFUSED);
        Ok(train)
    }

    pub(super) fn deliver(&mut self, train: Train) {
        if !self.link.is_open(train.from, train.to) {
            return;
        }
        let Some(id) = self.find(train.to, is_udp) else {
            if self.link.carries_icmp && self.link.passes(train.to, train.from) {
                self.schedule(self.link.latency, Event::Bounce(train));
            }
            return;
        };
        let room = self.link.buffer_bytes;
        let queues = self.queues(id);
        if queues.arrived_bytes >= room {
            return count("overflows");
        }
        queues.arrived_bytes += train.bytes.len();
        queues.arrived.push_back(train);
        self.notify(id);
    }

    pub(super) fn bounce(&mut self, train: Train) {
        if let Some(id) = self.find(train.from, is_udp) {
            count("bounces");
            self.queues(id).bounced.push_back(train);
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

/// IPv4's and UDP's.
const HEADERS_BYTES: usize = 28;
