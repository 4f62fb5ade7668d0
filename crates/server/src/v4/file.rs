//! The operations that read and write a file's contents.

use bytes::Bytes;
use flitfs_fs::{Error, FileType};
use flitfs_nfs::v4::{Commit, Read, ReadOk, Status, Verifier, Write, WriteOk};
use flitfs_xdr::Bulk;

use super::{Compound, OpReply};
use crate::export::Object;
use crate::state::IoKind;
use crate::wire::stability;

impl Compound<'_> {
    pub(super) async fn read_link(&mut self, (): ()) -> OpReply<Bulk> {
        let link = self.resolve_current().await?;
        if link.attributes.file_type != FileType::Symlink {
            return Err(Status::WRONG_TYPE.into());
        }
        Ok(Bytes::from(self.request.read_link(&link).await?).into())
    }

    pub(super) async fn read(&mut self, call: Read) -> OpReply<ReadOk> {
        let file = self
            .resolve_for_io(self.current()?, call.stateid, IoKind::Read)
            .await?;
        let (data, eof) = self.read_data(&file, call.offset, call.count).await?;
        Ok(ReadOk { eof, data })
    }

    /// Reads for READ and READ_PLUS. Data that is sent straight from the file is read only when the
    /// reply goes out. So that is allowed only if no later operation could change the file, or free
    /// a lock on it.
    pub(super) async fn read_data(
        &self,
        file: &Object,
        offset: u64,
        count: u32,
    ) -> OpReply<(Bulk, bool)> {
        let takes_files = self.call.takes_files && self.at_most_getattr_follows();
        Ok(self.request.read(file, offset, count, takes_files).await?)
    }

    pub(super) async fn write(&mut self, call: Write) -> OpReply<WriteOk> {
        let filehandle = self.current()?;
        let _change = self.request.begin_change(&filehandle.id);
        let file = self
            .resolve_for_io(filehandle, call.stateid, IoKind::Write)
            .await?;
        let data = call.data.into_bytes().map_err(Error::from)?;
        let stability = stability(call.stable);
        let (count, verifier) = self
            .request
            .write(&file, call.offset, data, stability)
            .await?;
        if !self.is_last() {
            // This spares the GETATTR that usually follows from resolving the file again.
            let attributes = self.request.attributes(&file).await;
            self.current_mut()?.attributes = attributes.ok();
        }
        Ok(WriteOk {
            count: count as u32,
            committed: call.stable,
            verifier,
        })
    }

    /// Commits the whole file, whatever the range.
    pub(super) async fn commit(&mut self, call: Commit) -> OpReply<Verifier> {
        let file = self.resolve_for_commit().await?;
        if call.offset.checked_add(call.count.into()).is_none() {
            return Err(Status::INVAL.into());
        }
        Ok(self.request.commit(&file).await?)
    }
}
