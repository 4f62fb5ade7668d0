use std::collections::BTreeSet;

use super::*;
use crate::ib::Qpn;
use crate::ib::packet::Format;
use crate::ib::packet::Position::{self, First, Last, Middle, Only};
use crate::ib::rc::tests::{MTU, SECOND, attributes, seeded_bytes};
use crate::ib::simulation::Simulation;
use crate::work::Key;

#[test]
fn on_a_perfect_link_everything_arrives() {
    for format in FORMATS {
        assert_eq!(deliver(format, 0, 0.0), MESSAGES);
    }
}

#[test]
fn on_a_faulty_link_messages_arrive_whole_or_not_at_all() {
    for (format, seed) in FORMATS.into_iter().cycle().zip(0..24) {
        let arrived = deliver(format, seed, 0.04);
        let expected = MESSAGES / 4..MESSAGES;
        assert!(expected.contains(&arrived), "seed {seed}: {arrived}");
    }
}

/// Posts every kind of message at every length mod 8 around each packet boundary, across the wrap
/// of the PSN. Checks that what arrives is right and in order. Returns how many were announced or
/// placed in full.
fn deliver(format: Format, seed: u64, fault_rate: f64) -> usize {
    let first = match format {
        Format::Roce => Psn::new(0),
        Format::Opa9B | Format::Opa16B => Psn::new(0).widened(),
    } + u64::from(u32::MAX - 100);
    let attributes = Attributes {
        send_psn: first,
        receive_psn: first,
        receive_depth: MESSAGES,
        credits_are_window: seed.is_multiple_of(2),
        ..attributes()
    };
    let mut link = Simulation::new([attributes; 2].map(queue_pair), seed, Instant::now());
    link.format = format;
    link.fault_rate = fault_rate;

    let data = |id: usize| {
        seeded_bytes(
            id as u64,
            (id / 4 / 16 * MTU + id / 4 % 16).saturating_sub(8),
        )
    };
    let mut targets = Vec::new();
    for id in 0..MESSAGES {
        let to = link.nodes[1].writable(data(id).len());
        targets.push(to.key);
        link.nodes[0].post(work(id, data(id), to));
    }
    link.run(60 * SECOND);
    let [sender, receiver] = &mut link.nodes;
    assert_eq!((sender.error(), receiver.error()), (None, None));
    assert_eq!(sender.take_all().len(), MESSAGES / 4 * 3);

    let mut arrived = BTreeSet::new();
    let mut next = 0;
    for completion in receiver.take_all() {
        let is_it = |&id: &usize| match (&completion, id % 4) {
            (Completion::Received { data: got, .. }, 0) => *got == data(id),
            (
                Completion::ReceivedImmediate {
                    data: got,
                    immediate,
                },
                1,
            ) => (got, *immediate as usize) == (&data(id), id),
            (&Completion::Written { len, immediate }, 3) => {
                (len as usize, immediate as usize) == (data(id).len(), id)
            }
            _ => false,
        };
        let id = (next..MESSAGES).find(is_it);
        next = id.unwrap_or_else(|| panic!("seed {seed}: {completion:?}")) + 1;
        arrived.extend(id);
    }
    for (id, key) in targets.into_iter().enumerate().filter(|(id, _)| id % 4 > 1) {
        let placed = receiver.memory.revoke(key).unwrap();
        let is_whole = *placed == data(id);
        assert!(data(id).starts_with(&placed), "seed {seed}: {id}");
        assert!(is_whole || !arrived.contains(&id), "seed {seed}: {id}");
        arrived.extend((is_whole && id % 4 == 2).then_some(id));
    }
    arrived.len()
}

fn work(id: usize, data: Bytes, to: Segment) -> Work {
    let immediate = id as u32;
    let id = id as u64;
    match id % 4 {
        0 => Work::Send {
            id,
            data,
            invalidate: None,
        },
        1 => Work::SendImmediate {
            id,
            data,
            immediate,
        },
        2 => Work::Write { data, to },
        _ => Work::WriteImmediate {
            id,
            data,
            to,
            immediate,
        },
    }
}

