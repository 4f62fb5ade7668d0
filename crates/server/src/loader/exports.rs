//! Serves an exports file, and follows the mounts and directories that it names.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use flitfs_fs::SharedState;
use tracing::{error, info, warn};

use super::Publisher;
use super::directories::Directories;
use crate::export::{ExportTable, TableError};
use crate::exports_file::{Directory, Files, Site};
use crate::metrics::ExportCounts;
use crate::policy::{Advice, Clients, Rule, System};
use crate::{Exports, Remark};

pub(crate) struct ExportsLoader {
    pub(crate) publisher: Publisher,
    directories: Directories,
    /// Whether the server listens on loopback alone.
    is_private: bool,
    /// What is in force.
    exports: Exports,
    /// A lookup of missing hosts that is under way, and the files that it is for.
    lookup: Option<(Arc<Files>, JoinHandle<Option<Files>>)>,
    next_lookup: Instant,
}

impl ExportsLoader {
    /// Puts `exports` in force.
    pub(crate) fn new(
        publisher: Publisher,
        exports: &Exports,
        state: SharedState,
        is_private: bool,
    ) -> Self {
        let mut loader = Self {
            publisher,
            directories: Directories::new(state),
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
        self.publisher.settle();
        let looked_up = self.poll_lookup();
        let latest = looked_up.as_ref().unwrap_or(&self.exports.files);
        let files = latest.resolve_again().map(Arc::new).or(looked_up);
        let is_settled = files.is_none() && !have_mounts_changed && !self.exports.may_improve;
        if is_settled && !self.directories.have_moved() {
            self.directories.discard_late_opens();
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
        self.directories.have_changed = true;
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
            let mut open = |sites: &[Site]| {
                let mut sites = sites.to_vec();
                sites.retain(|site| !refused.contains_key(&site.path));
                let mut outcomes = self.directories.open_all(&sites, &mut self.publisher);
                outcomes.extend(
                    refused
                        .iter()
                        .map(|(at, why)| (at.clone(), Err(why.clone()))),
                );
                outcomes
            };
            let exports = Exports::plan(files.clone(), &self.exports.survey, &mut open);
            if !self.directories.have_changed
                && exports.directories == self.exports.directories
                && exports.exclusions == self.exports.exclusions
            {
                break exports;
            }
            match self.table(&exports) {
                Ok(table) => {
                    self.publisher.publish(table);
                    break exports;
                }
                Err(error) => _ = refused.insert(error.path.clone(), error.to_string()),
            }
        };
        self.directories.have_changed = false;
        self.directories.close_all_but(&exports.paths().collect());
        if let Some(metrics) = self.publisher.service.metrics() {
            metrics.set_exports(ExportCounts {
                served: exports.paths().len(),
                left_out: exports.left_out().len(),
                errors: exports.errors().len(),
            });
        }
        std::mem::replace(&mut self.exports, exports)
    }

    fn table(&self, exports: &Exports) -> Result<ExportTable, TableError> {
        let export = |directory: &Directory| {
            let (mut export, local) = self.directories.export(&directory.paths[0]);
            export.paths = directory.paths.clone();
            export.rules = directory.rules.iter().map(|it| self.narrow(it)).collect();
            export.served_from(local.store.clone())
        };
        let served = exports.directories.iter().map(export).collect();
        let mut table = self.publisher.table(served, Advice::EXPORTS_FILE)?;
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

const LOOKUP_INTERVAL: Duration = Duration::from_secs(10);
