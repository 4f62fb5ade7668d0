//! From a path to an export, and to the version of NFS that reaches it.
//!
//! Version 3 knows a file by the server's own path, and MOUNT tells where its export begins.
//! Version 4 has one tree for all exports, in which a file usually has that same path, but need
//! not: Linux makes an `fsid=0` export the root. A URL must mean one file whichever version is
//! taken for it. So unless a version is named, MOUNT is asked first, and version 4 is taken only if
//! it has the very same directory at that path. Only where MOUNT offers nothing, or version 4 is
//! named, is the path read in version 4's tree, all of which then counts as one export.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use flitfs_nfs::{v3::VERSION as V3, v4::VERSION as V4};
use tracing::debug;

use crate::connection::Connection;
use crate::dial::Dialer;
use crate::model::Export;
use crate::mount::{Follow, Mount};
use crate::v4::RenewedLease;
use crate::{Cause, Version, escape, v3, v4};

/// What the server's TCP port tells about a path: the versions of NFS, and the export.
pub(crate) struct Discovery {
    path: PathBuf,
    named: Option<Version>,
    /// Whether the port serves NFS, and not just MOUNT.
    pub(crate) has_nfs: bool,
    /// What MOUNT said, if it was asked.
    mounted: Option<Result<Export, Cause>>,
}

impl Discovery {
    pub(crate) async fn run(dialer: &Dialer, tcp: &Connection, path: &Path) -> Result<Self, Cause> {
        let named = dialer.options.nfs_version;
        let served = match named {
            Some(Version::V3) => tcp.serves(V3).await.map(|has_v3| (has_v3, false)),
            _ => tokio::try_join!(tcp.serves(V3), tcp.serves(V4)),
        };
        let (has_v3, has_v4) = served.map_err(|cause| tcp.first_call_cause(cause))?;
        // On a port without NFS, MOUNT is all that ties the RDMA port to the URL.
        let mounted = if !has_v4 || (has_v3 && named.is_none()) {
            Some(v3::mount(dialer, tcp, path).await)
        } else {
            None
        };
        match mounted {
            Some(Err(cause)) if !has_v4 || is_final(&cause) => Err(cause),
            mounted => Ok(Self {
                path: path.into(),
                named,
                has_nfs: has_v3 || has_v4,
                mounted,
            }),
        }
    }

    pub(crate) fn export(&self) -> Option<&Export> {
        self.mounted.as_ref()?.as_ref().ok()
    }

    /// Gets a lease on `connection`, unless version 3 is to be used there.
    pub(crate) async fn lease(
        &self,
        connection: &Connection,
    ) -> Result<Option<RenewedLease>, Cause> {
        if self.named == Some(Version::V3) {
            return Ok(None);
        }
        let lease = RenewedLease::establish(connection.clone(), self.named).await;
        self.or_fall_back_to_v3(
            connection,
            lease.map_err(|cause| connection.first_call_cause(cause)),
        )
    }

    /// Takes the export into use on `connection`: over version 4 if there is a lease and version 4
    /// reaches the export, and otherwise over version 3.
    pub(crate) async fn mount(
        &self,
        connection: &Connection,
        lease: Option<&RenewedLease>,
    ) -> Result<Mount, Cause> {
        if let Some(lease) = lease
            && let Some(mount) =
                self.or_fall_back_to_v3(connection, self.mount_v4(connection, lease).await)?
        {
            return Ok(mount);
        }
        let export = self.export().ok_or(Cause::NoVersion)?;
        Mount::v3(connection.clone(), export.clone()).await
    }

    /// Fails if the path leads from the top of `mount` into an export that refuses RDMA.
    pub(crate) async fn check_rdma_reaches(&self, mount: &Mount) -> Result<(), Cause> {
        match mount.resolve(&self.path, Follow::No).await {
            Err(Cause::SecureExport) => Err(Cause::SecureExport),
            _ => Ok(()),
        }
    }

