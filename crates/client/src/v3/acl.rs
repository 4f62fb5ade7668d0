//! Reading a file's ACL through NFSACL.

use std::io::ErrorKind;
use std::sync::atomic::Ordering;

use flitfs_nfs::nfsacl::{self, Acls, Entry, GetAcl};
use flitfs_nfs::v3;
use flitfs_nfs::v4::Ace;
use flitfs_rpc::client::ReplySize;
use flitfs_rpc::{self as rpc, Refusal};

use super::{Mount, to_v3_handle};
use crate::Cause;
use crate::acl::Acl;
use crate::model::Handle;

impl Mount {
    pub(crate) async fn acl(&self, file: Handle, is_dir: bool) -> Result<Acl, Cause> {
        let mut mask = Acls::ACCESS | Acls::ACCESS_COUNT;
        if is_dir {
            mask |= Acls::DEFAULT | Acls::DEFAULT_COUNT;
        }
        let acls = match self.posix_acls(file, mask).await {
            // nfsd cannot send an ACL that is longer than a page.
            Err(Cause::Rpc(rpc::Error::Refused(Refusal::SystemError))) => {
                return Ok(Acl::unreadable());
            }
            acls => acls?,
        };
        let Some(acls) = acls else {
            return Ok(Acl::default());
        };
        let aces = Ace::from_posix(&acls.access.entries, &acls.default.entries, is_dir);
        Ok(Acl::new(&aces))
    }

    /// Those of a file's ACLs that `mask` names, unless the server lacks NFSACL.
    pub(super) async fn posix_acls(&self, file: Handle, mask: u32) -> Result<Option<Acls>, Cause> {
        if self.lacks_nfsacl.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let object = to_v3_handle(file)?;
        let size = v3::RESULTS_BYTES_MAX + 2 * nfsacl::ENTRIES_MAX * size_of::<Entry>();
        let call = GetAcl { object, mask };
        match self.connection.exchange(&call, ReplySize::new(size)).await {
            Err(cause) if is_unavailable(&cause) => {
                tracing::debug!("the server does not show ACLs");
                self.lacks_nfsacl.store(true, Ordering::Relaxed);
                Ok(None)
            }
            answer => Ok(Some(answer?.results::<GetAcl>()?.acls)),
        }
    }
}

/// Whether the server lacks the program, its version or the procedure.
fn is_unavailable(cause: &Cause) -> bool {
    matches!(cause, Cause::NoVersion) || cause.kind() == ErrorKind::Unsupported
}
