//! Keeps what is served in step with its description: a set of exports, an exports file, or one
//! directory. Each loader makes [`Export`](crate::Export)s, and `publisher` puts them in force.
//!
//! A local export holds its directory open, so a mount on its path does not show by itself.
//! `monitor` notices changes, and the export is then opened anew. It is another export from then on,
//! with other handles. In the moment between, the back end refuses to change a covered directory.
//!
//! Any file system may hang, so a loader touches them only through [`Probes`](crate::probes::Probes).
//! An export that is served and does not answer keeps its back end.

mod directories;
mod directory;
mod exports;
mod local;
mod monitor;
mod publisher;
mod set;

use std::error::Error;

pub(crate) use self::directory::DirectoryLoader;
pub(crate) use self::exports::ExportsLoader;
pub(crate) use self::monitor::Monitor;
pub(crate) use self::publisher::{Publisher, Stores};
pub(crate) use self::set::SetLoader;

pub(crate) type BoxError = Box<dyn Error + Send + Sync>;
