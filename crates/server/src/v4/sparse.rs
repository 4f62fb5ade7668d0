//! What NFSv4.2 adds for a file's contents: holes, reservations and copies (RFC 7862 §4, §6, §7).

use flitfs_fs::{self as fs, FileSystem};
use flitfs_nfs::v4::{
    Allocate, CloneRange, Content, CopyManner, CopyOk, CopyRange, Deallocate, Extent, ReadPlus,
    ReadPlusOk, Seek, SeekOk, Segment, Stability, Status, Transfer,
};
use flitfs_xdr::Unplaced;

use super::state::Io;
use super::{Compound, Reply};
use crate::export::Object;

impl<F: FileSystem> Compound<'_, F> {
    /// Describes a hole at the start of the range, and sends all after it as data.
    ///
    /// To find a later hole, some file systems scan all the data before it, however far that goes
    /// beyond the range. Reading a whole file would then take quadratic time.
    pub(super) fn read_plus(&mut self, ReadPlus(call): ReadPlus) -> Reply<ReadPlusOk<Unplaced>> {
        let file = self.regular_file(self.current()?, call.stateid, Io::Read)?;
        let size = file.attributes.size;
        let mut length = 0;
        if file.attributes.used < size && call.offset < size {
            let data = self.actor.seek(&file, call.offset, fs::Seek::Data)?;
            length = (data.unwrap_or(size).min(size) - call.offset).min(call.count.into());
        }
        let (offset, count) = (call.offset + length, call.count - length as u32);
        let (data, eof) = self.read_data(&file, offset, count)?;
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
    pub(super) fn seek(&mut self, call: Seek) -> Reply<SeekOk> {
        let file = self.regular_file(self.current()?, call.stateid, Io::Read)?;
        let what = match call.what {
            Content::Data => fs::Seek::Data,
            Content::Hole => fs::Seek::Hole,
        };
        let offset = (self.actor.seek(&file, call.offset, what)?).ok_or(Status::NXIO)?;
        let eof = offset >= file.attributes.size;
        Ok(SeekOk { eof, offset })
    }

    pub(super) fn allocate(&mut self, Allocate(extent): Allocate) -> Reply {
        self.change_extent(extent, |file| {
            self.actor.allocate(file, extent.offset, extent.length)
        })
    }

    pub(super) fn deallocate(&mut self, Deallocate(extent): Deallocate) -> Reply {
        self.change_extent(extent, |file| {
            self.actor.deallocate(file, extent.offset, extent.length)
        })
    }

    fn change_extent(
        &self,
        extent: Extent,
        act: impl FnOnce(&Object<F>) -> fs::Result<()>,
    ) -> Reply {
        let place = self.current()?;
        let _change = self.actor.begin_change(&place.id);
        Ok(act(&self.regular_file(
            place,
            extent.stateid,
            Io::Write,
        )?)?)
    }

    /// Always copies before it replies, and so stops short of a long range.
    pub(super) fn copy(&mut self, call: CopyRange) -> Reply<CopyOk> {
        if !call.source_servers.is_empty() {
            return Err(Status::NOTSUPP.into());
        }
        let range = call.transfer;
        let (count, verifier) = self.transfer(range, |from, to| {
            (self.actor).copy(
                from,
                range.source_offset,
                to,
                range.destination_offset,
                range.count,
            )
        })?;
        Ok(CopyOk {
            callback_id: None,
            count,
            committed: Stability::FileSync,
            verifier,
            manner: CopyManner {
                consecutive: true,
                synchronous: true,
            },
        })
    }

    pub(super) fn clone_range(&mut self, CloneRange(range): CloneRange) -> Reply {
        self.transfer(range, |from, to| {
            (self.actor).clone_range(
                from,
                range.source_offset,
                to,
                range.destination_offset,
                range.count,
            )
        })
    }

    /// Acts from the saved file on the current one.
    fn transfer<T>(
        &self,
        range: Transfer,
        act: impl FnOnce(&Object<F>, &Object<F>) -> fs::Result<T>,
    ) -> Reply<T> {
        let (from, to) = (self.saved()?, self.current()?);
        let _change = self.actor.begin_change(&to.id);
        let from = self.regular_file(from, range.source_stateid, Io::Read)?;
        let to = self.regular_file(to, range.destination_stateid, Io::Write)?;
        Ok(act(&from, &to)?)
    }
}
