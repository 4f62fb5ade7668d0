//! One connection, as its endpoint holds it.

use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use super::framing::Link;
use super::outbox::{Bounce, Outbox};
use super::share::Shares;
use super::steering::Addressee;
use crate::addr::Path;
use crate::error::{Error, Status};
use crate::ib::Qpn;
use crate::ib::cm::message::Message;
use crate::ib::cm::{End, Managed, State};

pub(super) struct Entry {
    pub(super) managed: Managed,
    /// From us to the peer.
    pub(super) path: Path,
    pub(super) link: Link,
    /// Whether it is in the endpoint's queue of connections that may have something to send.
    pub(super) is_queued: bool,
    /// Its place among the endpoint's timers, which may be earlier than it needs.
    pub(super) alarm: Option<Instant>,
    share_epoch: Option<Instant>,
    /// The owner, and the state in which it went to sleep.
    sleeper: Option<(Waker, State)>,
    /// The cause behind [`End::Link`].
    link_error: Option<Error>,
}

impl Entry {
    pub(super) fn new(mut managed: Managed, path: Path, link: Link) -> Self {
        managed.set_format(link.format());
        Self {
            managed,
            path,
            link,
            is_queued: false,
            alarm: None,
            share_epoch: None,
            sleeper: None,
            link_error: None,
        }
    }

    /// Handles a management message whose way back is `link`. An answer to our request is the first
    /// that we learn of the peer's end of the link.
    pub(super) fn handle_message(&mut self, link: Link, message: &Message, now: Instant) {
        if self.managed.state() == State::AwaitReply {
            self.link = link;
            self.managed.set_format(link.format());
        }
        self.managed.handle_message(message, now);
    }

    /// Whether the peer could have sent a packet from `source`. A flitfs peer keeps to one socket,
    /// so no other user of its host can speak for it.
    pub(super) fn hears(&self, source: SocketAddr) -> bool {
        let peer = self.path.destination;
        let is_flitfs = || {
            self.managed
                .peer_offer()
                .is_some_and(|offer| offer.guid.is_flitfs())
        };
        source.ip() == peer.ip() && (source.port() == peer.port() || !is_flitfs())
    }

    /// Whether our packets go to queue pair `qpn` at `addr`.
    pub(super) fn sends_to(&self, addr: SocketAddr, qpn: Qpn) -> bool {
        self.path.destination == addr
            && self
                .managed
                .peer_offer()
                .is_some_and(|offer| offer.qpn == qpn)
    }

    /// Takes a share of the receive buffer, because data has come or been asked for.
    pub(super) fn claim(&mut self, shares: &mut Shares, now: Instant) {
        shares.claim(&mut self.share_epoch, now);
    }

    /// Tells the queue pair its share.
    pub(super) fn fit(&mut self, shares: &Shares) {
        self.managed
            .qp
            .set_receive_window(shares.window(self.managed.mtu()));
    }

    /// Moves packets to `outbox`. Returns whether it stopped for want of room.
    pub(super) fn fill(&mut self, outbox: &mut Outbox, now: Instant) -> bool {
        while !outbox.is_full() {
            if let Some(packet) = self.managed.poll_transmit(now) {
                outbox.push(&self.path, &mut self.link, packet);
            } else if let Some(message) = self.managed.poll_message(now) {
                outbox.push(&self.path, &mut self.link, message.packet());
            } else {
                return false;
            }
        }
        true
    }

    /// Ends the connection if `bounce` is of one of its packets, and repeating that would not help.
    /// Returns whether it did.
    pub(super) fn handle_bounce(&mut self, bounce: &Bounce) -> bool {
        let addr = bounce.destination;
        let is_new = self.managed.state() == State::AwaitReply;
        let is_ours = match bounce.addressee {
            Some(Addressee::Management(sender)) => {
                addr == self.path.destination && sender == Some(self.managed.id())
            }
            Some(Addressee::QueuePair(qpn)) => self.sends_to(addr, qpn),
            // Some hosts quote only the UDP header, which is too easy to guess to end a connection
            // on.
            None => addr == self.path.destination && is_new,
        };
        self.link_error = Some(match bounce.errno {
            _ if !is_ours || self.managed.state() == State::Closed => return false,
            libc::ECONNREFUSED if is_new => self.link.refused(addr),
            libc::ECONNREFUSED => Error::PeerVanished,
            libc::EMSGSIZE => Error::PathMtuTooSmall,
            errno if is_new && errno != libc::ENOBUFS => io::Error::from_raw_os_error(errno).into(),
            _ => return false,
        });
        self.managed.abandon(End::Link);
        true
    }

    /// Gives a connection request up, because its answer was rewritten on the way.
    pub(super) fn end_rewritten(&mut self) {
        self.link_error = Some(Error::Rewritten);
        self.managed.finish(End::Link);
        self.notify();
    }

    /// Ends the connection because nothing will drive its socket any more.
    pub(super) fn stop(&mut self) {
        self.link_error.get_or_insert(Error::LoopStopped);
        self.managed.abandon(End::Link);
    }

    /// Says what a connection that was made has been through.
    pub(super) fn log_summary(&self) {
        if self.managed.peer_offer().is_some() {
            let link = self.link;
            let mtu = self.managed.mtu().bytes();
            let peer = self.path.destination;
            let counters = self.managed.qp.counters();
            tracing::debug!("closed {link} with {peer}, MTU {mtu}: {counters}");
        }
    }

    pub(super) fn error(&mut self, end: End) -> Error {
        match end {
            End::Unanswered(after) => Error::ConnectTimeout { after },
            End::Rejected(reason) => Error::Rejected(reason),
            End::Disconnected => Error::Disconnected,
            End::Failed(Status::RetryExceeded) => Error::PeerVanished,
            End::Failed(status) => Error::Failed(status),
            End::Link => self.link_error.take().unwrap_or(Error::Disconnected),
        }
    }

    pub(super) fn sleep<T>(&mut self, cx: &Context<'_>) -> Poll<T> {
        self.sleeper = Some((cx.waker().clone(), self.managed.state()));
        Poll::Pending
    }

    /// Wakes the owner if there is news.
    pub(super) fn notify(&mut self) {
        let has_completions = self.managed.qp.has_completions();
        let state = self.managed.state();
        if let Some((waker, _)) = self
            .sleeper
            .take_if(|(_, seen)| has_completions || *seen != state)
        {
            waker.wake();
        }
    }
}
