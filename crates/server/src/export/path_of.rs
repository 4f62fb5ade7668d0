//! The path of a file, for the server's own reports.

use std::path::PathBuf;

use flitfs_fs::{Access, Caller, Context};

use super::{BackendInstance, FileId, OpenFile};

impl BackendInstance {
    /// A path from the top of the export to `file`. An `open` of the file spares the search for it.
    /// A volume that is already stuck is not asked.
    pub(crate) async fn path_of(&self, file: FileId, open: Option<&OpenFile>) -> Option<PathBuf> {
        let (fs, id) = (&self.fs, &file.in_back_end());
        if fs.is_stuck(fs.bucket(&id)) {
            return None;
        }
        let cx = Context::new(Caller::ROOT);
        let resolved = match open.and_then(|open| open.held.as_ref()) {
            Some(held) => fs.track(&id, held.resolve(&cx, Access::default())).await,
            None => fs.resolve(&cx, id).await,
        };
        let (node, _) = resolved.ok()?;
        fs.paths(&cx, &node).await.ok()?.into_iter().next()
    }
}
