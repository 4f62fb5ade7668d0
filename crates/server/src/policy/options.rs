//! The options that an export gives to a client.

use flitfs_rpc::{Flavor, TransportSecurity};

use super::{Advice, Squash, SquashRules, User};

/// What a client of an [`Export`](crate::Export) may do, and how its users are mapped.
///
/// By default the export is read-only and synchronous, root is squashed to `nobody`, AUTH_SYS is
/// required, TLS is optional, and mounts inside the export are hidden. Each method names its option in exports(5),
/// if it has one.
#[derive(Clone, Debug, Eq, PartialEq)]
#[must_use]
pub struct Options {
    /// What holds for a flavor that has no options of its own, and for MOUNT and NLM.
    pub(crate) common: FlavorOptions,
    /// The flavors that are accepted, the preferred first, each with any options of its own.
    pub(crate) flavors: Vec<(Flavor, Option<FlavorOptions>)>,
    pub(crate) xprtsec: Vec<XprtSec>,
    pub(crate) is_async: bool,
    pub(crate) crosses_mounts: bool,
    pub(crate) nohide: bool,
    pub(crate) checks_subtree: bool,
    pub(crate) fsid: Option<u64>,
    pub(crate) mounts_as_root: bool,
    pub(crate) squash_rules: SquashRules,
    /// Replaced by the server's own advice when the export is put in a table.
    pub(crate) advice: &'static Advice,
}

/// The options that may differ from one security flavor to the next (Linux's
/// `NFSEXP_SECINFO_FLAGS`).
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct FlavorOptions {
    pub(crate) writable: bool,
    pub(crate) secure: bool,
    pub(crate) squash: Squash,
}

/// A kind of connection, as `xprtsec=` names it in exports(5).
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum XprtSec {
    /// `none`: clear text, which is all that RDMA has.
    None,
    /// `tls`: TLS, and the client has shown no certificate.
    Tls,
    /// `mtls`: TLS, and the client has shown a certificate from a trusted authority.
    Mtls,
}

impl XprtSec {
    /// Every kind.
    pub const ALL: [Self; 3] = [Self::None, Self::Tls, Self::Mtls];

    /// The kind's name after `xprtsec=`.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Tls => "tls",
            Self::Mtls => "mtls",
        }
    }

    /// The kind that has this [name](Self::name).
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }
}

impl Options {
    /// Returns the default options.
    pub fn new() -> Self {
        Self {
            common: FlavorOptions {
                writable: false,
                secure: false,
                squash: Squash::Root,
            },
            flavors: vec![(Flavor::Sys, None)],
            xprtsec: XprtSec::ALL.into(),
            is_async: false,
            crosses_mounts: false,
            nohide: false,
            checks_subtree: false,
            fsid: None,
            mounts_as_root: false,
            squash_rules: SquashRules::DEFAULT,
            advice: Advice::LIBRARY,
        }
    }

    /// Lets the client change files (`rw`).
    pub fn writable(mut self, writable: bool) -> Self {
        self.common.writable = writable;
        self
    }

    /// Reports writes as stable before they are (`async`). A crash then loses data that the client
    /// thinks safe.
    pub fn async_writes(mut self, is_async: bool) -> Self {
        self.is_async = is_async;
        self
    }

