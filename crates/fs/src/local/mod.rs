//! A directory of this machine, served as a [`FileSystem`].
//!
//! Every file is reached one name at a time from a pinned directory ([`fd`]), and is named by its
//! kernel handle ([`volume`]). [`export`] turns an id back into a file. No attribute or data is
//! cached, so local changes show at once.

mod acl;
mod boundary;
mod budget;
mod cache;
mod credentials;
mod data;
mod durability;
mod export;
mod extents;
pub(crate) mod fd;
mod index;
mod inode;
mod journal;
mod kernel_check;
mod limits;
mod listing;
mod lock_leases;
mod locks;
mod magic;
mod metadata;
mod mountinfo;
mod names;
mod open;
mod paths;
mod search;
mod sys;
mod volume;
mod walk;
mod watch;
mod widening;
mod xattrs;

use std::fs::File;
use std::io;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::fs::{AtFlags, FallocateFlags};
use rustix::process::{Resource, getrlimit};

use self::budget::Budget;
use self::credentials::Credentials;
use self::durability::Durability;
pub use self::export::PrivateMounts;
use self::export::{Export, Found};
pub(crate) use self::inode::Inode;
use self::listing::Listings;
use self::lock_leases::{LeasedFiles, LockLeases};
use self::mountinfo::MountInfo;
pub(crate) use self::volume::Kind;
use self::watch::Watches;
use self::widening::Widening;
use crate::{
    Access, AclKind, Attributes, Caller, Context, Cookie, Entry, Error, FileId, FileSystem,
    FileType, Limits, Lock, LockHolder, LockKind, Name, NewFile, OnBreak, OpenFile, PosixAcl,
    Result, Seek, SetAttributes, Stability, StateDir, Usage, Visitor, Watch, XattrMode,
};

/// A local directory and everything beneath it, mounts included.
///
/// It caches up to about half of the descriptors that `RLIMIT_NOFILE` allows when it is opened, and
/// holds up to a third more for clients' opens, locks and watches. It runs three background threads
/// until it is dropped, and a fourth from the first watch on. That one takes `SIGSTKFLT` for itself,
/// without a handler: the process is sent no signal.
pub struct LocalFs {
    export: Arc<Export>,
    durability: Arc<Durability>,
    listings: Arc<Listings>,
    widening: Arc<Widening>,
    opens: Budget,
    lock_holders: Budget,
    watches: Arc<Watches>,
    leased: Arc<LeasedFiles>,
    lock_leases: Arc<LockLeases>,
    credentials: Credentials,
    threads: Vec<JoinHandle<()>>,
    _state: StateDir,
}

