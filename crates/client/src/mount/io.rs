//! Single READ and WRITE calls, with the checks of their replies.

use bytes::Bytes;

use super::{Mount, Protocol};
use crate::Cause;
use crate::model::{ReadRequest, ReadResult, Stability, WriteResult};
use crate::v4::OpenRef;

impl Mount {
    /// Reads at most `len` bytes, and at least one unless the file ends.
    pub(super) async fn read_once(
        &self,
        file: OpenRef<'_>,
        offset: u64,
        len: usize,
        request: ReadRequest,
    ) -> Result<ReadResult, Cause> {
        let len = len.min(self.limits().read_bytes);
        let read = match &*self.0 {
            Protocol::V3(mount) => mount.read(*file.handle, offset, len).await?,
            Protocol::V4(mount) => mount.read(file, offset, len, request).await?,
        };
        if read.data.len() > len {
            return Err(Cause::Protocol("a READ has the wrong length"));
        }
        if read.data.is_empty() && len > 0 && !read.eof {
            return Err(Cause::Protocol("a READ has neither data nor end of file"));
        }
        Ok(read)
    }

    /// Writes the start of `data`: at least one byte.
    pub(super) async fn write_once(
        &self,
        file: OpenRef<'_>,
        offset: u64,
        data: &Bytes,
        stability: Stability,
    ) -> Result<WriteResult, Cause> {
        let len = data.len().min(self.limits().write_bytes);
        let data = data.slice(..len);
        let written = match &*self.0 {
            Protocol::V3(mount) => mount.write(*file.handle, offset, data, stability).await?,
            Protocol::V4(mount) => mount.write(file, offset, data, stability).await?,
        };
        written.checked(len)
    }
}