#[test]
fn a_lost_packet_costs_only_its_own_message_and_no_receive() {
    // Three messages of three packets each, for two receives. One of the first two is hit.
    for (kind, lost) in [1, 3]
        .into_iter()
        .flat_map(|kind| (0..6).map(move |n| (kind, n)))
    {
        let mut link = link(Attributes {
            receive_depth: 2,
            ..attributes()
        });
        link.lose = Box::new(move |_, number| number == lost);
        let ids = [0, 4, 8].map(|id| id + kind);
        for id in ids {
            let to = link.nodes[1].writable(3 * MTU);
            link.nodes[0].post(work(id, seeded_bytes(id as u64, 3 * MTU), to));
        }
        link.run(SECOND);
        let others = ids.into_iter().filter(|id| id / 4 != lost / 3);
        assert_eq!(link.nodes[1].immediates(), Vec::from_iter(others));
        assert_eq!(link.nodes[1].counters().drops as usize, 2 - lost % 3);
        assert_eq!((link.sent[0].len(), link.sent[1].len()), (9, 0));
    }
}

#[test]
fn a_malformed_message_is_dropped_in_silence_and_the_next_arrives() {
    let send = |position: Position| {
        let extension = position.ends().then_some(SendExtension::Immediate(0));
        Operation::Send(position, extension)
    };
    let write =
        |position: Position, to| Operation::Write(position, to, position.ends().then_some(0));
    let mut qp = queue_pair(Attributes {
        receive_bytes: 2 * MTU,
        receive_depth: 1,
        ..attributes()
    });
    let to = qp.writable(MTU + 9);
    let bad_key = Segment { key: Key(0), ..to };
    let too_far = Segment {
        len: 2 * to.len,
        ..to
    };
    let messages: [&[(Operation, usize)]; 14] = [
        &[(send(First), MTU - 1), (send(Last), 1)],
        &[(send(First), MTU), (send(Middle), MTU - 4), (send(Last), 1)],
        &[(send(First), MTU), (send(Last), 0)],
        &[(send(First), MTU), (send(Middle), MTU), (send(Last), 1)],
        &[(send(Only), MTU + 1)],
        &[(send(Middle), MTU), (send(Last), 1)],
        &[(send(First), MTU), (write(Last, None), 9), (send(Last), 1)],
        &[(write(First, Some(to)), MTU), (write(Last, None), 8)],
        &[(write(First, Some(to)), MTU), (write(Last, None), 10)],
        &[(write(Only, Some(to.take(9))), 8)],
        &[(write(First, Some(bad_key)), MTU), (write(Last, None), 9)],
        &[(write(First, Some(too_far)), MTU)],
        // The next message interrupts these two.
        &[(send(First), MTU)],
        &[(write(First, Some(to)), MTU)],
    ];
    let mut psn = 0;
    for (index, message) in messages.into_iter().enumerate() {
        for &(operation, len) in message.iter().chain([&(only(7), 5)]) {
            psn += 1;
            qp.inject(psn, operation, len);
        }
        assert_eq!(qp.immediates(), [7], "message {index}");
        assert_eq!((qp.poll_transmit(Instant::now()), qp.error()), (None, None));
    }
}

#[test]
fn any_psn_resynchronises_unless_it_was_just_passed() {
    let mut qp = queue_pair(attributes());
    let psns = [0xFF_FFF0, 5, 5, 4, 0x70_0000, 0x10_0000, 0x10_0001];
    psns.into_iter()
        .for_each(|psn| qp.inject(psn, only(psn), 1));
    let arrived = [0xFF_FFF0, 5, 0x70_0000, 0x10_0000, 0x10_0001];
    assert_eq!((qp.immediates(), qp.counters().drops), (arrived.into(), 2));
}

#[test]
fn a_message_that_finds_no_receive_is_dropped() {
    let mut qp = queue_pair(Attributes {
        receive_depth: 1,
        ..attributes()
    });
    let to = qp.writable(1);
    qp.inject(0, only(0), 1);
    qp.inject(1, only(1), 1);
    qp.inject(2, Operation::Write(Only, Some(to), Some(2)), 1);
    assert_eq!(qp.immediates(), [0]);
    qp.inject(3, only(3), 1);
    assert_eq!(qp.immediates(), [3]);
}

#[test]
fn a_packet_of_a_reliable_connection_is_not_delivered() {
    let mut qp = queue_pair(attributes());
    let packet = Packet::new(Qpn::new(2), Psn::new(0), only(0), &b"rc"[..]);
    qp.handle_packet(&packet, Instant::now());
    assert_eq!((qp.immediates(), qp.counters().drops), (vec![], 1));
}

