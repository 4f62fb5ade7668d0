//! Calls that test each kind of RDMA chunk. None changes anything.

use bytes::Bytes;
use flitfs_nfs::v3;
use flitfs_rpc::client::{Layout, ReplySize};

use super::call::small_reply;
use super::{Mount, to_v3_handle};
use crate::Cause;
use crate::model::{Handle, LIST_BYTES_MAX};

impl Mount {
    pub(crate) async fn inode_by_position_zero(&self, file: Handle) -> Result<u64, Cause> {
        let size = small_reply().with_layout(Layout::PositionZero);
        let answer = self
            .connection
            .exchange(
                &v3::GetAttr {
                    object: to_v3_handle(file)?,
                },
                size,
            )
            .await?;
        Ok(answer.results::<v3::GetAttr>()?.fileid)
    }

    pub(crate) async fn read_by_write_chunk(
        &self,
        file: Handle,
        len: usize,
    ) -> Result<(Bytes, usize), Cause> {
        let count = len as u32;
        let arguments = v3::Read {
            file: to_v3_handle(file)?,
            offset: 0,
            count,
        };
        let answer = self
            .connection
            .exchange(&arguments, small_reply().with_bulk(len))
            .await?;
        let data = answer.results::<v3::Read>()?.data.into_bytes()?;
        Ok((
            data,
            answer
                .reply
                .delivery()
                .unwrap_or_default()
                .write_chunk_bytes,
        ))
    }

    pub(crate) async fn list_by_reply_chunk(&self, dir: Handle) -> Result<usize, Cause> {
        let count = self.limits.list_bytes as u32;
        let arguments = v3::ReadDirPlus {
            dir: to_v3_handle(dir)?,
            cookie: 0,
            verifier: [0; 8],
            dir_count: count,
            max_count: count,
        };
        let size = ReplySize::new(v3::RESULTS_BYTES_MAX + LIST_BYTES_MAX);
        let answer = self.connection.exchange(&arguments, size).await?;
        answer.results::<v3::ReadDirPlus>()?;
        Ok(answer
            .reply
            .delivery()
            .unwrap_or_default()
            .reply_chunk_bytes)
    }
}
