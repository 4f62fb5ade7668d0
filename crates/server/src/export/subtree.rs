//! `subtree_check`: a handle is stale for a caller who may not search every directory above its file.
//!
//! As in Linux nfsd (`nfsd_acceptable`), the directories that count reach up to the top of the
//! export or of the file's mount, and one hard link that passes is enough.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use flitfs_fs::{Attributes, Error, FileSystem, Name, Result};

use super::permission;
use super::visit::{At, Visit};

impl<F: FileSystem> At<'_, F> {
    pub(super) fn check_subtree(&self) -> Result<()> {
        if self.caller().uid == 0 || self.any_path(|path| self.may_search_above(path))? {
            return Ok(());
        }
        let uid = self.caller().uid;
        self.actor.log_refusal(format_args!(
            "{:?} has subtree_check, and user {uid} may not search a directory above the file",
            self.export.paths[0]
        ));
        Err(Error::Stale)
    }

    /// Whether one of the file's paths in the export passes `test`. An open file that has lost all
    /// its names passes too.
    pub(super) fn any_path(&self, test: impl Fn(&Path) -> Result<bool>) -> Result<bool> {
        let mut paths = self.fs.paths(&self.cx(), self.node)?;
        for _ in 0..ATTEMPTS_MAX {
            for path in &paths {
                if test(path)? {
                    return Ok(true);
                }
            }
            // A rename during the test is no reason to fail it.
            let tested = std::mem::replace(&mut paths, self.fs.paths(&self.cx(), self.node)?);
            if paths == tested {
                return Ok(self.fs.attributes(&self.cx(), self.node)?.links == 0);
            }
        }
        Err(Error::TryLater)
    }

    fn may_search_above(&self, path: &Path) -> Result<bool> {
        let (cx, mount) = (self.server_cx(), self.fs.mount(self.node));
        let mut next = Some(self.fs.root());
        let mut names = path.iter().peekable();
        while let (Some(id), Some(name)) = (next, names.next()) {
            let (dir, attributes) = match self.fs.resolve(&cx, &id) {
                Err(Error::Stale) => return Ok(false),
                found => found?,
            };
            if self.fs.mount(&dir) == mount && !self.may_search(&dir, &attributes)? {
                return Ok(false);
            }
            let name = Name::new(name.as_bytes()).map_err(|_| Error::Invalid)?;
            next = match names.peek().map(|_| self.fs.lookup(&cx, &dir, name)) {
                Some(Err(Error::NotFound | Error::NotDirectory)) => return Ok(false),
                found => found.transpose()?.map(|entry| entry.id),
            };
        }
        Ok(true)
    }
}

impl<F: FileSystem> Visit<'_, F> {
    fn may_search(&self, dir: &F::Node, attributes: &Attributes) -> Result<bool> {
        Ok(self
            .judge_node(dir, attributes, permission::search)?
            .is_ok()
            && self.fs.access(&self.cx(), dir)?.execute)
    }
}

const ATTEMPTS_MAX: usize = 8;
