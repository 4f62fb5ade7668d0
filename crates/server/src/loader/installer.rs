//! Puts export tables in force.
//!
//! An export may lie inside another. Before a table is installed, the path to each nested export is
//! resolved in the back end of the outer one, so that the outer export knows where the inner one's
//! rules begin. That can fail or hang. The last result is then used, and the path is tried again
//! later.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use flitfs_runtime::Workers;

use crate::Export;
use crate::export::{self, BackendInstance, ExportTable, NestedExport, ResolvedPath, TableError};
use crate::hang_guard::HangGuard;
use crate::policy::Advice;
use crate::service::NfsService;
use crate::stalls::Stalls;

pub(crate) struct TableInstaller {
    pub(crate) service: Arc<NfsService>,
    pub(crate) instance_opener: InstanceOpener,
    /// Signs the handles of the pseudo file system.
    key: [u8; 16],
    lists_exports_to_all: bool,
    /// The embedder's advice, which overrides each loader's default.
    advice: Option<&'static Advice>,
    /// The latest resolved path of each nested export.
    resolved: HashMap<NestedKey, ResolvedPath>,
    resolve_guard: HangGuard<NestedKey, Option<ResolvedPath>>,
    /// A copy of the table in force, without its resolved paths. It is kept for another attempt
    /// while any of those paths is missing or out of date.
    unresolved_table: Option<ExportTable>,
}

/// Identifies a nested export by the outer export's back end instance, and the path from its top.
type NestedKey = (u64, PathBuf);

/// Opens back ends, and arranges that they are watched for stalls and closed on other threads.
#[derive(Clone)]
pub(crate) struct InstanceOpener {
    pub(crate) stalls: Arc<Stalls>,
    closers: Workers,
}

impl TableInstaller {
    pub(crate) fn new(
        service: NfsService,
        key: [u8; 16],
        lists_exports_to_all: bool,
        advice: Option<&'static Advice>,
    ) -> Self {
        Self {
            service: Arc::new(service),
            instance_opener: InstanceOpener {
                stalls: Arc::default(),
                // There is no limit, because any number of back ends may hang. Each has a thread
                // only while it closes.
                closers: Workers::new("flitfs-close", usize::MAX),
            },
            key,
            lists_exports_to_all,
            advice,
            resolved: HashMap::new(),
            resolve_guard: HangGuard::for_quick_tasks(),
            unresolved_table: None,
        }
    }

