//! Who a caller counts as.

use std::io;

use flitfs_fs::Caller;
use flitfs_rpc::{Credential, SysCredential};
use rustix::process;
use smallvec::SmallVec;

use super::Source;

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
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct Identities {
    squash: Squash,
    squash_user: User,
    squash_groups: Vec<u32>,
    source: Source,
}

/// A caller after squashing.
pub(crate) struct Identity<'a> {
    user: User,
    groups: Groups<'a>,
    /// Whether root squashing made this identity.
    pub(crate) is_demoted_root: bool,
}

enum Groups<'a> {
    AsGiven(&'a [u32]),
    Mapped(SmallVec<[u32; 16]>),
}

impl Identities {
    pub(crate) fn new(squash: Squash, to: Option<User>, acts_as_caller: bool) -> io::Result<Self> {
        let (squash_user, groups) = match to {
            Some(user) => (user, Vec::new()),
            None if acts_as_caller => (User::NOBODY, Vec::new()),
            None => (User::current(), process::getgroups()?),
        };
        Ok(Self {
            squash,
            squash_user,
            squash_groups: groups.into_iter().map(|gid| gid.as_raw()).collect(),
            source: Source::Builder,
        })
    }

    /// The rules of exports(5), under which a squashed root keeps its other groups.
    pub(crate) fn like_nfsd(squash: Squash, squash_user: User) -> Self {
        Self {
            squash,
            squash_user,
            squash_groups: Vec::new(),
            source: Source::File,
        }
    }

    pub(crate) fn squash(&self) -> Squash {
        self.squash
    }

    pub(crate) fn squash_user(&self) -> User {
        self.squash_user
    }

    /// Whether every caller whom `other` squashes is squashed here, to the same user or to nobody.
    pub(super) fn is_within(&self, other: &Self) -> bool {
        match (self.squash, other.squash) {
            (_, Squash::None) => true,
            (Squash::None, _) | (Squash::Root, Squash::All) => false,
            _ => [other.squash_user, User::NOBODY].contains(&self.squash_user),
        }
    }

    /// `groups`, if given, takes the place of those that the caller claims.
    pub(crate) fn identify<'a>(
        &'a self,
        credential: &'a Credential,
        groups: Option<&'a [u32]>,
    ) -> Identity<'a> {
        let squashed = |is_demoted_root| Identity {
            user: self.squash_user,
            groups: Groups::AsGiven(&self.squash_groups),
            is_demoted_root,
        };
        match (self.squash, credential, self.source) {
            (Squash::All, ..) => squashed(false),
            (Squash::Root, Credential::Sys(claim), Source::Builder) if claim.uid == 0 => {
                squashed(true)
            }
            (_, Credential::Sys(claim), _) if claim.uid != NO_ID => {
                self.believe(claim, groups.unwrap_or(&claim.groups))
            }
            _ => Identity {
                user: self.anonymous(),
                groups: Groups::AsGiven(&[]),
                is_demoted_root: false,
            },
        }
    }

    fn believe<'a>(&self, claim: &SysCredential, groups: &'a [u32]) -> Identity<'a> {
        let group = |gid| match gid {
            0 if self.squash == Squash::Root => self.squash_user.gid,
            NO_ID => self.anonymous().gid,
            gid => gid,
        };
        let groups = match groups.iter().all(|&gid| group(gid) == gid) {
            true => Groups::AsGiven(groups),
            false => Groups::Mapped(groups.iter().map(|&gid| group(gid)).collect()),
        };
        let is_demoted_root = self.squash == Squash::Root && claim.uid == 0;
        let uid = match is_demoted_root {
            true => self.squash_user.uid,
            false => claim.uid,
        };
        let gid = group(claim.gid);
        Identity {
            user: User { uid, gid },
            groups,
            is_demoted_root,
        }
    }

    /// Who a caller is that claims no ID.
    fn anonymous(&self) -> User {
        match self.source {
            Source::Builder => User::NOBODY,
            Source::File => self.squash_user,
        }
    }
}

impl Identity<'_> {
    pub(crate) fn caller(&self) -> Caller<'_> {
        Caller {
            uid: self.user.uid,
            gid: self.user.gid,
            groups: match &self.groups {
                Groups::AsGiven(groups) => groups,
                Groups::Mapped(groups) => groups,
            },
        }
    }
}

/// To `setfsuid` and `chown` this means "leave as it is", which for a root server would be root.
pub(crate) const NO_ID: u32 = u32::MAX;
