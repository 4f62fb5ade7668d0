//! The operations that set and read the current and the saved filehandle (RFC 8881 §16.2.3.1).

use flitfs_fs::{Attributes, FileType};
use flitfs_nfs::v4::{Flavor, Handle, Lookup, PutFh, SecInfo, SecInfoNoName, Status};

use super::{Compound, OpReply, convert};
use crate::export::{Entry, FileId, Object};

impl Compound<'_> {
    /// Resolves the current file.
    pub(super) async fn resolve_current(&self) -> OpReply<Object> {
        self.resolve(self.current()?.id).await
    }

    pub(super) fn put_fh(&mut self, PutFh(handle): PutFh) -> OpReply {
        self.current = Some(self.request.verify(handle.as_bytes())?.into());
        Ok(())
    }

    pub(super) async fn put_root_fh(&mut self, (): ()) -> OpReply {
        self.current = Some(self.request.root().await?.entry().into());
        Ok(())
    }

    pub(super) fn get_fh(&mut self, (): ()) -> OpReply<Handle> {
        Ok(self.handle(&self.current()?.id))
    }

    /// The file's handle, which has the same bytes as in NFSv3.
    pub(super) fn handle(&self, id: &FileId) -> Handle {
        convert::handle(self.request.handle(id))
    }

    pub(super) fn save_fh(&mut self, (): ()) -> OpReply {
        self.saved = Some(*self.current()?);
        Ok(())
    }

    pub(super) fn restore_fh(&mut self, (): ()) -> OpReply {
        if self.saved.is_none() && self.minor_version == 0 {
            return Err(Status::RESTOREFH.into());
        }
        self.current = Some(*self.saved()?);
        Ok(())
    }

    pub(super) async fn lookup(&mut self, Lookup(name): Lookup<'_>) -> OpReply {
        let dir = self.resolve_current().await?;
        ensure_no_symlink(&dir.attributes)?;
        let entry = self.request.lookup(&dir, convert::name(name)?).await?;
        self.current = Some(entry.into());
        Ok(())
    }

    pub(super) async fn lookup_parent(&mut self, (): ()) -> OpReply {
        let dir = self.resolve_current().await?;
        ensure_no_symlink(&dir.attributes)?;
        self.current = Some(self.parent(&dir).await?.into());
        Ok(())
    }

    pub(super) async fn sec_info(
        &mut self,
        SecInfo(name): SecInfo<'_>,
    ) -> OpReply<&'static [Flavor<'static>]> {
        let dir = self.resolve_current().await?;
        let found = self.request.lookup(&dir, convert::name(name)?).await?;
        // Only since NFSv4.1 does this use the current filehandle up.
        if self.minor_version > 0 {
            self.current = None;
        }
        Ok(self.flavors(&found.id))
    }

    pub(super) async fn sec_info_no_name(
        &mut self,
        style: SecInfoNoName,
    ) -> OpReply<&'static [Flavor<'static>]> {
        let object = self.resolve_current().await?;
        let mut id = object.id;
        if style == SecInfoNoName::Parent {
            id = self.parent(&object).await?.id;
        }
        self.current = None;
        Ok(self.flavors(&id))
    }

    /// The security flavors for a file, best first. A call under AUTH_NONE counts as `nobody`'s.
    fn flavors(&self, id: &FileId) -> &'static [Flavor<'static>] {
        if self.request.needs_credentials(id) {
            &[Flavor::Sys]
        } else {
            &[Flavor::Sys, Flavor::None]
        }
    }

    async fn parent(&self, dir: &Object) -> OpReply<Entry> {
        let parent = self.request.lookup(dir, b"..").await?;
        if parent.id == dir.id {
            return Err(Status::NOENT.into());
        }
        Ok(parent)
    }
}

/// Fails with `SYMLINK` rather than `NOTDIR`, so that a client that walks a path knows to follow
/// the link.
pub(super) fn ensure_no_symlink(file: &Attributes) -> Result<(), Status> {
    match file.file_type {
        FileType::Symlink => Err(Status::SYMLINK),
        _ => Ok(()),
    }
}
