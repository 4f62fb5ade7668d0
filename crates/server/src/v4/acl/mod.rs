//! The `acl` attribute, which is stored as POSIX ACLs.
//!
//! Every POSIX ACL has an NFSv4 ACL that means the same, which [`Ace::from_posix`] makes. The other
//! direction loses detail, and is in `to_posix`.

mod to_posix;

use flitfs_fs::{AclKind, FileType};
use flitfs_nfs::v4::{Ace, Attributes, Status};

pub(super) use self::to_posix::{ACES_MAX, PosixAcls};
use super::{Compound, OpReply};
use crate::export::{FileId, Object};
use crate::wire::acl_entries;

impl Compound<'_> {
    pub(super) async fn acl(&self, id: &FileId) -> OpReply<Vec<Ace<'static>>> {
        let object = self.resolve(*id).await?;
        let file = &object.attributes;
        let access = self.request.shown_acl(&object, AclKind::Access).await?;
        let default = self.request.shown_acl(&object, AclKind::Default).await?;
        Ok(Ace::from_posix(
            &acl_entries(&access, AclKind::Access, file),
            &acl_entries(&default, AclKind::Default, file),
            file.file_type == FileType::Directory,
        ))
    }

    /// Fails unless the file system that holds `object` has ACLs.
    pub(super) async fn ensure_has_acls(&self, object: &Object) -> OpReply {
        if !self.request.limits(object).await?.has_acls {
            return Err(Status::ATTRNOTSUPP.into());
        }
        Ok(())
    }

    /// Translates the ACL in `asked`, if there is one, for a file of `file_type` that is on the same
    /// file system as `object`.
    pub(super) async fn acls_to_store(
        &self,
        asked: &Attributes<'_>,
        object: &Object,
        file_type: FileType,
    ) -> OpReply<Option<PosixAcls>> {
        let Some(aces) = &asked.acl else {
            return Ok(None);
        };
        self.ensure_has_acls(object).await?;
        let is_directory = file_type == FileType::Directory;
        Ok(Some(PosixAcls::from_nfs4(aces, is_directory)?))
    }

    /// Stores the default ACL first, so that nobody whom the access ACL lets into a directory can
    /// make a file there that inherits the old one.
    pub(super) async fn store_acls(&self, id: FileId, acls: &PosixAcls) -> OpReply {
        let object = self.resolve(id).await?;
        for (kind, acl) in [
            (AclKind::Default, &acls.default),
            (AclKind::Access, &acls.access),
        ] {
            self.request.set_posix_acl(&object, kind, acl).await?;
        }
        Ok(())
    }
}

/// The kinds of entry that can be stored (`aclsupport`): ALLOW and DENY.
pub(super) const SUPPORTED_KINDS: u32 = 1 << Ace::ALLOW | 1 << Ace::DENY;
