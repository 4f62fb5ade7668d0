//! Who a caller counts as.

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
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct SquashRules {
    pub(super) squash: Squash,
    pub(super) squash_user: User,
    pub(super) squash_groups: Vec<u32>,
    pub(super) root_keeps_groups: bool,
    /// Who a caller is that claims no ID.
    pub(super) anonymous: User,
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
    Mapped(Box<[u32]>),
}

impl SquashRules {
    pub(super) const DEFAULT: Self = Self {
        squash: Squash::Root,
        squash_user: User::NOBODY,
        squash_groups: Vec::new(),
        root_keeps_groups: false,
        anonymous: User::NOBODY,
    };

    /// Whether a caller could become the ID that system calls take to mean "leave as it is".
    pub(crate) fn uses_invalid_id(&self) -> bool {
        let users = [self.squash_user, self.anonymous];
        users.iter().any(|it| it.uid == NO_ID || it.gid == NO_ID)
            || self.squash_groups.contains(&NO_ID)
    }

    pub(crate) fn squash(&self) -> Squash {
        self.squash
    }

    pub(crate) fn squash_user(&self) -> User {
        self.squash_user
    }

    /// Whether every caller whom `other` squashes is squashed here, to the same user or to nobody,
    /// and with no further groups.
    pub(super) fn is_within(&self, other: &Self) -> bool {
        let is_no_more = |own, limit| own == limit || own == User::NOBODY;
        let mut groups = self.squash_groups.iter();
        let squashes_alike = is_no_more(self.squash_user, other.squash_user)
            && groups.all(|gid| other.squash_groups.contains(gid));
        match (self.squash, other.squash) {
            (_, Squash::None) => true,
            (Squash::None, _) | (Squash::Root, Squash::All) => false,
            (Squash::Root, Squash::Root) => {
                squashes_alike && is_no_more(self.anonymous, other.anonymous)
            }
            (Squash::All, _) => squashes_alike,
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
        match (self.squash, credential) {
            (Squash::All, _) => squashed(false),
            (Squash::Root, Credential::Sys(claim)) if claim.uid == 0 && !self.root_keeps_groups => {
                squashed(true)
            }
            (_, Credential::Sys(claim)) if claim.uid != NO_ID => {
                self.map_claimed_ids(claim, groups.unwrap_or(&claim.groups))
            }
            _ => Identity {
                user: self.anonymous,
                groups: Groups::AsGiven(&[]),
                is_demoted_root: false,
            },
        }
    }

    fn map_claimed_ids<'a>(&self, claim: &SysCredential, groups: &'a [u32]) -> Identity<'a> {
        let group = |gid| match gid {
            0 if self.squash == Squash::Root => self.squash_user.gid,
            NO_ID => self.anonymous.gid,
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
