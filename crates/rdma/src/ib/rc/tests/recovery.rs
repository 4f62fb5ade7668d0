//! Loss, lateness and windows, packet by packet.

use super::*;
use crate::ib::packet::RnrTimer;
use crate::ib::simulation::DELAY;

fn writing(attributes: Attributes, packets: usize) -> QueuePair {
    let mut qp = queue_pair(attributes);
    let to = Segment {
        key: Key(1),
        len: (packets * MTU) as u32,
        addr: 0,
    };
    qp.post(Work::Write {
        data: seeded_bytes(0, packets * MTU),
        to,
    });
    qp
}

#[test]
fn a_gap_draws_one_nak_and_a_duplicate_draws_an_ack() {
    let mut qp = queue_pair(attributes());
    qp.inject(0, SEND_ONLY, 1);
    assert_eq!(qp.drain_packets(), [(acknowledge(ACK, 1), 0)]);
    qp.inject(2, SEND_ONLY, 3);
    assert_eq!(
        qp.drain_packets(),
        [(acknowledge(Syndrome::SequenceError, 1), 1)]
    );
    qp.inject(3, SEND_ONLY, 4);
    assert_eq!(qp.drain_packets(), []);
    qp.inject(0, SEND_ONLY, 1);
    assert_eq!(qp.drain_packets(), [(acknowledge(ACK, 1), 0)]);
    qp.inject(1, SEND_ONLY, 2);
    assert_eq!(qp.outcomes(), ["received 1 bytes", "received 2 bytes"]);
}

#[test]
fn a_nak_goes_back_once_and_halves_the_window() {
    let mut qp = writing(attributes(), 500);
    assert_eq!(qp.drain_packets().len(), 64);
    qp.inject(10, acknowledge(Syndrome::SequenceError, 0), 0);
    assert_eq!(
        psns(&qp.drain_packets()),
        (10..10 + (64 + 10) / 2).collect::<Vec<_>>()
    );
    qp.inject(10, acknowledge(Syndrome::SequenceError, 0), 0);
    assert_eq!(qp.drain_packets(), []);
}

#[test]
fn an_ack_of_what_was_never_sent_is_ignored() {
    let mut qp = queue_pair(attributes());
    qp.send(1, 1);
    qp.inject(0, acknowledge(ACK, 1), 0);
    qp.drain_packets();
    qp.inject(1, acknowledge(Syndrome::AccessError, 1), 0);
    assert!(qp.outcomes().is_empty());
}

#[test]
fn only_a_flitfs_peers_credits_set_the_window() {
    for (credits_are_window, first, then) in [(true, 16, 6), (false, 64, 128)] {
        let mut qp = writing(
            Attributes {
                credits_are_window,
                ..attributes()
            },
            500,
        );
        assert_eq!(qp.drain_packets().len(), first);
        qp.inject(
            first as u32 - 1,
            acknowledge(Syndrome::Ack(Credits::within(6)), 0),
            0,
        );
        assert_eq!(qp.drain_packets().len(), then);
    }
}

#[test]
fn a_spurious_timeout_retransmits_only_one_packet() {
    let mut qp = writing(attributes(), 500);
    qp.drain_packets();
    qp.handle_timeout(qp.poll_timeout().unwrap());
    assert_eq!(psns(&qp.drain_packets()), [0]);
    qp.inject(15, acknowledge(ACK, 0), 0);
    assert_eq!(psns(&qp.drain_packets()), (64..16 + 80).collect::<Vec<_>>());
}

#[test]
fn a_lost_last_packet_is_repeated_after_milliseconds() {
    let mut link = link(attributes(), 0);
    link.lose = Box::new(|from, count| (from, count) == (0, 1));
    for id in [1, 2] {
        link.nodes[0].send(id, 1);
        link.run(Duration::from_millis(15));
    }
    assert_eq!(psns(&link.sent[0]), [0, 1, 1]);
    assert_eq!(link.nodes[0].outcomes(), ["sent 1", "sent 2"]);
}

#[test]
fn a_silent_peer_is_given_the_whole_timeout_and_then_all_work_is_flushed() {
    let mut link = link(attributes(), 0);
    link.lose = Box::new(|_, _| true);
    let from = link.nodes[1].readable(100 * MTU);
    let to = link.nodes[1].writable(1);
    link.nodes[0].send(1, 1);
    link.nodes[0].post(Work::Write {
        data: seeded_bytes(0, 1),
        to,
    });
    link.nodes[0].read(2, from);
    link.run(14 * SECOND);
    assert_eq!(link.nodes[0].error(), None);
    link.run(2 * SECOND);
    link.nodes[0].send(3, 1);
    link.nodes[0].post(Work::Revoke { id: 4, key: Key(1) });
    assert_eq!(
        link.nodes[0].outcomes(),
        [
            "revoked 4",
            "RetryExceeded 1",
            "Flushed write",
            "Flushed 2",
            "Flushed 3"
        ]
    );
    assert_eq!(link.nodes[0].drain_packets(), []);
}

#[test]
fn a_lost_read_response_is_requested_again_from_the_gap() {
    let mut link = link(attributes(), 0);
    link.lose = Box::new(|from, count| (from, count) == (1, 2));
    let from = link.nodes[1].readable(5 * MTU);
    link.nodes[0].read(1, from);
    link.run(5 * DELAY);
    let again = Operation::ReadRequest(from.skip(2 * MTU as u32));
    assert_eq!(
        link.sent[0],
        [(Operation::ReadRequest(from), 0), (again, 2)]
    );
    assert_eq!(link.nodes[0].outcomes(), ["read 1"]);
}

