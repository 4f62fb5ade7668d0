//! The options that an export gives to a client.

use super::{Advice, Squash, SquashRules, User};

/// What a client of an [`Export`](crate::Export) may do, and how its users are mapped.
///
/// By default the export is read-only and synchronous, root is squashed to `nobody`, AUTH_SYS is
/// required, and mounts inside the export are hidden. Each method names its option in exports(5),
/// if it has one.
#[derive(Clone, Debug, Eq, PartialEq)]
#[must_use]
pub struct Options {
    pub(crate) writable: bool,
    pub(crate) is_async: bool,
    pub(crate) secure: bool,
    pub(crate) crosses_mounts: bool,
    pub(crate) nohide: bool,
    pub(crate) checks_subtree: bool,
    pub(crate) fsid: Option<u64>,
    pub(crate) needs_credentials: bool,
    pub(crate) mounts_as_root: bool,
    pub(crate) squash_rules: SquashRules,
    /// Replaced by the server's own advice when the export is put in a table.
    pub(crate) advice: &'static Advice,
}

impl Options {
    /// Returns the default options.
    pub fn new() -> Self {
        Self {
            writable: false,
            is_async: false,
            secure: false,
            crosses_mounts: false,
            nohide: false,
            checks_subtree: false,
            fsid: None,
            needs_credentials: true,
            mounts_as_root: false,
            squash_rules: SquashRules::DEFAULT,
            advice: Advice::LIBRARY,
        }
    }

    /// Lets the client change files (`rw`).
    pub fn writable(mut self, writable: bool) -> Self {
        self.writable = writable;
        self
    }

    /// Reports writes as stable before they are (`async`). A crash then loses data that the client
    /// thinks safe.
    pub fn async_writes(mut self, is_async: bool) -> Self {
        self.is_async = is_async;
        self
    }

    /// Requires a source port below 1024 (`secure`). RDMA has no such ports, so it is refused
    /// unless the server [trusts it](crate::Builder::trust_rdma).
    pub fn secure(mut self, secure: bool) -> Self {
        self.secure = secure;
        self
    }

    /// Also serves the file systems that are mounted inside the export (`crossmnt`).
    pub fn crossmnt(mut self, crosses_mounts: bool) -> Self {
        self.crosses_mounts = crosses_mounts;
        self
    }

    /// Lets NFSv3 clients cross into this export from the export that it is mounted in (`nohide`).
    pub fn nohide(mut self, nohide: bool) -> Self {
        self.nohide = nohide;
        self
    }

    /// Refuses a file to a caller who may not search every directory above it (`subtree_check`).
    /// The back end must know the [paths](flitfs_fs::FileSystem::paths) of its files.
    pub fn subtree_check(mut self, checks_subtree: bool) -> Self {
        self.checks_subtree = checks_subtree;
        self
    }

    /// Sets the fsid that the client sees for the export's top file system (`fsid=`). 0 also makes
    /// the export the root of NFSv4.
    pub fn fsid(mut self, fsid: u64) -> Self {
        self.fsid = Some(fsid);
        self
    }

    /// Sets whether calls need AUTH_SYS (`sec=sys`). If not, a call without credentials acts as the
    /// [anonymous user](Self::anonymous).
    pub fn needs_credentials(mut self, needs: bool) -> Self {
        self.needs_credentials = needs;
        self
    }

    /// Lets the client's root, from a privileged port, mount below a directory that it may not
    /// search, as mountd does.
    pub fn mounts_as_root(mut self, as_root: bool) -> Self {
        self.mounts_as_root = as_root;
        self
    }

    /// Chooses whose claimed identity is replaced by the squash user (`root_squash`, `all_squash`).
    pub fn squash(mut self, squash: Squash) -> Self {
        self.squash_rules.squash = squash;
        self
    }

    /// Sets the squash user (`anonuid`, `anongid`).
    pub fn squash_to(mut self, user: User) -> Self {
        self.squash_rules.squash_user = user;
        self
    }

    /// Sets the supplementary groups of the squash user, by default none.
    pub fn squash_groups(mut self, groups: impl IntoIterator<Item = u32>) -> Self {
        self.squash_rules.squash_groups = groups.into_iter().collect();
        self
    }

    /// Lets a squashed root keep the groups that it claims, other than group 0, as nfsd does.
    pub fn root_keeps_groups(mut self, keeps: bool) -> Self {
        self.squash_rules.root_keeps_groups = keeps;
        self
    }

    /// Sets the identity of a caller who claims no user ID, by default `nobody`.
    pub fn anonymous(mut self, user: User) -> Self {
        self.squash_rules.anonymous = user;
        self
    }

    /// Whether these options allow nothing that `other` forbids.
    pub(crate) fn allows_no_more_than(&self, other: &Self) -> bool {
        self.writable <= other.writable
            && self.secure >= other.secure
            && self.crosses_mounts <= other.crosses_mounts
            && self.checks_subtree >= other.checks_subtree
            && self.needs_credentials >= other.needs_credentials
            && self.mounts_as_root <= other.mounts_as_root
            && self.squash_rules.allows_no_more_than(&other.squash_rules)
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
