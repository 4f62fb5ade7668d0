mod checks;
mod delivery;
mod operations;
mod recovery;
mod tid;
mod tid_checks;
mod tid_shortage;

use std::sync::LazyLock;

use super::*;
use crate::ib::packet::{Aeth, Credits, Format, Operation, Position, SendExtension, Syndrome};
use crate::ib::simulation::Simulation;
use crate::work::{Atomic, Key};

pub(in crate::ib) const MTU: usize = 256;
pub(in crate::ib) const SECOND: Duration = Duration::from_secs(1);

pub(in crate::ib) fn attributes() -> Attributes {
    Attributes {
        peer_qp: Qpn::new(2),
        mtu: Mtu::within(MTU).unwrap(),
        send_psn: Psn::new(0),
        receive_psn: Psn::new(0),
        initiator_depth: 4,
        responder_resources: 4,
        rnr_retry: 7,
        peer_timeout: 15 * SECOND,
        receive_bytes: 4 * MTU,
        receive_depth: 8,
        credits_are_window: false,
        paces_responses: false,
    }
}

fn queue_pair(attributes: Attributes) -> QueuePair {
    QueuePair::new(attributes, Pool::default())
}

fn link(attributes: Attributes, seed: u64) -> Simulation<QueuePair> {
    Simulation::new([attributes; 2].map(queue_pair), seed, Instant::now())
}

/// `len` bytes in which no packet is like another.
pub(in crate::ib) fn seeded_bytes(seed: u64, len: usize) -> Bytes {
    static NOISE: LazyLock<Bytes> = LazyLock::new(|| flitfs_test_support::pattern(21 << 20));
    NOISE
        .slice(fastrand::Rng::with_seed(seed).usize(..1 << 20)..)
        .slice(..len)
}

impl QueuePair {
    fn send(&mut self, id: u64, len: usize) {
        self.post(Work::Send {
            id,
            data: seeded_bytes(id, len),
            invalidate: None,
        });
    }

    fn read(&mut self, id: u64, from: Segment) {
        let into = Pool::default().take(from.len as usize);
        self.post(Work::Read {
            id,
            into,
            parts: vec![(0, from)],
        });
    }

    fn readable(&mut self, len: usize) -> Segment {
        self.expose(Memory::Readable(seeded_bytes(0, len))).unwrap()
    }

    fn writable(&mut self, len: usize) -> Segment {
        self.expose(Memory::Writable(Pool::default().take(len)))
            .unwrap()
    }

    /// A number for atomics, which starts as `value`.
    fn number(&mut self, value: u64) -> Segment {
        self.expose(Memory::Atomic(
            Pool::default().copy_from(&value.to_ne_bytes()),
        ))
        .unwrap()
    }

    fn write(&mut self, to: Segment) {
        let data = seeded_bytes(0, to.len as usize);
        self.post(Work::Write { data, to });
    }

    /// Revokes a region. Nothing else may have completed.
    fn revoke_and_read(&mut self, region: Segment) -> Vec<u8> {
        self.post(Work::Revoke {
            id: 0,
            key: region.key,
        });
        match self.poll_completion() {
            Some(Ok(Completion::Revoked {
                buffer: Some(buffer),
                ..
            })) => buffer.to_vec(),
            other => panic!("{other:?}"),
        }
    }

    /// Takes all completions, in words.
    fn outcomes(&mut self) -> Vec<String> {
        let describe = |outcome| match outcome {
            Ok(Completion::Received { data, .. }) => format!("received {} bytes", data.len()),
            Ok(Completion::ReceivedImmediate { data, immediate }) => {
                format!("received {} bytes and {immediate}", data.len())
            }
            Ok(Completion::Written { len, immediate }) => {
                format!("written {len} bytes and {immediate}")
            }
            Ok(Completion::Atomic { id, original }) => format!("atomic {id} found {original}"),
            Ok(Completion::Sent { id }) => format!("sent {id}"),
            Ok(Completion::Read { id, buffer }) => {
                assert!(*buffer == seeded_bytes(0, buffer.len()));
                format!("read {id}")
            }
            Ok(Completion::Revoked { id, .. }) => format!("revoked {id}"),
            Err(FailedWork {
                id: Some(id),
                status,
            }) => format!("{status:?} {id}"),
            Err(FailedWork { id: None, status }) => format!("{status:?} write"),
        };
        std::iter::from_fn(|| self.poll_completion())
            .map(describe)
            .collect()
    }

    /// Plays the peer, with a packet of `len` bytes that asks for an ACK.
    fn inject(&mut self, psn: u32, operation: Operation, len: usize) {
        let psn = Psn::new(psn);
        let payload = &seeded_bytes(0, len)[..];
        self.handle_packet(
            &Packet {
                ack_request: true,
                ..Packet::new(Qpn::new(2), psn, operation, payload)
            },
            Instant::now(),
        );
    }

    /// Takes all packets, as operation and PSN.
    fn drain_packets(&mut self) -> Vec<(Operation, u32)> {
        std::iter::from_fn(|| {
            self.poll_transmit(Instant::now())
                .map(|p| (p.operation, p.psn.value()))
        })
        .collect()
    }
}

const ACK: Syndrome = Syndrome::Ack(Credits::NONE);
const SEND_ONLY: Operation = Operation::Send(Position::Only, None);

fn acknowledge(syndrome: Syndrome, msn: u32) -> Operation {
    Operation::Acknowledge(Aeth { syndrome, msn })
}

fn psns(packets: &[(Operation, u32)]) -> Vec<u32> {
    packets.iter().map(|&(_, psn)| psn).collect()
}
