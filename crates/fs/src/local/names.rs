//! Finding, adding, moving and removing the names of files that exist.

use rustix::fs::AtFlags;
use rustix::io::Errno;

use super::inode::{Found, Inode};
use super::job::JobContext;
use super::node::LocalNode;
use super::pending_flush::{PendingFlush, SMALL_FILE_BYTES_MAX};
use super::search::Scope;
use super::{acl, fd, paths};
use crate::{Entry, Error, FileType, Name, Result};

impl JobContext<'_> {
    /// Finds `name`, unless it is a mount point: that gives [`Error::CrossDevice`].
    pub(super) fn lookup(&self, dir: &LocalNode, name: Name) -> Result<Entry> {
        let (inode, stat) = self.find_child(dir, name)?;
        Ok(inode.entry(&stat))
    }

    /// Like [`Self::lookup`], but returns the pinned file.
    pub(super) fn find_child(&self, dir: &LocalNode, name: Name) -> Result<Found> {
        self.ensure_directory(dir, acl::EXECUTE)?;
        self.ensure_kernel_allows_lookup(dir, name)?;
        self.pin_child(dir, name, Scope::SameMount)
    }

    /// Finds `name` for a caller who is known to be allowed to.
    pub(super) fn pin_child(&self, dir: &LocalNode, name: Name, scope: Scope) -> Result<Found> {
        let lookup = || self.export.lookup(&dir.inode, name, scope);
        self.owner_override.with_real_mode(lookup)
    }

    pub(super) fn parent(&self, dir: &LocalNode) -> Result<Entry> {
        self.ensure_directory(dir, 0)?;
        let (inode, stat) = self.export.parent(&dir.inode)?;
        Ok(inode.entry(&stat))
    }

    pub(super) fn read_link(&self, link: &LocalNode) -> Result<Vec<u8>> {
        if link.inode.file_type != FileType::Symlink {
            return Err(Error::Invalid);
        }
        Ok(rustix::fs::readlinkat(&*link.inode, c"", Vec::new())?.into_bytes())
    }

    pub(super) fn add_name(&self, file: &LocalNode, dir: &LocalNode, name: Name) -> Result<()> {
        self.ensure_changeable(dir)?;
        if self.export.boundary.is_reserved(&dir.inode, name) {
            return Err(Error::AccessDenied);
        }
        let flush = PendingFlush::directory(&dir.inode)?;
        {
            let _caller = self.act_as_caller()?;
            fd::link(&*file.inode, &*dir.inode, name)?;
        }
        self.export.saw(&file.inode, &dir.inode, name);
        self.flush_later(flush);
        Ok(())
    }

    /// Removes a name. `flags` are those of `unlinkat`.
    pub(super) fn remove_name(&self, dir: &LocalNode, name: Name, flags: AtFlags) -> Result<()> {
        self.ensure_changeable(dir)?;
        let dir = &dir.inode;
        let file = self.movable(dir, name)?;
        let flush = PendingFlush::directory(dir)?;
        {
            let _caller = self.act_as_caller()?;
            rustix::fs::unlinkat(dir, name.as_bytes(), flags)?;
        }
        self.lost_name(file, dir, name);
        self.flush_later(flush);
        Ok(())
    }

    pub(super) fn move_name(
        &self,
        (from_dir, from): (&LocalNode, Name),
        (to_dir, to): (&LocalNode, Name),
    ) -> Result<()> {
        self.ensure_changeable(from_dir)?;
        if from_dir.inode.id != to_dir.inode.id {
            self.ensure_changeable(to_dir)?;
        }
        let from_dir = &from_dir.inode;
        let to_dir = &to_dir.inode;
        let (file, _) = self.movable(from_dir, from)?;
        let replaced = match self.movable(to_dir, to) {
            Err(Error::NotFound) => None,
            replaced => Some(replaced?),
        };
        let mut flushes = vec![PendingFlush::directory(to_dir)?];
        if from_dir.id != to_dir.id {
            flushes.push(PendingFlush::directory(from_dir)?);
        }
        {
            let _caller = self.act_as_caller()?;
            match rustix::fs::renameat(from_dir, from.as_bytes(), to_dir, to.as_bytes()) {
                // POSIX allows either error for a full directory, and XFS picks this one.
                Err(Errno::EXIST) => return Err(Error::NotEmpty),
                renamed => renamed?,
            }
        }
        self.export.saw(&file, to_dir, to);
        // Renaming one hard link to another does nothing.
        if replaced.as_ref().is_none_or(|(it, _)| it.id != file.id) {
            let index = &self.export.index;
            index.update(file.key, from_dir.key, from, false);
            if let Some(replaced) = replaced {
                self.lost_name(replaced, to_dir, to);
            }
        }
        flushes.into_iter().for_each(|it| self.flush_later(it));
        Ok(())
    }

    pub(super) fn ensure_directory(&self, dir: &LocalNode, wanted: u32) -> Result<()> {
        if !dir.inode.is_directory() {
            return Err(Error::NotDirectory);
        }
        self.ensure_acl(dir, wanted)
    }

    pub(super) fn ensure_changeable(&self, dir: &LocalNode) -> Result<()> {
        // A mount has covered the directory. `Stale` makes the client look it up again and find the
        // mount.
        if paths::is_covered(&dir.inode) {
            return Err(Error::Stale);
        }
        self.ensure_directory(dir, acl::WRITE | acl::EXECUTE)
    }

    /// Pins the file that is about to lose its name. Fails if the path to the state directory leads
    /// through it.
    fn movable(&self, dir: &Inode, name: Name) -> Result<Found> {
        let (file, stat) = match self.export.open_child(dir, name, Scope::SameMount) {
            // Linux refuses to move or remove a mount point.
            Err(Error::CrossDevice) => return Err(Errno::BUSY.into()),
            found => found?,
        };
        if self.export.boundary.is_immovable(&stat) {
            Err(Error::AccessDenied)
        } else {
            Ok((file, stat))
        }
    }

    /// Updates the index and the caches after `name` was removed from `dir`.
    pub(super) fn lost_name(&self, (file, before): Found, dir: &Inode, name: Name) {
        self.export.index.update(file.key, dir.key, name, false);
        self.export.cache.remove(file.key);
        let is_deleted = if file.counts_links {
            fd::stat(&*file).is_ok_and(|after| after.stx_nlink == 0)
        } else {
            file.is_directory() || before.stx_nlink == 1
        };
        if is_deleted {
            self.export.search_for(&file.id).deleted(file.key);
            self.durability.forget(&file.id);
        }
        if before.stx_size > SMALL_FILE_BYTES_MAX {
            self.close_later(file);
        }
    }
}
