//! The single steps of connecting, for a tool that must tell which of them fails.
//!
//! [`Client::connect`](crate::Client::connect) takes all of these steps by itself, and the
//! [`probe`](crate::probe) takes them one at a time. Other programs have no need of them.

pub use crate::connection::Connection;
pub use crate::dial::{Dialer, IWPMD_DELAY};
pub use crate::error::list_exports;
pub use crate::model::Export;
use crate::mount::Mount;
pub use crate::mtu::PACKET_BYTES_MAX;
pub use crate::options::NFS_RDMA_PORT;
pub use crate::task::within;
pub use crate::v3::{ListedExport, MountList, Mountd, check_same_server, own_address};
use crate::v4::RenewedLease;
use crate::{Cause, Version, negotiate};

impl Connection {
    /// Takes an export that [`Mountd`] gave into use over NFSv3 on this connection.
    pub async fn mount_v3(&self, export: &Export) -> Result<Mount, Cause> {
        Mount::v3(self.clone(), export.clone()).await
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