    /// The embedder's advice, or else `default`.
    pub(super) fn advice_or(&self, default: &'static Advice) -> &'static Advice {
        self.advice.unwrap_or(default)
    }

    /// Builds a table of `exports`, with the server's settings and advice.
    pub(super) fn table(
        &self,
        mut exports: Vec<export::ServedExport>,
        default_advice: &'static Advice,
    ) -> Result<ExportTable, TableError> {
        let advice = self.advice_or(default_advice);
        for rule in exports.iter_mut().flat_map(|export| &mut export.rules) {
            rule.options.advice = advice;
        }
        let mut table = ExportTable::new(exports, self.key, advice)?;
        table.lists_exports_to_all = self.lists_exports_to_all;
        Ok(table)
    }

    /// Puts `table` in force. If the path to a nested export cannot be resolved, the earlier result
    /// is used until [`Self::retry_unresolved`] succeeds.
    pub(super) fn install(&mut self, table: ExportTable) {
        let missing = self.resolve_nested(&table);
        self.unresolved_table = if missing.is_empty() {
            None
        } else {
            Some(table.clone())
        };
        self.replace(table);
    }

    /// Like [`Self::install`], but changes nothing if the path to some nested export has never been
    /// resolved. The error is that path.
    pub(super) fn install_if_resolved(&mut self, table: ExportTable) -> Result<(), PathBuf> {
        let earlier = self.resolved.clone();
        let mut missing = self.resolve_nested(&table).into_iter();
        if let Some(nested) =
            missing.find(|nested| !earlier.contains_key(&nested_key(&table, nested)))
        {
            self.resolved = earlier;
            return Err(table.exports[nested.outer].paths[0].join(nested.path));
        }
        self.replace(table);
        Ok(())
    }

    /// Tries again to resolve the paths that failed, and installs the table anew if anything
    /// changed.
    pub(super) fn retry_unresolved(&mut self) {
        let Some(table) = self.unresolved_table.take() else {
            return;
        };
        let earlier = self.resolved.clone();
        if !self.resolve_nested(&table).is_empty() {
            self.unresolved_table = Some(table.clone());
        }
        if self.resolved != earlier {
            self.replace(table);
        }
    }

    /// Releases the back ends of the exports at `paths`. Calls on those exports wait for the next
    /// table.
    pub(super) fn suspend(&mut self, paths: &[&Path]) {
        self.unresolved_table = None;
        self.service.replace(self.service.table().reopening(paths));
    }

    /// Resolves the path to each nested export, and returns the exports for which that failed.
    fn resolve_nested(&mut self, table: &ExportTable) -> Vec<NestedExport> {
        let mut nested = table.nested();
        let mut answers = self.resolve_guard.run_all(nested.iter().map(|nested| {
            let instance = table.exports[nested.outer].instance.clone();
            let path = nested.path.clone();
            let find = move || {
                let mut runtime = tokio::runtime::Builder::new_current_thread();
                let runtime = runtime.enable_all().build().ok()?;
                runtime.block_on(instance.resolve_path(&path)).ok()
            };
            (nested_key(table, nested), find)
        }));
        let mut earlier = std::mem::take(&mut self.resolved);
        nested.retain(|nested| {
            let key = nested_key(table, nested);
            let found = answers.remove(&key).flatten();
            let is_missing = found.is_none();
            if let Some(way) = found.or_else(|| earlier.remove(&key)) {
                self.resolved.insert(key, way);
            }
            is_missing
        });
        nested
    }

    fn replace(&self, mut table: ExportTable) {
        for nested in table.nested() {
            table.set_resolved_path(&nested, self.resolved.get(&nested_key(&table, &nested)));
        }
        let earlier = self.service.table();
        let known = self.obstacles(&earlier);
        for obstacle in self.obstacles(&table).difference(&known) {
            tracing::warn!("{obstacle}");
        }
        table.inherit_tags(&earlier);
        drop(earlier);
        self.service.replace(table);
    }

    /// A message for each export that some of its clients can never use, for want of a keytab or a
    /// certificate.
    fn obstacles(&self, table: &ExportTable) -> BTreeSet<String> {
        let mut obstacles = BTreeSet::new();
        for export in &table.exports {
            let rules = export.rules.iter();
            let causes = rules.filter_map(|rule| {
                self.service
                    .security()
                    .obstacle(&rule.options, table.advice)
            });
            obstacles
                .extend(causes.map(|why| format!("{:?} cannot be used: {why}", export.paths[0])));
        }
        obstacles
    }
}

fn nested_key(table: &ExportTable, nested: &NestedExport) -> NestedKey {
    (table.exports[nested.outer].instance.id, nested.path.clone())
}

impl InstanceOpener {
    /// Opens the back end of `export`, which the log calls `name`. `earlier` is the back end of the
    /// export that it replaces.
    pub(super) fn open(
        &self,
        export: &Export,
        name: &Path,
        earlier: Option<&BackendInstance>,
    ) -> io::Result<Arc<BackendInstance>> {
        let instance = Arc::new(export.open(earlier, Some(self.closers.clone()))?);
        self.stalls.watch(name, &instance);
        Ok(instance)
    }

    /// Waits for the back ends that are closing. Returns whether they all did so in time.
    pub(crate) fn await_closing(&self, timeout: Duration) -> bool {
        self.closers.wait_until_idle(timeout)
    }
}
