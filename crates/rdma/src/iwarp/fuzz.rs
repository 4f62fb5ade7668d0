//! Fuzzes MPA's frames and FPDUs, and behind them DDP and RDMAP.

use std::collections::VecDeque;

use bytes::Bytes;
use flitfs_runtime::Pool;

use super::batch::FpduBatch;
use super::deframer::Deframer;
use super::fpdu::{self, Framer};
use super::mpa::{FrameKind, MpaFrame};
use super::negotiation::{self, MpaParams};
use super::stream::Stream;
use crate::config::Config;
use crate::fuzz::Script;
use crate::gather::flatten;
use crate::work::{Key, Memory, Work};

/// Runs one input, and returns how many completions it led to.
pub fn iwarp(input: &[u8]) -> usize {
    let script = &mut Script(input);
    let Some(mut ends) = connect(script) else {
        return 0;
    };
    let mut completions = 0;
    while !script.is_exhausted() {
        let choice = script.byte();
        let side = usize::from(choice & 1);
        let [end, peer] = ends.get_disjoint_mut([side, 1 - side]).expect("two");
        match choice / 2 % 16 {
            0..4 => {
                let (memory, work) = script.transfer(20_000);
                if !matches!(memory, Memory::Atomic(_))
                    && let Ok(segment) = peer.stream.expose(memory)
                {
                    peer.keys.push_back(segment.key);
                    end.stream.post(work(segment));
                }
            }
            4..10 => {
                let count = end.sent.len().min(script.pick(&[1, 2, 100]));
                let wire: Vec<_> = end.sent.drain(..count).collect();
                peer.receive(&wire.concat(), script.pick(&[usize::MAX, 1000, 33]));
            }
            10 => {
                // Markers, which only a damaged frame asks for, make an FPDU longer than it says.
                let next = end.sent.pop_front().filter(|it| fpdu::len(it) == it.len());
                let mut segment = next.map_or(Vec::new(), |it| fpdu::parse(&it).0.to_vec());
                script.damage(&mut segment);
                let mut batch = FpduBatch::default();
                Framer::new(false).push(&segment, Bytes::new(), &mut batch);
                peer.receive(&flatten(&batch.slices()), usize::MAX);
            }
            11 => match (script.byte() % 8, end.keys.pop_front()) {
                (0, _) => peer.receive(script.bytes(), usize::MAX),
                (1, _) => _ = end.sent.pop_front(),
                (2, _) => end.sent.extend(end.sent.front().cloned()),
                (3, Some(key)) => end.stream.post(Work::Revoke { id: 0, key }),
                _ => _ = end.stream.repeat_rtr(),
            },
            _ => completions += std::iter::from_fn(|| end.stream.poll_completion()).count(),
        }
        ends.iter_mut().for_each(End::turn);
    }
    completions
}

/// The initiator and the responder, if their frames allow it.
fn connect(script: &mut Script<'_>) -> Option<[End; 2]> {
    let request = negotiation::request(script.pick(&[2, 1]));
    let mut carry = |frame: MpaFrame, kind: FrameKind| {
        let mut bytes = frame.to_bytes();
        if script.byte() % 4 == 3 {
            script.damage(&mut bytes);
        }
        MpaFrame::parse(kind, &bytes)
    };
    let (responder, reply) = negotiation::reply(&carry(request, FrameKind::Request)?);
    let (initiator, None) = MpaParams::of_reply(&carry(reply, FrameKind::Reply)?) else {
        return None;
    };
    let config = Config {
        receive_bytes: 8192,
        receive_depth: script.pick(&[8, 1]),
        ..Config::default()
    };
    let mss = script.pick(&[1448, 1, 537, 65_483]);
    Some([initiator, responder].map(|params| End {
        stream: Stream::new(params, &config, POOL.with(Pool::clone)),
        deframer: Deframer::default(),
        mss,
        sent: VecDeque::new(),
        keys: VecDeque::new(),
    }))
}

/// Drives one stream, as a connection would.
struct End {
    stream: Stream,
    deframer: Deframer,
    mss: usize,
    /// FPDUs on their way to the peer.
    sent: VecDeque<Vec<u8>>,
    keys: VecDeque<Key>,
}

impl End {
    fn receive(&mut self, mut wire: &[u8], piece_bytes: usize) {
        while !wire.is_empty() {
            let room = POOL.with(|pool| self.deframer.room(pool));
            assert!(!room.is_empty());
            let len = piece_bytes.min(room.len()).min(wire.len());
            room[..len].copy_from_slice(wire.split_off(..len).unwrap_or_default());
            self.deframer.fill(len);
            while let Some(fpdu) = self.deframer.peek() {
                while !self.stream.can_receive() {
                    self.stream
                        .poll_completion()
                        .expect("a message holds the receive");
                }
                self.stream.handle_fpdu(fpdu);
                self.deframer.consume(fpdu.len());
            }
        }
    }

    /// Sends all that is due. A batch with nothing in it would make a driver spin.
    fn turn(&mut self) {
        let mut batch = FpduBatch::default();
        while self.stream.wants_to_send() {
            batch.start(self.mss);
            self.stream.poll_transmit(&mut batch);
            assert!(batch.len() > 0);
            self.sent.extend(batch.fpdus());
            self.stream.handle_sent();
        }
    }
}

thread_local!(static POOL: Pool = Pool::default());
