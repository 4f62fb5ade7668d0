//! GETACL and SETACL.
//!
//! Linux's client reads a directory's default ACL before it makes a file there, and applies its
//! umask only if there is none. Programs that see a file's ACL, such as `cp -p` and `sed -i`, then
//! expect to set it on the files that they make.

use flitfs_fs::{self as fs, AclEntry, AclKind, AclTag, Error, FileSystem, PosixAcl};
use flitfs_nfs::nfsacl::{Acl, Acls, ENTRIES_MAX, Entry, GetAcl, GetAclOk, SetAcl};
use flitfs_nfs::v3::Attributes;

use super::Handler;
use super::reply::Reply;
use crate::export::Object;

impl<F: FileSystem> Handler<'_, '_, F> {
    pub(super) fn get_acl(&self, call: GetAcl) -> Reply<GetAclOk, Option<Attributes>> {
        self.inspect(&call.object, |object, attributes| {
            if call.mask & !WHOLE_MASK != 0 {
                return Err(Error::Invalid.into());
            }
            let describe = |kind, entries_bit: u32, count_bit: u32| -> fs::Result<Acl> {
                if call.mask & (entries_bit | count_bit) == 0 {
                    return Ok(Acl::default());
                }
                let mut entries = to_wire(&self.acl(object, kind)?, kind, &object.attributes);
                let count = entries.len() as u32;
                if call.mask & entries_bit == 0 {
                    entries.clear();
                }
                Ok(Acl { count, entries })
            };
            let acls = Acls {
                mask: call.mask,
                access: describe(AclKind::Access, Acls::ACCESS, Acls::ACCESS_COUNT)?,
                default: describe(AclKind::Default, Acls::DEFAULT, Acls::DEFAULT_COUNT)?,
            };
            Ok(GetAclOk { attributes, acls })
        })
    }

    pub(super) fn set_acl(&self, call: SetAcl) -> Reply<Option<Attributes>, Option<Attributes>> {
        let outcome = self.change(&call.object, |object| {
            let Acls {
                mask,
                access,
                default,
            } = &call.acls;
            if mask & !WHOLE_MASK != 0 {
                return Err(Error::Invalid.into());
            }
            for (bit, kind, acl) in [
                (Acls::ACCESS, AclKind::Access, from_wire(access)?),
                (Acls::DEFAULT, AclKind::Default, from_wire(default)?),
            ] {
                if mask & bit != 0 {
                    self.actor.set_posix_acl(object, kind, &acl)?;
                }
            }
            Ok(())
        });
        match outcome {
            Ok(((), wcc)) => Ok(wcc.after),
            Err(failure) => Err(failure.cause.with(failure.body.after)),
        }
    }

    /// In this protocol every file has an access ACL, if only that of its mode.
    fn acl(&self, object: &Object<F>, kind: AclKind) -> fs::Result<PosixAcl> {
        let acl = self.actor.posix_acl(object, kind)?;
        if acl.is_empty() && kind == AclKind::Access {
            return Ok(PosixAcl::from_mode(object.attributes.mode));
        }
        Ok(acl)
    }
}

pub(crate) fn to_wire(acl: &PosixAcl, kind: AclKind, file: &fs::Attributes) -> Vec<Entry> {
    let flag = match kind {
        AclKind::Access => 0,
        AclKind::Default => Entry::DEFAULT,
    };
    let convert = |tag, permissions| {
        let (tag, id) = match tag {
            AclTag::Owner => (Entry::USER_OBJ, file.uid),
            AclTag::User(uid) => (Entry::USER, uid),
            AclTag::OwningGroup => (Entry::GROUP_OBJ, file.gid),
            AclTag::Group(gid) => (Entry::GROUP, gid),
            AclTag::Mask => (Entry::MASK, 0),
            AclTag::Other => (Entry::OTHER, 0),
        };
        Entry {
            tag: tag | flag,
            id,
            permissions,
        }
    };
    let entries = acl.0.iter().map(|it| convert(it.tag, it.permissions));
    let mut entries: Vec<_> = entries.collect();
    if acl.permissions(AclTag::Mask).is_none() {
        let group = acl.permissions(AclTag::OwningGroup);
        entries.extend(group.map(|permissions| convert(AclTag::Mask, permissions)));
    }
    entries.sort_unstable();
    entries
}

/// Puts the entries in Linux's order, and drops the mask that the protocol adds to a minimal ACL.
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
        // Solaris may set further bits in a mask.
        let permissions = entry.permissions & 7;
        Ok(AclEntry { tag, permissions })
    };
    let mut acl = PosixAcl(entries.iter().map(convert).collect::<fs::Result<_>>()?);
    if acl.0.len() == 4 && acl.permissions(AclTag::Mask) == acl.permissions(AclTag::OwningGroup) {
        acl.0.retain(|entry| entry.tag != AclTag::Mask);
    }
    Ok(acl)
}

const WHOLE_MASK: u32 = Acls::ACCESS | Acls::ACCESS_COUNT | Acls::DEFAULT | Acls::DEFAULT_COUNT;
