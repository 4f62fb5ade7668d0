mod capture;
mod faults;
mod framing;
mod setup;

use bytes::Bytes;
use flitfs_runtime::Pool;
use flitfs_test_support::pattern;

use super::batch::FpduBatch;
use super::deframer::Deframer;
use super::fpdu::{self, Framer};
use super::negotiation::MpaParams;
use super::stream::Stream;
use crate::config::Config;
use crate::gather::flatten;
use crate::work::{Completion, Work};

const INITIATOR: MpaParams = MpaParams {
    is_initiator: true,
    sends_markers: false,
    ord: 2,
    rtr: None,
};
const RESPONDER: MpaParams = MpaParams {
    is_initiator: false,
    ..INITIATOR
};

fn stream(params: MpaParams) -> Stream {
    Stream::new(params, &Config::default(), Pool::default())
}

fn send(stream: &mut Stream, data: impl Into<Bytes>) {
    let data = data.into();
    stream.post(Work::Send {
        id: 1,
        data,
        invalidate: None,
    });
}

/// All that `stream` has to send, as the FPDUs of each batch.
fn batches(stream: &mut Stream, mss: usize) -> Vec<Vec<Vec<u8>>> {
    let mut batch = FpduBatch::default();
    let mut batches = Vec::new();
    while stream.wants_to_send() {
        batch.start(mss);
        stream.poll_transmit(&mut batch);
        assert!(batch.len() > 0);
        batches.push(batch.fpdus().collect());
        stream.handle_sent();
    }
    batches
}

fn output(stream: &mut Stream) -> Vec<u8> {
    batches(stream, 1448).concat().concat()
}

/// Cuts `wire` into FPDUs as it arrives, in pieces of the lengths that `piece` gives.
fn split(mut wire: &[u8], mut piece: impl FnMut() -> usize) -> Vec<Vec<u8>> {
    let mut deframer = Deframer::default();
    let pool = Pool::default();
    let mut fpdus = Vec::new();
    while !wire.is_empty() {
        let room = deframer.room(&pool);
        assert!(!room.is_empty());
        let len = piece().min(room.len()).min(wire.len());
        room[..len].copy_from_slice(wire.split_off(..len).unwrap());
        deframer.fill(len);
        while let Some(fpdu) = deframer.peek().map(<[u8]>::to_vec) {
            deframer.consume(fpdu.len());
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
    let mut batch = FpduBatch::default();
    Framer::new(false).push(segment, Bytes::new(), &mut batch);
    flatten(&batch.slices())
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
