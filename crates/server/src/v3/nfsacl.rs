//! GETACL and SETACL.
//!
//! Linux's client reads a directory's default ACL before it makes a file there, and applies its
//! umask only if there is none. Programs that see a file's ACL, such as `cp -p` and `sed -i`, then
//! expect to set it on the files that they make.

use flitfs_fs::{self as fs, AclEntry, AclKind, AclTag, Error, PosixAcl};
use flitfs_nfs::nfsacl::{Acl, Acls, ENTRIES_MAX, Entry, GetAcl, GetAclOk, SetAcl};
use flitfs_nfs::v3::Attributes;

use super::V3Handler;
use super::reply::{OrFailWith, Reply};
use crate::export::Object;
use crate::wire;

impl V3Handler<'_, '_> {
    pub(super) async fn get_acl(&self, call: GetAcl) -> Reply<GetAclOk, Option<Attributes>> {
        let (object, attributes) = self.resolve_with_attributes(&call.object).await?;
        let acls = self
            .load_acls(&object, call.mask)
            .await
            .or_fail_with(attributes)?;
        Ok(GetAclOk { attributes, acls })
    }

    pub(super) async fn set_acl(
        &self,
        call: SetAcl,
    ) -> Reply<Option<Attributes>, Option<Attributes>> {
        let target = self.resolve_for_change(&call.object).await?;
        let stored = self.store_acls(&target.object, &call.acls).await;
        let attributes = self.wcc(&target).await.after;
        stored.map(|()| attributes).or_fail_with(attributes)
    }

    async fn load_acls(&self, object: &Object, mask: u32) -> fs::Result<Acls> {
        if mask & !WHOLE_MASK != 0 {
            return Err(Error::Invalid);
        }
        let mut access = Acl::default();
        let mut default = Acl::default();
        for (acl, kind, entries_bit, count_bit) in [
            (
                &mut access,
                AclKind::Access,
                Acls::ACCESS,
                Acls::ACCESS_COUNT,
            ),
            (
                &mut default,
                AclKind::Default,
                Acls::DEFAULT,
                Acls::DEFAULT_COUNT,
            ),
        ] {
            if mask & (entries_bit | count_bit) != 0 {
                let shown = self.request.shown_acl(object, kind).await?;
                acl.entries = wire::acl_entries(&shown, kind, &object.attributes);
                acl.count = acl.entries.len() as u32;
            }
            if mask & entries_bit == 0 {
                acl.entries.clear();
            }
        }
        Ok(Acls {
            mask,
            access,
            default,
        })
    }

    async fn store_acls(&self, object: &Object, acls: &Acls) -> fs::Result<()> {
        if acls.mask & !WHOLE_MASK != 0 {
            return Err(Error::Invalid);
        }
        for (bit, kind, acl) in [
            (Acls::ACCESS, AclKind::Access, from_wire(&acls.access)?),
            (Acls::DEFAULT, AclKind::Default, from_wire(&acls.default)?),
        ] {
            if acls.mask & bit != 0 {
                self.request.set_posix_acl(object, kind, &acl).await?;
            }
        }
        Ok(())
    }
}

/// Converts an ACL from the wire. It puts the entries in Linux's order, and drops the mask that the
/// protocol adds to a minimal ACL.
fn from_wire(acl: &Acl) -> fs::Result<PosixAcl> {
    if acl.entries.len() > ENTRIES_MAX {
        return Err(Error::Invalid);
    }
    let mut entries = acl.entries.clone();
    entries.sort_unstable_by_key(|entry| (entry.tag & !Entry::DEFAULT, entry.id));
    let convert = |entry: &Entry| {
        let tag = match entry.tag & !Entry::DEFAULT {
            Entry::USER_OBJ => AclTag::Owner,
            Entry::USER => AclTag::User(entry.id),
            Entry::GROUP_OBJ => AclTag::OwningGroup,
            Entry::GROUP => AclTag::Group(entry.id),
            Entry::MASK => AclTag::Mask,
            Entry::OTHER => AclTag::Other,
            _ => return Err(Error::Invalid),
        };
        let permissions = entry.permissions & 7;
        // Solaris may set further bits in a mask.
        if permissions != entry.permissions && tag != AclTag::Mask {
            return Err(Error::Invalid);
        }
        Ok(AclEntry { tag, permissions })
    };
    let mut acl = PosixAcl(entries.iter().map(convert).collect::<fs::Result<_>>()?);
    if acl.0.len() == 4 && acl.permissions(AclTag::Mask) == acl.permissions(AclTag::OwningGroup) {
        acl.0.retain(|entry| entry.tag != AclTag::Mask);
    }
    Ok(acl)
}

const WHOLE_MASK: u32 = Acls::ACCESS | Acls::ACCESS_COUNT | Acls::DEFAULT | Acls::DEFAULT_COUNT;
