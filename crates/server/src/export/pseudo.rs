//! Synthetic directories, which no back end has. There are two kinds:
//!
//! - NFSv4's pseudo file system (RFC 8881 §7) shows a client the paths to its own exports, and
//!   nothing else.
//! - An empty directory stands in for a mount that is not exported.

use std::os::unix::ffi::OsStrExt;

use flitfs_fs::{Access, Attributes, Cookie, DirEntry, Error, FileType, Listing, Name, Result};

use super::object::ObjectKind;
use super::tree::PathNode;
use super::{Entry, FileId, Object, RequestContext};

impl RequestContext<'_> {
    /// The top of the export at `path_node` if the client may use it, or else the pseudo directory
    /// at that path.
    pub(super) async fn enter(&self, path_node: &PathNode) -> Result<Object> {
        match path_node
            .export
            .filter(|&position| self.view.options(position).is_some())
        {
            Some(position) => self.export_root(position).await,
            None if self.view.leads_to_export(path_node.number) => self.pseudo(path_node.number),
            None => {
                let path = &path_node.path;
                self.log_refusal(format_args!("{path:?} is not exported to that host"));
                Err(Error::NotFound)
            }
        }
    }

    /// The pseudo directory that has `number` in the export tree.
    pub(super) fn pseudo(&self, number: u64) -> Result<Object> {
        // A client that has mounted this directory goes on using the handle when its exports
        // change, so the directory may no longer lead to any.
        if !self.view.leads_to_export(number) {
            return Err(Error::Stale);
        }
        let id = FileId {
            export: self.view.table.pseudo_signer.tag(),
            file: number.into(),
        };
        Ok(self.synthetic_dir(id, ObjectKind::Pseudo(number), FSID, number))
    }

    pub(super) fn synthetic_dir(
        &self,
        id: FileId,
        kind: ObjectKind,
        fsid: u64,
        fileid: u64,
    ) -> Object {
        let mut attributes = Attributes::new(FileType::Directory, fileid, 0o555);
        let time = self.view.table.pseudo_mtime;
        attributes.fsid = fsid;
        attributes.links = 2;
        attributes.atime = time;
        attributes.mtime = time;
        attributes.ctime = time;
        Object {
            id,
            attributes,
            kind,
            opened: Access::default(),
        }
    }

    pub(super) async fn synthetic_child(&self, dir: &Object, name: Name<'_>) -> Result<Entry> {
        let ObjectKind::Pseudo(number) = dir.kind else {
            return Err(Error::NotFound);
        };
        let path_node = self.view.table.tree.child(number, name.as_bytes());
        Ok(self.enter(path_node.ok_or(Error::NotFound)?).await?.entry())
    }

    pub(super) async fn synthetic_parent(&self, dir: &Object) -> Result<Entry> {
        match dir.kind {
            ObjectKind::Covered { parent } => Ok(self.resolve(parent).await?.entry()),
            ObjectKind::Pseudo(number) => {
                let path_node = self.view.table.tree.get(number).ok_or(Error::Stale)?;
                Ok(self
                    .v4_parent(&path_node.path)
                    .await?
                    .unwrap_or(dir.entry()))
            }
            ObjectKind::Real { .. } => Err(Error::Invalid),
        }
    }

    pub(super) fn list_synthetic(&self, dir: &Object, after: Cookie, listing: &mut Listing) {
        let ObjectKind::Pseudo(number) = dir.kind else {
            return;
        };
        let is_visible = |path_node: &&PathNode| match path_node
            .export
            .and_then(|position| self.view.options(position))
        {
            Some(options) => self.view.satisfies_secure(options),
            None => self.view.leads_to_export(path_node.number),
        };
        let children = self.view.table.tree.children(number);
        let visible = children
            .filter(|child| child.number > after.0)
            .filter(is_visible);
        listing.extend(visible.filter_map(|path_node| {
            let name = Name::new(path_node.name().as_bytes()).ok()?;
            let mut entry = DirEntry::new(name, path_node.number, Cookie(path_node.number));
            entry.is_mount_point = path_node.export.is_some();
            Some(entry)
        }));
    }
}

/// What anybody may do to a synthetic directory.
pub(super) const ACCESS: Access = Access {
    write: false,
    ..Access::ALL
};
/// The fsid of the pseudo file system. It is beyond any number that `fsid=` takes.
const FSID: u64 = u64::MAX;
