//! Reading and writing a file.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::{Bytes, BytesMut};
use tokio::task::JoinHandle;

use crate::v3::{Handle, Stability, Verifier};
use crate::{Cause, Client, Error, Metadata, Result, task};

/// A regular file on a server. Clones share it, and any number of calls may run at once.
#[derive(Clone, Debug)]
pub struct File(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    client: Client,
    handle: Handle,
    path: PathBuf,
    uncommitted: Mutex<Uncommitted>,
}

/// The writes since the last commit, by the verifier that the server gave them. It changes its
/// verifier whenever it may have lost such writes (RFC 1813 §3.3.7).
#[derive(Clone, Copy, Debug, Default)]
struct Uncommitted {
    verifier: Option<Verifier>,
    /// Whether they had more than one verifier.
    mixed: bool,
    /// How many writes there have ever been, for a commit to tell whether any overlapped it.
    count: u64,
}

impl File {
    pub(crate) fn new(client: &Client, handle: Handle, path: &Path) -> Self {
        Self(Arc::new(Shared {
            client: client.clone(),
            handle,
            path: path.into(),
            uncommitted: Mutex::default(),
        }))
    }

    /// The file's present attributes.
    pub async fn metadata(&self) -> Result<Metadata> {
        let node = self.0.client.session().node(self.0.handle).await;
        Ok(node.map_err(|cause| self.error(cause))?.metadata)
    }

    /// Reads `len` bytes from `offset`. It returns fewer only at the end of the file.
    pub async fn read_at(&self, offset: u64, len: usize) -> Result<Bytes> {
        Ok(self.read(offset, len).await?.0)
    }

    /// Reads the whole file in order, with several calls in flight.
    pub async fn chunks(&self) -> Result<Chunks> {
        Ok(Chunks {
            file: self.clone(),
            size: self.metadata().await?.size,
            offset: Some(0),
            reads: VecDeque::new(),
        })
    }

    /// Writes all of `data` at `offset`. It is safe from a crash only after [`Self::sync`].
    pub async fn write_at(&self, offset: u64, data: impl Into<Bytes>) -> Result<()> {
        self.write(offset, data.into(), Stability::Unstable).await
    }

    /// Puts every finished write on stable storage.
    ///
    /// After [`Cause::WritesLost`], all that was written since the last success must be written
    /// again. A [`Transfer`](crate::Transfer) does that by itself.
    pub async fn sync(&self) -> Result<()> {
        let before = *self.uncommitted();
        let Some(written) = before.verifier else {
            return Ok(());
        };
        let committed = self.0.client.session().commit(self.0.handle).await;
        let committed = committed.map_err(|cause| self.error(cause))?;
        let mut now = self.uncommitted();
        if now.count == before.count {
            (now.verifier, now.mixed) = (None, false);
        }
        if before.mixed || written != committed {
            return Err(self.error(Cause::WritesLost));
        }
        Ok(())
    }

    /// Like [`Self::read_at`], and with the attributes after the read if the server sent them.
    pub(crate) async fn read(&self, offset: u64, len: usize) -> Result<(Bytes, Option<Metadata>)> {
        let session = self.0.client.session();
        let mut joined = BytesMut::new();
        loop {
            let (at, rest) = (
                offset.saturating_add(joined.len() as u64),
                len - joined.len(),
            );
            let read = session.read(self.0.handle, at, rest).await;
            let read = read.map_err(|cause| self.error(cause))?;
            let is_last = read.eof || read.data.len() == rest;
            if is_last && joined.is_empty() {
                return Ok((read.data, read.metadata));
            }
            joined.extend_from_slice(&read.data);
            if is_last {
                return Ok((joined.freeze(), read.metadata));
            }
        }
    }

    pub(crate) async fn write(
        &self,
        mut offset: u64,
        mut data: Bytes,
        stability: Stability,
    ) -> Result<()> {
        let session = self.0.client.session();
        while !data.is_empty() {
            let written = session.write(self.0.handle, offset, &data, stability).await;
            let written = written.map_err(|cause| self.error(cause))?;
            if let Some(verifier) = written.uncommitted {
                let mut state = self.uncommitted();
                state.mixed |= *state.verifier.get_or_insert(verifier) != verifier;
                state.count += 1;
            }
            offset = offset.saturating_add(written.count as u64);
            data = data.slice(written.count..);
        }
        Ok(())
    }

    fn uncommitted(&self) -> MutexGuard<'_, Uncommitted> {
        let locked = self.0.uncommitted.lock();
        locked.unwrap_or_else(PoisonError::into_inner)
    }

    fn error(&self, cause: Cause) -> Error {
        self.0.client.at(&self.0.path)(cause)
    }
}

/// The contents of a file, piece by piece.
#[derive(Debug)]
pub struct Chunks {
    file: File,
    /// Reads are started ahead only up to here; the file may turn out longer.
    size: u64,
    /// Where the next read starts; `None` after the end or an error.
    offset: Option<u64>,
    reads: VecDeque<JoinHandle<Result<Bytes>>>,
}

impl Chunks {
    /// The next piece, or `None` at the end of the file and after an error.
    pub async fn next(&mut self) -> Option<Result<Bytes>> {
        let len = self.file.0.client.read_bytes_max();
        let offset = self.offset.as_mut()?;
        while self.reads.is_empty() || (self.reads.len() < READS_AHEAD && *offset < self.size) {
            let (file, at) = (self.file.clone(), *offset);
            let read = tokio::spawn(async move { file.read_at(at, len).await });
            self.reads.push_back(read);
            *offset += len as u64;
        }
        let chunk = task::outcome(self.reads.front_mut()?.await).await;
        self.reads.pop_front();
        if !chunk.as_ref().is_ok_and(|data| data.len() == len) {
            self.offset = None;
        }
        Some(chunk).filter(|chunk| !chunk.as_ref().is_ok_and(Bytes::is_empty))
    }
}

impl Drop for Chunks {
    fn drop(&mut self) {
        self.reads.iter().for_each(JoinHandle::abort);
    }
}

const READS_AHEAD: usize = 16;
