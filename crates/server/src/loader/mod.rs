//! Keeps what is served in step with its description: a set of exports, an exports file, or one
//! directory. Each loader makes [`Export`](crate::Export)s, and `installer` puts them in force.
//!
//! A local export holds its directory open, so a mount on its path does not show by itself.
//! `monitor` notices changes, and the export is then opened anew. It is another export from then on,
//! with other handles. In the moment between, the back end refuses to change a covered directory.
//!
//! Any file system may hang, so a loader touches them only through [`HangGuard`](crate::hang_guard::HangGuard).
//! An export that is served and does not answer keeps its back end.

mod directory;
mod directory_cache;
mod exports;
mod installer;
mod mount_monitor;
mod open_directory;
mod set;

use std::error::Error;

pub(crate) use self::directory::DirectoryLoader;
pub(crate) use self::exports::ExportsLoader;
pub(crate) use self::installer::{InstanceOpener, TableInstaller};
pub(crate) use self::mount_monitor::MountMonitor;
pub(crate) use self::set::SetLoader;

pub(crate) type BoxError = Box<dyn Error + Send + Sync>;
