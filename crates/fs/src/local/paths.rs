//! Where a pinned file is now: its paths in the export, and whether a mount has covered it.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, StatxFlags};
use rustix::io::Errno;

use super::inode::Inode;
use super::mountinfo::MountInfo;
use super::{LocalFs, LocalNode, fd};
use crate::{Context, Result};

impl LocalFs {
    /// The canonical path that the top directory has now. A mount may [cover](Self::is_in_place) it.
    pub fn path(&self) -> io::Result<PathBuf> {
        Ok(kernel_path(&self.export.root)?)
    }

    /// Whether [`Self::path`] leads to the top directory. It does not once that is deleted,
    /// unmounted, or covered by a mount.
    pub fn is_in_place(&self) -> bool {
        let root = &self.export.root;
        !is_covered(root) && self.path().is_ok_and(|path| !is_deleted(&path, root))
    }

    /// Whether `path` is in a FUSE mount that the kernel keeps private to its owner.
    pub fn is_in_private_mount(path: &Path) -> io::Result<bool> {
        let mount = MountInfo::find(mount_id(CWD, path)?)?;
        Ok(mount.is_some_and(|mount| mount.is_private()))
    }

    pub(super) fn known_paths(&self, cx: &Context, node: &LocalNode) -> Result<Vec<PathBuf>> {
        let top = kernel_path(&self.export.root)?;
        let relative = |inode| self.path_below(&top, inode, cx.may_block);
        // The kernel knows only the name by which the file was pinned.
        let mut paths = Vec::from_iter(relative(node.inode.clone())?);
        if paths.is_empty() || !node.inode.is_directory() && node.attributes.links > 1 {
            for (dir, name) in self.export.known_names(&node.inode, cx.may_block)? {
                paths.extend(relative(dir)?.map(|dir| dir.join(OsStr::from_bytes(&name))));
            }
        }
        paths.sort();
        paths.dedup();
        Ok(paths)
    }

    /// The kernel's path of `inode`, from `top` on. Past `PATH_MAX`, the index has the rest.
    fn path_below(
        &self,
        top: &Path,
        mut inode: Arc<Inode>,
        may_block: bool,
    ) -> Result<Option<PathBuf>> {
        let mut names = Vec::new();
        let mut path = loop {
            match kernel_path(&inode) {
                Ok(path) if !is_deleted(&path, &inode) => break path,
                Err(Errno::NAMETOOLONG) => {}
                _ => return Ok(None),
            }
            let Some((dir, name)) = self.export.known_names(&inode, may_block)?.pop() else {
                return Ok(None);
            };
            names.push(OsString::from_vec(name));
            inode = dir;
        };
        path.extend(names.iter().rev());
        Ok(path.strip_prefix(top).ok().map(Path::to_owned))
    }
}

/// Whether the path of `dir` leads into another mount, so that nobody would see a change to it.
pub(super) fn is_covered(dir: &Inode) -> bool {
    let (Ok(path), Ok(own)) = (kernel_path(dir), mount_id(dir, Path::new(""))) else {
        return false;
    };
    // The covering file system need not have the last names of the path.
    let mut mounts = path.ancestors().map(|step| mount_id(CWD, step));
    let reached = mounts.find(|it| !matches!(it, Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP)));
    // After a rename, the old path may lead anywhere.
    matches!(reached, Some(Ok(other)) if other != own) && kernel_path(dir) == Ok(path)
}

/// Linux gives the mount's id unasked. Asking for nothing spares a disk or server, and works on
/// another user's FUSE mount too.
fn mount_id(dir: impl AsFd, path: &Path) -> Result<u64, Errno> {
    let flags = AtFlags::EMPTY_PATH
        | AtFlags::SYMLINK_NOFOLLOW
        | AtFlags::NO_AUTOMOUNT
        | AtFlags::STATX_DONT_SYNC;
    Ok(rustix::fs::statx(dir, path, flags, StatxFlags::empty())?.stx_mnt_id)
}

fn kernel_path(inode: &Inode) -> Result<PathBuf, Errno> {
    Ok(OsString::from_vec(fd::current_path(inode)?).into())
}

/// Linux marks a name that is gone with a suffix, which a real name may have too.
fn is_deleted(path: &Path, inode: &Inode) -> bool {
    let is_real_name = || {
        let found = rustix::fs::lstat(path);
        found.is_ok_and(|found| fd::stat(inode).is_ok_and(|own| own.stx_ino == found.st_ino))
    };
    path.as_os_str().as_bytes().ends_with(b" (deleted)") && !is_real_name()
}
