//! What a server was started with.

use std::path::PathBuf;

use flitfs_server::Exports;

pub(super) struct Served {
    pub(super) source: Source,
    /// `None` if the state is kept in memory.
    pub(super) state_dir: Option<PathBuf>,
}

pub(super) enum Source {
    Directory { dir: PathBuf, acts_as_caller: bool },
    Exports { file: PathBuf, exports: Exports },
}
