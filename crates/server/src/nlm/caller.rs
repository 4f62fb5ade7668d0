//! Who made a call, in a form that outlasts it.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use flitfs_rpc::Principal;
use flitfs_rpc::server::{Origin, Peer};
use flitfs_runtime::BoxFuture;

use crate::admission::PeerAccess;
use crate::export::RequestContext;
use crate::state::NlmRoute;

#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) peer_access: Arc<PeerAccess>,
    pub(crate) principal: Principal,
}

/// Lets a blocked lock be taken in the name of its caller, by the rules that are in force then.
pub(crate) trait Readmit: Sync {
    /// Runs `work` as if in a call from `caller`. Returns `None` if that would be refused.
    fn readmit<T: Send>(
        &self,
        caller: &Caller,
        work: impl for<'r> FnOnce(&'r RequestContext<'r>) -> BoxFuture<'r, T> + Send,
    ) -> impl Future<Output = Option<T>> + Send;
}

impl Caller {
    pub(super) fn peer(&self) -> &Peer {
        &self.peer_access.peer
    }

    pub(super) fn route(&self) -> NlmRoute {
        let peer = self.peer();
        let mut client = peer.addr;
        let mut server = match (peer.origin, client) {
            (Origin::Tcp { local, .. } | Origin::Udp { local, .. }, _) => local,
            (_, SocketAddr::V4(_)) => (Ipv4Addr::UNSPECIFIED, 0).into(),
            (_, SocketAddr::V6(_)) => (Ipv6Addr::UNSPECIFIED, 0).into(),
        };
        client.set_port(0);
        server.set_port(0);
        NlmRoute {
            transport: peer.transport,
            client,
            server,
        }
    }
}

/// Whether only root could have sent the call.
pub(super) fn is_privileged(peer: &Peer) -> bool {
    peer.addr.port() < 1024
}
