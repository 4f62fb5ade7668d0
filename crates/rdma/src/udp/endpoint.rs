//! One socket and the connections on it.
//!
//! An entry lives exactly as long as its [`Handle`](super::handle::Handle). When the last entry and
//! the listener are gone, the socket closes at once, under the lock, so that its port is free by
//! the time the last `drop` returns.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use bytes::Bytes;
use flitfs_runtime::Pool;
use parking_lot::Mutex;

use super::driver::Port;
use super::entry::Entry;
use super::framing::{Fault, Framing, Link};
use super::listen::Service;
use super::outbox::{Bounce, Outbox};
use super::share::Shares;
use super::socket::Inbox;
use crate::addr::Path;
use crate::config::Config;
use crate::error::RejectReason;
use crate::ib::cm::message::{Body, Message, Rejected};
use crate::ib::cm::{End, Managed, State};
use crate::ib::packet::{Aeth, Operation, Packet, Syndrome};
use crate::ib::tid::TidPool;
use crate::ib::{Mtu, Qpn};
use crate::roce::wire::WireError;
use crate::work::Work;

pub(super) type Shared = Arc<Mutex<Endpoint>>;

pub(super) struct Endpoint {
    pub(super) framing: Framing,
    /// None once closed.
    pub(super) port: Option<Port>,
    pub(super) service: Option<Service>,
    pub(super) entries: BTreeMap<Qpn, Box<Entry>>,
    pub(super) pool: Pool,
    pub(super) shares: Shares,
    /// Only on Omni-Path.
    tids: Option<TidPool>,
    /// Connections that may have something to send, which take turns.
    queue: VecDeque<Qpn>,
    alarms: BTreeSet<(Instant, Qpn)>,
    pub(super) outbox: Outbox,
    /// Held until the socket has been read dry, because a peer's last words come before its
    /// absence.
    bounces: Vec<Bounce>,
    /// The socket's error queue may hold something.
    pub(super) has_errors: bool,
    /// The driver, while it sleeps.
    pub(super) driver: Option<Waker>,
}

impl Endpoint {
    pub(super) fn new(port: Port) -> io::Result<Self> {
        Ok(Self {
            shares: Shares::new(port.socket().receive_buffer_bytes()?, Instant::now()),
            framing: port.socket().framing(),
            tids: matches!(port.socket().framing(), Framing::Opa(_)).then(TidPool::default),
            port: Some(port),
            service: None,
            entries: BTreeMap::new(),
            pool: Pool::default(),
            queue: VecDeque::new(),
            alarms: BTreeSet::new(),
            outbox: Outbox::new(),
            bounces: Vec::new(),
            has_errors: false,
            driver: None,
        })
    }

    /// Makes an entry that sends along `path`, unless the socket has closed.
    pub(super) fn insert(
        &mut self,
        path: Path,
        link: Link,
        mtu: Mtu,
        config: &Config,
    ) -> Option<(Qpn, &mut Entry)> {
        let socket = self.port.as_ref()?.socket();
        let qpn = socket.new_qpn(|qpn| !self.entries.contains_key(&qpn));
        Some((qpn, self.insert_as(qpn, path, link, mtu, config)))
    }

    /// Like `insert`, under a number that is free.
    pub(super) fn insert_as(
        &mut self,
        qpn: Qpn,
        path: Path,
        link: Link,
        mtu: Mtu,
        config: &Config,
    ) -> &mut Entry {
        let mut managed = Managed::new(qpn, mtu, config, self.pool.clone(), Instant::now());
        managed.set_tid_pool(self.tids.clone());
        let entry = Box::new(Entry::new(managed, path, link));
        self.entries.entry(qpn).or_insert(entry)
    }

    /// Forgets a connection, after one try at sending what it has left and telling its peer.
    pub(super) fn remove(&mut self, qpn: Qpn) {
        if let Some(mut entry) = self.entries.remove(&qpn) {
            self.send_from(&mut entry);
            entry.managed.abandon(End::Disconnected);
            self.send_from(&mut entry);
            entry.log_summary();
            if let Some(alarm) = entry.alarm {
                self.alarms.remove(&(alarm, qpn));
            }
        }
        self.close_if_unused();
    }

    pub(super) fn close_if_unused(&mut self) {
        if self.entries.is_empty() && self.service.is_none() {
            self.port = None;
        }
        self.wake_driver();
    }

