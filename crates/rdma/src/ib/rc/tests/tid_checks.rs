//! TID RDMA's keys and bounds, and packets that are not as they should be.

use super::tid::{MIB, SEGMENT, omni_path, tid_link, tid_link_with_default_pools, write_and_send};
use super::*;
use crate::ib::simulation::DELAY;

#[test]
fn a_revoked_key_takes_no_more_data_and_the_send_behind_it_never_arrives() {
    let mut link = tid_link_with_default_pools();
    let to = write_and_send(&mut link, 2 * MIB, 1);
    link.run(4 * DELAY);
    let written = link.nodes[1].revoke_and_read(to);
    assert!((1..2 * MIB).contains(&written.len()) && written == seeded_bytes(0, written.len()));
    link.run(10 * DELAY);
    assert_eq!(
        link.nodes[0].outcomes(),
        ["RemoteAccess write", "Flushed 1"]
    );
    assert_eq!(link.nodes[1].error(), Some(Status::LocalAccess));
    assert!(link.nodes[1].outcomes().is_empty());
}

#[test]
fn a_write_into_the_middle_of_a_deferred_region_leaks_no_earlier_contents() {
    let mut link = tid_link_with_default_pools();
    let pool = Pool::default();
    let room = link.nodes[1].expose(Memory::Deferred(pool.clone(), MIB));
    let room = room.unwrap();
    drop(pool.copy_from(&seeded_bytes(1, MIB)));
    link.nodes[0].write(room.skip(4096).take(SEGMENT as u32));
    link.run(SECOND);
    assert_eq!(link.nodes[1].counters().tid_write_segments, 1);
    assert!(
        link.nodes[1].revoke_and_read(room) == [&[0; 4096][..], &seeded_bytes(0, SEGMENT)].concat()
    );
}

#[test]
fn a_revoked_key_stops_a_tid_read() {
    let mut link = tid_link_with_default_pools();
    let from = link.nodes[1].readable(2 * MIB);
    link.nodes[0].read(1, from);
    link.run(2 * DELAY);
    link.nodes[1].post(Work::Revoke {
        id: 0,
        key: from.key,
    });
    link.run(10 * DELAY);
    assert_eq!(link.nodes[0].outcomes(), ["RemoteAccess 1"]);
}

#[test]
fn a_send_invalidates_a_key_for_later_writes_only_and_their_error_overtakes_nothing() {
    let mut link = tid_link_with_default_pools();
    let to = link.nodes[1].writable(2 * MIB);
    link.nodes[0].write(to);
    let data = seeded_bytes(0, 1);
    let invalidate = Some(to.key);
    link.nodes[0].post(Work::Send {
        id: 1,
        data,
        invalidate,
    });
    link.nodes[0].write(to);
    link.run(20 * DELAY);
    assert_eq!(link.nodes[0].outcomes(), ["sent 1", "RemoteAccess write"]);
    assert_eq!(link.nodes[1].outcomes(), ["received 1 bytes"]);
    assert!(link.nodes[1].revoke_and_read(to) == seeded_bytes(0, 2 * MIB));
}

#[test]
fn a_tid_transfer_is_checked_for_bounds_and_rights() {
    for (is_read, has_right) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut link = tid_link_with_default_pools();
        let [us, peer] = &mut link.nodes;
        let mut region = if is_read == has_right {
            peer.readable(MIB)
        } else {
            peer.writable(MIB)
        };
        region.len += 4096 * u32::from(has_right);
        if is_read {
            us.read(1, region)
        } else {
            us.write(region)
        }
        link.run(20 * DELAY);
        assert_eq!(
            link.nodes.map(|qp| qp.error()),
            [Some(Status::RemoteAccess), Some(Status::LocalAccess)]
        );
    }
}

#[test]
fn closing_does_not_acknowledge_a_send_that_was_still_held() {
    let mut link = tid_link_with_default_pools();
    write_and_send(&mut link, MIB, 1);
    link.run(2 * DELAY);
    link.nodes[1].flush();
    link.run(SECOND);
    assert!(link.nodes.iter_mut().all(|qp| qp.outcomes().is_empty()));
}

