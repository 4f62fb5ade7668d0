//! The chunks that a requester makes, and what it takes back.

use flitfs_xdr::{Decoder, padded};

use super::*;
use crate::Error;

/// Private data, setting, and whether chunks are then padded.
const PADDING: [(&[u8], Padding, bool); 4] = [
    (b"", Padding::Auto, true),
    (b"\xf6\xab\x0e\x18\x09\x01\x03\x03", Padding::Auto, true),
    (LINUX, Padding::Auto, false),
    (LINUX, Padding::Always, true),
];

struct Sent {
    requester: RdmaRequester,
    server: Peer,
    header: Header,
    inline: Bytes,
}

fn send(private_data: &[u8], padding: Padding, call: &Message, size: &ReplySize) -> Sent {
    let (connection, mut server) = Peer::connect(private_data);
    let mut requester = RdmaRequester::new(connection, padding);
    requester.send(7, call, size).unwrap();
    assert!(answer(&mut requester).is_none());
    let (header, inline) = server.receive();
    Sent {
        requester,
        server,
        header,
        inline,
    }
}

impl Sent {
    /// The Read list's bytes, joined.
    fn pull(&mut self) -> Bytes {
        let mut len = 0;
        let reads = lists(&self.header).reads.0.iter().map(|read| {
            len += read.segment.len as usize;
            (len - read.segment.len as usize, read.segment)
        });
        let parts = reads.collect();
        let buffer = self.server.0.pool().take(len);
        self.server.0.read(0, buffer, parts);
        let pulled = self.server.completion(|completion| match completion {
            Completion::Read { buffer, .. } => Some(buffer.freeze()),
            _ => None,
        });
        pulled.unwrap()
    }

    fn answer_with(
        &mut self,
        body: Body,
        inline: &[u8],
    ) -> Result<crate::transport::RawReply, Error> {
        self.server.send(
            Header {
                xid: 7,
                credits: 5,
                body,
            },
            inline,
        );
        answer(&mut self.requester).unwrap().reply
    }
}

#[test]
fn read_chunks_are_padded_unless_the_server_sent_private_data() {
    for (private_data, padding, pads) in PADDING {
        for len in 5000..5004 {
            let call = call(7, &[pattern(len)]);
            let mut sent = send(private_data, padding, &call, &ReplySize::new(0));
            let mut expected = pattern(len).to_vec();
            expected.resize(if pads { padded(len) } else { len }, 0);
            assert_eq!(sent.pull(), expected);
            assert!(
                lists(&sent.header)
                    .reads
                    .0
                    .iter()
                    .all(|read| read.position == 12)
            );
            // What follows the item is inline, once, with no padding before it.
            assert_eq!(sent.inline, words(&[7, 0, len as u32, 0xe0e0_e0e0]));
        }
    }
}

#[test]
fn write_chunks_have_room_for_padding_unless_the_server_sent_private_data() {
    for (private_data, padding, pads) in PADDING {
        for len in 5000..5004 {
            // Some servers count the padding in the length that they return.
            for returned_len in [len, padded(len)] {
                let mut sent = send(
                    private_data,
                    padding,
                    &call(7, &[]),
                    &ReplySize::new(8).with_bulk(len),
                );
                let mut lists = lists(&sent.header).clone();
                let [chunk] = &mut *lists.writes.0 else {
                    panic!("{lists:?}")
                };
                assert_eq!(chunk.bytes(), if pads { padded(len) } else { len });

                sent.server.0.write(pattern(len), chunk.0[0]);
                chunk.0[0].len = returned_len as u32;
                let raw = sent
                    .answer_with(Body::Message(lists), &words(&[7, 1, len as u32]))
                    .unwrap();
                assert_eq!(raw.placed[0][..len], pattern(len));
            }
        }
    }
}

#[test]
fn a_call_is_inline_exactly_while_it_fits_the_threshold() {
    for (private_data, threshold) in [(&b""[..], 1024), (LINUX, 4096)] {
        let fitting = threshold - Header::BYTES_MIN - 16;
        for len in fitting - 3..fitting + 4 {
            let call = call(7, &[pattern(len)]);
            let sent = send(private_data, Padding::Auto, &call, &ReplySize::new(0));
            assert_eq!(lists(&sent.header).reads.0.is_empty(), len <= fitting);
            assert_eq!(sent.inline == flat(&call), len <= fitting);
        }
    }
}

#[test]
fn a_long_call_without_one_bulk_item_goes_at_position_zero() {
    let mut long = call(7, &[]);
    long.put(&pattern(5001)[..]);
    for call in [long, call(7, &[pattern(3001), pattern(3002)])] {
        let mut sent = send(LINUX, Padding::Auto, &call, &ReplySize::new(0));
        assert!(matches!(sent.header.body, Body::NoMessage(_)) && sent.inline.is_empty());
        assert_eq!(lists(&sent.header).reads.0[0].position, 0);
        assert_eq!(sent.pull(), flat(&call));
    }
}

