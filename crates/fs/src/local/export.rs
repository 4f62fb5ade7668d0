//! Resolving an id to a pinned file that lies inside the export.
//!
//! Four methods are tried, the cheapest first:
//!
//! 1. The cache. The kernel's path of the file must show it to be inside: a directory's every time,
//!    another file's at short intervals.
//! 2. The index. Opening each name in turn from a directory that is inside needs no other proof.
//! 3. `open_by_handle_at`, given the capability. It proves a deleted file stale at once. But it
//!    also reaches files outside the export, so it too counts only if the path is inside.
//! 4. A [search](super::search).
//!
//! An id therefore resolves to the same file with and without privileges.

use std::collections::HashSet;
use std::io;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use flitfs_runtime::descriptors;
use parking_lot::Mutex;
use rustix::fs::StatxAttributes;
use rustix::io::Errno;

use super::boundary::Boundary;
use super::cache::{CachedInode, InodeCache};
use super::fd;
use super::index::Index;
use super::inode::{FileKey, Found, Inode};
use super::queues::Queues;
use super::search::{Scope, Search, Searches};
use super::state::StateDir;
use super::volume::{self, FsType, Volume};
use crate::{Error, FileId, Name, Result};

pub(super) struct LocalExport {
    pub(super) root: Arc<Inode>,
    pub(super) boundary: Boundary,
    pub(super) cache: InodeCache,
    pub(super) index: Arc<Index>,
    pub(super) searches: Searches,
    pub(super) queues: Queues,
    opens_by_handle: bool,
    private_mounts: PrivateMounts,
    /// The digests of the mount points that have been logged as not served.
    refused_mounts: Mutex<HashSet<u64>>,
}

/// What becomes of the FUSE mounts inside an export that the kernel lets only their owner into:
/// those without `allow_other`, as sshfs and gocryptfs make by default.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum PrivateMounts {
    /// Clients are denied access, as this machine's other users are.
    Refuse,
    /// They are served like any other mount, if the server is their owner.
    Serve,
}

/// The progress of one attempt to follow the index.
struct IndexLookup {
    scope: Scope,
    /// Whether to skip scanning the directory that last held the file.
    skips_siblings: bool,
    /// The keys visited so far. Outdated entries of the index may form a loop.
    tried: HashSet<FileKey>,
    /// The first directory that lay beyond [`LOOKUP_DEPTH_MAX`].
    too_deep: Option<FileKey>,
    met_locked_directory: bool,
}

impl LocalExport {
    pub(super) fn new(
        root: Inode,
        state: &StateDir,
        private_mounts: PrivateMounts,
    ) -> io::Result<Self> {
        let boundary = Boundary::new(&root, state)?;
        if boundary.is_hidden(&fd::stat(&root)?) {
            return Err(io::Error::other("it holds the server's own state or key"));
        }
        if root.volume.kind == FsType::Unservable {
            return Err(io::Error::other("procfs and autofs cannot be served"));
        }
        // The state directory's descriptors are counted here too.
        let held = root.descriptors() + boundary.descriptors() + STATE_DESCRIPTORS;
        _ = root.reservation().set(descriptors().charge(held));
        Ok(Self {
            boundary,
            cache: InodeCache::new(),
            index: Arc::new(Index::new(state.index())?),
            searches: Searches::default(),
            queues: Queues::default(),
            opens_by_handle: root.volume.open(&root.id).is_ok(),
            private_mounts,
            refused_mounts: Mutex::default(),
            root: Arc::new(root),
        })
    }

    pub(super) fn resolve(&self, id: &FileId) -> Result<Found> {
        self.resolve_known(id)?.map_or_else(|| self.search(id), Ok)
    }

    /// Tries the methods that take only a few system calls: the cache, the index and the kernel
    /// handle.
    pub(super) fn resolve_known(&self, id: &FileId) -> Result<Option<Found>> {
        let key = FileKey::of(id);
        let is_it = |found: &Found| found.0.id == *id;
        if let Some(found) = self.cached(key)?.filter(is_it) {
            return Ok(Some(found));
        }
        let mut lookup = IndexLookup::new(self.scope_of(id));
        lookup.skips_siblings = true;
        match self.by_index(key, &mut lookup)?.filter(is_it) {
            None => self.by_handle(id),
            found => Ok(found),
        }
    }

