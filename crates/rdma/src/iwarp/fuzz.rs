//! Fuzzes MPA's frames and FPDUs, and behind them DDP and RDMAP.

use std::collections::VecDeque;

use bytes::Bytes;
use flitfs_runtime::Pool;

use super::fpdu::{self, Framer};
use super::inbox::Inbox;
use super::mpa::{Frame, Kind};
use super::outbox::Outbox;
use super::stream::Stream;
use super::terms::{self, Terms};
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
    while !script.is_over() {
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
                let mut outbox = Outbox::default();
                Framer::new(false).push(&segment, Bytes::new(), &mut outbox);
                peer.receive(&flatten(&outbox.slices()), usize::MAX);
            }
            11 => match (script.byte() % 8, end.keys.pop_front()) {
                (0, _) => peer.receive(script.bytes(), usize::MAX),
                (1, _) => _ = end.sent.pop_front(),
                (2, _) => end.sent.extend(end.sent.front().cloned()),
                (3, Some(key)) => end.stream.post(Work::Revoke { id: 0, key }),
                _ => _ = end.stream.nudge(),
            },
            _ => completions += std::iter::from_fn(|| end.stream.poll_completion()).count(),
        }
        ends.iter_mut().for_each(End::turn);
    }
    completions
}

/// The initiator and the responder, if their frames allow it.
fn connect(script: &mut Script<'_>) -> Option<[End; 2]> {
    let request = terms::request(script.pick(&[2, 1]));
    let mut carry = |frame: Frame, kind: Kind| {
        let mut bytes = frame.to_bytes();
        if script.byte() % 4 == 3 {
            script.damage(&mut bytes);
        }
        Frame::parse(kind, &bytes)
    };
    let (responder, reply) = terms::reply(&carry(request, Kind::Request)?);
    let (initiator, None) = Terms::of_reply(&carry(reply, Kind::Reply)?) else {
        return None;
    };
    let config = Config {
        receive_bytes: 8192,
        receive_depth: script.pick(&[8, 1]),
        ..Config::default()
    };
    let mss = script.pick(&[1448, 1, 537, 65_483]);
    Some([initiator, responder].map(|terms| End {
        stream: Stream::new(terms, &config, POOL.with(Pool::clone)),
        inbox: Inbox::default(),
        mss,
        sent: VecDeque::new(),
        keys: VecDeque::new(),
    }))
}

/// Does for one stream what a link does.
struct End {
    stream: Stream,
    inbox: Inbox,
    mss: usize,
    /// FPDUs on their way to the peer.
    sent: VecDeque<Vec<u8>>,
    keys: VecDeque<Key>,
}

impl End {
    fn receive(&mut self, mut wire: &[u8], piece_bytes: usize) {
        while !wire.is_empty() {
            let room = POOL.with(|pool| self.inbox.room(pool));
            assert!(!room.is_empty());
            let len = piece_bytes.min(room.len()).min(wire.len());
            room[..len].copy_from_slice(wire.split_off(..len).unwrap_or_default());
            self.inbox.fill(len);
            while let Some(fpdu) = self.inbox.peek() {
                while !self.stream.can_receive() {
                    self.stream
                        .poll_completion()
                        .expect("a message holds the receive");
                }
                self.stream.handle_fpdu(fpdu);
                self.inbox.consume(fpdu.len());
            }
        }
    }

    /// Sends all that is due. A batch with nothing in it would make a link spin.
    fn turn(&mut self) {
        let mut outbox = Outbox::default();
        while self.stream.wants_to_send() {
            outbox.start(self.mss);
            self.stream.poll_transmit(&mut outbox);
            assert!(outbox.len() > 0);
            self.sent.extend(outbox.fpdus());
            self.stream.handle_sent();
        }
    }
}

thread_local!(static POOL: Pool = Pool::default());
