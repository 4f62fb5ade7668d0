//! The network between the hosts, and what goes wrong on it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use fastrand::Rng;

use super::SERVER;
use super::clock::now;
use crate::counters::{count, happens};

pub(crate) struct Network {
    pub(crate) rng: Rng,
    pub(crate) faults: NetworkFaults,
    /// Whether each socket of a client has another address.
    pub(crate) changes_client_addresses: bool,
    /// How many times anything was sent.
    pub(crate) sends: u64,
    pub(super) latency: Duration,
    pub(super) mtu: usize,
    /// The room of every socket, in each direction.
    pub(super) buffer_bytes: usize,
    /// Whether batches arrive undivided (UDP GRO).
    pub(super) coalesces: bool,
    pub(super) carries_icmp: bool,
    /// From which host to which nothing passes, and until when.
    cuts: Vec<(usize, usize, Duration)>,
    blocked: Vec<SocketAddrV4>,
    unplugged: Option<usize>,
    digest: DefaultHasher,
}

/// The chance of each fault, by packet.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct NetworkFaults {
    pub(crate) loss: f64,
    pub(crate) duplication: f64,
    pub(crate) reordering: f64,
    pub(crate) corruption: f64,
    /// A socket has no room to send.
    pub(crate) backlog: f64,
    /// A worker thread takes up to seconds to get to its job.
    pub(crate) stall: f64,
}

impl Network {
    pub(crate) fn new(mut rng: Rng) -> Self {
        Self {
            faults: NetworkFaults::default(),
            changes_client_addresses: false,
            sends: 0,
            latency: Duration::from_micros(rng.choice([20, 200, 5000]).unwrap()),
            mtu: rng.choice([1500, 9000, 9000, 65536]).unwrap(),
            buffer_bytes: rng.choice([100_000, 425_984, 8 << 20]).unwrap(),
            coalesces: rng.bool(),
            carries_icmp: rng.bool(),
            cuts: Vec::new(),
            blocked: Vec::new(),
            unplugged: None,
            digest: DefaultHasher::new(),
            rng,
        }
    }

    pub(crate) fn cut(&mut self, from: usize, to: usize, length: Duration) {
        self.cuts.push((from, to, now() + length));
    }

    /// Takes one host off the network, or with `None` puts it back.
    pub(crate) fn unplug(&mut self, host: Option<usize>) {
        self.unplugged = host;
    }

    pub(crate) fn heal(&mut self) {
        self.faults = NetworkFaults::default();
        self.cuts.clear();
    }

    /// A hash of all that was sent, and of when.
    pub(crate) fn digest(&self) -> u64 {
        self.digest.finish()
    }

    pub(super) fn is_unplugged(&self, host: usize) -> bool {
        self.unplugged == Some(host)
    }

    /// Lets nothing reach this address ever again.
    pub(super) fn block(&mut self, addr: SocketAddrV4) {
        self.blocked.push(addr);
    }

    pub(super) fn address(&mut self, host: usize) -> Ipv4Addr {
        let changes_client_addresses = self.changes_client_addresses && host != SERVER;
        let last = if changes_client_addresses {
            self.rng.u8(1..255)
        } else {
            1
        };
        Ipv4Addr::new(127, 0, host as u8, last)
    }

    pub(super) fn record(&mut self, from: SocketAddrV4, bytes: &[u8]) {
        self.sends += 1;
        // Headers come first, and a CRC of the rest last.
        let (head, tail) = (bytes.len().min(256), bytes.len().saturating_sub(8));
        (now(), from, bytes.len(), &bytes[..head], &bytes[tail..]).hash(&mut self.digest);
    }

    /// Decides whether one packet gets through.
    pub(super) fn passes(&mut self, from: SocketAddrV4, to: SocketAddrV4) -> bool {
        self.is_open(from, to) && !happens(&mut self.rng, self.faults.loss, "losses")
    }

    pub(super) fn is_open(&self, from: SocketAddrV4, to: SocketAddrV4) -> bool {
        let hosts = (host_of(from), host_of(to));
        let is_cut = |&(from, to, until): &_| (from, to) == hosts && now() < until;
        !(self.is_unplugged(hosts.0)
            || self.is_unplugged(hosts.1)
            || self.cuts.iter().any(is_cut)
            || self.blocked.contains(&to))
    }

    /// Now and then flips a bit, unnoticed by the checksums of UDP and TCP.
    pub(super) fn corrupt(&mut self, bytes: &mut [u8]) {
        if self.rng.f64() < self.faults.corruption {
            count("corruptions");
            let reach = self.rng.choice([64, usize::MAX]).unwrap();
            bytes[self.rng.usize(..bytes.len().min(reach))] ^= 1 << self.rng.u8(..8);
        }
    }

    /// How late a stray packet is: mostly a little, and sometimes after its connection has gone.
    pub(super) fn stray_delay(&mut self) -> Duration {
        self.latency + Duration::from_micros(1 << self.rng.u32(4..23))
    }
}

pub(super) fn host_of(addr: SocketAddrV4) -> usize {
    addr.ip().octets()[2].into()
}
