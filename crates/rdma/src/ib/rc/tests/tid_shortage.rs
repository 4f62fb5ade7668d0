//! TID RDMA when flows or entries run short.

use super::tid::{
    DATA, MIB, SEGMENT, assert_delivered, omni_path, tid_link, with_opcodes, write_and_send,
};
use super::*;
use crate::ib::simulation::DELAY;
use crate::ib::tid::ReadRequester;

/// Stands in for another connection, which holds a flow and a segment's entries until it is
/// dropped.
fn hold_resources(pool: &TidPool) -> ReadRequester {
    let params = opfn::TidParams::agree(opfn::PARAMETERS, Mtu::OPA_MAX).unwrap();
    let mut reads = ReadRequester::new(
        params,
        pool.allocator(Qpn::new(99), Role::Requester),
        Mtu::OPA_MAX,
    );
    let len = SEGMENT as u32;
    reads
        .request(
            Segment {
                len,
                ..Segment::EMPTY
            },
            0,
            0,
        )
        .unwrap();
    reads
}

#[test]
fn a_write_that_waits_for_tids_uses_up_no_rnr_retries_of_a_later_send() {
    // Short of flows, or of entries; the Send posted behind the Write, or once that is done.
    for (rnr_retry, case) in (0..=7).flat_map(|rnr_retry| (0..4).map(move |case| (rnr_retry, case)))
    {
        let pool = if case < 2 {
            TidPool::new(1, 64)
        } else {
            TidPool::new(2, 4)
        };
        let is_behind = case % 2 == 0;
        let attributes = Attributes {
            rnr_retry,
            receive_depth: 0,
            ..omni_path()
        };
        let mut link = tid_link(attributes, [&TidPool::default(), &pool], 2);
        let holder = hold_resources(&pool);
        let to = link.nodes[1].writable(MIB);
        link.nodes[0].write(to);
        if is_behind {
            link.nodes[0].send(1, 1);
        }
        link.run(SECOND / 10);
        assert!(link.nodes[0].counters().rnr_naks_received > 7);
        assert_eq!(
            (link.nodes[0].error(), with_opcodes(&link.sent[0], DATA)),
            (None, vec![])
        );

        drop(holder);
        link.run(SECOND / 10);
        assert!(link.nodes[1].revoke_and_read(to) == seeded_bytes(0, MIB));
        if !is_behind {
            link.nodes[0].send(1, 1);
            link.run(SECOND / 10);
        }
        let refuses_send = |sent: &&(Operation, u32)| {
            matches!(
                sent,
                (
                    Operation::Acknowledge(Aeth {
                        syndrome: Syndrome::ReceiverNotReady(_),
                        ..
                    }),
                    6
                )
            )
        };
        let refusals = link.sent[1].iter().filter(refuses_send).count();
        if rnr_retry < 7 {
            assert_eq!(refusals, 1 + usize::from(rnr_retry));
            assert_eq!(link.nodes[0].outcomes(), ["RnrRetryExceeded 1"]);
        } else {
            assert!(refusals > 8 && link.nodes[0].error().is_none());
        }
    }
}

#[test]
fn waiting_for_tids_times_out_no_write_and_sends_no_read_request() {
    let pools = [TidPool::new(1, 4), TidPool::new(1, 4)];
    let attributes = Attributes {
        peer_timeout: SECOND / 10,
        ..omni_path()
    };
    let mut link = tid_link(attributes, pools.each_ref(), 2);
    let [ours, peers] = pools.each_ref().map(hold_resources);
    let to = write_and_send(&mut link, MIB, 1);
    let from = link.nodes[1].readable(MIB);
    link.run(SECOND);
    drop(peers);
    link.run(SECOND);
    assert_delivered(&mut link, to);

    link.sent = Default::default();
    link.nodes[0].read(2, from);
    link.run(SECOND);
    assert_eq!((&link.sent[0][..], pools[0].poll_woken()), (&[][..], None));
    drop(ours);
    assert_eq!(
        [pools[0].poll_woken(), pools[0].poll_woken()],
        [Some(Qpn::new(2)), None]
    );
    link.run(SECOND);
    assert_eq!(link.nodes[0].outcomes(), ["read 2"]);
}

