//! Serves an exports file, and follows the mounts and directories that it names.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use flitfs_fs::SharedState;
use tracing::{error, info, warn};

use super::TableInstaller;
use super::directory_cache::DirectoryCache;
use crate::export::{ExportTable, TableError};
use crate::exports_file::{ExportedDirectory, MountedPath, ParsedFiles};
use crate::metrics::ExportCounts;
use crate::policy::{Advice, Clients, Rule, SystemResolver};
use crate::{Diagnostic, Exports};

pub(crate) struct ExportsLoader {
    pub(crate) installer: TableInstaller,
    directories: DirectoryCache,
    /// Whether the server listens on loopback alone.
    is_loopback_only: bool,
    /// The exports that are in force.
    exports: Exports,
    /// A running lookup of unresolved hosts, and the files that it was started for.
    lookup: Option<(Arc<ParsedFiles>, JoinHandle<Option<ParsedFiles>>)>,
    next_lookup: Instant,
}

impl ExportsLoader {
    /// Puts `exports` in force.
    pub(crate) fn new(
        installer: TableInstaller,
        exports: &Exports,
        state: SharedState,
        is_loopback_only: bool,
    ) -> Self {
        let mut loader = Self {
            installer,
            directories: DirectoryCache::new(state),
            is_loopback_only,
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

    /// Adapts the exports to changed mounts, directories and lookups, and logs what is new.
    pub(crate) fn refresh(&mut self, have_mounts_changed: bool) {
        self.installer.retry_unresolved();
        let looked_up = self.poll_lookup();
        let latest = looked_up.as_ref().unwrap_or(&self.exports.files);
        let files = latest.resolve_again().map(Arc::new).or(looked_up);
        let is_unchanged = files.is_none() && !have_mounts_changed && !self.exports.needs_retry;
        if is_unchanged && !self.directories.have_moved() {
            self.directories.discard_late_opens();
            return;
        }
        let before = self.apply(files.unwrap_or_else(|| self.exports.files.clone()));
        let known: HashSet<_> = before.warnings().iter().chain(before.errors()).collect();
        self.log(|diagnostic| !known.contains(diagnostic));
        let left_out: HashSet<_> = self.exports.left_out().collect();
        for path in before.left_out().filter(|path| !left_out.contains(path)) {
            info!("{path:?} is no longer left out");
        }
    }

    fn load(&mut self, files: Arc<ParsedFiles>) {
        // Install a new table even if the rules are the same, so that a reload makes every
        // connection look up its names again.
        self.directories.have_changed = true;
        self.apply(files);
        self.log(|_| true);
    }

    fn log(&self, is_new: impl Fn(&&Diagnostic) -> bool) {
        for warning in self.exports.warnings().iter().filter(&is_new) {
            warn!("{warning}");
        }
        for error in self.exports.errors().iter().filter(&is_new) {
            error!("{error}");
        }
    }

    /// Puts in force what can be served of `files`, and returns what was in force before.
    ///
    /// If the table refuses an export, this plans again with that export left out.
    fn apply(&mut self, files: Arc<ParsedFiles>) -> Exports {
        let mut refused: HashMap<PathBuf, String> = HashMap::new();
        let exports = loop {
            let mut open = |targets: &[MountedPath]| {
                let mut targets = targets.to_vec();
                targets.retain(|target| !refused.contains_key(&target.path));
                let mut results = self.directories.open_all(&targets, &mut self.installer);
                results.extend(
                    refused
                        .iter()
                        .map(|(at, why)| (at.clone(), Err(why.clone()))),
                );
                results
            };
            let exports = Exports::plan(files.clone(), &self.exports.mount_snapshot, &mut open);
            if !self.directories.have_changed
                && exports.directories == self.exports.directories
                && exports.exclusions == self.exports.exclusions
            {
                break exports;
            }
            match self.table(&exports) {
                Ok(table) => {
                    self.installer.install(table);
                    break exports;
                }
                Err(error) => _ = refused.insert(error.path.clone(), error.to_string()),
            }
        };
        self.directories.have_changed = false;
        self.directories.close_all_but(&exports.paths().collect());
        if let Some(metrics) = self.installer.service.metrics() {
            metrics.set_exports(ExportCounts {
                served: exports.paths().len(),
                left_out: exports.left_out().len(),
                errors: exports.errors().len(),
            });
        }
        std::mem::replace(&mut self.exports, exports)
    }

    fn table(&self, exports: &Exports) -> Result<ExportTable, TableError> {
        let export = |directory: &ExportedDirectory| {
            let (mut export, open) = self.directories.export(&directory.paths[0]);
            export.paths = directory.paths.clone();
            export.rules = directory
                .rules
                .iter()
                .map(|rule| self.restrict_on_loopback(rule))
                .collect();
            export.served_from(open.instance.clone())
        };
        let served = exports.directories.iter().map(export).collect();
        let mut table = self.installer.table(served, Advice::EXPORTS_FILE)?;
        table.exclusions = exports.exclusions.clone();
        table.errors = exports.other_errors();
        let mount_points = exports.directories.iter().flat_map(|dir| &dir.mount_points);
        table.mount_points = mount_points.cloned().collect();
        Ok(table)
    }

    /// On a server that listens only on loopback, `*` means root and the serving user. Whoever runs
    /// such a server does not intend the machine's other users to be able to claim any ID.
    fn restrict_on_loopback(&self, rule: &Rule) -> Rule {
        let mut rule = rule.clone();
        if self.is_loopback_only && rule.clients == Clients::Anyone {
            rule.clients = Clients::OwnUsers;
        }
        rule
    }

    /// Retries the hosts that could not be looked up, and returns the updated files once any is
    /// found. The lookup runs on a thread of its own, because it is slow when a name service is
    /// down.
    fn poll_lookup(&mut self) -> Option<Arc<ParsedFiles>> {
        if let Some((files, thread)) = self.lookup.take_if(|(_, thread)| thread.is_finished()) {
            self.next_lookup = Instant::now() + LOOKUP_INTERVAL;
            let is_current = Arc::ptr_eq(&files, &self.exports.files);
            return thread.join().ok()?.filter(|_| is_current).map(Arc::new);
        }
        let is_due = self.lookup.is_none() && Instant::now() > self.next_lookup;
        if is_due && self.exports.files.has_unresolved() {
            let files = self.exports.files.clone();
            let thread = thread::Builder::new().spawn(move || files.look_up_again(&SystemResolver));
            self.lookup = Some((self.exports.files.clone(), thread.ok()?));
        }
        None
    }
}

const LOOKUP_INTERVAL: Duration = Duration::from_secs(10);