    /// Tries the slow methods: a scan of the file's last directory, and then a walk of the export.
    pub(super) fn search(&self, id: &FileId) -> Result<Found> {
        let mut lookup = IndexLookup::new(self.scope_of(id));
        let search = self.searches.of(lookup.scope);
        lookup.skips_siblings = search.prefers_walk(id);
        if let Some(found) = self.by_index_in_stages(FileKey::of(id), &mut lookup)?
            && found.0.id == *id
        {
            return Ok(found);
        }
        let inode = match search.find(id) {
            // The file may still be in the directory that the server cannot search.
            Err(Error::Stale) if lookup.met_locked_directory => return Err(Error::AccessDenied),
            inode => inode?,
        };
        // A walk continues into a directory that is moved out of the export while it is being read.
        if self.boundary.contains(&self.root, &*inode) == Some(false) {
            return Err(Error::TryLater);
        }
        let stat = fd::stat(&*inode)?;
        Ok((self.cache.insert(inode), stat))
    }

    /// Finds a file by the index alone.
    pub(super) fn find_known(&self, id: &FileId) -> Option<Arc<Inode>> {
        let mut lookup = IndexLookup::new(self.scope_of(id));
        let (inode, _) = self.locate(FileKey::of(id), &mut lookup).ok()??;
        (inode.id == *id).then_some(inode)
    }

    /// The directories and names that the index has for `file`, leaving out those that are no
    /// longer valid.
    pub(super) fn known_names(&self, file: &Inode) -> Result<Vec<(Arc<Inode>, Vec<u8>)>> {
        let mut names = Vec::new();
        let scope = self.scope_of(&file.id);
        for indexed in self.index.names(file.key) {
            let mut lookup = IndexLookup::new(scope);
            let (Ok(name), Some((dir, _))) = (
                Name::new(&indexed.name),
                self.locate(indexed.dir, &mut lookup)?,
            ) else {
                continue;
            };
            match self.open_child(&dir, name, scope) {
                Ok((child, _)) if child.id == file.id => names.push((dir, indexed.name)),
                Err(Error::TryLater) => return Err(Error::TryLater),
                _ => {}
            }
        }
        Ok(names)
    }

    /// Finds `name` in `dir`, and makes sure that its id will resolve.
    pub(super) fn lookup(&self, dir: &Inode, name: Name, scope: Scope) -> Result<Found> {
        self.index.throttle();
        let (child, stat) = self.open_child(dir, name, scope)?;
        self.saw(&child, dir, name);
        Ok((self.cache.insert(child), stat))
    }

    pub(super) fn parent(&self, dir: &Inode) -> Result<Found> {
        if dir.id == self.root.id {
            return self.resolve(&dir.id);
        }
        // `dir` may have left the export since it was resolved.
        let (parent, stat) = self.open_parent(dir)?;
        if !self.surely_contains(&*parent) {
            return self.resolve(&parent.id);
        }
        self.search_for(&parent.id).saw(&parent);
        Ok((self.cache.insert(parent), stat))
    }

    /// Records that `file` is called `name` in `dir`.
    pub(super) fn saw(&self, file: &Arc<Inode>, dir: &Inode, name: Name) {
        self.index.update(file.key, dir.key, name, true);
        self.search_for(&file.id).saw(file);
    }

    /// The search that would look for `id`.
    pub(super) fn search_for(&self, id: &FileId) -> &Search {
        self.searches.of(self.scope_of(id))
    }

    /// How far a search for `id` must go. A file of the root's own volume is reached without
    /// crossing a mount.
    pub(super) fn scope_of(&self, id: &FileId) -> Scope {
        if volume::id_in(id) == Some(self.root.volume.id) {
            Scope::SameMount
        } else {
            Scope::AllMounts
        }
    }

    /// Pins `name` in `dir`, unless it is one of the things that clients may not reach.
    /// A mount that is out of `scope` gives [`Error::CrossDevice`].
    pub(super) fn open_child(&self, dir: &Inode, name: Name, scope: Scope) -> Result<Found> {
        if self.boundary.is_reserved(dir, name) {
            return Err(Error::AccessDenied);
        }
        let pinned = match scope {
            Scope::SameMount => fd::pin_in_mount(dir, name.as_bytes())?,
            Scope::AllMounts => fd::pin(dir, name.as_bytes())?,
        };
        self.admit(pinned, dir, name)
    }