#[test]
fn a_reply_chunk_is_offered_for_a_long_reply_and_may_go_unused() {
    let mut long = reply(7, &[]);
    long.put(&pattern(6000)[..]);
    let mut sent = send(LINUX, Padding::Auto, &call(7, &[]), &ReplySize::new(8000));
    let mut returned = lists(&sent.header).clone();
    let segment = &mut returned.reply.as_mut().unwrap().0[0];
    sent.server.0.write(flat(&long), *segment);
    segment.len = long.len() as u32;
    assert_eq!(
        sent.answer_with(Body::NoMessage(returned), &[])
            .unwrap()
            .stream,
        flat(&long)
    );
    assert_eq!(sent.requester.window(), 5);

    let short = flat(&reply(7, &[]));
    let mut sent = send(LINUX, Padding::Auto, &call(7, &[]), &ReplySize::new(8000));
    assert_eq!(
        sent.answer_with(Body::Message(ChunkLists::default()), &short)
            .unwrap()
            .stream,
        short
    );
}

#[test]
fn a_reply_outside_the_offered_chunks_fails_its_call() {
    let spoilers: [fn(&mut ChunkLists); 4] = [
        |lists| lists.writes.0[0].0[0].len += 4,
        |lists| lists.writes.0[0].0[0].key.0 ^= 1,
        |lists| lists.writes.0.push(Chunk::default()),
        |lists| {
            lists.reads.0.push(ReadSegment {
                position: 4,
                segment: lists.writes.0[0].0[0],
            })
        },
    ];
    for spoil in spoilers {
        let mut sent = send(
            LINUX,
            Padding::Auto,
            &call(7, &[]),
            &ReplySize::new(0).with_bulk(8000),
        );
        let mut returned = lists(&sent.header).clone();
        sent.server
            .0
            .write(pattern(8000), returned.writes.0[0].0[0]);
        spoil(&mut returned);
        let result = sent.answer_with(Body::Message(returned), &flat(&reply(7, &[])));
        assert!(matches!(result, Err(Error::ChunkMismatch)));
        // Its grant has counted on arrival.
        assert_eq!(sent.requester.window(), 5);
    }
}

#[test]
fn bytes_that_the_server_claims_but_never_wrote_are_not_returned() {
    let size = ReplySize::new(8).with_bulk(8000);
    for written in [0, 4096, 7996, 7997] {
        let mut sent = send(LINUX, Padding::Auto, &call(7, &[]), &size);
        let returned = lists(&sent.header).clone();
        sent.server
            .0
            .write(pattern(written), returned.writes.0[0].0[0]);
        match sent.answer_with(Body::Message(returned), &words(&[7, 1, 8000])) {
            // The claim passes for padding, but the item's own length is then too much.
            Ok(raw) if written == 7997 => {
                let item =
                    Decoder::with_placed(&raw.stream.slice(8..), &raw.placed).decode::<Bulk>();
                assert!(matches!(item, Err(flitfs_xdr::Error::Truncated)));
            }
            other => assert!(written < 7997 && matches!(other, Err(Error::ChunkMismatch))),
        }
    }

    let mut sent = send(LINUX, Padding::Auto, &call(7, &[]), &ReplySize::new(8000));
    let returned = lists(&sent.header).clone();
    let segment = returned.reply.as_ref().unwrap().0[0];
    sent.server.0.write(flat(&reply(7, &[])), segment);
    let result = sent.answer_with(Body::NoMessage(returned), &[]);
    assert!(matches!(result, Err(Error::ChunkMismatch)));
}

#[test]
fn a_short_call_can_be_made_to_go_by_position_zero() {
    let call = call(7, &[]);
    let size = ReplySize::new(0);
    let mut sent = send(
        LINUX,
        Padding::Auto,
        &call,
        &size.with_layout(Layout::PositionZero),
    );
    assert!(matches!(sent.header.body, Body::NoMessage(_)));
    assert_eq!(sent.pull(), flat(&call));
}

#[test]
fn a_key_is_dead_once_its_call_has_ended() {
    for invalidates in [false, true] {
        let mut sent = send(
            LINUX,
            Padding::Auto,
            &call(7, &[]),
            &ReplySize::new(0).with_bulk(8000),
        );
        let segment = lists(&sent.header).writes.0[0].0[0];
        sent.server.0.write(pattern(8000), segment);
        let mut send = Header {
            credits: 1,
            ..sent.header
        }
        .to_message();
        send.put(&reply(7, &[]));
        sent.server
            .0
            .send(0, flat(&send), invalidates.then_some(segment.key));
        assert!(answer(&mut sent.requester).unwrap().reply.is_ok());

        sent.server.0.write(pattern(8), segment);
        let end = sent.requester.poll_event(&mut context());
        assert!(matches!(end, Poll::Ready(Err(Error::Rdma(_)))));
    }
}
