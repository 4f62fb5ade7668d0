//! Who may connect, and to which exports.
//!
//! AUTH_SYS lets a caller claim any user, so all trust is placed here, once for each connection: in
//! the hosts that the rules name, and on this machine in the users who could read the files anyway.

mod gate;
mod rejection;
mod socket_owner;

use std::cell::OnceCell;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flitfs_rpc::Transport;
use flitfs_rpc::server::Peer;

pub(crate) use self::gate::{Gate, Pass};
pub(crate) use self::rejection::{Rejection, Rejections};
use crate::export::{Port, Table, View};
use crate::policy::{Host, Resolver, Source, User};

/// What a peer is given.
pub(crate) struct Verdict<F> {
    pub(crate) view: View<F>,
    /// Set if it can use no export at all.
    pub(crate) denial: Option<Denial>,
    /// When to ask the name services again, if they had a say.
    expires: Option<Instant>,
    /// Whether one of them gave no answer.
    is_unsure: bool,
}

/// Why a peer is refused, and the cure.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub(crate) enum Denial {
    #[error("that host is not allowed; to let it in, add --allow {0}")]
    Host(IpAddr),
    #[error(
        "local user {uid} is neither root nor the serving user; \
         to let in every user of this machine, add --allow {address}"
    )]
    LocalUser { uid: u32, address: IpAddr },
    #[error(
        "the kernel does not say which local user is calling; \
         to let in every user of this machine, add --allow {0}"
    )]
    UnknownUser(IpAddr),
    #[error("source port {0} is not privileged; run the client as root, or drop --secure")]
    UnprivilegedPort(u16),
    #[error("no export names that host; to let it in, add it to the exports file and send SIGHUP")]
    Unlisted,
    #[error("all that is meant for that host is left out; the log says why")]
    LeftOut,
    #[error(
        "the name or a netgroup of that host cannot be looked up, and its exports depend on it"
    )]
    Unresolved,
    #[error(
        "a server that listens on loopback alone takes * to mean root and the serving user; \
         to let in every user of this machine, export to {0}"
    )]
    Unnamed(IpAddr),
    #[error("source port {0} is not privileged; run the client as root, or export as insecure")]
    Insecure(u16),
    #[error(
        "--secure demands a privileged port, and RDMA has none; \
         mount over TCP, drop --secure, or add --trust-rdma"
    )]
    RdmaToSecureDirectory,
    #[error(
        "every export of that host is secure, and RDMA has no privileged ports; \
         mount over TCP, export as insecure, or add --trust-rdma"
    )]
    RdmaToSecureExports,
}

impl Denial {
    /// Whether the host is allowed, and only its use of RDMA is not.
    pub(crate) fn is_for_rdma(self) -> bool {
        matches!(
            self,
            Self::RdmaToSecureDirectory | Self::RdmaToSecureExports
        )
    }
}

impl<F> Verdict<F> {
    /// This may wait for the name services.
    fn new(table: Arc<Table<F>>, peer: &Peer, port: Port, resolver: &dyn Resolver) -> Self {
        let (address, source) = (peer.addr.ip(), table.source);
        let local = OnceCell::new();
        let is_own_user = || local.get_or_init(|| check_local_user(peer)).is_ok();
        let mut host = Host::new(address, resolver, &is_own_user);
        let choices = Vec::from_iter(table.exports.iter().map(|it| host.choose(&it.rules)));
        let mut excluded = Vec::from_iter(0..table.exclusions.len());
        excluded.retain(|&position| host.is_excluded(&table.exclusions[position]));
        let view = View::new(table, address, port, &choices, excluded);
        let denial = match (view.is_empty(), source, port) {
            (true, Source::Builder, _) => {
                let refused = local.get().and_then(|local| local.err());
                Some(refused.unwrap_or(Denial::LeftOut))
            }
            (true, Source::File, _) if host.is_unsure() => Some(Denial::Unresolved),
            (true, Source::File, _) if view.has_exclusions() => Some(Denial::LeftOut),
            (true, Source::File, _) if local.get().is_some() => Some(Denial::Unnamed(address)),
            (true, Source::File, _) => Some(Denial::Unlisted),
            (false, _, Port::Unprivileged(port)) if view.lacks_privilege() => Some(match source {
                Source::Builder => Denial::UnprivilegedPort(port),
                Source::File => Denial::Insecure(port),
            }),
            (false, _, Port::Rdma) if view.lacks_privilege() => Some(match source {
                Source::Builder => Denial::RdmaToSecureDirectory,
                Source::File => Denial::RdmaToSecureExports,
            }),
            (false, ..) => None,
        };
        let lifetime = match host.is_unsure() {
            true => RETRY_INTERVAL,
            false => NAME_LIFETIME,
        };
        Self {
            view,
            denial,
            expires: host.was_looked_up().then(|| Instant::now() + lifetime),
            is_unsure: host.is_unsure(),
        }
    }
}

fn port_of(peer: &Peer, trusts_rdma: bool) -> Port {
    match (peer.transport, peer.addr.port()) {
        (Transport::Tcp, port @ UNPRIVILEGED_PORT_MIN..) => Port::Unprivileged(port),
        (Transport::Rdma(_), _) if !trusts_rdma => Port::Rdma,
        _ => Port::Privileged,
    }
}

fn check_local_user(peer: &Peer) -> Result<(), Denial> {
    let (address, serving) = (peer.addr.ip(), User::current().uid);
    if !socket_owner::is_local(peer.addr) {
        return Err(Denial::Host(address));
    }
    let owners = socket_owner::find(peer.origin).ok_or(Denial::UnknownUser(address))?;
    match owners.into_iter().find(|&uid| uid != 0 && uid != serving) {
        Some(uid) => Err(Denial::LocalUser { uid, address }),
        None => Ok(()),
    }
}

const UNPRIVILEGED_PORT_MIN: u16 = 1024;
/// The same as mountd's.
const NAME_LIFETIME: Duration = Duration::from_secs(30 * 60);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

#[cfg(test)]
mod tests;
