//! What the probe knows of the server, which the checks over TCP fill in.

use std::ffi::OsString;
use std::path::Path;

use flitfs_rpc::rdma;

use super::Probe;
use super::host::{self, Route};
use crate::Cause;
use crate::diagnostics::{Connection, Dialer, Export, within};
use crate::mount::{Follow, Mount, Node};

/// A server that takes TCP connections, and all that is known of it.
pub(super) struct Target {
    pub(super) probe: Probe,
    pub(super) dialer: Dialer,
    pub(super) tcp: Connection,
    /// The route to the server, as it was before any RDMA packet could lower its path MTU.
    pub(super) route: Option<Route>,
    pub(super) mount_port: Option<u16>,
    pub(super) export: Option<Export>,
    /// The export over TCP, unless it is served over RDMA alone.
    pub(super) mount: Option<Mount>,
    /// Whether the server sees us at our own address.
    pub(super) source: Translation,
    /// Whether the server knows itself by the address that we call.
    pub(super) destination: Translation,
}

/// Whether an address is the same at both ends of the path.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Translation {
    None,
    Unknown,
    Likely,
    Certain,
}

impl Target {
    pub(super) fn is_local(&self) -> bool {
        let ip = self.dialer.addr.ip();
        ip.is_loopback() || self.route.is_some_and(|route| route.source.ip() == ip)
    }

    /// The file that the URL names.
    pub(super) async fn resolve(&self, mount: &Mount) -> Result<Node, Cause> {
        let resolved = mount.resolve(self.probe.url.path(), Follow::Yes);
        within(self.probe.disk_timeout(), resolved).await
    }

    /// The RoCE adapter that would get a server's answers to software RoCE, if there is one.
    ///
    /// An adapter takes packets to UDP port 4791 before the kernel sees them, even though a socket
    /// can still bind that port.
    pub(super) fn roce_adapter(&self) -> Option<OsString> {
        if self.is_local() || self.probe.options.udp_port != rdma::Config::default().udp_port {
            return None;
        }
        host::adapter_with_address(Path::new("/sys/class/infiniband"), self.route?.source.ip())
    }
}
