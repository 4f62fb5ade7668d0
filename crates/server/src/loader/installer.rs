//! Opens exports, and puts them in force.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use flitfs_runtime::Workers;

use crate::Export;
use crate::export::{self, ExportTable, Nested, Store, TableError, Way};
use crate::hang_guard::HangGuard;
use crate::policy::Advice;
use crate::service::Nfs;
use crate::stalls::Stalls;

pub(crate) struct TableInstaller {
    pub(crate) service: Arc<Nfs>,
    pub(crate) instance_opener: InstanceOpener,
    /// Signs the handles of the pseudo file system.
    key: [u8; 16],
    lists_exports_to_all: bool,
    /// The embedder's advice, which overrides each loader's default.
    advice: Option<&'static Advice>,
    /// The latest answers for the exports that are nested now.
    resolved: HashMap<NestedKey, Way>,
    resolve_guard: HangGuard<NestedKey, Option<Way>>,
    /// The table in force, before any export was placed in it, if some of those answers are missing
    /// or old.
    unresolved_table: Option<ExportTable>,
}

/// The boot of the outer export's store, and the path from its top.
type NestedKey = (u64, PathBuf);

/// Opens a server's stores, so that they are watched for stalls and closed on threads of their own.
#[derive(Clone)]
pub(crate) struct InstanceOpener {
    pub(crate) stalls: Arc<Stalls>,
    closers: Workers,
}

impl TableInstaller {
    pub(crate) fn new(
        service: Nfs,
        key: [u8; 16],
        lists_exports_to_all: bool,
        advice: Option<&'static Advice>,
    ) -> Self {
        Self {
            service: Arc::new(service),
            instance_opener: InstanceOpener {
                stalls: Arc::default(),
                // Any number of them may hang, and each has a thread only while it closes.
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

    pub(super) fn table(
        &self,
        mut exports: Vec<export::ServedExport>,
        default_advice: &'static Advice,
    ) -> Result<ExportTable, TableError> {
        let advice = self.advice.unwrap_or(default_advice);
        for rule in exports.iter_mut().flat_map(|export| &mut export.rules) {
            rule.options.advice = advice;
        }
        let mut table = ExportTable::new(exports, self.key, advice)?;
        table.lists_exports_to_all = self.lists_exports_to_all;
        Ok(table)
    }

    /// Puts `table` in force. Where the way to a nested export cannot be found, the earlier one
    /// stands in for it until [`Self::retry_unresolved`] finds it.
    pub(super) fn install(&mut self, table: ExportTable) {
        let missing = self.resolve_nested(&table);
        self.unresolved_table = (!missing.is_empty()).then(|| table.clone());
        self.replace(table);
    }

    /// Like [`Self::install`], but it does nothing and returns the path of a nested export if the
    /// way to that has never been found.
    pub(super) fn install_if_resolved(&mut self, table: ExportTable) -> Result<(), PathBuf> {
        let earlier = self.resolved.clone();
        let mut missing = self.resolve_nested(&table).into_iter();
        if let Some(nested) = missing.find(|it| !earlier.contains_key(&nested_key(&table, it))) {
            self.resolved = earlier;
            return Err(table.exports[nested.outer].paths[0].join(nested.path));
        }
        self.replace(table);
        Ok(())
    }

    /// Looks again for the ways that were not found.
    pub(super) fn retry_unresolved(&mut self) {
        let Some(table) = self.unresolved_table.take() else {
            return;
        };
        let earlier = self.resolved.clone();
        self.unresolved_table = (!self.resolve_nested(&table).is_empty()).then(|| table.clone());
        if self.resolved != earlier {
            self.replace(table);
        }
    }

    /// Lets go of the stores of the exports at `paths`. Their calls wait for the next table.
    pub(super) fn suspend(&mut self, paths: &[&Path]) {
        self.unresolved_table = None;
        self.service.replace(self.service.table().reopening(paths));
    }

    /// Brings the ways up to date, and returns the exports for which that failed.
    fn resolve_nested(&mut self, table: &ExportTable) -> Vec<Nested> {
        let mut nested = table.nested();
        let mut answers = self.resolve_guard.run_all(nested.iter().map(|nested| {
            let store = table.exports[nested.outer].store.clone();
            let path = nested.path.clone();
            let find = move || {
                let mut runtime = tokio::runtime::Builder::new_current_thread();
                let runtime = runtime.enable_all().build().ok()?;
                runtime.block_on(store.find_way(&path)).ok()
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
            table.place(&nested, self.resolved.get(&nested_key(&table, &nested)));
        }
        table.succeed(&self.service.table());
        self.service.replace(table);
    }
}

fn nested_key(table: &ExportTable, nested: &Nested) -> NestedKey {
    (table.exports[nested.outer].store.boot, nested.path.clone())
}

impl InstanceOpener {
    /// `name` is what the log calls the export. `earlier` is the store of the one that it succeeds.
    pub(super) fn open(
        &self,
        export: &Export,
        name: &Path,
        earlier: Option<&Store>,
    ) -> io::Result<Arc<Store>> {
        let store = Arc::new(export.open(earlier, Some(self.closers.clone()))?);
        self.stalls.watch(name, &store);
        Ok(store)
    }

    /// Waits for the back ends that are closing. Returns whether they all did so in time.
    pub(crate) fn await_closing(&self, timeout: Duration) -> bool {
        self.closers.wait_until_idle(timeout)
    }
}
