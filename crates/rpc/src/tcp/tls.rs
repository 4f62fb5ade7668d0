//! TLS on a stream socket.
//!
//! Records are received and encrypted a batch at a time, in pooled buffers. As with clear text, a
//! connection that waits holds no batch buffer.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use flitfs_capture::Flow;
use flitfs_runtime::{Buffer, Pool};
use flitfs_tls::{PeerIdentity, Progress, Session};
use rustix::net::SendFlags;
use tokio::io::{AsyncRead, ReadBuf};

use super::stream::Stream;
use crate::Error;

pub(super) struct TlsStream {
    session: Session,
    stream: Stream,
    pool: Pool,
    /// What has arrived. The session is done with the first `done_bytes`.
    received: Buffer,
    done_bytes: usize,
    /// Whether `received` has the room of a whole batch.
    holds_batch: bool,
    /// Decrypted bytes that the last read had no room for.
    unread: VecDeque<u8>,
    /// Encrypted bytes that the socket had no room for.
    unsent: VecDeque<Bytes>,
    /// How many of the caller's bytes `unsent` stands for.
    accepted_bytes: usize,
    /// A capture holds only what is on the wire, so that it gives nothing away.
    capture: Option<Flow>,
}

impl TlsStream {
    pub(super) fn new(session: Session, stream: Stream, pool: Pool, capture: Option<Flow>) -> Self {
        Self {
            session,
            stream,
            received: pool.take(0),
            pool,
            done_bytes: 0,
            holds_batch: false,
            unread: VecDeque::new(),
            unsent: VecDeque::new(),
            accepted_bytes: 0,
            capture,
        }
    }

    pub(super) async fn handshake(&mut self) -> Result<PeerIdentity, Error> {
        loop {
            let progress = self.decrypt(&mut ReadBuf::new(&mut []))?;
            poll_fn(|cx| self.poll_flush(cx)).await?;
            if let Some(peer) = self.session.peer() {
                return Ok(peer);
            }
            if progress == Progress::Closed || poll_fn(|cx| self.poll_receive(cx)).await? == 0 {
                return Err(Error::HandshakeAborted);
            }
        }
    }

