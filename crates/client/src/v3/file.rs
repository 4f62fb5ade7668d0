//! The calls on a file's contents.

use std::path::PathBuf;

use bytes::Bytes;
use flitfs_nfs::v3;
use flitfs_rpc::client::ReplySize;

use super::{Handle, Session, metadata, path_from};
use crate::{Cause, Metadata};

/// Whether a write is to reach stable storage before its reply.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Stability {
    Unstable,
    Stable,
}

/// Changes whenever the server may have lost unstable writes.
pub(crate) type Verifier = [u8; 8];

/// At least one byte and at most those asked for, unless the file ends.
pub(crate) struct Read {
    pub(crate) data: Bytes,
    pub(crate) eof: bool,
    pub(crate) metadata: Option<Metadata>,
}

/// At least one byte and at most those given.
pub(crate) struct Written {
    pub(crate) count: usize,
    /// Present if they still need a commit.
    pub(crate) uncommitted: Option<Verifier>,
}

impl Session {
    pub(crate) async fn read(&self, file: Handle, offset: u64, len: usize) -> Result<Read, Cause> {
        let len = len.min(self.limits.read_bytes);
        let arguments = v3::Read {
            file: file.0,
            offset,
            count: len as u32,
        };
        let size = ReplySize::new(v3::RESULTS_BYTES_MAX).with_bulk(len);
        let answer = self.link.exchange(&arguments, size).await?;
        let read = answer.results::<v3::Read>()?;
        let data = read.data.into_bytes()?;
        if data.len() > len || data.len() != read.count as usize {
            return Err(Cause::Protocol("a READ has the wrong length"));
        }
        if data.is_empty() && len > 0 && !read.eof {
            return Err(Cause::Protocol("a READ has neither data nor end of file"));
        }
        Ok(Read {
            data,
            eof: read.eof,
            metadata: read.attributes.map(metadata),
        })
    }

    /// Writes the start of `data`.
    pub(crate) async fn write(
        &self,
        file: Handle,
        offset: u64,
        data: &Bytes,
        stability: Stability,
    ) -> Result<Written, Cause> {
        let len = data.len().min(self.limits.write_bytes);
        let arguments = v3::Write {
            file: file.0,
            offset,
            count: len as u32,
            stable: match stability {
                Stability::Unstable => v3::Stability::Unstable,
                Stability::Stable => v3::Stability::FileSync,
            },
            data: data.slice(..len).into(),
        };
        let written = self.link.call(&arguments).await?;
        if !(1..=len).contains(&(written.count as usize)) {
            return Err(Cause::Protocol("a WRITE has the wrong count"));
        }
        Ok(Written {
            count: written.count as usize,
            uncommitted: (written.committed != v3::Stability::FileSync).then_some(written.verifier),
        })
    }

    pub(crate) async fn commit(&self, file: Handle) -> Result<Verifier, Cause> {
        let whole_file = v3::Commit {
            file: file.0,
            offset: 0,
            count: 0,
        };
        Ok(self.link.call(&whole_file).await?.verifier)
    }

    pub(crate) async fn read_link(&self, link: Handle) -> Result<PathBuf, Cause> {
        // Like Linux, offer a Reply chunk and no Write chunk, which servers are less used to.
        let size = ReplySize::new(v3::RESULTS_BYTES_MAX + TARGET_BYTES_MAX);
        let arguments = v3::ReadLink { symlink: link.0 };
        let answer = self.link.exchange(&arguments, size).await?;
        let target = answer.results::<v3::ReadLink>()?.target.into_bytes()?;
        if !(1..=TARGET_BYTES_MAX).contains(&target.len()) || target.contains(&0) {
            return Err(Cause::Protocol("a symbolic link has an impossible target"));
        }
        Ok(path_from(&target))
    }
}

/// Linux's `PATH_MAX`.
const TARGET_BYTES_MAX: usize = 4096;
