//! Follows the one directory of [`Builder::start_directory`].

use std::path::{Path, PathBuf};
use std::sync::Arc;

use flitfs_fs::LocalFs;
use tracing::{error, info};

use super::{BoxError, Retired, ensure_at};
use crate::Builder;
use crate::export::{Store, Table};
use crate::exports_file::find_directory;
use crate::policy::Source;
use crate::service::Nfs;

pub(crate) struct DirectoryLoader<R> {
    builder: Builder,
    service: Arc<Nfs<LocalFs>>,
    reopen: R,
    path: PathBuf,
    /// What is served. It stays in service when it is renamed.
    store: Option<Arc<Store<LocalFs>>>,
    /// Why nothing is served, so that each cause is logged once.
    error: Option<String>,
    retired: Retired,
}

impl<R: FnMut(&Path) -> Result<(LocalFs, [u8; 16]), BoxError>> DirectoryLoader<R> {
    pub(crate) fn new(
        builder: Builder,
        service: Arc<Nfs<LocalFs>>,
        path: &Path,
        store: Arc<Store<LocalFs>>,
        reopen: R,
    ) -> Self {
        Self {
            builder,
            service,
            reopen,
            path: path.to_owned(),
            store: Some(store),
            error: None,
            retired: Retired::default(),
        }
    }

    pub(crate) fn refresh(&mut self) {
        self.retired.close_unused();
        if let Some(store) = self.store.take_if(|it| !it.fs().is_in_place()) {
            // The next one may have the same state directory.
            self.service.replace(Table::interim());
            self.retired.0.push((self.path.clone(), store));
            self.retired.close(|_| true);
        }
        if self.store.is_some() {
            return;
        }
        let (opened, path) = (self.open(), &self.path);
        match opened {
            Ok(table) => {
                self.store = Some(table.exports[0].store.clone());
                self.error = None;
                self.service.replace(table);
                info!("{path:?} is another directory than before, and is served");
            }
            Err(error) => {
                let error = error.to_string();
                if self.error.as_ref() != Some(&error) {
                    self.service.replace(Table::empty(Source::Builder));
                    error!("cannot serve {path:?} for now: {error}");
                    self.error = Some(error);
                }
            }
        }
    }

    fn open(&mut self) -> Result<Table<LocalFs>, BoxError> {
        find_directory(&self.path)?;
        let (fs, key) = (self.reopen)(&self.path)?;
        ensure_at(&fs, &self.path)?;
        Ok(self.builder.clone().key(key).table(Arc::new(fs))?)
    }
}
