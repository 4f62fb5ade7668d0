//! One socket and the connections on it.
//!
//! A connection lives exactly as long as its [`UdpChannel`](super::channel::UdpChannel). When the
//! last connection and the listener are gone, the socket closes at once, under the lock, so that
//! its port is free by the time the last `drop` returns.

mod nat;
mod requests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use bytes::Bytes;
use flitfs_runtime::Pool;
use parking_lot::Mutex;

pub(super) use self::requests::{HALF_OPEN_MAX, ListenState, QueuedRequest};
use super::buffer_shares::BufferShares;
use super::connection::UdpConnection;
use super::framing::{Framing, FramingError, LinkAddress};
use super::registered_socket::RegisteredSocket;
use super::socket::{IcmpError, ReceiveBuffer};
use super::transmit_queue::TransmitQueue;
use crate::addr::Path;
use crate::config::Config;
use crate::error::RejectReason;
use crate::ib::cm::message::{CmBody, CmMessage, Rejected};
use crate::ib::cm::{CloseReason, CmConnection, CmState};
use crate::ib::packet::{Aeth, Operation, Packet, Syndrome};
use crate::ib::tid::TidPool;
use crate::ib::{Mtu, Qpn};
use crate::roce::wire::WireError;
use crate::work::Work;

pub(super) type SharedEndpoint = Arc<Mutex<Endpoint>>;

pub(super) struct Endpoint {
    pub(super) framing: Framing,
    /// `None` once the socket has closed.
    pub(super) registered: Option<RegisteredSocket>,
    /// `Some` while a listener takes requests on this socket.
    pub(super) listener: Option<ListenState>,
    pub(super) connections: BTreeMap<Qpn, Box<UdpConnection>>,
    pub(super) pool: Pool,
    pub(super) shares: BufferShares,
    /// The resources for TID RDMA, which only Omni-Path has.
    tids: Option<TidPool>,
    /// Connections that may have something to send, which take turns.
    ready: VecDeque<Qpn>,
    /// When each connection next needs `handle_timeout`, earliest first.
    timers: BTreeSet<(Instant, Qpn)>,
    pub(super) transmit_queue: TransmitQueue,
    /// These are handled only once the socket is empty, so that the last packets of a peer that has
    /// gone are delivered first.
    icmp_errors: Vec<IcmpError>,
    /// The socket's error queue may hold something.
    pub(super) has_errors: bool,
    /// Set while the driver sleeps.
    pub(super) driver_waker: Option<Waker>,
}

impl Endpoint {
    pub(super) fn new(registered: RegisteredSocket) -> io::Result<Self> {
        Ok(Self {
            shares: BufferShares::new(registered.socket().receive_buffer_bytes()?, Instant::now()),
            framing: registered.socket().framing(),
            tids: matches!(registered.socket().framing(), Framing::Opa(_)).then(TidPool::default),
            registered: Some(registered),
            listener: None,
            connections: BTreeMap::new(),
            pool: Pool::default(),
            ready: VecDeque::new(),
            timers: BTreeSet::new(),
            transmit_queue: TransmitQueue::new(),
            icmp_errors: Vec::new(),
            has_errors: false,
            driver_waker: None,
        })
    }

    /// Adds a connection that sends along `path`, unless the socket has closed.
    pub(super) fn insert(
        &mut self,
        path: Path,
        link: LinkAddress,
        mtu: Mtu,
        config: &Config,
    ) -> Option<(Qpn, &mut UdpConnection)> {
        let socket = self.registered.as_ref()?.socket();
        let qpn = socket.new_qpn(|qpn| !self.connections.contains_key(&qpn));
        Some((qpn, self.insert_as(qpn, path, link, mtu, config)))
    }

    /// Like `insert`, with a given queue pair number, which must be free.
    pub(super) fn insert_as(
        &mut self,
        qpn: Qpn,
        path: Path,
        link: LinkAddress,
        mtu: Mtu,
        config: &Config,
    ) -> &mut UdpConnection {
        let mut cm = CmConnection::new(qpn, mtu, config, self.pool.clone(), Instant::now());
        cm.set_tid_pool(self.tids.clone());
        let connection = Box::new(UdpConnection::new(cm, path, link));
        self.connections.entry(qpn).or_insert(connection)
    }

    /// Forgets a connection, after one try at sending what it has left and telling its peer.
    pub(super) fn remove(&mut self, qpn: Qpn) {
        if let Some(mut connection) = self.connections.remove(&qpn) {
            self.send_from(&mut connection);
            connection.cm.abandon(CloseReason::Disconnected);
            self.send_from(&mut connection);
            connection.log_summary();
            if let Some(timer) = connection.timer {
                self.timers.remove(&(timer, qpn));
            }
        }
        self.close_if_unused();
    }

    pub(super) fn close_if_unused(&mut self) {
        if self.connections.is_empty() && self.listener.is_none() {
            self.registered = None;
        }
        self.wake_driver();
    }

