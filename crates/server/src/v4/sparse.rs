//! What NFSv4.2 adds for a file's contents: holes, reservations and copies (RFC 7862 §4, §6, §7).

use flitfs_fs as fs;
use flitfs_nfs::v4::{
    Allocate, CloneRange, Content, CopyOk, CopyRange, CopyRequirements, Deallocate, ReadPlus,
    ReadPlusOk, Seek, SeekOk, Segment, Stability, Stateid, Status, Transfer,
};
use flitfs_xdr::Unplaced;

use super::compound::Filehandle;
use super::{Compound, OpReply};
use crate::export::{Change, Object};
use crate::state::IoKind;

impl<'a> Compound<'a> {
    /// Describes a hole at the start of the range, and sends all after it as data.
    ///
    /// To find a later hole, some file systems scan all the data before it, however far that goes
    /// beyond the range. Reading a whole file would then take quadratic time.
    pub(super) async fn read_plus(
        &mut self,
        ReadPlus(call): ReadPlus,
    ) -> OpReply<ReadPlusOk<Unplaced>> {
        let file = self
            .resolve_for_io(self.current()?, call.stateid, IoKind::Read)
            .await?;
        let size = file.attributes.size;
        let mut length = 0;
        if file.attributes.used < size && call.offset < size {
            let data = self
                .request
                .seek(&file, call.offset, fs::Seek::Data)
                .await?;
            length = (data.unwrap_or(size).min(size) - call.offset).min(call.count.into());
        }
        let offset = call.offset + length;
        let count = call.count - length as u32;
        let (data, eof) = self.read_data(&file, offset, count).await?;
        let hole = (length > 0).then_some(Segment::Hole {
            offset: call.offset,
            length,
        });
        let data = (!data.is_empty()).then_some(Segment::Data {
            offset,
            data: Unplaced(data),
        });
        let segments = hole.into_iter().chain(data).collect();
        Ok(ReadPlusOk { eof, segments })
    }

    /// Fails with `NXIO` if no data follows, as Linux nfsd does and as older clients rely on.
    pub(super) async fn seek(&mut self, call: Seek) -> OpReply<SeekOk> {
        let file = self
            .resolve_for_io(self.current()?, call.stateid, IoKind::Read)
            .await?;
        let what = match call.what {
            Content::Data => fs::Seek::Data,
            Content::Hole => fs::Seek::Hole,
        };
        let found = self.request.seek(&file, call.offset, what).await?;
        let offset = found.ok_or(Status::NXIO)?;
        let eof = offset >= file.attributes.size;
        Ok(SeekOk { eof, offset })
    }

    pub(super) async fn allocate(&mut self, Allocate(extent): Allocate) -> OpReply {
        let (_change, file) = self
            .resolve_for_write(self.current()?, extent.stateid)
            .await?;
        Ok(self
            .request
            .allocate(&file, extent.offset, extent.length)
            .await?)
    }

    pub(super) async fn deallocate(&mut self, Deallocate(extent): Deallocate) -> OpReply {
        let (_change, file) = self
            .resolve_for_write(self.current()?, extent.stateid)
            .await?;
        Ok(self
            .request
            .deallocate(&file, extent.offset, extent.length)
            .await?)
    }

    /// Copies synchronously, and so may copy only the start of a long range.
    pub(super) async fn copy(&mut self, call: CopyRange<'_>) -> OpReply<CopyOk> {
        if !call.source_servers.is_empty() {
            return Err(Status::NOTSUPP.into());
        }
        let range = call.transfer;
        let (_change, [from, to]) = self.resolve_source_and_destination(range).await?;
        let from_offset = range.source_offset;
        let to_offset = range.destination_offset;
        let copied = self
            .request
            .copy(&from, from_offset, &to, to_offset, range.count)
            .await;
        let (count, verifier) = copied?;
        Ok(CopyOk {
            callback_id: None,
            count,
            committed: Stability::FileSync,
            verifier,
            requirements: CopyRequirements {
                consecutive: true,
                synchronous: true,
            },
        })
    }

    pub(super) async fn clone_range(&mut self, CloneRange(range): CloneRange) -> OpReply {
        let (_change, [from, to]) = self.resolve_source_and_destination(range).await?;
        let from_offset = range.source_offset;
        let to_offset = range.destination_offset;
        Ok(self
            .request
            .clone_range(&from, from_offset, &to, to_offset, range.count)
            .await?)
    }

    /// Resolves the saved file for reading, and the current one for writing.
    async fn resolve_source_and_destination(
        &self,
        range: Transfer,
    ) -> OpReply<(Change<'a>, [Object; 2])> {
        let from = self.saved()?;
        let to = self.current()?;
        let from = self
            .resolve_for_io(from, range.source_stateid, IoKind::Read)
            .await?;
        let (change, to) = self
            .resolve_for_write(to, range.destination_stateid)
            .await?;
        Ok((change, [from, to]))
    }

    /// Resolves a file whose contents are about to be changed.
    async fn resolve_for_write(
        &self,
        filehandle: &Filehandle,
        stateid: Stateid,
    ) -> OpReply<(Change<'a>, Object)> {
        let change = self.request.begin_change(&filehandle.id);
        Ok((
            change,
            self.resolve_for_io(filehandle, stateid, IoKind::Write)
                .await?,
        ))
    }
}
