//! Opens the directories of an exports file, and keeps them open across reloads.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flitfs_fs::{LocalFs, PrivateMounts, SharedState, StateError};
use tracing::info;

use super::local::{Local, OPEN_HEAD_START, OPEN_PATIENCE, Retired, ensure_at, is_at};
use super::{BoxError, Publisher, Stores};
use crate::Export;
use crate::exports_file::{Outcomes, Site, find_directories, find_directory};
use crate::probes::Probes;

pub(super) struct Directories {
    state: Arc<SharedState>,
    open: HashMap<PathBuf, Local>,
    retired: Vec<Retired>,
    /// Whether a directory is at its path, by the boot of its store.
    checks: Probes<u64, bool>,
    opens: Probes<Site, Result<Local, OpenError>>,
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

impl Directories {
    pub(super) fn new(state: SharedState) -> Self {
        Self {
            state: Arc::new(state),
            open: HashMap::new(),
            retired: Vec::new(),
            checks: Probes::brief(),
            opens: Probes::new(OPEN_HEAD_START, OPEN_PATIENCE),
            have_changed: false,
        }
    }

    /// The directory that is open for `path`, as an export without clients, and its store.
    pub(super) fn export(&self, path: &Path) -> (Export, &Local) {
        let local = &self.open[path];
        (export_of(path, local.fs(), local.store.settings.key), local)
    }

    /// Whether any directory is known to be no longer at its path.
    pub(super) fn have_moved(&self) -> bool {
        let open = self.open.iter().map(|(path, it)| (&**path, it.clone()));
        self.check(open).values().any(|&is_there| !is_there)
    }

    /// Has the directory open that is at each of `sites`.
    pub(super) fn open_all(&mut self, sites: &[Site], publisher: &mut Publisher) -> Outcomes {
        let displaced = self.keep_or_retire(sites);
        let is_open = |site: &Site| self.open.contains_key(&site.path);
        let (kept, mut missing): (Vec<_>, Vec<_>) = sites.iter().cloned().partition(is_open);
        // Those that are known to hang are not waited for again.
        let mut outcomes = find_directories(&missing);
        missing.retain(|site| outcomes.get(&site.path) == Some(&Ok(())));
        outcomes.retain(|_, found| found.is_err());
        outcomes.extend(kept.into_iter().map(|site| (site.path, Ok(()))));
        let mut opened = self.open_anew(&missing, &publisher.stores);

        // The same directory has been mounted or exported again, and its state is still in use.
        let mut locked = missing;
        locked.retain(|site| matches!(opened.get(site), Some(Err(OpenError::Locked))));
        let paths = locked.iter().map(|site| &*site.path);
        let in_force = Vec::from_iter(paths.filter(|path| displaced.contains(*path)));
        if !in_force.is_empty() {
            publisher.suspend(&in_force);
            self.extend_waits(|path| in_force.contains(&path));
        }
        for retired in &self.retired {
            if locked.iter().any(|site| site.path == retired.path) {
                retired.await_closing();
            }
        }
        opened.retain(|_, it| !matches!(it, Err(OpenError::Locked)));
        opened.extend(self.open_anew(&locked, &publisher.stores));

        for (Site { path, .. }, outcome) in opened {
            let outcome = outcome.map(|local| self.insert(&path, local));
            outcomes.insert(path, outcome.map_err(|error| error.to_string()));
        }
        for path in displaced.iter().filter(|it| self.open.contains_key(*it)) {
            info!("{path:?} is another directory than before, and is served");
        }
        outcomes
    }

    /// Lets go of the directories that are not `served`, once the table in force has too, and gives
    /// them a moment to close.
    pub(super) fn close_all_but(&mut self, served: &HashSet<&Path>) {
        let unused = self.open.extract_if(|path, _| !served.contains(&**path));
        self.retired
            .extend(unused.map(|(path, local)| local.retire(&path)));
        self.retired.retain(|retired| !retired.await_closing());
    }

    /// Closes what was opened too late, for an entry that has gone since.
    pub(super) fn discard_late_opens(&self) {
        self.opens.discard_late_answers();
    }

    /// Retires the directories that are no longer at their sites, and returns those paths. Takes back
    /// the retired ones that are there. A directory that does not answer counts as being there.
    fn keep_or_retire(&mut self, sites: &[Site]) -> HashSet<PathBuf> {
        let wanted: HashSet<&Path> = sites.iter().map(|site| &*site.path).collect();
        let open = self.open.iter();
        let open = open.filter(|(path, _)| wanted.contains(&***path));
        let open = Vec::from_iter(open.map(|(path, it)| (path.clone(), it.clone())));
        let retired = self.retired.iter().filter(|it| wanted.contains(&*it.path));
        let revived =
            Vec::from_iter(retired.filter_map(|it| Some((it.path.clone(), it.revive()?))));
        let all = open.iter().chain(&revived);
        let answers = self.check(all.map(|(path, it)| (&**path, it.clone())));
        let is_there = |local: &Local| answers.get(&local.store.boot) != Some(&false);

        let mut displaced = HashSet::new();
        for (path, local) in open.into_iter().filter(|(_, it)| !is_there(it)) {
            self.open.remove(&path);
            self.retired.push(local.retire(&path));
            self.have_changed = true;
            displaced.insert(path);
        }
        for (path, local) in revived.into_iter().rev().filter(|(_, it)| is_there(it)) {
            if !self.open.contains_key(&path) {
                self.retired.retain(|retired| !retired.is(&local));
                self.insert(&path, local);
            }
        }
        displaced
    }

    fn insert(&mut self, path: &Path, local: Local) {
        self.open.insert(path.to_owned(), local);
        self.have_changed = true;
    }

    fn extend_waits(&mut self, is_awaited: impl Fn(&Path) -> bool) {
        let awaited = self.retired.iter_mut().filter(|it| is_awaited(&it.path));
        awaited.for_each(Retired::extend_wait);
    }

    fn check<'a>(&self, locals: impl Iterator<Item = (&'a Path, Local)>) -> HashMap<u64, bool> {
        self.checks.run_all(locals.map(|(path, local)| {
            let path = path.to_owned();
            (local.store.boot, move || is_at(&local.fs(), &path))
        }))
    }

    fn open_anew(
        &self,
        sites: &[Site],
        stores: &Stores,
    ) -> HashMap<Site, Result<Local, OpenError>> {
        self.opens.run_all(sites.iter().map(|site| {
            let (path, state, stores) = (site.path.clone(), self.state.clone(), stores.clone());
            (site.clone(), move || open(&path, &state, &stores))
        }))
    }
}

/// This waits for the file system.
fn open(path: &Path, state: &SharedState, stores: &Stores) -> Result<Local, OpenError> {
    find_directory(path).map_err(BoxError::from)?;
    let state = state.of_export(path).map_err(|error| match error {
        StateError::Locked { .. } => OpenError::Locked,
        error => OpenError::Other(error.into()),
    })?;
    let key = state.key();
    // A client gets into a mount only if the file exports it, or says `crossmnt`.
    let fs = LocalFs::open_with(path, state, PrivateMounts::Serve).map_err(BoxError::from)?;
    ensure_at(&fs, path)?;
    let open = |fs| Ok(stores.open(&export_of(path, fs, key), path, None)?);
    Ok(Local::new(fs, open)?)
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
