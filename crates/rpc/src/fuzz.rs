//! The body of the `rpc` target in `fuzz/`: TCP records, RPC headers, and RPC-over-RDMA at both
//! ends.

use std::task::{Context, Poll, Waker};

use bytes::{Buf, Bytes};
use flitfs_rdma::{Completion, Connection, Segment};
use flitfs_runtime::Pool;
use flitfs_xdr::{Bulk, Decoder, Encode, Message};

use crate::CallHeader;
use crate::memory_grant::MemoryGrant;
use crate::reply::Reply;
use crate::rpcrdma::{
    Body, ChunkLists, CreditPool, Header, HeaderError, Layout, Padding, RdmaRequester,
    RdmaResponder,
};
use crate::tcp::RecordReader;
use crate::transport::{
    CallHead, FetchedCall, RawReply, ReplySize, Requester, RequesterEvent, Responder,
    ResponderEvent,
};

/// Runs one input, and returns how many messages got through the transport.
pub fn rpc(input: &[u8]) -> usize {
    match input.split_first_chunk::<12>() {
        Some(([0, ..], wire)) => records(wire),
        Some(([1, private_data @ ..], sends)) => responder(connect(private_data), sends),
        Some(([_, private_data @ ..], sends)) => requester(connect(private_data), sends),
        None => 0,
    }
}

fn records(mut wire: &[u8]) -> usize {
    thread_local!(static POOL: Pool = Pool::default());
    let mut reader = RecordReader::default();
    let pool = POOL.with(Pool::clone);
    let mut count = 0;
    while let Poll::Ready(Ok(record)) = reader.poll_whole(&mut context(), &mut wire, &pool) {
        let _ = CallHeader::decode(&mut Decoder::new(&record));
        let _ = Reply::new(RawReply::whole(record), false);
        count += 1;
    }
    count
}

fn responder([ours, mut peer]: [Connection; 2], mut input: &[u8]) -> usize {
    let mut endpoint = RdmaResponder::new(ours, &CreditPool::new(usize::MAX));
    let readable = peer.expose_readable(Bytes::from_static(&ZEROS));
    let writable = peer.expose_writable(peer.pool().take(ZEROS.len()));
    let readable = readable.expect("a region");
    let writable = writable.expect("a region");
    let mut count = 0;
    while let Some((sizes, send)) = next_step(&mut input) {
        if sizes[0] % 4 == 2 && endpoint.reverse_window() > 0 {
            endpoint
                .send_callback(1, &message(1, [0; 3]))
                .expect("it is short");
        }
        let send = aim(send, |lists| {
            lists
                .reads
                .0
                .iter_mut()
                .for_each(|read| within(readable, &mut read.segment));
            write_segments(lists).for_each(|segment| within(writable, segment));
        });
        peer.send(0, send, None);
        while let Poll::Ready(event) = endpoint.poll_event(&mut context()) {
            match event {
                Ok(ResponderEvent::Head(call)) if call.buffer_bytes.is_some() => {
                    endpoint.fetch(call, MemoryGrant::None);
                    continue;
                }
                Ok(
                    ResponderEvent::Head(CallHead { reply_context, .. })
                    | ResponderEvent::Whole(FetchedCall { reply_context, .. }),
                ) => {
                    _ = endpoint.reply(reply_context, &message(0, sizes), MemoryGrant::None);
                }
                Ok(ResponderEvent::Ended(_)) => {}
                Ok(ResponderEvent::Skipped(_)) => unreachable!("no call is skipped"),
                Err(_) => return count,
            }
            count += 1;
        }
        while let Poll::Ready(Ok(completion)) = peer.poll_completion(&mut context()) {
            if let Completion::Received { data, .. } = completion {
                // An ERR_VERS repeats the version that it refuses.
                let sent = Header::parse(&data);
                assert!(matches!(sent, Ok(_) | Err(HeaderError::Version { .. })));
            }
        }
    }
    count
}

