//! Whom a file lets in, by its mode and its access control list.
//!
//! ACLs of every kind are held in the form of NFSv4's (RFC 8881 §6.2.1). We do not know who is in
//! which group, so the question is always what *all* of some set of users are sure to be allowed.

use std::collections::HashSet;

use flitfs_nfs::v4::{Ace, Owner};

use crate::Metadata;
use crate::metadata::UNKNOWN_ID;

/// A set of users. None but `User` is taken to include the file's owner, who can chmod it anyway.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) enum Users {
    User(u32),
    Group(u32),
    OutsideGroup(u32),
    /// Any at all, such as those behind a name that we cannot resolve.
    Unknown,
}

/// A file's ACL. The default is that of a file which has only its mode.
#[derive(Clone, Debug, Default)]
pub(crate) struct Acl {
    entries: Vec<AclEntry>,
    /// The entries of a directory's ACL that allow something on each new file.
    inherited: Vec<AclEntry>,
}

/// Rights that some users have, as far as the group bits of the file's mode allow.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grant {
    pub(crate) users: Users,
    pub(crate) rights: u32,
}

impl Grant {
    /// It gives at least as much as any ACL does.
    pub(crate) const ANYBODY: Self = Self::all(Users::Unknown);

    pub(crate) const fn all(users: Users) -> Self {
        Self { users, rights: ALL }
    }
}

/// All that the group bits of a file's mode limit, whichever group it comes to have.
pub(crate) struct Grants {
    named: Vec<Grant>,
    group_rights: u32,
}

impl Grants {
    pub(crate) fn in_group(mut self, gid: u32) -> Vec<Grant> {
        let (users, rights) = (Users::Group(gid), self.group_rights);
        self.named.push(Grant { users, rights });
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
    pub(crate) fn new(aces: &[Ace]) -> Self {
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

    /// Stands for an ACL that we may not read, and which could name or shut out anybody.
    pub(crate) fn unreadable() -> Self {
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

    /// Whom the group bits of its own file may reach. The present mask hides how far.
    pub(crate) fn grants(&self) -> Grants {
        let named = |entry: &AclEntry| match entry.who {
            Who::Named(users) if entry.allows => Some(Grant::all(users)),
            _ => None,
        };
        Grants {
            named: self.entries.iter().filter_map(named).collect(),
            group_rights: ALL,
        }
    }

    /// Whom the group bits reach on a new file in this directory.
    pub(crate) fn inherited(&self) -> Grants {
        let (mut named, mut group) = (Vec::new(), None);
        for &AclEntry { who, rights, .. } in &self.inherited {
            match who {
                Who::Named(users) => named.push(Grant { users, rights }),
                Who::OwningGroup => *group.get_or_insert(0) |= rights,
                Who::Owner | Who::Everyone => {}
            }
        }
        // Without named entries a POSIX ACL has no mask, and the group gets the bits themselves.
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

    /// The bits for the group and for others that a new file in this directory can get, if it
    /// inherits an ACL. That takes the place of the umask.
    pub(crate) fn inherited_bits(&self) -> Option<u32> {
        let bits = |entry: &AclEntry| match entry.who {
            Who::Owner => 0,
            Who::OwningGroup | Who::Named(_) => entry.rights << 3,
            Who::Everyone => entry.rights,
        };
        self.inherited.iter().map(bits).reduce(|a, b| a | b)
    }

    /// Whether `file` lets in everybody whom its mode alone would.
    pub(crate) fn is_plain(&self, file: &Metadata) -> bool {
        let classes = [
            Users::Group(file.gid),
            Users::OutsideGroup(file.gid),
            Users::Unknown,
        ];
        let denied = |users| Self::default().rights(file, users) & !self.rights(file, users);
        classes.into_iter().all(|users| denied(users) == 0)
    }

    /// What every one of `users` may do to `file`, whose ACL this is, as three bits of a mode.
    pub(crate) fn rights(&self, file: &Metadata, users: Users) -> u32 {
        self.rights_of_rest(file, users, &HashSet::new())
    }

    /// Like [`Self::rights`], but leaves out those of `users` whom a POSIX ACL with entries for
    /// `named` would judge by an earlier entry: a user's comes before a group's, and others' last.
    pub(crate) fn rights_of_rest(
        &self,
        file: &Metadata,
        users: Users,
        named: &HashSet<Users>,
    ) -> u32 {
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
        let (mut allowed, mut denied) = (0, 0);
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

pub(crate) const READ: u32 = 4;
pub(crate) const EXECUTE: u32 = 1;
pub(crate) const ALL: u32 = 7;
