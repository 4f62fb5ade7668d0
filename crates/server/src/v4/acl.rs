//! The `acl` attribute.
//!
//! A client that copies a file needs the ACL to tell whom the file shuts out, because the group
//! bits of a file with a POSIX ACL are only a mask. The attribute cannot be set here, and Linux's
//! client would try to set it if it were listed as supported. So it is not listed, and is returned
//! only for a file that has an ACL.

use flitfs_fs::{AclKind, PosixAcl};
use flitfs_nfs::v4::Ace;

use super::{Compound, OpReply};
use crate::export::FileId;
use crate::wire::acl_entries;

impl Compound<'_> {
    pub(super) async fn acl(&self, id: &FileId) -> OpReply<Option<Vec<Ace<'static>>>> {
        let object = self.resolve(*id).await?;
        let mut access = self.request.posix_acl(&object, AclKind::Access).await?;
        let default = self.request.posix_acl(&object, AclKind::Default).await?;
        if access.is_empty() {
            if default.is_empty() {
                return Ok(None);
            }
            access = PosixAcl::from_mode(object.attributes.mode);
        }
        let access = acl_entries(&access, AclKind::Access, &object.attributes);
        let default = acl_entries(&default, AclKind::Default, &object.attributes);
        Ok(Some(Ace::from_posix(&access, &default)))
    }
}
