mod capture;
mod faults;
mod framing;
mod setup;

use bytes::Bytes;
use flitfs_runtime::Pool;

use super::fpdu::{self, Framer};
use super::inbox::Inbox;
use super::outbox::Outbox;
use super::stream::Stream;
use super::terms::Terms;
use crate::config::Config;
use crate::gather::flatten;
use crate::work::{Completion, Work};

const INITIATOR: Terms = Terms {
    is_initiator: true,
    sends_markers: false,
    ord: 2,
    rtr: None,
};
const RESPONDER: Terms = Terms {
    is_initiator: false,
    ..INITIATOR
};

fn stream(terms: Terms) -> Stream {
    Stream::new(terms, &Config::default(), Pool::default())
}

fn send(stream: &mut Stream, data: impl Into<Bytes>) {
    let id = 1;
    let data = data.into();
    let invalidate = None;
    stream.post(Work::Send {
        id,
        data,
        invalidate,
    });
}

/// All that `stream` has to send, as the FPDUs of each batch.
fn batches(stream: &mut Stream, mss: usize) -> Vec<Vec<Vec<u8>>> {
    let mut outbox = Outbox::default();
    let mut batches = Vec::new();
    while stream.wants_to_send() {
        outbox.start(mss);
        stream.poll_transmit(&mut outbox);
        assert!(outbox.len() > 0);
        batches.push(outbox.fpdus().collect());
        stream.handle_sent();
    }
    batches
}

fn output(stream: &mut Stream) -> Vec<u8> {
    batches(stream, 1448).concat().concat()
}

/// Cuts `wire` into FPDUs as it arrives, in pieces of the lengths that `piece` gives.
fn split(mut wire: &[u8], mut piece: impl FnMut() -> usize) -> Vec<Vec<u8>> {
    let mut inbox = Inbox::default();
    let pool = Pool::default();
    let mut fpdus = Vec::new();
    while !wire.is_empty() {
        let room = inbox.room(&pool);
        assert!(!room.is_empty());
        let len = piece().min(room.len()).min(wire.len());
        room[..len].copy_from_slice(wire.split_off(..len).unwrap());
        inbox.fill(len);
        while let Some(fpdu) = inbox.peek().map(<[u8]>::to_vec) {
            inbox.consume(fpdu.len());
            fpdus.push(fpdu);
        }
    }
    fpdus
}

fn input(stream: &mut Stream, wire: &[u8]) {
    for fpdu in split(wire, || usize::MAX) {
        stream.handle_fpdu(&fpdu);
    }
}

fn received(stream: &mut Stream) -> Vec<Bytes> {
    let data = |completion| match completion {
        Completion::Received { data, .. } => Some(data),
        _ => None,
    };
    std::iter::from_fn(|| stream.poll_completion())
        .filter_map(data)
        .collect()
}

/// The FPDU around `segment`.
fn frame(segment: &[u8]) -> Vec<u8> {
    let mut outbox = Outbox::default();
    Framer::new(false).push(segment, Bytes::new(), &mut outbox);
    flatten(&outbox.slices())
}

/// The segment in `wire`, which is one intact FPDU.
fn unframe(wire: &[u8]) -> &[u8] {
    assert_eq!(fpdu::len(wire), wire.len(), "{wire:02x?}");
    let (segment, is_intact) = fpdu::parse(wire);
    assert!(is_intact);
    segment
}

fn hex(text: &str) -> Vec<u8> {
    let digits = text.replace(' ', "");
    let byte = |index| u8::from_str_radix(&digits[index..index + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

fn pattern(len: usize) -> Bytes {
    let mut data = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut data);
    data.into()
}
