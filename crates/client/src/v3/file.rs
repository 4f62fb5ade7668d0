//! The calls on a file's contents.

use bytes::Bytes;
use flitfs_nfs::v3;
use flitfs_rpc::client::ReplySize;

use super::{Mount, metadata, to_v3_handle};
use crate::Cause;
use crate::model::{Handle, ReadResult, Stability, TARGET_BYTES_MAX, Verifier, WriteResult};

impl Mount {
    pub(crate) async fn read(
        &self,
        file: Handle,
        offset: u64,
        len: usize,
    ) -> Result<ReadResult, Cause> {
        let arguments = v3::Read {
            file: to_v3_handle(file)?,
            offset,
            count: len as u32,
        };
        let size = ReplySize::new(v3::RESULTS_BYTES_MAX).with_bulk(len);
        let answer = self.connection.exchange(&arguments, size).await?;
        let read = answer.results::<v3::Read>()?;
        if read.data.len() != read.count as usize {
            return Err(Cause::Protocol("a READ has the wrong length"));
        }
        Ok(ReadResult {
            data: read.data.into_bytes()?,
            eof: read.eof,
            metadata: read.attributes.map(metadata),
        })
    }

    pub(crate) async fn write(
        &self,
        file: Handle,
        offset: u64,
        data: Bytes,
        stability: Stability,
    ) -> Result<WriteResult, Cause> {
        let arguments = v3::Write {
            file: to_v3_handle(file)?,
            offset,
            count: data.len() as u32,
            stable: stability.into(),
            data: data.into(),
        };
        let written = self.connection.call(&arguments).await?;
        Ok(WriteResult::new(
            written.count,
            written.committed,
            written.verifier,
        ))
    }

    pub(crate) async fn commit(&self, file: Handle) -> Result<Verifier, Cause> {
        let whole_file = v3::Commit {
            file: to_v3_handle(file)?,
            offset: 0,
            count: 0,
        };
        Ok(self.connection.call(&whole_file).await?.verifier)
    }

    pub(crate) async fn read_link(&self, symlink: Handle) -> Result<Bytes, Cause> {
        // Like Linux, offer a Reply chunk and no Write chunk, because servers seldom see a Write
        // chunk for READLINK.
        let size = ReplySize::new(v3::RESULTS_BYTES_MAX + TARGET_BYTES_MAX);
        let symlink = to_v3_handle(symlink)?;
        let answer = self
            .connection
            .exchange(&v3::ReadLink { symlink }, size)
            .await?;
        Ok(answer.results::<v3::ReadLink>()?.target.into_bytes()?)
    }
}
