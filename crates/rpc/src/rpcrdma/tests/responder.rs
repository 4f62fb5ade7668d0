//! The chunks that a responder takes, and how it answers in them.

use flitfs_xdr::{Decoder, Unplaced, padded};

use super::*;
use crate::Error;
use crate::memory_grant::MemoryGrant;
use crate::rpcrdma::responder::ReplyContext;
use crate::transport::{Responder, ResponderEvent};

struct ResponderTest {
    responder: RdmaResponder,
    client: Peer,
}

impl ResponderTest {
    fn new(private_data: &[u8]) -> Self {
        let (connection, client) = Peer::connect(private_data);
        Self {
            responder: RdmaResponder::new(connection, &CreditPool::new(usize::MAX)),
            client,
        }
    }

    fn next_call(&mut self) -> Option<(Bytes, ReplyContext)> {
        match self.responder.poll_event(&mut context()) {
            Poll::Ready(Ok(ResponderEvent::Head(offer))) if offer.buffer_bytes.is_some() => {
                self.responder.fetch(offer, MemoryGrant::None);
                self.next_call()
            }
            Poll::Ready(Ok(ResponderEvent::Head(offer))) => Some((offer.head, offer.reply_context)),
            Poll::Ready(Ok(ResponderEvent::Whole(call))) => {
                Some((call.message, call.reply_context))
            }
            Poll::Ready(other) => panic!("{other:?}"),
            Poll::Pending => None,
        }
    }

    fn call(&mut self, body: Body, inline: &[u8]) -> Option<(Bytes, ReplyContext)> {
        self.client.send(
            Header {
                xid: 7,
                credits: 1,
                body,
            },
            inline,
        );
        self.next_call()
    }

    /// Makes a short call that offers `lists`, and has it answered with `reply`.
    fn exchange(&mut self, lists: &ChunkLists, reply: &Message) -> (Header, Bytes, Option<Key>) {
        let (_, reply_context) = self
            .call(Body::Message(lists.clone()), &flat(&call(7, &[])))
            .unwrap();
        self.responder
            .reply(reply_context, reply, MemoryGrant::None)
            .unwrap();
        self.responder.flush(&mut context()).unwrap();
        let (send, invalidated) = self.client.receive_raw().unwrap();
        let (header, inline) = Header::parse(&send).unwrap();
        (header, inline, invalidated)
    }

    /// A Read chunk of `bytes` in segments of at most `step`, each with a key of its own.
    fn expose_read_chunk(
        &mut self,
        position: usize,
        bytes: &[u8],
        step: usize,
    ) -> Vec<ReadSegment> {
        let expose = |piece| ReadSegment {
            position: position as u32,
            segment: self
                .client
                .0
                .expose_readable(Bytes::copy_from_slice(piece))
                .unwrap(),
        };
        bytes.chunks(step).map(expose).collect()
    }

    /// A chunk whose segments are full of zeros.
    fn offer(&mut self, lengths: &[usize]) -> Chunk {
        let expose = |&len| {
            let buffer = self.client.0.pool().copy_from(&vec![0; len]);
            self.client.0.expose_writable(buffer).unwrap()
        };
        Chunk(lengths.iter().map(expose).collect())
    }

    /// All that a chunk holds, up to the zeros that were never written.
    fn contents(&mut self, chunk: &Chunk) -> Vec<u8> {
        let mut contents = Vec::new();
        for segment in &chunk.0 {
            self.client.0.revoke(0, segment.key);
            let buffer = self.client.completion(|completion| match completion {
                Completion::Revoked { buffer, .. } => buffer,
                _ => None,
            });
            let end = contents.len() + segment.len as usize;
            contents.extend_from_slice(&buffer.unwrap());
            contents.resize(end, 0);
        }
        contents.truncate(
            contents
                .iter()
                .rposition(|&byte| byte != 0)
                .map_or(0, |last| last + 1),
        );
        contents
    }
}

fn read_list(reads: Vec<ReadSegment>) -> ChunkLists {
    ChunkLists {
        reads: List(reads),
        ..ChunkLists::default()
    }
}

#[test]
fn read_chunks_are_taken_with_or_without_padding_at_each_remainder() {
    for (first, second) in [(5000, 1), (5001, 2), (5002, 3), (5003, 4)] {
        for (pads, step) in [(false, 9999), (false, 777), (true, 9999), (true, first)] {
            let mut test = ResponderTest::new(LINUX);
            let call = call(7, &[pattern(first), pattern(second)]);
            let whole = flat(&call);
            let mut reads = Vec::new();
            for (position, len) in [(12, first), (16 + padded(first), second)] {
                let chunk = &whole[position..][..if pads { padded(len) } else { len }];
                reads.extend(test.expose_read_chunk(position, chunk, step));
            }
            assert_eq!(
                test.call(Body::Message(read_list(reads)), call.reduced())
                    .unwrap()
                    .0,
                whole
            );
        }
    }
}

