//! How much state clients may hold. Beside each total there is a lower limit for one client or
//! host, so that none can use up the total.

use std::fmt;

/// A request that would exceed a limit is refused with `NOSPC`, because a client would retry
/// `DELAY` for ever.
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
/// A client without a session counts as one session here.
pub(crate) const HOST_SESSIONS: Limit = Limit::new(
    1024,
    "sessions from one address",
    SharedBy::ClientsOfOneHost,
);
pub(crate) const HOST_CLIENTS: Limit = Limit::new(
    2048,
    "NFSv4.0 clients from one address",
    SharedBy::ClientsOfOneHost,
);
pub(crate) const CLIENT_SESSIONS: Limit =
    Limit::new(16, "sessions of one client", SharedBy::OneClient);
pub(crate) const NLM_CLIENTS: Limit = Limit::new(4096, "NLM clients", SharedBy::AllClients);
pub(crate) const HOST_NLM_CLIENTS: Limit = Limit::new(
    256,
    "NLM clients from one address",
    SharedBy::ClientsOfOneHost,
);
pub(crate) const BLOCKED_LOCKS: Limit = Limit::new(4096, "blocked NLM locks", SharedBy::AllClients);
pub(crate) const HOST_BLOCKED_LOCKS: Limit = Limit::new(
    1024,
    "blocked NLM locks from one address",
    SharedBy::ClientsOfOneHost,
);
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
        if used >= self.max {
            return Err(self);
        }
        Ok(())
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

/// Whether a client that holds this many descriptors may take more.
///
/// A lone client gets four fifths of the descriptors that opens may have. Its export may hold more
/// than that, so some are left for the next client.
pub(super) fn is_within_descriptor_share(held: usize) -> bool {
    let (used, spare) = used_and_spare_descriptors();
    // Some back ends keep files open without a descriptor.
    held.min(used) <= 4 * spare
}

/// Whether there are enough descriptors to grant a delegation. This turns false well before any
/// client has used up its share. Otherwise an open that waits for delegations to be returned could
/// find new ones granted for ever.
pub(super) fn are_descriptors_plentiful() -> bool {
    let (used, spare) = used_and_spare_descriptors();
    used <= 2 * spare
}

/// How many descriptors are in use, and how many more are available to opens.
fn used_and_spare_descriptors() -> (usize, usize) {
    let budget = flitfs_runtime::descriptors();
    let for_opens = budget.capacity() - flitfs_runtime::descriptors_kept_from_opens();
    let used = budget.used();
    (used, for_opens.saturating_sub(used))
}