#[test]
fn after_an_rnr_nak_a_write_resumes_behind_the_last_resp_that_arrived() {
    let mut link = tid_link(omni_path(), [&TidPool::default(), &TidPool::new(1, 8)], 2);
    // The second RESP; and the data, so that no more is granted meanwhile.
    link.lose =
        Box::new(|from, count| (from, count) == (1, 1) || (from == 0 && (2..34).contains(&count)));
    let to = write_and_send(&mut link, MIB, 1);
    link.run(SECOND);
    assert_delivered(&mut link, to);
    assert_eq!(with_opcodes(&link.sent[1], &[0x11])[0], 4);
    assert_eq!(with_opcodes(&link.sent[0], &[0xE0])[..2], [2, 3]);
}

/// How many segments each of four busy connections to one pool has finished, after `rounds`.
fn shares(pool: &TidPool, len: usize, rounds: u32) -> [u64; 4] {
    let mut links = [2, 3, 4, 5].map(|qpn| tid_link(omni_path(), [&TidPool::default(), pool], qpn));
    for (index, link) in links.iter_mut().enumerate() {
        // Two write to the pool's end, and it reads from the other two.
        let to = link.nodes[1].writable(len);
        let from = link.nodes[0].readable(len);
        for id in 0..4 {
            match index % 2 {
                0 => link.nodes[0].write(to),
                _ => link.nodes[1].read(id, from),
            }
        }
    }
    for _ in 0..rounds {
        links.iter_mut().for_each(|link| link.run(DELAY));
    }
    links
        .map(|link| link.nodes[1].counters())
        .map(|c| c.tid_write_segments + c.tid_read_segments)
}

#[test]
fn busy_connections_take_turns_at_the_entries() {
    let shares = shares(&TidPool::new(4, 8), 4 * MIB, 100);
    let least = shares.iter().min().unwrap();
    let most = shares.iter().max().unwrap();
    assert!(
        *least >= 10 && *most < 64 && most - least <= 2,
        "{shares:?}"
    );
}

#[test]
fn a_busy_connection_hands_its_flow_on_after_one_generation() {
    let shares = shares(&TidPool::new(1, 64), 5 * MIB, 100);
    assert!(
        shares.iter().all(|&segments| (1..=63).contains(&segments)),
        "{shares:?}"
    );
}

#[test]
fn a_peer_that_falls_silent_fails_at_both_ends_and_frees_the_pool() {
    let pool = TidPool::new(1, 16);
    let mut link = tid_link(omni_path(), [&TidPool::default(), &pool], 2);
    link.lose = Box::new(|from, count| from == 0 && count >= 10);
    write_and_send(&mut link, MIB, 1);
    write_and_send(&mut link, MIB, 2);
    link.run(14 * SECOND);
    assert_eq!(
        (link.nodes[0].error(), link.nodes[1].error(), pool.free()),
        (None, None, [0, 0])
    );
    link.run(3 * SECOND);
    assert_eq!(
        link.nodes[0].outcomes(),
        [
            "RetryExceeded write",
            "Flushed 1",
            "Flushed write",
            "Flushed 2"
        ]
    );
    assert_eq!(
        (link.nodes[1].error(), pool.free()),
        (Some(Status::RetryExceeded), [1, 16])
    );
    assert!(link.nodes[1].outcomes().is_empty());
}

#[test]
fn stalled_tid_reads_release_their_resources_to_other_connections() {
    for is_silent in [false, true] {
        let pool = TidPool::new(1, 16);
        let mut stuck = tid_link(
            Attributes {
                receive_depth: 0,
                ..omni_path()
            },
            [&pool, &TidPool::default()],
            2,
        );
        stuck.lose = Box::new(move |_, _| is_silent);
        stuck.nodes[0].send(1, 1);
        let mut other = tid_link(omni_path(), [&pool, &TidPool::default()], 3);
        for link in [&mut stuck, &mut other] {
            let from = link.nodes[1].readable(MIB);
            link.nodes[0].read(2, from);
        }
        for _ in 0..20 {
            stuck.run(SECOND / 10);
            other.run(SECOND / 10);
        }
        assert_eq!(
            (stuck.nodes[0].error(), other.nodes[0].outcomes()),
            (None, vec!["read 2".to_owned()])
        );
    }
}
