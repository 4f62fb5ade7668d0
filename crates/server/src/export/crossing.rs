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

use super::context::{ExportContext, FileContext};
use super::object::ObjectKind;
use super::tree::ExportTree;
use super::{Entry, FileId, Node, Object, Protocol, RequestContext};

impl RequestContext<'_> {
    /// The root of NFSv4's name space, which PUTROOTFH selects.
    pub(crate) async fn root(&self) -> Result<Object> {
        let top = self.v4_root_path().inspect_err(|_| {
            self.log_refusal("NFSv4 starts at the export with fsid=0, and that host has none");
        })?;
        self.enter(self.view.table.tree.find(top).ok_or(Error::NotFound)?)
            .await
    }

    /// The `mounted_on_fileid` attribute: the fileid of the directory that a mount covers, or else
    /// the file's own.
    ///
    /// The top directories of file systems often share one fileid, which `find` would take for a
    /// loop. Only a search of the parent could find the covered directory's true number. Clients
    /// need only a number that is stable and distinct, so they get a synthetic one.
    pub(crate) async fn mounted_on_fileid(&self, id: &FileId, file: &Attributes) -> Result<u64> {
        let position = self.view.table.position(id.export);
        let Some(position) = position.filter(|_| file.file_type == FileType::Directory) else {
            return Ok(file.fileid);
        };
        let context = self.export_context(position, position)?;
        if id.file == context.fs.root() {
            let path = &context.export.paths[0];
            if self.v4_root_path() == Ok(path) {
                return Ok(file.fileid);
            }
            return Ok(synthetic_fileid(ExportTree::number(path)));
        }
        let instance = &context.export.instance;
        let top_fsid = instance.client_fsid(instance.top_fsid(&context.as_caller()).await?);
        if file.fsid == context.own_options.fsid.unwrap_or(top_fsid) {
            return Ok(file.fileid);
        }
        let (node, own) = context.fs.resolve(&context.as_caller(), &id.file).await?;
        let parent = context.fs.parent(&context.as_caller(), &node).await?;
        if parent.attributes.fsid == own.fsid {
            Ok(file.fileid)
        } else {
            Ok(synthetic_fileid(own.fsid))
        }
    }

    /// The parent of `path` in NFSv4's name space, where `path` is an export or a pseudo directory.
    /// Returns `None` for the root of that name space, and always for NFSv3.
    pub(super) fn v4_parent<'a>(&'a self, path: &'a Path) -> BoxFuture<'a, Result<Option<Entry>>> {
        Box::pin(async move {
            let top = self.v4_root_path().ok();
            let top = top.filter(|_| self.protocol == Protocol::V4);
            let Some(relative) = top.and_then(|top| path.parent()?.strip_prefix(top).ok()) else {
                return Ok(None);
            };
            // Only the export that the walk ends in has to accept the caller's flavor.
            let waiver = self.waive_security();
            let mut dir = self.root().await?;
            for name in relative {
                let child = self.lookup(&dir, name.as_bytes()).await?;
                dir = self.resolve(child.id).await?;
            }
            drop(waiver);
            self.check_security(&dir.id)?;
            Ok(Some(dir.entry()))
        })
    }

    /// The top directory of the export at `position`.
    pub(super) async fn export_root(&self, position: usize) -> Result<Object> {
        let context = self.export_context(position, position)?;
        self.resolve(context.id(context.fs.root())).await
    }

    /// The path at which NFSv4's name space starts for this client. Once any export has `fsid=0`,
    /// there is no pseudo file system above it, and a client without such an export has no root.
    fn v4_root_path(&self) -> Result<&Path> {
        let table = &self.view.table;
        let is_own = |&position: &usize| {
            self.view
                .options(position)
                .is_some_and(|options| options.fsid == Some(0))
        };
        let served = table.roots.iter().copied().find(is_own);
        let served = served.map(|position| &table.exports[position].paths[0]);
        // A root that is excluded for the client is still where its name space starts, so that the
        // exports inside keep their paths.
        let excluded = || {
            let root = self.view.exclusions().find(|exclusion| exclusion.is_root)?;
            Some(&root.path)
        };
        match served.or_else(excluded) {
            Some(path) => Ok(path),
            None if table.roots.is_empty() => Ok(Path::new("/")),
            None => Err(Error::NotFound),
        }
    }
}