#[test]
fn an_ack_past_a_missing_read_response_completes_nothing() {
    let mut qp = queue_pair(attributes());
    qp.read(
        1,
        Segment {
            key: Key(1),
            len: 5,
            addr: 0,
        },
    );
    qp.send(2, 1);
    qp.drain_packets();
    qp.inject(1, acknowledge(ACK, 2), 0);
    assert!(qp.outcomes().is_empty());
    assert_eq!(psns(&qp.drain_packets()), [0, 1]);
    // Soft-RoCE may label a repeated response as the end of the original.
    qp.inject(0, Operation::ReadResponse(Position::Last, None), 5);
    qp.inject(1, acknowledge(ACK, 2), 0);
    assert_eq!(qp.outcomes(), ["read 1", "sent 2"]);
}

#[test]
fn reads_solicit_no_more_than_the_receive_window_or_the_agreed_depth() {
    let from = Segment {
        key: Key(1),
        len: 1000 * MTU as u32,
        addr: 0,
    };
    let mut qp = queue_pair(attributes());
    qp.set_receive_window(20);
    qp.read(1, from);
    assert_eq!(psns(&qp.drain_packets()), [0, 10]);

    let mut qp = queue_pair(attributes());
    (0..9).for_each(|id| qp.read(id, from.take(1)));
    assert_eq!(psns(&qp.drain_packets()), [0, 1, 2, 3]);
}

#[test]
fn rnr_retry_counts_repeats_and_seven_is_for_ever() {
    for rnr_retry in 0..=7 {
        let mut link = link(
            Attributes {
                rnr_retry,
                receive_depth: 1,
                ..attributes()
            },
            0,
        );
        (1..=3).for_each(|id| link.nodes[0].send(id, 1));
        link.run(20 * SECOND);
        let tries = psns(&link.sent[0]).iter().filter(|&&psn| psn == 1).count();
        if rnr_retry < 7 {
            assert_eq!(tries, 1 + usize::from(rnr_retry));
            assert_eq!(
                link.nodes[0].outcomes(),
                ["sent 1", "RnrRetryExceeded 2", "Flushed 3"]
            );
            continue;
        }
        assert!(tries > 1000);
        for _ in 1..=3 {
            assert_eq!(link.nodes[1].outcomes(), ["received 1 bytes"]);
            link.run(SECOND);
        }
        assert_eq!(link.nodes[0].outcomes(), ["sent 1", "sent 2", "sent 3"]);
    }
}

#[test]
fn an_rnr_nak_is_waited_out_whatever_follows_it() {
    let mut qp = queue_pair(Attributes {
        rnr_retry: 1,
        ..attributes()
    });
    qp.send(1, 1);
    qp.drain_packets();
    let before = Instant::now();
    let not_ready = Syndrome::ReceiverNotReady(RnrTimer(0));
    for syndrome in [not_ready, Syndrome::SequenceError, not_ready] {
        qp.inject(0, acknowledge(syndrome, 0), 0);
    }
    assert_eq!(qp.drain_packets(), []);
    let deadline = qp.poll_timeout().unwrap();
    assert!(deadline >= before + Duration::from_millis(655));
    qp.handle_timeout(deadline);
    assert_eq!(qp.drain_packets(), [(SEND_ONLY, 0)]);
}

/// A queue pair whose standard peer has asked for 300 packets in one Read.
fn answering_a_long_read() -> QueuePair {
    let mut qp = queue_pair(Attributes {
        paces_responses: true,
        ..attributes()
    });
    let source = qp.readable(300 * MTU);
    qp.inject(0, Operation::ReadRequest(source), 0);
    qp
}

const MARKER: Operation = Operation::Write(Position::Only, Some(Segment::EMPTY), None);

#[test]
fn responses_to_a_standard_peer_leave_as_the_markers_between_them_are_acknowledged() {
    let mut qp = answering_a_long_read();
    let sent = qp.drain_packets();
    assert_eq!(sent.len(), 130);
    assert_eq!([sent[64], sent[129]], [(MARKER, 0), (MARKER, 1)]);
    // The ACK of this Send must not pass the responses that wait.
    qp.inject(300, SEND_ONLY, 1);
    assert_eq!(qp.drain_packets(), []);
    qp.inject(0, acknowledge(ACK, 1), 0);
    assert_eq!(
        psns(&qp.drain_packets()),
        (128..192).chain([2]).collect::<Vec<_>>()
    );
    qp.inject(2, acknowledge(ACK, 3), 0);
    let rest = (192..256).chain([3]).chain(256..=300);
    assert_eq!(psns(&qp.drain_packets()), rest.collect::<Vec<_>>());
}

#[test]
fn a_lost_marker_is_repeated() {
    let mut qp = answering_a_long_read();
    qp.drain_packets();
    qp.handle_timeout(qp.poll_timeout().unwrap());
    assert_eq!(qp.drain_packets(), [(MARKER, 0)]);
}

#[test]
fn responses_do_not_wait_for_a_marker_that_is_stuck_behind_a_refused_send() {
    let mut qp = answering_a_long_read();
    qp.send(1, 1);
    qp.drain_packets();
    let not_ready = Syndrome::ReceiverNotReady(RnrTimer(0));
    qp.inject(0, acknowledge(not_ready, 0), 0);
    assert_eq!(psns(&qp.drain_packets()), (128..300).collect::<Vec<_>>());
}
