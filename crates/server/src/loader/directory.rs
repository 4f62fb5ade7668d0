//! Serves the one directory of [`Builder::start_directory`](crate::Builder::start_directory), and
//! reopens its path after a mount or an unmount.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use flitfs_fs::LocalFs;
use parking_lot::Mutex;
use tracing::{error, info};

use super::open_directory::{OPEN_HANDOVER_AFTER, OPEN_TIMEOUT, OpenDirectory, ensure_at};
use super::{BoxError, InstanceOpener, TableInstaller};
use crate::Export;
use crate::exports_file::find_directory;
use crate::hang_guard::{HangGuard, NO_ANSWER};
use crate::policy::{Advice, Clients, Exclusion};

pub(crate) struct DirectoryLoader {
    pub(crate) installer: TableInstaller,
    reopener: Arc<Reopener>,
    /// The directory that is served. It stays in service if it is renamed.
    served: Option<OpenDirectory>,
    /// Why nothing is served, so that each cause is logged once.
    error: Option<String>,
    check_guard: HangGuard<(), bool>,
    open_guard: HangGuard<(), Result<OpenDirectory, BoxError>>,
}

struct Reopener {
    path: PathBuf,
    instance_opener: InstanceOpener,
    export: Box<dyn Fn(Arc<LocalFs>) -> Export + Send + Sync>,
    reopen: Mutex<Box<Reopen>>,
}

type Reopen = dyn FnMut(&Path) -> Result<(LocalFs, [u8; 16]), BoxError> + Send;

impl DirectoryLoader {
    /// `export` makes an export of a directory, with everything set except its key.
    pub(crate) fn new(
        installer: TableInstaller,
        path: &Path,
        export: impl Fn(Arc<LocalFs>) -> Export + Send + Sync + 'static,
        reopen: Box<Reopen>,
    ) -> Self {
        Self {
            reopener: Arc::new(Reopener {
                path: path.to_owned(),
                instance_opener: installer.instance_opener.clone(),
                export: Box::new(export),
                reopen: Mutex::new(reopen),
            }),
            installer,
            served: None,
            error: None,
            check_guard: HangGuard::for_quick_tasks(),
            open_guard: HangGuard::new(OPEN_HANDOVER_AFTER, OPEN_TIMEOUT),
        }
    }

    /// Serves the first directory.
    pub(crate) fn load(&mut self, fs: LocalFs, key: [u8; 16]) -> Result<(), BoxError> {
        self.serve(self.reopener.open_store(fs, key)?)
    }

    /// Reopens the path if a mount or an unmount has replaced the directory, or if none is served.
    pub(crate) fn refresh(&mut self) {
        if let Some(directory) = self.served.clone() {
            if self
                .check_guard
                .run((), move || directory.fs().is_in_place())
                != Some(false)
            {
                return;
            }
            // Close the old directory first, because the new one may need the same state directory.
            self.installer.suspend(&[Path::new("/")]);
            if let Some(directory) = self.served.take() {
                directory.into_closing(&self.reopener.path).await_closing();
            }
        }
        let reopener = self.reopener.clone();
        let opened = self.open_guard.run((), move || reopener.reopen());
        let opened = opened.unwrap_or_else(|| Err(NO_ANSWER.into()));
        let error = opened.and_then(|directory| self.serve(directory)).err();
        let error = error.map(|error| error.to_string());
        let path = &self.reopener.path;
        match &error {
            None => info!("{path:?} is another directory than before, and is served"),
            Some(why) if error != self.error => {
                error!("cannot serve {path:?} for now: {why}");
                self.serve_nothing(why);
            }
            Some(_) => {}
        }
        self.error = error;
    }

    fn serve(&mut self, directory: OpenDirectory) -> Result<(), BoxError> {
        let export = (self.reopener.export)(directory.fs()).served_from(directory.instance.clone());
        let table = self.installer.table(vec![export], Advice::BUILDER)?;
        self.installer.install(table);
        self.served = Some(directory);
        Ok(())
    }

    fn serve_nothing(&mut self, why: &str) {
        let table = self.installer.table(Vec::new(), Advice::BUILDER);
        let mut table = table.expect("only an export can fail");
        table.exclusions.push(Exclusion {
            path: "/".into(),
            clients: vec![(Clients::Anyone, false)],
            is_root: false,
            is_awaited: false,
            causes: vec![why.to_owned()],
        });
        self.installer.install(table);
    }
}

impl Reopener {
    /// Opens the directory that is at the path now. This blocks on its file system.
    fn reopen(&self) -> Result<OpenDirectory, BoxError> {
        find_directory(&self.path)?;
        let (fs, key) = self.reopen.lock()(&self.path)?;
        ensure_at(&fs, &self.path)?;
        self.open_store(fs, key)
    }

    fn open_store(&self, fs: LocalFs, key: [u8; 16]) -> Result<OpenDirectory, BoxError> {
        OpenDirectory::new(fs, |fs| {
            let export = (self.export)(fs).key(key);
            Ok(self.instance_opener.open(&export, &self.path, None)?)
        })
    }
}
