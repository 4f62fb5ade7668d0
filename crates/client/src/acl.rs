//! Who may use a file, by its mode and its access control list.
//!
//! This is for a program that copies files, and must not open a copy to anybody whom its source
//! shuts out. [`Mount::acl`](crate::mount::Mount::acl) reads an ACL. ACLs of every kind are held in
//! the form of NFSv4's (RFC 8881 §6.2.1). A client does not know who is in which group, so the
//! question is always what *all* of some set of users are sure to be allowed.

mod stored;

use std::collections::HashSet;

use flitfs_nfs::v4::{Ace, Owner};
pub use stored::StoredAcl;

use crate::Metadata;
use crate::metadata::UNKNOWN_ID;

/// A set of users. Only `User` is taken to include the file's owner, who can chmod it anyway.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Users {
    /// The user with this ID.
    User(u32),
    /// The members of this group.
    Group(u32),
    /// Everybody who is not in this group.
    OutsideGroup(u32),
    /// Any users at all, such as those behind a name that cannot be resolved.
    Unknown,
}

/// A file's ACL. The default is that of a file which has only its mode.
#[derive(Clone, Debug, Default)]
pub struct Acl {
    entries: Vec<AclEntry>,
    /// The entries of a directory's ACL that allow something on each new file.
    inherited: Vec<AclEntry>,
}

/// Rights that some users have, as far as the group bits of the file's mode allow.
#[derive(Clone, Copy, Debug)]
pub struct Grant {
    /// Who has the rights.
    pub users: Users,
    /// Read, write and execute, as three bits of a mode.
    pub rights: u32,
}

impl Grant {
    /// Every right for anybody, which is at least as much as any ACL grants.
    pub const ANYBODY: Self = Self::all(Users::Unknown);

    /// Every right for `users`.
    pub const fn all(users: Users) -> Self {
        Self { users, rights: ALL }
    }
}

/// The grants that the group bits of a file's mode limit, before the file's group is known.
#[derive(Debug)]
pub struct Grants {
    named: Vec<Grant>,
    group_rights: u32,
}

impl Grants {
    /// The grants if the file's group is `gid`.
    pub fn in_group(mut self, gid: u32) -> Vec<Grant> {
        self.named.push(Grant {
            users: Users::Group(gid),
            rights: self.group_rights,
        });
        self.named
    }
}

#[derive(Clone, Copy, Debug)]
struct AclEntry {
    allows: bool,
    who: Who,
    /// Read, write and execute, as in a mode.
    rights: u32,
}

#[derive(Clone, Copy, Debug)]
enum Who {
    Owner,
    OwningGroup,
    Everyone,
    Named(Users),
}

impl Acl {
    /// The ACL that has these entries.
    pub fn new(aces: &[Ace]) -> Self {
        let mut acl = Self::default();
        for ace in aces {
            let entry = AclEntry {
                allows: ace.kind == Ace::ALLOW,
                who: Who::of(ace),
                rights: ace.mode_bits(),
            };
            if entry.allows && ace.flags & Ace::FILE_INHERIT != 0 {
                acl.inherited.push(entry);
            }
            if (entry.allows || ace.kind == Ace::DENY) && ace.flags & Ace::INHERIT_ONLY == 0 {
                acl.entries.push(entry);
            }
        }
        acl
    }

    /// Stands for an ACL that cannot be read, and which could name or shut out anybody.
    pub fn unreadable() -> Self {
        let entry = |allows| AclEntry {
            allows,
            who: Who::Named(Users::Unknown),
            rights: ALL,
        };
        Self {
            entries: vec![entry(false), entry(true)],
            inherited: vec![entry(true)],
        }
    }

    /// The grants on this ACL's own file. Each counts as giving every right, since the present mask
    /// hides how much it would give under another mode.
    pub fn grants(&self) -> Grants {
        let named = |entry: &AclEntry| match entry.who {
            Who::Named(users) if entry.allows => Some(Grant::all(users)),
            _ => None,
        };
        Grants {
            named: self.entries.iter().filter_map(named).collect(),
            group_rights: ALL,
        }
    }

    /// The grants that a new file inherits, if this is the ACL of its directory.
    pub fn inherited(&self) -> Grants {
        let mut named = Vec::new();
        let mut group = None;
        for &AclEntry { who, rights, .. } in &self.inherited {
            match who {
                Who::Named(users) => named.push(Grant { users, rights }),
                Who::OwningGroup => *group.get_or_insert(0) |= rights,
                Who::Owner | Who::Everyone => {}
            }
        }
        // Without named entries a POSIX ACL has no mask, and the mode's group bits apply to the
        // group.
        let group = group.filter(|_| !named.is_empty()).unwrap_or(ALL);
        // A right that nobody seems to get may only be hidden by the mask of the default ACL.
        let hidden = ALL & !named.iter().fold(group, |seen, it| seen | it.rights);
        for grant in &mut named {
            grant.rights |= hidden;
        }
        Grants {
            named,
            group_rights: group | hidden,
        }
    }

