//! Keeps a client from reaching, through an outer export, a directory that is left out for it.
//!
//! The directory's name is still listed, so that a copy of the outer export fails there and does
//! not take it for deleted. It goes by paths, so it holds for a directory that is yet to be made.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use flitfs_fs::{Error, FileId, Name, Result};

use super::context::{ExportContext, FileContext};
use super::subtree::PathTest;
use super::{Entry, Protocol};

impl FileContext<'_> {
    /// Refuses a file that lies in such a directory.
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

    /// What a lookup of `name` gives if that is such a directory: only a way on to other exports.
    pub(super) async fn excluded_child(&self, name: Name<'_>) -> Result<Option<Entry>> {
        let Some(path) = self
            .excluded_at(name, |excluded, child| excluded == child)
            .await?
        else {
            return Ok(None);
        };
        let (request, view) = (self.request, self.request.view);
        match view.table.tree.find(&self.export.paths[0].join(path)) {
            Some(path_node)
                if request.protocol == Protocol::V4 && view.leads_to_export(path_node.number) =>
            {
                Ok(Some(request.enter(path_node).await?.entry()))
            }
            _ => Err(self.refuse(path)),
        }
    }

    /// Refuses the directory beneath a `mountpoint` whose disk has just gone. The next table will
    /// leave it out, but clients look it up again as soon as their handles on the disk go stale.
    pub(super) async fn ensure_still_mounted(&self, name: Name<'_>, child: &FileId) -> Result<()> {
        let table = &self.request.view.table;
        if let Some(way) = self.tree_number()
            && let Some(path_node) = table.tree.child(way, name.as_bytes())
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

    /// Refuses to make a file where such a directory belongs.
    pub(super) async fn ensure_may_add(&self, name: Name<'_>) -> Result<()> {
        let excluded = self
            .excluded_at(name, |excluded, child| excluded == child)
            .await?;
        excluded.map_or(Ok(()), |path| Err(self.refuse(path)))
    }

    /// Refuses to move or replace such a directory, or one above it.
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
            .find(|it| children.iter().any(|child| matches(it, child))))
    }
}

impl ExportContext<'_> {
    /// The directories inside this export that are left out for the client, from its top.
    pub(super) fn excluded(&self) -> impl Iterator<Item = &Path> {
        let view = self.request.view;
        let paths = view.exclusions().map(|it| &*it.path);
        let paths = paths.chain(view.undecided_paths());
        let inside = paths.filter_map(|path| path.strip_prefix(&self.export.paths[0]).ok());
        inside.filter(|path| !path.as_os_str().is_empty())
    }

    fn refuse(&self, excluded: &Path) -> Error {
        let path = self.export.paths[0].join(excluded);
        let why = if self.request.view.is_unresolved(&path) {
            "is an export that cannot be looked up from the one around it for now"
        } else if self.request.view.undecided_paths().any(|it| it == path) {
            "depends on the name or a netgroup of that host, which cannot be looked up"
        } else {
            "is left out for that host; the log says why"
        };
        self.request.log_refusal(format_args!("{path:?} {why}"));
        Error::AccessDenied
    }
}
