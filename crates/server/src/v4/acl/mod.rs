//! The `acl` attribute, which is stored as POSIX ACLs.
//!
//! Every POSIX ACL has an NFSv4 ACL that means the same, which [`Ace::from_posix`] makes. The other
//! direction loses detail, and is in `to_posix`.

mod to_posix;

use flitfs_fs::{self as fs, AclKind, FileType, PosixAcl, SetAttributes};
use flitfs_nfs::v4::{Ace, Attributes, Status};

pub(super) use self::to_posix::{ACES_MAX, PosixAcls};
use super::{Compound, OpReply};
use crate::export::{FileId, Object};
use crate::wire::acl_entries;

/// The ACL of a file that has no POSIX ACL.
pub(super) fn from_mode(file: &fs::Attributes) -> Vec<Ace<'static>> {
    from_posix(file, &PosixAcl::from_mode(file.mode), &PosixAcl::default())
}

fn from_posix(file: &fs::Attributes, access: &PosixAcl, default: &PosixAcl) -> Vec<Ace<'static>> {
    Ace::from_posix(
        &acl_entries(access, AclKind::Access, file),
        &acl_entries(default, AclKind::Default, file),
        file.file_type == FileType::Directory,
    )
}

impl Compound<'_> {
    pub(super) async fn acl(&self, id: &FileId) -> OpReply<Vec<Ace<'static>>> {
        let object = self.resolve(*id).await?;
        let file = &object.attributes;
        let access = self.request.shown_acl(&object, AclKind::Access).await?;
        let default = self.request.shown_acl(&object, AclKind::Default).await?;
        Ok(from_posix(file, &access, &default))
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

    /// Makes `changes` to `file`, and gives it `acls`. The ACL decides the permission bits (RFC
    /// 8881 §6.4.1.3), so only the other bits of a mode count.
    ///
    /// This takes several steps, and any may fail. So set-ID bits are added, and the sticky bit is
    /// removed, only once the old permissions are gone.
    pub(super) async fn set_with_acls(
        &self,
        file: &Object,
        changes: SetAttributes,
        acls: &PosixAcls,
    ) -> OpReply {
        self.request.ensure_may_set_acl(file).await?;
        let interim = interim_mode(&file.attributes, &changes);
        let first = SetAttributes {
            mode: (interim != file.attributes.mode).then_some(interim),
            ..changes
        };
        self.request.set_attributes(file, first).await?;
        self.store_acls(file.id, acls).await?;
        let Some(asked) = changes.mode else {
            return Ok(());
        };
        let file = self.resolve(file.id).await?;
        let mode = asked & (SET_ID | STICKY) | file.attributes.mode & 0o777;
        let last = SetAttributes {
            mode: (mode != file.attributes.mode).then_some(mode),
            ..SetAttributes::default()
        };
        Ok(self.request.set_attributes(&file, last).await?)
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

/// The mode that `file` has from the time that `changes` are made until its new ACL is stored.
fn interim_mode(file: &fs::Attributes, changes: &SetAttributes) -> u32 {
    let asked = changes.mode.unwrap_or(file.mode);
    let mut mode = file.mode & (asked | !SET_ID) | asked & STICKY;
    let has_new_owner = changes.uid.is_some_and(|uid| uid != file.uid);
    let has_new_group = changes.gid.is_some_and(|gid| gid != file.gid);
    if has_new_owner || has_new_group {
        // The old bits were meant for other people.
        mode &= !0o077;
    }
    // Setting the mode must not bring back the bits that a change of owner or size clears.
    let clears_set_id = changes.uid.or(changes.gid).is_some() || changes.size.is_some();
    if clears_set_id && mode != file.mode && file.file_type != FileType::Directory {
        mode &= !SET_ID;
    }
    mode
}

const SET_ID: u32 = 0o6000;
const STICKY: u32 = 0o1000;
/// The kinds of entry that can be stored (`aclsupport`): ALLOW and DENY.
pub(super) const SUPPORTED_KINDS: u32 = 1 << Ace::ALLOW | 1 << Ace::DENY;
