//! The calls on a file's contents.

use std::ops::Range;

use bytes::Bytes;
use flitfs_nfs::v4::{self, Content, Operation, Stateid, Status};
use tracing::debug;

use super::compound::{Compound, CompoundReply};
use super::lease::STATE_LOST_REPEATEDLY;
use super::lease::open::OpenRef;
use super::{Mount, attributes};
use crate::Cause;
use crate::model::{
    Handle, ReadRequest, ReadResult, Stability, TARGET_BYTES_MAX, Verifier, WriteResult,
};

impl Mount {
    pub(crate) async fn read(
        &self,
        file: OpenRef<'_>,
        offset: u64,
        len: usize,
        wanted: ReadRequest,
    ) -> Result<ReadResult, Cause> {
        let call = |stateid| {
            let read = v4::Read {
                stateid,
                offset,
                count: len as u32,
            };
            let call = Compound::at(*file.handle).then(&read).expecting_data(len);
            match wanted {
                ReadRequest::Data => call,
                ReadRequest::DataAndMetadata => call.then_getattr(attributes::METADATA),
            }
        };
        let answer = if file.open.is_first_read() {
            self.call(call(Stateid::ANONYMOUS)).await?
        } else {
            self.call_with_stateid(file, v4::Open::READ, call).await?
        };
        let mut results = answer.results()?;
        let read = results.take::<v4::Read>()?;
        Ok(ReadResult {
            data: read.data.into_bytes()?,
            eof: read.eof,
            metadata: match wanted {
                ReadRequest::Data => None,
                ReadRequest::DataAndMetadata => Some(results.take_metadata()?),
            },
        })
    }

    pub(crate) async fn write(
        &self,
        file: OpenRef<'_>,
        offset: u64,
        data: Bytes,
        stability: Stability,
    ) -> Result<WriteResult, Cause> {
        let call =
            |stateid| Compound::at(*file.handle).then(&write(stateid, offset, &data, stability));
        let answer = self.call_with_stateid(file, v4::Open::WRITE, call).await?;
        Ok(written(answer.results()?.take::<v4::Write>()?))
    }

    pub(crate) async fn commit(&self, file: Handle) -> Result<Verifier, Cause> {
        let whole_file = v4::Commit {
            offset: 0,
            count: 0,
        };
        let answer = self.call(Compound::at(file).then(&whole_file));
        answer.await?.results()?.take::<v4::Commit>()
    }

    pub(crate) async fn read_link(&self, symlink: Handle) -> Result<Bytes, Cause> {
        // Like Linux, offer a Reply chunk and no Write chunk, because servers seldom see a Write
        // chunk for READLINK.
        let call = Compound::at(symlink).then(&v4::ReadLink);
        let answer = self.call(call.expecting(TARGET_BYTES_MAX)).await?;
        Ok(answer.results()?.take::<v4::ReadLink>()?.into_bytes()?)
    }

    pub(crate) async fn next_data(
        &self,
        file: OpenRef<'_>,
        offset: u64,
    ) -> Result<Option<Range<u64>>, Cause> {
        let start = match self.seek(file, offset, Content::Data).await? {
            SeekResult::At(start) if start >= offset => start,
            SeekResult::End => return Ok(None),
            _ => return Ok(Some(offset..u64::MAX)),
        };
        Ok(Some(match self.seek(file, start, Content::Hole).await? {
            SeekResult::At(end) if end > start => start..end,
            _ => start..u64::MAX,
        }))
    }

    /// Sends COPY. Returns `None` if the server fails it for any reason: the caller then reads and
    /// writes the data, which either works or meets the same error.
    pub(crate) async fn copy(
        &self,
        file: OpenRef<'_>,
        offset: u64,
        source_mount: &Self,
        source: OpenRef<'_>,
        range: Range<u64>,
    ) -> Result<Option<WriteResult>, Cause> {
        let count = COPY_BYTES_MAX.min(range.end - range.start);
        let copy = v4::CopyRange {
            transfer: v4::Transfer {
                source_stateid: source_mount.stateid(source, v4::Open::READ).await?,
                destination_stateid: self.stateid(file, v4::Open::WRITE).await?,
                source_offset: range.start,
                destination_offset: offset,
                count,
            },
            requirements: v4::CopyRequirements {
                consecutive: true,
                synchronous: true,
            },
            source_servers: Vec::new(),
        };
        let call = Compound::at(*source.handle).then(&v4::SaveFh);
        let call = call.then(&v4::PutFh(*file.handle)).then(&copy);
        let answer = self.call(call).await?;
        file.open.check_locks_after(&answer).await?;
        source.open.check_locks_after(&answer).await?;
        if let Some(status) = answer.status {
            debug!("the server does not copy the file itself: {status}");
            return Ok(None);
        }
        let copied = answer.results()?.take::<v4::CopyRange>()?;
        if copied.callback_id.is_some() || copied.count > count {
            return Err(Cause::Protocol("a COPY is not as it was asked for"));
        }
        debug!("the server copied {} bytes itself", copied.count);
        Ok(Some(written(v4::WriteOk {
            count: copied.count as u32,
            committed: copied.committed,
            verifier: copied.verifier,
        })))
    }

