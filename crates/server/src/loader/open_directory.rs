//! The local directories that a loader has open, or is closing.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use flitfs_fs::LocalFs;

use super::BoxError;
use crate::export::{BackendInstance, CloseSignal};

/// An open directory. Only the back end instance owns the file system, and it closes that on
/// another thread, so dropping this never blocks.
#[derive(Clone)]
pub(super) struct OpenDirectory {
    pub(super) instance: Arc<BackendInstance>,
    fs: Weak<LocalFs>,
}

/// A directory that has left the table. It closes when its last call ends, and keeps its state
/// directory locked until then.
pub(super) struct ClosingDirectory {
    pub(super) path: PathBuf,
    instance: Weak<BackendInstance>,
    fs: Weak<LocalFs>,
    closed: Arc<CloseSignal>,
    /// When to stop waiting for it to close.
    deadline: Instant,
}

impl OpenDirectory {
    /// Takes over `fs`. `open` wraps it in a back end instance.
    pub(super) fn new(
        fs: LocalFs,
        open: impl FnOnce(Arc<LocalFs>) -> Result<Arc<BackendInstance>, BoxError>,
    ) -> Result<Self, BoxError> {
        let fs = Arc::new(fs);
        Ok(Self {
            fs: Arc::downgrade(&fs),
            instance: open(fs)?,
        })
    }

    /// The file system. Drop it before `self`, or the caller could become its last owner, and block
    /// while it closes.
    pub(super) fn fs(&self) -> Arc<LocalFs> {
        self.fs.upgrade().expect("the instance holds it")
    }

    pub(super) fn into_closing(self, path: &Path) -> ClosingDirectory {
        ClosingDirectory {
            path: path.to_owned(),
            instance: Arc::downgrade(&self.instance),
            closed: self.instance.closed(),
            fs: self.fs,
            deadline: Instant::now() + CLOSE_WAIT,
        }
    }
}

impl ClosingDirectory {
    /// Takes the directory back into use, unless its last user has already dropped it.
    pub(super) fn reuse(&self) -> Option<OpenDirectory> {
        let instance = self.instance.upgrade()?;
        let fs = self.fs.clone();
        Some(OpenDirectory { instance, fs })
    }

    pub(super) fn is(&self, directory: &OpenDirectory) -> bool {
        self.fs.ptr_eq(&directory.fs)
    }

    /// Restarts the wait, for a directory that the table in force has only just released.
    pub(super) fn extend_wait(&mut self) {
        self.deadline = Instant::now() + CLOSE_WAIT;
    }

    /// Waits until the directory has closed or its deadline has passed. Returns whether it has
    /// closed.
    pub(super) fn await_closing(&self) -> bool {
        self.closed.wait_until(self.deadline)
    }
}

/// Whether `fs` is the directory that `path` leads to, without symlinks.
pub(super) fn is_at(fs: &LocalFs, path: &Path) -> bool {
    fs.is_in_place() && fs.path().is_ok_and(|actual| actual == path)
}

/// Fails unless `fs` is at `path`. Somebody may have put a symlink in the path since it was
/// checked.
pub(super) fn ensure_at(fs: &LocalFs, path: &Path) -> Result<(), BoxError> {
    if !is_at(fs, path) {
        return Err("it changed while it was being opened".into());
    }
    Ok(())
}

/// Opening a directory writes to the state directory. Of two clones of a disk, the first to do so
/// keeps its fsid, so each gets time to finish before the next begins.
pub(super) const OPEN_HANDOVER_AFTER: Duration = Duration::from_secs(1);
pub(super) const OPEN_TIMEOUT: Duration = Duration::from_secs(5);
const CLOSE_WAIT: Duration = Duration::from_secs(2);
