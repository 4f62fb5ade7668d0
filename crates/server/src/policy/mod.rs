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

use flitfs_rpc::Flavor;

pub use self::advice::Advice;
pub use self::clients::Clients;
pub(crate) use self::clients::{HostMatcher, RuleMatch};
pub(crate) use self::groups::ManagedGroups;
pub(crate) use self::identity::{CallerIds, Identity, KeyUsers, NO_ID, SquashRules};
pub use self::identity::{Squash, User};
pub(crate) use self::idmap::{IdKind, MapError, ids_of};
pub(crate) use self::options::FlavorOptions;
pub use self::options::{Options, XprtSec};
pub(crate) use self::resolver::{DryRunResolver, Resolver, SystemResolver};
pub(crate) use self::sys::user_named;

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
            pick(options.common.writable, "rw", "ro"),
            pick(options.is_async, "async", "sync"),
            pick(options.common.secure, "secure", "insecure"),
            squash_name(options.common.squash),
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
        if options.xprtsec != XprtSec::ALL {
            let names = Vec::from_iter(options.xprtsec.iter().map(|kind| kind.name()));
            write!(f, ",xprtsec={}", names.join(":"))?;
        }
        write_flavors(f, options)?;
        f.write_str(")")
    }
}

/// Writes `sec=` for each run of flavors that have the same options, unless AUTH_SYS says it all.
fn write_flavors(f: &mut Formatter, options: &Options) -> fmt::Result {
    let flavors = Vec::from_iter(options.by_flavor());
    let is_plain = |&(flavor, own): &(Flavor, _)| {
        !matches!(flavor, Flavor::Kerberos(_)) && own == options.common
    };
    if flavors.iter().all(is_plain) && options.of_flavor(Flavor::Sys).is_some() {
        return Ok(());
    }
    // As in the file, each option holds until another replaces it.
    let mut last = options.common;
    for run in flavors.chunk_by(|a, b| a.1 == b.1) {
        let names = Vec::from_iter(run.iter().map(|(flavor, _)| flavor.name()));
        write!(f, ",sec={}", names.join(":"))?;
        let own = run[0].1;
        if own.writable != last.writable {
            f.write_str(if own.writable { ",rw" } else { ",ro" })?;
        }
        if own.secure != last.secure {
            f.write_str(if own.secure { ",secure" } else { ",insecure" })?;
        }
        if own.squash != last.squash {
            let undo = if last.squash == Squash::All {
                ",no_all_squash"
            } else {
                ""
            };
            write!(f, "{undo},{}", squash_name(own.squash))?;
        }
        last = own;
    }
    Ok(())
}

fn squash_name(squash: Squash) -> &'static str {
    match squash {
        Squash::None => "no_root_squash",
        Squash::Root => "root_squash",
        Squash::All => "all_squash",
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
