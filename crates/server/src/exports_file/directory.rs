//! Where an entry's path leads on this machine.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Statx, StatxAttributes, StatxFlags};

/// Symlinks are resolved only when the file is read. One that appears later is not followed, or
/// whoever can make it could have anything exported at any time.
#[derive(Clone, Debug)]
pub(super) struct Location {
    pub(super) written: PathBuf,
    /// Without symlinks. It need not exist.
    pub(super) path: PathBuf,
    /// Where each symlink on the way lies.
    pub(super) symlinks: Vec<PathBuf>,
}

impl Location {
    pub(super) fn resolve(written: &Path) -> Self {
        let (mut path, mut symlinks) = (PathBuf::new(), Vec::new());
        let mut names = Vec::from_iter(written.iter().rev().map(OsString::from));
        while let Some(name) = names.pop() {
            if name == ".." {
                path.pop();
            } else if name != "." {
                path.push(name);
                if symlinks.len() < SYMLINKS_MAX
                    && let Ok(target) = path.read_link()
                {
                    names.extend(target.iter().rev().map(OsString::from));
                    symlinks.push(path.clone());
                    path.pop();
                }
            }
        }
        Self {
            written: written.components().collect(),
            path,
            symlinks,
        }
    }
}

/// Checks that there is a directory at `path`, and no symlink on the way.
pub(crate) fn find_directory(path: &Path) -> io::Result<()> {
    if path.canonicalize()? != path {
        return Err(io::Error::other(
            "a symlink has appeared in its path, and is not followed",
        ));
    } else if !path.is_dir() {
        return Err(io::ErrorKind::NotADirectory.into());
    }
    Ok(())
}

pub(super) fn is_mount_point(path: &Path) -> bool {
    stat(path).is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

pub(super) fn are_on_one_mount(paths: [&Path; 2]) -> bool {
    matches!(paths.map(stat), [Ok(a), Ok(b)] if a.stx_mnt_id == b.stx_mnt_id)
}

fn stat(path: &Path) -> io::Result<Statx> {
    let flags = AtFlags::STATX_DONT_SYNC;
    Ok(rustix::fs::statx(CWD, path, flags, StatxFlags::MNT_ID)?)
}

/// As many as Linux follows in one path.
const SYMLINKS_MAX: usize = 40;
