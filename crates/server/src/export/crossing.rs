//! Where an export begins and ends, by the rules of Linux nfsd.
//!
//! A lookup leaves its export only at a mount point. If that is an export of the client's, NFSv4
//! steps into it, and NFSv3 does under `crossmnt` or `nohide`. Any other mount belongs to the outer
//! export under `crossmnt`, and otherwise looks like an empty directory.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use flitfs_fs::{Access, Attributes, Context, Error, FileSystem, FileType, Name, Result};

use super::object::Body;
use super::tree::Tree;
use super::visit::{At, Visit};
use super::{Actor, Entry, FileId, Object, Protocol};

impl<F: FileSystem> Actor<'_, F> {
    /// The top of NFSv4's name space.
    pub(crate) fn root(&self) -> Result<Object<F>> {
        let top = self.root_path().inspect_err(|_| {
            self.log_refusal("NFSv4 starts at the export with fsid=0, and that host has none");
        })?;
        self.enter(self.view.table.tree.at(top).ok_or(Error::NotFound)?)
    }

    /// The fileid of the directory that a mount covers, or else the file's own.
    ///
    /// The tops of file systems often share one fileid, which `find` would take for a loop. Only a
    /// search of the parent could tell the true number, and clients need no more than one that is
    /// steady and its own.
    pub(crate) fn mounted_on_fileid(&self, id: &FileId, file: &Attributes) -> Result<u64> {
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
        let top_fsid = visit.export.store.top_fsid(&visit.cx())?;
        if file.fsid == visit.layout.fsid.unwrap_or(top_fsid) {
            return Ok(file.fileid);
        }
        let (node, own) = visit.fs.resolve(&visit.cx(), &id.file)?;
        let parent = visit.fs.parent(&visit.cx(), &node)?;
        Ok(match parent.attributes.fsid == own.fsid {
            true => file.fileid,
            false => stand_in(own.fsid),
        })
    }

    /// What NFSv4 has above `path`, which is an export or a pseudo directory. NFSv3 has nothing.
    pub(super) fn above(&self, path: &Path) -> Result<Option<Entry>> {
        let top = self.root_path().ok();
        let top = top.filter(|_| self.protocol == Protocol::V4);
        let Some(way) = top.and_then(|top| path.parent()?.strip_prefix(top).ok()) else {
            return Ok(None);
        };
        let names = way.iter().map(OsStrExt::as_bytes);
        Ok(Some(self.walk(self.root()?, names)?.entry()))
    }

    pub(super) fn top_of(&self, position: usize) -> Result<Object<F>> {
        let visit = self.visit(position, position)?;
        self.resolve(visit.id(visit.fs.root()))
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

    fn walk<'n>(
        &self,
        start: Object<F>,
        mut names: impl Iterator<Item = &'n [u8]>,
    ) -> Result<Object<F>> {
        names.try_fold(start, |dir, name| self.resolve(self.lookup(&dir, name)?.id))
    }
}

impl<F: FileSystem> At<'_, F> {
    /// What the client gets for `name` in this directory, which is looked up with `cx`.
    pub(super) fn child(&self, cx: &Context, name: Name) -> Result<Entry> {
        if let Some(entry) = self.excluded_child(name)? {
            return Ok(entry);
        }
        let found = self.fs.lookup(cx, self.node, name)?;
        self.ensure_still_mounted(name, &found.id)?;
        let (actor, table) = (self.actor, &self.actor.view.table);
        let (entry, crosses) = (self.entry(found)?, self.layout.crosses_mounts);
        let way = || table.nests[self.position].ways.get(&self.file.id.file);
        if entry.attributes.fsid == self.file.attributes.fsid || crosses && way().is_none() {
            return Ok(entry);
        }
        let found = self.fs.resolve(&self.cx(), &found.id)?;
        if self.fs.mount(&found.0) != self.fs.mount(self.node)
            && let Some(branch) = way().and_then(|&way| table.tree.child(way, name.as_bytes()))
        {
            let is_v4 = actor.protocol == Protocol::V4;
            let enters = match branch.export.and_then(|it| actor.view.options(it)) {
                Some(inner) => is_v4 || crosses || inner.nohide,
                None => is_v4 && !crosses && actor.view.leads_anywhere(branch.number),
            };
            if enters {
                return Ok(actor.enter(branch)?.entry());
            }
        }
        match self.admit(entry.id, found, Access::default()) {
            // A single file is mounted there.
            Err(Error::Stale) => Err(Error::AccessDenied),
            object => Ok(object?.entry()),
        }
    }
}

impl<F: FileSystem> Visit<'_, F> {
    /// Makes an object of a node of this export's back end, as far as the export reaches.
    pub(super) fn admit(
        &self,
        id: FileId,
        (node, attributes): (F::Node, Attributes),
        opened: Access,
    ) -> Result<Object<F>> {
        let (view, export) = (self.actor.view, self.position);
        let ruler = match self.fs.mount(&node) {
            0 => export,
            _ if !self.layout.crosses_mounts => return self.cover(id, &node, &attributes),
            // The handle is from before that mount became an export.
            mount => (view.table.nests[export].mounts.get(&mount).copied())
                .filter(|&inner| view.options(inner).is_some())
                .unwrap_or(export),
        };
        let object = Object {
            id,
            attributes: self.shown(attributes)?,
            body: Body::Real {
                node,
                export,
                ruler,
            },
            opened,
        };
        if view.has_exclusions() {
            self.actor.at(&object)?.check_not_excluded()?;
        }
        if view.options(ruler).is_some_and(|it| it.checks_subtree) {
            self.actor.at(&object)?.check_subtree()?;
        }
        Ok(object)
    }

    /// Stands in for the top of a mount that is not exported. Nothing further inside exists.
    fn cover(&self, id: FileId, node: &F::Node, hidden: &Attributes) -> Result<Object<F>> {
        if hidden.file_type != FileType::Directory {
            return Err(Error::Stale);
        }
        let parent = self.fs.parent(&self.cx(), node)?;
        if self.fs.mount(&self.fs.resolve(&self.cx(), &parent.id)?.0) != 0 {
            return Err(Error::Stale);
        }
        let Entry {
            id: parent,
            attributes,
        } = self.entry(parent)?;
        let (body, fileid) = (Body::Covered { parent }, stand_in(hidden.fsid));
        Ok(self.actor.made_up(id, body, attributes.fsid, fileid))
    }
}

/// A fileid within 32 bits, for programs that hold no more, and above most real numbers.
fn stand_in(seed: u64) -> u64 {
    u64::from(seed as u32 | 1 << 31)
}
