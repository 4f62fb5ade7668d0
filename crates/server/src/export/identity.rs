//! Who a caller counts as.

use std::borrow::Cow;
use std::io;

use flitfs_fs::Caller;
use flitfs_rpc::{Credential, SysCredential};
use rustix::process;

/// Which callers are replaced by the squash user.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Squash {
    /// Nobody: a client's root is root here.
    None,
    /// Root, and root's group.
    Root,
    /// Everybody.
    All,
}

/// A user and their primary group.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct User {
    /// The user ID.
    pub uid: u32,
    /// The group ID.
    pub gid: u32,
}

impl User {
    /// The user who owns nothing.
    pub const NOBODY: Self = Self {
        uid: 65534,
        gid: 65534,
    };

    /// The user that this process runs as.
    pub fn current() -> Self {
        Self {
            uid: process::geteuid().as_raw(),
            gid: process::getegid().as_raw(),
        }
    }
}

/// An export's rules for turning credentials into identities.
pub(crate) struct Identities {
    squash: Squash,
    squash_user: User,
    squash_groups: Vec<u32>,
    /// The owner of every new file, where the back end cannot act as the caller.
    sole_creator: Option<u32>,
}

/// A caller after squashing.
#[derive(Debug, Eq, PartialEq)]
pub(crate) struct Identity<'a> {
    user: User,
    groups: Cow<'a, [u32]>,
    /// Whether root squashing made this identity.
    pub(super) is_demoted_root: bool,
}

impl Identities {
    pub(crate) fn new(squash: Squash, to: Option<User>, acts_as_caller: bool) -> io::Result<Self> {
        let serving = User::current();
        let (squash_user, groups) = match to {
            Some(user) => (user, Vec::new()),
            None if acts_as_caller => (User::NOBODY, Vec::new()),
            None => (serving, process::getgroups()?),
        };
        Ok(Self {
            squash,
            squash_user,
            squash_groups: groups.into_iter().map(|gid| gid.as_raw()).collect(),
            sole_creator: (!acts_as_caller).then_some(serving.uid),
        })
    }

    pub(super) fn squash_user(&self) -> User {
        self.squash_user
    }

    /// Whether a file that `uid` creates would be theirs to use.
    pub(super) fn may_create(&self, uid: u32) -> bool {
        self.sole_creator
            .is_none_or(|creator| uid == creator || uid == 0)
    }

    pub(super) fn identify<'a>(&'a self, credential: &'a Credential) -> Identity<'a> {
        let squashed = |is_demoted_root| Identity {
            user: self.squash_user,
            groups: Cow::Borrowed(&self.squash_groups),
            is_demoted_root,
        };
        match (self.squash, credential) {
            (Squash::All, _) => squashed(false),
            (Squash::Root, Credential::Sys(claim)) if claim.uid == 0 => squashed(true),
            (_, Credential::Sys(claim)) if claim.uid != NO_ID => self.believe(claim),
            _ => Identity {
                user: User::NOBODY,
                groups: Cow::Borrowed(&[]),
                is_demoted_root: false,
            },
        }
    }

    fn believe<'a>(&self, claim: &'a SysCredential) -> Identity<'a> {
        let group = |gid| match gid {
            0 if self.squash == Squash::Root => self.squash_user.gid,
            NO_ID => User::NOBODY.gid,
            gid => gid,
        };
        let groups = if claim.groups.iter().all(|&gid| group(gid) == gid) {
            Cow::Borrowed(&claim.groups[..])
        } else {
            claim.groups.iter().map(|&gid| group(gid)).collect()
        };
        Identity {
            user: User {
                uid: claim.uid,
                gid: group(claim.gid),
            },
            groups,
            is_demoted_root: false,
        }
    }
}

impl Identity<'_> {
    pub(super) fn caller(&self) -> Caller<'_> {
        Caller {
            uid: self.user.uid,
            gid: self.user.gid,
            groups: &self.groups,
        }
    }
}

/// To `setfsuid` and `chown` this means "leave as it is", which for a root server would be root.
pub(super) const NO_ID: u32 = u32::MAX;
