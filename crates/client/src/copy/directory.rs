//! A directory of the destination, while a copy fills it.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use tokio::sync::OnceCell;
use tracing::debug;

use super::archive::{self, Present};
use super::job::Job;
use super::names::{DestName, DestinationNames, NameSet};
use super::partial::LeftoverIndex;
use super::permissions::{self, OWNER_BITS, Permissions, SET_GID, SHARED_BITS, ignore_refusal};
use super::progress::ChangeKind;
use super::recorder::Recorder;
use super::side::{Destination, Inode, NEW_DIRECTORY_MODE, Source};
use crate::acl::{Acl, Grants};
use crate::mount::SetAttributes;
use crate::path::DEPTH_MAX;
use crate::{Cause, Metadata, NestedExports, Result};

/// A [`Destination`], with the ACL and the names that are read once for all the files copied into
/// it.
pub(super) struct DestDir<D> {
    pub(super) dir: D,
    /// Its path below the top of the copy.
    pub(super) path: PathBuf,
    acl: OnceCell<Acl>,
    names: DestinationNames,
    /// Whether an entry has been made, replaced, changed or removed.
    has_changed: AtomicBool,
    has_found_unlisted_name: AtomicBool,
}

/// What a sync found in a directory before it copied anything there.
pub(super) struct DestListing<E> {
    pub(super) leftovers: LeftoverIndex<E>,
    /// The group and ctime of each regular file, by a hash of its name, size, time and mode.
    files: HashMap<u64, (u32, SystemTime)>,
    hasher: RandomState,
    /// If the sync deletes, the names that the source has not shown yet.
    pub(super) extraneous: NameSet,
}

/// A directory's attributes while it is being filled, and afterwards.
pub(super) struct Prepared {
    pub(super) mode: u32,
    interim_mode: u32,
    /// Whether the directory had the right attributes from the start.
    pub(super) was_right: bool,
}

impl<D: Destination> DestDir<D> {
    pub(super) fn new(dir: D, path: PathBuf) -> Self {
        Self {
            dir,
            path,
            acl: OnceCell::new(),
            names: DestinationNames::default(),
            has_changed: AtomicBool::new(false),
            has_found_unlisted_name: AtomicBool::new(false),
        }
    }

    /// The subdirectory `dir`, which has this name here.
    pub(super) fn child(&self, dir: D, name: &OsStr) -> Result<Self> {
        if self.path.iter().count() == DEPTH_MAX {
            return Err(dir.as_entry().error(Cause::TooDeep));
        }
        Ok(Self::new(dir, self.path.join(name)))
    }

    /// Whether its mode, when it was opened, kept even its owner from listing it.
    pub(super) fn was_unlistable(&self) -> bool {
        const READ_AND_SEARCH: u32 = 0o500;
        self.dir.initial_metadata().mode & READ_AND_SEARCH != READ_AND_SEARCH
    }

    /// In a sync, lists the directory. The same listing serves the check for name collisions. A
    /// directory that cannot be listed, such as a drop box, counts as empty.
    pub(super) async fn list(&self, job: &Job) -> Result<DestListing<D::Entry>> {
        let mut found = DestListing {
            leftovers: LeftoverIndex::default(),
            files: HashMap::new(),
            hasher: RandomState::new(),
            extraneous: NameSet::default(),
        };
        if job.rules.is_sync && !self.dir.is_new() {
            let listed = job.unless_stopped(self.list_into(job, &mut found)).await;
            listed.unwrap_or(Ok(()))?;
        }
        Ok(found)
    }

    async fn list_into(&self, job: &Job, found: &mut DestListing<D::Entry>) -> Result<()> {
        let failed = |error: crate::Error| {
            if error.cause().is_lasting() {
                return Err(error);
            } else if job.rules.delete && error.kind() != ErrorKind::NotFound {
                job.record(Err(error));
            } else {
                debug!("while listing the destination: {error}");
            }
            Ok(())
        };
        let mut listed = self.names.listed.lock().await;
        let mut listing = match self.dir.as_entry().list().await {
            Ok(listing) => listing,
            Err(error) => return failed(error),
        };
        while let Some(entry) = D::Entry::next(&mut listing).await {
            let entry = match entry {
                Ok(entry) => entry,
                Err(error) => {
                    failed(error)?;
                    continue;
                }
            };
            listed.insert(entry.name());
            let file = entry.metadata();
            if file.is_file() {
                let key = found.key(entry.name(), file);
                found.files.insert(key, (file.gid, file.changed));
            }
            if !job.rules.is_dry_run {
                found.leftovers.add(entry);
            }
        }
        if job.rules.delete {
            found.extraneous = listed.clone();
        }
        Ok(())
    }

