//! Opens the directories of an exports file, and keeps them open across reloads.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flitfs_fs::{LocalFs, PrivateMounts, SharedState, StateError};
use tracing::info;

use super::open_directory::{
    ClosingDirectory, OPEN_HANDOVER_AFTER, OPEN_TIMEOUT, OpenDirectory, ensure_at, is_at,
};
use super::{BoxError, InstanceOpener, TableInstaller};
use crate::Export;
use crate::exports_file::{MountedPath, OpenResults, find_directories, find_directory};
use crate::hang_guard::HangGuard;
use crate::policy::Advice;

pub(super) struct DirectoryCache {
    state: Arc<SharedState>,
    open: HashMap<PathBuf, OpenDirectory>,
    closing: Vec<ClosingDirectory>,
    /// Checks whether a directory is still at its path. The key identifies its back end instance.
    check_guard: HangGuard<u64, bool>,
    open_guard: HangGuard<MountedPath, Result<OpenDirectory, OpenError>>,
    /// Whether clients need a new table, even if the rules are the same.
    pub(super) have_changed: bool,
}

#[derive(Debug, thiserror::Error)]
enum OpenError {
    #[error("calls on its earlier mount are still running")]
    Locked,
    /// Another state directory would cure this.
    #[error(transparent)]
    UnusableStateDir(StateError),
    #[error(transparent)]
    Other(#[from] BoxError),
}

impl OpenError {
    /// The message, followed by the advice on it if there is any.
    fn describe(&self, advice: &Advice) -> String {
        match self {
            Self::UnusableStateDir(error) => format!("{error}; {}", advice.unusable_state_dir),
            _ => self.to_string(),
        }
    }
}

impl DirectoryCache {
    pub(super) fn new(state: SharedState) -> Self {
        Self {
            state: Arc::new(state),
            open: HashMap::new(),
            closing: Vec::new(),
            check_guard: HangGuard::for_quick_tasks(),
            open_guard: HangGuard::new(OPEN_HANDOVER_AFTER, OPEN_TIMEOUT),
            have_changed: false,
        }
    }

    /// Returns the directory that is open for `path`, and an export of it that has no clients yet.
    pub(super) fn export(&self, path: &Path) -> (Export, &OpenDirectory) {
        let directory = &self.open[path];
        let key = directory.instance.settings.key;
        (export_of(path, directory.fs(), key), directory)
    }

    /// Whether any directory is known to be no longer at its path.
    pub(super) fn have_moved(&self) -> bool {
        let open = self.open.iter().map(|(path, dir)| (&**path, dir.clone()));
        self.check(open).values().any(|&is_there| !is_there)
    }

    /// Makes sure that the directory now at each of `targets` is open.
    pub(super) fn open_all(
        &mut self,
        targets: &[MountedPath],
        installer: &mut TableInstaller,
    ) -> OpenResults {
        let displaced = self.keep_or_close(targets);
        let is_open = |target: &MountedPath| self.open.contains_key(&target.path);
        let (kept, mut missing): (Vec<_>, Vec<_>) = targets.iter().cloned().partition(is_open);
        // Opening has a long timeout, so first drop the directories that fail a quick check or are
        // known to hang.
        let mut results = find_directories(&missing);
        missing.retain(|target| results.get(&target.path) == Some(&Ok(())));
        results.retain(|_, found| found.is_err());
        results.extend(kept.into_iter().map(|target| (target.path, Ok(()))));
        let mut opened = self.open_anew(&missing, &installer.instance_opener);

        // If the same directory has been mounted or exported again, its earlier back end still
        // locks the state directory. Release that back end, wait for it to close, and try once
        // more.
        let mut locked = missing;
        locked.retain(|target| matches!(opened.get(target), Some(Err(OpenError::Locked))));
        let paths = locked.iter().map(|target| &*target.path);
        let in_force = Vec::from_iter(paths.filter(|path| displaced.contains(*path)));
        if !in_force.is_empty() {
            installer.suspend(&in_force);
            self.extend_waits(|path| in_force.contains(&path));
        }
        for closing in &self.closing {
            if locked.iter().any(|target| target.path == closing.path) {
                closing.await_closing();
            }
        }
        opened.retain(|_, result| !matches!(result, Err(OpenError::Locked)));
        opened.extend(self.open_anew(&locked, &installer.instance_opener));

        let advice = installer.advice_or(Advice::EXPORTS_FILE);
        for (MountedPath { path, .. }, outcome) in opened {
            let outcome = outcome.map(|directory| self.insert(&path, directory));
            results.insert(path, outcome.map_err(|error| error.describe(advice)));
        }
        for path in displaced
            .iter()
            .filter(|path| self.open.contains_key(*path))
        {
            info!("{path:?} is another directory than before, and is served");
        }
        results
    }

