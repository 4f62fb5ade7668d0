//! One connection, as its endpoint holds it.

use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use super::buffer_shares::BufferShares;
use super::framing::LinkAddress;
use super::socket::IcmpError;
use super::steering::Addressee;
use super::transmit_queue::TransmitQueue;
use crate::addr::Path;
use crate::error::{Error, Status};
use crate::ib::Qpn;
use crate::ib::cm::message::CmMessage;
use crate::ib::cm::{CloseReason, CmConnection, CmState};

pub(super) struct UdpConnection {
    pub(super) cm: CmConnection,
    /// From us to the peer.
    pub(super) path: Path,
    pub(super) link: LinkAddress,
    /// Whether it is in the endpoint's queue of connections that may have something to send.
    pub(super) is_queued: bool,
    /// Its deadline in the endpoint's timers, which may be earlier than necessary.
    pub(super) timer: Option<Instant>,
    /// The epoch of [`BufferShares`] in which it was last counted.
    share_epoch: Option<Instant>,
    /// The owner's waker, and the connection's state when the owner went to sleep.
    waiter: Option<(Waker, CmState)>,
    /// The cause behind [`CloseReason::LinkError`].
    link_error: Option<Error>,
}

impl UdpConnection {
    pub(super) fn new(mut cm: CmConnection, path: Path, link: LinkAddress) -> Self {
        cm.set_format(link.format());
        Self {
            cm,
            path,
            link,
            is_queued: false,
            timer: None,
            share_epoch: None,
            waiter: None,
            link_error: None,
        }
    }

    /// Handles a CM message whose reply address is `link`. We learn the peer's link address from
    /// the answer to our REQ.
    pub(super) fn handle_message(&mut self, link: LinkAddress, message: &CmMessage, now: Instant) {
        if self.cm.state() == CmState::AwaitReply {
            self.link = link;
            self.cm.set_format(link.format());
        }
        self.cm.handle_message(message, now);
    }

    /// Whether the peer could have sent a packet from `source`. A flitfs peer keeps to one socket,
    /// so no other user of its host can impersonate it.
    pub(super) fn accepts_source(&self, source: SocketAddr) -> bool {
        let peer = self.path.destination;
        let is_flitfs = || {
            self.cm
                .peer_params()
                .is_some_and(|params| params.guid.is_flitfs())
        };
        source.ip() == peer.ip() && (source.port() == peer.port() || !is_flitfs())
    }

    /// Whether our packets go to queue pair `qpn` at `addr`.
    pub(super) fn sends_to(&self, addr: SocketAddr, qpn: Qpn) -> bool {
        self.path.destination == addr
            && self
                .cm
                .peer_params()
                .is_some_and(|params| params.qpn == qpn)
    }

    /// Takes a share of the receive buffer, because data has come or been asked for.
    pub(super) fn claim_buffer_share(&mut self, shares: &mut BufferShares, now: Instant) {
        shares.claim(&mut self.share_epoch, now);
    }

    /// Sets the queue pair's receive window to its share of the socket's buffer.
    pub(super) fn update_receive_window(&mut self, shares: &BufferShares) {
        self.cm.qp.set_receive_window(shares.window(self.cm.mtu()));
    }

    /// Moves packets to `transmit_queue`. Returns whether it stopped for want of room.
    pub(super) fn fill(&mut self, transmit_queue: &mut TransmitQueue, now: Instant) -> bool {
        while !transmit_queue.is_full() {
            if let Some(packet) = self.cm.poll_transmit(now) {
                transmit_queue.push(&self.path, &mut self.link, packet);
            } else if let Some(message) = self.cm.poll_message(now) {
                transmit_queue.push(&self.path, &mut self.link, message.packet());
            } else {
                return false;
            }
        }
        true
    }

    /// Ends the connection if `error` concerns one of its packets, and retransmitting would not
    /// help. Returns whether it did.
    pub(super) fn handle_icmp_error(&mut self, error: &IcmpError) -> bool {
        let addr = error.destination;
        let is_new = self.cm.state() == CmState::AwaitReply;
        let is_ours = match error.addressee {
            Some(Addressee::Management(sender)) => {
                addr == self.path.destination && sender == Some(self.cm.id())
            }
            Some(Addressee::QueuePair(qpn)) => self.sends_to(addr, qpn),
            // Some hosts quote only the UDP header. That is too easy to forge, so such an error
            // ends only a connection attempt.
            None => addr == self.path.destination && is_new,
        };
        self.link_error = Some(match error.errno {
            _ if !is_ours || self.cm.state() == CmState::Closed => return false,
            libc::ECONNREFUSED if is_new => self.link.refused(addr),
            libc::ECONNREFUSED => Error::PeerVanished,
            libc::EMSGSIZE => Error::PathMtuTooSmall,
            errno if is_new && errno != libc::ENOBUFS => io::Error::from_raw_os_error(errno).into(),
            _ => return false,
        });
        self.cm.abandon(CloseReason::LinkError);
        true
    }

    /// Gives a connection request up, because its answer was rewritten on the way.
    pub(super) fn fail_rewritten(&mut self) {
        self.link_error = Some(Error::Rewritten);
        self.cm.finish(CloseReason::LinkError);
        self.notify();
    }

    /// Ends the connection because nothing will drive its socket any more.
    pub(super) fn stop(&mut self) {
        self.link_error.get_or_insert(Error::LoopStopped);
        self.cm.abandon(CloseReason::LinkError);
    }

    /// Logs the counters, if the connection ever had a peer.
    pub(super) fn log_summary(&self) {
        if self.cm.peer_params().is_some() {
            let link = self.link;
            let mtu = self.cm.mtu().bytes();
            let peer = self.path.destination;
            let counters = self.cm.qp.counters();
            tracing::debug!("closed {link} with {peer}, MTU {mtu}: {counters}");
        }
    }

    pub(super) fn error(&mut self, reason: CloseReason) -> Error {
        match reason {
            CloseReason::Unanswered(after) => Error::ConnectTimeout { after },
            CloseReason::Rejected(reason) => Error::Rejected(reason),
            CloseReason::Disconnected => Error::Disconnected,
            CloseReason::Failed(Status::RetryExceeded) => Error::PeerVanished,
            CloseReason::Failed(status) => Error::Failed(status),
            CloseReason::LinkError => self.link_error.take().unwrap_or(Error::Disconnected),
        }
    }

    pub(super) fn wait<T>(&mut self, cx: &Context<'_>) -> Poll<T> {
        self.waiter = Some((cx.waker().clone(), self.cm.state()));
        Poll::Pending
    }

    /// Wakes the owner if there is news.
    pub(super) fn notify(&mut self) {
        let has_completions = self.cm.qp.has_completions();
        let state = self.cm.state();
        if let Some((waker, _)) = self
            .waiter
            .take_if(|(_, seen)| has_completions || *seen != state)
        {
            waker.wake();
        }
    }
}
