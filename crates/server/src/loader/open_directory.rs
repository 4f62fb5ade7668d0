//! The directories of this machine that a loader has open, or has had.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use flitfs_fs::LocalFs;

use super::BoxError;
use crate::export::{Closed, Store};

/// An open directory. Only its store owns the file system, so dropping this never waits.
#[derive(Clone)]
pub(super) struct OpenDirectory {
    pub(super) store: Arc<Store>,
    fs: Weak<LocalFs>,
}

/// A directory that has left the table. It closes when its last call ends, and keeps its state
/// directory locked until then.
pub(super) struct ClosingDirectory {
    pub(super) path: PathBuf,
    store: Weak<Store>,
    fs: Weak<LocalFs>,
    closed: Arc<Closed>,
    /// Until when it is worth waiting for.
    deadline: Instant,
}

impl OpenDirectory {
    /// `open` makes the store of `fs`.
    pub(super) fn new(
        fs: LocalFs,
        open: impl FnOnce(Arc<LocalFs>) -> Result<Arc<Store>, BoxError>,
    ) -> Result<Self, BoxError> {
        let fs = Arc::new(fs);
        Ok(Self {
            fs: Arc::downgrade(&fs),
            store: open(fs)?,
        })
    }

    /// Drop the result before `self`.
    pub(super) fn fs(&self) -> Arc<LocalFs> {
        self.fs.upgrade().expect("the store holds it")
    }

    pub(super) fn into_closing(self, path: &Path) -> ClosingDirectory {
        ClosingDirectory {
            path: path.to_owned(),
            store: Arc::downgrade(&self.store),
            closed: self.store.closed(),
            fs: self.fs,
            deadline: Instant::now() + CLOSE_WAIT,
        }
    }
}

impl ClosingDirectory {
    /// The directory, unless it has begun to close.
    pub(super) fn reuse(&self) -> Option<OpenDirectory> {
        let (store, fs) = (self.store.upgrade()?, self.fs.clone());
        Some(OpenDirectory { store, fs })
    }

    pub(super) fn is(&self, directory: &OpenDirectory) -> bool {
        self.fs.ptr_eq(&directory.fs)
    }

    /// Starts the wait anew, for one that the table in force has only now let go of.
    pub(super) fn extend_wait(&mut self) {
        self.deadline = Instant::now() + CLOSE_WAIT;
    }

    /// Waits a moment for it to close, if it was retired just now. Returns whether it has.
    pub(super) fn await_closing(&self) -> bool {
        self.closed.wait_until(self.deadline)
    }
}

/// Whether `fs` is the directory that `path` leads to, without symlinks.
pub(super) fn is_at(fs: &LocalFs, path: &Path) -> bool {
    fs.is_in_place() && fs.path().is_ok_and(|it| it == path)
}

/// Somebody may have put a symlink in the path since it was checked.
pub(super) fn ensure_at(fs: &LocalFs, path: &Path) -> Result<(), BoxError> {
    if !is_at(fs, path) {
        return Err("it changed while it was being opened".into());
    }
    Ok(())
}

/// Opening writes to the state directory. Of two clones, the first to do so keeps its fsid, so
/// each gets time to finish before the next begins.
pub(super) const OPEN_HANDOVER_AFTER: Duration = Duration::from_secs(1);
pub(super) const OPEN_TIMEOUT: Duration = Duration::from_secs(5);
const CLOSE_WAIT: Duration = Duration::from_secs(2);
