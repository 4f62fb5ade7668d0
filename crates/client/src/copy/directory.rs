//! A directory of the destination, while a copy fills it.

use std::io::ErrorKind;

use tokio::sync::OnceCell;

use super::job::Job;
use super::names::{DestName, DestinationNames};
use super::partial::LeftoverIndex;
use super::permissions::{self, OWNER_BITS, Permissions, SET_GID, SHARED_BITS, ignore_refusal};
use super::side::{Destination, Inode, Source};
use crate::acl::{Acl, Grants};
use crate::mount::SetAttributes;
use crate::{Metadata, Result};

/// A [`Destination`], with the ACL and the names that are read once for all the files copied into
/// it.
pub(super) struct DestDir<D> {
    pub(super) dir: D,
    acl: OnceCell<Acl>,
    names: DestinationNames,
}

impl<D: Destination> DestDir<D> {
    pub(super) fn new(dir: D) -> Self {
        Self {
            dir,
            acl: OnceCell::new(),
            names: DestinationNames::default(),
        }
    }

    /// In a sync, lists the temporary files that earlier syncs left here. The same listing serves
    /// the check for name collisions.
    pub(super) async fn find_leftovers(&self, job: &Job) -> Result<LeftoverIndex<D::Entry>> {
        if !job.is_sync || self.dir.is_new() {
            return Ok(LeftoverIndex::default());
        }
        let mut listed = self.names.listed.lock().await;
        let leftover_index = LeftoverIndex::of(self.dir.as_entry(), |name| listed.insert(name));
        let leftover_index = job.unless_stopped(leftover_index).await;
        leftover_index.unwrap_or_else(|_| Ok(LeftoverIndex::default()))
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
        self.names.check(&self.dir, name, &found).await?;
        Ok(Some(found))
    }

    /// Opens a subdirectory, making it if need be.
    pub(super) async fn open_or_create_dir(&self, job: &Job, name: &DestName) -> Result<Self> {
        let child = self.dir.open_or_create_dir(&name.text).await?;
        if !child.is_new() {
            self.names.check(&self.dir, name, &child.as_entry()).await?;
        }
        Ok(Self::new(child.cross(&job.dest_exports).await?))
    }

    /// What a new file in this directory would be granted by the ACL that it inherits.
    pub(super) async fn inherited(&self) -> Result<Grants> {
        Ok(self.acl().await?.inherited())
    }

    /// Prepares the directory to become the copy of `source`, and returns its final mode. Until
    /// [`Self::finish`] its owner can write in it, and others have at most their final rights.
    pub(super) async fn prepare(&self, job: &Job, source: &Permissions) -> Result<u32> {
        let found = self.dir.initial_metadata();
        let inode = self.inode().await?;
        let mode = if self.dir.has_own_mode() && !job.is_sync {
            permissions::narrow_directory(found, source, self.grants()).await?
        } else {
            // As with cp(1), the directory keeps a set-group-ID bit that it has inherited.
            let set_gid = if job.is_sync { 0 } else { found.mode & SET_GID };
            permissions::derive_from_source(&job.refusals, &inode, found, source, self.grants())
                .await?
                | set_gid
        };
        let interim_mode = found.mode & (mode | !SHARED_BITS) | OWNER_BITS;
        if interim_mode != found.mode {
            // If this is refused, the final mode will be too, and `finish` warns of that.
            ignore_refusal(inode.set(SetAttributes::mode(interim_mode)).await)?;
        }
        Ok(mode)
    }

    /// Gives the directory `mode` and the times of `source`, on stable storage.
    pub(super) async fn finish(&self, job: &Job, mode: u32, source: &Metadata) -> Result<()> {
        let ignored =
            permissions::ignored_mode(self.dir.initial_metadata()).filter(|_| self.dir.is_new());
        permissions::apply(&job.refusals, &self.inode().await?, mode, source, ignored).await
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
