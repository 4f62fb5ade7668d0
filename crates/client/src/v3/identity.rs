//! Whether two ports lead to one server.
//!
//! NFSv3 has no name for a server. A handle that both ports know is not proof, since Linux gives
//! the same one to every export with the same `fsid=`. So the two must also agree on the top
//! directory's attributes, on our rights there, and on how full the file system is.

use std::time::SystemTime;

use flitfs_nfs::v3;
use flitfs_rpc as rpc;

use super::to_v3_handle;
use crate::Cause;
use crate::connection::Connection;
use crate::model::Export;

/// Fails unless `other` answers for `export` as `tcp` does. The export must have been mounted
/// through `tcp`.
pub async fn check_same_server(
    tcp: &Connection,
    other: &Connection,
    export: &Export,
) -> Result<(), Cause> {
    let take_other = || async {
        Fingerprint::take(other, export)
            .await
            .map_err(|cause| match cause {
                Cause::Rpc(ref error) if !matches!(error, rpc::Error::Refused(_)) => cause,
                Cause::SecureExport => cause,
                _ => Cause::OtherServer,
            })
    };
    let before = match Fingerprint::take(tcp, export).await {
        // The server has NFS over RDMA alone, so the only test is whether that port knows the
        // handle.
        Err(Cause::NoVersion) => return take_other().await.map(drop),
        taken => taken?,
    };
    for _ in 0..ROUNDS_MAX {
        let found = take_other().await?;
        if found == before {
            return Ok(());
        }
        let after = Fingerprint::take(tcp, export).await?;
        if !found.lies_between(&before, &after) {
            break;
        }
        // The file system is in use, so a difference in free space proves nothing.
        if after != before {
            return Ok(());
        }
    }
    Err(Cause::OtherServer)
}

/// What a server answers for an export's handle.
#[derive(Debug, Eq, PartialEq)]
struct Fingerprint {
    id: Option<(u64, u64)>,
    access: u32,
    changed: Option<SystemTime>,
    free: Option<(u64, u64)>,
}

impl Fingerprint {
    async fn take(connection: &Connection, export: &Export) -> Result<Self, Cause> {
        let object = to_v3_handle(export.root)?;
        let access = v3::Access::READ | v3::Access::LOOKUP | v3::Access::EXTEND;
        let access = v3::Access { object, access };
        let stat = v3::FsStat { object };
        let (access, stat) = tokio::join!(connection.first_call(&access), connection.call(&stat));
        let access = access?;
        Ok(Self {
            id: access.attributes.map(|root| (root.fsid, root.fileid)),
            access: access.access,
            changed: access.attributes.map(|root| root.ctime.into()),
            free: stat.ok().map(|stat| (stat.bytes.free, stat.files.free)),
        })
    }

    fn lies_between(&self, before: &Self, after: &Self) -> bool {
        (self.id, self.access) == (before.id, before.access)
            && (before.changed..=after.changed).contains(&self.changed)
    }
}

/// How often to compare again. Space that is taken and freed between two calls is seen on one port
/// alone, and that can happen a few times in a row.
const ROUNDS_MAX: usize = 8;
