//! Reading and writing the contents of a file.

use flitfs_fs::{Error, FileSystem, FileType, Result, Stability};
use flitfs_rpc::PAYLOAD_BYTES_MAX;
use flitfs_rpc::server::Call;
use flitfs_xdr::{Bulk, FileRange};

use super::visit::At;
use super::{Actor, OFFSET_MAX, Object, permission};
use crate::metrics::Event;

impl<F: FileSystem> Actor<'_, F> {
    /// Returns up to `count` bytes in the form that suits `call`, and whether they are the last.
    pub(crate) fn read(
        &self,
        file: &Object<F>,
        offset: u64,
        count: u32,
        call: &Call,
    ) -> Result<(Bulk, bool)> {
        let at = self.readable(file)?;
        let left = file.attributes.size.saturating_sub(offset);
        let len = (left.min(count.into()) as usize).min(PAYLOAD_BYTES_MAX);
        let reaches_end = len as u64 == left;
        if call.takes_files
            && len >= SENDFILE_BYTES_MIN
            && let Some(file) = at.fs.lend(&at.cx(), at.node, offset, len)
        {
            self.shared.count(Event::ReadCacheHit);
            return Ok((Bulk::File(FileRange { file, offset, len }), reaches_end));
        }
        let mut buffer = call.pool.take(len);
        let filled = at.fs.read(&at.cx(), at.node, offset, &mut buffer);
        match filled {
            Ok(_) if !self.may_block => self.shared.count(Event::ReadCacheHit),
            Err(Error::WouldBlock) => self.shared.count(Event::ReadCacheMiss),
            _ => {}
        }
        let filled = filled?;
        buffer.truncate(filled);
        Ok((buffer.freeze().into(), reaches_end || filled < len))
    }

    pub(crate) fn read_link(&self, link: &Object<F>) -> Result<Vec<u8>> {
        match link.attributes.file_type {
            FileType::Symlink => (self.at(link)).and_then(|at| at.fs.read_link(&at.cx(), at.node)),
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
        let at = self.writable(file)?;
        if offset.saturating_add(data.len() as u64) > OFFSET_MAX {
            return Err(Error::TooLarge);
        }
        // Taken first: a loss during the write must not pass for one before it.
        let verifier = at.write_verifier();
        let stability = match at.options.is_async {
            true => Stability::Unstable,
            false => stability,
        };
        let write = || at.fs.write(&at.cx(), at.node, offset, data, stability);
        Ok((self.changing(&[file.id], write)?, verifier))
    }

    /// Returns the verifier of the writes that are now safe.
    pub(crate) fn commit(&self, file: &Object<F>) -> Result<[u8; 8]> {
        let at = self.writable(file)?;
        if !at.options.is_async {
            at.fs.commit(&at.cx(), at.node)?;
        }
        Ok(at.write_verifier())
    }

    /// Visits a file whose contents the caller may read.
    pub(super) fn readable<'a>(&'a self, file: &'a Object<F>) -> Result<At<'a, F>> {
        file.ensure_regular()?;
        let at = self.at(file)?;
        if !file.opened.read {
            at.check(permission::read)?;
        }
        Ok(at)
    }

    /// Visits a file whose contents the caller may change.
    pub(super) fn writable<'a>(&'a self, file: &'a Object<F>) -> Result<At<'a, F>> {
        let at = self.at(file)?;
        at.ensure_writable()?;
        file.ensure_regular()?;
        if !file.opened.write {
            at.check(permission::write)?;
        }
        Ok(at)
    }
}

impl<F: FileSystem> At<'_, F> {
    pub(super) fn write_verifier(&self) -> [u8; 8] {
        let boot = self.export.store.boot;
        boot.wrapping_add(self.fs.write_epoch()).to_be_bytes()
    }
}

/// Shorter reads are copied, so that many replies leave in one system call.
const SENDFILE_BYTES_MIN: usize = 32 * 1024;
