//! Translates an NFSv4 ACL into POSIX ACLs that grant no more than it does.
//!
//! In NFSv4, the first entry that applies to a user and mentions a right decides that right. POSIX
//! picks one class of entries for a user, and ignores the others. So a POSIX entry may hold a right
//! only if NFSv4 gives it to *every* user whom that entry could be picked for, whoever owns the file
//! and whoever is in which group. An ALLOW therefore counts only if it is sure to apply to them all,
//! and a DENY counts if it may apply to any.
//!
//! Only reading, writing and executing can be stored. As with the mode, anybody may read a file's
//! attributes and ACL, and only its owner may change them.
//!
//! The results are those of Linux nfsd, except where a comment says that nfsd grants more.

use std::collections::{BTreeMap, BTreeSet};

use flitfs_fs::{AclEntry, AclTag, PosixAcl};
use flitfs_nfs::nfsacl::ENTRIES_MAX;
use flitfs_nfs::v4::{Ace, Owner, Status};

/// The two POSIX ACLs of a file.
#[derive(Debug, PartialEq)]
pub(in crate::v4) struct PosixAcls {
    pub(super) access: PosixAcl,
    /// Empty if no entry is inheritable.
    pub(super) default: PosixAcl,
}

impl PosixAcls {
    /// Named users and groups must have been turned into IDs.
    pub(super) fn from_nfs4(aces: &[Ace], is_directory: bool) -> Result<Self, Status> {
        let mut own = Vec::new();
        let mut inheritable = Vec::new();
        for ace in aces {
            ensure_storable(ace, is_directory)?;
            let rule = Rule::of(ace)?;
            if ace.flags & Ace::INHERIT_ONLY == 0 {
                own.push(rule);
            }
            if ace.flags & INHERIT != 0 {
                inheritable.push(rule);
            }
        }
        drop_settled_rights(&mut own);
        drop_settled_rights(&mut inheritable);

        let access = build(&own, |tag| Decided::by(&own, tag).allowed, is_directory)?;
        if inheritable.is_empty() {
            let default = PosixAcl::default();
            return Ok(Self { access, default });
        }
        // A default ACL must have entries for the owner, the group and others. One that was not
        // given is copied from the directory's own, as setfacl(1) does. nfsd makes that copy even
        // of a right that an inheritable entry denies.
        let inherited = |tag| {
            let decided = Decided::by(&inheritable, tag);
            if inheritable.iter().any(|rule| rule.who == tag) {
                decided.allowed
            } else {
                Decided::by(&own, tag).allowed & !decided.denied
            }
        };
        let default = build(&inheritable, inherited, is_directory)?;
        Ok(Self { access, default })
    }

    /// The bits of a mode that give the owner what the access ACL does, and nobody else anything.
    pub(in crate::v4) fn owner_bits(&self) -> u32 {
        self.access.permissions(AclTag::Owner).unwrap_or(0) << 6
    }
}

/// Refuses an entry whose meaning would be lost (RFC 8881 §6.2.1).
fn ensure_storable(ace: &Ace, is_directory: bool) -> Result<(), Status> {
    let known_flags = INHERIT | Ace::INHERIT_ONLY | Ace::IDENTIFIER_GROUP;
    let has_storable_inheritance = match ace.flags & INHERIT {
        // nfsd applies such an entry to the file itself.
        0 => ace.flags & Ace::INHERIT_ONLY == 0,
        INHERIT => is_directory,
        // Files and subdirectories inherit the same default ACL. nfsd widens an ALLOW to both.
        _ => is_directory && ace.kind == Ace::DENY,
    };
    let mut undeniable = Ace::READ_ATTRIBUTES | Ace::READ_ACL;
    if ace.who == Ace::OWNER {
        undeniable |= Ace::WRITE_ATTRIBUTES | Ace::WRITE_ACL;
    }
    let has_storable_rights = match ace.kind {
        Ace::ALLOW => true,
        // Tools add such rights to an entry that denies reading or writing, which must still work.
        Ace::DENY => ace.mask & undeniable == 0 || ace.mask & Ace::rights(0o7, true) != 0,
        _ => false,
    };
    if ace.flags & !known_flags != 0 || !has_storable_inheritance || !has_storable_rights {
        return Err(Status::ATTRNOTSUPP);
    }
    Ok(())
}

