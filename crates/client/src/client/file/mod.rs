//! A file that was opened by its path.

mod chunks;
mod tokio_io;

use std::fmt;
use std::ops::RangeBounds;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
pub use chunks::Chunks;
use parking_lot::Mutex;
use tokio_io::Cursor;

use crate::mount::{LockOwner, OpenFile, SetAttributes, SetTime, Stability};
use crate::{Cause, Client, Error, LockKind, Metadata, Result};

/// A regular file on a server. Clones share it, and any number of calls may run at once.
///
/// When the last clone is dropped, the file is closed and its locks are released, in the
/// background.
///
/// # Tokio's traits
///
/// A `File` is [`AsyncRead`](tokio::io::AsyncRead), [`AsyncWrite`](tokio::io::AsyncWrite) and
/// [`AsyncSeek`](tokio::io::AsyncSeek). Each clone has a position of its own, which starts at the
/// original's, and which [`read_at`](Self::read_at) and [`write_at`](Self::write_at) leave alone.
/// Each read or write is a call to the server, so wrap the file in a large buffer for speed.
///
/// As with `tokio::fs::File`, a write returns before it has ended:
///
/// - Every later operation on the same `File` waits for it. If it fails, the next write, `flush`,
///   `shutdown`, [`sync`](Self::sync) or [`unlock`](Self::unlock) returns the error. Clones
///   share it, as duplicated descriptors do: only the first of them to ask gets it.
/// - `flush` waits until the server has the data. `shutdown` also puts it on stable storage.
/// - It goes on if the `File` is dropped, and [`Client::close`] waits for it. A failure is then
///   only logged, so end with `shutdown`.
#[derive(Clone)]
pub struct File {
    inner: Arc<FileInner>,
    cursor: Cursor,
}

struct FileInner {
    client: Client,
    path: PathBuf,
    open: OpenFile,
    /// The failure of a write through `AsyncWrite`, until it is reported.
    write_error: Mutex<Option<Error>>,
}

impl File {
    /// The file that the client's [`Mount`](crate::mount::Mount) has opened. Errors name `path`.
    pub fn new(client: &Client, path: impl Into<PathBuf>, open: OpenFile) -> Self {
        Self {
            inner: Arc::new(FileInner {
                client: client.clone(),
                path: path.into(),
                open,
                write_error: Mutex::default(),
            }),
            cursor: Cursor::default(),
        }
    }

    /// The same file in the handle-level API, whose calls do not wait for a write through
    /// `AsyncWrite`.
    pub fn as_open_file(&self) -> &OpenFile {
        &self.inner.open
    }

    /// An error that names this file's URL.
    pub fn error(&self, cause: Cause) -> Error {
        self.inner.error(cause)
    }

    /// Whether opening the file made it.
    pub fn is_new(&self) -> bool {
        self.inner.open.is_new()
    }

    /// The file's present attributes.
    pub async fn metadata(&self) -> Result<Metadata> {
        let metadata = self.after_write().await.metadata().await;
        metadata.map_err(|cause| self.error(cause))
    }

    /// Reads `len` bytes from `offset`. It returns fewer only at the end of the file.
    pub async fn read_at(&self, offset: u64, len: usize) -> Result<Bytes> {
        let data = self.after_write().await.read(offset, len).await;
        data.map_err(|cause| self.error(cause))
    }

    /// Reads the whole file in order, with several calls in flight.
    pub async fn chunks(&self) -> Result<Chunks> {
        Ok(Chunks::new(self.clone(), self.metadata().await?.size))
    }

    /// Writes all of `data` at `offset`. It is safe from a crash only after [`Self::sync`].
    pub async fn write_at(&self, offset: u64, data: impl Into<Bytes>) -> Result<()> {
        let data = data.into();
        let file = self.after_write().await;
        let written = file.write(offset, data, Stability::Unstable).await;
        written.map_err(|cause| self.error(cause))
    }

    /// Cuts the file off at `size` bytes, or fills it up to there with zeros.
    pub async fn set_len(&self, size: u64) -> Result<()> {
        let set = self.after_write().await.set_len(size).await;
        set.map_err(|cause| self.error(cause))
    }

    /// Sets the time when the contents last changed. Only the file's owner may.
    pub async fn set_modified(&self, time: SystemTime) -> Result<()> {
        let to = SetAttributes {
            modified: Some(SetTime::Client(time)),
            ..SetAttributes::default()
        };
        let file = self.after_write().await;
        let set = file.mount().set_attributes(file.handle(), to).await;
        set.map(drop).map_err(|cause| self.error(cause))
    }

    /// Puts every finished write on stable storage.
    ///
    /// After [`Cause::WritesLost`], all that was written since the last success must be written
    /// again. A [`Transfer`](crate::Transfer) does that by itself.
    pub async fn sync(&self) -> Result<()> {
        let file = self.after_write().await;
        self.inner.take_write_error()?;
        file.commit().await.map_err(|cause| self.error(cause))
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
        let locked = self.lock_owner().await.lock(range, kind).await;
        locked.map_err(|cause| self.error(cause))
    }

    /// Like [`Self::lock`], but returns false at once if another's lock is in the way.
    pub async fn try_lock(&self, range: impl RangeBounds<u64>, kind: LockKind) -> Result<bool> {
        let locked = self.lock_owner().await.try_lock(range, kind).await;
        locked.map_err(|cause| self.error(cause))
    }

    /// Puts finished writes on stable storage, and then releases the locks in a range of bytes.
    ///
    /// After [`Cause::WritesLost`] the locks are still held, for the data to be written again.
    /// After [`Cause::LockLost`] this `File` holds none at all, and can be used again.
    pub async fn unlock(&self, range: impl RangeBounds<u64>) -> Result<()> {
        let owner = self.lock_owner().await;
        let written = match self.inner.take_write_error() {
            Err(error) if !matches!(error.cause(), Cause::LockLost) => return Err(error),
            // After a lost lock, the unlock must run to clear the loss.
            written => written,
        };
        let unlocked = owner.unlock(range).await;
        unlocked.map_err(|cause| self.error(cause)).and(written)
    }

    async fn lock_owner(&self) -> LockOwner {
        self.after_write().await.lock_owner()
    }

    /// The open file, once any write through `AsyncWrite` has ended.
    async fn after_write(&self) -> &OpenFile {
        self.cursor.mark_stale();
        self.cursor.write_ended().await;
        &self.inner.open
    }
}

impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "File({})", self.inner.client.url(&self.inner.path))
    }
}

impl FileInner {
    fn error(&self, cause: Cause) -> Error {
        self.client.error_at(&self.path)(cause)
    }

    fn take_write_error(&self) -> Result<()> {
        self.write_error.lock().take().map_or(Ok(()), Err)
    }
}

impl Drop for FileInner {
    fn drop(&mut self) {
        if let Some(error) = self.write_error.get_mut() {
            tracing::warn!("a write failed, and its file was dropped without a flush: {error}");
        }
    }
}
