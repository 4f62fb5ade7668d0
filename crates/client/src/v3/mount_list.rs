//! The addresses by which a server knows its clients and itself, which reveal NAT.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use flitfs_nfs::{mount, rpcbind};
use flitfs_rpc::PAYLOAD_BYTES_MAX;
use flitfs_rpc::client::ReplySize;
use flitfs_xdr::List;

use super::Mountd;
use super::call::small_reply;
use super::mountd::{path_from, try_mount};
use crate::Cause;
use crate::connection::decode;
use crate::dial::Dialer;
use crate::model::Export;

/// The mounts that a server remembers, as pairs of host and path.
#[derive(Default)]
pub struct MountList(BTreeSet<(OsString, PathBuf)>);

impl MountList {
    /// The hosts that have mounted `export`, as the server names them.
    pub fn hosts(&self, export: &Export) -> BTreeSet<&OsStr> {
        let mounts = self.0.iter().filter(|(_, path)| *path == export.path);
        mounts.map(|(host, _)| host.as_os_str()).collect()
    }
}

impl Mountd {
    /// The server's list of mounts. That is only advisory, so it counts as empty if the server will
    /// not give it.
    pub async fn mounts(&self) -> MountList {
        let reply = self
            .connection
            .send(&mount::Dump, ReplySize::new(PAYLOAD_BYTES_MAX))
            .await;
        let entries = reply
            .iter()
            .flat_map(|reply| reply.decode::<List<mount::MountEntry>>());
        let entries = entries.flat_map(|List(entries)| entries);
        MountList(
            entries
                .map(|entry| (OsStr::from_bytes(entry.host).into(), path_from(entry.path)))
                .collect(),
        )
    }

    /// Puts the list of mounts back as it was `before` we mounted `export`. The export's handle
    /// stays valid.
    pub async fn restore(&self, export: &Export, before: &MountList) -> Result<(), Cause> {
        self.unmount(export).await?;
        // Linux counts a host's mounts. Other servers have now forgotten any real mount by this
        // host, so it is registered again.
        if !before
            .hosts(export)
            .is_subset(&self.mounts().await.hosts(export))
        {
            try_mount(&self.connection, &export.path).await.map(drop)?;
        }
        Ok(())
    }

    /// Whether the connection to MOUNT comes from a port below 1024.
    pub fn has_privileged_port(&self) -> bool {
        self.connection.rpc.has_privileged_port()
    }
}

/// The server's address as its rpcbind gives it.
pub async fn own_address(dialer: &Dialer) -> Result<Option<IpAddr>, Cause> {
    let netid = if dialer.addr.is_ipv4() { "tcp" } else { "tcp6" };
    let query = rpcbind::GetAddr::<3>::new(mount::PROGRAM, mount::VERSION, netid);
    let connection = dialer.tcp(rpcbind::PORT).await?;
    let reply = connection
        .send(&query, small_reply())
        .await
        .map_err(Cause::Rpc)?;
    let ip = decode::<rpcbind::UniversalAddress>(&reply)?.ip();
    Ok(ip.filter(|ip| !ip.is_unspecified()))
}
