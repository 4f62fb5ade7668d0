//! Queues records and sends them in few system calls.
//!
//! Marks and encoded bytes of consecutive records are gathered in one buffer. Bulk items stay where
//! they are and leave by iovec or `sendfile`.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::task::Context;

use bytes::{Buf, BufMut, BytesMut};
use flitfs_xdr::{Bulk, FileRange, Message, Part, padding};
use rustix::net::SendFlags;
use smallvec::SmallVec;
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::TcpStream;

use super::LAST_FRAGMENT;
use crate::Error;

#[derive(Default)]
pub(super) struct RecordWriter {
    /// Runs of bytes in sending order, none of them empty. `gathered` follows them.
    queue: VecDeque<Bulk>,
    gathered: BytesMut,
    /// Of `queue` alone.
    queue_bytes: usize,
    sent_bytes: u64,
}

impl RecordWriter {
    pub(super) fn push(&mut self, record: &Message) {
        self.gathered.put_u32(LAST_FRAGMENT | record.len() as u32);
        for part in record.parts() {
            match part {
                Part::Encoded(bytes) => self.gathered.put_slice(bytes),
                Part::Bulk(bulk) | Part::Unplaced(bulk) => {
                    self.enqueue_gathered();
                    self.enqueue(bulk.clone());
                    self.gathered.put_slice(padding(bulk.len()));
                }
            }
        }
    }

    pub(super) fn queued_bytes(&self) -> usize {
        self.queue_bytes + self.gathered.len()
    }

    /// How much has left in all, if more is queued.
    pub(super) fn progress(&self) -> Option<u64> {
        (self.queued_bytes() > 0).then_some(self.sent_bytes)
    }

    /// Sends until the queue is empty or the socket is full; in that case `cx` is woken later.
    pub(super) fn flush(&mut self, cx: &mut Context<'_>, stream: &TcpStream) -> Result<(), Error> {
        self.enqueue_gathered();
        while let Some(next) = self.queue.front()
            && stream.poll_write_ready(cx)?.is_ready()
        {
            let sent = stream.try_io(Interest::WRITABLE, || match next {
                Bulk::Memory(_) => self.send_memory(stream),
                Bulk::File(range) => send_file(stream, range),
            });
            match sent {
                Ok(len) => self.advance(len),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                // The reply's length is already out, so only a new connection can put things right.
                Err(error) if matches!(next, Bulk::File(_)) && !is_disconnection(&error) => {
                    return Err(Error::FileFailed(error));
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    fn enqueue_gathered(&mut self) {
        if !self.gathered.is_empty() {
            let bytes = match self.gathered.len() {
                ..KEPT_BYTES_MAX => self.gathered.split().freeze(),
                _ => std::mem::take(&mut self.gathered).freeze(),
            };
            self.enqueue(bytes.into());
        }
    }

    fn enqueue(&mut self, run: Bulk) {
        if !run.is_empty() {
            self.queue_bytes += run.len();
            self.queue.push_back(run);
        }
    }

    /// Sends the runs up to the next file.
    fn send_memory(&self, stream: &TcpStream) -> io::Result<usize> {
        let slices: SmallVec<[_; SLICES_MAX]> = (self.queue.iter().take(SLICES_MAX))
            .map_while(|run| match run {
                Bulk::Memory(bytes) => Some(IoSlice::new(bytes)),
                Bulk::File(_) => None,
            })
            .collect();
        let mut flags = SendFlags::NOSIGNAL;
        flags.set(SendFlags::MORE, slices.len() < self.queue.len());
        SockRef::from(stream).send_vectored_with_flags(&slices, flags.bits().cast_signed())
    }

    fn advance(&mut self, mut len: usize) {
        self.queue_bytes -= len;
        self.sent_bytes += len as u64;
        while let Some(run) = self.queue.pop_front_if(|run| run.len() <= len) {
            len -= run.len();
        }
        match self.queue.front_mut() {
            Some(Bulk::Memory(bytes)) => bytes.advance(len),
            Some(Bulk::File(range)) => {
                range.offset += len as u64;
                range.len -= len;
            }
            None => {}
        }
    }
}

fn send_file(stream: &TcpStream, range: &FileRange) -> io::Result<usize> {
    let mut offset = range.offset;
    match rustix::fs::sendfile(stream, &range.file, Some(&mut offset), range.len)? {
        0 => Err(ErrorKind::UnexpectedEof.into()),
        len => Ok(len),
    }
}

fn is_disconnection(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::BrokenPipe | ErrorKind::ConnectionReset | ErrorKind::TimedOut
    )
}

/// The buffer of a longer run goes with it, or a connection would keep it while it is idle.
const KEPT_BYTES_MAX: usize = 16 * 1024;
const SLICES_MAX: usize = 64;
