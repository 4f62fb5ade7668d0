//! An exported directory, as it is found on this machine.

use std::io;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Statx, StatxAttributes, StatxFlags};

use crate::policy::Rule;

#[derive(Debug)]
pub(crate) struct Directory {
    /// The canonical path, then those that it was written as, where they differ.
    pub(crate) paths: Vec<PathBuf>,
    /// In the order of matching.
    pub(crate) rules: Vec<Rule>,
    pub(crate) numbers: Numbers,
    pub(super) mount: u64,
}

/// Device and inode, which tell whether a reload finds the same directory at a path.
pub(crate) type Numbers = (u32, u32, u64);

impl Directory {
    pub(super) fn find(written: &Path) -> io::Result<Self> {
        let path = written.canonicalize()?;
        if !path.is_dir() {
            return Err(io::ErrorKind::NotADirectory.into());
        }
        let stat = stat(&path)?;
        Ok(Self {
            paths: vec![path],
            rules: Vec::new(),
            numbers: (stat.stx_dev_major, stat.stx_dev_minor, stat.stx_ino),
            mount: stat.stx_mnt_id,
        })
    }

    /// Lets clients name it as the file does.
    pub(super) fn add_path(&mut self, written: &Path) {
        let path: PathBuf = written.components().collect();
        if !self.paths.contains(&path) && !path.components().any(|it| it == Component::ParentDir) {
            self.paths.push(path);
        }
    }
}

pub(super) fn is_mount_point(path: &Path) -> bool {
    stat(path).is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

fn stat(path: &Path) -> io::Result<Statx> {
    let wanted = StatxFlags::INO | StatxFlags::MNT_ID;
    Ok(rustix::fs::statx(CWD, path, AtFlags::empty(), wanted)?)
}
