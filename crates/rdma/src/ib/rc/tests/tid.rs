//! OPFN and TID RDMA between two well-behaved ends.

use super::*;
use crate::ib::packet::{Tid, TidKind};
use crate::ib::simulation::DELAY;

pub(super) const SEGMENT: usize = 256 << 10;
pub(super) const MIB: usize = 1 << 20;

pub(super) fn omni_path() -> Attributes {
    Attributes {
        mtu: Mtu::OPA_MAX,
        send_psn: Psn::wide(0),
        receive_psn: Psn::wide(0),
        initiator_depth: 16,
        responder_resources: 16,
        receive_bytes: 32 << 10,
        credits_are_window: true,
        ..attributes()
    }
}

/// A 9B link on which `prepare` has set each end up, and one packet has gone each way.
fn link_after_first_packets(
    attributes: Attributes,
    prepare: impl Fn(usize, &mut QueuePair),
) -> Simulation<QueuePair> {
    let mut link = link(attributes, 0);
    link.format = Format::Opa9B;
    for (side, qp) in link.nodes.iter_mut().enumerate() {
        qp.set_receive_window(512);
        prepare(side, qp);
        qp.write(Segment::EMPTY);
    }
    link.run(SECOND);
    link
}

/// Two ends that have agreed on TID RDMA, and whose next ordinary PSN is 2.
pub(super) fn tid_link(
    attributes: Attributes,
    pools: [&TidPool; 2],
    qpn: u32,
) -> Simulation<QueuePair> {
    let mut link = link_after_first_packets(attributes, |side, qp| {
        qp.enable_opfn(pools[side], Qpn::new(qpn), true)
    });
    link.sent = Default::default();
    link
}

pub(super) fn tid_link_with_default_pools() -> Simulation<QueuePair> {
    tid_link(omni_path(), [&TidPool::default(), &TidPool::default()], 2)
}

/// The PSNs of the packets with one of `opcodes`.
pub(super) fn with_opcodes(packets: &[(Operation, u32)], opcodes: &[u8]) -> Vec<u32> {
    let matching = packets
        .iter()
        .filter(|(operation, _)| opcodes.contains(&operation.opcode()));
    matching.map(|&(_, psn)| psn).collect()
}

pub(super) const DATA: &[u8] = &[0xE2, 0xE3];

/// Writes `len` bytes from end 0, and follows them with Send `id`.
pub(super) fn write_and_send(link: &mut Simulation<QueuePair>, len: usize, id: u64) -> Segment {
    let to = link.nodes[1].writable(len);
    link.nodes[0].write(to);
    link.nodes[0].send(id, 1);
    to
}

pub(super) fn assert_delivered(link: &mut Simulation<QueuePair>, to: Segment) {
    assert_eq!(link.nodes[0].outcomes(), ["sent 1"]);
    assert_eq!(link.nodes[1].outcomes(), ["received 1 bytes"]);
    assert!(link.nodes[1].revoke_and_read(to) == seeded_bytes(0, to.len as usize));
}

#[test]
fn opfn_is_requested_once_without_a_completion_and_tid_rdma_needs_both_ends() {
    let pool = TidPool::default();
    // Whether the peer takes part and converts, and whether we then ask and use TID RDMA.
    for (mtu, peer, asks, supports_tid) in [
        (Mtu::OPA_MAX, Some(true), true, true),
        (Mtu::MAX, Some(true), true, true),
        (Mtu::OPA_MAX, Some(false), true, false),
        (Mtu::OPA_MAX, None, false, false),
        (Mtu::within(2048).unwrap(), Some(true), false, false),
    ] {
        let mut link = link_after_first_packets(Attributes { mtu, ..omni_path() }, |side, qp| {
            [Some(true), peer][side]
                .inspect(|&supports_tid| qp.enable_opfn(&pool, Qpn::new(2), supports_tid));
        });
        let to = write_and_send(&mut link, MIB, 1);
        link.run(SECOND);
        assert_delivered(&mut link, to);
        let atomic = Atomic::CompareSwap {
            compare: 0x0080_07EE_0020_1841,
            swap: 0,
        };
        let is_request =
            |sent: &&(Operation, u32)| sent.0 == Operation::Atomic(Key(0), u64::MAX, atomic);
        assert_eq!(
            link.sent[0].iter().filter(is_request).count(),
            usize::from(asks)
        );
        let segments = link.nodes.map(|qp| qp.counters().tid_write_segments);
        assert_eq!(segments, [4 * u64::from(supports_tid); 2]);
    }
}

