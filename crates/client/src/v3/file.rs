//! The calls on a file's contents.

use bytes::Bytes;
use flitfs_nfs::v3;
use flitfs_rpc::client::ReplySize;

use super::{Mount, metadata, narrow};
use crate::Cause;
use crate::model::{Handle, Read, Stability, TARGET_BYTES_MAX, Verifier, Written};

impl Mount {
    pub(crate) async fn read(&self, file: Handle, offset: u64, len: usize) -> Result<Read, Cause> {
        let arguments = v3::Read {
            file: narrow(file),
            offset,
            count: len as u32,
        };
        let size = ReplySize::new(v3::RESULTS_BYTES_MAX).with_bulk(len);
        let answer = self.link.exchange(&arguments, size).await?;
        let read = answer.results::<v3::Read>()?;
        if read.data.len() != read.count as usize {
            return Err(Cause::Protocol("a READ has the wrong length"));
        }
        Ok(Read {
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
    ) -> Result<Written, Cause> {
        let arguments = v3::Write {
            file: narrow(file),
            offset,
            count: data.len() as u32,
            stable: stability.into(),
            data: data.into(),
        };
        let written = self.link.call(&arguments).await?;
        Ok(Written::new(
            written.count,
            written.committed,
            written.verifier,
        ))
    }

    pub(crate) async fn commit(&self, file: Handle) -> Result<Verifier, Cause> {
        let whole_file = v3::Commit {
            file: narrow(file),
            offset: 0,
            count: 0,
        };
        Ok(self.link.call(&whole_file).await?.verifier)
    }

    pub(crate) async fn read_link(&self, link: Handle) -> Result<Bytes, Cause> {
        // Like Linux, offer a Reply chunk and no Write chunk, which servers are less used to.
        let size = ReplySize::new(v3::RESULTS_BYTES_MAX + TARGET_BYTES_MAX);
        let symlink = narrow(link);
        let answer = self.link.exchange(&v3::ReadLink { symlink }, size).await?;
        Ok(answer.results::<v3::ReadLink>()?.target.into_bytes()?)
    }
}
