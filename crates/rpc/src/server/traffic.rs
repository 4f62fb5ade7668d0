//! What a server's connections carry, by transport.
//!
//! Calls and replies are counted as they pass. Reading an RDMA provider's counters takes its lock,
//! so that is done once a second while a connection is busy, and when it ends.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Context;
use std::time::Duration;

use flitfs_rdma::{Counters, Provider};
use tokio::time::{Sleep, sleep};

use super::Striped;
use crate::Transport;
use crate::transport::Responder;

/// Totals for all connections of the servers whose [`Service`](super::Service) hands this out.
#[derive(Debug, Default)]
pub struct Traffic(Striped<[Totals<AtomicU64>; TRANSPORTS.len()]>);

/// The totals of one transport.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Totals<T = u64> {
    /// Connections that are open now.
    pub connections: T,
    /// Connections that were ever served.
    pub connections_made: T,
    /// Bytes of calls, with their RPC headers and bulk data but without the transport's framing.
    pub received_bytes: T,
    /// Bytes of replies, counted in the same way.
    pub sent_bytes: T,
    /// RDMA credits that the open connections are granted.
    pub credits_granted: T,
    /// RDMA credits that unanswered calls hold.
    pub credits_used: T,
    /// Calls that began while their connection had no credit left.
    pub credit_stalls: T,
    /// Packets that software RoCE or Omni-Path sent again.
    pub retransmits: T,
    /// RNR NAKs that software RoCE or Omni-Path sent: the server had no Receive posted.
    pub rnr_naks_sent: T,
    /// RNR NAKs that software RoCE or Omni-Path received.
    pub rnr_naks_received: T,
}

impl Traffic {
    /// The totals of every transport, served or not.
    pub fn totals(&self) -> impl Iterator<Item = (Transport, Totals)> {
        TRANSPORTS.into_iter().enumerate().map(|(at, transport)| {
            let totals = Totals {
                connections: self.0.sum(|all| &all[at].connections),
                connections_made: self.0.sum(|all| &all[at].connections_made),
                received_bytes: self.0.sum(|all| &all[at].received_bytes),
                sent_bytes: self.0.sum(|all| &all[at].sent_bytes),
                credits_granted: self.0.sum(|all| &all[at].credits_granted),
                credits_used: self.0.sum(|all| &all[at].credits_used),
                credit_stalls: self.0.sum(|all| &all[at].credit_stalls),
                retransmits: self.0.sum(|all| &all[at].retransmits),
                rnr_naks_sent: self.0.sum(|all| &all[at].rnr_naks_sent),
                rnr_naks_received: self.0.sum(|all| &all[at].rnr_naks_received),
            };
            (transport, totals)
        })
    }
}

/// Adds one connection to the totals. It stays on one thread, so no gauge's sum dips below zero.
pub(super) struct Meter {
    traffic: Arc<Traffic>,
    transport: usize,
    /// What this connection has added to the totals so far.
    credits_granted: u64,
    credits_used: u64,
    counters: Counters,
    /// Whether a call has begun since the last sample.
    had_calls: bool,
    next_sample: Option<Pin<Box<Sleep>>>,
}

impl Meter {
    pub(super) fn new(traffic: Arc<Traffic>, transport: Transport) -> Box<Self> {
        let transport = TRANSPORTS.iter().position(|&it| it == transport);
        let meter = Box::new(Self {
            traffic,
            transport: transport.expect("every transport is listed"),
            credits_granted: 0,
            credits_used: 0,
            counters: Counters::default(),
            had_calls: false,
            next_sample: None,
        });
        let totals = meter.totals();
        totals.connections.fetch_add(1, Relaxed);
        totals.connections_made.fetch_add(1, Relaxed);
        meter
    }

    pub(super) fn count_call<R: Responder>(&mut self, bytes: usize, responder: &R) {
        self.had_calls = true;
        let totals = self.totals();
        totals.received_bytes.fetch_add(bytes as u64, Relaxed);
        if responder
            .credits()
            .is_some_and(|credits| responder.credits_used() >= credits)
        {
            totals.credit_stalls.fetch_add(1, Relaxed);
        }
    }

    pub(super) fn count_reply(&self, bytes: usize) {
        self.totals().sent_bytes.fetch_add(bytes as u64, Relaxed);
    }

    /// Updates the gauges, and samples the provider's counters if that is due. Call it after each
    /// batch.
    pub(super) fn poll<R: Responder>(&mut self, cx: &mut Context<'_>, responder: &R) {
        let Some(granted) = responder.credits().map(|credits| credits as u64) else {
            return;
        };
        if granted != self.credits_granted {
            let change = granted.wrapping_sub(self.credits_granted);
            self.totals().credits_granted.fetch_add(change, Relaxed);
            self.credits_granted = granted;
        }
        let used = responder.credits_used() as u64;
        if used != self.credits_used {
            let change = used.wrapping_sub(self.credits_used);
            self.totals().credits_used.fetch_add(change, Relaxed);
            self.credits_used = used;
        }
        if let Some(timer) = &mut self.next_sample {
            if timer.as_mut().poll(cx).is_pending() {
                return;
            }
            self.next_sample = None;
            self.sample(responder);
        }
        if std::mem::take(&mut self.had_calls)
            || used > 0
            || responder.peer_progress().replies.is_some()
        {
            let timer = self.next_sample.insert(Box::pin(sleep(SAMPLE_INTERVAL)));
            let _registered = timer.as_mut().poll(cx);
        }
    }

    /// Adds what the provider has counted since the last time.
    pub(super) fn sample(&mut self, responder: &impl Responder) {
        let Some(now) = responder.counters() else {
            return;
        };
        let before = std::mem::replace(&mut self.counters, now);
        let add = |total: &AtomicU64, counter: fn(Counters) -> u64| {
            total.fetch_add(counter(now).saturating_sub(counter(before)), Relaxed);
        };
        let totals = self.totals();
        add(&totals.retransmits, |it| it.retransmits);
        add(&totals.rnr_naks_sent, |it| it.rnr_naks_sent);
        add(&totals.rnr_naks_received, |it| it.rnr_naks_received);
    }

    fn totals(&self) -> &Totals<AtomicU64> {
        &self.traffic.0.local()[self.transport]
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        let totals = self.totals();
        totals.credits_used.fetch_sub(self.credits_used, Relaxed);
        totals
            .credits_granted
            .fetch_sub(self.credits_granted, Relaxed);
        totals.connections.fetch_sub(1, Relaxed);
    }
}

const TRANSPORTS: [Transport; 5] = [
    Transport::Tcp,
    Transport::Rdma(Provider::Verbs),
    Transport::Rdma(Provider::Roce),
    Transport::Rdma(Provider::Iwarp),
    Transport::Rdma(Provider::Opa),
];
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
