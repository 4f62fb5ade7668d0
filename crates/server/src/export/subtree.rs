//! `subtree_check`: a handle is stale for a caller who may not search every directory above its
//! file.
//!
//! As in Linux nfsd (`nfsd_acceptable`), the directories that count reach up to the top of the
//! export or of the file's mount, and one hard link that passes is enough.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use flitfs_fs::{Attributes, Error, Name, Result};

use super::context::{ExportContext, FileContext};
use super::{Node, permission};

/// A condition on a file's path.
#[derive(Clone, Copy)]
pub(super) enum PathTest {
    /// The caller may search every directory on the path.
    Searchable,
    /// The path passes through no directory that is excluded for the client.
    NotExcluded,
}

impl FileContext<'_> {
    pub(super) async fn check_subtree(&self) -> Result<()> {
        if self.caller().uid == 0 || self.any_path(PathTest::Searchable).await? {
            return Ok(());
        }
        let uid = self.caller().uid;
        self.request.log_refusal(format_args!(
            "{:?} has subtree_check, and user {uid} may not search a directory above the file",
            self.export.paths[0]
        ));
        Err(Error::Stale)
    }

    /// Whether one of the file's paths in the export passes `test`. An open file that has lost all
    /// its names passes too.
    pub(super) async fn any_path(&self, test: PathTest) -> Result<bool> {
        let mut paths = self.fs.paths(&self.as_caller(), self.node).await?;
        for _ in 0..ATTEMPTS_MAX {
            for path in &paths {
                let passes = match test {
                    PathTest::Searchable => self.may_search_above(path).await?,
                    PathTest::NotExcluded => !self.excluded().any(|dir| path.starts_with(dir)),
                };
                if passes {
                    return Ok(true);
                }
            }
            // A concurrent rename must not fail the test, so it is repeated if the paths changed.
            let tested = std::mem::replace(
                &mut paths,
                self.fs.paths(&self.as_caller(), self.node).await?,
            );
            if paths == tested {
                return Ok(self
                    .fs
                    .attributes(&self.as_caller(), self.node)
                    .await?
                    .links
                    == 0);
            }
        }
        Err(Error::TryLater)
    }

    async fn may_search_above(&self, path: &Path) -> Result<bool> {
        let cx = self.as_server();
        let mount = self.fs.mount(self.node);
        let mut id = self.fs.root();
        let mut names = path.iter().peekable();
        while let Some(name) = names.next() {
            let (dir, attributes) = match self.fs.resolve(&cx, &id).await {
                Err(Error::Stale) => return Ok(false),
                found => found?,
            };
            if self.fs.mount(&dir) == mount && !self.may_search(&dir, &attributes).await? {
                return Ok(false);
            }
            let name = Name::new(name.as_bytes()).map_err(|_| Error::Invalid)?;
            if names.peek().is_some() {
                id = match self.fs.lookup(&cx, &dir, name).await {
                    Err(Error::NotFound | Error::NotDirectory) => return Ok(false),
                    found => found?.id,
                };
            }
        }
        Ok(true)
    }
}

impl ExportContext<'_> {
    async fn may_search(&self, dir: &Node, attributes: &Attributes) -> Result<bool> {
        Ok(self
            .evaluate_on(dir, attributes, permission::search)
            .await?
            .is_ok()
            && self.fs.access(&self.as_caller(), dir).await?.execute)
    }
}

const ATTEMPTS_MAX: usize = 8;
