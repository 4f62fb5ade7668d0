//! What the probe knows of the server, which the checks over TCP fill in.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use flitfs_rpc::rdma;
use tokio::time::timeout;

use super::Probe;
use super::host::{self, Route};
use crate::Cause;
use crate::diagnostics::{self, Connection, Dialer, Export, within};
use crate::mount::{Follow, Mount, Node};

/// A server that takes TCP connections, and all that is known of it.
pub(super) struct Target {
    pub(super) probe: Probe,
    pub(super) dialer: Dialer,
    pub(super) tcp: Connection,
    /// The route to the server, as it was before any RDMA packet could lower its path MTU.
    pub(super) route: Option<Route>,
    pub(super) location: Option<Location>,
    /// The export over TCP, or the whole tree in version 4, unless NFS is served over RDMA alone.
    pub(super) mount: Option<Mount>,
    /// Whether the server sees us at our own address.
    pub(super) source: Translation,
    /// Whether the server knows itself by the address that we call.
    pub(super) destination: Translation,
}

/// Where the URL's path was found, which decides the version of NFS that the checks use.
pub(super) enum Location {
    /// In an export that the MOUNT service gave, for version 3.
    Export { export: Export, mount_port: u16 },
    /// In this directory of version 4's tree.
    Tree(PathBuf),
}

impl Location {
    /// The directory to mount.
    pub(super) fn path(&self) -> &Path {
        match self {
            Self::Export { export, .. } => &export.path,
            Self::Tree(dir) => dir,
        }
    }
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

    pub(super) async fn resolve(&self, mount: &Mount, path: &Path) -> Result<Node, Cause> {
        within(self.probe.disk_timeout(), mount.resolve(path, Follow::Yes)).await
    }

    /// Mounts `location` on an RDMA connection, if that leads to the same server as the TCP port.
    pub(super) async fn mount_on(
        &self,
        rdma: &Connection,
        location: &Location,
    ) -> Result<Mount, Cause> {
        match location {
            Location::Export { export, .. } => {
                diagnostics::check_same_server(&self.tcp, rdma, export).await?;
                rdma.mount_v3(export).await
            }
            Location::Tree(dir) => {
                let version = self.mount.as_ref().map(Mount::version);
                let mount = match rdma.mount_v4(version, Some(&self.tcp)).await {
                    Err(Cause::NoVersion) => return Err(Cause::OtherServer),
                    mounted => mounted?,
                };
                // An export on the way may refuse RDMA.
                if let Err(cause) = mount.resolve(dir, Follow::Yes).await {
                    self.unmount(&mount).await;
                    return Err(cause);
                }
                Ok(mount)
            }
        }
    }

    /// Ends the mount's session, if the server still answers. Otherwise its lease will run out.
    pub(super) async fn unmount(&self, mount: &Mount) {
        _ = timeout(self.probe.disk_timeout(), diagnostics::end_session(mount)).await;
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
