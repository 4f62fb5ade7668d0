//! Calls that test each kind of RDMA chunk. None changes anything.

use bytes::Bytes;
use flitfs_nfs::v4::{self, Bitmap, Stateid};
use flitfs_rpc::client::Layout;

use super::Mount;
use super::attributes::METADATA;
use super::compound::Compound;
use crate::Cause;
use crate::model::Handle;

impl Mount {
    pub(crate) async fn inode_by_position_zero(&self, file: Handle) -> Result<u64, Cause> {
        let call = Compound::at(file).then_getattr(METADATA);
        let answer = self.call(call.with_layout(Layout::PositionZero)).await?;
        Ok(answer.results()?.take_metadata()?.inode)
    }

    pub(crate) async fn read_by_write_chunk(
        &self,
        file: Handle,
        len: usize,
    ) -> Result<(Bytes, usize), Cause> {
        let call = Compound::at(file).then(&v4::Read {
            stateid: Stateid::ANONYMOUS,
            offset: 0,
            count: len as u32,
        });
        let answer = self.call(call.expecting_data(len)).await?;
        let data = answer.results()?.take::<v4::Read>()?.data.into_bytes()?;
        Ok((data, answer.delivery().write_chunk_bytes))
    }

    pub(crate) async fn list_by_reply_chunk(&self, dir: Handle) -> Result<usize, Cause> {
        let len = self.limits.list_bytes;
        let call = Compound::at(dir).then(&v4::ReadDir {
            cookie: 0,
            verifier: [0; 8],
            dircount: len as u32,
            maxcount: len as u32,
            attributes: METADATA | Bitmap::FILEHANDLE | Bitmap::RDATTR_ERROR,
        });
        let answer = self.call(call.expecting(len)).await?;
        answer.results()?.take::<v4::ReadDir>()?;
        Ok(answer.delivery().reply_chunk_bytes)
    }
}