/// Takes from each rule the rights that an earlier rule for the same principal has decided. A DENY
/// that can never take effect then costs the other entries nothing.
fn drop_settled_rights(rules: &mut [Rule]) {
    let mut settled = BTreeMap::new();
    for rule in rules {
        let earlier: &mut u32 = settled.entry(rule.who).or_default();
        rule.rights &= !*earlier;
        *earlier |= rule.rights;
    }
}

/// Makes an ACL with an entry for each user and group that `rules` name, which has the permissions
/// that the rights `allowed` to it cover in full.
fn build(
    rules: &[Rule],
    allowed: impl Fn(AclTag) -> u32,
    is_directory: bool,
) -> Result<PosixAcl, Status> {
    let required = [AclTag::Owner, AclTag::OwningGroup, AclTag::Other];
    let tags: BTreeSet<_> = rules.iter().map(|rule| rule.who).chain(required).collect();
    if tags.len() >= ENTRIES_MAX {
        return Err(Status::FBIG);
    }
    let entry = |tag| {
        let allowed = allowed(tag);
        let is_covered = |&bit: &u32| Ace::rights(bit, is_directory) & !allowed == 0;
        let permissions = [4, 2, 1].into_iter().filter(is_covered).sum();
        AclEntry { tag, permissions }
    };
    let mut entries: Vec<_> = tags.into_iter().map(entry).collect();
    if entries.len() > required.len() {
        // Linux ignores an ACL whose mask is empty, and lets in as others the users whom it names.
        // So the mask includes the rights of others, which nfsd's does not.
        let permissions = entries[1..].iter().fold(0, |all, it| all | it.permissions);
        let tag = AclTag::Mask;
        entries.insert(entries.len() - 1, AclEntry { tag, permissions });
    }
    Ok(PosixAcl(entries))
}

/// An NFSv4 entry, with its principal as a POSIX tag. [`AclTag::Other`] stands for `EVERYONE@`.
#[derive(Clone, Copy)]
struct Rule {
    allows: bool,
    who: AclTag,
    rights: u32,
}

impl Rule {
    fn of(ace: &Ace) -> Result<Self, Status> {
        let who = match ace.who {
            Ace::OWNER => AclTag::Owner,
            Ace::GROUP => AclTag::OwningGroup,
            Ace::EVERYONE => AclTag::Other,
            Owner::Id(id) if ace.flags & Ace::IDENTIFIER_GROUP != 0 => AclTag::Group(id),
            Owner::Id(id) => AclTag::User(id),
            Owner::Name(_) => return Err(Status::BADOWNER),
        };
        Ok(Self {
            allows: ace.kind == Ace::ALLOW,
            who,
            rights: ace.mask,
        })
    }

    /// Whether it applies to every user who is judged by the POSIX entry for `tag`.
    fn covers(&self, tag: AclTag) -> bool {
        self.who == tag || self.who == AclTag::Other
    }

    /// Whether it may apply to some user who is judged by the POSIX entry for `tag`.
    fn overlaps(&self, tag: AclTag) -> bool {
        match self.who {
            _ if self.covers(tag) => true,
            AclTag::User(_) => tag == AclTag::Owner,
            AclTag::OwningGroup | AclTag::Group(_) => tag != AclTag::Other,
            _ => false,
        }
    }
}

/// The rights that all the users of one POSIX entry are allowed, and those that some may be denied.
#[derive(Default)]
struct Decided {
    allowed: u32,
    denied: u32,
}

impl Decided {
    fn by(rules: &[Rule], tag: AclTag) -> Self {
        let mut decided = Self::default();
        for rule in rules {
            if rule.allows && rule.covers(tag) {
                decided.allowed |= rule.rights & !decided.denied;
            } else if !rule.allows && rule.overlaps(tag) {
                decided.denied |= rule.rights & !decided.allowed;
            }
        }
        decided
    }
}

const INHERIT: u32 = Ace::FILE_INHERIT | Ace::DIRECTORY_INHERIT;
/// An ALLOW and a DENY for each entry of both POSIX ACLs.
pub(in crate::v4) const ACES_MAX: usize = 4 * ENTRIES_MAX;

#[cfg(test)]
mod tests;