    /// Ends every connection and closes the socket, because the driver is gone.
    pub(super) fn stop(&mut self) {
        let mut connections = std::mem::take(&mut self.connections);
        for connection in connections.values_mut() {
            self.send_from(connection);
            connection.stop();
            self.send_from(connection);
            connection.notify();
        }
        self.connections = connections;
        self.listener = None;
        self.registered = None;
    }

    pub(super) fn post(&mut self, qpn: Qpn, work: Work) {
        if let Some(connection) = self.connections.get_mut(&qpn) {
            if let Work::Read { .. } = work {
                connection.claim_buffer_share(&mut self.shares, Instant::now());
                connection.update_receive_window(&self.shares);
            }
            connection.cm.qp.post(work);
            self.schedule(qpn);
        }
    }

    /// Gives a connection a turn at sending.
    pub(super) fn schedule(&mut self, qpn: Qpn) {
        if let Some(connection) = self.connections.get_mut(&qpn) {
            schedule(connection, qpn, &mut self.ready);
            self.wake_driver();
        }
    }

    fn wake_driver(&mut self) {
        if let Some(waker) = self.driver_waker.take() {
            waker.wake();
        }
    }

    /// Fills the transmit queue and sends it. Returns whether it had packets, and all were sent.
    pub(super) fn transmit(&mut self, now: Instant) -> bool {
        while let Some(qpn) = self.tids.as_ref().and_then(TidPool::poll_woken) {
            self.schedule(qpn);
        }
        while !self.transmit_queue.is_full()
            && let Some(qpn) = self.ready.pop_front()
        {
            let Some(connection) = self.connections.get_mut(&qpn) else {
                continue;
            };
            connection.update_receive_window(&self.shares);
            connection.is_queued = connection.fill(&mut self.transmit_queue, now);
            self.ready.extend(connection.is_queued.then_some(qpn));
            connection.notify();
            // Deadlines move later with every ACK, so a timer that is now too early is left to fire
            // without effect.
            if let Some(deadline) = connection.cm.poll_timeout()
                && connection.timer.is_none_or(|timer| deadline < timer)
            {
                if let Some(timer) = connection.timer.replace(deadline) {
                    self.timers.remove(&(timer, qpn));
                }
                self.timers.insert((deadline, qpn));
            }
        }
        !self.transmit_queue.is_empty() && self.send()
    }

    fn send_from(&mut self, connection: &mut UdpConnection) {
        self.send();
        connection.fill(&mut self.transmit_queue, Instant::now());
        self.send();
    }

    /// Returns whether the socket took everything.
    fn send(&mut self) -> bool {
        if let Some(registered) = &self.registered {
            self.has_errors |= self.transmit_queue.send(registered.socket(), |error| {
                push_bounded(&mut self.icmp_errors, error)
            });
        }
        self.transmit_queue.is_empty()
    }

    /// Whether packets are waiting for room in the socket.
    pub(super) fn is_backed_up(&self) -> bool {
        !self.transmit_queue.is_empty()
    }

    /// Whether another turn would find something to do, even if nothing arrives.
    pub(super) fn has_work(&self) -> bool {
        self.has_errors
            || !self.icmp_errors.is_empty()
            || self.tids.as_ref().is_some_and(TidPool::has_woken)
            || (!self.ready.is_empty() && !self.is_backed_up())
    }

