//! Fuzzes RoCE and Omni-Path datagrams, and behind them CM and the RC, UC and TID state machines.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use bytes::Bytes;
use flitfs_runtime::Pool;

use super::connection::UdpConnection;
use super::framing::{Framing, LinkAddress};
use crate::addr::Path;
use crate::config::Config;
use crate::fuzz::Script;
use crate::ib::cm::message::{CmBody, CmMessage, Route};
use crate::ib::cm::{CmConnection, CmState};
use crate::ib::packet::{BTH_BYTES, Format, Operation, Packet, Service};
use crate::ib::tid::TidPool;
use crate::ib::{Mtu, Qpn};
use crate::lid::Lid;
use crate::roce::icrc;
use crate::work::{Key, Work};

/// Runs one input, and returns how many completions it led to.
pub fn packets(input: &[u8]) -> usize {
    let script = &mut Script(input);
    let mut pair = Pair::new(script);
    let mut completions = 0;
    if script.byte() % 4 != 3 {
        pair.carry(16);
    }
    while !script.is_exhausted() {
        let choice = script.byte();
        let side = usize::from(choice & 1);
        let now = pair.now;
        let [end, peer] = pair.ends.get_disjoint_mut([side, 1 - side]).expect("two");
        let cm = &mut end.connection.cm;
        match choice / 2 % 16 {
            0..3 if !cm.is_connecting() => {
                let (memory, work) = script.transfer(80 * cm.mtu().bytes());
                if let Ok(segment) = peer.connection.cm.qp.expose(memory) {
                    peer.keys.push_back(segment.key);
                    cm.qp.post(work(segment));
                }
            }
            0..5 => pair.carry(script.pick(&[1, 2, 3, 8, 40])),
            5 => _ = end.sent.pop_front(),
            6 => end.sent.extend(end.sent.front().cloned()),
            7 => end.sent.rotate_left(end.sent.len().min(1)),
            8 | 9 => {
                if let Some(packet) = end.sent.front().cloned() {
                    peer.receive(&end.damaged(packet, script), now);
                }
            }
            10 => {
                if let Some(packet) = end.last_delivered.clone() {
                    peer.receive(&end.damaged(packet, script), now);
                }
            }
            11 => pair.now += Duration::from_millis(script.pick(&[1, 15, 150, 3000, 70_000])),
            12 => match (script.byte(), end.keys.pop_front()) {
                (255, _) => cm.close(now),
                (0..64, Some(key)) => cm.qp.post(Work::Revoke { id: 0, key }),
                (packets, _) => cm.qp.set_receive_window(2 * u64::from(packets) + 1),
            },
            _ => {
                while let Some(Ok(_)) = cm.poll_completion() {
                    completions += 1;
                }
            }
        }
        pair.ends.iter_mut().for_each(|end| end.turn(pair.now));
    }
    pair.carry(100);
    completions
}

struct Pair {
    /// The client, then the server.
    ends: [End; 2],
    now: Instant,
}

