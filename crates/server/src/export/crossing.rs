//! Where an export begins and ends, by the rules of Linux nfsd.
//!
//! A lookup leaves its export only at a mount point. If that is an export of the client's, NFSv4
//! steps into it, and NFSv3 does under `crossmnt` or `nohide`. Any other mount belongs to the outer
//! export under `crossmnt`, and otherwise looks like an empty directory.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use flitfs_fs::{
    self as fs, Access, Attributes, BoxFuture, Context, Error, FileType, Name, Result,
};

use super::object::Body;
use super::tree::Tree;
use super::visit::{At, Visit};
use super::{Entry, FileId, Node, Object, Protocol, RequestContext};

impl RequestContext<'_> {
    /// The top of NFSv4's name space.
    pub(crate) async fn root(&self) -> Result<Object> {
        let top = self.root_path().inspect_err(|_| {
            self.log_refusal("NFSv4 starts at the export with fsid=0, and that host has none");
        })?;
        self.enter(self.view.table.tree.at(top).ok_or(Error::NotFound)?)
            .await
    }

    /// The fileid of the directory that a mount covers, or else the file's own.
    ///
    /// The tops of file systems often share one fileid, which `find` would take for a loop. Only a
    /// search of the parent could tell the true number, and clients need no more than one that is
    /// steady and its own.
    pub(crate) async fn mounted_on_fileid(&self, id: &FileId, file: &Attributes) -> Result<u64> {
        let position = self.view.table.position(id.export);
        let Some(position) = position.filter(|_| file.file_type == FileType::Directory) else {
            return Ok(file.fileid);
        };
        let visit = self.visit(position, position)?;
        if id.file == visit.fs.root() {
            let path = &visit.export.paths[0];
            return Ok(match self.root_path() == Ok(path) {
                true => file.fileid,
                false => stand_in(Tree::number(path)),
            });
        }
        let store = &visit.export.store;
        let top_fsid = store.shown_fsid(store.top_fsid(&visit.cx()).await?);
        if file.fsid == visit.layout.fsid.unwrap_or(top_fsid) {
            return Ok(file.fileid);
        }
        let (node, own) = visit.fs.resolve(&visit.cx(), &id.file).await?;
        let parent = visit.fs.parent(&visit.cx(), &node).await?;
        Ok(match parent.attributes.fsid == own.fsid {
            true => file.fileid,
            false => stand_in(own.fsid),
        })
    }

    /// What NFSv4 has above `path`, which is an export or a pseudo directory. NFSv3 has nothing.
    pub(super) fn above<'a>(&'a self, path: &'a Path) -> BoxFuture<'a, Result<Option<Entry>>> {
        Box::pin(async move {
            let top = self.root_path().ok();
            let top = top.filter(|_| self.protocol == Protocol::V4);
            let Some(way) = top.and_then(|top| path.parent()?.strip_prefix(top).ok()) else {
                return Ok(None);
            };
            let mut dir = self.root().await?;
            for name in way {
                let child = self.lookup(&dir, name.as_bytes()).await?;
                dir = self.resolve(child.id).await?;
            }
            Ok(Some(dir.entry()))
        })
    }

    pub(super) async fn top_of(&self, position: usize) -> Result<Object> {
        let visit = self.visit(position, position)?;
        self.resolve(visit.id(visit.fs.root())).await
    }

    /// Once any export has `fsid=0`, there is no pseudo file system above it.
    fn root_path(&self) -> Result<&Path> {
        let table = &self.view.table;
        let is_own = |&it: &usize| self.view.options(it).is_some_and(|it| it.fsid == Some(0));
        let served = table.roots.iter().copied().find(is_own);
        let served = served.map(|position| &table.exports[position].paths[0]);
        // The exports inside a root that is left out keep their paths.
        let left_out = || Some(&self.view.exclusions().find(|it| it.is_root)?.path);
        match served.or_else(left_out) {
            Some(path) => Ok(path),
            None if table.roots.is_empty() => Ok(Path::new("/")),
            None => Err(Error::NotFound),
        }
    }
}

