//! Squashing: maps the principal of a call to the user and groups that it acts as.

use std::collections::HashMap;

use flitfs_fs::Caller;
use flitfs_rpc::tls::PublicKey;
use flitfs_rpc::{Principal, SysCredential};
use rustix::process;

/// Which callers are replaced by the squash user.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Squash {
    /// No caller, so a client's root is root on the server too.
    None,
    /// Root, and root's group.
    Root,
    /// Every caller.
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
    /// The user `nobody`, who by convention owns no files.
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

/// The user that each allowed key stands for.
pub(crate) type KeyUsers = HashMap<PublicKey, SysCredential>;

/// The IDs of a principal, before any squashing.
#[derive(Clone, Copy)]
pub(crate) enum CallerIds<'a> {
    Anonymous,
    /// The client's host or the KDC has named this user.
    Named(&'a SysCredential),
    /// The administrator has assigned this user to the caller's key, so even root is meant.
    Assigned(&'a SysCredential),
}

impl<'a> CallerIds<'a> {
    pub(crate) fn of(principal: &'a Principal, key_users: &'a KeyUsers) -> Self {
        match principal {
            Principal::Anonymous => Self::Anonymous,
            Principal::Sys(claim) => Self::Named(claim),
            Principal::Kerberos(user, _) => {
                user.local.as_ref().map_or(Self::Anonymous, Self::Named)
            }
            Principal::Key(key) => key_users.get(key).map_or(Self::Anonymous, Self::Assigned),
        }
    }
}

/// The users and groups that an export puts in the place of callers.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct SquashRules {
    pub(super) squash_user: User,
    pub(super) squash_groups: Vec<u32>,
    pub(super) root_keeps_groups: bool,
    /// The identity of a caller who claims no user ID.
    pub(super) anonymous: User,
}

/// A caller after squashing.
pub(crate) struct Identity<'a> {
    user: User,
    groups: Groups<'a>,
    /// Whether the caller claimed to be root, and root squashing replaced that.
    pub(crate) is_squashed_root: bool,
}

enum Groups<'a> {
    AsGiven(&'a [u32]),
    Mapped(Box<[u32]>),
}

impl SquashRules {
    pub(super) const DEFAULT: Self = Self {
        squash_user: User::NOBODY,
        squash_groups: Vec::new(),
        root_keeps_groups: false,
        anonymous: User::NOBODY,
    };

    /// Whether these rules could map a caller to [`NO_ID`].
    pub(crate) fn uses_invalid_id(&self) -> bool {
        let users = [self.squash_user, self.anonymous];
        users
            .iter()
            .any(|user| user.uid == NO_ID || user.gid == NO_ID)
            || self.squash_groups.contains(&NO_ID)
    }

    pub(crate) fn squash_user(&self) -> User {
        self.squash_user
    }

    /// Whether these rules with `squash` are as strict as `other` with `other_squash`. Every caller that `other` squashes
    /// must be squashed here too, to the same user or to `nobody`, and without additional groups.
    pub(super) fn allows_no_more_than(
        &self,
        squash: Squash,
        other: &Self,
        other_squash: Squash,
    ) -> bool {
        let is_no_more = |own, limit| own == limit || own == User::NOBODY;
        let mut groups = self.squash_groups.iter();
        let squashes_alike = is_no_more(self.squash_user, other.squash_user)
            && groups.all(|gid| other.squash_groups.contains(gid));
        match (squash, other_squash) {
            (_, Squash::None) => true,
            (Squash::None, _) | (Squash::Root, Squash::All) => false,
            (Squash::Root, Squash::Root) => {
                squashes_alike && is_no_more(self.anonymous, other.anonymous)
            }
            (Squash::All, _) => squashes_alike,
        }
    }

    /// Applies `squash` to `ids`. If `groups` is given, it replaces the caller's own.
    pub(crate) fn identify<'a>(
        &'a self,
        squash: Squash,
        ids: CallerIds<'a>,
        groups: Option<&'a [u32]>,
    ) -> Identity<'a> {
        let squashed = |is_squashed_root| Identity {
            user: self.squash_user,
            groups: Groups::AsGiven(&self.squash_groups),
            is_squashed_root,
        };
        let keep = |squash, ids: &'a SysCredential| {
            self.map_claimed_ids(squash, ids, groups.unwrap_or(&ids.groups))
        };
        match (squash, ids) {
            (Squash::All, _) => squashed(false),
            (_, CallerIds::Assigned(ids)) if ids.uid != NO_ID => keep(Squash::None, ids),
            (Squash::Root, CallerIds::Named(ids)) if ids.uid == 0 && !self.root_keeps_groups => {
                squashed(true)
            }
            (_, CallerIds::Named(ids)) if ids.uid != NO_ID => keep(squash, ids),
            (_, CallerIds::Anonymous | CallerIds::Named(_) | CallerIds::Assigned(_)) => Identity {
                user: self.anonymous,
                groups: Groups::AsGiven(&[]),
                is_squashed_root: false,
            },
        }
    }

    /// Keeps the IDs that the caller claims, except for root's under root squashing, and [`NO_ID`].
    fn map_claimed_ids<'a>(
        &self,
        squash: Squash,
        claim: &SysCredential,
        groups: &'a [u32],
    ) -> Identity<'a> {
        let group = |gid| match gid {
            0 if squash == Squash::Root => self.squash_user.gid,
            NO_ID => self.anonymous.gid,
            gid => gid,
        };
        let groups = if groups.iter().all(|&gid| group(gid) == gid) {
            Groups::AsGiven(groups)
        } else {
            Groups::Mapped(groups.iter().map(|&gid| group(gid)).collect())
        };
        let is_squashed_root = squash == Squash::Root && claim.uid == 0;
        let uid = if is_squashed_root {
            self.squash_user.uid
        } else {
            claim.uid
        };
        let gid = group(claim.gid);
        Identity {
            user: User { uid, gid },
            groups,
            is_squashed_root,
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

/// The ID -1. To `setfsuid` and `chown` it means "no change", so on a server that runs as root, a
/// caller with this ID would act as root.
pub(crate) const NO_ID: u32 = u32::MAX;