impl FileContext<'_> {
    /// Looks `name` up in this directory with `cx`, and applies the rules for exclusions and
    /// mounts. `found` is the back end's answer, if a listing has supplied it already.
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
        let entry = self.map_entry(found).await?;
        let needs_no_crossing = entry.attributes.fsid == self.file.attributes.fsid
            || self.own_options.crosses_mounts && self.tree_number().is_none();
        if needs_no_crossing {
            return Ok(entry);
        }
        Box::pin(self.cross(name, entry.id)).await
    }

    /// This directory's number in the export tree, if it lies on the path to an inner export.
    pub(super) fn tree_number(&self) -> Option<u64> {
        let ancestors = &self.request.view.table.inner_exports[self.position].ancestors;
        ancestors.get(&self.file.id.file).copied()
    }

    /// Decides what a lookup of `name` returns when it finds the file `id` on another file system.
    async fn cross(&self, name: Name<'_>, id: FileId) -> Result<Entry> {
        let request = self.request;
        let table = &self.request.view.table;
        let crosses = self.own_options.crosses_mounts;
        let found = self.fs.resolve(&self.as_caller(), &id.file).await?;
        if self.fs.mount(&found.0) != self.fs.mount(self.node)
            && let Some(path_node) = self
                .tree_number()
                .and_then(|number| table.tree.child(number, name.as_bytes()))
        {
            let is_v4 = request.protocol == Protocol::V4;
            let enters = match path_node
                .export
                .and_then(|position| request.view.options(position))
            {
                Some(inner) => is_v4 || crosses || inner.nohide,
                None => is_v4 && !crosses && request.view.leads_to_export(path_node.number),
            };
            if enters {
                return Ok(request.enter(path_node).await?.entry());
            }
        }
        match self.make_object(id, found, Access::default()).await {
            // A single file is mounted there, and an empty directory cannot stand in for it.
            Err(Error::Stale) => Err(Error::AccessDenied),
            object => Ok(object?.entry()),
        }
    }
}

impl ExportContext<'_> {
    /// Makes an [`Object`] of a node that the back end has resolved. It finds the governing export,
    /// hides a mount that is not exported, and applies exclusions and `subtree_check`.
    pub(super) async fn make_object(
        &self,
        id: FileId,
        (node, mut attributes): (Node, Attributes),
        opened: Access,
    ) -> Result<Object> {
        let view = self.request.view;
        let export = self.position;
        let governing_export = match self.fs.mount(&node) {
            0 => export,
            _ if !self.own_options.crosses_mounts => {
                return Box::pin(self.covered_dir(id, &node, &attributes)).await;
            }
            // If the mount is an export of the client's, then the handle dates from before it
            // became one, and that export's options govern it now.
            mount => view.table.inner_exports[export]
                .mounts
                .get(&mount)
                .copied()
                .filter(|&inner| view.options(inner).is_some())
                .unwrap_or(export),
        };
        self.fsid_map().await?.apply(&mut attributes);
        let object = Object {
            id,
            attributes,
            kind: ObjectKind::Real {
                node,
                export,
                governing_export,
            },
            opened,
        };
        if view.has_exclusions() {
            Box::pin(self.request.file_context(&object)?.check_not_excluded()).await?;
        }
        if view
            .options(governing_export)
            .is_some_and(|options| options.checks_subtree)
        {
            Box::pin(self.request.file_context(&object)?.check_subtree()).await?;
        }
        Ok(object)
    }

    /// The empty directory that stands in for the top of a mount that is not exported. Every other
    /// file on that mount is stale.
    async fn covered_dir(&self, id: FileId, node: &Node, hidden: &Attributes) -> Result<Object> {
        if hidden.file_type != FileType::Directory {
            return Err(Error::Stale);
        }
        let parent = self.fs.parent(&self.as_caller(), node).await?;
        let (parent_node, _) = self.fs.resolve(&self.as_caller(), &parent.id).await?;
        if self.fs.mount(&parent_node) != 0 {
            return Err(Error::Stale);
        }
        let Entry {
            id: parent,
            attributes,
        } = self.map_entry(parent).await?;
        let kind = ObjectKind::Covered { parent };
        let fileid = synthetic_fileid(hidden.fsid);
        Ok(self
            .request
            .synthetic_dir(id, kind, attributes.fsid, fileid))
    }
}

/// Makes up a fileid. It fits in 32 bits, for programs that can hold no more, and lies above most
/// real fileids.
fn synthetic_fileid(seed: u64) -> u64 {
    u64::from(seed as u32 | 1 << 31)
}
