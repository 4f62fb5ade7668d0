//! Reading and writing the contents of a file.

use flitfs_fs::{Error, FileSystem, FileType, Result, Stability};
use flitfs_rpc::PAYLOAD_BYTES_MAX;
use flitfs_rpc::server::Call;
use flitfs_xdr::{Bulk, FileRange};

use super::{Actor, OFFSET_MAX, Object, permission};

impl<F: FileSystem> Actor<'_, F> {
    /// Returns up to `count` bytes in the form that suits `call`, and whether they are the last.
    pub(crate) fn read(
        &self,
        file: &Object<F>,
        offset: u64,
        count: u32,
        call: &Call,
    ) -> Result<(Bulk, bool)> {
        self.ensure_may_read(file)?;
        let left = file.attributes.size.saturating_sub(offset);
        let len = (left.min(count.into()) as usize).min(PAYLOAD_BYTES_MAX);
        let reaches_end = len as u64 == left;
        if call.takes_files
            && len >= SENDFILE_BYTES_MIN
            && let Some(file) = self.fs.lend(&self.cx, &file.node, offset, len)
        {
            return Ok((Bulk::File(FileRange { file, offset, len }), reaches_end));
        }
        let mut buffer = call.pool.take(len);
        let filled = self.fs.read(&self.cx, &file.node, offset, &mut buffer)?;
        buffer.truncate(filled);
        Ok((buffer.freeze().into(), reaches_end || filled < len))
    }

    pub(crate) fn read_link(&self, link: &Object<F>) -> Result<Vec<u8>> {
        match link.attributes.file_type {
            FileType::Symlink => self.fs.read_link(&self.cx, &link.node),
            _ => Err(Error::Invalid),
        }
    }

    /// Returns the count written, and the verifier that a commit must repeat for them to be safe.
    pub(crate) fn write(
        &self,
        file: &Object<F>,
        offset: u64,
        data: &[u8],
        stability: Stability,
    ) -> Result<(usize, [u8; 8])> {
        self.ensure_may_write(file)?;
        if offset.saturating_add(data.len() as u64) > OFFSET_MAX {
            return Err(Error::TooLarge);
        }
        // Taken first: a loss during the write must not pass for one before it.
        let verifier = self.write_verifier();
        let write = || self.fs.write(&self.cx, &file.node, offset, data, stability);
        Ok((self.changing(&[file.id], write)?, verifier))
    }

    /// Returns the verifier of the writes that are now safe.
    pub(crate) fn commit(&self, file: &Object<F>) -> Result<[u8; 8]> {
        self.ensure_may_write(file)?;
        self.fs.commit(&self.cx, &file.node)?;
        Ok(self.write_verifier())
    }

    pub(super) fn ensure_may_read(&self, file: &Object<F>) -> Result<()> {
        file.ensure_regular()?;
        match file.opened.read {
            true => Ok(()),
            false => self.enforce(permission::read(&self.cx.caller, &file.attributes)),
        }
    }

    pub(super) fn ensure_may_write(&self, file: &Object<F>) -> Result<()> {
        self.ensure_writable()?;
        file.ensure_regular()?;
        match file.opened.write {
            true => Ok(()),
            false => self.enforce(permission::write(&self.cx.caller, &file.attributes)),
        }
    }

    pub(super) fn write_verifier(&self) -> [u8; 8] {
        self.export
            .boot
            .wrapping_add(self.fs.write_epoch())
            .to_be_bytes()
    }
}

/// Shorter reads are copied, so that many replies leave in one system call.
const SENDFILE_BYTES_MIN: usize = 32 * 1024;