/// A file of a [`LocalFs`], for the length of one call.
#[derive(Clone)]
pub struct LocalNode {
    inode: Arc<Inode>,
    /// As they were when the file was resolved.
    attributes: Attributes,
    /// What the caller has the file open for.
    granted: Access,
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
        // A cached file takes two descriptors (three at the top of a mount), as does an open one.
        // A dirty file, a locked file and a watch take one.
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let cached_files = (descriptors / 8).clamp(8, CACHED_FILES_MAX) as usize;
        let export = Arc::new(Export::new(root, &state, cached_files, private_mounts)?);
        if !volume::has_generation(&export.root.id) {
            tracing::warn!(
                "the kernel gives no file handles for this export: a client's handle of a deleted \
                 file may come to name a new one"
            );
        }
        let leased = Arc::<LeasedFiles>::default();
        let durability = Arc::new(Durability::new(cached_files, leased.clone()));
        // A delegation holds an open too, and must leave some for programs.
        let watches = Arc::new(Watches::new((descriptors / 32).min(WATCHES_MAX)));
        let lock_leases = LockLeases::new(leased.clone(), watches.clone(), &durability, &export);
        let mut fs = Self {
            export,
            durability,
            listings: Arc::new(Listings::new(&state.key())),
            widening: Arc::new(Widening::new(state.undo()?)),
            opens: Budget::new(
                descriptors / 16,
                "files that stay open if they are removed; raise `ulimit -n`",
            ),
            lock_holders: Budget::new(descriptors / 8, "locked files; raise `ulimit -n`"),
            watches,
            leased,
            lock_leases: Arc::new(lock_leases),
            credentials: Credentials::current()?,
            threads: Vec::new(),
            _state: state,
        };
        fs.start_threads()?;
        if let Err(error) = fs.widening.recover(&fs.export) {
            tracing::warn!("cannot restore the mode of a file after a crash: {error}");
        }
        Ok(fs)
    }

    /// Whether the server is privileged enough to act with each caller's identity. If not, all that
    /// it makes belongs to its own user.
    pub fn acts_as_caller(&self) -> bool {
        self.credentials.can_switch()
    }

    /// Where [private mounts](PrivateMounts) lie inside the export at this moment.
    pub fn private_mounts(&self) -> io::Result<Vec<PathBuf>> {
        let root = self.path()?;
        let private = MountInfo::all()?.into_iter().filter(MountInfo::is_private);
        let is_inside = |point: &PathBuf| point.starts_with(&root) && *point != root;
        Ok(private.map(|mount| mount.point).filter(is_inside).collect())
    }

    /// How many searches of the whole export have begun, for ids that could not be placed.
    pub fn searches(&self) -> u64 {
        self.export.search.walks()
    }

    fn start_threads(&mut self) -> io::Result<()> {
        self.spawn("flitfs-search", |export| {
            export.search.run(|| walk::walk(export));
        })?;
        let listings = self.listings.clone();
        self.spawn("flitfs-tidy", move |export| {
            while export.search.rest(TIDY_INTERVAL) {
                export.cache.sweep();
                export.search.sweep();
                listings.sweep();
                export.index.flush();
            }
        })?;
        let durability = self.durability.clone();
        self.spawn("flitfs-flush", move |export| {
            while export.search.rest(FLUSH_INTERVAL) {
                durability.flush_idle();
            }
        })
    }

    fn spawn(&mut self, name: &str, run: impl FnOnce(&Export) + Send + 'static) -> io::Result<()> {
        let export = self.export.clone();
        let thread = std::thread::Builder::new().name(name.to_owned());
        self.threads.push(thread.spawn(move || run(&export))?);
        Ok(())
    }
}

impl Drop for LocalFs {
    fn drop(&mut self) {
        self.export.search.stop();
        for thread in self.threads.drain(..) {
            _ = thread.join();
        }
        self.export.index.flush();
    }
}

impl FileSystem for LocalFs {
    type Node = LocalNode;

    fn root(&self) -> FileId {
        self.export.root.id
    }

    fn resolve(&self, cx: &Context, id: &FileId) -> Result<(LocalNode, Attributes)> {
        let resolve = || self.export.resolve(id, cx.may_block);
        let node = LocalNode::from(self.widening.unseen(resolve)?);
        let attributes = node.attributes;
        Ok((node, attributes))
    }

    fn attributes(&self, _: &Context, node: &LocalNode) -> Result<Attributes> {
        let stat = || Ok((&node.inode, fd::stat(&*node.inode)?));
        Ok(node.inode.attributes(&self.widening.unseen(stat)?.1))
    }

    fn lookup(&self, cx: &Context, dir: &LocalNode, name: Name) -> Result<Entry> {
        dir.ensure_directory(cx, acl::EXECUTE)?;
        self.ensure_kernel_allows_lookup(cx, dir, name)?;
        let lookup = || self.export.lookup(&dir.inode, name, cx.may_block);
        let (inode, stat) = self.widening.unseen(lookup)?;
        Ok(inode.entry(&stat))
    }

    fn parent(&self, cx: &Context, dir: &LocalNode) -> Result<Entry> {
        dir.ensure_directory(cx, 0)?;
        let (inode, stat) = self.export.parent(&dir.inode, cx.may_block)?;
        Ok(inode.entry(&stat))
    }

    fn read_dir(
        &self,
        cx: &Context,
        dir: &LocalNode,
        after: Cookie,
        visit: &mut Visitor,
    ) -> Result<ControlFlow<()>> {
        dir.ensure_directory(cx, acl::READ)?;
        // Nothing tells whether a directory's blocks are cached.
        cx.ensure_may_block()?;
        self.ensure_kernel_allows_read(cx, dir)?;
        self.listings.list(&self.export, &dir.inode, after, visit)
    }

