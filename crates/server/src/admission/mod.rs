//! Who may connect.
//!
//! AUTH_SYS lets a caller claim any user, so all trust is placed here, once for each connection: in
//! the allowed networks, and on this machine in the users who could read the files anyway.

mod rejection;
mod socket_owner;

use std::net::IpAddr;

use flitfs_rpc::Transport;
use flitfs_rpc::server::Peer;
use ipnet::IpNet;

pub(crate) use self::rejection::Rejection;
use self::rejection::Rejections;
use crate::export::User;

pub(crate) struct Admission {
    allowed: Vec<IpNet>,
    secure: bool,
    serving_uid: u32,
    rejections: Rejections,
}

/// Why a peer is refused, and the cure.
#[derive(Debug, Eq, PartialEq, thiserror::Error)]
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
}

impl Admission {
    pub(crate) fn new(allowed: Vec<IpNet>, secure: bool) -> Self {
        Self {
            allowed,
            secure,
            serving_uid: User::current().uid,
            rejections: Rejections::default(),
        }
    }

    pub(crate) fn is_secure(&self) -> bool {
        self.secure
    }

    pub(crate) fn allowed(&self) -> &[IpNet] {
        &self.allowed
    }

    pub(crate) fn check(&self, peer: &Peer) -> Result<(), Denial> {
        let (address, port) = (peer.addr.ip(), peer.addr.port());
        if !self
            .allowed
            .iter()
            .any(|network| network.contains(&address))
        {
            self.check_local_user(peer)?;
        }
        // Linux uses no privileged port on RDMA.
        if self.secure && peer.transport == Transport::Tcp && port >= UNPRIVILEGED_PORT_MIN {
            return Err(Denial::UnprivilegedPort(port));
        }
        Ok(())
    }

    /// Decides whether a refused peer keeps its connection.
    ///
    /// A TCP client that is cut off tries again for ever, whereas RDMA has a rejection of its own.
    pub(crate) fn keep_to_reject(&self, peer: &Peer) -> Option<Rejection> {
        (peer.transport == Transport::Tcp).then(|| self.rejections.add())
    }

    fn check_local_user(&self, peer: &Peer) -> Result<(), Denial> {
        let address = peer.addr.ip();
        if !socket_owner::is_local(peer.addr) {
            return Err(Denial::Host(address));
        }
        let owners = socket_owner::find(peer.origin).ok_or(Denial::UnknownUser(address))?;
        match owners
            .into_iter()
            .find(|&uid| uid != 0 && uid != self.serving_uid)
        {
            Some(uid) => Err(Denial::LocalUser { uid, address }),
            None => Ok(()),
        }
    }
}

const UNPRIVILEGED_PORT_MIN: u16 = 1024;

#[cfg(test)]
mod tests;
