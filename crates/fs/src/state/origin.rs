//! Which file system some state belongs to, where ids cannot tell.
//!
//! File systems without a UUID, and clones that share one, give their files the same ids. The first
//! to use a place in the state directory leaves a symlink there, whose target is its fsid in 16 hex
//! digits and then its mount point. A symlink is made in one step, so servers need not take turns.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::local::{Inode, fd};

/// The file system of an export, and where it is mounted.
pub(super) struct Origin {
    fsid: u64,
    mount_point: PathBuf,
    device: (u32, u32),
}

#[derive(Eq, PartialEq)]
enum Holder {
    Nobody,
    Ours,
    /// Our file system, which was then mounted elsewhere.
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
        self.holder(link) == Holder::Other
    }

    /// Makes `link` name this file system, unless it is taken. If it cannot be written, the
    /// state is ours for this run.
    pub(super) fn claim(&self, link: &Path) -> bool {
        match self.holder(link) {
            Holder::Other => return false,
            Holder::Ours => return true,
            Holder::Moved => _ = fs::remove_file(link),
            Holder::Nobody => {}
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

    fn holder(&self, link: &Path) -> Holder {
        let Ok(target) = fs::read_link(link) else {
            return Holder::Nobody;
        };
        let target = target.as_os_str().as_bytes();
        let Some(mount_point) = target.strip_prefix(self.prefix().as_bytes()) else {
            return Holder::Other;
        };
        let mount_point = Path::new(OsStr::from_bytes(mount_point));
        if mount_point == self.mount_point {
            return Holder::Ours;
        }
        // A clone is told from a move by the original's being in its place still.
        let there = Inode::root(mount_point).ok();
        match there.and_then(|root| Self::of(&root).ok()) {
            Some(there) if there.device == self.device => Holder::Ours,
            Some(there) if there.fsid == self.fsid => Holder::Other,
            _ => Holder::Moved,
        }
    }
}
