//! Opens the directories of an exports file, and keeps them open across reloads.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use flitfs_fs::{FileId, FileSystem, LocalFs, PrivateMounts, SharedState, StateError};
use tracing::{error, info, warn};

use super::{BoxError, Retired, ensure_at, is_at};
use crate::export::{Export, Store, Table, TableError};
use crate::exports_file::{Directory, Files, find_directory};
use crate::metrics::ExportCounts;
use crate::policy::{Clients, Rule, Source, System};
use crate::service::Nfs;
use crate::{Exports, Remark};

pub(crate) struct ExportsLoader {
    stores: Stores,
    /// Whether the server listens on loopback alone.
    is_private: bool,
    /// What is in force.
    exports: Exports,
    /// A lookup of missing hosts that is under way, and the files that it is for.
    lookup: Option<(Arc<Files>, JoinHandle<Option<Files>>)>,
    next_lookup: Instant,
}

/// The back ends of the exports.
struct Stores {
    service: Arc<Nfs<LocalFs>>,
    state: SharedState,
    open: HashMap<PathBuf, Arc<Store<LocalFs>>>,
    retired: Retired,
    /// The paths that the last plan could not open.
    failed: Vec<PathBuf>,
    /// Whether clients need a new table, even if the rules are the same.
    have_changed: bool,
}

impl ExportsLoader {
    /// Puts `exports` in force in `service`.
    pub(crate) fn new(
        service: Arc<Nfs<LocalFs>>,
        exports: &Exports,
        state: SharedState,
        is_private: bool,
    ) -> Self {
        let mut loader = Self {
            stores: Stores {
                service,
                state,
                open: HashMap::new(),
                retired: Retired::default(),
                failed: Vec::new(),
                have_changed: false,
            },
            is_private,
            exports: exports.clone(),
            lookup: None,
            next_lookup: Instant::now() + LOOKUP_INTERVAL,
        };
        loader.load(exports.files.clone());
        loader
    }

    pub(crate) fn exports(&self) -> &Exports {
        &self.exports
    }

    pub(crate) fn reload(&mut self, exports: &Exports) {
        self.load(Arc::new(exports.files.or_previous(&self.exports.files)));
    }

    /// Catches up with the machine, and logs what that changes.
    pub(crate) fn refresh(&mut self, have_mounts_changed: bool) {
        self.stores.retired.close_unused();
        let files = self.poll_lookup();
        if files.is_none() && !have_mounts_changed && !self.stores.may_be_outdated() {
            return;
        }
        let before = self.apply(files.unwrap_or_else(|| self.exports.files.clone()));
        let known: HashSet<_> = before.warnings().iter().chain(before.errors()).collect();
        self.log(|remark| !known.contains(remark));
        let left_out: HashSet<_> = self.exports.left_out().collect();
        for path in before.left_out().filter(|it| !left_out.contains(it)) {
            info!("{path:?} is no longer left out");
        }
    }

    fn load(&mut self, files: Arc<Files>) {
        // Even the same rules make connections look their names up again.
        self.stores.have_changed = true;
        self.apply(files);
        self.log(|_| true);
    }

    fn log(&self, is_news: impl Fn(&&Remark) -> bool) {
        for warning in self.exports.warnings().iter().filter(&is_news) {
            warn!("{warning}");
        }
        for error in self.exports.errors().iter().filter(&is_news) {
            error!("{error}");
        }
    }

    /// Puts in force what can be served of `files`, and returns what was in force before.
    fn apply(&mut self, files: Arc<Files>) -> Exports {
        let mut refused: HashMap<PathBuf, String> = HashMap::new();
        let exports = loop {
            let exports = self.stores.plan(files.clone(), &refused);
            if !self.stores.have_changed
                && exports.directories == self.exports.directories
                && exports.exclusions == self.exports.exclusions
            {
                break exports;
            }
            match self.table(&exports) {
                Ok(table) => {
                    self.stores.service.replace(table);
                    break exports;
                }
                Err(TableError { path, error }) => _ = refused.insert(path, error.to_string()),
            }
        };
        self.stores.have_changed = false;
        self.stores.retired.close_unused();
        if let Some(metrics) = self.stores.service.metrics() {
            metrics.set_exports(ExportCounts {
                served: exports.paths().len(),
                left_out: exports.left_out().len(),
                errors: exports.errors().len(),
            });
        }
        std::mem::replace(&mut self.exports, exports)
    }

