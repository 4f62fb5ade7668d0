//! The server side of the `client` target: the real service, with its replies corrupted.

use bytes::{Buf, Bytes};
use flitfs_rpc::{CallHeader, ReplyHeader};
use flitfs_xdr::{Decoder, Encode, Message};

use super::Harness;

/// Returns a function that answers whole RPC calls. After [`CALLS_MAX`] calls it returns `None`,
/// which breaks every connection.
///
/// `input` is a series of edits. Each is three bytes and some shorthand: how many replies to leave
/// alone first, the word at which to start, and how many words the shorthand replaces. Starting at
/// word 255 drops the reply.
pub fn corrupt_replies(input: &[u8]) -> impl FnMut(&Bytes) -> Option<Bytes> + use<> {
    let mut harness = Harness::new();
    let mut input = Bytes::copy_from_slice(input);
    let mut calls = 0;
    let mut next_edit = input.try_get_u8().map_or(u32::MAX, u32::from);
    move |call| {
        let mut arguments = Decoder::new(call);
        let header = CallHeader::decode(&mut arguments).ok()?.ok()?;
        harness.xid = header.xid.wrapping_sub(1);
        let mut message = Message::new();
        message.put_fixed(arguments.rest());
        let results = harness.call(header.procedure, message);
        let xid = header.xid;
        let status = Ok(());
        let mut reply = ReplyHeader { xid, status }.to_message();
        let mut rest = &results[..];
        let mut is_lost = false;
        while next_edit == calls {
            let mut script = &input[..];
            let [kept, replaced] = [(); 2].map(|()| script.try_get_u8().unwrap_or(0));
            is_lost |= kept == u8::MAX;
            reply.put_fixed(words(&mut rest, kept));
            words(&mut rest, replaced);
            harness.shorthand.expand(&mut script, &mut reply);
            next_edit = script
                .try_get_u8()
                .map_or(u32::MAX, |skip| calls + u32::from(skip));
            input = input.slice_ref(script);
        }
        calls += 1;
        reply.put_fixed(rest);
        (calls < CALLS_MAX && !is_lost).then(|| reply.into_bytes().expect("no file"))
    }
}

fn words<'a>(bytes: &mut &'a [u8], count: u8) -> &'a [u8] {
    let len = bytes.len().min(4 * usize::from(count));
    bytes.split_off(..len).unwrap_or_default()
}

/// Bounds a run. Without it, corrupt replies could keep a client busy for ever, by making a file or
/// a listing long enough.
const CALLS_MAX: u32 = 400;
