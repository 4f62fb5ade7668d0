//! Flow control (RFC 8166 §3.3.1).

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::negotiation::INLINE_BYTES_MAX;

/// How many Calls a requester may have outstanding on one connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct Credits(u32);

impl Credits {
    /// What our requester asks for, and has Receives posted for.
    pub(super) const REQUESTED: u32 = 128;
    /// The most that our responder grants, and has Receives posted for.
    pub(super) const GRANTED: u32 = 64;
    /// The credits of the reverse direction, which our server asks for and our client grants
    /// (RFC 8167 §4.1).
    pub(super) const REVERSE: u32 = 8;
    /// All that a new connection may assume (RFC 8166 §3.3.3).
    pub(super) const INITIAL: Self = Self(1);

    /// The credits after a Reply that grants `grant`. A grant of 0 counts as 1, since it would
    /// stall the connection for good.
    pub(super) fn granted(grant: u32) -> Self {
        Self(grant.clamp(1, Self::REQUESTED))
    }

    pub(super) fn calls(self) -> usize {
        self.0 as usize
    }
}

/// Divides a server's memory for Sends among its connections.
///
/// A Send that has a credit must be taken, however long its Call then waits. A lower grant travels
/// only in a Reply, and a connection whose Calls are all waiting gets no Reply. So grants must fall
/// as connections arrive: once memory is short, it is too late.
#[derive(Debug)]
pub(crate) struct CreditPool {
    sends_max: usize,
    connections: AtomicUsize,
}

impl CreditPool {
    pub(crate) fn new(bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            sends_max: bytes / INLINE_BYTES_MAX,
            connections: AtomicUsize::new(0),
        })
    }

    pub(super) fn join(self: &Arc<Self>) -> CreditShare {
        self.connections.fetch_add(1, Relaxed);
        CreditShare(self.clone())
    }
}

/// One connection's share of a [`CreditPool`].
pub(super) struct CreditShare(Arc<CreditPool>);

impl CreditShare {
    /// How many credits to grant now.
    pub(super) fn grant(&self) -> u32 {
        let even_share = self.0.sends_max / self.0.connections.load(Relaxed);
        even_share.clamp(GRANT_MIN, Credits::GRANTED as usize) as u32
    }
}

impl Drop for CreditShare {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Relaxed);
    }
}

/// Enough for large transfers to keep a link busy.
const GRANT_MIN: usize = 8;