#[test]
fn a_second_opfn_request_replaces_the_first() {
    let mut link = tid_link_with_default_pools();
    let atomic = Atomic::CompareSwap {
        compare: 1,
        swap: 0,
    };
    let [us, peer] = &mut link.nodes;
    peer.inject(2, Operation::Atomic(Key(0), u64::MAX, atomic), 0);
    assert!(matches!(
        peer.drain_packets()[..],
        [(Operation::AtomicAcknowledge(_, 1), 2)]
    ));
    us.write(peer.writable(SEGMENT));
    peer.inject(3, us.drain_packets()[0].0, 0);
    assert_eq!(peer.error(), Some(Status::InvalidRequest));
}

#[test]
fn tid_data_must_match_its_entry_its_flow_and_our_job_key() {
    type Corrupt = fn(&mut crate::ib::packet::Tid, &mut Bytes);
    let cases: [(Corrupt, bool); 5] = [
        (|tid, _| tid.kdeth.offset += 64, true),
        (|tid, _| tid.kdeth.tid += 1, true),
        (|_, payload| payload.truncate(4096), true),
        (
            |tid, _| tid.qp = Qpn::new(tid.qp.value() + (1 << 11)),
            false,
        ),
        (|tid, _| tid.kdeth.job_key += 1, false),
    ];
    for ((corrupt, is_fatal), is_read) in cases
        .into_iter()
        .flat_map(|case| [(case, false), (case, true)])
    {
        let link = tid_link_with_default_pools();
        let now = link.now;
        let [mut source, mut sink] = link.nodes;
        if is_read {
            sink.read(1, source.readable(SEGMENT));
        } else {
            source.write(sink.writable(SEGMENT));
            sink.handle_packet(&source.poll_transmit(now).unwrap().borrowed(), now);
        }
        source.handle_packet(&sink.poll_transmit(now).unwrap().borrowed(), now);
        let mut data = source.poll_transmit(now).unwrap();
        let Operation::Tid(tid) = &mut data.operation else {
            panic!("{:?}", data.operation);
        };
        corrupt(tid, &mut data.payload);
        sink.handle_packet(&data.borrowed(), now);
        let status = if is_read {
            Status::BadResponse
        } else {
            Status::InvalidRequest
        };
        assert_eq!(
            (sink.error(), sink.counters().drops),
            (is_fatal.then_some(status), u64::from(!is_fatal))
        );
    }
}

#[test]
fn no_damage_to_a_header_or_a_list_causes_a_panic_or_a_leak() {
    let mut errors = std::collections::BTreeSet::new();
    let buffers = Pool::default();
    for seed in 0..1500 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let pool = TidPool::new(2, 8);
        let link = tid_link(omni_path(), [&TidPool::default(), &pool], 2);
        let mut now = link.now;
        let mut ends = link.nodes;
        let to = ends[1]
            .expose(Memory::Writable(buffers.take(2 * SEGMENT)))
            .unwrap();
        let into = buffers.take(SEGMENT);
        let parts = vec![(0, ends[1].readable(SEGMENT))];
        ends[0].post(Work::Read { id: 1, into, parts });
        ends[0].write(to);
        ends[0].send(2, 1);
        ends[0].write(to);
        for from in (0..2).cycle().take(16) {
            while let Some(packet) = ends[from].poll_transmit(now) {
                let mut bytes = Vec::new();
                packet.emit(Format::Opa9B, &mut bytes);
                if rng.u8(..if bytes.len() < 100 { 4 } else { 100 }) == 0 {
                    let index = rng.usize(..bytes.len().min(64));
                    bytes[index] ^= 1 << rng.u8(..8);
                }
                Packet::parse(&bytes, Format::Opa9B)
                    .inspect(|packet| ends[1 - from].handle_packet(packet, now));
            }
            now += rng.u32(..2) * SECOND / 20;
            ends[from].handle_timeout(now);
        }
        errors.extend(ends.map(|qp| format!("{:?}", qp.error())));
        assert_eq!(pool.free(), [2, 8]);
    }
    assert!(errors.len() >= 5, "{errors:?}");
}
