//! Keeps the export table in step with its source. There is a loader for each kind of source: a set
//! of [`Export`](crate::Export)s, an exports file, or one directory. Each builds tables, and
//! `installer` puts them in force.
//!
//! A local export holds its directory open, so it would not see a mount on its path.
//! `mount_monitor` notices such changes, and the loader then opens the path again. The result is a
//! different export, with different handles. Until then, the back end refuses to change a directory
//! that a mount has covered.
//!
//! Any file system may hang, so a loader touches one only through a
//! [`HangGuard`](crate::hang_guard::HangGuard). An export that stops answering keeps its back end.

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
