//! The operations that read and write a file's contents.

use bytes::Bytes;
use flitfs_fs::{Error, FileSystem, FileType};
use flitfs_nfs::v4::{Commit, Read, ReadOk, Stability, Status, Verifier, Write, WriteOk};
use flitfs_rpc::server::Call;
use flitfs_xdr::Bulk;

use super::state::Io;
use super::{Compound, Reply};
use crate::export::Object;
use crate::v3::stability;

impl<F: FileSystem> Compound<'_, F> {
    pub(super) fn read_link(&mut self, (): ()) -> Reply<Bulk> {
        let link = self.object()?;
        if link.attributes.file_type != FileType::Symlink {
            return Err(Status::WRONG_TYPE.into());
        }
        Ok(Bytes::from(self.actor.read_link(&link)?).into())
    }

    pub(super) fn read(&mut self, call: Read) -> Reply<ReadOk> {
        let file = self.regular_file(self.current()?, call.stateid, Io::Read)?;
        let (data, eof) = self.read_data(&file, call.offset, call.count)?;
        Ok(ReadOk { eof, data })
    }

    /// Data that is sent from the file is read only with the reply, so nothing may come after it
    /// that could change the file, or free a lock on it.
    pub(super) fn read_data(
        &self,
        file: &Object<F>,
        offset: u64,
        count: u32,
    ) -> Reply<(Bulk, bool)> {
        let call = Call {
            takes_files: self.call.takes_files && self.ends_at_once(),
            arguments: self.call.arguments.clone(),
            ..*self.call
        };
        Ok(self.actor.read(file, offset, count, &call)?)
    }

    pub(super) fn write(&mut self, call: Write) -> Reply<WriteOk> {
        if call.stable != Stability::Unstable || !self.ends_at_once() {
            self.ensure_worker()?;
        }
        self.prepare_change()?;
        let place = self.current()?;
        let _change = self.actor.begin_change(&place.id);
        let file = self.regular_file(place, call.stateid, Io::Write)?;
        let data = call.data.into_bytes().map_err(Error::from)?;
        let stability = stability(call.stable);
        let (count, verifier) = self.actor.write(&file, call.offset, &data, stability)?;
        if !self.is_last() {
            // A GETATTR must not resolve the file again, which could send the call to a worker.
            let attributes = self.actor.attributes(&file).map_err(|_| Status::IO)?;
            self.current_mut()?.attributes = Some(attributes);
        }
        Ok(WriteOk {
            count: count as u32,
            committed: call.stable,
            verifier,
        })
    }

    /// Commits the whole file, whatever the range.
    pub(super) fn commit(&mut self, call: Commit) -> Reply<Verifier> {
        let file = self.written_file()?;
        (call.offset.checked_add(call.count.into())).ok_or(Status::INVAL)?;
        Ok(self.actor.commit(&file)?)
    }
}
