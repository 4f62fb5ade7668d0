//! The directories that the server makes up: NFSv4's pseudo file system (RFC 8881 §7), which shows
//! a client the ways to its own exports and nothing else, and those that cover a mount.

use std::os::unix::ffi::OsStrExt;

use flitfs_fs::{Access, Attributes, Cookie, DirEntry, Error, FileType, Listing, Name, Result};

use super::object::Body;
use super::tree::Branch;
use super::{Entry, FileId, Object, RequestContext};

impl RequestContext<'_> {
    /// The top of the export at `branch` if the client has it, or else the pseudo directory.
    pub(super) async fn enter(&self, branch: &Branch) -> Result<Object> {
        match branch.export.filter(|&it| self.view.options(it).is_some()) {
            Some(position) => self.top_of(position).await,
            None if self.view.leads_anywhere(branch.number) => self.pseudo(branch.number),
            None => {
                let path = &branch.path;
                self.log_refusal(format_args!("{path:?} is not exported to that host"));
                Err(Error::NotFound)
            }
        }
    }

    pub(super) fn pseudo(&self, number: u64) -> Result<Object> {
        // A client whose root this is goes on using the handle when its exports change.
        if !self.view.leads_anywhere(number) {
            return Err(Error::Stale);
        }
        let id = FileId {
            export: self.view.table.pseudo.tag(),
            file: number.into(),
        };
        Ok(self.made_up(id, Body::Pseudo(number), FSID, number))
    }

    pub(super) fn made_up(&self, id: FileId, body: Body, fsid: u64, fileid: u64) -> Object {
        let mut attributes = Attributes::new(FileType::Directory, fileid, 0o555);
        let made = self.view.table.made;
        (attributes.fsid, attributes.links) = (fsid, 2);
        (attributes.atime, attributes.mtime, attributes.ctime) = (made, made, made);
        Object {
            id,
            attributes,
            body,
            opened: Access::default(),
        }
    }

    pub(super) async fn made_up_child(&self, dir: &Object, name: Name<'_>) -> Result<Entry> {
        let Body::Pseudo(number) = dir.body else {
            return Err(Error::NotFound);
        };
        let branch = self.view.table.tree.child(number, name.as_bytes());
        Ok(self.enter(branch.ok_or(Error::NotFound)?).await?.entry())
    }

    pub(super) async fn made_up_parent(&self, dir: &Object) -> Result<Entry> {
        match dir.body {
            Body::Covered { parent } => Ok(self.resolve(parent).await?.entry()),
            Body::Pseudo(number) => {
                let branch = self.view.table.tree.get(number).ok_or(Error::Stale)?;
                Ok(self.above(&branch.path).await?.unwrap_or(dir.entry()))
            }
            Body::Real { .. } => Err(Error::Invalid),
        }
    }

    pub(super) fn list_made_up(&self, dir: &Object, after: Cookie, listing: &mut Listing) {
        let Body::Pseudo(number) = dir.body else {
            return;
        };
        let is_open = |branch: &&Branch| match branch.export.and_then(|it| self.view.options(it)) {
            Some(options) => self.view.meets(options),
            None => self.view.leads_anywhere(branch.number),
        };
        let children = self.view.table.tree.children(number);
        let shown = children.filter(|it| it.number > after.0).filter(is_open);
        listing.extend(shown.filter_map(|branch| {
            let name = Name::new(branch.name().as_bytes()).ok()?;
            let mut entry = DirEntry::new(name, branch.number, Cookie(branch.number));
            entry.is_mount_point = branch.export.is_some();
            Some(entry)
        }));
    }
}

/// What anybody may do to a directory that is made up.
pub(super) const ACCESS: Access = Access {
    write: false,
    ..Access::ALL
};
/// Beyond any number that `fsid=` takes.
const FSID: u64 = u64::MAX;