impl At<'_> {
    /// What the client gets for `name` in this directory. That is looked up with `cx`, unless a
    /// listing has `found` it already.
    pub(super) async fn child(
        &self,
        cx: &Context<'_>,
        name: Name<'_>,
        found: Option<fs::Entry>,
    ) -> Result<Entry> {
        if self.request.view.has_exclusions()
            && let Some(entry) = Box::pin(self.excluded_child(name)).await?
        {
            return Ok(entry);
        }
        let found = match found {
            Some(found) => found,
            None => self.fs.lookup(cx, self.node, name).await?,
        };
        self.ensure_still_mounted(name, &found.id).await?;
        let entry = self.shown_entry(found).await?;
        let is_plain = entry.attributes.fsid == self.file.attributes.fsid
            || self.layout.crosses_mounts && self.way().is_none();
        if is_plain {
            return Ok(entry);
        }
        Box::pin(self.cross(name, entry.id)).await
    }

    /// The number in the tree of this directory, if it leads to another export.
    pub(super) fn way(&self) -> Option<u64> {
        let ways = &self.request.view.table.nests[self.position].ways;
        ways.get(&self.file.id.file).copied()
    }

    /// What the client gets for `name`, which is the file `id` on another file system.
    async fn cross(&self, name: Name<'_>, id: FileId) -> Result<Entry> {
        let (request, table) = (self.request, &self.request.view.table);
        let crosses = self.layout.crosses_mounts;
        let found = self.fs.resolve(&self.cx(), &id.file).await?;
        if self.fs.mount(&found.0) != self.fs.mount(self.node)
            && let Some(branch) = self
                .way()
                .and_then(|way| table.tree.child(way, name.as_bytes()))
        {
            let is_v4 = request.protocol == Protocol::V4;
            let enters = match branch.export.and_then(|it| request.view.options(it)) {
                Some(inner) => is_v4 || crosses || inner.nohide,
                None => is_v4 && !crosses && request.view.leads_anywhere(branch.number),
            };
            if enters {
                return Ok(request.enter(branch).await?.entry());
            }
        }
        match self.admit(id, found, Access::default()).await {
            // A single file is mounted there.
            Err(Error::Stale) => Err(Error::AccessDenied),
            object => Ok(object?.entry()),
        }
    }
}

impl Visit<'_> {
    /// Makes an object of a node of this export's back end, as far as the export reaches.
    pub(super) async fn admit(
        &self,
        id: FileId,
        (node, attributes): (Node, Attributes),
        opened: Access,
    ) -> Result<Object> {
        let (view, export) = (self.request.view, self.position);
        let ruler = match self.fs.mount(&node) {
            0 => export,
            _ if !self.layout.crosses_mounts => {
                return Box::pin(self.cover(id, &node, &attributes)).await;
            }
            // The handle is from before that mount became an export.
            mount => (view.table.nests[export].mounts.get(&mount).copied())
                .filter(|&inner| view.options(inner).is_some())
                .unwrap_or(export),
        };
        let object = Object {
            id,
            attributes: self.shown(attributes).await?,
            body: Body::Real {
                node,
                export,
                ruler,
            },
            opened,
        };
        if view.has_exclusions() {
            Box::pin(self.request.at(&object)?.check_not_excluded()).await?;
        }
        if view.options(ruler).is_some_and(|it| it.checks_subtree) {
            Box::pin(self.request.at(&object)?.check_subtree()).await?;
        }
        Ok(object)
    }

    /// Stands in for the top of a mount that is not exported. Nothing further inside exists.
    async fn cover(&self, id: FileId, node: &Node, hidden: &Attributes) -> Result<Object> {
        if hidden.file_type != FileType::Directory {
            return Err(Error::Stale);
        }
        let parent = self.fs.parent(&self.cx(), node).await?;
        if self
            .fs
            .mount(&self.fs.resolve(&self.cx(), &parent.id).await?.0)
            != 0
        {
            return Err(Error::Stale);
        }
        let Entry {
            id: parent,
            attributes,
        } = self.shown_entry(parent).await?;
        let (body, fileid) = (Body::Covered { parent }, stand_in(hidden.fsid));
        Ok(self.request.made_up(id, body, attributes.fsid, fileid))
    }
}

/// A fileid within 32 bits, for programs that hold no more, and above most real numbers.
fn stand_in(seed: u64) -> u64 {
    u64::from(seed as u32 | 1 << 31)
}
