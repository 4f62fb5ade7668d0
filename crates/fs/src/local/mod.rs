//! A directory of this machine, served as a [`FileSystem`](crate::FileSystem).
//!
//! Every file is reached one name at a time from a directory that is *pinned*: held by an `O_PATH`
//! descriptor ([`fd`]). Its id is made from its kernel handle ([`volume`]). No attribute or data is
//! cached, so local changes show at once.
//!
//! Start at [`calls`], which implements the trait. What [`cached`] cannot answer on the event loop
//! becomes a [`job`] on the threads of the file's [`disk`]. The other modules, by topic:
//!
//! | Topic | Modules |
//! |---|---|
//! | Data | [`read_write`] chooses the path, [`data`] does the I/O; [`extents`], [`atime`] |
//! | Names, attributes | [`names`], [`metadata`], [`listing`], [`xattrs`], [`paths`], [`limits`] |
//! | From an id to a file | [`resolve`], [`export`], [`cache`], [`index`], [`search`], [`walk`] |
//! | Permissions | [`acl`], [`kernel_check`], [`credentials`], [`owner_override`], [`boundary`] |
//! | Stable storage | [`durability`], [`pending_flush`], [`group_commit`], [`journal`], [`retry`] |
//! | The state directory | [`state`] |
//! | Opens, locks and delegations | [`open`], [`locks`], [`lock_leases`], [`watch`], [`quota`] |
//! | Mounts inside the export | [`mountinfo`], [`queues`], [`probes`] |

mod access_cache;
mod acl;
mod atime;
mod background;
mod boundary;
mod cache;
mod cached;
mod calls;
mod credentials;
mod data;
mod disk;
mod durability;
mod export;
mod extents;
mod fd;
mod group_commit;
mod index;
mod inode;
mod job;
mod journal;
mod kernel_check;
mod leased_files;
mod limits;
mod listing;
mod lock_leases;
mod locks;
mod magic;
mod metadata;
mod mountinfo;
mod names;
mod node;
mod open;
mod owner_override;
mod paths;
mod pending_flush;
mod probes;
mod queues;
mod quota;
mod read_write;
mod resolve;
mod retry;
mod search;
mod state;
mod sys;
mod volume;
mod walk;
mod watch;
mod xattrs;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use self::background::Background;
use self::credentials::Credentials;
use self::durability::Durability;
use self::export::LocalExport;
pub use self::export::PrivateMounts;
use self::inode::Inode;
use self::leased_files::LeasedFiles;
use self::listing::Listings;
use self::lock_leases::LockLeases;
use self::mountinfo::MountInfo;
pub use self::node::LocalNode;
use self::owner_override::OwnerOverride;
use self::quota::DescriptorQuota;
use self::search::Search;
pub use self::state::{ClientRecords, SharedState, StateDir, StateError};
use self::watch::Watches;

/// A local directory and everything beneath it, mounts included.
///
/// Each file system has threads of its own for whatever can wait, so one that stalls holds up only
/// the calls on it. All exports of a process share the descriptors that `RLIMIT_NOFILE` allows when
/// the first is opened.
///
/// It runs three background threads until it is dropped, and a fourth once a file is watched. The
/// fourth blocks `SIGSTKFLT` and has lease breaks sent to it alone, so no signal handler is
/// installed.
///
/// Its state directory stays locked until its last job has ended. Dropping a `LocalFs` waits up to
/// a second for that, except on an event loop.
pub struct LocalFs {
    core: Arc<LocalCore>,
    /// Declared after `core`, because its drop waits for the core to be dropped.
    _background: Background,
}

/// What the calls, jobs and threads of a [`LocalFs`] share.
struct LocalCore {
    export: Arc<LocalExport>,
    durability: Arc<Durability>,
    listings: Listings,
    owner_override: Arc<OwnerOverride>,
    quota: DescriptorQuota,
    watches: Arc<Watches>,
    leased: Arc<LeasedFiles>,
    lock_leases: Arc<LockLeases>,
    credentials: Credentials,
    _state: StateDir,
    /// Dropped last, which tells [`Background`] that the state directory is unlocked.
    _closed: mpsc::Sender<()>,
}

