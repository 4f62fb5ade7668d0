//! Adding, moving and removing the names of files that exist.

use rustix::fs::AtFlags;
use rustix::io::Errno;

use super::boundary::Boundary;
use super::export::Found;
use super::inode::Inode;
use super::{LocalFs, LocalNode, fd};
use crate::{Context, Error, Name, Result};

impl LocalFs {
    pub(super) fn add_name(
        &self,
        cx: &Context,
        file: &LocalNode,
        dir: &LocalNode,
        name: Name,
    ) -> Result<()> {
        dir.ensure_changeable(cx)?;
        if Boundary::is_reserved(name) {
            return Err(Error::AccessDenied);
        }
        {
            let _caller = self.credentials.act_as(cx)?;
            fd::link(&*file.inode, &*dir.inode, name)?;
        }
        self.export.saw(&file.inode, &dir.inode, name);
        self.export.index.flush_if_short();
        self.durability.flush(&dir.inode)
    }

    /// `flags` are those of `unlinkat`.
    pub(super) fn remove_name(
        &self,
        cx: &Context,
        dir: &LocalNode,
        name: Name,
        flags: AtFlags,
    ) -> Result<()> {
        dir.ensure_changeable(cx)?;
        let dir = &*dir.inode;
        let file = self.movable(dir, name)?;
        {
            let _caller = self.credentials.act_as(cx)?;
            rustix::fs::unlinkat(dir, name.as_bytes(), flags)?;
        }
        self.lost_name(file, dir, name);
        self.durability.flush(dir)
    }

    pub(super) fn move_name(
        &self,
        cx: &Context,
        (from_dir, from): (&LocalNode, Name),
        (to_dir, to): (&LocalNode, Name),
    ) -> Result<()> {
        from_dir.ensure_changeable(cx)?;
        to_dir.ensure_changeable(cx)?;
        let (from_dir, to_dir) = (&*from_dir.inode, &*to_dir.inode);
        let (file, _) = self.movable(from_dir, from)?;
        let replaced = match self.movable(to_dir, to) {
            Err(Error::NotFound) => None,
            replaced => Some(replaced?),
        };
        {
            let _caller = self.credentials.act_as(cx)?;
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
        self.export.index.flush_if_short();
        self.durability.flush(to_dir)?;
        if from_dir.id != to_dir.id {
            self.durability.flush(from_dir)?;
        }
        Ok(())
    }

    /// Pins what is about to lose its name, unless the state directory would be lost with it.
    fn movable(&self, dir: &Inode, name: Name) -> Result<Found> {
        let (file, stat) = self.export.open_child(dir, name, true)?;
        match self.export.boundary.is_fixed(&stat) {
            true => Err(Error::AccessDenied),
            false => Ok((file, stat)),
        }
    }

    fn lost_name(&self, (file, before): Found, dir: &Inode, name: Name) {
        self.export.index.update(file.key, dir.key, name, false);
        self.export.cache.remove(file.key);
        let is_deleted = match file.counts_links {
            true => fd::stat(&*file).is_ok_and(|after| after.stx_nlink == 0),
            false => file.is_directory() || before.stx_nlink == 1,
        };
        if is_deleted {
            self.export.search.deleted(file.key);
            self.durability.forget(&file.id);
        }
    }
}
