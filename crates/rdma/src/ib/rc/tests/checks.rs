//! Keys, bounds, rights and lengths.

use Position::{First, Last, Middle, Only};

use super::*;

fn assert_refused(qp: &mut QueuePair, psn: u32, syndrome: Syndrome, status: Status) {
    let sent = qp.drain_packets();
    assert!(
        matches!(sent[..], [(Operation::Acknowledge(aeth), named)] if aeth.syndrome == syndrome && named == psn),
        "{sent:?}"
    );
    assert_eq!(qp.error(), Some(status));
}

#[test]
fn an_access_needs_the_key_the_bounds_and_the_right() {
    type Corrupt = fn(&mut QueuePair, Segment, Segment) -> Segment;
    let corruptions: [Corrupt; 7] = [
        |_, good, _| Segment {
            key: Key(!good.key.0),
            ..good
        },
        |_, good, _| Segment {
            addr: good.addr - 1,
            ..good
        },
        |_, good, _| Segment {
            addr: good.addr + 1,
            ..good
        },
        |_, good, _| Segment {
            addr: u64::MAX,
            ..good
        },
        |_, _, other_right| other_right,
        |qp, good, _| {
            qp.post(Work::Revoke {
                id: 0,
                key: good.key,
            });
            good
        },
        |qp, good, _| {
            qp.memory.invalidate(good.key).unwrap();
            good
        },
    ];
    for (corrupt, is_read) in corruptions
        .into_iter()
        .flat_map(|corrupt| [(corrupt, false), (corrupt, true)])
    {
        let mut qp = queue_pair(attributes());
        let readable = qp.readable(8);
        let writable = qp.writable(8);
        let (operation, len) = if is_read {
            (
                Operation::ReadRequest(corrupt(&mut qp, readable, writable)),
                0,
            )
        } else {
            (
                Operation::Write(Only, Some(corrupt(&mut qp, writable, readable)), None),
                8,
            )
        };
        qp.inject(0, operation, len);
        assert_refused(&mut qp, 0, Syndrome::AccessError, Status::LocalAccess);
    }
}

#[test]
fn an_empty_access_needs_no_key() {
    let mut qp = queue_pair(attributes());
    let nowhere = Segment {
        key: Key(0),
        len: 0,
        addr: 0,
    };
    qp.inject(0, Operation::Write(Only, Some(nowhere), None), 0);
    qp.inject(1, Operation::ReadRequest(nowhere), 0);
    assert_eq!(
        qp.drain_packets(),
        [(
            Operation::ReadResponse(
                Only,
                Some(Aeth {
                    syndrome: ACK,
                    msn: 2
                })
            ),
            1
        )]
    );
}

#[test]
fn revoking_stops_an_access_that_is_under_way() {
    let mut qp = queue_pair(attributes());
    let target = qp.writable(2 * MTU);
    qp.inject(0, Operation::Write(First, Some(target), None), MTU);
    qp.post(Work::Revoke {
        id: 0,
        key: target.key,
    });
    qp.inject(1, Operation::Write(Last, None, None), MTU);
    assert_refused(&mut qp, 1, Syndrome::AccessError, Status::LocalAccess);

    let mut qp = queue_pair(attributes());
    let source = qp.readable(2 * MTU);
    qp.inject(0, Operation::ReadRequest(source), 0);
    qp.poll_transmit(Instant::now());
    qp.post(Work::Revoke {
        id: 0,
        key: source.key,
    });
    assert_refused(&mut qp, 1, Syndrome::AccessError, Status::LocalAccess);
}

#[test]
fn a_key_can_be_invalidated_once() {
    let mut qp = queue_pair(attributes());
    let send = Operation::Send(Only, Some(SendExtension::Invalidate(qp.writable(1).key)));
    qp.inject(0, send, 1);
    qp.inject(1, send, 2);
    assert_refused(&mut qp, 1, Syndrome::AccessError, Status::LocalAccess);
    assert_eq!(qp.outcomes(), ["received 1 bytes"]);
}

#[test]
fn packets_of_a_wrong_length_order_or_kind_are_invalid() {
    type Script = fn(Segment) -> Vec<(Operation, usize)>;
    let scripts: [Script; 11] = [
        |_| vec![(Operation::Send(Middle, None), MTU)],
        |_| vec![(Operation::Send(First, None), MTU - 4)],
        |_| vec![(SEND_ONLY, MTU + 4)],
        |_| vec![(Operation::Send(First, None), MTU), (SEND_ONLY, 1)],
        |_| {
            vec![
                (Operation::Send(First, None), MTU),
                (Operation::Send(Last, None), 0),
            ]
        },
        |_| {
            vec![
                (Operation::Send(First, None), MTU),
                (Operation::Write(Last, None, None), 1),
            ]
        },
        |to| vec![(Operation::Write(Only, Some(to.take(4)), None), 5)],
        |to| vec![(Operation::Write(Only, Some(to.take(4)), None), 3)],
        |to| {
            vec![
                (Operation::Write(First, Some(to), None), MTU),
                (Operation::Write(Middle, None, None), MTU),
            ]
        },
        |to| {
            vec![
                (Operation::Write(First, Some(to), None), MTU),
                (Operation::ReadRequest(to.take(0)), 0),
            ]
        },
        |_| vec![(Operation::Unsupported(0x1C), 28)],
    ];
    for script in scripts {
        let mut qp = queue_pair(attributes());
        let packets = script(qp.writable(2 * MTU));
        (0..)
            .zip(&packets)
            .for_each(|(psn, &(operation, len))| qp.inject(psn, operation, len));
        assert_refused(
            &mut qp,
            packets.len() as u32 - 1,
            Syndrome::InvalidRequest,
            Status::InvalidRequest,
        );
    }
}

