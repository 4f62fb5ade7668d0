//! Resolves the paths of an exports file on this machine.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Statx, StatxAttributes, StatxFlags};

use crate::hang_guard::HangGuard;

/// A path as it is written in an exports file, and where it leads.
///
/// Symlinks are resolved only when the file is read. If one that appears later were followed,
/// whoever can create it could have any directory exported at any time.
#[derive(Clone, Debug)]
pub(super) struct EntryPath {
    pub(super) written: PathBuf,
    /// The path with its symlinks resolved. It need not exist.
    pub(super) path: PathBuf,
    /// The path of each symlink that was followed.
    pub(super) symlinks: Vec<PathBuf>,
    /// Whether a file system on the way did not answer, so that `path` may still have symlinks.
    pub(super) is_guess: bool,
}

/// The mount that a path is on.
#[derive(Clone, Copy, Debug)]
pub(super) struct MountInfo {
    pub(super) id: u64,
    /// Whether the path is the mount point itself.
    pub(super) is_root: bool,
}

impl EntryPath {
    pub(super) fn resolve(written: &Path) -> Self {
        let resolved = Self::resolve_all([written.to_owned()]).remove(written);
        resolved.expect("every path gets a location")
    }

    /// Resolves `paths` in one batch, so that those that hang share one timeout.
    pub(super) fn resolve_all(paths: impl IntoIterator<Item = PathBuf>) -> HashMap<PathBuf, Self> {
        static GUARD: HangGuard<PathBuf, EntryPath> = HangGuard::for_quick_tasks();
        let paths = Vec::from_iter(paths);
        let mut found = GUARD.run_all(paths.iter().map(|written| {
            let owned = written.clone();
            let resolve = move || Self::resolve_with(&owned, |path| path.read_link().ok());
            (written.clone(), resolve)
        }));
        for written in paths {
            found.entry(written).or_insert_with_key(|written| Self {
                is_guess: true,
                ..Self::resolve_with(written, |_| None)
            });
        }
        found
    }

    /// Follows only the symlinks of the root file system, so that no other file system can block
    /// it.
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
        let mut path = PathBuf::new();
        let mut symlinks = Vec::new();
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
            is_guess: false,
        }
    }
}

/// Checks that there is a directory at `path`, and no symlink on the way. This blocks on its file
/// system.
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

/// Whether `path` is a directory. `false` if its file system does not answer.
pub(super) fn is_directory(path: &Path) -> bool {
    static GUARD: HangGuard<PathBuf, bool> = HangGuard::for_quick_tasks();
    let owned = path.to_owned();
    GUARD.run(path.to_owned(), move || owned.is_dir()) == Some(true)
}

/// Finds the mount that `path` is on. This blocks on the file systems above `path`.
pub(super) fn mount_of(path: &Path) -> Option<MountInfo> {
    let stat = stat(path, AtFlags::empty()).ok()?;
    Some(MountInfo {
        id: stat.stx_mnt_id,
        is_root: is_mount_root(stat),
    })
}

/// Whether `path` is a mount point. This triggers no automount.
fn is_mount_point_untouched(path: &Path) -> bool {
    stat(path, AtFlags::NO_AUTOMOUNT | AtFlags::SYMLINK_NOFOLLOW).is_ok_and(is_mount_root)
}

fn is_mount_root(stat: Statx) -> bool {
    stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
}

fn stat(path: &Path, flags: AtFlags) -> io::Result<Statx> {
    let flags = flags | AtFlags::STATX_DONT_SYNC;
    Ok(rustix::fs::statx(CWD, path, flags, StatxFlags::MNT_ID)?)
}

/// The number of symlinks that Linux follows in one path.
const SYMLINKS_MAX: usize = 40;
