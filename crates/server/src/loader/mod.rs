//! Keeps what is served in step with the machine: with an exports file, and with the mounts and
//! directories that come and go.
//!
//! An export holds its directory open, so a mount on its path does not show by itself. `monitor`
//! notices changes, and the export is then opened anew. It is another export from then on, with
//! other handles. In the moment between, the back end refuses to change a covered directory.

mod directory;
mod exports;
mod monitor;

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use flitfs_fs::LocalFs;

pub(crate) use self::directory::DirectoryLoader;
pub(crate) use self::exports::ExportsLoader;
pub(crate) use self::monitor::Monitor;
use crate::export::Store;

type BoxError = Box<dyn Error + Send + Sync>;

/// Back ends that have left the table, and may still be serving a call.
///
/// They are held here so that it is the loader that closes them. A back end keeps its state
/// directory locked until it has closed, which takes a while. Were that left to the last call, the
/// loader could neither use the back end again nor open it anew meanwhile.
#[derive(Default)]
struct Retired(Vec<(PathBuf, Arc<Store<LocalFs>>)>);

impl Retired {
    /// Takes back the one that was opened for `path`, if its directory is still there.
    fn take(&mut self, path: &Path) -> Option<Arc<Store<LocalFs>>> {
        let mut stores = self.0.iter();
        let position = stores.position(|(own, store)| own == path && is_at(store.fs(), path))?;
        Some(self.0.swap_remove(position).1)
    }

    /// Closes those that no call is using.
    fn close_unused(&mut self) {
        self.0.retain(|(_, store)| Arc::strong_count(store) > 1);
    }

    /// Waits a moment for the calls on those that `is_awaited` picks, and closes them.
    fn close(&mut self, is_awaited: impl Fn(&LocalFs) -> bool) {
        let deadline = Instant::now() + CALLS_WAIT;
        self.close_unused();
        while self.0.iter().any(|(_, it)| is_awaited(it.fs())) && Instant::now() < deadline {
            std::thread::sleep(CALLS_POLL);
            self.close_unused();
        }
    }
}

/// Whether `fs` is the directory that `path` leads to, without symlinks.
fn is_at(fs: &LocalFs, path: &Path) -> bool {
    fs.is_in_place() && fs.path().is_ok_and(|it| it == path)
}

/// Somebody may have put a symlink in the path since it was checked.
fn ensure_at(fs: &LocalFs, path: &Path) -> Result<(), BoxError> {
    if !is_at(fs, path) {
        return Err("it changed while it was being opened".into());
    }
    Ok(())
}

const CALLS_WAIT: Duration = Duration::from_secs(2);
const CALLS_POLL: Duration = Duration::from_millis(1);
