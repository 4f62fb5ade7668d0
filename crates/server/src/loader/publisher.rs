//! Opens exports, and puts them in force.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use flitfs_runtime::Workers;

use crate::Export;
use crate::export::{self, ExportTable, Nested, Store, TableError, Way};
use crate::policy::Advice;
use crate::probes::Probes;
use crate::service::Nfs;
use crate::stalls::Stalls;

pub(crate) struct Publisher {
    pub(crate) service: Arc<Nfs>,
    pub(crate) stores: Stores,
    /// Signs the handles of the pseudo file system.
    key: [u8; 16],
    lists_exports_to_all: bool,
    /// The latest answers for the exports that are nested now.
    ways: HashMap<WayKey, Way>,
    way_probes: Probes<WayKey, Option<Way>>,
    /// The table in force, before any export was placed in it, if some of those answers are missing
    /// or old.
    unsettled: Option<ExportTable>,
}

/// The boot of the outer export's store, and the path from its top.
type WayKey = (u64, PathBuf);

/// Opens a server's stores, so that they are watched for stalls and closed on threads of their own.
#[derive(Clone)]
pub(crate) struct Stores {
    pub(crate) stalls: Arc<Stalls>,
    closers: Workers,
}

impl Publisher {
    pub(crate) fn new(service: Nfs, key: [u8; 16], lists_exports_to_all: bool) -> Self {
        Self {
            service: Arc::new(service),
            stores: Stores {
                stalls: Arc::default(),
                // Any number of them may hang, and each has a thread only while it closes.
                closers: Workers::new("flitfs-close", usize::MAX),
            },
            key,
            lists_exports_to_all,
            ways: HashMap::new(),
            way_probes: Probes::brief(),
            unsettled: None,
        }
    }

    pub(super) fn table(
        &self,
        exports: Vec<export::ServedExport>,
        advice: &'static Advice,
    ) -> Result<ExportTable, TableError> {
        let mut table = ExportTable::new(exports, self.key, advice)?;
        table.lists_exports_to_all = self.lists_exports_to_all;
        Ok(table)
    }

    /// Puts `table` in force. Where the way to a nested export cannot be found, the earlier one
    /// stands in for it until [`Self::settle`] finds it.
    pub(super) fn publish(&mut self, table: ExportTable) {
        let missing = self.find_ways(&table);
        self.unsettled = (!missing.is_empty()).then(|| table.clone());
        self.replace(table);
    }

    /// Like [`Self::publish`], but it does nothing and returns the path of a nested export if the
    /// way to that has never been found.
    pub(super) fn publish_whole(&mut self, table: ExportTable) -> Result<(), PathBuf> {
        let earlier = self.ways.clone();
        let mut missing = self.find_ways(&table).into_iter();
        if let Some(nested) = missing.find(|it| !earlier.contains_key(&way_key(&table, it))) {
            self.ways = earlier;
            return Err(table.exports[nested.outer].paths[0].join(nested.path));
        }
        self.replace(table);
        Ok(())
    }

    /// Looks again for the ways that were not found.
    pub(super) fn settle(&mut self) {
        let Some(table) = self.unsettled.take() else {
            return;
        };
        let earlier = self.ways.clone();
        self.unsettled = (!self.find_ways(&table).is_empty()).then(|| table.clone());
        if self.ways != earlier {
            self.replace(table);
        }
    }

    /// Lets go of the stores of the exports at `paths`. Their calls wait for the next table.
    pub(super) fn suspend(&mut self, paths: &[&Path]) {
        self.unsettled = None;
        self.service.replace(self.service.table().reopening(paths));
    }

    /// Brings the ways up to date, and returns the exports for which that failed.
    fn find_ways(&mut self, table: &ExportTable) -> Vec<Nested> {
        let mut nested = table.nested();
        let mut answers = self.way_probes.run_all(nested.iter().map(|nested| {
            let store = table.exports[nested.outer].store.clone();
            let path = nested.path.clone();
            let find = move || {
                let mut runtime = tokio::runtime::Builder::new_current_thread();
                let runtime = runtime.enable_all().build().ok()?;
                runtime.block_on(store.find_way(&path)).ok()
            };
            (way_key(table, nested), find)
        }));
        let mut earlier = std::mem::take(&mut self.ways);
        nested.retain(|nested| {
            let key = way_key(table, nested);
            let found = answers.remove(&key).flatten();
            let is_missing = found.is_none();
            if let Some(way) = found.or_else(|| earlier.remove(&key)) {
                self.ways.insert(key, way);
            }
            is_missing
        });
        nested
    }

    fn replace(&self, mut table: ExportTable) {
        for nested in table.nested() {
            table.place(&nested, self.ways.get(&way_key(&table, &nested)));
        }
        table.succeed(&self.service.table());
        self.service.replace(table);
    }
}

fn way_key(table: &ExportTable, nested: &Nested) -> WayKey {
    (table.exports[nested.outer].store.boot, nested.path.clone())
}

impl Stores {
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