    /// Ends every connection and closes the socket, because the driver is gone.
    pub(super) fn stop(&mut self) {
        let mut entries = std::mem::take(&mut self.entries);
        for entry in entries.values_mut() {
            self.send_from(entry);
            entry.stop();
            self.send_from(entry);
            entry.notify();
        }
        self.entries = entries;
        self.service = None;
        self.port = None;
    }

    pub(super) fn post(&mut self, qpn: Qpn, work: Work) {
        if let Some(entry) = self.entries.get_mut(&qpn) {
            if let Work::Read { .. } = work {
                entry.claim(&mut self.shares, Instant::now());
                entry.fit(&self.shares);
            }
            entry.managed.qp.post(work);
            self.schedule(qpn);
        }
    }

    /// Gives a connection a turn at sending.
    pub(super) fn schedule(&mut self, qpn: Qpn) {
        if let Some(entry) = self.entries.get_mut(&qpn) {
            schedule(entry, qpn, &mut self.queue);
            self.wake_driver();
        }
    }

    fn wake_driver(&mut self) {
        if let Some(waker) = self.driver.take() {
            waker.wake();
        }
    }

    /// Sends one batch. Returns whether anything left.
    pub(super) fn transmit(&mut self, now: Instant) -> bool {
        while let Some(qpn) = self.tids.as_ref().and_then(TidPool::poll_woken) {
            self.schedule(qpn);
        }
        while !self.outbox.is_full()
            && let Some(qpn) = self.queue.pop_front()
        {
            let Some(entry) = self.entries.get_mut(&qpn) else {
                continue;
            };
            entry.fit(&self.shares);
            entry.is_queued = entry.fill(&mut self.outbox, now);
            self.queue.extend(entry.is_queued.then_some(qpn));
            entry.notify();
            // Deadlines move later with every ACK, so an early alarm is left to ring for nothing.
            if let Some(deadline) = entry.managed.poll_timeout()
                && entry.alarm.is_none_or(|alarm| deadline < alarm)
            {
                if let Some(alarm) = entry.alarm.replace(deadline) {
                    self.alarms.remove(&(alarm, qpn));
                }
                self.alarms.insert((deadline, qpn));
            }
        }
        !self.outbox.is_empty() && self.send()
    }

    fn send_from(&mut self, entry: &mut Entry) {
        self.send();
        entry.fill(&mut self.outbox, Instant::now());
        self.send();
    }

    /// Returns whether the socket took everything.
    fn send(&mut self) -> bool {
        if let Some(port) = &self.port {
            self.has_errors |= self
                .outbox
                .send(port.socket(), |bounce| keep(&mut self.bounces, bounce));
        }
        self.outbox.is_empty()
    }

