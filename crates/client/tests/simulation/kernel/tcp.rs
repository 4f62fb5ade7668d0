//! TCP as its user sees it: bytes arrive in order, late if the network loses them, or never.
//!
//! A segment stays with its sender until the network lets it through, so nothing is acknowledged.

use std::collections::VecDeque;
use std::io::Read;
use std::time::Duration;

use libc::{EPOLLHUP, EPOLLIN, EPOLLOUT, EPOLLRDHUP};
use rustix::io::Errno;

use super::clock::now;
use super::network::host_of;
use super::{Event, Id, Kernel, Kind, flag};
use crate::counters::happens;

#[derive(Default)]
pub(super) struct Stream {
    pub(super) resets_on_close: bool,
    pub(super) user_timeout: Option<Duration>,
    keepalive: Duration,
    state: TcpState,
    other: Option<Id>,
    outgoing: VecDeque<Segment>,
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
enum TcpState {
    #[default]
    Connecting,
    Open,
    Broken,
}

enum Segment {
    Syn,
    SynAck,
    Data(Vec<u8>),
    Fin,
}

impl Stream {
    pub(super) fn readiness(&self) -> u32 {
        let is_broken = self.state == TcpState::Broken;
        flag(EPOLLIN, !self.incoming.is_empty())
            | flag(EPOLLOUT, self.state == TcpState::Open && !self.is_blocked)
            | flag(EPOLLIN | EPOLLRDHUP, self.has_seen_finish || is_broken)
            | flag(EPOLLOUT | EPOLLHUP, is_broken)
    }
}

/// The calls of a user.
impl Kernel {
    pub(super) fn start_handshake(&mut self, id: Id) -> Result<(), Errno> {
        self.push(id, Segment::Syn);
        Err(Errno::INPROGRESS)
    }

    pub(super) fn accept(&mut self, id: Id) -> Result<Id, Errno> {
        self.backlog(id).pop_front().ok_or(Errno::AGAIN)
    }