    /// The file that has this name, if there is one.
    pub(super) async fn find(&self, name: &DestName) -> Result<Option<D::Entry>> {
        if self.dir.is_new() && !name.follows_variant {
            return Ok(None);
        }
        let found = match self.dir.look_up(&name.text).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            found => found?,
        };
        if !self.names.listed.lock().await.has_variant(&name.text) && !name.follows_variant {
            self.has_found_unlisted_name.store(true, Ordering::Relaxed);
        }
        self.names.check(&self.dir, name, &found).await?;
        Ok(Some(found))
    }

    /// Whether a lookup has found a name of which the listing had not even a variant. The
    /// destination may then fold names in some way of its own, as FAT does with its short names.
    pub(super) fn has_found_unlisted_name(&self) -> bool {
        self.has_found_unlisted_name.load(Ordering::Relaxed)
    }

    /// Opens the subdirectory `name`, which is `existing` or else is made as the copy of `source`.
    pub(super) async fn open_or_create_dir(
        &self,
        job: &Job,
        exports: &NestedExports,
        name: &DestName,
        existing: Option<&D::Entry>,
        source: &Permissions,
    ) -> Result<D> {
        if let Some(existing) = existing {
            return self.dir.open_dir(existing).await?.cross(exports).await;
        }
        let own = self.dir.initial_metadata();
        let mut mode = NEW_DIRECTORY_MODE;
        // A chmod by a user outside the group would clear the set-group-ID bit that the new
        // directory inherits. So it starts with the mode that it is likely to end with.
        if own.mode & SET_GID != 0 && !job.rules.is_sync && !job.rules.archive {
            let grants = self.acl().await?.inherited_by_directory();
            mode |= source.mode_under(own.gid, &grants.in_group(own.gid));
        }
        let child = self.dir.create_dir(&name.text, mode).await?;
        if !child.is_new() {
            self.names.check(&self.dir, name, &child.as_entry()).await?;
        }
        self.has_changed.store(true, Ordering::Relaxed);
        child.cross(exports).await
    }

    /// Reports a change to the entry `name`.
    pub(super) async fn itemize(&self, job: &Job, kind: ChangeKind, name: &OsStr, is_dir: bool) {
        self.has_changed.store(true, Ordering::Relaxed);
        job.itemize(kind, || self.path.join(name), is_dir).await;
    }

    /// What a new file in this directory would be granted by the ACL that it inherits.
    pub(super) async fn inherited(&self) -> Result<Grants> {
        Ok(self.acl().await?.inherited())
    }

    /// See [`Acl::inherited_bits`].
    pub(super) async fn inherited_bits(&self) -> Result<Option<u32>> {
        Ok(self.acl().await?.inherited_bits())
    }

    /// Prepares the directory to become the copy of `source`. Until [`Self::finish`] its owner can
    /// write in it, and others have at most their final rights.
    pub(super) async fn prepare(
        &self,
        job: &Job,
        source: &impl Source,
        permissions: &Permissions,
    ) -> Result<Prepared> {
        let rules = &job.rules;
        let found = self.dir.initial_metadata();
        let inode = Recorder::new(self.inode().await?, found, rules.is_dry_run);
        let grants = self.grants();
        let mode = if rules.archive {
            archive::apply(job, source, permissions, &inode, Present::Anything, grants).await?
        } else if self.dir.has_own_mode() && !rules.is_sync {
            permissions::narrow_directory(found, permissions, grants).await?
        } else {
            let refusals = &job.refusals;
            let mode =
                permissions::derive_from_source(refusals, &inode, found, permissions, grants);
            let mode = mode.await?;
            if rules.is_sync {
                mode
            } else {
                permissions::with_inherited_set_gid(mode, &inode.now())
            }
        };
        let now = inode.now();
        let was_right = !self.dir.is_new()
            && !inode.has_changed()
            && mode == found.mode
            && self.has_time_of(job, source.metadata()).await?;
        let interim_mode = now.mode & (mode | !SHARED_BITS) | OWNER_BITS;
        if interim_mode != now.mode {
            // If this is refused, the final mode will be too, and `finish` warns of that.
            ignore_refusal(inode.set(SetAttributes::mode(interim_mode)).await)?;
        }
        Ok(Prepared {
            mode,
            interim_mode: inode.now().mode,
            was_right,
        })
    }

    /// Sets the final mode early, but for the owner's bits.
    pub(super) async fn open_up(&self, prepared: &mut Prepared) -> Result<()> {
        let mode = prepared.mode | OWNER_BITS;
        if mode != prepared.interim_mode {
            let inode = Recorder::new(self.inode().await?, self.dir.initial_metadata(), false);
            ignore_refusal(inode.set(SetAttributes::mode(mode)).await)?;
            prepared.interim_mode = inode.now().mode;
        }
        Ok(())
    }

    /// Gives the directory its final mode and the times of `source`, on stable storage.
    pub(super) async fn finish(
        &self,
        job: &Job,
        prepared: &Prepared,
        source: &Metadata,
    ) -> Result<()> {
        if job.rules.is_dry_run {
            return Ok(());
        }
        let found = self.dir.initial_metadata();
        let inode = self.inode().await?;
        if prepared.was_right
            && prepared.interim_mode == prepared.mode
            && !self.has_changed.load(Ordering::Relaxed)
            && inode.stat().await?.version() == found.version()
        {
            return Ok(());
        }
        let refusals = &job.refusals;
        if prepared.interim_mode == prepared.mode {
            return permissions::apply_times(refusals, &inode, source).await;
        }
        let is_made_private = self.dir.is_new() && found.mode & SET_GID == 0;
        let ignored = permissions::ignored_mode(found).filter(|_| is_made_private);
        permissions::apply(refusals, &inode, prepared.mode, source, ignored).await
    }

    /// Whether the directory had the modification time of `source` when it was opened.
    pub(super) async fn has_time_of(&self, job: &Job, source: &Metadata) -> Result<bool> {
        let found = self.dir.initial_metadata();
        Ok(job
            .rounding
            .compare(&self.dir, found, source)
            .await?
            .is_eq())
    }

    /// Whether the directory has the mode that a sync of `source` would give it, ignoring the
    /// owner's bits.
    pub(super) async fn has_mode_of(&self, source: &impl Source) -> Result<bool> {
        let found = self.dir.initial_metadata();
        let matches = |mode: u32| mode | OWNER_BITS == found.mode | OWNER_BITS;
        if matches(source.metadata().mode) {
            return Ok(true);
        }
        let grants = self.grants().await?.in_group(found.gid);
        Ok(matches(
            Permissions::of(source)
                .await?
                .mode_under(found.gid, &grants),
        ))
    }

    /// Sets the directory's attributes. A refusal, as for another user's directory, is ignored.
    pub(super) async fn set_if_ours(&self, settings: SetAttributes) -> Result<()> {
        ignore_refusal(async { self.inode().await?.set(settings).await }.await)
    }

    async fn inode(&self) -> Result<D::Inode> {
        self.dir.inode(&self.dir.as_entry()).await
    }

    async fn grants(&self) -> Result<Grants> {
        Ok(self.acl().await?.grants())
    }

    async fn acl(&self) -> Result<&Acl> {
        let read = || async { self.dir.as_entry().acl().await };
        self.acl.get_or_try_init(read).await
    }
}

impl<E> DestListing<E> {
    /// Frees all but the names to delete.
    pub(super) fn into_extraneous(self) -> NameSet {
        self.extraneous
    }

    /// The group and ctime of the file `name`, if it has the size, time and mode of `source`.
    pub(super) fn find_like(&self, name: &OsStr, source: &Metadata) -> Option<(u32, SystemTime)> {
        if self.files.is_empty() || !source.is_file() {
            return None;
        }
        self.files.get(&self.key(name, source)).copied()
    }

    fn key(&self, name: &OsStr, file: &Metadata) -> u64 {
        self.hasher
            .hash_one((name, file.size, file.modified, file.mode))
    }
}
