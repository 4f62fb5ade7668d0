//! Which mount each path of an exports file is on.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::paths::{MountInfo, find_directory, mount_of};
use crate::hang_guard::HangGuard;

/// The mounts at one moment. A path whose file system has never answered is missing, and one that
/// leads nowhere has `None`.
#[derive(Clone, Debug, Default)]
pub(crate) struct MountSnapshot {
    mounts: HashMap<PathBuf, Option<MountInfo>>,
    /// Whether any path did not answer this time.
    pub(crate) is_partial: bool,
}

/// A path and the mount that it is on. If that hangs, another can take its place and answer.
#[derive(Clone, Eq, Hash, PartialEq)]
pub(crate) struct MountedPath {
    pub(crate) path: PathBuf,
    mount_id: Option<u64>,
}

/// For each directory, that it is ready to be served or why it cannot be. One that does not answer
/// is missing.
pub(crate) type OpenResults = HashMap<PathBuf, Result<(), String>>;

impl MountSnapshot {
    /// Looks at `paths`. One that does not answer keeps what was known of it.
    pub(super) fn refresh<'a>(&self, paths: impl Iterator<Item = &'a Path> + Clone) -> Self {
        static GUARD: HangGuard<PathBuf, Option<MountInfo>> = HangGuard::for_quick_tasks();
        let mut mounts = GUARD.run_all(paths.clone().map(|path| {
            let own = path.to_owned();
            (path.to_owned(), move || mount_of(&own))
        }));
        let silent = Vec::from_iter(paths.filter(|path| !mounts.contains_key(*path)));
        let known = silent
            .iter()
            .filter_map(|it| self.mounts.get_key_value(*it));
        mounts.extend(known.map(|(path, mount)| (path.clone(), *mount)));
        let is_partial = !silent.is_empty();
        Self { mounts, is_partial }
    }

    /// `None` if that is not known.
    pub(super) fn is_mount_point(&self, path: &Path) -> Option<bool> {
        Some(self.mounts.get(path)?.is_some_and(|mount| mount.is_root))
    }

    pub(super) fn are_on_one_mount(&self, paths: [&Path; 2]) -> bool {
        matches!(paths.map(|path| self.mount_id(path)), [Some(a), Some(b)] if a == b)
    }

    /// `None` if there is no use in trying to open it.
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
    found.into_iter().map(|(at, it)| (at.path, it)).collect()
}