    pub(super) fn send(&mut self, id: Id, mut bytes: Vec<u8>) -> Result<usize, Errno> {
        self.socket(id).check()?;
        let room = self.network.buffer_bytes;
        let stream = self.stream(id);
        if stream.state == TcpState::Broken || stream.has_finished {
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
        self.network.record(local, &bytes);
        // The receiver may get any part of it alone.
        let network = &mut self.network;
        if len > MPA_FRAME_BYTES && happens(&mut network.rng, network.faults.reordering, "splits") {
            let rest = bytes.split_off(network.rng.usize(1..len));
            self.push(id, Segment::Data(std::mem::replace(&mut bytes, rest)));
        }
        self.push(id, Segment::Data(bytes));
        Ok(len)
    }

    pub(super) fn receive(&mut self, id: Id, room: &mut [u8]) -> Result<usize, Errno> {
        let stream = self.stream(id);
        if !stream.incoming.is_empty() || stream.has_seen_finish {
            stream.incoming.make_contiguous();
            return Ok(stream.incoming.read(room).unwrap());
        }
        match stream.state {
            TcpState::Broken => self.socket(id).check().map(|()| 0),
            _ => Err(Errno::AGAIN),
        }
    }

    pub(super) fn finish(&mut self, id: Id) -> Result<(), Errno> {
        let stream = self.stream(id);
        if stream.state != TcpState::Open {
            return Err(Errno::NOTCONN);
        }
        if !std::mem::replace(&mut stream.has_finished, true) {
            self.push(id, Segment::Fin);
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

    fn push(&mut self, id: Id, segment: Segment) {
        let outgoing = &mut self.stream(id).outgoing;
        outgoing.push_back(segment);
        if outgoing.len() == 1 {
            self.schedule(self.network.latency, Event::Carry(id));
        }
    }
}

/// What happens on the network.
impl Kernel {
    /// Tries to get the first outgoing segment across.
    pub(super) fn carry(&mut self, id: Id) {
        if self.live_stream(id).is_none_or(|it| it.outgoing.is_empty()) {
            return;
        }
        let (local, peer) = (self.socket(id).local, self.socket(id).peer.unwrap());
        if !self.network.passes(local, peer) {
            return self.retry(id, RETRANSMISSION_MIN);
        }
        let room = self.network.buffer_bytes;
        let other = self.open_peer(id);
        if other.is_some_and(|other| self.stream(other).incoming.len() >= room) {
            return self.retry(id, self.network.latency);
        }
        let stream = self.stream(id);
        stream.stuck_since = None;
        let segment = stream.outgoing.pop_front().unwrap();
        if let Segment::Data(bytes) = &segment {
            stream.outgoing_bytes -= bytes.len();
            if std::mem::take(&mut stream.is_blocked) {
                self.notify(id);
            }
        }
        if !self.take(id, other, segment) && self.network.passes(peer, local) {
            self.schedule(self.network.latency, Event::Reset(id));
        }
        let stream = self.stream(id);
        if !stream.outgoing.is_empty() {
            self.schedule(SEGMENT_GAP, Event::Carry(id));
        } else if stream.is_orphan {
            self.sockets.remove(&id);
        }
    }

    /// A keepalive, which finds out that the peer has forgotten the connection.
    pub(super) fn probe(&mut self, id: Id) {
        let Some(stream) = self.live_stream(id).filter(|it| it.state == TcpState::Open) else {
            return;
        };
        let pause = stream.keepalive;
        let (local, peer) = (self.socket(id).local, self.socket(id).peer.unwrap());
        match self.open_peer(id) {
            None if self.network.passes(local, peer) => self.abort(id, Errno::CONNRESET),
            _ => self.schedule(pause, Event::Probe(id)),
        }
    }

    pub(super) fn reset_peer(&mut self, id: Id) {
        let (local, peer) = (self.socket(id).local, self.socket(id).peer);
        if let Some((other, peer)) = self.stream(id).other.zip(peer)
            && self.network.passes(local, peer)
        {
            self.schedule(self.network.latency, Event::Reset(other));
        }
    }

    pub(super) fn abort(&mut self, id: Id, error: Errno) {
        let Some(stream) = self
            .live_stream(id)
            .filter(|it| it.state != TcpState::Broken)
        else {
            return;
        };
        if stream.is_orphan {
            return drop(self.sockets.remove(&id));
        }
        let is_refusal = stream.state == TcpState::Connecting && error == Errno::CONNRESET;
        stream.state = TcpState::Broken;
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
        (self.live_stream(other)?.state != TcpState::Broken).then_some(other)
    }

    /// Tries again after a pause as long as all earlier ones together, which is exponential backoff.
    fn retry(&mut self, id: Id, pause_min: Duration) {
        let stream = self.stream(id);
        let stuck = now() - *stream.stuck_since.get_or_insert(now());
        match stream.user_timeout {
            Some(timeout) if stuck >= timeout => self.abort(id, Errno::TIMEDOUT),
            _ => self.schedule(stuck.max(pause_min), Event::Carry(id)),
        }
    }

    /// Hands a segment from `id` to the `other` end. Returns false if nobody there wants it.
    fn take(&mut self, id: Id, other: Option<Id>, segment: Segment) -> bool {
        let Some(other) = other else {
            return matches!(segment, Segment::Syn) && self.take_syn(id);
        };
        let ports = [id, other].map(|id| self.socket(id).local.port());
        match segment {
            Segment::Syn | Segment::SynAck => self.stream(other).state = TcpState::Open,
            Segment::Fin => self.stream(other).has_seen_finish = true,
            Segment::Data(_) if self.stream(other).is_orphan => return false,
            Segment::Data(mut bytes) => {
                // Only iWARP has a check of its own, and not on its first frame.
                if ports.contains(&IWARP_PORT) && self.stream(other).received_bytes > 0 {
                    self.network.corrupt(&mut bytes);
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
            state: TcpState::Open,
            other: Some(id),
            ..Stream::default()
        };
        let other = self.open(host_of(to), Kind::Stream(stream));
        (self.socket(other).local, self.socket(other).peer) = (to, Some(from));
        self.stream(id).other = Some(other);
        self.push(other, Segment::SynAck);
        self.backlog(listener).push_back(other);
        self.notify(listener);
        true
    }
}

const RETRANSMISSION_MIN: Duration = Duration::from_millis(200);
const SEGMENT_GAP: Duration = Duration::from_micros(10);
const IWARP_PORT: u16 = 20049;
/// More than the length of any MPA start-up frame that flitfs sends.
const MPA_FRAME_BYTES: usize = 64;