    /// Whether packets wait in the outbox.
    pub(super) fn is_backed_up(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Whether another turn would find something to do, even if nothing arrives.
    pub(super) fn has_work(&self) -> bool {
        self.has_errors
            || !self.bounces.is_empty()
            || self.tids.as_ref().is_some_and(TidPool::has_woken)
            || (!self.queue.is_empty() && !self.is_backed_up())
    }

    /// Reads and handles one batch. Returns whether the socket had anything to say.
    pub(super) fn receive(&mut self, inbox: &mut Inbox) -> bool {
        let Some(socket) = self.port.as_ref().map(Port::socket) else {
            return false;
        };
        let port = socket.local_addr().port();
        match socket.receive(inbox) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.handle_bounces();
                return false;
            }
            Err(_) => {
                self.has_errors = true;
                return true;
            }
        }
        let now = Instant::now();
        for (path, datagrams) in inbox.trains(port) {
            for (segment, datagram) in (0..=u16::MAX).zip(datagrams) {
                self.framing.capture(&path, segment, datagram);
                match self.framing.parse(&path, segment, datagram) {
                    Ok((link, packet)) => self.handle_packet(&path, link, &packet, now),
                    Err(error) => {
                        tracing::trace!(peer = %path.source, "dropped a datagram: {error}");
                        if error == Fault::Roce(WireError::BadIcrc) {
                            self.handle_rewritten(&path, datagram);
                        }
                    }
                }
            }
        }
        if !inbox.is_full() {
            self.handle_bounces();
        }
        true
    }

    fn handle_packet(&mut self, path: &Path, link: Link, packet: &Packet<&[u8]>, now: Instant) {
        let qpn = packet.dest_qp;
        if packet.operation == Operation::Management {
            if let Some(message) = Message::parse(packet.payload).filter(|_| qpn == Qpn::MANAGEMENT)
            {
                self.handle_message(path, link, &message, now);
            }
            return;
        }
        match self
            .entries
            .get_mut(&qpn)
            .filter(|entry| entry.hears(path.source))
        {
            Some(entry) if entry.managed.state() != State::Closed => {
                if !entry.link.admit(link) {
                    return tracing::trace!(peer = %path.source, "dropped a packet by {link}");
                }
                if !packet.payload.is_empty() {
                    entry.claim(&mut self.shares, now);
                }
                entry.managed.handle_packet(packet, now);
                schedule(entry, qpn, &mut self.queue);
            }
            _ => self.handle_stray(path, link, packet),
        }
    }

    /// A packet does not name its sender's queue pair, so the standard has no answer to one for a
    /// connection that we never had or have forgotten. We send a NAK back to the number that it
    /// was addressed to. A flitfs end knows that as its peer's, and need not wait for a timeout.
    fn handle_stray(&mut self, path: &Path, mut link: Link, packet: &Packet<&[u8]>) {
        if packet.operation == RESET {
            for entry in self
                .entries
                .values_mut()
                .filter(|entry| entry.sends_to(path.source, packet.dest_qp))
            {
                entry.managed.finish(End::Disconnected);
                entry.notify();
            }
        } else if packet.ack_request && !self.outbox.is_full() {
            let dest_qp = packet.dest_qp;
            let psn = packet.psn;
            let payload = Bytes::new();
            let reset = Packet::new(dest_qp, psn, RESET, payload);
            self.outbox.push(&path.reversed(), &mut link, reset);
        }
    }

    fn handle_message(&mut self, path: &Path, mut link: Link, message: &Message, now: Instant) {
        let is_owner = |(_, entry): &(&Qpn, &mut Box<Entry>)| {
            entry.hears(path.source) && entry.managed.owns(message)
        };
        let owner = match Qpn::new(message.receiver) {
            _ if message.receiver == 0 => self.entries.iter_mut().find(is_owner),
            qpn => self.entries.range_mut(qpn..=qpn).find(is_owner),
        };
        if let Some((&qpn, entry)) = owner {
            entry.handle_message(link, message, now);
            return schedule(entry, qpn, &mut self.queue);
        }
        let answer = match &message.body {
            Body::Request(offer, route) => match self.admit(path, link, message, offer, route) {
                Ok(()) => return,
                Err(reason) => {
                    if let Some(service) = &mut self.service {
                        service.explain(path, link, route, reason);
                    }
                    Body::Reject(Rejected::Request, reason)
                }
            },
            Body::Reply(_) => Body::Reject(Rejected::Reply, RejectReason::STALE),
            Body::Disconnect(..) => Body::Disconnected,
            _ => return,
        };
        if !self.outbox.is_full() {
            let back = path.back(message.is_from_flitfs());
            self.outbox
                .push(&back, &mut link, message.answer(answer).packet());
        }
    }

    pub(super) fn report(&mut self, bounce: Bounce) {
        keep(&mut self.bounces, bounce);
        self.wake_driver();
    }

    fn handle_bounces(&mut self) {
        for bounce in self.bounces.drain(..) {
            for (&qpn, entry) in &mut self.entries {
                if entry.handle_bounce(&bounce) {
                    schedule(entry, qpn, &mut self.queue);
                }
            }
        }
    }

    pub(super) fn handle_timeouts(&mut self, now: Instant) {
        while self.next_alarm().is_some_and(|alarm| alarm <= now)
            && let Some((_, qpn)) = self.alarms.pop_first()
        {
            if let Some(entry) = self.entries.get_mut(&qpn) {
                entry.alarm = None;
                entry.managed.handle_timeout(now);
                schedule(entry, qpn, &mut self.queue);
            }
        }
    }

    pub(super) fn next_alarm(&self) -> Option<Instant> {
        self.alarms.first().map(|&(alarm, _)| alarm)
    }
}

/// Follows every change to an entry: its owner may have news, and it may have packets.
fn schedule(entry: &mut Entry, qpn: Qpn, queue: &mut VecDeque<Qpn>) {
    entry.notify();
    if !entry.is_queued {
        entry.is_queued = true;
        queue.push_back(qpn);
    }
}

fn keep(bounces: &mut Vec<Bounce>, bounce: Bounce) {
    if bounces.len() < BOUNCES_MAX {
        bounces.push(bounce);
    }
}

/// A bounce that is lost only leaves its connection to try again.
pub(super) const BOUNCES_MAX: usize = 64;
const RESET: Operation = Operation::Acknowledge(Aeth {
    syndrome: Syndrome::OperationalError,
    msn: 0,
});