    /// Closes the directories that are not `served`, and waits briefly for that. Call this after
    /// the table in force has released them.
    pub(super) fn close_all_but(&mut self, served: &HashSet<&Path>) {
        let unused = self.open.extract_if(|path, _| !served.contains(&**path));
        self.closing
            .extend(unused.map(|(path, directory)| directory.into_closing(&path)));
        self.closing.retain(|closing| !closing.await_closing());
    }

    /// Closes the directories whose open finished after its timeout, and that no entry needs now.
    pub(super) fn discard_late_opens(&self) {
        self.open_guard.discard_late_answers();
    }

    /// Starts to close the directories that are no longer at their paths, and returns those paths.
    /// A closing directory that is at its path again is reused. A directory that does not answer is
    /// assumed to be at its path.
    fn keep_or_close(&mut self, targets: &[MountedPath]) -> HashSet<PathBuf> {
        let wanted: HashSet<&Path> = targets.iter().map(|target| &*target.path).collect();
        let open = self.open.iter();
        let open = open.filter(|(path, _)| wanted.contains(&***path));
        let open = Vec::from_iter(open.map(|(path, dir)| (path.clone(), dir.clone())));
        let closing = self
            .closing
            .iter()
            .filter(|dir| wanted.contains(&*dir.path));
        let reusable =
            Vec::from_iter(closing.filter_map(|dir| Some((dir.path.clone(), dir.reuse()?))));
        let all = open.iter().chain(&reusable);
        let answers = self.check(all.map(|(path, dir)| (&**path, dir.clone())));
        let is_there =
            |directory: &OpenDirectory| answers.get(&directory.instance.id) != Some(&false);

        let mut displaced = HashSet::new();
        for (path, directory) in open.into_iter().filter(|(_, dir)| !is_there(dir)) {
            self.open.remove(&path);
            self.closing.push(directory.into_closing(&path));
            self.have_changed = true;
            displaced.insert(path);
        }
        for (path, directory) in reusable.into_iter().rev().filter(|(_, dir)| is_there(dir)) {
            if !self.open.contains_key(&path) {
                self.closing.retain(|closing| !closing.is(&directory));
                self.insert(&path, directory);
            }
        }
        displaced
    }

    fn insert(&mut self, path: &Path, directory: OpenDirectory) {
        self.open.insert(path.to_owned(), directory);
        self.have_changed = true;
    }

    fn extend_waits(&mut self, is_awaited: impl Fn(&Path) -> bool) {
        let awaited = self.closing.iter_mut().filter(|dir| is_awaited(&dir.path));
        awaited.for_each(ClosingDirectory::extend_wait);
    }

    fn check<'a>(
        &self,
        directories: impl Iterator<Item = (&'a Path, OpenDirectory)>,
    ) -> HashMap<u64, bool> {
        self.check_guard
            .run_all(directories.map(|(path, directory)| {
                let path = path.to_owned();
                (directory.instance.id, move || is_at(&directory.fs(), &path))
            }))
    }

    fn open_anew(
        &self,
        targets: &[MountedPath],
        instance_opener: &InstanceOpener,
    ) -> HashMap<MountedPath, Result<OpenDirectory, OpenError>> {
        self.open_guard.run_all(targets.iter().map(|target| {
            let path = target.path.clone();
            let state = self.state.clone();
            let instance_opener = instance_opener.clone();
            (target.clone(), move || {
                open(&path, &state, &instance_opener)
            })
        }))
    }
}

/// Opens the directory at `path`. This blocks on its file system.
fn open(
    path: &Path,
    state: &SharedState,
    instance_opener: &InstanceOpener,
) -> Result<OpenDirectory, OpenError> {
    find_directory(path).map_err(BoxError::from)?;
    let state = state.of_export(path).map_err(|error| match error {
        StateError::Locked { .. } => OpenError::Locked,
        StateError::Unusable { .. } | StateError::IsExport | StateError::ForeignFile { .. } => {
            OpenError::UnusableStateDir(error)
        }
        error => OpenError::Other(error.into()),
    })?;
    let key = state.key();
    // Private mounts need no hiding here: a client gets into a mount only if the exports file names
    // it, or says `crossmnt`.
    let fs = LocalFs::open_with(path, state, PrivateMounts::Serve).map_err(BoxError::from)?;
    ensure_at(&fs, path)?;
    let open = |fs| Ok(instance_opener.open(&export_of(path, fs, key), path, None)?);
    Ok(OpenDirectory::new(fs, open)?)
}

/// The fsids are kept, because [`SharedState`] already gives clones of a disk different ones.
fn export_of(path: &Path, fs: Arc<LocalFs>, key: [u8; 16]) -> Export {
    let acts_as_caller = fs.acts_as_caller();
    Export::new(path, fs)
        .key(key)
        .acts_as_caller(acts_as_caller)
        .real_path(true)
        .keep_fsids(true)
}