#[test]
fn a_position_zero_chunk_stands_alone_or_around_other_chunks() {
    let call = call(7, &[pattern(3001)]);
    let mut test = ResponderTest::new(LINUX);
    let reads = test.expose_read_chunk(0, &flat(&call), 500);
    assert_eq!(
        test.call(Body::NoMessage(read_list(reads)), &[]).unwrap().0,
        flat(&call)
    );

    let reads = [
        test.expose_read_chunk(0, call.reduced(), 5),
        test.expose_read_chunk(12, &pattern(3001), 1000),
    ]
    .concat();
    assert_eq!(
        test.call(Body::NoMessage(read_list(reads)), &[]).unwrap().0,
        flat(&call)
    );
}

#[test]
fn each_write_chunk_takes_one_item_with_or_without_a_reply_chunk() {
    for offers_reply in [false, true] {
        let mut test = ResponderTest::new(LINUX);
        let items = [pattern(2501), pattern(0), pattern(7), pattern(4002)];
        let shapes: [&[usize]; 5] = [&[1000, 1, 2000, 50], &[100], &[], &[4002, 2], &[8, 8]];
        let offered = ChunkLists {
            writes: List(shapes.map(|lengths| test.offer(lengths)).into()),
            reply: offers_reply.then(|| test.offer(&[100, 100])),
            ..ChunkLists::default()
        };
        let (header, inline, _) = test.exchange(&offered, &reply(7, &items));

        let returned = lists(&header);
        assert!(matches!(header.body, Body::Message(_)));
        assert_eq!(header.credits, 64);
        assert_eq!(
            returned.writes.0.iter().map(lengths).collect::<Vec<_>>(),
            [
                vec![1000, 1, 1500, 0],
                vec![0],
                vec![],
                vec![4002, 0],
                vec![0, 0]
            ]
        );
        assert_eq!(
            returned.reply.as_ref().map(lengths),
            offers_reply.then(|| vec![0, 0])
        );
        let names = |lists: &ChunkLists| {
            lists
                .segments()
                .map(|s| (s.key, s.addr))
                .collect::<Vec<_>>()
        };
        assert_eq!(names(returned), names(&offered));
        // Only the item whose chunk was empty is inline, and only it is padded.
        let expected = [
            &words(&[7, 1, 2501, 0, 7])[..],
            &items[2],
            &[0],
            &words(&[4002, 0xe0e0_e0e0]),
        ];
        assert_eq!(inline, expected.concat());
        assert_eq!(test.contents(&offered.writes.0[0]), items[0]);
        assert_eq!(test.contents(&offered.writes.0[3]), items[3]);
    }
}

#[test]
fn the_whole_header_counts_against_the_inline_threshold() {
    let header_bytes = 28 + (8 + 3 * 16) + (8 + 2 * 16) + (4 + 2 * 16);
    let fitting = 4096 - header_bytes - 24;
    for len in [fitting, fitting + 1] {
        let mut test = ResponderTest::new(LINUX);
        let offered = ChunkLists {
            writes: List(vec![test.offer(&[4, 4, 4]), test.offer(&[4, 4])]),
            reply: Some(test.offer(&[3000, 3000])),
            ..ChunkLists::default()
        };
        let mut reply = reply(7, &[pattern(9), pattern(5)]);
        reply.put(&pattern(len)[..]);
        let (header, inline, _) = test.exchange(&offered, &reply);
        let in_chunk = test.contents(offered.reply.as_ref().unwrap());
        if len == fitting {
            assert_eq!((header_bytes + inline.len(), in_chunk.len()), (4096, 0));
        } else {
            assert!(matches!(header.body, Body::NoMessage(_)) && inline.is_empty());
            assert_eq!(
                lists(&header).reply.as_ref().unwrap().bytes(),
                reply.reduced().len()
            );
            assert_eq!(in_chunk, reply.reduced()[..24 + len]);
        }
        assert_eq!(test.contents(&offered.writes.0[1]), pattern(5));
    }
}