    /// The cause to report if connecting ends in `failure`. A refusal by MOUNT is preferred,
    /// because it tells more.
    pub(crate) fn best_error(self, failure: Cause) -> Cause {
        match (self.mounted, failure, self.named) {
            (_, Cause::NoVersion, Some(named)) => Cause::VersionRefused(named),
            (Some(Err(cause)), Cause::NoVersion, _) => cause,
            (_, failure @ Cause::WrongSecurity { .. }, _) => failure,
            (Some(Err(cause)), ..) if is_refusal(&cause) => cause,
            (_, failure, _) => failure,
        }
    }

    /// Turns a failure of version 4 into `None`, if version 3 may be used instead.
    fn or_fall_back_to_v3<T>(
        &self,
        connection: &Connection,
        result: Result<T, Cause>,
    ) -> Result<Option<T>, Cause> {
        let has_v3 = self.export().is_some() && connection.control.is_none();
        match result {
            Err(cause) if self.named.is_none() && has_v3 && !is_final(&cause) => {
                match cause {
                    Cause::NoVersion => debug!("not using NFS version 4: the server has no 4.1"),
                    cause => debug!("not using NFS version 4: {cause}"),
                }
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    async fn mount_v4(
        &self,
        connection: &Connection,
        lease: &RenewedLease,
    ) -> Result<Mount, Cause> {
        let at = async |path: &Path| v4::Mount::new(lease.clone(), path).await.map(Mount::v4);
        match self.mounted.as_ref().filter(|_| self.named.is_none()) {
            Some(Ok(export)) => find_in_v4(connection, lease, export).await,
            // Linux's mountd wants a privileged port where its RDMA listener does not.
            Some(Err(Cause::ExportRefused { export, .. })) => at(export).await,
            Some(Err(Cause::NotExported(listed))) => {
                let whole = at(Path::new("/")).await?;
                let found = whole.resolve(&self.path, Follow::No).await;
                // If version 4 has the exports that MOUNT lists at the same paths, a path that it
                // lacks too is in no export. Otherwise the path may just be yet to be made.
                match (found, listed.first()) {
                    (Err(cause), Some(export)) if at(export).await.is_ok() => Err(cause),
                    _ => Ok(whole.with_nested_exports(listed)),
                }
            }
            // The path may lead into an export that demands other security, which is best found now.
            Some(Err(_)) | None => {
                let checked = v4::check_security(lease, &self.path);
                Ok(tokio::try_join!(at(Path::new("/")), checked)?.0)
            }
        }
    }
}

/// Mounts over version 4 the export that MOUNT gave, if version 4 has that directory at the same
/// path.
pub(crate) async fn find_in_v4(
    connection: &Connection,
    lease: &RenewedLease,
    export: &Export,
) -> Result<Mount, Cause> {
    let mount = v4::Mount::new(lease.clone(), &export.path).await?;
    if mount.export.root != export.root {
        let before = mount.metadata(mount.export.root).await?;
        let in_v3 = v3::getattr(connection, export.root).await?;
        let after = mount.metadata(mount.export.root).await?;
        if in_v3.inode != before.inode || !(before.changed..=after.changed).contains(&in_v3.changed)
        {
            let why = format!("it has another directory at {}", escape(&export.path));
            return Err(std::io::Error::other(why).into());
        }
    }
    Ok(Mount::v4(mount).with_nested_exports(&export.nested))
}

fn is_refusal(cause: &Cause) -> bool {
    matches!(cause, Cause::NotExported(_) | Cause::ExportRefused { .. })
}

/// Whether the other version of NFS would fail in the same way.
fn is_final(cause: &Cause) -> bool {
    match cause {
        Cause::NotAdmitted { .. } | Cause::KeyRefused(_) | Cause::WrongSecurity { .. } => true,
        Cause::Rpc(_) => cause.kind() == ErrorKind::TimedOut,
        _ => false,
    }
}