    /// At least the grants that a new subdirectory inherits, if this is the ACL of its parent.
    pub fn inherited_by_directory(&self) -> Grants {
        let mut grants = self.inherited();
        grants.group_rights = ALL;
        grants.named.iter_mut().for_each(|it| it.rights = ALL);
        grants
    }

    /// The bits for the group and for others that a new file in this directory can get, if it
    /// inherits an ACL. The inherited ACL takes the place of the umask.
    pub fn inherited_bits(&self) -> Option<u32> {
        let bits = |entry: &AclEntry| match entry.who {
            Who::Owner => 0,
            Who::OwningGroup | Who::Named(_) => entry.rights << 3,
            Who::Everyone => entry.rights,
        };
        self.inherited.iter().map(bits).reduce(|a, b| a | b)
    }

    /// Whether `file` lets in everybody whom its mode alone would.
    pub fn is_plain(&self, file: &Metadata) -> bool {
        let classes = [
            Users::Group(file.gid),
            Users::OutsideGroup(file.gid),
            Users::Unknown,
        ];
        let denied = |users| Self::default().rights(file, users) & !self.rights(file, users);
        classes.into_iter().all(|users| denied(users) == 0)
    }

    /// What every one of `users` may do to `file`, whose ACL this is, as three bits of a mode.
    pub fn rights(&self, file: &Metadata, users: Users) -> u32 {
        self.rights_of_rest(file, users, &HashSet::new())
    }

    /// Like [`Self::rights`], but leaves out those of `users` whom a POSIX ACL with entries for
    /// `named` would judge by an earlier entry: a user's comes before a group's, and others' last.
    pub fn rights_of_rest(&self, file: &Metadata, users: Users, named: &HashSet<Users>) -> u32 {
        let is_left_out = |entry: &AclEntry| match (entry.who, users) {
            (Who::Named(Users::User(UNKNOWN_ID) | Users::Group(UNKNOWN_ID)), _)
            | (_, Users::User(_)) => false,
            (Who::Named(it @ Users::User(_)), _)
            | (Who::Named(it @ Users::Group(_)), Users::OutsideGroup(_)) => named.contains(&it),
            _ => false,
        };
        if users == Users::User(file.uid) && file.uid != UNKNOWN_ID {
            return file.mode >> 6 & ALL;
        }
        let by_mode = [
            (true, Who::OwningGroup, file.mode >> 3 & ALL),
            (false, Who::OwningGroup, !file.mode >> 3 & ALL),
            (true, Who::Everyone, file.mode & ALL),
        ];
        let by_mode = by_mode.map(|(allows, who, rights)| AclEntry {
            allows,
            who,
            rights,
        });
        let entries = if self.entries.is_empty() {
            &by_mode[..]
        } else {
            &self.entries
        };
        // The first entry that mentions a right decides it.
        let mut allowed = 0;
        let mut denied = 0;
        for entry in entries.iter().filter(|entry| !is_left_out(entry)) {
            match (entry.allows, entry.who.covers(file, users)) {
                (true, Coverage::All) => allowed |= entry.rights & !denied,
                (false, Coverage::All | Coverage::Some) => denied |= entry.rights,
                _ => {}
            }
        }
        allowed
    }
}

/// How many of a set of users an entry may apply to.
enum Coverage {
    None,
    Some,
    All,
}

impl Who {
    fn of(ace: &Ace) -> Self {
        match ace.who {
            Ace::OWNER => Self::Owner,
            Ace::GROUP => Self::OwningGroup,
            Ace::EVERYONE => Self::Everyone,
            Owner::Id(id) if ace.flags & Ace::IDENTIFIER_GROUP != 0 => {
                Self::Named(Users::Group(id))
            }
            Owner::Id(id) => Self::Named(Users::User(id)),
            Owner::Name(_) => Self::Named(Users::Unknown),
        }
    }

    fn covers(self, file: &Metadata, users: Users) -> Coverage {
        let named = match self {
            Self::Owner => return Coverage::None,
            Self::Everyone => return Coverage::All,
            Self::OwningGroup => Users::Group(file.gid),
            Self::Named(named) => named,
        };
        match (named, users) {
            (Users::Unknown | Users::User(UNKNOWN_ID) | Users::Group(UNKNOWN_ID), _)
            | (_, Users::User(UNKNOWN_ID)) => Coverage::Some,
            _ if named == users => Coverage::All,
            (Users::Group(named), Users::OutsideGroup(gid)) if named == gid => Coverage::None,
            (Users::User(named), _) if named == file.uid => Coverage::None,
            (Users::User(_), Users::User(_)) => Coverage::None,
            _ => Coverage::Some,
        }
    }
}

/// The right to read, in three bits of a mode.
pub const READ: u32 = 4;
/// The right to execute or search.
pub const EXECUTE: u32 = 1;
/// The rights to read, write and execute.
pub const ALL: u32 = 7;
