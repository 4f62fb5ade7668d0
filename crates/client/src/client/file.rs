//! Reading, writing and locking a file.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::ops::{Bound, Range, RangeBounds};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use bytes::{Bytes, BytesMut};
use tokio::task::JoinHandle;

use crate::model::{Handle, ReadRequest, SetAttributes, Stability, Verifier, WriteResult};
use crate::mount::OpenFile;
use crate::mount::access::Rights;
use crate::{Access, Cause, Client, Error, Metadata, Result, task};

/// A regular file on a server. Clones share it, and any number of calls may run at once.
///
/// When the last clone is dropped, the file is closed and its locks are released, in the background.
#[derive(Clone, Debug)]
pub struct File(Arc<FileInner>);

#[derive(Debug)]
struct FileInner {
    client: Client,
    opened: OpenFile,
    path: PathBuf,
    rights: Rights,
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
    pub(crate) fn new(client: &Client, opened: OpenFile, path: &Path, rights: Rights) -> Self {
        Self(Arc::new(FileInner {
            client: client.clone(),
            opened,
            path: path.into(),
            rights,
            uncommitted: Mutex::default(),
        }))
    }

    /// Whether opening the file made it.
    pub fn is_new(&self) -> bool {
        self.0.opened.is_new
    }

    /// The file's present attributes.
    pub async fn metadata(&self) -> Result<Metadata> {
        let node = self.0.client.mount().node(self.0.opened.handle).await;
        Ok(node.map_err(|cause| self.error(cause))?.metadata)
    }