    /// Reads and handles a bufferful. Returns whether the socket had a datagram or an error.
    pub(super) fn receive(&mut self, receive_buffer: &mut ReceiveBuffer) -> bool {
        let Some(socket) = self.registered.as_ref().map(RegisteredSocket::socket) else {
            return false;
        };
        let port = socket.local_addr().port();
        match socket.receive(receive_buffer) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.handle_icmp_errors();
                return false;
            }
            Err(_) => {
                self.has_errors = true;
                return true;
            }
        }
        let now = Instant::now();
        for (path, datagrams) in receive_buffer.batches(port) {
            for (batch_index, datagram) in (0..=u16::MAX).zip(datagrams) {
                self.framing.capture(&path, batch_index, datagram);
                match self.framing.parse(&path, batch_index, datagram) {
                    Ok((link, packet)) => self.handle_packet(&path, link, &packet, now),
                    Err(error) => {
                        tracing::trace!(peer = %path.source, "dropped a datagram: {error}");
                        if error == FramingError::Roce(WireError::BadIcrc) {
                            self.handle_rewritten(&path, datagram);
                        }
                    }
                }
            }
        }
        if !receive_buffer.is_full() {
            self.handle_icmp_errors();
        }
        true
    }

    fn handle_packet(
        &mut self,
        path: &Path,
        link: LinkAddress,
        packet: &Packet<&[u8]>,
        now: Instant,
    ) {
        let qpn = packet.dest_qp;
        if packet.operation == Operation::Management {
            if let Some(message) =
                CmMessage::parse(packet.payload).filter(|_| qpn == Qpn::MANAGEMENT)
            {
                self.handle_message(path, link, &message, now);
            }
            return;
        }
        match self
            .connections
            .get_mut(&qpn)
            .filter(|connection| connection.accepts_source(path.source))
        {
            Some(connection) if connection.cm.state() != CmState::Closed => {
                if !connection.link.accept_from(link) {
                    return tracing::trace!(peer = %path.source, "dropped a packet by {link}");
                }
                if !packet.payload.is_empty() {
                    connection.claim_buffer_share(&mut self.shares, now);
                }
                connection.cm.handle_packet(packet, now);
                schedule(connection, qpn, &mut self.ready);
            }
            _ => self.handle_stray(path, link, packet),
        }
    }

    /// Handles a packet for a connection that we never had or have forgotten.
    ///
    /// A packet does not name its sender's queue pair, so the standard has no answer to it. We send
    /// a NAK to the queue pair number that the packet was addressed to. A flitfs sender recognises
    /// that number as its peer's, and ends the connection without waiting for a timeout.
    fn handle_stray(&mut self, path: &Path, mut link: LinkAddress, packet: &Packet<&[u8]>) {
        if packet.operation == RESET {
            for connection in self
                .connections
                .values_mut()
                .filter(|connection| connection.sends_to(path.source, packet.dest_qp))
            {
                connection.cm.finish(CloseReason::Disconnected);
                connection.notify();
            }
        } else if packet.ack_request && !self.transmit_queue.is_full() {
            let reset = Packet::new(packet.dest_qp, packet.psn, RESET, Bytes::new());
            self.transmit_queue.push(&path.reversed(), &mut link, reset);
        }
    }

    fn handle_message(
        &mut self,
        path: &Path,
        mut link: LinkAddress,
        message: &CmMessage,
        now: Instant,
    ) {
        let is_owner = |(_, connection): &(&Qpn, &mut Box<UdpConnection>)| {
            connection.accepts_source(path.source) && connection.cm.owns(message)
        };
        let owner = match Qpn::new(message.receiver) {
            _ if message.receiver == 0 => self.connections.iter_mut().find(is_owner),
            qpn => self.connections.range_mut(qpn..=qpn).find(is_owner),
        };
        if let Some((&qpn, connection)) = owner {
            connection.handle_message(link, message, now);
            return schedule(connection, qpn, &mut self.ready);
        }
        let answer = match &message.body {
            CmBody::Request(params, route) => {
                match self.handle_connect_request(path, link, message, params, route) {
                    Ok(()) => return,
                    Err(reason) => {
                        if let Some(listener) = &mut self.listener {
                            listener.log_rejection(path, link, route, reason);
                        }
                        CmBody::Reject(Rejected::Request, reason)
                    }
                }
            }
            CmBody::Reply(_) => CmBody::Reject(Rejected::Reply, RejectReason::STALE),
            CmBody::DisconnectRequest(..) => CmBody::DisconnectReply,
            _ => return,
        };
        if !self.transmit_queue.is_full() {
            let back = path.reply_path(message.is_from_flitfs());
            self.transmit_queue
                .push(&back, &mut link, message.answer(answer).packet());
        }
    }

    pub(super) fn queue_icmp_error(&mut self, error: IcmpError) {
        push_bounded(&mut self.icmp_errors, error);
        self.wake_driver();
    }

    fn handle_icmp_errors(&mut self) {
        for error in self.icmp_errors.drain(..) {
            for (&qpn, connection) in &mut self.connections {
                if connection.handle_icmp_error(&error) {
                    schedule(connection, qpn, &mut self.ready);
                }
            }
        }
    }

    pub(super) fn handle_timeouts(&mut self, now: Instant) {
        while self.poll_timeout().is_some_and(|timer| timer <= now)
            && let Some((_, qpn)) = self.timers.pop_first()
        {
            if let Some(connection) = self.connections.get_mut(&qpn) {
                connection.timer = None;
                connection.cm.handle_timeout(now);
                schedule(connection, qpn, &mut self.ready);
            }
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.timers.first().map(|&(timer, _)| timer)
    }
}

/// Call this after every change to a connection. It wakes the owner if there is news, and queues
/// the connection for sending.
fn schedule(connection: &mut UdpConnection, qpn: Qpn, ready: &mut VecDeque<Qpn>) {
    connection.notify();
    if !connection.is_queued {
        connection.is_queued = true;
        ready.push_back(qpn);
    }
}

fn push_bounded(icmp_errors: &mut Vec<IcmpError>, error: IcmpError) {
    if icmp_errors.len() < ICMP_ERRORS_MAX {
        icmp_errors.push(error);
    }
}

/// Errors beyond this are dropped, which only leaves their connections to retransmit.
pub(super) const ICMP_ERRORS_MAX: usize = 64;
/// The NAK that answers a stray packet.
const RESET: Operation = Operation::Acknowledge(Aeth {
    syndrome: Syndrome::OperationalError,
    msn: 0,
});
