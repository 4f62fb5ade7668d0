//! How much clients may hold. Each total has a share, so that one client cannot use it all up.

use std::fmt;

use rustix::process::{Resource, getrlimit};

/// What would exceed one is refused with `NOSPC`. A client would retry `DELAY` for ever.
#[derive(Clone, Copy, Debug)]
pub(in crate::v4) struct Limit {
    pub(super) max: usize,
    what: &'static str,
    pub(super) shared_by: SharedBy,
}

/// Whose state counts against a limit.
#[derive(Clone, Copy, Debug)]
pub(super) enum SharedBy {
    AllClients,
    ClientsOfOneHost,
    ClientsWithLocks,
    OneClient,
}

pub(super) const CLIENTS: Limit = Limit::new(4096, "clients", SharedBy::AllClients);
pub(super) const SESSIONS: Limit = Limit::new(4096, "sessions", SharedBy::AllClients);
/// A client that has no session counts as one.
pub(super) const HOST_SESSIONS: Limit = Limit::new(
    1024,
    "sessions from one address",
    SharedBy::ClientsOfOneHost,
);
pub(super) const CLIENT_SESSIONS: Limit =
    Limit::new(16, "sessions of one client", SharedBy::OneClient);
pub(super) const STATEIDS: Limit = Limit::new(
    256 * 1024,
    "opens, lock owners and delegations",
    SharedBy::AllClients,
);
pub(super) const CLIENT_STATEIDS: Limit = Limit::new(
    64 * 1024,
    "opens, lock owners and delegations of one client",
    SharedBy::OneClient,
);
pub(super) const RANGES: Limit =
    Limit::new(256 * 1024, "locked ranges", SharedBy::ClientsWithLocks);
pub(super) const CLIENT_RANGES: Limit = Limit::new(
    16 * 1024,
    "locked ranges of one client",
    SharedBy::OneClient,
);

impl Limit {
    const fn new(max: usize, what: &'static str, shared_by: SharedBy) -> Self {
        Self {
            max,
            what,
            shared_by,
        }
    }

    /// An owner with a lock may take a descriptor. `LocalFs` has an eighth of them for all clients.
    pub(super) fn client_lock_holders() -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self::new(
            (descriptors / 10).try_into().unwrap_or(usize::MAX),
            "lock owners of one client; raise `ulimit -n`",
            SharedBy::OneClient,
        )
    }

    /// Checks that there is room for one more.
    pub(super) fn check(self, used: usize) -> Result<(), Self> {
        (used < self.max).then_some(()).ok_or(self)
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NFSv4 is at its limit of {} {}", self.max, self.what)
    }
}
