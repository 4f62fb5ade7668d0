//! Tokio's `AsyncRead`, `AsyncWrite` and `AsyncSeek` for a [`File`].
//!
//! Each operation runs as a task, so it holds no slot of an NFSv4 session while its caller is not
//! polling. A read moves the position only when its data is handed over, and can be abandoned at
//! any time, as can a shutdown. A write moves the position at once, and is never abandoned. At most
//! one is under way, so writes land in order.

use std::io::{self, ErrorKind, SeekFrom};
use std::mem;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio::io::{AsyncRead, AsyncSeek, AsyncWrite, ReadBuf};

use super::{File, FileInner};
use crate::mount::{CommitReply, Stability};
use crate::task::Task;
use crate::{Cause, Result};

/// One `File`'s position, and its operations that are under way.
#[derive(Default)]
pub(super) struct Cursor {
    position: u64,
    /// A read at `position`.
    read: Option<Task<Result<Bytes>>>,
    /// Ends with the last write, whose failure is then in `FileInner::write_error`.
    write: Option<Shared<BoxFuture<'static, ()>>>,
    /// A seek from the end of the file, which returns the new position.
    seek: Option<Task<io::Result<u64>>>,
    /// The commit of a shutdown.
    commit: Option<Task<Result<CommitReply, Cause>>>,
    /// Whether one of the `File`'s own methods has run since `read` or `commit` was started.
    is_stale: AtomicBool,
}

impl Cursor {
    /// Notes a call of one of the `File`'s own methods. Those borrow the `File`, so a read or
    /// commit that is under way has been abandoned, and may be from before a write or a lock.
    pub(super) fn mark_stale(&self) {
        if self.read.is_some() || self.commit.is_some() {
            self.is_stale.store(true, Ordering::Relaxed);
        }
    }

    fn drop_stale(&mut self) {
        if mem::take(self.is_stale.get_mut()) {
            self.read = None;
            self.commit = None;
        }
    }

    pub(super) async fn write_ended(&self) {
        if let Some(write) = &self.write {
            write.clone().await;
        }
    }

    fn poll_write_ended(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(write) = &mut self.write {
            ready!(write.poll_unpin(cx));
            self.write = None;
        }
        Poll::Ready(())
    }

    fn poll_seek_ended(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(seek) = &mut self.seek {
            let position = ready!(seek.poll_unpin(cx));
            self.seek = None;
            self.position = position?;
        }
        Poll::Ready(Ok(()))
    }
}

/// A clone waits for the original's write too, so that it sees all that was written before.
impl Clone for Cursor {
    fn clone(&self) -> Self {
        Self {
            position: self.position,
            write: self.write.clone(),
            ..Self::default()
        }
    }
}

impl File {
    fn start_write(&mut self, data: Bytes) {
        let offset = self.cursor.position;
        self.cursor.position = offset.saturating_add(data.len() as u64);
        self.cursor.read = None;
        self.cursor.commit = None;

        let close_guard = self.inner.client.try_delay_close();
        let runtime = &self.inner.client.mount().connection().runtime;
        let file = self.inner.clone();
        let task = runtime.spawn(async move {
            if let Err(cause) = file.open.write(offset, data, Stability::Unstable).await {
                file.record_write_error(cause);
            }
            drop(close_guard);
        });
        let file = self.inner.clone();
        let ended = task.map(move |joined| {
            // The client's runtime has shut down, or the task panicked.
            if let Err(error) = joined {
                file.record_write_error(io::Error::other(error).into());
            }
        });
        self.cursor.write = Some(ended.boxed().shared());
    }
}

impl FileInner {
    fn record_write_error(&self, cause: Cause) {
        self.write_error.lock().get_or_insert(self.error(cause));
    }
}

impl AsyncRead for File {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        ready!(this.cursor.poll_seek_ended(cx))?;
        ready!(this.cursor.poll_write_ended(cx));
        if buf.remaining() == 0 {
            return Poll::Ready(Ok(()));
        }
        this.cursor.drop_stale();
        let offset = this.cursor.position;
        let read = this.cursor.read.get_or_insert_with(|| {
            let file = this.inner.clone();
            let len = buf.remaining().min(file.client.read_bytes_max());
            Task::spawn(async move {
                let data = file.open.read(offset, len).await;
                data.map_err(|cause| file.error(cause))
            })
        });
        let data = ready!(read.poll_unpin(cx));
        this.cursor.read = None;
        let data = data?;
        // The read may have been started for a larger buffer. The rest is then read again.
        let len = data.len().min(buf.remaining());
        buf.put_slice(&data[..len]);
        this.cursor.position = offset.saturating_add(len as u64);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for File {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.cursor.poll_seek_ended(cx))?;
        ready!(self.as_mut().poll_flush(cx))?;
        let len = buf.len().min(self.inner.client.write_bytes_max());
        if len > 0 {
            self.start_write(Bytes::copy_from_slice(&buf[..len]));
        }
        Poll::Ready(Ok(len))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.cursor.poll_write_ended(cx));
        Poll::Ready(Ok(self.inner.take_write_error()?))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        let Self { inner, cursor } = self.get_mut();
        cursor.drop_stale();
        let commit = cursor.commit.get_or_insert_with(|| {
            let open = inner.open.clone();
            Task::spawn(async move { open.send_commit().await })
        });
        let reply = ready!(commit.poll_unpin(cx));
        cursor.commit = None;
        let committed = reply.and_then(|reply| inner.open.finish_commit(reply));
        Poll::Ready(committed.map_err(|cause| inner.error(cause).into()))
    }
}

impl AsyncSeek for File {
    fn start_seek(mut self: Pin<&mut Self>, to: SeekFrom) -> io::Result<()> {
        if self.cursor.seek.is_some() {
            return Err(io::Error::other("another seek is under way"));
        }
        self.cursor.read = None;
        match to {
            SeekFrom::Start(position) => self.cursor.position = position,
            SeekFrom::Current(by) => self.cursor.position = moved(self.cursor.position, by)?,
            SeekFrom::End(by) => {
                let file = self.clone();
                let seek = async move { moved(file.metadata().await?.size, by) };
                self.cursor.seek = Some(Task::spawn(seek));
            }
        }
        Ok(())
    }

    fn poll_complete(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<u64>> {
        ready!(self.cursor.poll_seek_ended(cx))?;
        Poll::Ready(Ok(self.cursor.position))
    }
}

fn moved(position: u64, by: i64) -> io::Result<u64> {
    let why = "the seek leads to a negative or overflowing position";
    let moved = position.checked_add_signed(by);
    moved.ok_or_else(|| io::Error::new(ErrorKind::InvalidInput, why))
}
