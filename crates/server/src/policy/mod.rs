//! Who may use an export, and with which options.
//!
//! An export has a list of [`Rule`]s. A host gets the [`Options`] of the first rule that matches
//! it.

mod advice;
mod clients;
mod groups;
mod identity;
mod idmap;
mod options;
mod resolver;
mod sys;
mod wildcard;

use std::fmt::{self, Display, Formatter};
use std::path::PathBuf;

pub use self::advice::Advice;
pub use self::clients::Clients;
pub(crate) use self::clients::{HostMatcher, RuleMatch};
pub(crate) use self::groups::ManagedGroups;
pub(crate) use self::identity::{Identity, NO_ID, SquashRules};
pub use self::identity::{Squash, User};
pub(crate) use self::idmap::{IdKind, MapError, ids_of};
pub use self::options::Options;
pub(crate) use self::resolver::{DryRunResolver, Resolver, SystemResolver};

/// A set of clients, and the options that an export gives them.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct Rule {
    /// The clients as they were written, for `showmount -e`.
    pub(crate) name: String,
    pub(crate) clients: Clients,
    pub(crate) options: Options,
}

/// Prints the clients with their effective options, as exports(5) writes them.
impl Display for Rule {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let options = &self.options;
        let user = options.squash_rules.squash_user();
        let pick = |is_on, on, off| if is_on { on } else { off };
        if self.name.is_empty() {
            f.write_str(&self.clients.name())?;
        }
        write!(
            f,
            "{}({},{},{},{}",
            self.name,
            pick(options.writable, "rw", "ro"),
            pick(options.is_async, "async", "sync"),
            pick(options.secure, "secure", "insecure"),
            match options.squash_rules.squash() {
                Squash::None => "no_root_squash",
                Squash::Root => "root_squash",
                Squash::All => "all_squash",
            },
        )?;
        if user != User::NOBODY {
            write!(f, ",anonuid={},anongid={}", user.uid, user.gid)?;
        }
        f.write_str(pick(options.crosses_mounts, ",crossmnt", ""))?;
        f.write_str(pick(options.nohide, ",nohide", ""))?;
        f.write_str(pick(options.checks_subtree, ",subtree_check", ""))?;
        if let Some(fsid) = options.fsid {
            write!(f, ",fsid={fsid}")?;
        }
        f.write_str(")")
    }
}

/// A directory of an exports file that is left out for some or all of its clients. Those clients
/// must not reach it through a wider rule or an outer export either.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct Exclusion {
    /// The directory's path, with symlinks resolved. It need not exist.
    pub(crate) path: PathBuf,
    /// The directory's clients in the order of matching, each with whether it is served.
    pub(crate) clients: Vec<(Clients, bool)>,
    /// Whether the directory was meant to be the root of NFSv4 (`fsid=0`).
    pub(crate) is_root: bool,
    /// Whether the directory's file system has not answered yet. Until it does, an unknown handle
    /// could belong to it, and so must not be called stale.
    pub(crate) is_awaited: bool,
    /// Why it is left out, as the log says it.
    pub(crate) causes: Vec<String>,
}

#[cfg(test)]
pub(crate) mod tests;