impl LocalFs {
    /// Serves the directory `export`. `state` must have been opened for it, and stays locked.
    ///
    /// [Private mounts](PrivateMounts) inside it are refused.
    pub fn open(export: &Path, state: StateDir) -> io::Result<Self> {
        Self::open_with(export, state, PrivateMounts::Refuse)
    }

    /// Like [`Self::open`], with a choice for private mounts.
    pub fn open_with(
        export: &Path,
        state: StateDir,
        private_mounts: PrivateMounts,
    ) -> io::Result<Self> {
        let root = Inode::root_with(export, state.is_clone())?;
        let export = Arc::new(LocalExport::new(root, &state, private_mounts)?);
        if !volume::has_generation(&export.root.id) {
            tracing::warn!(
                "the kernel gives no file handles for this export: a client's handle of a deleted \
                 file may come to name a new one"
            );
        }
        let leased = Arc::<LeasedFiles>::default();
        let durability = Arc::new(Durability::new(leased.clone()));
        let watches = Arc::<Watches>::default();
        let lock_leases = LockLeases::new(leased.clone(), watches.clone(), &durability, &export);
        let (closed, has_closed) = mpsc::channel();
        let core = Arc::new(LocalCore {
            export,
            durability,
            listings: Listings::new(&state.key()),
            owner_override: Arc::new(OwnerOverride::new(state.undo()?)),
            quota: DescriptorQuota::new(),
            watches,
            leased,
            lock_leases: Arc::new(lock_leases),
            credentials: Credentials::current()?,
            _state: state,
            _closed: closed,
        });
        let fs = Self {
            _background: Background::start(core.clone(), has_closed)?,
            core,
        };
        if let Err(error) = fs.core.owner_override.recover(&fs.core.export) {
            tracing::warn!("cannot restore the mode of a file after a crash: {error}");
        }
        Ok(fs)
    }

    /// Whether the server is privileged enough to act with each caller's identity. If not, all that
    /// it makes belongs to its own user.
    pub fn acts_as_caller(&self) -> bool {
        self.core.credentials.can_switch()
    }

    /// Where [private mounts](PrivateMounts) lie inside the export at this moment.
    pub fn private_mounts(&self) -> io::Result<Vec<PathBuf>> {
        let root = self.path()?;
        let private = MountInfo::all()?.into_iter().filter(MountInfo::is_private);
        let is_inside = |point: &PathBuf| point.starts_with(&root) && *point != root;
        Ok(private.map(|mount| mount.point).filter(is_inside).collect())
    }

    /// How many searches of the whole export have begun, for ids that were in neither the cache nor
    /// the index.
    #[doc(hidden)]
    pub fn searches(&self) -> u64 {
        self.core.export.searches.both().map(Search::walks).sum()
    }

    /// The canonical path that the top directory has now. A mount may [cover](Self::is_in_place)
    /// it.
    pub fn path(&self) -> io::Result<PathBuf> {
        Ok(paths::kernel_path(&self.core.export.root)?)
    }

    /// Whether [`Self::path`] leads to the top directory. It does not once that is deleted,
    /// unmounted, or covered by a mount. This does not wait for a file system that hangs.
    pub fn is_in_place(&self) -> bool {
        paths::is_in_place(&self.core.export.root)
    }

    /// Whether `path` is in a FUSE mount that the kernel keeps private to its owner.
    pub fn is_in_private_mount(path: &Path) -> io::Result<bool> {
        let mount = MountInfo::find(paths::mount_id(rustix::fs::CWD, path)?)?;
        Ok(mount.is_some_and(|mount| mount.is_private()))
    }
}

impl Drop for LocalCore {
    fn drop(&mut self) {
        self.export.index.flush();
    }
}
