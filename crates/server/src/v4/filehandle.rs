//! The operations that set and read the current and the saved filehandle (RFC 8881 §16.2.3.1).

use flitfs_fs::{Attributes, FileType};
use flitfs_nfs::v4::{
    Bitmap, Flavor, Handle, Lookup, Opcode, PutFh, SecInfo, SecInfoNoName, Status,
};
use flitfs_rpc as rpc;

use super::{Compound, OpReply, convert};
use crate::export::{Entry, FileId, Object};

impl Compound<'_> {
    /// Resolves the current file.
    pub(super) async fn resolve_current(&self) -> OpReply<Object> {
        self.resolve(self.current()?.id).await
    }

    pub(super) fn put_fh(&mut self, PutFh(handle): PutFh) -> OpReply {
        let waiver = self.request.waive_security();
        self.current = Some(self.request.verify(handle.as_bytes())?.into());
        drop(waiver);
        self.check_new_filehandle()
    }

    pub(super) async fn put_root_fh(&mut self, (): ()) -> OpReply {
        let waiver = self.request.waive_security();
        self.current = Some(self.request.root().await?.entry().into());
        drop(waiver);
        self.check_new_filehandle()
    }

    /// Checks that the current file's export accepts the caller's flavor, unless the next operation
    /// is one that sees to that itself (RFC 8881 §2.6.3.1.1).
    fn check_new_filehandle(&mut self) -> OpReply {
        let mut rest = self.arguments.clone();
        let mut next = rest.decode().unwrap_or(Opcode::ILLEGAL);
        if self.is_last() || CHECKS_SECURITY.contains(&next) {
            return Ok(());
        }
        // Linux asks for the attributes before it closes a file.
        if next == Opcode::GETATTR
            && !self.at_most_getattr_follows()
            && rest.decode::<Bitmap>().is_ok()
        {
            next = rest.decode().unwrap_or(Opcode::ILLEGAL);
        }
        if self.allows_machine(next) && self.request.accepts_connection(&self.current()?.id) {
            self.machine_waiver = Some(self.request.waive_security());
        }
        Ok(self.request.check_security(&self.current()?.id)?)
    }

    /// Ends the waiver for the machine credential before an operation that it is not meant for.
    pub(super) fn check_machine_waiver(&mut self, opcode: Opcode) -> OpReply {
        if self.machine_waiver.is_some()
            && opcode != Opcode::GETATTR
            && !self.allows_machine(opcode)
        {
            self.machine_waiver = None;
            self.request.check_security(&self.current()?.id)?;
        }
        Ok(())
    }

    fn allows_machine(&self, opcode: Opcode) -> bool {
        let principal = self.call.principal;
        self.slot()
            .is_ok_and(|slot| slot.session.protection.allows_machine(principal, opcode))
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
        self.check_new_filehandle()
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
    ) -> OpReply<Vec<Flavor<'static>>> {
        let dir = self.resolve_current().await?;
        self.request.check_security(&dir.id)?;
        let _waiver = self.request.waive_security();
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
    ) -> OpReply<Vec<Flavor<'static>>> {
        let _waiver = self.request.waive_security();
        let object = self.resolve_current().await?;
        let mut id = object.id;
        if style == SecInfoNoName::Parent {
            id = self.parent(&object).await?.id;
        }
        self.current = None;
        Ok(self.flavors(&id))
    }

    /// The security flavors for a file, best first.
    fn flavors(&self, id: &FileId) -> Vec<Flavor<'static>> {
        let on_the_wire = |flavor| match flavor {
            rpc::Flavor::None => Flavor::None,
            rpc::Flavor::Sys => Flavor::Sys,
            rpc::Flavor::Kerberos(service) => Flavor::Gss {
                oid: KERBEROS_OID,
                qop: 0,
                service: service as u32,
            },
        };
        self.request
            .flavors(id)
            .into_iter()
            .map(on_the_wire)
            .collect()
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

/// The operations after which a client expects to hear of a wrong flavor, and those that need none.
const CHECKS_SECURITY: [Opcode; 6] = [
    Opcode::LOOKUP,
    Opcode::LOOKUPP,
    Opcode::OPEN,
    Opcode::RESTOREFH,
    Opcode::SECINFO,
    Opcode::SECINFO_NO_NAME,
];
/// 1.2.840.113554.1.2.2, the Kerberos 5 mechanism.
const KERBEROS_OID: &[u8] = b"\x2a\x86\x48\x86\xf7\x12\x01\x02\x02";
