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
        Self::resolve_with(written, |path| path.read_link().ok())
    }

    /// Follows only the symlinks of the root file system, and so waits for no other.
    pub(super) fn resolve_on_root(written: &Path) -> Self {
        Self::resolve_with(written, |path| {
            let steps = Vec::from_iter(path.ancestors());
            let mut below_root = steps.into_iter().rev().skip(1);
            if below_root.any(is_mount_point_untouched) {
                return None;
            }
            path.read_link().ok()
        })
    }

    fn resolve_with(written: &Path, read_link: impl Fn(&Path) -> Option<PathBuf>) -> Self {
        let (mut path, mut symlinks) = (PathBuf::new(), Vec::new());
        let mut names = Vec::from_iter(written.iter().rev().map(OsString::from));
        while let Some(name) = names.pop() {
            if name == ".." {
                path.pop();
            } else if name != "." {
                path.push(name);
                if symlinks.len() < SYMLINKS_MAX
                    && let Some(target) = read_link(&path)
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
    stat(path, AtFlags::empty()).is_ok_and(is_mount_root)
}

/// Like [`is_mount_point`], but it triggers no automount.
fn is_mount_point_untouched(path: &Path) -> bool {
    stat(path, AtFlags::NO_AUTOMOUNT | AtFlags::SYMLINK_NOFOLLOW).is_ok_and(is_mount_root)
}

fn is_mount_root(stat: Statx) -> bool {
    stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
}

pub(super) fn are_on_one_mount(paths: [&Path; 2]) -> bool {
    let stats = paths.map(|path| stat(path, AtFlags::empty()));
    matches!(stats, [Ok(a), Ok(b)] if a.stx_mnt_id == b.stx_mnt_id)
}

fn stat(path: &Path, flags: AtFlags) -> io::Result<Statx> {
    let flags = flags | AtFlags::STATX_DONT_SYNC;
    Ok(rustix::fs::statx(CWD, path, flags, StatxFlags::MNT_ID)?)
}

/// As many as Linux follows in one path.
const SYMLINKS_MAX: usize = 40;
