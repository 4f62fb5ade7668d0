//! Reading and writing the contents of a file.

use bytes::Bytes;
use flitfs_fs::{Error, FileType, Result, Stability};
use flitfs_rpc::PAYLOAD_BYTES_MAX;
use flitfs_xdr::{Bulk, FileRange};

use super::context::FileContext;
use super::{OFFSET_MAX, Object, RequestContext, permission};
use crate::metrics::Event;

impl RequestContext<'_> {
    /// Reads up to `count` bytes, and returns them with whether they reach the end of the file.
    ///
    /// With `takes_files`, the transport can use `sendfile`, so data that is in the page cache may
    /// be returned as a range of the file instead of being copied.
    pub(crate) async fn read(
        &self,
        file: &Object,
        offset: u64,
        count: u32,
        takes_files: bool,
    ) -> Result<(Bulk, bool)> {
        let context = self.readable(file).await?;
        let left = file.attributes.size.saturating_sub(offset);
        let len = (left.min(count.into()) as usize).min(PAYLOAD_BYTES_MAX);
        let reaches_end = len as u64 == left;
        let cx = context.as_caller();
        if takes_files
            && len >= SENDFILE_BYTES_MIN
            && let Some(file) = context
                .fs
                .sendfile_source(&cx, context.node, offset, len)
                .await
        {
            self.common.count(Event::ReadCacheHit);
            return Ok((Bulk::File(FileRange { file, offset, len }), reaches_end));
        }
        let mut read = context.fs.read(&cx, context.node, offset, len);
        let mut data = (&mut read).await?;
        self.common.count(if read.has_waited() {
            Event::ReadCacheMiss
        } else {
            Event::ReadCacheHit
        });
        data.truncate(len);
        let is_last = reaches_end || data.len() < len;
        Ok((data.into(), is_last))
    }

    pub(crate) async fn read_link(&self, link: &Object) -> Result<Vec<u8>> {
        if link.attributes.file_type != FileType::Symlink {
            return Err(Error::Invalid);
        }
        let context = self.file_context(link)?;
        let cx = context.as_caller();
        context.fs.read_link(&cx, context.node).await
    }

    /// Returns the count written and the write verifier. The data is safe once a commit has
    /// returned the same verifier.
    pub(crate) async fn write(
        &self,
        file: &Object,
        offset: u64,
        data: Bytes,
        stability: Stability,
    ) -> Result<(usize, [u8; 8])> {
        let context = self.writable(file).await?;
        if offset.saturating_add(data.len() as u64) > OFFSET_MAX {
            return Err(Error::TooLarge);
        }
        // The verifier is read first. If unstable data is lost during this write, the commit then
        // returns a different one.
        let verifier = context.write_verifier();
        let stability = if context.options.is_async {
            Stability::Unstable
        } else {
            stability
        };
        let cx = context.as_caller();
        let write = context.fs.write(&cx, context.node, offset, data, stability);
        Ok((self.apply_change(&[file.id], write).await?, verifier))
    }

    /// Flushes the file, unless the export is `async`, and returns the write verifier.
    pub(crate) async fn commit(&self, file: &Object) -> Result<[u8; 8]> {
        let context = self.writable(file).await?;
        let cx = context.as_caller();
        if !context.options.is_async {
            context.fs.commit(&cx, context.node).await?;
        }
        Ok(context.write_verifier())
    }

    /// Checks that the caller may read the contents of `file`, and returns its context.
    pub(super) async fn readable<'a>(&'a self, file: &'a Object) -> Result<FileContext<'a>> {
        file.ensure_regular()?;
        let context = self.file_context(file)?;
        if !file.opened.read {
            context.check(permission::read).await?;
        }
        Ok(context)
    }

    /// Checks that the caller may change the contents of `file`, and returns its context.
    pub(super) async fn writable<'a>(&'a self, file: &'a Object) -> Result<FileContext<'a>> {
        let context = self.file_context(file)?;
        context.ensure_writable()?;
        file.ensure_regular()?;
        if !file.opened.write {
            context.check(permission::write).await?;
        }
        Ok(context)
    }
}

impl FileContext<'_> {
    /// The write verifier. It changes when the back end is opened again or may have lost unstable
    /// writes, which tells clients to send their uncommitted data again.
    pub(super) fn write_verifier(&self) -> [u8; 8] {
        let instance_id = self.export.instance.id;
        instance_id
            .wrapping_add(self.fs.write_epoch())
            .to_be_bytes()
    }
}

/// Shorter reads are copied, so that many replies leave in one system call.
const SENDFILE_BYTES_MIN: usize = 32 * 1024;
