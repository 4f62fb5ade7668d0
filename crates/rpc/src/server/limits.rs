//! What a server allows its peers.

use std::time::Duration;

use flitfs_runtime::descriptor_limit;

/// Bounds on what peers can make a [`Server`](super::Server) hold. Start from [`Limits::default`]
/// and set fields.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// How many connections may be open.
    pub connections: usize,
    /// How many descriptors the connections may hold. By default, a quarter of the process's.
    pub descriptors: usize,
    /// How many bytes the buffers of calls and replies may take, beyond 64 KiB for each connection.
    /// Further calls wait. RDMA credits are granted so that the Sends that they allow take about an
    /// eighth as much.
    pub memory: usize,
    /// How long a peer may make no progress in sending a call that it has begun, or in taking
    /// replies.
    pub stall: Duration,
    /// How long a TLS handshake may take.
    pub handshake: Duration,
    /// How long [`Server::shutdown`](super::Server::shutdown) waits for the last replies.
    pub drain: Duration,
}

impl Limits {
    /// The least [`memory`](Self::memory) with which one account can have several of the largest
    /// calls in flight. With less, they are served one at a time.
    pub const MEMORY_MIN: usize = 16 << 20;

    /// How many TLS handshakes may be unfinished. A further one displaces the oldest. Anybody can
    /// begin one, so they leave most connections to others.
    pub fn handshakes(&self) -> usize {
        (self.connections.min(self.descriptors) / 4).clamp(1, 256)
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 4096,
            descriptors: descriptor_limit() / 4,
            memory: 256 << 20,
            stall: Duration::from_secs(30),
            handshake: Duration::from_secs(10),
            drain: Duration::from_secs(20),
        }
    }
}
