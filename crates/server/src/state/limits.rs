//! How much clients may hold. Each total has a share, so that one client cannot use it all up.

use std::fmt;

/// What would exceed one is refused with `NOSPC`. A client would retry `DELAY` for ever.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Limit {
    pub(crate) max: usize,
    what: &'static str,
    pub(crate) shared_by: SharedBy,
}

/// Whose state counts against a limit.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum SharedBy {
    AllClients,
    ClientsOfOneHost,
    ClientsWithLocks,
    OneClient,
}

pub(crate) const CLIENTS: Limit = Limit::new(4096, "clients", SharedBy::AllClients);
pub(crate) const SESSIONS: Limit = Limit::new(4096, "sessions", SharedBy::AllClients);
/// A client that has no session counts as one.
pub(crate) const HOST_SESSIONS: Limit = Limit::new(
    1024,
    "sessions from one address",
    SharedBy::ClientsOfOneHost,
);
pub(crate) const CLIENT_SESSIONS: Limit =
    Limit::new(16, "sessions of one client", SharedBy::OneClient);
pub(crate) const STATEIDS: Limit = Limit::new(
    256 * 1024,
    "opens, lock owners and delegations",
    SharedBy::AllClients,
);
pub(crate) const CLIENT_STATEIDS: Limit = Limit::new(
    64 * 1024,
    "opens, lock owners and delegations of one client",
    SharedBy::OneClient,
);
pub(crate) const RANGES: Limit =
    Limit::new(256 * 1024, "locked ranges", SharedBy::ClientsWithLocks);
pub(crate) const CLIENT_RANGES: Limit = Limit::new(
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

    /// Checks that there is room for one more.
    pub(crate) fn check(self, used: usize) -> Result<(), Self> {
        (used < self.max).then_some(()).ok_or(self)
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the server is at its limit of {} {}",
            self.max, self.what
        )
    }
}

/// The limit behind a back end's `TooManyOpenFiles`, and behind [`is_within_descriptor_share`].
pub(crate) fn descriptors() -> Limit {
    let what = "descriptors, of which an export and a client get only a share; raise `ulimit -n`";
    Limit::new(
        flitfs_runtime::descriptor_limit(),
        what,
        SharedBy::AllClients,
    )
}

/// Whether a client that keeps this many files open or locked may add one.
///
/// A file takes up to two descriptors, and an export at most half of them. A client that is alone
/// therefore stops at a third, and leaves some of its export's for the next one.
pub(super) fn is_within_descriptor_share(files: usize) -> bool {
    let budget = flitfs_runtime::descriptors();
    let used = budget.used();
    // Some back ends keep files open without a descriptor.
    files.min(used) <= budget.capacity().saturating_sub(used) / 4
}
