//! Keeps a client from reaching an excluded directory through an export around it.
//!
//! A directory is *excluded* for a client if it was meant to be an export but is left out for that
//! client, or if the server cannot tell for now which options apply to it.
//!
//! The directory's name is still listed, so that a copy of the outer export fails there and does
//! not take it for deleted. Exclusion works by path, so it also holds for a directory that does not
//! exist yet.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use flitfs_fs::{Error, FileId, Name, Result};

use super::context::{ExportContext, FileContext};
use super::subtree::PathTest;
use super::{Entry, Protocol};

impl FileContext<'_> {
    /// Refuses a file that lies in an excluded directory.
    pub(super) async fn check_not_excluded(&self) -> Result<()> {
        let first = self.excluded().next();
        let Some(first) = first else {
            return Ok(());
        };
        if self.any_path(PathTest::NotExcluded).await? {
            return Ok(());
        }
        let paths = self.fs.paths(&self.as_caller(), self.node).await?;
        let holds = |dir: &&Path| paths.iter().any(|path| path.starts_with(dir));
        Err(self.refuse(self.excluded().find(holds).unwrap_or(first)))
    }

    /// Handles a lookup of `name` if that is an excluded directory, and returns `None` otherwise.
    /// The lookup is refused, unless NFSv4 must pass through the directory to reach another export.
    pub(super) async fn excluded_child(&self, name: Name<'_>) -> Result<Option<Entry>> {
        let Some(path) = self
            .excluded_at(name, |excluded, child| excluded == child)
            .await?
        else {
            return Ok(None);
        };
        let request = self.request;
        let view = self.request.view;
        match view.table.tree.find(&self.export.paths[0].join(path)) {
            Some(path_node)
                if request.protocol == Protocol::V4 && view.leads_to_export(path_node.number) =>
            {
                Ok(Some(request.enter(path_node).await?.entry()))
            }
            _ => Err(self.refuse(path)),
        }
    }

    /// Refuses the directory that was covered by a `mountpoint` export whose disk has just been
    /// unmounted. The next table will exclude it, but clients look it up again as soon as their
    /// handles on the disk go stale.
    pub(super) async fn ensure_still_mounted(&self, name: Name<'_>, child: &FileId) -> Result<()> {
        let table = &self.request.view.table;
        if let Some(number) = self.tree_number()
            && let Some(path_node) = table.tree.child(number, name.as_bytes())
            && table.mount_points.contains(&path_node.path)
            && self
                .fs
                .mount(&self.fs.resolve(&self.as_caller(), child).await?.0)
                == self.fs.mount(self.node)
        {
            return Err(Error::TryLater);
        }
        Ok(())
    }

    /// Refuses to create a file at the path of an excluded directory.
    pub(super) async fn ensure_may_add(&self, name: Name<'_>) -> Result<()> {
        let excluded = self
            .excluded_at(name, |excluded, child| excluded == child)
            .await?;
        excluded.map_or(Ok(()), |path| Err(self.refuse(path)))
    }

    /// Refuses to move or replace an excluded directory, or a directory above one.
    pub(super) async fn ensure_may_move(&self, name: Name<'_>) -> Result<()> {
        let excluded = self
            .excluded_at(name, |excluded, child| excluded.starts_with(child))
            .await?;
        excluded.map_or(Ok(()), |path| Err(self.refuse(path)))
    }

    /// The first excluded path that `matches` the path of `name` in this directory.
    async fn excluded_at(
        &self,
        name: Name<'_>,
        matches: fn(&Path, &Path) -> bool,
    ) -> Result<Option<&Path>> {
        let name = OsStr::from_bytes(name.as_bytes());
        if !self.excluded().flatten().any(|step| step == name) {
            return Ok(None);
        }
        let dirs = self.fs.paths(&self.as_caller(), self.node).await?;
        let children: Vec<PathBuf> = dirs.iter().map(|dir| dir.join(name)).collect();
        Ok(self
            .excluded()
            .find(|excluded| children.iter().any(|child| matches(excluded, child))))
    }
}

impl ExportContext<'_> {
    /// The client's excluded directories inside this export, as paths relative to its top.
    pub(super) fn excluded(&self) -> impl Iterator<Item = &Path> {
        let view = self.request.view;
        let paths = view.exclusions().map(|exclusion| &*exclusion.path);
        let paths = paths.chain(view.undecided_paths());
        let inside = paths.filter_map(|path| path.strip_prefix(&self.export.paths[0]).ok());
        inside.filter(|path| !path.as_os_str().is_empty())
    }

    /// Logs why the directory `excluded` is refused, and returns the error for it.
    fn refuse(&self, excluded: &Path) -> Error {
        let path = self.export.paths[0].join(excluded);
        let why = if self.request.view.is_unresolved(&path) {
            "is an export that cannot be looked up from the one around it for now"
        } else if self
            .request
            .view
            .undecided_paths()
            .any(|undecided| undecided == path)
        {
            "depends on the name or a netgroup of that host, which cannot be looked up"
        } else {
            "is left out for that host; the log says why"
        };
        self.request.log_refusal(format_args!("{path:?} {why}"));
        Error::AccessDenied
    }
}
