//! A TCP socket set up for iWARP.

use std::io::{self, ErrorKind, IoSlice};
use std::net::{Shutdown, SocketAddr};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use flitfs_capture::{Flow, Opener};
use flitfs_runtime::canonical;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, Interest, ReadBuf};
use tokio::net::TcpStream;

use super::mpa::{self, FrameKind, MpaFrame};

pub(super) struct Socket {
    tcp: TcpStream,
    pub(super) local: SocketAddr,
    pub(super) peer: SocketAddr,
    pub(super) capture: Option<Flow>,
}

impl Socket {
    pub(super) fn new(tcp: TcpStream, opener: Opener, peer_timeout: Duration) -> io::Result<Self> {
        tcp.set_nodelay(true)?;
        let options = SockRef::from(&tcp);
        // The timeout covers unanswered data and unanswered keepalives alike.
        options.set_tcp_user_timeout(Some(peer_timeout.min(USER_TIMEOUT_MAX)))?;
        let pause = (peer_timeout / 3).clamp(*KEEPALIVE_PAUSES.start(), *KEEPALIVE_PAUSES.end());
        options.set_tcp_keepalive(&TcpKeepalive::new().with_time(pause).with_interval(pause))?;
        let local = canonical(tcp.local_addr()?);
        let peer = canonical(tcp.peer_addr()?);
        let capture = Flow::open(local, peer, opener);
        Ok(Self {
            tcp,
            local,
            peer,
            capture,
        })
    }

    /// Sends the first bytes of the connection, for which there is always room.
    pub(super) fn send_frame(&mut self, frame: &MpaFrame) -> io::Result<()> {
        let bytes = frame.to_bytes();
        if let Some(flow) = &mut self.capture {
            flow.sent(&bytes);
        }
        if self.send(&[IoSlice::new(&bytes)])? == bytes.len() {
            Ok(())
        } else {
            Err(ErrorKind::WriteZero.into())
        }
    }

    /// Reads a frame and nothing beyond it. None if the peer sent something else.
    pub(super) async fn receive_frame(&mut self, kind: FrameKind) -> io::Result<Option<MpaFrame>> {
        let mut header = [0; mpa::HEADER_BYTES];
        self.tcp.read_exact(&mut header).await?;
        let mut bytes = header.to_vec();
        bytes.resize(MpaFrame::len(kind, &header).unwrap_or(header.len()), 0);
        self.tcp.read_exact(&mut bytes[header.len()..]).await?;
        if let Some(flow) = &mut self.capture {
            flow.received(&bytes);
        }
        Ok(MpaFrame::parse(kind, &bytes))
    }

    pub(super) fn mss(&self) -> io::Result<usize> {
        Ok(SockRef::from(&self.tcp).tcp_mss()? as usize)
    }

    /// Sends what there is room for. Once all of `slices` is sent, the next bytes start a new TCP
    /// segment.
    pub(super) fn send(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let flags = libc::MSG_NOSIGNAL | libc::MSG_EOR;
        SockRef::from(&self.tcp).send_vectored_with_flags(slices, flags)
    }

    pub(super) fn poll_send(
        &self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.tcp.poll_write_ready(cx))?;
            match self.tcp.try_io(Interest::WRITABLE, || self.send(slices)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                sent => return Poll::Ready(sent),
            }
        }
    }

    pub(super) fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.tcp.poll_read_ready(cx)
    }

    pub(super) fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        room: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let mut room = ReadBuf::new(room);
        ready!(Pin::new(&mut self.tcp).poll_read(cx, &mut room))?;
        Poll::Ready(Ok(room.filled().len()))
    }

    /// Makes closing the socket discard what it has not sent. An RPC left there could otherwise
    /// arrive after its own retransmission on the next connection.
    pub(super) fn reset_on_close(&self) -> io::Result<()> {
        SockRef::from(&self.tcp).set_linger(Some(Duration::ZERO))
    }

    /// Sends a FIN after the queued bytes, and lets TCP deliver them even if the socket is closed
    /// first.
    pub(super) fn shut_down_write(&self) -> io::Result<()> {
        let options = SockRef::from(&self.tcp);
        options.set_linger(None)?;
        options.shutdown(Shutdown::Write)
    }
}

/// Whether `error` only says that the peer closed its socket.
pub(super) fn is_hang_up(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, NotConnected, UnexpectedEof};
    matches!(
        error.kind(),
        BrokenPipe | ConnectionReset | NotConnected | UnexpectedEof
    )
}

/// The most that the kernel takes.
const USER_TIMEOUT_MAX: Duration = Duration::from_millis(i32::MAX as u64);
const KEEPALIVE_PAUSES: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(60);
