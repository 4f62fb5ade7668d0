//! Reading and setting a file's ACL through NFSACL.

use std::io::ErrorKind;
use std::sync::atomic::Ordering;

use flitfs_nfs::nfsacl::{self, Acls, Entry, GetAcl, SetAcl};
use flitfs_nfs::v3;
use flitfs_nfs::v4::Ace;
use flitfs_rpc::client::ReplySize;
use flitfs_rpc::{self as rpc, Refusal};
use rustix::io::Errno;

use super::{Mount, to_v3_handle};
use crate::Cause;
use crate::acl::{Acl, StoredAcl};
use crate::model::{Handle, Node};

impl Mount {
    pub(crate) async fn acl(&self, file: Handle, is_dir: bool) -> Result<Acl, Cause> {
        let acls = match self.posix_acls(file, all_parts(is_dir)).await {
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

    pub(crate) async fn stored_acl(&self, file: &Node) -> Result<StoredAcl, Cause> {
        let parts = all_parts(file.metadata.is_dir());
        match self.posix_acls(file.handle, parts).await {
            Err(Cause::Rpc(rpc::Error::Refused(Refusal::SystemError))) => Err(Errno::TOOBIG.into()),
            acls => Ok(acls?.map_or_else(StoredAcl::default, |acls| {
                StoredAcl::from_posix(&acls.access.entries, &acls.default.entries)
            })),
        }
    }

    pub(crate) async fn set_acl(&self, file: &Node, acl: &StoredAcl) -> Result<(), Cause> {
        let (access, default) = acl.to_posix(file.metadata.mode).ok_or(Errno::OPNOTSUPP)?;
        let call = SetAcl {
            object: to_v3_handle(file.handle)?,
            acls: Acls {
                mask: all_parts(file.metadata.is_dir()),
                access: to_wire(&access, 0),
                default: to_wire(default, Entry::DEFAULT),
            },
        };
        match self.connection.call(&call).await {
            Err(cause) if is_unavailable(&cause) => Err(Errno::OPNOTSUPP.into()),
            set => set.map(drop),
        }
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

fn all_parts(is_dir: bool) -> u32 {
    let access = Acls::ACCESS | Acls::ACCESS_COUNT;
    if is_dir {
        access | Acls::DEFAULT | Acls::DEFAULT_COUNT
    } else {
        access
    }
}

/// NFSACL wants a mask in every ACL, and `flag` on each entry.
fn to_wire(entries: &[Entry], flag: u32) -> nfsacl::Acl {
    let mut entries = entries.to_vec();
    if let [_, group, _] = entries[..] {
        let tag = Entry::MASK;
        entries.insert(2, Entry { tag, ..group });
    }
    entries.iter_mut().for_each(|entry| entry.tag |= flag);
    nfsacl::Acl {
        count: entries.len() as u32,
        entries,
    }
}

/// Whether the server lacks the program, its version or the procedure.
fn is_unavailable(cause: &Cause) -> bool {
    matches!(cause, Cause::NoVersion) || cause.kind() == ErrorKind::Unsupported
}