    /// Reads `len` bytes from `offset`. It returns fewer only at the end of the file.
    pub async fn read_at(&self, offset: u64, len: usize) -> Result<Bytes> {
        Ok(self.read(offset, len, ReadRequest::Data).await?.0)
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

    /// Cuts the file off at `size` bytes, or fills it up to there with zeros.
    pub async fn set_len(&self, size: u64) -> Result<()> {
        self.check(Access::Write).await?;
        let settings = SetAttributes {
            size: Some(size),
            ..SetAttributes::default()
        };
        self.set(settings).await
    }

    /// Sets the time when the contents last changed. Only the file's owner may.
    pub async fn set_modified(&self, time: SystemTime) -> Result<()> {
        let settings = SetAttributes {
            modified: Some(time),
            ..SetAttributes::default()
        };
        self.set(settings).await
    }

    async fn set(&self, settings: SetAttributes) -> Result<()> {
        let mount = self.0.client.mount();
        let set = mount.set_attributes(self.0.opened.handle, settings).await;
        set.map_err(|cause| self.error(cause))
    }

    /// Puts every finished write on stable storage.
    ///
    /// After [`Cause::WritesLost`], all that was written since the last success must be written
    /// again. A [`Transfer`](crate::Transfer) does that by itself.
    pub async fn sync(&self) -> Result<()> {
        let committed = self.commit().await;
        let locks = self.0.opened.check_locks();
        committed.and(locks.map_err(|cause| self.error(cause)))
    }

    /// Locks a range of bytes, and waits for as long as another's lock is in the way.
    ///
    /// Locks are advisory, and need NFS version 4.1 or 4.2. They belong to this `File` and its
    /// clones, as Linux's open file description locks do: they hold against every other `File`, and
    /// a new one replaces what this one had in its range. `..` is the whole file, however it grows.
    /// If the future is dropped, the lock may be taken all the same.
    ///
    /// Locks are reclaimed when the server restarts. If one is lost, reads, writes, [`Self::sync`]
    /// and further locks fail with [`Cause::LockLost`] until [`Self::unlock`] is called.
    pub async fn lock(&self, range: impl RangeBounds<u64>, kind: LockKind) -> Result<()> {
        self.take_lock(self.span(range)?, kind, true)
            .await
            .map(drop)
    }

    /// Like [`Self::lock`], but returns false at once if another's lock is in the way.
    pub async fn try_lock(&self, range: impl RangeBounds<u64>, kind: LockKind) -> Result<bool> {
        self.take_lock(self.span(range)?, kind, false).await
    }

    /// Puts finished writes on stable storage, and then releases the locks in a range of bytes.
    ///
    /// After [`Cause::WritesLost`] the locks are still held, for the data to be written again. After
    /// [`Cause::LockLost`] this `File` holds none at all, and can be used again.
    pub async fn unlock(&self, range: impl RangeBounds<u64>) -> Result<()> {
        let range = self.span(range)?;
        let committed = self.commit().await;
        if self.0.opened.check_locks().is_ok() {
            committed?;
        }
        let unlocked = self.0.client.mount().unlock(&self.0.opened, range).await;
        unlocked.map_err(|cause| self.error(cause))
    }

    async fn take_lock(&self, range: Range<u64>, kind: LockKind, waits: bool) -> Result<bool> {
        let mount = self.0.client.mount();
        let locked = mount.lock(&self.0.opened, range, kind, waits).await;
        locked.map_err(|cause| self.error(cause))
    }

    /// The bytes of `range`. An end of `u64::MAX` stands for no end.
    fn span(&self, range: impl RangeBounds<u64>) -> Result<Range<u64>> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => u64::MAX,
        };
        if start >= end {
            let error = io::Error::new(ErrorKind::InvalidInput, "the lock's range is empty");
            return Err(self.error(error.into()));
        }
        Ok(start..end)
    }

    async fn commit(&self) -> Result<()> {
        let before = *self.uncommitted();
        let Some(written) = before.verifier else {
            return Ok(());
        };
        let committed = self.0.client.mount().commit(&self.0.opened).await;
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
    pub(crate) async fn read(
        &self,
        offset: u64,
        len: usize,
        wanted: ReadRequest,
    ) -> Result<(Bytes, Option<Metadata>)> {
        self.check(Access::Read).await?;
        let mount = self.0.client.mount();
        let mut joined = BytesMut::new();
        loop {
            let (at, rest) = (
                offset.saturating_add(joined.len() as u64),
                len - joined.len(),
            );
            let read = mount.read(&self.0.opened, at, rest, wanted).await;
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
        self.check(Access::Write).await?;
        let mount = self.0.client.mount();
        while !data.is_empty() {
            let written = mount.write(&self.0.opened, offset, &data, stability).await;
            let written = written.map_err(|cause| self.error(cause))?;
            self.note(written);
            offset = offset.saturating_add(written.count as u64);
            data = data.slice(written.count..);
        }
        Ok(())
    }

    pub(crate) fn handle(&self) -> Handle {
        self.0.opened.handle
    }

    /// Whether [`Self::next_data`] may find any holes.
    pub(crate) fn finds_holes(&self) -> bool {
        self.0.client.mount().finds_holes()
    }

    /// The first run of data at or after `offset`, if there is any.
    pub(crate) async fn next_data(&self, offset: u64) -> Result<Option<Range<u64>>> {
        let data = self.0.client.mount().next_data(&self.0.opened, offset);
        data.await.map_err(|cause| self.error(cause))
    }

    /// Has the server copy the start of `range` from `source`, as by an unstable write. Returns how
    /// many bytes it did: none if it will not.
    pub(crate) async fn copy_from(&self, source: &Self, range: Range<u64>) -> Result<u64> {
        source.check(Access::Read).await?;
        let source = (source.0.client.mount(), &source.0.opened);
        let copied = self.0.client.mount().copy(&self.0.opened, source, range);
        let copied = copied.await.map_err(|cause| self.error(cause))?;
        Ok(copied.map_or(0, |written| self.note(written) as u64))
    }

    /// Takes note of what needs a commit. Returns the count.
    pub(crate) fn note(&self, written: WriteResult) -> usize {
        if let Some(verifier) = written.uncommitted {
            let mut state = self.uncommitted();
            state.mixed |= *state.verifier.get_or_insert(verifier) != verifier;
            state.count += 1;
        }
        written.count
    }

    /// Does the part of the permission check that a server leaves to its clients.
    pub(crate) async fn check(&self, access: Access) -> Result<()> {
        let mount = self.0.client.mount();
        let checked = self.0.rights.check(mount, self.handle(), access).await;
        checked.map_err(|cause| self.error(cause))
    }

    fn uncommitted(&self) -> MutexGuard<'_, Uncommitted> {
        task::lock(&self.0.uncommitted)
    }

    fn error(&self, cause: Cause) -> Error {
        self.0.client.error_at(&self.0.path)(cause)
    }
}

/// Whom a lock keeps out.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum LockKind {
    /// Those who want an exclusive lock. It needs the right to read the file.
    Shared,
    /// Those who want any lock. It needs the right to write the file.
    Exclusive,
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
