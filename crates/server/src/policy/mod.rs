//! Whom an export is for, and on what terms.
//!
//! An export has [`Rule`]s, and a host gets the [`Options`] of the first that names it. They come
//! from an exports file, or from the settings of a [`Builder`](crate::Builder).

mod clients;
mod groups;
mod identity;
mod resolver;
mod sys;
mod wildcard;

use std::path::PathBuf;

pub(crate) use self::clients::{Choice, Clients, Host};
pub(crate) use self::groups::ManagedGroups;
pub(crate) use self::identity::{Identities, Identity, NO_ID};
pub use self::identity::{Squash, User};
pub(crate) use self::resolver::{Resolver, System};

/// One client of an export.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct Rule {
    /// As it was written, for `showmount -e`.
    pub(crate) name: String,
    pub(crate) clients: Clients,
    pub(crate) options: Options,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct Options {
    pub(crate) writable: bool,
    /// Whether writes are reported as stable before they are.
    pub(crate) is_async: bool,
    /// Whether a privileged source port is demanded.
    pub(crate) secure: bool,
    /// Whether the file systems that are mounted inside are served too.
    pub(crate) crosses_mounts: bool,
    /// Whether NFSv3 may step into this export from the one that it is mounted in.
    pub(crate) nohide: bool,
    /// Whether a caller must be able to search the directories above each file that they use.
    pub(crate) checks_subtree: bool,
    /// What clients are told that the top file system is. 0 makes it the root of NFSv4.
    pub(crate) fsid: Option<u64>,
    pub(crate) identities: Identities,
}

/// A directory of an exports file that is left out, for some or all of its clients.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct Exclusion {
    /// Without symlinks. It need not exist.
    pub(crate) path: PathBuf,
    /// In the order of matching, each with whether it is served.
    pub(crate) clients: Vec<(Clients, bool)>,
    /// Whether it was to be the root of NFSv4.
    pub(crate) is_root: bool,
}

/// Where rules come from, which decides what a refusal's cure is called.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Source {
    Builder,
    File,
}

impl Options {
    /// Whether these allow nothing that `other` forbids.
    pub(crate) fn is_within(&self, other: &Self) -> bool {
        self.writable <= other.writable
            && self.secure >= other.secure
            && self.crosses_mounts <= other.crosses_mounts
            && self.checks_subtree >= other.checks_subtree
            && self.identities.is_within(&other.identities)
    }
}

#[cfg(test)]
pub(crate) mod tests;
