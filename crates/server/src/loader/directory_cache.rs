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

pub(super) struct DirectoryCache {
    state: Arc<SharedState>,
    open: HashMap<PathBuf, OpenDirectory>,
    closing: Vec<ClosingDirectory>,
    /// Whether a directory is at its path, by the boot of its store.
    check_guard: HangGuard<u64, bool>,
    open_guard: HangGuard<MountedPath, Result<OpenDirectory, OpenError>>,
    /// Whether clients need a new table, even if the rules are the same.
    pub(super) have_changed: bool,
}

#[derive(Debug, thiserror::Error)]
enum OpenError {
    #[error("calls on its earlier mount are still running")]
    Locked,
    #[error(transparent)]
    Other(#[from] BoxError),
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

    /// The directory that is open for `path`, as an export without clients, and its store.
    pub(super) fn export(&self, path: &Path) -> (Export, &OpenDirectory) {
        let directory = &self.open[path];
        (
            export_of(path, directory.fs(), directory.store.settings.key),
            directory,
        )
    }

    /// Whether any directory is known to be no longer at its path.
    pub(super) fn have_moved(&self) -> bool {
        let open = self.open.iter().map(|(path, it)| (&**path, it.clone()));
        self.check(open).values().any(|&is_there| !is_there)
    }

    /// Has the directory open that is at each of `targets`.
    pub(super) fn open_all(
        &mut self,
        targets: &[MountedPath],
        installer: &mut TableInstaller,
    ) -> OpenResults {
        let displaced = self.keep_or_close(targets);
        let is_open = |target: &MountedPath| self.open.contains_key(&target.path);
        let (kept, mut missing): (Vec<_>, Vec<_>) = targets.iter().cloned().partition(is_open);
        // Those that are known to hang are not waited for again.
        let mut results = find_directories(&missing);
        missing.retain(|target| results.get(&target.path) == Some(&Ok(())));
        results.retain(|_, found| found.is_err());
        results.extend(kept.into_iter().map(|target| (target.path, Ok(()))));
        let mut opened = self.open_anew(&missing, &installer.instance_opener);

        // The same directory has been mounted or exported again, and its state is still in use.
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
        opened.retain(|_, it| !matches!(it, Err(OpenError::Locked)));
        opened.extend(self.open_anew(&locked, &installer.instance_opener));

        for (MountedPath { path, .. }, outcome) in opened {
            let outcome = outcome.map(|directory| self.insert(&path, directory));
            results.insert(path, outcome.map_err(|error| error.to_string()));
        }
        for path in displaced.iter().filter(|it| self.open.contains_key(*it)) {
            info!("{path:?} is another directory than before, and is served");
        }
        results
    }

    /// Lets go of the directories that are not `served`, once the table in force has too, and gives
    /// them a moment to close.
    pub(super) fn close_all_but(&mut self, served: &HashSet<&Path>) {
        let unused = self.open.extract_if(|path, _| !served.contains(&**path));
        self.closing
            .extend(unused.map(|(path, directory)| directory.into_closing(&path)));
        self.closing.retain(|closing| !closing.await_closing());
    }

    /// Closes what was opened too late, for an entry that has gone since.
    pub(super) fn discard_late_opens(&self) {
        self.open_guard.discard_late_answers();
    }

    /// Retires the directories that are no longer at their sites, and returns those paths. Takes back
    /// the retired ones that are there. A directory that does not answer counts as being there.
    fn keep_or_close(&mut self, targets: &[MountedPath]) -> HashSet<PathBuf> {
        let wanted: HashSet<&Path> = targets.iter().map(|target| &*target.path).collect();
        let open = self.open.iter();
        let open = open.filter(|(path, _)| wanted.contains(&***path));
        let open = Vec::from_iter(open.map(|(path, it)| (path.clone(), it.clone())));
        let closing = self.closing.iter().filter(|it| wanted.contains(&*it.path));
        let reusable =
            Vec::from_iter(closing.filter_map(|it| Some((it.path.clone(), it.reuse()?))));
        let all = open.iter().chain(&reusable);
        let answers = self.check(all.map(|(path, it)| (&**path, it.clone())));
        let is_there =
            |directory: &OpenDirectory| answers.get(&directory.store.boot) != Some(&false);

        let mut displaced = HashSet::new();
        for (path, directory) in open.into_iter().filter(|(_, it)| !is_there(it)) {
            self.open.remove(&path);
            self.closing.push(directory.into_closing(&path));
            self.have_changed = true;
            displaced.insert(path);
        }
        for (path, directory) in reusable.into_iter().rev().filter(|(_, it)| is_there(it)) {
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
        let awaited = self.closing.iter_mut().filter(|it| is_awaited(&it.path));
        awaited.for_each(ClosingDirectory::extend_wait);
    }

    fn check<'a>(
        &self,
        directories: impl Iterator<Item = (&'a Path, OpenDirectory)>,
    ) -> HashMap<u64, bool> {
        self.check_guard
            .run_all(directories.map(|(path, directory)| {
                let path = path.to_owned();
                (directory.store.boot, move || is_at(&directory.fs(), &path))
            }))
    }

    fn open_anew(
        &self,
        targets: &[MountedPath],
        instance_opener: &InstanceOpener,
    ) -> HashMap<MountedPath, Result<OpenDirectory, OpenError>> {
        self.open_guard.run_all(targets.iter().map(|target| {
            let (path, state, instance_opener) = (
                target.path.clone(),
                self.state.clone(),
                instance_opener.clone(),
            );
            (target.clone(), move || {
                open(&path, &state, &instance_opener)
            })
        }))
    }
}

/// This waits for the file system.
fn open(
    path: &Path,
    state: &SharedState,
    instance_opener: &InstanceOpener,
) -> Result<OpenDirectory, OpenError> {
    find_directory(path).map_err(BoxError::from)?;
    let state = state.of_export(path).map_err(|error| match error {
        StateError::Locked { .. } => OpenError::Locked,
        error => OpenError::Other(error.into()),
    })?;
    let key = state.key();
    // A client gets into a mount only if the file exports it, or says `crossmnt`.
    let fs = LocalFs::open_with(path, state, PrivateMounts::Serve).map_err(BoxError::from)?;
    ensure_at(&fs, path)?;
    let open = |fs| Ok(instance_opener.open(&export_of(path, fs, key), path, None)?);
    Ok(OpenDirectory::new(fs, open)?)
}

/// The shared state has seen to it that clones of a disk have different fsids.
fn export_of(path: &Path, fs: Arc<LocalFs>, key: [u8; 16]) -> Export {
    let acts_as_caller = fs.acts_as_caller();
    Export::new(path, fs)
        .key(key)
        .acts_as_caller(acts_as_caller)
        .real_path(true)
        .keep_fsids(true)
}
