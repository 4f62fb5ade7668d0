//! What a server allows its peers.

use std::time::Duration;

use rustix::process::{Resource, getrlimit};

/// Bounds on what peers can make a [`Server`](super::Server) hold. Start from [`Limits::default`]
/// and set fields.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// How many connections may be open.
    pub connections: usize,
    /// How many descriptors they may hold. By default, a quarter of the process's.
    pub descriptors: usize,
    /// How long a peer may get no further with a call that it has begun, or with taking replies.
    pub stall: Duration,
    /// How long [`Server::shutdown`](super::Server::shutdown) waits for the last replies.
    pub drain: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self {
            connections: 4096,
            descriptors: (descriptors / 4).try_into().unwrap_or(usize::MAX),
            stall: Duration::from_secs(30),
            drain: Duration::from_secs(20),
        }
    }
}
