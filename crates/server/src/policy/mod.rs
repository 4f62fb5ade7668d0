//! Whom an export is for, and on what terms.
//!
//! An export has [`Rule`]s, and a host gets the [`Options`] of the first that names it.

mod advice;
mod clients;
mod groups;
mod identity;
mod options;
mod resolver;
mod sys;
mod wildcard;

use std::path::PathBuf;

pub use self::advice::Advice;
pub use self::clients::Clients;
pub(crate) use self::clients::{Choice, HostMatcher};
pub(crate) use self::groups::ManagedGroups;
pub(crate) use self::identity::{Identity, NO_ID, SquashRules};
pub use self::identity::{Squash, User};
pub use self::options::Options;
pub(crate) use self::resolver::{DryRunResolver, Resolver, SystemResolver};

/// One client of an export.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct Rule {
    /// As it was written, for `showmount -e`.
    pub(crate) name: String,
    pub(crate) clients: Clients,
    pub(crate) options: Options,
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
    /// Whether its file system has yet to answer, so that handles of it are not known to be stale.
    pub(crate) is_awaited: bool,
}

#[cfg(test)]
pub(crate) mod tests;
