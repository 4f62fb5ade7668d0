//! A stream socket that a job outside the event loop can write to.

use std::io::{self, ErrorKind, Read};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use socket2::Socket;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, Interest, ReadBuf};

/// A connected, non-blocking socket. It is closed with its last clone.
#[derive(Clone)]
pub(super) struct Stream(Arc<AsyncFd<Socket>>);

impl Stream {
    /// Registers `socket` with the current runtime.
    #[expect(unsafe_code)]
    pub(super) fn new(socket: Socket) -> io::Result<Self> {
        // SAFETY: a `Socket` names one descriptor all its life, and keeps it open.
        Ok(Self(Arc::new(unsafe { AsyncFd::register(socket) }?)))
    }

    pub(super) fn socket(&self) -> &Socket {
        self.0.get_ref()
    }

    pub(super) fn poll_write_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.poll_write_ready(cx).map_ok(drop)
    }

    /// Runs `write`, on any thread, and remembers if it found the socket full.
    pub(super) fn try_write(
        &self,
        write: impl FnOnce(&Socket) -> io::Result<usize>,
    ) -> io::Result<usize> {
        self.0.try_io(Interest::WRITABLE, write)
    }

    /// Completes when the connection is reset or times out, even if nobody reads from it.
    pub(super) async fn failure(self) -> io::Error {
        let cause = self.0.ready(Interest::ERROR).await;
        match cause.and_then(|_| self.socket().take_error()) {
            Ok(Some(error)) | Err(error) => error,
            Ok(None) => ErrorKind::ConnectionReset.into(),
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            let mut readiness = ready!(self.0.poll_read_ready(cx))?;
            let room = buffer.initialize_unfilled();
            let Ok(len) = readiness.try_io(|_| self.socket().read(room)) else {
                continue;
            };
            let len = len?;
            // A short read has emptied the socket, so another would be a wasted system call.
            if (1..room.len()).contains(&len) {
                readiness.clear_ready();
            }
            buffer.advance(len);
            return Poll::Ready(Ok(()));
        }
    }
}
