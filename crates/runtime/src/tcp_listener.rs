//! A listening TCP socket that can still turn peers away when the process has no descriptor left.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::task::{Context, Poll, ready};

use rustix::event::{EventfdFlags, eventfd};
use socket2::{Domain, Socket, Type};

/// A TCP listener that closes waiting connections, rather than let them hang, when descriptors run
/// out.
#[derive(Debug)]
pub struct TcpListener {
    socket: tokio::net::TcpListener,
    /// A descriptor in reserve. Closing it makes room to accept a connection and close that.
    spare: Option<OwnedFd>,
}

impl TcpListener {
    /// Listens on the current runtime. `[::]` takes IPv4 as well.
    pub fn bind(addr: SocketAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(addr), Type::STREAM.nonblocking(), None)?;
        if addr.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.bind(&addr.into())?;
        socket.listen(BACKLOG)?;
        Ok(Self {
            spare: Some(spare()?),
            socket: tokio::net::TcpListener::from_std(socket.into())?,
        })
    }

    /// The bound address.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Polls for a connection, which is non-blocking and on no runtime yet.
    ///
    /// An error for lack of descriptors means that the waiting connections have been closed.
    /// Pause after any error: its cause may well last.
    pub fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<TcpStream>> {
        let error = match ready!(self.socket.poll_accept(cx)) {
            Ok((stream, _)) => {
                self.spare = self.spare.take().or_else(|| spare().ok());
                return Poll::Ready(stream.into_std());
            }
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                error
            }
            Err(error) => return Poll::Ready(Err(error)),
        };
        self.spare = None;
        while let Poll::Ready(Ok(_)) = self.socket.poll_accept(cx) {}
        self.spare = spare().ok();
        Poll::Ready(Err(error))
    }
}

fn spare() -> io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC)?)
}

const BACKLOG: i32 = 1024;
