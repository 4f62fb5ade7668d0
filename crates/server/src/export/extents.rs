//! Holes, reserved space and copies on the server (RFC 7862).

use flitfs_fs::{Error, Result, Seek};

use super::{OFFSET_MAX, Object, RequestContext};

impl RequestContext<'_> {
    /// Finds where the next data or hole starts. Returns `None` if there is none, as is always so
    /// at or beyond the end of the file.
    pub(crate) async fn seek(&self, file: &Object, offset: u64, what: Seek) -> Result<Option<u64>> {
        let context = self.readable(file).await?;
        let cx = context.as_caller();
        context.fs.seek(&cx, context.node, offset, what).await
    }

    pub(crate) async fn allocate(&self, file: &Object, offset: u64, len: u64) -> Result<()> {
        let context = self.writable(file).await?;
        ensure_extent(offset, len)?;
        let cx = context.as_caller();
        self.apply_change(
            &[file.id],
            context.fs.allocate(&cx, context.node, offset, len),
        )
        .await
    }

    pub(crate) async fn deallocate(&self, file: &Object, offset: u64, len: u64) -> Result<()> {
        let context = self.writable(file).await?;
        ensure_extent(offset, len)?;
        let cx = context.as_caller();
        self.apply_change(
            &[file.id],
            context.fs.deallocate(&cx, context.node, offset, len),
        )
        .await
    }

    /// Copies up to `len` bytes to stable storage. A `len` of 0 means up to the end of the source.
    /// Returns the count copied and the write verifier.
    pub(crate) async fn copy(
        &self,
        from: &Object,
        from_offset: u64,
        to: &Object,
        to_offset: u64,
        len: u64,
    ) -> Result<(u64, [u8; 8])> {
        let len = self.copyable(from, from_offset, to, to_offset, len).await?;
        let [from_context, context] = self.file_contexts([from, to])?;
        let source = (from_context.node, from_offset);
        let target = (context.node, to_offset);
        let verifier = context.write_verifier();
        let cx = context.as_caller();
        let count = match len.min(COPY_BYTES_MAX) {
            0 => 0,
            len => {
                self.apply_change(&[to.id], context.fs.copy(&cx, source, target, len))
                    .await?
            }
        };
        Ok((count, verifier))
    }

    /// Makes `len` bytes of `to` share their storage with `from`. A `len` of 0 means up to the end
    /// of the source.
    pub(crate) async fn clone_range(
        &self,
        from: &Object,
        from_offset: u64,
        to: &Object,
        to_offset: u64,
        len: u64,
    ) -> Result<()> {
        let len = self.copyable(from, from_offset, to, to_offset, len).await?;
        let [from_context, context] = self.file_contexts([from, to])?;
        let source = (from_context.node, from_offset);
        let target = (context.node, to_offset);
        let cx = context.as_caller();
        self.apply_change(&[to.id], context.fs.clone_range(&cx, source, target, len))
            .await
    }

    /// Checks a copy or clone (RFC 7862 §15.2.3, §15.13.3), and returns its real length.
    async fn copyable(
        &self,
        from: &Object,
        from_offset: u64,
        to: &Object,
        to_offset: u64,
        len: u64,
    ) -> Result<u64> {
        self.writable(to).await?;
        self.readable(from).await?;
        let left = from.attributes.size.checked_sub(from_offset);
        let left = left.filter(|&left| len <= left).ok_or(Error::Invalid)?;
        let len = if len == 0 { left } else { len };
        if from.id == to.id && from_offset.abs_diff(to_offset) < len {
            return Err(Error::Invalid);
        } else if to_offset.saturating_add(len) > OFFSET_MAX {
            return Err(Error::TooLarge);
        }
        Ok(len)
    }
}

fn ensure_extent(offset: u64, len: u64) -> Result<()> {
    match len {
        0 => Err(Error::Invalid),
        _ if offset.saturating_add(len) > OFFSET_MAX => Err(Error::TooLarge),
        _ => Ok(()),
    }
}

/// The most that one COPY does, which keeps it far shorter than a client's timeout. The client asks
/// again for the rest.
const COPY_BYTES_MAX: u64 = 64 << 20;
