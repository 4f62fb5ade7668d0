//! Immediate data and atomics.

use super::*;

fn fetch_add(target: Segment) -> Operation {
    Operation::Atomic(target.key, target.addr, Atomic::FetchAdd(1))
}

fn found(original: u64, msn: u32) -> Operation {
    Operation::AtomicAcknowledge(Aeth { syndrome: ACK, msn }, original)
}

#[test]
fn a_repeated_atomic_gets_its_saved_result_or_nothing() {
    let mut qp = queue_pair(attributes());
    let number = qp.number(10);
    for psn in 0..5 {
        qp.inject(psn, fetch_add(number), 0);
        assert_eq!(
            qp.drain_packets(),
            [(found(10 + u64::from(psn), psn + 1), psn)]
        );
    }
    // Only the last four are remembered, and a Read cannot take one's place.
    qp.inject(0, fetch_add(number), 0);
    qp.inject(1, fetch_add(number), 0);
    qp.inject(2, Operation::ReadRequest(Segment::EMPTY), 0);
    assert_eq!(qp.drain_packets(), [(found(11, 5), 1)]);
    assert_eq!(qp.revoke_and_read(number), 15u64.to_ne_bytes());
}

#[test]
fn an_atomic_needs_alignment_the_bounds_and_its_own_right() {
    type Target = fn(&mut QueuePair) -> Segment;
    let cases: [(Target, Status); 5] = [
        (|qp| qp.number(0).skip(4), Status::InvalidRequest),
        (|qp| qp.number(0).skip(8), Status::LocalAccess),
        (|qp| qp.writable(8), Status::LocalAccess),
        (|qp| qp.readable(8), Status::LocalAccess),
        (
            |qp| Segment {
                key: Key(0),
                ..qp.number(0)
            },
            Status::LocalAccess,
        ),
    ];
    for (target, status) in cases {
        let mut qp = queue_pair(attributes());
        let target = target(&mut qp);
        qp.inject(0, fetch_add(target), 0);
        assert_eq!(qp.error(), Some(status));
    }
}

#[test]
fn the_answer_to_an_atomic_or_a_read_must_be_of_its_kind() {
    let target = Segment {
        len: 8,
        ..Segment::EMPTY
    };
    let [mut adding, mut reading] = [attributes(); 2].map(queue_pair);
    let atomic = Atomic::FetchAdd(1);
    adding.post(Work::Atomic {
        id: 1,
        target,
        atomic,
    });
    reading.read(1, target);
    for (mut qp, wrong) in [
        (adding, Operation::ReadResponse(Position::Only, None)),
        (reading, found(0, 1)),
    ] {
        qp.drain_packets();
        qp.inject(0, wrong, 8);
        assert_eq!(qp.outcomes(), ["BadResponse 1"]);
    }
}

#[test]
fn a_write_with_immediate_data_waits_for_a_receive_at_its_last_packet() {
    let mut link = link(
        Attributes {
            receive_depth: 1,
            ..attributes()
        },
        0,
    );
    let to = link.nodes[1].writable(3 * MTU);
    let data = seeded_bytes(0, 3 * MTU);
    link.nodes[0].post(Work::SendImmediate {
        id: 1,
        data: data.clone(),
        immediate: 7,
    });
    link.nodes[0].post(Work::WriteImmediate {
        id: 2,
        data: data.clone(),
        to,
        immediate: 8,
    });
    link.run(Duration::from_millis(1));
    assert_eq!(link.nodes[1].outcomes(), ["received 768 bytes and 7"]);
    link.run(SECOND);
    assert_eq!(link.nodes[1].outcomes(), ["written 768 bytes and 8"]);
    assert_eq!(link.nodes[0].outcomes(), ["sent 1", "sent 2"]);
    assert_eq!(link.nodes[1].revoke_and_read(to), data);
    let [ours, peers] = link.nodes.map(|qp| qp.counters());
    assert_eq!((ours.retransmits, ours.rnr_naks_received), (1, 1));
    assert_eq!((peers.drops, peers.rnr_naks_sent), (1, 1));
}
