//! Two ends, a seeded faulty link and a virtual clock. A seed replays a run exactly.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::packet::{Format, Operation, Packet};
use crate::addr::Path;
use crate::lid::Lid;
use crate::opa::{self, Address};
use crate::roce::{self, icrc};

/// A state machine at one end of the link.
pub(super) trait Node {
    fn transmit(&mut self, now: Instant) -> Option<Packet<Bytes>>;
    fn receive(&mut self, packet: &Packet<&[u8]>, now: Instant);
    fn expire(&mut self, now: Instant);
    fn deadline(&self) -> Option<Instant>;
}

macro_rules! queue_pairs_are_nodes {
    ($($service:ident),+) => {$(
        impl Node for super::$service::QueuePair {
            fn transmit(&mut self, now: Instant) -> Option<Packet<Bytes>> {
                self.poll_transmit(now)
            }

            fn receive(&mut self, packet: &Packet<&[u8]>, now: Instant) {
                self.handle_packet(packet, now);
            }

            fn expire(&mut self, now: Instant) {
                self.handle_timeout(now);
            }

            fn deadline(&self) -> Option<Instant> {
                self.poll_timeout()
            }
        }
    )+};
}

queue_pairs_are_nodes!(rc, uc);

pub(super) struct Simulation<N> {
    pub(super) nodes: [N; 2],
    pub(super) now: Instant,
    pub(super) format: Format,
    /// The chance that a packet is lost; also that it is duplicated; also that a copy is held up.
    pub(super) fault_rate: f64,
    /// Loses the packets for which it says so, given their sender and how many it sent before.
    pub(super) lose: Box<dyn FnMut(usize, usize) -> bool>,
    /// What each end has sent, as operation and PSN.
    pub(super) sent: [Vec<(Operation, u32)>; 2],
    rng: fastrand::Rng,
    /// By arrival time and serial number: the receiver, and the bytes.
    in_flight: BTreeMap<(Instant, u64), (usize, Vec<u8>)>,
    serial: u64,
}

impl<N: Node> Simulation<N> {
    pub(super) fn new(nodes: [N; 2], seed: u64, now: Instant) -> Self {
        Self {
            nodes,
            now,
            format: Format::Roce,
            fault_rate: 0.0,
            lose: Box::new(|_, _| false),
            sent: Default::default(),
            rng: fastrand::Rng::with_seed(seed),
            in_flight: BTreeMap::new(),
            serial: 0,
        }
    }

    /// Runs for `duration`, which takes no real time.
    pub(super) fn run(&mut self, duration: Duration) {
        let end = self.now + duration;
        loop {
            self.transmit(0);
            self.transmit(1);
            let arrival = self.in_flight.keys().next().map(|&(time, _)| time);
            let next = self
                .nodes
                .iter()
                .filter_map(N::deadline)
                .chain(arrival)
                .min();
            self.now = next.map_or(end, |next| next.clamp(self.now, end));
            if self.now == end {
                return;
            }
            if arrival.is_some_and(|arrival| arrival <= self.now)
                && let Some((_, (to, bytes))) = self.in_flight.pop_first()
            {
                self.nodes[to].receive(&parse(self.format, to, &bytes), self.now);
            }
            self.nodes.iter_mut().for_each(|node| node.expire(self.now));
        }
    }

    fn transmit(&mut self, from: usize) {
        while let Some(packet) = self.nodes[from].transmit(self.now) {
            let bytes = frame(self.format, from, &packet);
            let is_lost = (self.lose)(from, self.sent[from].len()) || self.is_faulty();
            self.sent[from].push((packet.operation, packet.psn.value()));
            let copies = if is_lost {
                0
            } else {
                1 + usize::from(self.is_faulty())
            };
            for _ in 0..copies {
                let delays = if self.is_faulty() {
                    self.rng.u32(2..40)
                } else {
                    1
                };
                self.serial += 1;
                self.in_flight.insert(
                    (self.now + DELAY * delays, self.serial),
                    (1 - from, bytes.clone()),
                );
            }
        }
    }

    fn is_faulty(&mut self) -> bool {
        self.rng.f64() < self.fault_rate
    }
}

/// What end `from` puts on the link: a whole datagram.
fn frame(format: Format, from: usize, packet: &Packet<Bytes>) -> Vec<u8> {
    let Some(lids) = lids(format) else {
        let mut bytes = Vec::new();
        packet.emit(format, &mut bytes);
        bytes.extend(icrc::compute(&PATH, 0, &[&bytes]).to_le_bytes());
        return bytes;
    };
    Address::new(lids[from], lids[1 - from], false).frame(packet)
}

fn parse(format: Format, to: usize, bytes: &[u8]) -> Packet<&[u8]> {
    match lids(format) {
        None => roce::parse(&PATH, 0, bytes).unwrap(),
        Some(lids) => opa::parse(lids[to], bytes).unwrap().1,
    }
}

fn lids(format: Format) -> Option<[Lid; 2]> {
    let numbers = match format {
        Format::Roce => return None,
        Format::Opa9B => [1, 2],
        Format::Opa16B => [1, 0xAB_CDEF],
    };
    Some(numbers.map(|number| Lid::new(number).unwrap()))
}

/// Only RoCE's ICRC depends on the addresses.
const PATH: Path = Path {
    source: HOST,
    destination: HOST,
};
const HOST: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 4791);
pub(super) const DELAY: Duration = Duration::from_micros(50);
