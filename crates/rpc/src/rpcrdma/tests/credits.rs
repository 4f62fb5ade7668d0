//! What does and does not change a requester's credits.

use super::*;

/// A requester with call 7 outstanding.
fn waiting() -> (RdmaRequester, Peer) {
    let (connection, mut server) = Peer::connect(LINUX);
    let mut requester = RdmaRequester::new(connection, Padding::Auto);
    requester
        .send(7, &call(7, &[]), &ReplySize::new(0))
        .unwrap();
    assert!(answer(&mut requester).is_none());
    assert_eq!(server.receive().0, inline_header(7, 128));
    (requester, server)
}

#[test]
fn a_grant_of_zero_is_one_and_a_large_one_is_clamped() {
    for (grant, window) in [
        (0, 1),
        (1, 1),
        (32, 32),
        (128, 128),
        (129, 128),
        (u32::MAX, 128),
    ] {
        let (mut requester, mut server) = waiting();
        assert_eq!(requester.window(), 1);
        server.send(inline_header(7, grant), &flat(&reply(7, &[])));
        assert_eq!(answer(&mut requester).unwrap().xid, 7);
        assert_eq!(requester.window(), window);
    }
}

#[test]
fn only_a_forward_reply_to_a_pending_call_grants() {
    let long_call = ChunkLists {
        reads: List(vec![ReadSegment {
            position: 0,
            segment: Segment {
                key: Key(1),
                len: 99,
                addr: 0,
            },
        }]),
        ..ChunkLists::default()
    };
    let long_call = Header {
        xid: 7,
        credits: 50,
        body: Body::NoMessage(long_call),
    };
    let strays = [
        (
            "a reverse Call with our XID",
            words(&[7, 1, 50, 0, 0, 0, 0, 7, 0, 2]),
        ),
        (
            "a long reverse Call with our XID",
            flat(&long_call.to_message()),
        ),
        (
            "a Reply to an unknown XID",
            words(&[8, 1, 50, 0, 0, 0, 0, 8, 1, 0]),
        ),
        ("XIDs that differ", words(&[7, 1, 50, 0, 0, 0, 0, 8, 1, 0])),
        ("a runt", words(&[7, 1, 50])),
        ("a runt with a type", words(&[7, 1, 50, 0])),
        ("no direction", words(&[7, 1, 50, 0, 0, 0, 0, 7])),
        ("another version", words(&[7, 2, 50, 0, 0, 0, 0, 7, 1, 0])),
        ("RDMA_MSGP", words(&[7, 1, 50, 2, 0, 0, 0, 0, 0, 7, 1, 0])),
        ("RDMA_DONE", words(&[7, 1, 50, 3])),
    ];
    for (what, stray) in strays {
        let (mut requester, mut server) = waiting();
        server.send_raw(stray);
        assert!(answer(&mut requester).is_none(), "{what}");
        assert_eq!(requester.window(), 1, "{what}");

        server.send(inline_header(7, 9), &flat(&reply(7, &[])));
        assert!(answer(&mut requester).unwrap().reply.is_ok(), "{what}");
        assert_eq!(requester.window(), 9, "{what}");
    }
}

#[test]
fn a_second_reply_to_one_call_grants_nothing() {
    let (mut requester, mut server) = waiting();
    for grant in [9, 50] {
        server.send(inline_header(7, grant), &flat(&reply(7, &[])));
    }
    assert!(answer(&mut requester).is_some());
    assert!(answer(&mut requester).is_none());
    assert_eq!(requester.window(), 9);
}

#[test]
fn an_error_ends_its_call_and_grants_nothing() {
    for (error, code) in [
        (words(&[7, 1, 50, 4, 2]), RdmaErrorCode::Chunk),
        (
            words(&[7, 1, 50, 4, 1, 2, 3]),
            RdmaErrorCode::Version { low: 2, high: 3 },
        ),
    ] {
        let (mut requester, mut server) = waiting();
        server.send_raw(error);
        let ended = answer(&mut requester).unwrap().reply;
        assert!(matches!(ended, Err(crate::Error::RpcOverRdma(got)) if got == code));
        assert_eq!(requester.window(), 1);
    }
}

#[test]
fn the_last_grant_to_arrive_holds_even_if_an_earlier_call_ends_later() {
    let (mut requester, mut server) = waiting();
    // Only call 8 has a key to revoke, so it ends after call 7, whose Reply comes second.
    requester
        .send(8, &call(8, &[]), &ReplySize::new(0).with_bulk(8000))
        .unwrap();
    server.send(inline_header(8, 50), &flat(&reply(8, &[])));
    server.send(inline_header(7, 2), &flat(&reply(7, &[])));
    for xid in [7, 8] {
        assert_eq!(answer(&mut requester).unwrap().xid, xid);
        assert_eq!(requester.window(), 2);
    }
}
