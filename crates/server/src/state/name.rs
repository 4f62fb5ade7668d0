//! The name by which a client is recognised across restarts (RFC 8881 §2.4).

use std::net::SocketAddr;
use std::sync::Arc;

use flitfs_rpc::tls::PublicKey;
use flitfs_rpc::{Principal, Transport};

/// What identifies a client across restarts, both its own and the server's.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) struct ClientName {
    /// The server owner that the client was shown.
    pub(crate) server: ServerOwner,
    /// The client's name for itself (`co_ownerid`, or NLM's `caller_name`).
    pub(crate) owner: Arc<[u8]>,
    /// Who established the client ID.
    pub(crate) principal: PrincipalId,
}

/// To Linux clients, TCP and RDMA are two server owners in one scope (RFC 8881 §2.10.5), each with
/// client IDs of its own.
///
/// Linux sends the calls of all mounts that share a client ID and a server owner over the transport
/// of the first (`nfs41_walk_client_list`). A TCP mount of a `secure` export would then be refused
/// after an RDMA mount of any other. The split does not depend on the exports or the options,
/// since those can change under a mount.
///
/// Other clients see one owner, so they can change their transport and still reclaim.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) enum ServerOwner {
    Main,
    Rdma,
    /// Stored records of format 1 do not say which server owner their client was shown.
    Unknown,
    /// NLM has no server owners, but its clients likewise take each route for another server.
    Nlm(NlmRoute),
}

/// How an NLM client reaches the server, and so how it is called back. Both ports are 0.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct NlmRoute {
    pub(crate) transport: Transport,
    pub(crate) client: SocketAddr,
    pub(crate) server: SocketAddr,
}

impl ServerOwner {
    /// The server owner to show to a client that calls itself `client_owner`.
    pub(crate) fn shown_to(client_owner: &[u8], transport: Transport) -> Self {
        if transport != Transport::Tcp && client_owner.starts_with(LINUX_PREFIX) {
            Self::Rdma
        } else {
            Self::Main
        }
    }
}

/// The part of a [`ClientName`] that no two confirmed clients share.
pub(crate) type ClientNameKey = (ServerOwner, Arc<[u8]>);

impl ClientName {
    pub(crate) fn key(&self) -> ClientNameKey {
        (self.server, self.owner.clone())
    }

    /// The client's route, if it speaks NLM.
    pub(crate) fn nlm_route(&self) -> Option<NlmRoute> {
        match self.server {
            ServerOwner::Nlm(route) => Some(route),
            _ => None,
        }
    }

    /// This name as a stored record of format 1 has it. No NLM client has such a record.
    pub(crate) fn without_server(&self) -> Self {
        if self.nlm_route().is_some() {
            return self.clone();
        }
        Self {
            server: ServerOwner::Unknown,
            ..self.clone()
        }
    }

    /// Whether this is Linux's client, which may also have a client ID with the other server owner.
    pub(crate) fn is_linux(&self) -> bool {
        self.owner.starts_with(LINUX_PREFIX)
    }
}

/// What makes two principals the same, before any squashing. Groups and the Kerberos service do not
/// count.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) enum PrincipalId {
    Anonymous,
    Uid(u32),
    Kerberos(Arc<[u8]>),
    Key(PublicKey),
}

impl PrincipalId {
    pub(crate) fn of(principal: &Principal) -> Self {
        match principal {
            Principal::Anonymous => Self::Anonymous,
            Principal::Sys(claim) => Self::Uid(claim.uid),
            Principal::Kerberos(user, _) => Self::Kerberos(user.name.clone()),
            Principal::Key(key) => Self::Key(*key),
        }
    }
}

/// Every Linux client's name begins with this, even if `nfs4_unique_id` is set
/// (`nfs4_init_uniform_client_string`).
const LINUX_PREFIX: &[u8] = b"Linux NFSv4.";