    fn read(
        &self,
        cx: &Context,
        file: &LocalNode,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<usize> {
        self.read_data(cx, file, offset, buffer)
    }

    fn lend(&self, cx: &Context, file: &LocalNode, offset: u64, len: usize) -> Option<Arc<File>> {
        self.lend_file(cx, file, offset, len)
    }

    fn read_link(&self, _: &Context, link: &LocalNode) -> Result<Vec<u8>> {
        if link.inode.file_type != FileType::Symlink {
            return Err(Error::Invalid);
        }
        Ok(rustix::fs::readlinkat(&*link.inode, c"", Vec::new())?.into_bytes())
    }

    fn access(&self, cx: &Context, node: &LocalNode) -> Result<Access> {
        let by_acl = acl::access(&node.inode, &node.attributes, cx.caller)?;
        let by_kernel = self.kernel_access(cx, node)?;
        Ok(Access {
            read: by_acl.read && by_kernel.read,
            write: by_acl.write && by_kernel.write,
            execute: by_acl.execute && by_kernel.execute,
        })
    }

    fn acl(&self, cx: &Context, node: &LocalNode) -> Result<Option<Access>> {
        let has_acl = !acl::load(&node.inode, node.attributes.ctime)?.is_empty();
        let access = || acl::access(&node.inode, &node.attributes, cx.caller);
        has_acl.then(access).transpose()
    }

    fn posix_acl(&self, _: &Context, node: &LocalNode, kind: AclKind) -> Result<PosixAcl> {
        Ok(match kind {
            AclKind::Access => Arc::unwrap_or_clone(acl::load(&node.inode, node.attributes.ctime)?),
            AclKind::Default => acl::load_default(&node.inode),
        })
    }

    fn set_posix_acl(
        &self,
        cx: &Context,
        node: &LocalNode,
        kind: AclKind,
        acl: &PosixAcl,
    ) -> Result<()> {
        self.store_acl(cx, node, kind, acl)
    }

    fn mount(&self, node: &LocalNode) -> u64 {
        node.inode.volume.mount_place()
    }

    fn paths(&self, cx: &Context, node: &LocalNode) -> Result<Vec<PathBuf>> {
        self.known_paths(cx, node)
    }

    fn usage(&self, _: &Context, node: &LocalNode) -> Result<Usage> {
        let usage = rustix::fs::fstatvfs(&*node.inode)?;
        Ok(Usage {
            bytes_total: usage.f_blocks.saturating_mul(usage.f_frsize),
            bytes_free: usage.f_bfree.saturating_mul(usage.f_frsize),
            bytes_available: usage.f_bavail.saturating_mul(usage.f_frsize),
            files_total: usage.f_files,
            files_free: usage.f_ffree,
            files_available: usage.f_favail,
        })
    }

    fn limits(&self, _: &Context, node: &LocalNode) -> Result<Limits> {
        limits::of(&node.inode)
    }

    fn set_attributes(&self, cx: &Context, node: &LocalNode, set: &SetAttributes) -> Result<()> {
        self.change_attributes(cx, node, set)
    }

    fn write(
        &self,
        cx: &Context,
        file: &LocalNode,
        offset: u64,
        data: &[u8],
        stability: Stability,
    ) -> Result<usize> {
        self.write_data(cx, file, offset, data, stability)
    }

    fn commit(&self, cx: &Context, file: &LocalNode) -> Result<()> {
        self.commit_data(cx, file)
    }

    fn write_epoch(&self) -> u64 {
        self.durability.epoch()
    }

    fn create(
        &self,
        cx: &Context,
        dir: &LocalNode,
        name: Name,
        new: NewFile,
        set: &SetAttributes,
    ) -> Result<Entry> {
        self.create_file(cx, dir, name, new, set)
    }

    fn link(&self, cx: &Context, file: &LocalNode, dir: &LocalNode, name: Name) -> Result<()> {
        self.add_name(cx, file, dir, name)
    }

    fn remove_file(&self, cx: &Context, dir: &LocalNode, name: Name) -> Result<()> {
        self.remove_name(cx, dir, name, AtFlags::empty())
    }

    fn remove_dir(&self, cx: &Context, dir: &LocalNode, name: Name) -> Result<()> {
        self.remove_name(cx, dir, name, AtFlags::REMOVEDIR)
    }

    fn rename(
        &self,
        cx: &Context,
        from_dir: &LocalNode,
        from: Name,
        to_dir: &LocalNode,
        to: Name,
    ) -> Result<()> {
        self.move_name(cx, (from_dir, from), (to_dir, to))
    }

    fn open(
        &self,
        cx: &Context,
        file: &LocalNode,
        access: Access,
    ) -> Result<Option<Box<dyn OpenFile<LocalNode>>>> {
        self.ensure_kernel_allows_open(cx, file, access)?;
        Ok(self.hold(cx, file, access)?.map(|open| Box::new(open) as _))
    }

    fn lock_holder(
        &self,
        cx: &Context,
        file: &LocalNode,
        kind: LockKind,
    ) -> Result<Option<Box<dyn LockHolder>>> {
        Ok(Some(Box::new(self.describe(cx, file, kind)?)))
    }

    fn test_lock(&self, cx: &Context, file: &LocalNode, lock: Lock) -> Result<Option<Lock>> {
        locks::test(&*self.any_descriptor(cx, file)?, lock)
    }

    fn watch(&self, cx: &Context, file: &LocalNode, on_break: OnBreak) -> Option<Watch> {
        cx.ensure_may_block().ok()?;
        self.watch_file(file, on_break)
    }

    fn seek(&self, cx: &Context, file: &LocalNode, offset: u64, what: Seek) -> Result<Option<u64>> {
        self.seek_data(cx, file, offset, what)
    }

    fn allocate(&self, cx: &Context, file: &LocalNode, offset: u64, len: u64) -> Result<()> {
        self.fallocate(cx, file, FallocateFlags::empty(), offset, len)
    }

    fn deallocate(&self, cx: &Context, file: &LocalNode, offset: u64, len: u64) -> Result<()> {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        self.fallocate(cx, file, punch, offset, len)
    }

    fn copy(
        &self,
        cx: &Context,
        from: (&LocalNode, u64),
        to: (&LocalNode, u64),
        len: u64,
    ) -> Result<u64> {
        self.copy_data(cx, from, to, len)
    }

    fn clone_range(
        &self,
        cx: &Context,
        from: (&LocalNode, u64),
        to: (&LocalNode, u64),
        len: u64,
    ) -> Result<()> {
        self.clone_data(cx, from, to, len)
    }

    fn xattr(&self, cx: &Context, node: &LocalNode, name: &[u8]) -> Result<Vec<u8>> {
        self.ensure_kernel_allows_read(cx, node)?;
        xattrs::get(cx, node, name)
    }

    fn xattr_names(&self, cx: &Context, node: &LocalNode) -> Result<Vec<Vec<u8>>> {
        self.ensure_kernel_allows_read(cx, node)?;
        xattrs::names(cx, node)
    }

    fn set_xattr(
        &self,
        cx: &Context,
        node: &LocalNode,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        self.store_xattr(cx, node, name, value, mode)
    }

    fn remove_xattr(&self, cx: &Context, node: &LocalNode, name: &[u8]) -> Result<()> {
        self.erase_xattr(cx, node, name)
    }
}

impl LocalNode {
    fn is_owned_by(&self, caller: Caller) -> bool {
        self.attributes.uid == caller.uid
    }

    fn ensure_acl(&self, cx: &Context, wanted: u32) -> Result<()> {
        acl::ensure(&self.inode, &self.attributes, cx.caller, wanted)
    }

    fn ensure_directory(&self, cx: &Context, wanted: u32) -> Result<()> {
        match self.inode.is_directory() {
            true => self.ensure_acl(cx, wanted),
            false => Err(Error::NotDirectory),
        }
    }

    fn ensure_changeable(&self, cx: &Context) -> Result<()> {
        cx.ensure_may_block()?;
        // The client then looks the directory up again, and finds the mount.
        if paths::is_covered(&self.inode) {
            return Err(Error::Stale);
        }
        self.ensure_directory(cx, acl::WRITE | acl::EXECUTE)
    }
}

impl From<Found> for LocalNode {
    fn from((inode, stat): Found) -> Self {
        let attributes = inode.attributes(&stat);
        Self {
            inode,
            attributes,
            granted: Access::default(),
        }
    }
}

const CACHED_FILES_MAX: u64 = 4096;
/// Each broken lease costs a look at all of them.
const WATCHES_MAX: u64 = 4096;
const TIDY_INTERVAL: Duration = Duration::from_millis(100);
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);
