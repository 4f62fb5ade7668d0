//! The single steps of connecting, for a tool that must tell which of them fails.
//!
//! [`Client::connect`](crate::Client::connect) takes all of these steps by itself, and the
//! [`probe`](crate::probe) takes them one at a time. Other programs have no need of them.

use std::path::Path;

pub use crate::connection::Connection;
pub use crate::dial::{Dialer, IWPMD_DELAY};
pub use crate::error::list_exports;
pub use crate::model::Export;
use crate::mount::Mount;
pub use crate::mount::diagnostics::{
    check_security, end_session, inode_by_position_zero, list_by_reply_chunk, read_by_write_chunk,
};
pub use crate::mtu::PACKET_BYTES_MAX;
pub use crate::options::NFS_RDMA_PORT;
pub use crate::security::Security;
pub use crate::task::within;
pub use crate::v3::{ListedExport, MountList, Mountd, ask_rpcbind, check_same_server, own_address};
use crate::v4::RenewedLease;
use crate::{Cause, Version, negotiate, v4};

impl Connection {
    /// Takes an export that [`Mountd`] gave into use over NFSv3 on this connection.
    pub async fn mount_v3(&self, export: &Export) -> Result<Mount, Cause> {
        Mount::v3(self.clone(), export.clone()).await
    }

    /// Takes the server's whole NFSv4 tree into use on this connection, in the `named` version or
    /// else the highest. It fails unless `same_server`, if given, knows the session too.
    ///
    /// A connection can make a session only once. [`end_session`] destroys it.
    pub async fn mount_v4(
        &self,
        named: Option<Version>,
        same_server: Option<&Self>,
    ) -> Result<Mount, Cause> {
        let lease = RenewedLease::establish(self.clone(), named).await;
        let lease = lease.map_err(|cause| self.first_call_cause(cause))?;
        let mounted = async {
            if let Some(other) = same_server {
                lease.check_same_server(other).await?;
            }
            v4::Mount::new(lease.clone(), Path::new("/")).await
        };
        let mounted = mounted.await;
        if mounted.is_err() {
            lease.end().await;
        }
        mounted.map(Mount::v4)
    }

    /// The version of NFSv4 that reaches `export` by the same path: the `named` one, or else the
    /// highest. It makes a session and destroys it, which a connection can do only once.
    pub async fn try_v4(&self, export: &Export, named: Option<Version>) -> Result<Version, Cause> {
        let lease = RenewedLease::establish(self.clone(), named).await?;
        let found = negotiate::find_in_v4(self, &lease, export).await;
        lease.end().await;
        Ok(found?.version())
    }
}