#[test]
fn a_flitfs_sender_keeps_within_the_receivers_room() {
    for room in [1, 3, 24, 96] {
        let [mut sender, mut receiver] = flitfs_link().nodes;
        let now = Instant::now();
        let mut bursts = Vec::new();
        receiver.set_receive_window(room);
        let to = receiver.writable(500 * MTU);
        sender.post(work(3, seeded_bytes(3, 500 * MTU), to));
        let carry = |from: &mut QueuePair, to: &mut QueuePair| {
            let packets = std::iter::from_fn(|| from.poll_transmit(now));
            packets.fold(0, |count, packet| {
                to.handle_packet(&packet.borrowed(), now);
                count + 1
            })
        };
        while let burst @ 1.. = carry(&mut sender, &mut receiver) {
            bursts.push(burst);
            carry(&mut receiver, &mut sender);
        }
        assert_eq!((bursts[0], bursts[1..].iter().max()), (16, Some(&room)));
        assert_eq!(receiver.immediates(), [3]);
    }
}

#[test]
fn losing_a_whole_window_only_delays_a_flitfs_sender() {
    let mut link = flitfs_link();
    link.lose = Box::new(|from, number| from == 0 && number < 20);
    for id in (1..100).step_by(4) {
        link.nodes[0].post(work(id, seeded_bytes(id as u64, 1), Segment::EMPTY));
    }
    link.run(SECOND);
    assert_eq!(link.nodes[1].immediates(), [81, 85, 89, 93, 97]);
    assert_eq!(link.nodes[0].poll_timeout(), None);
}

#[test]
fn an_empty_write_finds_out_whether_a_flitfs_peer_is_there() {
    for (lost, error) in [(3, None), (usize::MAX, Some(Status::RetryExceeded))] {
        let mut link = flitfs_link();
        link.lose = Box::new(move |_, number| number < lost);
        link.nodes[0].post(work(2, Bytes::new(), Segment::EMPTY));
        link.run(14 * SECOND);
        assert_eq!(link.nodes[0].error(), None);
        link.run(3 * SECOND);
        assert_eq!(link.nodes[0].error(), error);
    }
}

fn queue_pair(attributes: Attributes) -> QueuePair {
    let mut qp = QueuePair::new(attributes, Pool::default());
    qp.set_receive_window(32);
    qp
}

fn link(attributes: Attributes) -> Simulation<QueuePair> {
    Simulation::new([attributes; 2].map(queue_pair), 0, Instant::now())
}

fn flitfs_link() -> Simulation<QueuePair> {
    link(Attributes {
        credits_are_window: true,
        ..attributes()
    })
}

fn only(immediate: u32) -> Operation {
    Operation::Send(Only, Some(SendExtension::Immediate(immediate)))
}

impl QueuePair {
    fn writable(&mut self, len: usize) -> Segment {
        let buffer = Pool::default().take(len);
        self.expose(Memory::Writable(buffer)).unwrap()
    }

    /// Plays the peer, with a packet of `len` bytes that asks in vain for an ACK.
    fn inject(&mut self, psn: u32, operation: Operation, len: usize) {
        let payload = &seeded_bytes(0, len)[..];
        let packet = Packet {
            service: Service::Unreliable,
            ack_request: true,
            ..Packet::new(Qpn::new(2), Psn::new(psn), operation, payload)
        };
        self.handle_packet(&packet, Instant::now());
    }

    fn take_all(&mut self) -> Vec<Completion> {
        std::iter::from_fn(|| self.poll_completion()).collect()
    }

    /// Takes all completions, which must have immediate data.
    fn immediates(&mut self) -> Vec<usize> {
        let immediate = |completion| match completion {
            Completion::ReceivedImmediate { immediate, .. }
            | Completion::Written { immediate, .. } => immediate as usize,
            other => panic!("{other:?}"),
        };
        self.take_all().into_iter().map(immediate).collect()
    }
}

const FORMATS: [Format; 3] = [Format::Roce, Format::Opa9B, Format::Opa16B];
/// Four kinds, at 16 lengths around each of 4 packet boundaries.
const MESSAGES: usize = 4 * 16 * 4;
