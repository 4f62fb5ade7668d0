//! A socket that an event loop watches for datagrams and errors.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::unix::AsyncFd;
use tokio::io::{Interest, Ready};

use super::socket::Socket;
use super::sys;

/// It owns the wait for readiness too, so that dropping it closes the socket at once.
pub(super) struct RegisteredSocket {
    poll_ready: Box<PollReady>,
    socket: Socket,
}

type PollReady = dyn FnMut(&mut Context<'_>) -> Poll<io::Result<Ready>> + Send;

impl RegisteredSocket {
    /// Registers `socket` with the current runtime.
    pub(super) fn new(socket: Socket) -> io::Result<Self> {
        async fn next(fd: Arc<AsyncFd<Arc<socket2::Socket>>>) -> io::Result<Ready> {
            let mut guard = fd.ready(INTEREST).await?;
            let ready = guard.ready();
            guard.clear_ready();
            Ok(ready)
        }
        let fd = Arc::new(sys::watch(socket.descriptor().clone(), INTEREST)?);
        // One allocation serves every wait.
        let mut wait = Box::pin(next(fd.clone()));
        Ok(Self {
            poll_ready: Box::new(move |cx| {
                let ready = ready!(wait.as_mut().poll(cx));
                wait.set(next(fd.clone()));
                Poll::Ready(ready)
            }),
            socket,
        })
    }

    pub(super) fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Readiness is cleared as it is reported, so read until the socket is empty before polling
    /// again.
    pub(super) fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Ready>> {
        (self.poll_ready)(cx)
    }
}

const INTEREST: Interest = Interest::READABLE.add(Interest::ERROR);
