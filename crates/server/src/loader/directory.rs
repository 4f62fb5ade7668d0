//! Follows the one directory of [`Builder::start_directory`](crate::Builder::start_directory).

use std::path::{Path, PathBuf};
use std::sync::Arc;

use flitfs_fs::LocalFs;
use parking_lot::Mutex;
use tracing::{error, info};

use super::local::{Local, OPEN_HEAD_START, OPEN_PATIENCE, ensure_at};
use super::{BoxError, Publisher, Stores};
use crate::Export;
use crate::exports_file::find_directory;
use crate::policy::{Advice, Clients, Exclusion};
use crate::probes::{NO_ANSWER, Probes};

pub(crate) struct DirectoryLoader {
    pub(crate) publisher: Publisher,
    opener: Arc<Opener>,
    /// What is served. It stays in service when it is renamed.
    served: Option<Local>,
    /// Why nothing is served, so that each cause is logged once.
    error: Option<String>,
    checks: Probes<(), bool>,
    opens: Probes<(), Result<Local, BoxError>>,
}

struct Opener {
    path: PathBuf,
    stores: Stores,
    export: Box<dyn Fn(Arc<LocalFs>) -> Export + Send + Sync>,
    reopen: Mutex<Box<Reopen>>,
}

type Reopen = dyn FnMut(&Path) -> Result<(LocalFs, [u8; 16]), BoxError> + Send;

impl DirectoryLoader {
    /// `export` gives the terms on which a directory is served, but for its key.
    pub(crate) fn new(
        publisher: Publisher,
        path: &Path,
        export: impl Fn(Arc<LocalFs>) -> Export + Send + Sync + 'static,
        reopen: Box<Reopen>,
    ) -> Self {
        Self {
            opener: Arc::new(Opener {
                path: path.to_owned(),
                stores: publisher.stores.clone(),
                export: Box::new(export),
                reopen: Mutex::new(reopen),
            }),
            publisher,
            served: None,
            error: None,
            checks: Probes::brief(),
            opens: Probes::new(OPEN_HEAD_START, OPEN_PATIENCE),
        }
    }

    /// Serves the first directory.
    pub(crate) fn load(&mut self, fs: LocalFs, key: [u8; 16]) -> Result<(), BoxError> {
        self.serve(self.opener.adopt(fs, key)?)
    }

    pub(crate) fn refresh(&mut self) {
        if let Some(local) = self.served.clone() {
            if self.checks.run((), move || local.fs().is_in_place()) != Some(false) {
                return;
            }
            // The next one may have the same state directory.
            self.publisher.suspend(&[Path::new("/")]);
            if let Some(local) = self.served.take() {
                local.retire(&self.opener.path).await_closing();
            }
        }
        let opener = self.opener.clone();
        let opened = self.opens.run((), move || opener.reopen());
        let opened = opened.unwrap_or_else(|| Err(NO_ANSWER.into()));
        let error = opened.and_then(|local| self.serve(local)).err();
        let (error, path) = (error.map(|it| it.to_string()), &self.opener.path);
        match &error {
            None => info!("{path:?} is another directory than before, and is served"),
            Some(why) if error != self.error => {
                error!("cannot serve {path:?} for now: {why}");
                self.serve_nothing();
            }
            Some(_) => {}
        }
        self.error = error;
    }

    fn serve(&mut self, local: Local) -> Result<(), BoxError> {
        let export = (self.opener.export)(local.fs()).served_from(local.store.clone());
        let table = self.publisher.table(vec![export], Advice::COMMAND_LINE)?;
        self.publisher.publish(table);
        self.served = Some(local);
        Ok(())
    }

    fn serve_nothing(&mut self) {
        let table = self.publisher.table(Vec::new(), Advice::COMMAND_LINE);
        let mut table = table.expect("only an export can fail");
        table.exclusions.push(Exclusion {
            path: "/".into(),
            clients: vec![(Clients::Anyone, false)],
            is_root: false,
            is_awaited: false,
        });
        self.publisher.publish(table);
    }
}

impl Opener {
    /// This waits for the file system.
    fn reopen(&self) -> Result<Local, BoxError> {
        find_directory(&self.path)?;
        let (fs, key) = self.reopen.lock()(&self.path)?;
        ensure_at(&fs, &self.path)?;
        self.adopt(fs, key)
    }

    fn adopt(&self, fs: LocalFs, key: [u8; 16]) -> Result<Local, BoxError> {
        Local::new(fs, |fs| {
            let export = (self.export)(fs).key(key);
            Ok(self.stores.open(&export, &self.path, None)?)
        })
    }
}