#[test]
fn only_large_transfers_of_whole_pages_at_the_receiving_end_are_converted() {
    for (offset, len, segments) in [
        (0, SEGMENT, 1),
        (4096, SEGMENT + 4096, 2),
        (0, SEGMENT - 4096, 0),
        (0, SEGMENT + 8, 0),
        (8, SEGMENT, 0),
    ] {
        let mut link = tid_link_with_default_pools();
        let to = link.nodes[1].writable(offset + len);
        let from = link.nodes[1].readable(len);
        link.nodes[0].write(to.skip(offset as u32));
        let into = Pool::default().take(offset + len);
        link.nodes[0].post(Work::Read {
            id: 1,
            into,
            parts: vec![(offset, from)],
        });
        link.run(SECOND);
        let Some(Ok(Completion::Read { buffer, .. })) = link.nodes[0].poll_completion() else {
            panic!("no Read");
        };
        assert!(buffer[offset..] == seeded_bytes(0, len));
        assert!(link.nodes[1].revoke_and_read(to)[offset..] == seeded_bytes(0, len));
        for counters in link.nodes.map(|qp| qp.counters()) {
            assert_eq!(
                (counters.tid_write_segments, counters.tid_read_segments),
                (segments, segments)
            );
        }
    }
}

#[test]
fn a_mebibyte_of_tid_rdma_takes_four_segments_and_no_retransmission() {
    let mut link = tid_link_with_default_pools();
    let to = link.nodes[1].writable(MIB);
    let from = link.nodes[1].readable(MIB);
    link.nodes[0].write(to);
    link.nodes[0].read(1, from);
    link.run(SECOND);
    let [ours, peers] = &link.sent;
    assert_eq!(with_opcodes(ours, &[0xE0]), [2]);
    assert_eq!(with_opcodes(peers, &[0xE1]), [2, 3, 4, 5]);
    assert_eq!(with_opcodes(ours, DATA), Vec::from_iter(0..128));
    assert_eq!(with_opcodes(ours, &[0xE3]), [127]);
    // The Read waits for the Write's data.
    assert_eq!(psns(&ours[129..]), [6, 38, 70, 102]);
    assert_eq!(with_opcodes(peers, &[0xE5]), Vec::from_iter(0..128));
    assert_eq!(link.nodes[0].outcomes(), ["read 1"]);
}

#[test]
fn replies_as_nfs_sends_them_keep_four_segments_in_flight() {
    let mut link = tid_link_with_default_pools();
    for id in 0..8 {
        write_and_send(&mut link, MIB, id);
    }
    // A round trip for each mebibyte, one for the first RESP, and one for the window to open.
    link.run((8 + 2) * 2 * DELAY + DELAY);
    assert_eq!(link.nodes.each_mut().map(|qp| qp.outcomes().len()), [8, 8]);
    assert_eq!(link.nodes[0].counters().retransmits, 0);
}

#[test]
fn no_more_is_in_flight_than_the_peer_has_room_for_even_within_a_segment() {
    let mut link = tid_link_with_default_pools();
    link.nodes[1].set_receive_window(12);
    let to = write_and_send(&mut link, MIB, 1);
    link.run(3 * DELAY);
    assert_eq!(with_opcodes(&link.sent[0], DATA).len(), 12);
    link.run(30 * DELAY);
    assert_delivered(&mut link, to);
}

#[test]
fn a_long_transfer_moves_on_to_a_new_generation() {
    let mut link = tid_link_with_default_pools();
    let to = write_and_send(&mut link, 17 * MIB, 1);
    link.run(SECOND);
    assert_delivered(&mut link, to);
    let expected = Vec::from_iter((0..63 * 32).chain(1 << 11..(1 << 11) + 5 * 32));
    assert_eq!(with_opcodes(&link.sent[0], DATA), expected);

    let from = link.nodes[1].readable(17 * MIB);
    link.nodes[0].read(2, from);
    link.run(SECOND);
    assert_eq!(link.nodes[0].outcomes(), ["read 2"]);
    assert_eq!(with_opcodes(&link.sent[1], &[0xE5]), expected);
}