    /// Sends the start of `runs`, and returns how many bytes that was. After `Pending`, the next
    /// call must pass runs that start with the same bytes.
    pub(super) fn poll_write<'r>(
        &mut self,
        cx: &mut Context<'_>,
        runs: impl Iterator<Item = &'r [u8]>,
        total_bytes: usize,
    ) -> Poll<Result<usize, Error>> {
        if self.accepted_bytes == 0 {
            self.accepted_bytes = total_bytes.min(BATCH_BYTES);
            self.encrypt(runs, self.accepted_bytes)?;
        }
        ready!(self.poll_flush(cx))?;
        Poll::Ready(Ok(std::mem::take(&mut self.accepted_bytes)))
    }

    /// Tells the peer that nothing more will be sent.
    pub(super) async fn close(&mut self) -> io::Result<()> {
        let mut alert = Vec::new();
        self.session
            .close(&mut self.received[self.done_bytes..], &mut alert);
        self.queue(alert.into());
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    /// Keeps only the bytes that are still needed, so that the batch buffer returns to the pool.
    pub(super) fn release_batch(&mut self) {
        if std::mem::take(&mut self.holds_batch) || self.done_bytes > 0 {
            self.received = self.pool.copy_from(&self.received[self.done_bytes..]);
            self.done_bytes = 0;
        }
        if self.unread.is_empty() {
            self.unread = VecDeque::new();
        }
    }

    /// Encrypts the first `len` bytes of `runs`, in records that are as full as can be.
    fn encrypt<'r>(
        &mut self,
        runs: impl Iterator<Item = &'r [u8]>,
        len: usize,
    ) -> Result<(), Error> {
        let mut output = self.pool.take(Session::encrypted_bytes_max(len));
        let mut output_bytes = 0;
        let received = &mut self.received[self.done_bytes..];
        let mut emit = |data: &[u8]| {
            let room = &mut output[output_bytes..];
            self.session
                .encrypt(received, data, room)
                .map(|len| output_bytes += len)
        };
        // The start of a record that spans several runs.
        let mut gathered = Vec::new();
        let mut left = len;
        for run in runs {
            let mut run = &run[..run.len().min(left)];
            left -= run.len();
            if !gathered.is_empty() {
                let room = Session::RECORD_BYTES_MAX - gathered.len();
                gathered.extend_from_slice(run.split_off(..room.min(run.len())).expect("it fits"));
                if gathered.len() == Session::RECORD_BYTES_MAX || left + run.len() == 0 {
                    emit(&gathered)?;
                    gathered.clear();
                }
            }
            let spare = if left == 0 {
                0
            } else {
                run.len() % Session::RECORD_BYTES_MAX
            };
            let (whole, rest) = run.split_at(run.len() - spare);
            if !whole.is_empty() {
                emit(whole)?;
            }
            gathered.extend_from_slice(rest);
            if left == 0 {
                break;
            }
        }
        output.truncate(output_bytes);
        self.queue(output.freeze());
        Ok(())
    }

    /// Works through what has arrived, up to the first record with data, which goes to `room` as far
    /// as it fits.
    fn decrypt(&mut self, room: &mut ReadBuf<'_>) -> Result<Progress, Error> {
        let mut transmit = Vec::new();
        let received = &mut self.received[self.done_bytes..];
        let outcome = self.session.receive(received, &mut transmit, |data| {
            let (fits, rest) = data.split_at(data.len().min(room.remaining()));
            room.put_slice(fits);
            self.unread.extend(rest);
        });
        self.queue(transmit.into());
        if outcome.is_err() {
            // The alert tells the peer why the connection ends, if the socket has room for it.
            _ = self.send_unsent();
        }
        let (done_bytes, progress) = outcome?;
        self.done_bytes += done_bytes;
        Ok(progress)
    }

    /// Adds to `received`, and returns how much. 0 means the end of the stream.
    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        self.release_batch();
        let kept = self.received.len();
        if kept > KEPT_BYTES_MAX {
            return Poll::Ready(Err(io::Error::other("a TLS message is too long")));
        }
        let mut buffer = self.pool.take(Session::encrypted_bytes_max(BATCH_BYTES));
        let mut room = ReadBuf::new(&mut buffer[kept..]);
        ready!(Pin::new(&mut self.stream).poll_read(cx, &mut room))?;
        if let Some(flow) = &mut self.capture {
            flow.received(room.filled());
        }
        let len = room.filled().len();
        buffer[..kept].copy_from_slice(&self.received);
        buffer.truncate(kept + len);
        self.received = buffer;
        self.holds_batch = true;
        Poll::Ready(Ok(len))
    }

    fn queue(&mut self, encrypted: Bytes) {
        if encrypted.is_empty() {
            return;
        }
        if let Some(flow) = &mut self.capture {
            flow.sent(&encrypted);
        }
        self.unsent.push_back(encrypted);
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            ready!(self.stream.poll_write_ready(cx))?;
            match self.send_unsent() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                sent => sent?,
            }
        }
        Poll::Ready(Ok(()))
    }

    fn send_unsent(&mut self) -> io::Result<()> {
        let flags = SendFlags::NOSIGNAL.bits().cast_signed();
        while let Some(next) = self.unsent.front_mut() {
            let len = self
                .stream
                .try_write(|socket| socket.send_with_flags(next, flags))?;
            next.advance(len);
            self.unsent.pop_front_if(|next| next.is_empty());
        }
        Ok(())
    }
}

/// A failure of TLS itself comes as an `io::Error` that holds the [`Error`].
impl AsyncRead for TlsStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        room: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room_bytes = room.remaining();
        let unread_bytes = self.unread.len().min(room_bytes);
        self.unread
            .copy_to_slice(room.initialize_unfilled_to(unread_bytes));
        room.advance(unread_bytes);
        while room.remaining() > 0 {
            let is_over = match self.decrypt(room).map_err(io::Error::other)? {
                Progress::Data => false,
                Progress::Closed => true,
                Progress::NeedsBytes => {
                    room.remaining() < room_bytes || ready!(self.poll_receive(cx))? == 0
                }
            };
            if is_over {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}

/// The data that is encrypted at a time. With its overhead it fits a size class of the pool, and the
/// processor's cache.
const BATCH_BYTES: usize = 15 * Session::RECORD_BYTES_MAX;
/// The longest handshake message that rustls takes, with room for its records' overhead.
const KEPT_BYTES_MAX: usize = 96 * 1024;
