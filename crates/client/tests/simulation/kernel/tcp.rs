//! TCP as its user sees it: bytes arrive in order, late if the link loses them, or never.
//!
//! A piece stays with its sender until the link lets it through, so no acknowledgement is needed.

use std::collections::VecDeque;
use std::io::Read;
use std::time::Duration;

use libc::{EPOLLHUP, EPOLLIN, EPOLLOUT, EPOLLRDHUP};
use rustix::io::Errno;

use super::clock::now;
use super::link::host_of;
use super::{Event, Id, Kernel, Kind, flag};
use crate::tally::happens;

#[derive(Default)]
pub(super) struct Stream {
    pub(super) resets_on_close: bool,
    pub(super) user_timeout: Option<Duration>,
    keepalive: Duration,
    state: State,
    other: Option<Id>,
    outgoing: VecDeque<Piece>,
    outgoing_bytes: usize,
    /// Since when the first of `outgoing` has not got through.
    stuck_since: Option<Duration>,
    incoming: VecDeque<u8>,
    received_bytes: usize,
    is_blocked: bool,
    has_finished: bool,
    has_seen_finish: bool,
    is_orphan: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Connecting,
    Open,
    Broken,
}

enum Piece {
    Syn,
    SynAck,
    Data(Vec<u8>),
    Fin,
}

impl Stream {
    pub(super) fn readiness(&self) -> u32 {
        let is_broken = self.state == State::Broken;
        flag(EPOLLIN, !self.incoming.is_empty())
            | flag(EPOLLOUT, self.state == State::Open && !self.is_blocked)
            | flag(EPOLLIN | EPOLLRDHUP, self.has_seen_finish || is_broken)
            | flag(EPOLLOUT | EPOLLHUP, is_broken)
    }
}

/// The calls of a user.
impl Kernel {
    pub(super) fn start_handshake(&mut self, id: Id) -> Result<(), Errno> {
        self.push(id, Piece::Syn);
        Err(Errno::INPROGRESS)
    }

    pub(super) fn accept(&mut self, id: Id) -> Result<Id, Errno> {
        self.backlog(id).pop_front().ok_or(Errno::AGAIN)
    }

    pub(super) fn send(&mut self, id: Id, mut bytes: Vec<u8>) -> Result<usize, Errno> {
        self.socket(id).check()?;
        let room = self.link.buffer_bytes;
        let stream = self.stream(id);
        if stream.state == State::Broken || stream.has_finished {
            return Err(Errno::PIPE);
        }
        let len = bytes.len().min(room - stream.outgoing_bytes);
        stream.is_blocked = len < bytes.len();
        if len == 0 {
            return Err(Errno::AGAIN);
        }
        stream.outgoing_bytes += len;
        bytes.truncate(len);
        let local = self.socket(id).local;
        self.link.record(local, &bytes);
        // The receiver may get any part of it alone.
        let link = &mut self.link;
        if len > MPA_FRAME_BYTES && happens(&mut link.rng, link.weather.reordering, "splits") {
            let rest = bytes.split_off(link.rng.usize(1..len));
            self.push(id, Piece::Data(std::mem::replace(&mut bytes, rest)));
        }
        self.push(id, Piece::Data(bytes));
        Ok(len)
    }

    pub(super) fn receive(&mut self, id: Id, room: &mut [u8]) -> Result<usize, Errno> {
        let stream = self.stream(id);
        if !stream.incoming.is_empty() || stream.has_seen_finish {
            stream.incoming.make_contiguous();
            return Ok(stream.incoming.read(room).unwrap());
        }
        match stream.state {
            State::Broken => self.socket(id).check().map(|()| 0),
            _ => Err(Errno::AGAIN),
        }
    }

    pub(super) fn finish(&mut self, id: Id) -> Result<(), Errno> {
        let stream = self.stream(id);
        if stream.state != State::Open {
            return Err(Errno::NOTCONN);
        }
        if !std::mem::replace(&mut stream.has_finished, true) {
            self.push(id, Piece::Fin);
        }
        Ok(())
    }

    pub(super) fn keep_alive(&mut self, id: Id, pause: Duration) {
        self.stream(id).keepalive = pause;
        self.schedule(pause, Event::Probe(id));
    }

    pub(super) fn close_stream(&mut self, id: Id) {
        let stream = self.stream(id);
        stream.is_orphan = true;
        if stream.resets_on_close || !stream.incoming.is_empty() {
            self.reset_peer(id);
            self.sockets.remove(&id);
        } else if self.finish(id).is_err() || self.stream(id).outgoing.is_empty() {
            self.sockets.remove(&id);
        }
    }

    pub(super) fn stream(&mut self, id: Id) -> &mut Stream {
        self.live_stream(id).expect("a TCP socket")
    }

    fn live_stream(&mut self, id: Id) -> Option<&mut Stream> {
        match &mut self.sockets.get_mut(&id)?.kind {
            Kind::Stream(stream) => Some(stream),
            _ => None,
        }
    }

    fn backlog(&mut self, id: Id) -> &mut VecDeque<Id> {
        match &mut self.socket(id).kind {
            Kind::Listener(backlog) => backlog,
            _ => panic!("not a listening socket"),
        }
    }

    fn push(&mut self, id: Id, piece: Piece) {
        let outgoing = &mut self.stream(id).outgoing;
        outgoing.push_back(piece);
        if outgoing.len() == 1 {
            self.schedule(self.link.latency, Event::Carry(id));
        }
    }
}

