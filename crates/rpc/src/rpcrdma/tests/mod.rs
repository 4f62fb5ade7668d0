//! Each end against a scripted peer on an in-process connection, so that a mistake that both ends
//! share cannot hide.

mod credits;
mod requester;
mod responder;
mod reverse;

use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use flitfs_rdma::{self as rdma, Completion, Connection, Key, Segment};
use flitfs_test_support::pattern;
use flitfs_xdr::{Bulk, Encode, List, Message};

use super::*;
use crate::transport::{CallOutcome, ReplySize, Requester, RequesterEvent};

/// The private data of Linux: remote invalidation, and 4096 bytes each way.
const LINUX: &[u8] = b"\xf6\xab\x0e\x18\x01\x01\x03\x03";

/// The end of the connection that the test itself drives.
struct Peer(Connection);

impl Peer {
    /// Our end's connection, and a peer that sends `private_data`.
    fn connect(private_data: &[u8]) -> (Connection, Self) {
        let config = rdma::Config {
            receive_depth: 256,
            ..RdmaRequester::config()
        };
        let (ours, theirs) =
            Connection::pair(&config, &negotiation::private_data(true), private_data);
        (ours, Self(theirs))
    }

    fn send(&mut self, header: Header, inline: &[u8]) {
        let mut send = header.to_message();
        send.put_fixed(inline);
        self.send_raw(send.into_bytes().unwrap());
    }

    fn send_raw(&mut self, bytes: Bytes) {
        self.0.send(0, bytes, None);
    }

    /// The first completion that `pick` takes, if one is there.
    fn completion<T>(&mut self, mut pick: impl FnMut(Completion) -> Option<T>) -> Option<T> {
        while let Poll::Ready(completion) = self.0.poll_completion(&mut context()) {
            if let Some(picked) = pick(completion.unwrap()) {
                return Some(picked);
            }
        }
        None
    }

    fn receive_raw(&mut self) -> Option<(Bytes, Option<Key>)> {
        self.completion(|completion| match completion {
            Completion::Received { data, invalidated } => Some((data, invalidated)),
            _ => None,
        })
    }

    fn receive(&mut self) -> (Header, Bytes) {
        Header::parse(&self.receive_raw().unwrap().0).unwrap()
    }
}

fn context() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

fn words(words: &[u32]) -> Bytes {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

/// An XID, a direction, the bulk items, and a last word.
fn message(xid: u32, direction: u32, bulks: &[Bytes]) -> Message {
    let mut message = xid.to_message();
    message.put(&direction);
    for bulk in bulks {
        message.put(&Bulk::from(bulk.clone()));
    }
    message.put(&0xe0e0_e0e0u32);
    message
}

fn call(xid: u32, bulks: &[Bytes]) -> Message {
    message(xid, 0, bulks)
}

fn reply(xid: u32, bulks: &[Bytes]) -> Message {
    message(xid, 1, bulks)
}

fn flat(message: &Message) -> Bytes {
    message.clone().into_bytes().unwrap()
}

fn lists(header: &Header) -> &ChunkLists {
    match &header.body {
        Body::Message(lists) | Body::NoMessage(lists) => lists,
        Body::Error(code) => panic!("{code}"),
    }
}

fn lengths(chunk: &Chunk) -> Vec<u32> {
    chunk.0.iter().map(|segment| segment.len).collect()
}

fn inline_header(xid: u32, credits: u32) -> Header {
    Header {
        xid,
        credits,
        body: Body::Message(ChunkLists::default()),
    }
}

fn answer(requester: &mut RdmaRequester) -> Option<CallOutcome> {
    while let Poll::Ready(event) = requester.poll_event(&mut context()) {
        if let RequesterEvent::Ended(answer) = event.unwrap() {
            return Some(answer);
        }
    }
    None
}

#[test]
fn header_length_is_that_of_its_encoding_for_any_lists() {
    let mut random = fastrand::Rng::with_seed(8166);
    let segment = Segment {
        key: Key(1),
        len: 2,
        addr: 3,
    };
    for _ in 0..200 {
        let mut chunks: Vec<_> = (0..random.usize(..6))
            .map(|_| Chunk(vec![segment; random.usize(..5)].into()))
            .collect();
        let lists = ChunkLists {
            reads: List(vec![
                ReadSegment {
                    position: 4,
                    segment
                };
                random.usize(..4)
            ]),
            reply: chunks.pop_if(|_| random.bool()),
            writes: List(chunks),
        };
        let expected = lists.header_bytes();
        let header = Header {
            xid: 1,
            credits: 2,
            body: Body::Message(lists),
        };
        let bytes = flat(&header.to_message());
        assert_eq!(bytes.len(), expected);
        assert_eq!(Header::parse(&bytes), Ok((header, Bytes::new())));
    }
}