fn requester([ours, mut peer]: [Connection; 2], mut input: &[u8]) -> usize {
    let mut endpoint = RdmaRequester::new(ours, Padding::Auto);
    let mut offered = Vec::new();
    let mut xid = 0;
    let mut count = 0;
    let mut is_calling = false;
    while let Some(([call, reduced, bulk], send)) = next_step(&mut input) {
        if !std::mem::replace(&mut is_calling, true) {
            let layouts = [Layout::Plain, Layout::PositionZero];
            let size = ReplySize::new(reduced)
                .with_bulk(bulk)
                .with_layout(layouts[call % 2]);
            xid += 1;
            if endpoint
                .send(xid, &message(xid, [0, call, 0]), &size)
                .is_err()
            {
                break;
            }
        }
        while let Poll::Ready(Ok(completion)) = peer.poll_completion(&mut context()) {
            if let Completion::Received { data, .. } = completion
                && let (Header { body, .. }, _) = Header::parse(&data).expect("our own header")
                && let Body::Message(mut lists) | Body::NoMessage(mut lists) = body
            {
                offered = write_segments(&mut lists).map(|segment| *segment).collect();
            }
        }
        let send = aim(send, |lists| {
            for (segment, &region) in write_segments(lists).zip(&offered) {
                within(region, segment);
                // The start of a reply, for a Reply chunk. The rest is claimed, but not written.
                let reply = message(xid, [bulk, 0, 0]).into_bytes().expect("no file");
                peer.write(reply.slice(..reply.len().min(region.len as usize)), region);
            }
        });
        peer.send(0, send, None);
        while let Poll::Ready(event) = endpoint.poll_event(&mut context()) {
            match event {
                Ok(RequesterEvent::Callback(_, xid)) => {
                    _ = endpoint.answer_callback(xid, &message(xid, [reduced, 0, 0]));
                }
                Ok(RequesterEvent::Ended(answer)) => {
                    let reply = answer.reply.and_then(|raw| Reply::new(raw, false));
                    let _ = reply.map(|reply| reply.decode::<Bulk>());
                    is_calling = false;
                }
                Err(_) => return count,
            }
            count += 1;
        }
    }
    count
}

/// Makes our end of a connection, and the end of a peer that sends `private_data`.
fn connect(private_data: &[u8; 11]) -> [Connection; 2] {
    Connection::pair(&RdmaRequester::config(), &[], private_data).into()
}

/// Takes the next step from the fuzzer's input: three message sizes, and a Send.
fn next_step(input: &mut &[u8]) -> Option<([usize; 3], Bytes)> {
    let [sizes @ .., words] = input.try_get_u32().ok()?.to_be_bytes();
    let send = input.copy_to_bytes(input.len().min(4 * usize::from(words)));
    Some((sizes.map(|root| usize::from(root).pow(2) / 2), send))
}

/// Lets `change` point the chunks of `send` at real memory, as no fuzzer would guess a key.
fn aim(send: Bytes, change: impl FnOnce(&mut ChunkLists)) -> Bytes {
    let Ok((mut header, inline)) = Header::parse(&send) else {
        return send;
    };
    if let Body::Message(lists) | Body::NoMessage(lists) = &mut header.body {
        change(lists);
    }
    let mut aimed = header.to_message();
    aimed.put_fixed(&inline);
    aimed.into_bytes().expect("no file")
}

/// Treats the key and address of `segment` as relative to those of `region`.
fn within(region: Segment, segment: &mut Segment) {
    segment.key.0 ^= region.key.0;
    segment.addr ^= region.addr;
}

fn write_segments(lists: &mut ChunkLists) -> impl Iterator<Item = &mut Segment> {
    lists
        .writes
        .0
        .iter_mut()
        .chain(&mut lists.reply)
        .flat_map(|chunk| &mut chunk.0)
}

/// A successful reply, with this many plain bytes and two bulk items.
fn message(xid: u32, [plain, bulks @ ..]: [usize; 3]) -> Message {
    let mut message = xid.to_message();
    message.put(&1u32).put_fixed(&ZEROS[..16 + plain]);
    for len in bulks {
        message.put(&Bulk::from(Bytes::from_static(&ZEROS[..len])));
    }
    message
}

fn context() -> Context<'static> {
    Context::from_waker(Waker::noop())
}

static ZEROS: [u8; 1 << 15] = [0; _];

#[test]
fn valid_fuzz_inputs_reach_the_end_of_the_transport() {
    let run = |words: &[u32]| {
        rpc(&Vec::from_iter(
            words.iter().flat_map(|it| it.to_be_bytes()),
        ))
    };
    assert_eq!(run(&[0, 0, 0, 4, 7, 1 << 31 | 4, 0, 1 << 31]), 2);
    // A call that is all in a Read chunk, and a reply that is all in the Reply chunk.
    let call = [13, 0, 1, 1, 1, 1, 0, 0, 40, 0, 0, 0, 0, 0];
    assert_eq!(run(&[&[1 << 24, 0, 0], &call[..]].concat()), 1);
    let reply = [0x00FF_000C, 1, 1, 1, 1, 0, 0, 1, 1, 0, 32, 0, 0];
    assert_eq!(run(&[&[2 << 24, 0, 0], &reply[..]].concat()), 1);
}
