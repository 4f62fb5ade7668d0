//! A stream joined to its socket: one batch out, one batch in, and the ways to end.
//!
//! After `close` or a Terminate, the connection sends what is left, shuts down its sending side,
//! and reads until the peer does likewise. A socket closed with bytes unread is reset, and loses
//! what it had yet to send.

use std::cell::Cell;
use std::io::{self, ErrorKind, IoSlice};
use std::task::{Context, Poll, ready};

use flitfs_runtime::Pool;

use super::batch::FpduBatch;
use super::deframer::Deframer;
use super::socket::{Socket, is_hang_up};
use super::stream::Stream;
use crate::error::{Error, Status};

pub(super) struct IwarpConnection {
    pub(super) stream: Stream,
    /// None once the connection is over.
    socket: Option<Socket>,
    deframer: Deframer,
    pub(super) received_bytes: u64,
    /// The batch under way, and how many of its bytes TCP has taken.
    batch: Option<(FpduBatch, usize)>,
    /// TCP's MSS. It is read again after each batch that fills a segment, because it grows with the
    /// peer's window and follows the path MTU.
    mss: Option<usize>,
    is_closing: bool,
    /// Nothing more will be sent, after an orderly shutdown or an error.
    is_write_shut_down: bool,
    /// The first failure of the socket.
    failure: Option<SocketFailure>,
    pool: Pool,
}

#[derive(Clone, Copy)]
enum SocketFailure {
    HungUp,
    Unreachable,
    LoopStopped,
    System(i32),
}

thread_local! {
    /// An empty batch that the connections of a loop share, so that an idle one holds none.
    static SPARE: Cell<FpduBatch> = Cell::default();
}

impl IwarpConnection {
    pub(super) fn new(stream: Stream, socket: Socket, pool: Pool) -> Self {
        Self {
            stream,
            socket: Some(socket),
            deframer: Deframer::default(),
            received_bytes: 0,
            batch: None,
            mss: None,
            is_closing: false,
            is_write_shut_down: false,
            failure: None,
            pool,
        }
    }