    /// Identifies a file that was pinned as `name` in `dir`.
    pub(super) fn admit(&self, pinned: OwnedFd, dir: &Inode, name: Name) -> Result<Found> {
        let stat = fd::stat(&pinned)?;
        if self.boundary.is_hidden(&stat) {
            return Err(Error::AccessDenied);
        }
        let volume = &dir.volume;
        let volume = volume.below(pinned.as_fd(), &stat, &dir.id, name.as_bytes())?;
        let is_trigger = stat.stx_attributes.contains(StatxAttributes::AUTOMOUNT);
        if is_trigger || volume.kind == FsType::Unservable {
            return Err(self.refuse(&volume, name, "is procfs or an automount point"));
        }
        if volume.is_private
            && self.private_mounts == PrivateMounts::Refuse
            && !volume.is_same_device(&self.root.volume)
        {
            return Err(self.refuse(
                &volume,
                name,
                "is a FUSE mount that is private to its owner",
            ));
        }
        if volume.id != dir.volume.id {
            self.queues.add(&volume);
        }
        Ok((Arc::new(Inode::new(pinned, &stat, volume)?), stat))
    }

    /// Logs why a mount is not served, once for each mount point.
    fn refuse(&self, volume: &Volume, name: Name, why: &str) -> Error {
        let mut refused = self.refused_mounts.lock();
        if refused.len() < MOUNT_WARNINGS_MAX && refused.insert(volume.mount_point_digest()) {
            tracing::warn!("{name:?} {why}, and is not served");
        }
        Error::AccessDenied
    }

    /// Pins the parent of `dir`, which may be outside the export.
    pub(super) fn open_parent(&self, dir: &Inode) -> Result<Found> {
        let pinned = fd::pin(dir, b"..")?;
        let stat = fd::stat(&pinned)?;
        let volume = dir.volume.above(pinned.as_fd(), &stat)?;
        Ok((Arc::new(Inode::new(pinned, &stat, volume)?), stat))
    }

    fn surely_contains(&self, file: impl AsFd) -> bool {
        self.boundary.contains(&self.root, file) == Some(true)
    }

    /// The file that has `key`, if it is pinned, and when it was last seen to be in the export.
    pub(super) fn pinned(&self, key: FileKey) -> Option<(Arc<Inode>, Option<Instant>)> {
        if key == self.root.key {
            return Some((self.root.clone(), None));
        }
        let CachedInode { inode, verified } = self.cache.get(key)?;
        Some((inode, Some(verified)))
    }

    fn cached(&self, key: FileKey) -> Result<Option<Found>> {
        let Some((inode, verified)) = self.pinned(key) else {
            return Ok(None);
        };
        let stat = fd::stat(&*inode)?;
        let is_inside = self.verify(&inode, stat.stx_nlink, verified)?;
        Ok(is_inside.then_some((inode, stat)))
    }

    /// Checks that a [pinned](Self::pinned) file still exists, and returns whether it is known to
    /// be still in the export.
    pub(super) fn verify(
        &self,
        inode: &Inode,
        links: u32,
        verified: Option<Instant>,
    ) -> Result<bool> {
        let key = inode.key;
        if inode.counts_links && links == 0 {
            self.cache.remove(key);
            self.search_for(&inode.id).deleted(key);
            return Err(Error::Stale);
        }
        if let Some(verified) = verified {
            let is_due = verified.elapsed() > VERIFY_INTERVAL;
            let must_verify = is_due || inode.is_directory() || !inode.counts_links;
            if must_verify && !self.surely_contains(inode) {
                self.cache.remove(key);
                return Ok(false);
            }
            if is_due {
                self.cache.renew(key);
            }
        }
        Ok(true)
    }

    fn by_handle(&self, id: &FileId) -> Result<Option<Found>> {
        if !self.opens_by_handle {
            return Ok(None);
        }
        let pinned = match self.root.volume.open(id) {
            Ok(pinned) => pinned,
            Err(Errno::STALE) => return Err(Error::Stale),
            Err(_) => return Ok(None),
        };
        let stat = fd::stat(&pinned)?;
        if stat.stx_nlink == 0 || self.boundary.is_hidden(&stat) {
            return Err(Error::Stale);
        }
        if !self.surely_contains(&pinned) {
            return Ok(None);
        }
        let inode = Inode::new(pinned, &stat, self.root.volume.clone())?;
        Ok((inode.id == *id).then(|| (self.cache.insert(Arc::new(inode)), stat)))
    }

