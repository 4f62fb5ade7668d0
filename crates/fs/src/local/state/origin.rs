//! Recording which file system a piece of state belongs to, where file ids cannot tell.
//!
//! File systems without a UUID, and clones that share one, give their files the same ids. The first
//! such file system to use a name in the state directory leaves a symlink there, whose target is
//! its fsid in 16 hex digits and then its mount point. A symlink is made in one step, so servers
//! need not take turns.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::local::fd;
use crate::local::inode::Inode;

/// The file system of an export, and where it is mounted.
pub(super) struct Origin {
    fsid: u64,
    mount_point: PathBuf,
    device: (u32, u32),
}

#[derive(Eq, PartialEq)]
enum LinkOwner {
    Nobody,
    Ours,
    /// This file system, when it was mounted elsewhere.
    Moved,
    Other,
}

impl Origin {
    pub(super) fn of(root: &Inode) -> rustix::io::Result<Self> {
        Ok(Self {
            fsid: root.fsid(),
            mount_point: root.mount_point()?,
            device: fd::device(&fd::stat(root)?),
        })
    }

    /// Whether `link` names another file system.
    pub(super) fn is_taken(&self, link: &Path) -> bool {
        self.owner(link) == LinkOwner::Other
    }

    /// Makes `link` name this file system, unless it is taken. If it cannot be written, the
    /// state is ours for this run.
    pub(super) fn claim(&self, link: &Path) -> bool {
        match self.owner(link) {
            LinkOwner::Other => return false,
            LinkOwner::Ours => return true,
            LinkOwner::Moved => _ = fs::remove_file(link),
            LinkOwner::Nobody => {}
        }
        symlink(OsStr::from_bytes(&self.to_bytes()), link).is_ok() || !self.is_taken(link)
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let mount_point = self.mount_point.as_os_str().as_bytes();
        [self.prefix().as_bytes(), mount_point].concat()
    }

    fn prefix(&self) -> String {
        format!("{:016x}", self.fsid)
    }

    fn owner(&self, link: &Path) -> LinkOwner {
        let Ok(target) = fs::read_link(link) else {
            return LinkOwner::Nobody;
        };
        let target = target.as_os_str().as_bytes();
        let Some(mount_point) = target.strip_prefix(self.prefix().as_bytes()) else {
            return LinkOwner::Other;
        };
        let mount_point = Path::new(OsStr::from_bytes(mount_point));
        if mount_point == self.mount_point {
            return LinkOwner::Ours;
        }
        // If the original is still at the recorded mount point, this file system is a clone of it;
        // otherwise it has moved.
        let there = Inode::root(mount_point).ok();
        match there.and_then(|root| Self::of(&root).ok()) {
            Some(there) if there.device == self.device => LinkOwner::Ours,
            Some(there) if there.fsid == self.fsid => LinkOwner::Other,
            _ => LinkOwner::Moved,
        }
    }
}