    /// Moves one batch each way. Ready if there may be more to move at once.
    pub(super) fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let received = self.poll_receive(cx).map(|outcome| {
            if let Err(error) = outcome {
                self.shut_down_write();
                self.end(SocketFailure::from(error));
            }
        });
        // Nobody will take these completions, and their receives must be posted again for reading
        // to go on.
        while self.is_closing && self.stream.poll_completion().is_some() {}
        let sent = self.transmit(|socket, slices| socket.poll_send(cx, slices));
        if received.is_ready() || sent.is_ready() || self.is_closed() {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    /// Ready if more may be waiting. Pending also while the owner has messages to take first.
    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut has_read = false;
        while let Some(socket) = self.socket.as_mut().filter(|_| self.stream.can_receive()) {
            if let Some(fpdu) = self.deframer.peek() {
                if let Some(flow) = &mut socket.capture {
                    flow.received(fpdu);
                }
                self.stream.handle_fpdu(fpdu);
                self.deframer.consume(fpdu.len());
                continue;
            }
            ready!(socket.poll_readable(cx))?;
            if std::mem::replace(&mut has_read, true) {
                return Poll::Ready(Ok(()));
            }
            match socket.poll_receive(cx, self.deframer.room(&self.pool))? {
                Poll::Ready(0) => return Poll::Ready(Err(ErrorKind::UnexpectedEof.into())),
                Poll::Ready(len) => {
                    self.deframer.fill(len);
                    self.received_bytes += len as u64;
                }
                Poll::Pending => self.deframer.consume(0),
            }
        }
        if self.is_closing {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    }

    /// How much has arrived in all, if a buffer is waiting for the rest of an FPDU or a Send.
    pub(super) fn progress_in_mid_message(&self) -> Option<u64> {
        let is_partial = !self.deframer.is_empty() || self.stream.is_in_mid_send();
        (is_partial && self.stream.can_receive() && !self.is_closed())
            .then_some(self.received_bytes)
    }

    /// Ready if a batch has left and there is more.
    fn transmit(
        &mut self,
        send: impl FnMut(&Socket, &[IoSlice<'_>]) -> Poll<io::Result<usize>>,
    ) -> Poll<()> {
        if self.is_write_shut_down {
            return Poll::Pending;
        }
        match ready!(self.send_batch(send)) {
            Ok(()) if self.stream.wants_to_send() => return Poll::Ready(()),
            Ok(()) if self.is_ending() && self.stream.is_drained() => self.shut_down_write(),
            Ok(()) => {}
            // Reading goes on until it fails too, because the peer's last FPDUs may still be in the
            // socket.
            Err(error) => {
                self.failure.get_or_insert(error.into());
                self.shut_down_write();
            }
        }
        Poll::Pending
    }

    fn send_batch(
        &mut self,
        mut send: impl FnMut(&Socket, &[IoSlice<'_>]) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<()>> {
        if self.batch.is_none() && self.stream.wants_to_send() {
            self.start_batch()?;
        }
        let (Some(socket), Some((batch, sent))) = (&self.socket, &mut self.batch) else {
            return Poll::Ready(Ok(()));
        };
        while *sent < batch.len() {
            let mut slices = &mut batch.slices()[..];
            IoSlice::advance_slices(&mut slices, *sent);
            *sent += ready!(send(socket, slices))?;
        }
        batch.clear();
        // A connection may be dropped while its thread ends.
        let _ = SPARE.try_with(|spare| spare.set(std::mem::take(batch)));
        self.batch = None;
        self.stream.handle_sent();
        Poll::Ready(Ok(()))
    }

    fn start_batch(&mut self) -> io::Result<()> {
        let Some(socket) = &mut self.socket else {
            return Ok(());
        };
        let mss = self.mss.map_or_else(|| socket.mss(), Ok)?;
        let mut batch = SPARE.try_with(Cell::take).unwrap_or_default();
        batch.start(mss);
        self.stream.poll_transmit(&mut batch);
        self.mss = (batch.len() < mss).then_some(mss);
        if let Some(flow) = &mut socket.capture {
            batch.fpdus().for_each(|fpdu| flow.sent(&fpdu));
        }
        self.batch = Some((batch, 0));
        Ok(())
    }

    fn shut_down_write(&mut self) {
        self.is_write_shut_down = true;
        self.batch = None;
        if let Some(socket) = &self.socket {
            // This fails only if the connection is gone, which the next read will find.
            let _ = socket.shut_down_write();
        }
    }

    /// Starts an orderly end. False if it had been started.
    pub(super) fn close(&mut self) -> bool {
        !std::mem::replace(&mut self.is_closing, true)
    }

    /// Closes the socket now, after one try at sending what is posted.
    pub(super) fn abandon(&mut self) {
        let send = |socket: &Socket, slices: &[IoSlice<'_>]| match socket.send(slices) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Poll::Pending,
            sent => Poll::Ready(sent),
        };
        while self.transmit(send).is_ready() {}
        self.end(SocketFailure::HungUp);
    }

    /// Ends the connection because nothing will drive it any more.
    pub(super) fn stop(&mut self) {
        self.failure.get_or_insert(SocketFailure::LoopStopped);
        self.abandon();
    }

    /// Ends the connection because the peer has stopped in mid-message.
    pub(super) fn abort_stalled(&mut self) {
        self.end(SocketFailure::Unreachable);
    }

    fn end(&mut self, failure: SocketFailure) {
        self.failure.get_or_insert(failure);
        self.stream.stop(Status::Flushed);
        self.socket = None;
        self.batch = None;
        self.deframer = Deframer::default();
    }

    /// Whether the connection is closing or has failed, so that only its shutdown remains.
    pub(super) fn is_ending(&self) -> bool {
        self.is_closing || self.stream.error().is_some()
    }

    pub(super) fn is_closed(&self) -> bool {
        self.socket.is_none()
    }

    /// Why no more completions will come.
    pub(super) fn error(&self) -> Option<Error> {
        Some(match (self.stream.error()?, self.failure) {
            (Status::Flushed, Some(SocketFailure::HungUp)) => Error::Disconnected,
            (Status::Flushed, Some(SocketFailure::Unreachable)) => Error::PeerVanished,
            (Status::Flushed, Some(SocketFailure::LoopStopped)) => Error::LoopStopped,
            (Status::Flushed, Some(SocketFailure::System(errno))) => {
                io::Error::from_raw_os_error(errno).into()
            }
            (status, _) => Error::Failed(status),
        })
    }
}

impl From<io::Error> for SocketFailure {
    fn from(error: io::Error) -> Self {
        use ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
        match (error.kind(), error.raw_os_error()) {
            _ if is_hang_up(&error) => Self::HungUp,
            (TimedOut | HostUnreachable | NetworkUnreachable, _) => Self::Unreachable,
            (_, Some(errno)) => Self::System(errno),
            // The only errors that are not the kernel's are the runtime's, as it shuts down.
            (_, None) => Self::LoopStopped,
        }
    }
}