    fn table(&self, exports: &Exports) -> Result<Table<LocalFs>, TableError> {
        let export = |directory: &Directory| Export {
            store: self.stores.open[&directory.paths[0]].clone(),
            paths: directory.paths.clone(),
            rules: directory.rules.iter().map(|it| self.narrow(it)).collect(),
        };
        let served = exports.directories.iter().map(export).collect();
        let mut table = Table::new(served, self.stores.state.key(), Source::File)?;
        table.exclusions = exports.exclusions.clone();
        let mount_points = exports.directories.iter().flat_map(|it| &it.mount_points);
        table.mount_points = mount_points.cloned().collect();
        Ok(table)
    }

    /// Whoever keeps a server to loopback does not mean `*` to let its other users claim any ID.
    fn narrow(&self, rule: &Rule) -> Rule {
        let mut rule = rule.clone();
        if self.is_private && rule.clients == Clients::Anyone {
            rule.clients = Clients::OwnUsers;
        }
        rule
    }

    /// The files with the addresses of hosts that could not be looked up before, once there are
    /// any. The lookup has a thread of its own, as a name service that is down makes it slow.
    fn poll_lookup(&mut self) -> Option<Arc<Files>> {
        if let Some((files, thread)) = self.lookup.take_if(|(_, thread)| thread.is_finished()) {
            self.next_lookup = Instant::now() + LOOKUP_INTERVAL;
            let is_current = Arc::ptr_eq(&files, &self.exports.files);
            return thread.join().ok()?.filter(|_| is_current).map(Arc::new);
        }
        let is_due = self.lookup.is_none() && Instant::now() > self.next_lookup;
        if is_due && self.exports.files.has_unresolved() {
            let files = self.exports.files.clone();
            let thread = thread::Builder::new().spawn(move || files.look_up_again(&System));
            self.lookup = Some((self.exports.files.clone(), thread.ok()?));
        }
        None
    }
}

impl Stores {
    fn may_be_outdated(&self) -> bool {
        self.open.iter().any(|(path, it)| !is_at(it.fs(), path))
            || self.failed.iter().any(|it| find_directory(it).is_ok())
    }

    /// Opens what `files` need, but for the paths in `refused`, and retires the rest.
    fn plan(&mut self, files: Arc<Files>, refused: &HashMap<PathBuf, String>) -> Exports {
        self.failed.clear();
        let exports = Exports::plan(files, &mut |path| {
            let opened = match refused.get(path) {
                Some(why) => Err(why.clone()),
                None => self.ensure_open(path).map_err(|error| error.to_string()),
            };
            opened.inspect_err(|_| self.failed.push(path.to_owned()))
        });
        let served: HashSet<_> = exports.paths().collect();
        let unused = self.open.extract_if(|path, _| !served.contains(&**path));
        self.retired.0.extend(unused);
        exports
    }

    fn ensure_open(&mut self, path: &Path) -> Result<(), BoxError> {
        if self.open.get(path).is_some_and(|it| is_at(it.fs(), path)) {
            return Ok(());
        }
        let displaced = self.open.remove_entry(path);
        let displaced_root = displaced.as_ref().map(|(_, store)| store.fs().root());
        self.retired.0.extend(displaced);
        find_directory(path)?;
        let store = match self.retired.take(path) {
            Some(store) => store,
            None => self.open_anew(path, displaced_root)?,
        };
        if displaced_root.is_some() {
            info!("{path:?} is another directory than before, and is served");
        }
        self.open.insert(path.to_owned(), store);
        self.have_changed = true;
        Ok(())
    }

    fn open_anew(
        &mut self,
        path: &Path,
        displaced_root: Option<FileId>,
    ) -> Result<Arc<Store<LocalFs>>, BoxError> {
        self.retired.close_unused();
        let state = match self.state.of_export(path) {
            // The same directory has been mounted there again, and its state is still in use.
            Err(StateError::Locked { .. }) if displaced_root.is_some() => {
                self.service.replace(Table::interim());
                self.have_changed = true;
                self.retired.close(|fs| Some(fs.root()) == displaced_root);
                self.state.of_export(path)
            }
            state => state,
        };
        let state = state.map_err(|error| match error {
            StateError::Locked { .. } => "calls on its earlier mount are still running".into(),
            error => BoxError::from(error),
        })?;
        let key = state.key();
        // A client gets into a mount only if the file exports it, or says `crossmnt`.
        let fs = LocalFs::open_with(path, state, PrivateMounts::Serve)?;
        ensure_at(&fs, path)?;
        let acts_as_caller = fs.acts_as_caller();
        Ok(Arc::new(Store::new(Arc::new(fs), key, acts_as_caller)?))
    }
}

const LOOKUP_INTERVAL: Duration = Duration::from_secs(10);
