//! The current and the saved filehandle (RFC 5661 §16.2.3.1), and the operations that move them.

use flitfs_fs::{Attributes, FileSystem, FileType};
use flitfs_nfs::v4::{Flavor, Handle, Lookup, PutFh, SecInfo, SecInfoNoName, Stateid, Status};

use super::{Compound, Reply, convert};
use crate::export::{Entry, FileId, Object};

/// The current or the saved file. It is resolved only by the operations that need that.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) id: FileId,
    /// What [`Stateid::CURRENT`] stands for.
    pub(super) stateid: Option<Stateid>,
    /// As this call has just seen them, if it has changed nothing since.
    pub(super) attributes: Option<Attributes>,
}

impl From<FileId> for Place {
    fn from(id: FileId) -> Self {
        Self {
            id,
            stateid: None,
            attributes: None,
        }
    }
}

impl From<Entry> for Place {
    fn from(entry: Entry) -> Self {
        Self {
            attributes: Some(entry.attributes),
            ..entry.id.into()
        }
    }
}

impl<F: FileSystem> Compound<'_, F> {
    pub(super) fn current(&self) -> Result<&Place, Status> {
        self.current.as_ref().ok_or(Status::NOFILEHANDLE)
    }

    pub(super) fn current_mut(&mut self) -> Result<&mut Place, Status> {
        self.current.as_mut().ok_or(Status::NOFILEHANDLE)
    }

    pub(super) fn saved(&self) -> Result<&Place, Status> {
        self.saved.as_ref().ok_or(Status::NOFILEHANDLE)
    }

    /// Resolves the current file.
    pub(super) fn object(&self) -> Reply<Object<F>> {
        self.resolve(self.current()?.id)
    }

    pub(super) fn put_fh(&mut self, PutFh(handle): PutFh) -> Reply {
        self.current = Some(self.actor.verify(handle.as_bytes())?.into());
        Ok(())
    }

    pub(super) fn put_root_fh(&mut self, (): ()) -> Reply {
        self.current = Some(self.actor.root()?.entry().into());
        Ok(())
    }

    pub(super) fn get_fh(&mut self, (): ()) -> Reply<Handle> {
        Ok(self.handle(&self.current()?.id))
    }

    /// The very bytes that NFSv3 has for the file.
    pub(super) fn handle(&self, id: &FileId) -> Handle {
        Handle::new(self.actor.handle(id).as_bytes()).expect("NFSv4's handles can be longer")
    }

    pub(super) fn save_fh(&mut self, (): ()) -> Reply {
        self.saved = Some(*self.current()?);
        Ok(())
    }

    pub(super) fn restore_fh(&mut self, (): ()) -> Reply {
        self.current = Some(*self.saved()?);
        Ok(())
    }

    pub(super) fn lookup(&mut self, Lookup(name): Lookup) -> Reply {
        let dir = self.object()?;
        ensure_no_symlink(&dir.attributes)?;
        self.current = Some(self.actor.lookup(&dir, convert::name(name)?)?.into());
        Ok(())
    }

    pub(super) fn lookup_parent(&mut self, (): ()) -> Reply {
        let dir = self.object()?;
        ensure_no_symlink(&dir.attributes)?;
        self.current = Some(self.parent(&dir)?.into());
        Ok(())
    }

    pub(super) fn sec_info(&mut self, SecInfo(name): SecInfo) -> Reply<&'static [Flavor<'static>]> {
        self.actor.lookup(&self.object()?, convert::name(name)?)?;
        self.current = None;
        Ok(self.flavors())
    }

    pub(super) fn sec_info_no_name(
        &mut self,
        style: SecInfoNoName,
    ) -> Reply<&'static [Flavor<'static>]> {
        let object = self.object()?;
        if style == SecInfoNoName::Parent {
            self.parent(&object)?;
        }
        self.current = None;
        Ok(self.flavors())
    }

    /// In the order of preference. A call under AUTH_NONE counts as `nobody`'s.
    fn flavors(&self) -> &'static [Flavor<'static>] {
        match self.actor.needs_credentials() {
            true => &[Flavor::Sys],
            false => &[Flavor::Sys, Flavor::None],
        }
    }

    fn parent(&self, dir: &Object<F>) -> Reply<Entry> {
        match self.actor.lookup(dir, b"..")? {
            parent if parent.id == dir.id => Err(Status::NOENT.into()),
            parent => Ok(parent),
        }
    }
}

/// A client that walks a path is told of a symlink apart from other files, so that it can follow it.
pub(super) fn ensure_no_symlink(file: &Attributes) -> Result<(), Status> {
    match file.file_type {
        FileType::Symlink => Err(Status::SYMLINK),
        _ => Ok(()),
    }
}