#[test]
fn a_reply_without_room_writes_nothing_and_ends_in_err_chunk() {
    let mut test = ResponderTest::new(b"");
    let writes = List(vec![test.offer(&[100]), test.offer(&[50, 49])]);
    let small_write = ChunkLists {
        writes,
        ..ChunkLists::default()
    };
    let small_reply = ChunkLists {
        reply: Some(test.offer(&[1000])),
        ..ChunkLists::default()
    };
    for (offered, len) in [
        (&small_write, 100),
        (&small_reply, 600),
        (&ChunkLists::default(), 600),
    ] {
        let (header, ..) = test.exchange(offered, &reply(7, &[pattern(len), pattern(len)]));
        assert_eq!(header.body, Body::Error(RdmaErrorCode::Chunk));
    }
    assert_eq!(test.contents(&small_write.writes.0[0]), []);
}

#[test]
fn bad_headers_get_an_error_or_silence_and_the_connection_lives() {
    let err_chunk = || Some(words(&[7, 1, 64, 4, 2]));
    let cases = [
        (
            "version",
            words(&[7, 2, 1, 0, 0, 0, 0, 7]),
            Some(words(&[7, 2, 64, 4, 1, 1, 1])),
        ),
        (
            "unknown type",
            words(&[7, 1, 1, 9, 0, 0, 0, 7]),
            err_chunk(),
        ),
        (
            "RDMA_MSGP",
            words(&[7, 1, 1, 2, 0, 0, 0, 0, 0, 7]),
            err_chunk(),
        ),
        (
            "NOMSG without chunks",
            words(&[7, 1, 1, 1, 0, 0, 0]),
            err_chunk(),
        ),
        (
            "XIDs differ",
            words(&[7, 1, 1, 0, 0, 0, 0, 8, 0]),
            err_chunk(),
        ),
        ("cut-off list", words(&[7, 1, 1, 0, 1, 4, 9]), err_chunk()),
        (
            "wild count",
            words(&[7, 1, 1, 0, 0, 1, u32::MAX, 0]),
            err_chunk(),
        ),
        (
            "MSG at position zero",
            words(&[7, 1, 1, 0, 1, 0, 9, 8, 0, 0, 0, 0, 0, 7]),
            err_chunk(),
        ),
        (
            "odd position",
            words(&[7, 1, 1, 0, 1, 2, 9, 8, 0, 0, 0, 0, 0, 7]),
            err_chunk(),
        ),
        (
            "position past the end",
            words(&[7, 1, 1, 0, 1, 8, 9, 8, 0, 0, 0, 0, 0, 7]),
            err_chunk(),
        ),
        (
            "huge chunk",
            words(&[7, 1, 1, 0, 1, 4, 9, u32::MAX, 0, 0, 0, 0, 0, 7]),
            err_chunk(),
        ),
        (
            "overlap",
            words(&[7, 1, 1, 0, 1, 4, 9, 8, 0, 0, 1, 8, 9, 8, 0, 0, 0, 0, 0, 7]),
            err_chunk(),
        ),
        ("runt", words(&[7, 2, 1, 0, 0, 0]), None),
        ("RDMA_DONE", words(&[7, 1, 1, 3, 0, 0, 0]), None),
        ("RDMA_ERROR", words(&[7, 1, 1, 4, 1, 1, 1]), None),
    ];
    let mut test = ResponderTest::new(LINUX);
    // More rounds than credits, so that a leaked one would show.
    for (what, send, expected) in cases.iter().cycle().take(100 * cases.len()) {
        test.client.send_raw(send.clone());
        assert!(test.next_call().is_none(), "{what}");
        assert_eq!(
            &test.client.receive_raw().map(|(send, _)| send),
            expected,
            "{what}"
        );
    }
    assert_eq!(
        test.exchange(&ChunkLists::default(), &reply(7, &[])).1,
        flat(&reply(7, &[]))
    );
}

#[test]
fn a_reply_invalidates_only_a_lone_key_of_a_peer_that_allows_it() {
    let declines = b"\xf6\xab\x0e\x18\x01\x00\x03\x03";
    for (private_data, lengths, invalidates) in [
        (LINUX, &[9][..], true),
        (LINUX, &[9, 4], false),
        (declines, &[9], false),
        (b"", &[9], false),
    ] {
        let mut test = ResponderTest::new(private_data);
        let chunk = test.offer(lengths);
        let key = chunk.0[0].key;
        let offered = ChunkLists {
            writes: List(vec![chunk]),
            ..ChunkLists::default()
        };
        assert_eq!(
            test.exchange(&offered, &reply(7, &[pattern(9)])).2,
            invalidates.then_some(key)
        );
    }
}