/// What happens on the link.
impl Kernel {
    /// Tries to get the first outgoing piece across.
    pub(super) fn carry(&mut self, id: Id) {
        if self.live_stream(id).is_none_or(|it| it.outgoing.is_empty()) {
            return;
        }
        let (local, peer) = (self.socket(id).local, self.socket(id).peer.unwrap());
        if !self.link.passes(local, peer) {
            return self.retry(id, RETRANSMISSION_MIN);
        }
        let room = self.link.buffer_bytes;
        let other = self.open_peer(id);
        if other.is_some_and(|other| self.stream(other).incoming.len() >= room) {
            return self.retry(id, self.link.latency);
        }
        let stream = self.stream(id);
        stream.stuck_since = None;
        let piece = stream.outgoing.pop_front().unwrap();
        if let Piece::Data(bytes) = &piece {
            stream.outgoing_bytes -= bytes.len();
            if std::mem::take(&mut stream.is_blocked) {
                self.notify(id);
            }
        }
        if !self.take(id, other, piece) && self.link.passes(peer, local) {
            self.schedule(self.link.latency, Event::Reset(id));
        }
        let stream = self.stream(id);
        if !stream.outgoing.is_empty() {
            self.schedule(PIECE_GAP, Event::Carry(id));
        } else if stream.is_orphan {
            self.sockets.remove(&id);
        }
    }

    /// A keepalive, which finds out that the peer has forgotten the connection.
    pub(super) fn probe(&mut self, id: Id) {
        let Some(stream) = self.live_stream(id).filter(|it| it.state == State::Open) else {
            return;
        };
        let pause = stream.keepalive;
        let (local, peer) = (self.socket(id).local, self.socket(id).peer.unwrap());
        match self.open_peer(id) {
            None if self.link.passes(local, peer) => self.break_off(id, Errno::CONNRESET),
            _ => self.schedule(pause, Event::Probe(id)),
        }
    }

    pub(super) fn reset_peer(&mut self, id: Id) {
        let (local, peer) = (self.socket(id).local, self.socket(id).peer);
        if let Some((other, peer)) = self.stream(id).other.zip(peer)
            && self.link.passes(local, peer)
        {
            self.schedule(self.link.latency, Event::Reset(other));
        }
    }

    pub(super) fn break_off(&mut self, id: Id, error: Errno) {
        let Some(stream) = self.live_stream(id).filter(|it| it.state != State::Broken) else {
            return;
        };
        if stream.is_orphan {
            return drop(self.sockets.remove(&id));
        }
        let is_refusal = stream.state == State::Connecting && error == Errno::CONNRESET;
        stream.state = State::Broken;
        stream.outgoing.clear();
        self.socket(id).error = Some(if is_refusal {
            Errno::CONNREFUSED
        } else {
            error
        });
        self.notify(id);
    }

    fn open_peer(&mut self, id: Id) -> Option<Id> {
        let other = self.stream(id).other?;
        (self.live_stream(other)?.state != State::Broken).then_some(other)
    }

    /// Each pause is as long as all before it.
    fn retry(&mut self, id: Id, pause_min: Duration) {
        let stream = self.stream(id);
        let stuck = now() - *stream.stuck_since.get_or_insert(now());
        match stream.user_timeout {
            Some(timeout) if stuck >= timeout => self.break_off(id, Errno::TIMEDOUT),
            _ => self.schedule(stuck.max(pause_min), Event::Carry(id)),
        }
    }

    /// Hands a piece from `id` to the `other` end. Returns false if nobody there wants it.
    fn take(&mut self, id: Id, other: Option<Id>, piece: Piece) -> bool {
        let Some(other) = other else {
            return matches!(piece, Piece::Syn) && self.take_syn(id);
        };
        let ports = [id, other].map(|id| self.socket(id).local.port());
        match piece {
            Piece::Syn | Piece::SynAck => self.stream(other).state = State::Open,
            Piece::Fin => self.stream(other).has_seen_finish = true,
            Piece::Data(_) if self.stream(other).is_orphan => return false,
            Piece::Data(mut bytes) => {
                // Only iWARP has a check of its own, and not on its first frame.
                if ports.contains(&IWARP_PORT) && self.stream(other).received_bytes > 0 {
                    self.link.corrupt(&mut bytes);
                }
                let stream = self.stream(other);
                stream.received_bytes += bytes.len();
                stream.incoming.extend(&bytes);
            }
        }
        self.notify(other);
        true
    }

    fn take_syn(&mut self, id: Id) -> bool {
        let (from, to) = (self.socket(id).local, self.socket(id).peer.unwrap());
        let Some(listener) = self.find(to, |kind| matches!(kind, Kind::Listener(_))) else {
            return false;
        };
        let stream = Stream {
            state: State::Open,
            other: Some(id),
            ..Stream::default()
        };
        let other = self.open(host_of(to), Kind::Stream(stream));
        (self.socket(other).local, self.socket(other).peer) = (to, Some(from));
        self.stream(id).other = Some(other);
        self.push(other, Piece::SynAck);
        self.backlog(listener).push_back(other);
        self.notify(listener);
        true
    }
}

const RETRANSMISSION_MIN: Duration = Duration::from_millis(200);
const PIECE_GAP: Duration = Duration::from_micros(10);
const IWARP_PORT: u16 = 20049;
/// More than flitfs puts in one.
const MPA_FRAME_BYTES: usize = 64;
