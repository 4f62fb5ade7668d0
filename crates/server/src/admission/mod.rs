//! Decides who may connect, and which exports they get.
//!
//! AUTH_SYS lets a caller claim any user ID, so the decision cannot rest on a call's credential. It
//! is made for each connection instead. The server trusts the hosts that the rules name, and on
//! this machine the users who could read the files anyway: root and the serving user.
//!
//! A server that admits by keys trusts neither. A connection must have proved an allowed key, and
//! the rules only narrow down the hosts that it may come from.

mod access_control;
mod socket_owner;

use std::cell::Cell;
use std::fmt::{self, Display, Formatter};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flitfs_rpc::Transport;
use flitfs_rpc::server::Peer;

pub(crate) use self::access_control::{AccessControl, PeerAccess};
use crate::export::{ExportTable, ExportView, Port};
use crate::policy::{Advice, HostMatcher, Resolver, User};

/// The result of matching one peer against the export table.
pub(crate) struct Admission {
    pub(crate) view: ExportView,
    /// Set if the peer may use no export at all.
    pub(crate) denial: Option<Denial>,
    /// When to ask the name services again, if the result depends on them.
    expires: Option<Instant>,
    /// Whether a name service gave no answer.
    has_failed_lookup: bool,
    /// Whether the result depends on which local user owns the peer's socket.
    depends_on_user: bool,
}

/// Why a peer is refused. Its `Display` form includes the advice.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Denial {
    reason: DenialReason,
    address: IpAddr,
    advice: &'static Advice,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum DenialReason {
    /// No rule matches the host.
    Unlisted,
    /// The peer is this local user, who is neither root nor the serving user.
    LocalUser(u32),
    /// The peer is on this machine, but the kernel does not say who owns its socket.
    UnknownUser,
    /// Every export that is meant for the host is left out.
    LeftOut,
    /// The host's exports depend on a lookup that failed.
    Unresolved,
    /// All exports of the host are `secure`, and it connects from this port.
    UnprivilegedPort(u16),
    /// All exports of the host are `secure`, and it connects over RDMA.
    RdmaToSecure,
}

impl Denial {
    /// Whether the host is allowed, and only its use of RDMA is not.
    pub(crate) fn is_for_rdma(self) -> bool {
        self.reason == DenialReason::RdmaToSecure
    }
}

impl Display for Denial {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Self {
            address, advice, ..
        } = *self;
        match self.reason {
            DenialReason::Unlisted => f.write_str(&(advice.unlisted_host)(address)),
            DenialReason::LocalUser(uid) => write!(
                f,
                "local user {uid} is neither root nor the serving user; {}",
                (advice.local_user)(address)
            ),
            DenialReason::UnknownUser => write!(
                f,
                "the kernel does not say which local user is calling; {}",
                (advice.local_user)(address)
            ),
            DenialReason::LeftOut => {
                f.write_str("all that is meant for that host is left out; the log says why")
            }
            DenialReason::Unresolved => f.write_str(
                "the name or a netgroup of that host cannot be looked up, \
                 and its exports depend on it",
            ),
            DenialReason::UnprivilegedPort(port) => write!(
                f,
                "source port {port} is not privileged; {}",
                advice.unprivileged_port
            ),
            DenialReason::RdmaToSecure => f.write_str(advice.rdma_to_secure),
        }
    }
}

impl Admission {
    /// Matches a peer against `table`. This blocks for as long as `resolver` and `check_user` do,
    /// but calls them only if a rule needs them.
    fn new(
        table: Arc<ExportTable>,
        peer: &Peer,
        port: Port,
        resolver: &dyn Resolver,
        check_user: &dyn Fn() -> Result<(), DenialReason>,
    ) -> Self {
        let address = peer.addr.ip();
        let advice = table.advice;
        let user = Cell::new(None);
        let is_own_user = || {
            user.set(user.get().or_else(|| Some(check_user())));
            user.get() == Some(Ok(()))
        };
        let mut host = HostMatcher::new(address, resolver, &is_own_user);
        let rule_matches = Vec::from_iter(
            table
                .exports
                .iter()
                .map(|export| host.match_rules(&export.rules)),
        );
        let mut excluded = Vec::from_iter(0..table.exclusions.len());
        excluded.retain(|&position| host.is_excluded(&table.exclusions[position]));
        let view = ExportView::new(table, address, port, peer.security, &rule_matches, excluded);
        let reason = if !view.is_empty() {
            match port {
                Port::Unprivileged(port) if view.lacks_privilege() => {
                    Some(DenialReason::UnprivilegedPort(port))
                }
                Port::Rdma if view.lacks_privilege() => Some(DenialReason::RdmaToSecure),
                _ => None,
            }
        } else if view.awaits_export() {
            // The export's file system has not answered yet. A client that has it mounted must be
            // told to try again, and not that it is refused.
            None
        } else if host.has_failed_lookup() {
            Some(DenialReason::Unresolved)
        } else if view.has_exclusions() {
            Some(DenialReason::LeftOut)
        } else {
            let for_user = user.get().and_then(Result::err);
            Some(for_user.unwrap_or(DenialReason::Unlisted))
        };
        let lifetime = if host.has_failed_lookup() {
            RETRY_INTERVAL
        } else {
            NAME_LIFETIME
        };
        Self {
            view,
            denial: reason.map(|reason| Denial {
                reason,
                address,
                advice,
            }),
            expires: host.was_looked_up().then(|| Instant::now() + lifetime),
            has_failed_lookup: host.has_failed_lookup(),
            depends_on_user: user.get().is_some(),
        }
    }

    /// Whether some export is meant for the peer's host, even if not for its port or its transport.
    pub(crate) fn is_known_host(&self) -> bool {
        self.denial.is_none_or(|denial| {
            matches!(
                denial.reason,
                DenialReason::UnprivilegedPort(_) | DenialReason::RdmaToSecure
            )
        })
    }
}

fn port_of(peer: &Peer, trusts_rdma: bool, admits_by_keys: bool) -> Port {
    match (peer.transport, peer.addr.port()) {
        _ if admits_by_keys => Port::Privileged,
        (Transport::Tcp | Transport::Udp, port @ UNPRIVILEGED_PORT_MIN..) => {
            Port::Unprivileged(port)
        }
        (Transport::Rdma(_), _) if !trusts_rdma => Port::Rdma,
        _ => Port::Privileged,
    }
}

/// Checks that the peer is on this machine, and is root or the serving user unless its key will say
/// who it is. This may block.
fn check_local_user(peer: &Peer, admits_by_keys: bool) -> Result<(), DenialReason> {
    if !socket_owner::is_local(peer.addr) {
        return Err(DenialReason::Unlisted);
    } else if admits_by_keys {
        return Ok(());
    }
    let owners = socket_owner::find(peer.origin).ok_or(DenialReason::UnknownUser)?;
    match owners.into_iter().find(|&uid| !is_own_user(uid)) {
        Some(uid) => Err(DenialReason::LocalUser(uid)),
        None => Ok(()),
    }
}

/// Whether `uid`, as the kernel has reported it, is certain to be root or the serving user.
pub(crate) fn is_own_user(uid: u32) -> bool {
    (uid == 0 || uid == User::current().uid) && socket_owner::overflow_uid() != Some(uid)
}

const UNPRIVILEGED_PORT_MIN: u16 = 1024;
/// How long the answers of the name services are trusted, as in mountd.
const NAME_LIFETIME: Duration = Duration::from_secs(30 * 60);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

#[cfg(test)]
mod tests;