    fn locate(&self, key: FileKey, lookup: &mut IndexLookup) -> Result<Option<Found>> {
        match self.cached(key) {
            Ok(None) => self.by_index(key, lookup),
            // The files of a deleted directory may have been moved elsewhere, so they are not
            // stale.
            Err(Error::Stale) => Ok(None),
            found => found,
        }
    }

    /// Follows the index to a file at any depth. If one lookup reaches [`LOOKUP_DEPTH_MAX`] before
    /// it finds a cached directory, the ancestor at which it stopped is resolved first. That puts
    /// the ancestor in the cache, where the next lookup finds it.
    fn by_index_in_stages(&self, key: FileKey, lookup: &mut IndexLookup) -> Result<Option<Found>> {
        let mut ancestors = Vec::new();
        for _ in 0..STAGES_MAX {
            lookup.tried.clear();
            let found = self.by_index(ancestors.last().copied().unwrap_or(key), lookup)?;
            match (found, lookup.too_deep.take()) {
                (Some(_), _) if !ancestors.is_empty() => _ = ancestors.pop(),
                (None, Some(too_deep)) => ancestors.push(too_deep),
                (found, _) => return Ok(found),
            }
        }
        Ok(None)
    }

    fn by_index(&self, key: FileKey, lookup: &mut IndexLookup) -> Result<Option<Found>> {
        if lookup.tried.len() >= LOOKUP_DEPTH_MAX {
            lookup.too_deep.get_or_insert(key);
            return Ok(None);
        }
        if !lookup.tried.insert(key) {
            return Ok(None);
        }
        let mut former_dirs = Vec::new();
        for indexed in self.index.names(key) {
            let (Ok(name), Some((dir, _))) =
                (Name::new(&indexed.name), self.locate(indexed.dir, lookup)?)
            else {
                continue;
            };
            match self.open_child(&dir, name, lookup.scope) {
                Ok((child, stat)) if child.key == key => {
                    return Ok(Some((self.cache.insert(child), stat)));
                }
                Err(Error::TryLater) => return Err(Error::TryLater),
                Err(Error::AccessDenied) => lookup.met_locked_directory = true,
                _ => former_dirs.push(dir),
            }
        }
        if lookup.skips_siblings || self.searches.of(lookup.scope).is_known_gone(key) {
            return Ok(None);
        }
        Ok(former_dirs.iter().find_map(|dir| self.renamed_in(dir, key)))
    }

    /// Scans `dir` for the file with `key`. Most renames stay in their directory, so this often
    /// saves a walk. Every entry goes into the index, or renaming all files of a directory would
    /// cost a scan for each.
    fn renamed_in(&self, dir: &Inode, key: FileKey) -> Option<Found> {
        self.index.throttle();
        let mut budget = SIBLINGS_MAX;
        let mut found = None;
        _ = fd::scan(dir, 0, |name, _| {
            if let Ok((child, stat)) = self.open_child(dir, name, Scope::SameMount) {
                self.saw(&child, dir, name);
                if child.key == key {
                    found = Some((self.cache.insert(child), stat));
                }
            }
            budget -= 1;
            match budget {
                0 => ControlFlow::Break(()),
                _ => ControlFlow::Continue(()),
            }
        });
        found
    }
}

impl IndexLookup {
    fn new(scope: Scope) -> Self {
        Self {
            scope,
            skips_siblings: false,
            tried: HashSet::new(),
            too_deep: None,
            met_locked_directory: false,
        }
    }
}

/// How long a file in use may be served after it was moved out of the export.
const VERIFY_INTERVAL: Duration = Duration::from_millis(10);

/// How many directories one attempt to follow the index may pass, which bounds its recursion.
const LOOKUP_DEPTH_MAX: usize = 96;
/// Enough stages to go up and back down the 2048 levels that a path of `PATH_MAX` can have.
const STAGES_MAX: usize = 48;

/// One each for the state directory and the index, and two for the undo file.
const STATE_DESCRIPTORS: usize = 4;
const SIBLINGS_MAX: usize = 1024;
const MOUNT_WARNINGS_MAX: usize = 256;