#[test]
fn more_reads_than_agreed_are_invalid() {
    let mut qp = queue_pair(attributes());
    let read = Operation::ReadRequest(qp.readable(1));
    (0..5).for_each(|psn| qp.inject(psn, read, 0));
    assert_refused(&mut qp, 4, Syndrome::InvalidRequest, Status::InvalidRequest);
}

#[test]
fn a_message_too_long_for_the_receive_buffer_fails_at_both_ends() {
    let mut link = link(attributes(), 0);
    (1..)
        .zip([4 * MTU, 4 * MTU + 1, 1])
        .for_each(|(id, len)| link.nodes[0].send(id, len));
    link.run(SECOND);
    assert_eq!(
        link.nodes[0].outcomes(),
        ["sent 1", "RemoteInvalidRequest 2", "Flushed 3"]
    );
    assert_eq!(link.nodes[1].outcomes(), ["received 1024 bytes"]);
    assert_eq!(link.nodes[1].error(), Some(Status::ReceiveTooLong));
}

#[test]
fn a_response_must_fit_its_request() {
    let response = Operation::ReadResponse(Only, None);
    for len in [4, 6] {
        let mut qp = queue_pair(attributes());
        qp.read(
            1,
            Segment {
                key: Key(1),
                len: 5,
                addr: 0,
            },
        );
        qp.drain_packets();
        qp.inject(0, response, len);
        assert_eq!(qp.outcomes(), ["BadResponse 1"]);
    }
    let mut qp = queue_pair(attributes());
    qp.send(1, 5);
    qp.drain_packets();
    qp.inject(0, response, 5);
    assert_eq!(qp.outcomes(), ["BadResponse 1"]);
}

#[test]
fn work_that_cannot_be_done_fails_before_it_is_sent() {
    let segment = Segment {
        key: Key(1),
        len: 4,
        addr: 0,
    };
    let read = |offset| Work::Read {
        id: 1,
        into: Pool::default().take(4),
        parts: vec![(offset, segment)],
    };
    for (initiator_depth, work, outcome) in [
        (
            4,
            Work::Write {
                data: seeded_bytes(0, 5),
                to: segment,
            },
            "LocalLength write",
        ),
        (4, read(1), "LocalLength 1"),
        (4, read(usize::MAX), "LocalLength 1"),
        (0, read(0), "ReadsNotOffered 1"),
    ] {
        let mut qp = queue_pair(Attributes {
            initiator_depth,
            ..attributes()
        });
        qp.post(work);
        assert_eq!(
            (qp.outcomes(), qp.drain_packets()),
            (vec![outcome.to_owned()], vec![])
        );
    }
}

#[test]
fn an_empty_read_completes_in_order_with_other_reads() {
    let mut link = link(attributes(), 0);
    let from = link.nodes[1].readable(9);
    link.nodes[0].read(1, from);
    link.nodes[0].read(2, from.take(0));
    link.run(SECOND);
    assert_eq!(link.nodes[0].outcomes(), ["read 1", "read 2"]);
}

#[test]
fn no_sequence_of_packets_causes_a_panic() {
    let mut rng = fastrand::Rng::with_seed(3);
    let mut errors = std::collections::BTreeSet::new();
    for _ in 0..2000 {
        let mut qp = queue_pair(attributes());
        let regions = [qp.readable(3 * MTU), qp.writable(3 * MTU)];
        qp.send(1, 2 * MTU);
        qp.read(2, regions[0]);
        for _ in 0..12 {
            let len = rng.choice([0, 1, MTU, MTU, MTU, 3 * MTU]).unwrap();
            let segment = Segment {
                len: rng.choice([0, 1, 256, 768, u32::MAX]).unwrap(),
                ..rng.choice(regions).unwrap()
            };
            let position = Position::new(rng.bool(), rng.bool());
            let operation = match rng.u8(..6) {
                0 => Operation::Send(
                    position,
                    rng.bool().then_some(SendExtension::Invalidate(segment.key)),
                ),
                1 => Operation::Write(position, position.starts().then_some(segment), None),
                2 => Operation::ReadRequest(segment),
                3 => Operation::ReadResponse(position, None),
                _ => acknowledge(rng.choice([ACK, Syndrome::SequenceError]).unwrap(), 0),
            };
            qp.drain_packets();
            qp.inject(rng.u32(..5), operation, len);
            qp.handle_timeout(Instant::now() + rng.u32(..2) * SECOND);
        }
        errors.insert(format!("{:?}", qp.error()));
    }
    assert!(errors.len() >= 4, "{errors:?}");
}
