//! GETACL and SETACL.
//!
//! Linux's client reads a directory's default ACL before it makes a file there, and applies its
//! umask only if there is none. ACLs cannot be edited. But Linux sets the inherited ACL on each new
//! file, and `cp -p` sets a mode by way of an ACL, so a SETACL succeeds if `chmod` can carry it out.

use flitfs_fs::{self as fs, AclKind, AclTag, Error, FileSystem, PosixAcl, SetAttributes};
use flitfs_nfs::nfsacl::{Acl, Acls, Entry, GetAcl, GetAclOk, SetAcl};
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
            let mode = self.mode_for(object, &call.acls)?;
            let changes = SetAttributes {
                mode: (mode != object.attributes.mode).then_some(mode),
                ..SetAttributes::default()
            };
            Ok(self.actor.set_attributes(object, changes)?)
        });
        match outcome {
            Ok(((), wcc)) => Ok(wcc.after),
            Err(failure) => Err(failure.cause.with(failure.body.after)),
        }
    }

    /// The mode with which `object` has the ACLs `asked`, if there is such a mode.
    fn mode_for(&self, object: &Object<F>, asked: &Acls) -> fs::Result<u32> {
        let file = &object.attributes;
        let ensure_same = |acl: &PosixAcl, kind, asked: &Acl| {
            let is_same = comparable(&to_wire(acl, kind, file)) == comparable(&asked.entries);
            is_same.then_some(()).ok_or(Error::Unsupported)
        };
        if asked.mask & Acls::DEFAULT != 0 {
            let default = self.acl(object, AclKind::Default)?;
            ensure_same(&default, AclKind::Default, &asked.default)?;
        }
        if asked.mask & Acls::ACCESS == 0 {
            return Ok(file.mode);
        }
        let bits = |tag| {
            let entry = asked.access.entries.iter().find(|entry| entry.tag == tag);
            entry.map_or(0, |entry| entry.permissions & 7)
        };
        let mode = bits(Entry::USER_OBJ) << 6 | bits(Entry::MASK) << 3 | bits(Entry::OTHER);
        let access = self.acl(object, AclKind::Access)?.with_mode(mode);
        ensure_same(&access, AclKind::Access, &asked.access)?;
        Ok(file.mode & !0o777 | mode)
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

/// Drops what does not bear on the meaning of an ACL: the order, flags, and IDs that name nobody.
fn comparable(entries: &[Entry]) -> Vec<Entry> {
    let mut entries = entries.to_vec();
    for entry in &mut entries {
        entry.tag &= !Entry::DEFAULT;
        if ![Entry::USER, Entry::GROUP].contains(&entry.tag) {
            entry.id = 0;
        }
    }
    entries.sort_unstable();
    entries
}

const WHOLE_MASK: u32 = Acls::ACCESS | Acls::ACCESS_COUNT | Acls::DEFAULT | Acls::DEFAULT_COUNT;
