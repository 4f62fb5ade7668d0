//! Which mount each path of an exports file is on.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::paths::{MountInfo, find_directory, mount_of};
use crate::hang_guard::HangGuard;

/// The mount of each path at one moment.
#[derive(Clone, Debug, Default)]
pub(crate) struct MountSnapshot {
    /// `None` for a path that leads nowhere. A path whose file system has never answered is absent.
    mounts: HashMap<PathBuf, Option<MountInfo>>,
    /// Whether any path did not answer this time.
    pub(crate) is_partial: bool,
}

/// A path and the mount that it is on. As the key of a task, it lets the path be tried again as
/// soon as another mount replaces one that hangs.
#[derive(Clone, Eq, Hash, PartialEq)]
pub(crate) struct MountedPath {
    pub(crate) path: PathBuf,
    mount_id: Option<u64>,
}

/// For each directory, whether it is ready to be served, or why not. A directory that does not
/// answer is absent.
pub(crate) type OpenResults = HashMap<PathBuf, Result<(), String>>;

impl MountSnapshot {
    /// Takes a new snapshot of `paths`. A path that does not answer keeps its mount from `self`.
    pub(super) fn refresh<'a>(&self, paths: impl Iterator<Item = &'a Path> + Clone) -> Self {
        static GUARD: HangGuard<PathBuf, Option<MountInfo>> = HangGuard::for_quick_tasks();
        let mut mounts = GUARD.run_all(paths.clone().map(|path| {
            let owned = path.to_owned();
            (path.to_owned(), move || mount_of(&owned))
        }));
        let silent = Vec::from_iter(paths.filter(|path| !mounts.contains_key(*path)));
        let known = silent
            .iter()
            .filter_map(|path| self.mounts.get_key_value(*path));
        mounts.extend(known.map(|(path, mount)| (path.clone(), *mount)));
        let is_partial = !silent.is_empty();
        Self { mounts, is_partial }
    }

    /// Whether `path` is a mount point. `None` if its file system has never answered.
    pub(super) fn is_mount_point(&self, path: &Path) -> Option<bool> {
        Some(self.mounts.get(path)?.is_some_and(|mount| mount.is_root))
    }

    pub(super) fn are_on_one_mount(&self, paths: [&Path; 2]) -> bool {
        matches!(paths.map(|path| self.mount_id(path)), [Some(a), Some(b)] if a == b)
    }

    /// `None` if the file system of `path` has never answered, so that opening it would hang too.
    pub(super) fn mounted_path(&self, path: &Path) -> Option<MountedPath> {
        self.mounts.contains_key(path).then(|| MountedPath {
            path: path.to_owned(),
            mount_id: self.mount_id(path),
        })
    }

    fn mount_id(&self, path: &Path) -> Option<u64> {
        Some(self.mounts.get(path)?.as_ref()?.id)
    }
}

/// Checks that there is a directory at each of `targets`.
pub(crate) fn find_directories(targets: &[MountedPath]) -> OpenResults {
    static GUARD: HangGuard<MountedPath, Result<(), String>> = HangGuard::for_quick_tasks();
    let found = GUARD.run_all(targets.iter().map(|target| {
        let path = target.path.clone();
        let find = move || find_directory(&path).map_err(|error| error.to_string());
        (target.clone(), find)
    }));
    found
        .into_iter()
        .map(|(target, result)| (target.path, result))
        .collect()
}
