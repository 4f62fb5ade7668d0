//! Where a pinned file is now: its paths in the export, and whether a mount has covered it.

use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, Mode, ResolveFlags, StatxFlags};
use rustix::io::Errno;

use super::fd;
use super::inode::Inode;
use super::job::JobContext;
use super::mountinfo::{self, MountInfo};
use super::node::LocalNode;
use crate::Result;

impl JobContext<'_> {
    pub(super) fn known_paths(&self, node: &LocalNode) -> Result<Vec<PathBuf>> {
        let top = kernel_path(&self.export.root)?;
        let relative = |inode| self.path_below(&top, inode);
        // The kernel knows only the name by which the file was pinned.
        let mut paths = Vec::from_iter(relative(node.inode.clone())?);
        if paths.is_empty() || !node.inode.is_directory() && node.attributes.links > 1 {
            for (dir, name) in self.export.known_names(&node.inode)? {
                paths.extend(relative(dir)?.map(|dir| dir.join(OsStr::from_bytes(&name))));
            }
        }
        paths.sort();
        paths.dedup();
        Ok(paths)
    }

    /// The kernel's path of `inode`, relative to `top`. If the path is longer than `PATH_MAX`, its
    /// last names come from the index.
    fn path_below(&self, top: &Path, mut inode: Arc<Inode>) -> Result<Option<PathBuf>> {
        let mut names = Vec::new();
        let mut path = loop {
            match kernel_path(&inode) {
                Ok(path) if !is_deleted(&path, &inode) => break path,
                Err(Errno::NAMETOOLONG) => {}
                _ => return Ok(None),
            }
            let Some((dir, name)) = self.export.known_names(&inode)?.pop() else {
                return Ok(None);
            };
            names.push(OsString::from_vec(name));
            inode = dir;
        };
        path.extend(names.iter().rev());
        Ok(path.strip_prefix(top).ok().map(Path::to_owned))
    }
}

/// Whether the path of `dir` leads to it. Walking a path into a FUSE or network mount could wait,
/// so unless the kernel's caches show the way, this goes by the table of mounts.
pub(super) fn is_in_place(dir: &Inode) -> bool {
    let Ok(path) = kernel_path(dir) else {
        return false;
    };
    let own = dir.volume.mount_number();
    let is_reached = || {
        let end = rustix::fs::openat2(
            CWD,
            &path,
            fd::PIN_FLAGS,
            Mode::empty(),
            ResolveFlags::CACHED,
        );
        end.and_then(|end| mount_id(end, Path::new(""))) == Ok(own)
    };
    let is_hidden = || {
        let table = MountInfo::all().unwrap_or_default();
        // The table lacks a mount that is detached, and the root of a `chroot`.
        let is_hidden =
            mountinfo::is_covered(&table, own, &path).unwrap_or_else(|| is_covered(dir));
        is_hidden && kernel_path(dir).is_ok_and(|now| now == path)
    };
    (!dir.volume.kind.is_remote() && is_reached() || !is_hidden()) && !is_deleted(&path, dir)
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

/// The id of the mount that holds `path`. `statx` returns it even with an empty mask, which spares
/// the disk or server a request, and works on another user's FUSE mount too.
pub(super) fn mount_id(dir: impl AsFd, path: &Path) -> Result<u64, Errno> {
    let flags = AtFlags::EMPTY_PATH
        | AtFlags::SYMLINK_NOFOLLOW
        | AtFlags::NO_AUTOMOUNT
        | AtFlags::STATX_DONT_SYNC;
    Ok(rustix::fs::statx(dir, path, flags, StatxFlags::empty())?.stx_mnt_id)
}

pub(super) fn kernel_path(inode: &Inode) -> Result<PathBuf, Errno> {
    Ok(OsString::from_vec(fd::current_path(inode)?).into())
}

/// Whether `path` names a deleted link. Linux marks that with a suffix, which a real name may have
/// too.
fn is_deleted(path: &Path, inode: &Inode) -> bool {
    let is_real_name = || {
        let found = rustix::fs::lstat(path);
        found.is_ok_and(|found| fd::stat(inode).is_ok_and(|own| own.stx_ino == found.st_ino))
    };
    path.as_os_str().as_bytes().ends_with(b" (deleted)") && !is_real_name()
}