#[test]
fn a_gap_in_the_data_draws_a_nak_and_needs_no_resync() {
    let mut link = tid_link_with_default_pools();
    link.lose = Box::new(|from, count| (from, count) == (0, 2 + 20));
    let to = write_and_send(&mut link, SEGMENT, 1);
    link.run(10 * DELAY);
    assert_delivered(&mut link, to);
    assert_eq!(
        with_opcodes(&link.sent[0], DATA),
        Vec::from_iter((0..32).chain(20..32))
    );
    assert_eq!(link.nodes[0].counters().tid_resyncs, 0);
}

#[test]
fn a_lost_tail_holds_the_send_back_until_a_resync_renumbers_what_is_left() {
    let mut link = tid_link_with_default_pools();
    link.lose = Box::new(|from, count| from == 0 && (2 + 30..2 + 32).contains(&count));
    let to = write_and_send(&mut link, SEGMENT, 1);
    link.run(20 * DELAY);
    assert!(link.nodes.iter().all(|qp| !qp.has_completions()));
    link.run(SECOND);
    assert_delivered(&mut link, to);
    assert_eq!(with_opcodes(&link.sent[0], &[0xE6]), [0x7FF]);
    assert_eq!(with_opcodes(&link.sent[0], DATA)[32..], [0x800, 0x801]);
    let answers = link.sent[1].iter().filter_map(|sent| match sent {
        (
            Operation::Tid(Tid {
                kind: TidKind::Ack { last_good, .. },
                ..
            }),
            0x7FF,
        ) => Some(last_good.value()),
        _ => None,
    });
    assert_eq!(Vec::from_iter(answers), [29]);
    assert_eq!(link.nodes[0].counters().tid_resyncs, 1);
}

#[test]
fn lost_acks_cost_a_resync_and_no_data() {
    let mut link = tid_link_with_default_pools();
    link.lose = Box::new(|from, count| from == 1 && (1..4).contains(&count));
    let to = link.nodes[1].writable(SEGMENT);
    link.nodes[0].write(to);
    link.run(SECOND);
    let counters = link.nodes[0].counters();
    assert_eq!(
        (
            counters.tid_resyncs,
            counters.retransmits,
            link.nodes[0].is_drained()
        ),
        (1, 0, true)
    );
}

#[test]
fn a_lost_read_response_is_asked_for_again_from_within_its_entry() {
    let mut link = tid_link_with_default_pools();
    link.lose = Box::new(|from, count| (from, count) == (1, 11));
    let from = link.nodes[1].readable(SEGMENT);
    link.nodes[0].read(1, from);
    link.run(5 * DELAY);
    assert_eq!(link.nodes[0].outcomes(), ["read 1"]);
    assert_eq!(psns(&link.sent[0]), [2, 2 + 11]);
    assert_eq!(psns(&link.sent[1]), Vec::from_iter((0..32).chain(11..32)));
}

#[test]
fn a_loss_before_negotiation_does_not_make_a_late_peer_cost_a_resync() {
    let mut link = link(omni_path(), 0);
    link.format = Format::Opa9B;
    link.lose = Box::new(|from, count| (from, count) == (0, 0));
    for qp in &mut link.nodes {
        qp.set_receive_window(512);
        qp.enable_opfn(&TidPool::default(), Qpn::new(2), true);
    }
    link.nodes[0].write(Segment::EMPTY);
    link.nodes[0].write(Segment::EMPTY);
    link.run(SECOND);
    let to = link.nodes[1].writable(SEGMENT);
    link.nodes[0].write(to);
    link.run(SECOND);

    // The data has been timed. From here on, nothing comes back but the RESP.
    link.sent = Default::default();
    link.lose = Box::new(|from, count| from == 1 && count > 0);
    link.nodes[0].write(to);
    for (millis, resyncs) in [(9, 0), (2, 1)] {
        link.run(Duration::from_millis(millis));
        assert_eq!(link.nodes[0].counters().tid_resyncs, resyncs);
    }
}