#[test]
fn calls_far_past_the_grant_end_the_connection() {
    let mut test = ResponderTest::new(LINUX);
    let mut served = 0;
    let end = loop {
        test.client
            .send(inline_header(served, 1), &flat(&call(served, &[])));
        match test.responder.poll_event(&mut context()) {
            Poll::Ready(Ok(_)) => served += 1,
            end => break end,
        }
    };
    assert!(matches!(end, Poll::Ready(Err(Error::CreditsExceeded))));
    assert_eq!(served, 80);
}

#[test]
fn a_pulled_call_is_not_passed_over_by_later_inline_ones() {
    let mut test = ResponderTest::new(LINUX);
    let long = flat(&call(1, &[pattern(9000)]));
    let header = Header {
        body: Body::NoMessage(read_list(test.expose_read_chunk(0, &long, usize::MAX))),
        ..inline_header(1, 1)
    };
    test.client.send(header, &[]);
    // A busy requester: its next Call is always there before the last one is answered.
    let served: Vec<_> = (2..10)
        .map(|xid| {
            test.client
                .send(inline_header(xid, 1), &flat(&call(xid, &[])));
            test.responder.flush(&mut context()).unwrap();
            let (call, reply_context) = test.next_call().unwrap();
            test.responder
                .reply(reply_context, &reply(xid, &[]), MemoryGrant::None)
                .unwrap();
            call
        })
        .collect();
    // Its head is pulled first, and then the rest.
    assert_eq!(served.iter().position(|call| *call == long), Some(2));
}

#[test]
fn a_skipped_item_uses_up_its_chunk_and_an_unplaced_one_takes_none() {
    let mut test = ResponderTest::new(LINUX);
    let lists = ChunkLists {
        writes: List(vec![test.offer(&[16]), test.offer(&[16])]),
        ..ChunkLists::default()
    };
    let mut message = reply(7, &[]);
    message.put(&Unplaced(pattern(3).into())).skip_bulk();
    message.put(&Bulk::from(pattern(5)));
    let (header, inline, _) = test.exchange(&lists, &message);
    let returned = &super::lists(&header).writes.0;
    assert_eq!([lengths(&returned[0]), lengths(&returned[1])], [[0], [5]]);

    let placed = [Bytes::new(), test.contents(&lists.writes.0[1]).into()];
    let mut decoder = Decoder::with_placed(&inline, &placed);
    decoder.fixed(12).unwrap();
    assert_eq!(decoder.decode(), Ok(Unplaced(pattern(3).into())));
    decoder.skip_placed();
    assert_eq!(decoder.decode(), Ok(Bulk::from(pattern(5))));
    assert!(decoder.rest().is_empty());
}

#[test]
fn a_long_call_is_offered_by_its_head_and_not_pulled_until_it_is_fetched() {
    let call = call(7, &[pattern(50_000)]);
    for is_inline in [true, false] {
        let mut test = ResponderTest::new(LINUX);
        let (body, inline, head_bytes) = if is_inline {
            let reads = test.expose_read_chunk(12, &pattern(50_000), 20_000);
            (Body::Message(read_list(reads)), call.reduced(), 12)
        } else {
            let reads = test.expose_read_chunk(0, &flat(&call), 700);
            (Body::NoMessage(read_list(reads)), &[][..], 1024)
        };
        test.client.send(
            Header {
                body,
                ..inline_header(7, 1)
            },
            inline,
        );
        let Poll::Ready(Ok(ResponderEvent::Head(offer))) =
            test.responder.poll_event(&mut context())
        else {
            panic!("nothing is offered");
        };
        assert_eq!(offer.head, flat(&call)[..head_bytes]);
        assert!(offer.buffer_bytes.unwrap() >= call.len());
        assert!(test.next_call().is_none());
        assert_eq!(test.responder.peer_progress().calls, None);
        test.responder.fetch(offer, MemoryGrant::None);
        assert_eq!(test.next_call().unwrap().0, flat(&call));
    }
}

#[test]
fn the_grant_falls_as_connections_come_and_rises_as_they_go() {
    let pool = CreditPool::new(64 << 20);
    let (connection, client) = Peer::connect(LINUX);
    let responder = RdmaResponder::new(connection, &pool);
    let mut test = ResponderTest { responder, client };
    for (connections, grant) in [(128, 64), (512, 16), (4096, 8), (1, 64)] {
        let _others = Vec::from_iter((1..connections).map(|_| pool.join()));
        let (header, ..) = test.exchange(&ChunkLists::default(), &reply(7, &[]));
        assert_eq!(header.credits, grant);
        assert_eq!(test.responder.credits(), Some(grant as usize));
    }
}