    /// Requires a source port below 1024 (`secure`). RDMA has no such ports, so it is refused
    /// unless the server [trusts it](crate::Builder::trust_rdma). Callers with Kerberos or a key
    /// need no such port.
    pub fn secure(mut self, secure: bool) -> Self {
        self.common.secure = secure;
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
    pub fn needs_credentials(self, needs: bool) -> Self {
        let none = (!needs).then_some(Flavor::None);
        self.flavors([Flavor::Sys].into_iter().chain(none))
    }

    /// Accepts just these security flavors, the preferred first (`sec=`). Kerberos needs a
    /// [keytab](crate::Builder::keytab).
    pub fn flavors(mut self, flavors: impl IntoIterator<Item = Flavor>) -> Self {
        self.flavors.clear();
        for flavor in flavors {
            if self.of_flavor(flavor).is_none() {
                self.flavors.push((flavor, None));
            }
        }
        self
    }

    /// Also accepts `flavor`, and takes [`writable`](Self::writable), [`secure`](Self::secure) and
    /// [`squash`](Self::squash) for it from `options` (a further `sec=`).
    pub fn with_flavor(mut self, flavor: Flavor, options: &Self) -> Self {
        let own = Some(options.common);
        match self
            .flavors
            .iter_mut()
            .find(|(listed, _)| *listed == flavor)
        {
            Some(entry) => entry.1 = own,
            None => self.flavors.push((flavor, own)),
        }
        self
    }

    /// Accepts just these kinds of connection (`xprtsec=`). TLS needs a
    /// [certificate](crate::Builder::tls).
    pub fn xprtsec(mut self, kinds: impl IntoIterator<Item = XprtSec>) -> Self {
        self.xprtsec = kinds.into_iter().collect();
        self.xprtsec.sort();
        self.xprtsec.dedup();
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
        self.common.squash = squash;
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

    /// The flavor and the kind of connection that a client should try first.
    pub(crate) fn preferred(&self) -> Option<(Flavor, XprtSec)> {
        Some((self.flavors.first()?.0, *self.xprtsec.first()?))
    }

    /// Each flavor that is accepted, the preferred first, with its options.
    pub(crate) fn by_flavor(&self) -> impl Iterator<Item = (Flavor, FlavorOptions)> {
        let flavors = self.flavors.iter();
        flavors.map(|&(flavor, own)| (flavor, own.unwrap_or(self.common)))
    }

    /// The options for `flavor`, if it is accepted.
    pub(crate) fn of_flavor(&self, flavor: Flavor) -> Option<FlavorOptions> {
        self.by_flavor()
            .find_map(|(listed, options)| (listed == flavor).then_some(options))
    }

    /// Whether any flavor may change files.
    pub(crate) fn is_ever_writable(&self) -> bool {
        self.by_flavor().any(|(_, options)| options.writable)
    }

    /// Whether some flavor is accepted from any source port.
    pub(crate) fn is_ever_insecure(&self) -> bool {
        self.by_flavor()
            .any(|(flavor, options)| !options.secure || matches!(flavor, Flavor::Kerberos(_)))
    }

    /// Whether a connection with this `security` is accepted. As with nfsd, `tls` does not include
    /// `mtls`. A key counts as either.
    pub(crate) fn accepts(&self, security: TransportSecurity) -> bool {
        let has = |kind| self.xprtsec.contains(&kind);
        match security {
            TransportSecurity::None => has(XprtSec::None),
            TransportSecurity::Tls => has(XprtSec::Tls),
            TransportSecurity::MutualTls => has(XprtSec::Mtls),
            TransportSecurity::Key(_) => has(XprtSec::Tls) || has(XprtSec::Mtls),
        }
    }

    /// Whether these options allow nothing that `other` forbids.
    pub(crate) fn allows_no_more_than(&self, other: &Self) -> bool {
        let is_no_more = |own: FlavorOptions, limit: FlavorOptions| {
            own.writable <= limit.writable
                && own.secure >= limit.secure
                && self.squash_rules.allows_no_more_than(
                    own.squash,
                    &other.squash_rules,
                    limit.squash,
                )
        };
        self.by_flavor().all(|(flavor, own)| {
            other
                .of_flavor(flavor)
                .is_some_and(|limit| is_no_more(own, limit))
        }) && self.xprtsec.iter().all(|kind| other.xprtsec.contains(kind))
            && self.crosses_mounts <= other.crosses_mounts
            && self.checks_subtree >= other.checks_subtree
            && self.mounts_as_root <= other.mounts_as_root
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