    pub(crate) async fn allocate(&self, file: OpenRef<'_>, range: Range<u64>) -> Result<(), Cause> {
        self.change_space(file, range, v4::Allocate).await
    }

    pub(crate) async fn deallocate(
        &self,
        file: OpenRef<'_>,
        range: Range<u64>,
    ) -> Result<(), Cause> {
        self.change_space(file, range, v4::Deallocate).await
    }

    async fn change_space<O: Operation>(
        &self,
        file: OpenRef<'_>,
        range: Range<u64>,
        operation: fn(v4::Extent) -> O,
    ) -> Result<(), Cause> {
        let call = |stateid| {
            Compound::at(*file.handle).then(&operation(v4::Extent {
                stateid,
                offset: range.start,
                length: range.end - range.start,
            }))
        };
        let answer = self.call_with_stateid(file, v4::Open::WRITE, call).await?;
        match answer.status {
            Some(Status::NOTSUPP | Status::OP_ILLEGAL) => Err(rustix::io::Errno::OPNOTSUPP.into()),
            _ => answer.check(),
        }
    }

    async fn seek(
        &self,
        file: OpenRef<'_>,
        offset: u64,
        what: Content,
    ) -> Result<SeekResult, Cause> {
        let call = |stateid| {
            Compound::at(*file.handle).then(&v4::Seek {
                stateid,
                offset,
                what,
            })
        };
        let answer = self.call_with_stateid(file, v4::Open::READ, call).await?;
        Ok(match answer.status {
            Some(Status::NXIO) => SeekResult::End,
            Some(Status::NOTSUPP | Status::UNION_NOTSUPP | Status::OP_ILLEGAL) => {
                SeekResult::Unknown
            }
            // Servers differ on what `eof` says of the data, and the offset is enough.
            _ => SeekResult::At(answer.results()?.take::<v4::Seek>()?.offset),
        })
    }

    async fn stateid(&self, file: OpenRef<'_>, access: u32) -> Result<Stateid, Cause> {
        let owner = self.open_owner(file.open);
        owner.stateid(file.handle, access).await
    }

    /// Makes a call with the file's stateid, and again with a new stateid if the server rejects
    /// that one.
    async fn call_with_stateid(
        &self,
        file: OpenRef<'_>,
        access: u32,
        call: impl Fn(Stateid) -> Compound,
    ) -> Result<CompoundReply<'_>, Cause> {
        let mut tries = self.lease.tries();
        let mut has_tries_left = tries.next().is_some();
        while has_tries_left {
            let stateid = self.stateid(file, access).await?;
            let answer = self.call(call(stateid)).await?;
            if !answer.rejects_stateid() {
                file.open.check_locks_after(&answer).await?;
                return Ok(answer);
            }
            // It is no fault of the server if the stateid's lock owner was dropped meanwhile.
            let owner = self.open_owner(file.open);
            if stateid.is_special() || owner.has_stateid(stateid) {
                owner.forget(stateid, &answer).await?;
                has_tries_left = tries.next().is_some();
            }
        }
        Err(STATE_LOST_REPEATEDLY)
    }
}

/// What a SEEK found.
enum SeekResult {
    At(u64),
    End,
    Unknown,
}

pub(super) fn write(stateid: Stateid, offset: u64, data: &Bytes, how: Stability) -> v4::Write {
    v4::Write {
        stateid,
        offset,
        stable: how.into(),
        data: data.clone().into(),
    }
}

pub(super) fn written(results: v4::WriteOk) -> WriteResult {
    WriteResult::new(results.count, results.committed, results.verifier)
}

/// The most that one COPY asks for. Even a slow disk then answers long before a retransmission.
const COPY_BYTES_MAX: u64 = 16 << 20;