impl Pair {
    fn new(script: &mut Script<'_>) -> Self {
        let lid = |number| Framing::Opa(Lid::new(number).expect("a port's LID"));
        let framings = script.pick(&[
            [Framing::Roce; 2],
            [lid(2), lid(1)],
            [lid(2), lid(1)],
            [lid(2), lid(0xAB_CDEF)],
        ]);
        let mut config = Config {
            unreliable: script.byte() % 4 == 3,
            receive_bytes: 32 << 10,
            receive_depth: script.pick(&[8, 1]),
            rnr_retry: script.pick(&[7, 1]),
            ..Config::default()
        };
        config.opa.global_route = script.flag();
        let mtu = framings[0].mtu_within(script.pick(&[9000, 4300, 500]));
        let mtu = mtu.expect("each has room for one");
        let host = script.pick(&[Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
        let addr = SocketAddr::new(host, 4791);
        let path = Path {
            source: addr,
            destination: addr,
        };
        let (flows, entries) = script.pick(&[(32, 2048), (1, 64), (2, 100)]);

        let now = Instant::now();
        let mut ends = [0, 1].map(|side| {
            let framing = framings[side];
            let qpn = Qpn::new(2 + side as u32);
            let tids = (framing != Framing::Roce).then(|| TidPool::new(flows, entries));
            let mut cm = CmConnection::new(qpn, mtu, &config, POOL.with(Pool::clone), now);
            cm.set_tid_pool(tids);
            End {
                connection: UdpConnection::new(cm, path, framing.initial_link_address(&config)),
                framing,
                sent: VecDeque::new(),
                last_delivered: None,
                keys: VecDeque::new(),
            }
        });
        let route = Route {
            source: addr,
            destination: host,
            port: Some(20049),
            mtu: Some(mtu),
            service: Some(Service::of(&config)),
        };
        ends[0]
            .connection
            .cm
            .connect(route, b"", now)
            .expect("no private data");
        ends[0].turn(now);
        Self { ends, now }
    }

    /// Delivers up to `count` packets each way, unharmed.
    fn carry(&mut self, count: usize) {
        for side in [0, 1].into_iter().cycle().take(2 * count) {
            let [from, to] = self.ends.get_disjoint_mut([side, 1 - side]).expect("two");
            if let Some(packet) = from.sent.pop_front() {
                to.receive(&from.frame(&packet), self.now);
                to.turn(self.now);
                from.last_delivered = Some(packet);
            }
        }
    }
}

/// Drives one connection as an endpoint would, and accepts it at once.
struct End {
    connection: UdpConnection,
    framing: Framing,
    /// The packets that are on their way to the peer.
    sent: VecDeque<Packet<Bytes>>,
    last_delivered: Option<Packet<Bytes>>,
    keys: VecDeque<Key>,
}

impl End {
    fn receive(&mut self, datagram: &[u8], now: Instant) {
        let connection = &mut self.connection;
        let Ok((link, packet)) = self.framing.parse(&connection.path, 0, datagram) else {
            return;
        };
        if packet.operation != Operation::Management {
            if connection.link.accept_from(link) {
                connection.cm.handle_packet(&packet, now);
            }
        } else if let Some(message) = CmMessage::parse(packet.payload) {
            if connection.cm.owns(&message) {
                connection.handle_message(link, &message, now);
            } else if let CmBody::Request(params, _) = &message.body
                && connection.cm.state() == CmState::AwaitAccept
                && params.qpn.is_ordinary()
            {
                connection.link = link;
                connection.cm.set_format(link.format());
                connection.cm.handle_request(&message, params);
                connection.cm.accept(b"", now).expect("no private data");
            }
        }
    }

    /// Sends all that is due. After that, nothing may be due, or an endpoint would spin.
    fn turn(&mut self, now: Instant) {
        let cm = &mut self.connection.cm;
        for _ in 0..TURN_STEPS_MAX {
            let packet = cm.poll_transmit(now);
            if let Some(packet) = packet.or_else(|| Some(cm.poll_message(now)?.packet())) {
                let is_oversize = packet.payload.len() > Mtu::OPA_MAX.bytes();
                assert!(!is_oversize, "{:?}", packet.operation);
                self.sent
                    .extend((self.sent.len() < LINK_PACKETS_MAX).then_some(packet));
            } else if cm.poll_timeout().is_some_and(|due| due <= now) {
                cm.handle_timeout(now);
            } else {
                return;
            }
        }
        panic!("an end in {:?} never comes to rest", cm.state());
    }

    fn frame(&mut self, packet: &Packet<Bytes>) -> Vec<u8> {
        let UdpConnection { link, path, .. } = &mut self.connection;
        let mut headers = Vec::new();
        let mut trailer = vec![0; link.emit_headers(packet, &mut headers)];
        link.seal(path, 0, [&headers, &packet.payload], &mut trailer);
        [&headers, &packet.payload[..], &trailer].concat()
    }

    /// A damaged datagram with a good CRC.
    fn damaged(&mut self, mut packet: Packet<Bytes>, script: &mut Script<'_>) -> Vec<u8> {
        // Omni-Path's link header states the length, so that is changed before framing.
        if script.flag() {
            let mut payload = packet.payload.to_vec();
            script.damage(&mut payload);
            packet.payload = payload.into();
        }
        let mut datagram = self.frame(&packet);
        let tail_bytes = usize::from(self.connection.link.format() == Format::Opa16B);
        let trailer = datagram.split_off(datagram.len() - icrc::BYTES - tail_bytes);
        script.damage(&mut datagram);
        let crc = match self.connection.link {
            LinkAddress::Roce if datagram.len() < BTH_BYTES => 0,
            LinkAddress::Roce => icrc::compute(&self.connection.path, 0, &[&datagram]),
            LinkAddress::Opa(_) => crc32fast::hash(&datagram),
        };
        [&datagram, &crc.to_le_bytes()[..], &trailer[icrc::BYTES..]].concat()
    }
}

thread_local!(static POOL: Pool = Pool::default());

const TURN_STEPS_MAX: usize = 100_000;
/// The link drops packets beyond this many.
const LINK_PACKETS_MAX: usize = 256;
