//! Queues records and sends them in few system calls.
//!
//! Marks and encoded bytes of consecutive records are gathered in one buffer. Bulk items stay where
//! they are and leave by iovec or `sendfile`. `sendfile` can wait for a disk, so a queue with a
//! file in it is sent by a job between the loop's turns, which is also where the file is closed.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::mem;
use std::task::{Context, Poll};

use bytes::{Buf, BufMut, BytesMut};
use flitfs_runtime::{Job, run_between_turns};
use flitfs_xdr::{Bulk, FileRange, Message, Part, padding};
use futures_util::FutureExt;
use rustix::net::SendFlags;
use smallvec::SmallVec;
use socket2::Socket;

use super::stream::Stream;
use super::tls::TlsStream;
use super::{LAST_FRAGMENT, MARK_BYTES};
use crate::Error;
use crate::transport::close_files;

#[derive(Default)]
pub(super) struct RecordWriter {
    /// The job that is sending from a file. It returns the runs that the socket had no room for.
    job: Option<Job<(SendQueue, Result<(), Error>)>>,
    job_bytes: usize,
    /// The runs to send after the job's.
    queue: SendQueue,
    /// The record marks and encoded bytes to send after `queue`.
    gathered: BytesMut,
    sent_bytes: u64,
}

impl RecordWriter {
    pub(super) fn push(&mut self, record: &Message) {
        if self.gathered.capacity() < MARK_BYTES + record.reduced().len() {
            self.gathered.reserve(GATHER_BYTES_MIN);
        }
        self.gathered.put_u32(LAST_FRAGMENT | record.len() as u32);
        for part in record.parts() {
            match part {
                Part::Encoded(bytes) => self.gathered.put_slice(bytes),
                Part::Bulk(bulk) | Part::Unplaced(bulk) => {
                    self.enqueue_gathered();
                    self.queue.push(bulk.clone());
                    self.gathered.put_slice(padding(bulk.len()));
                }
            }
        }
    }

    pub(super) fn queued_bytes(&self) -> usize {
        self.job_bytes + self.queue.bytes + self.gathered.len()
    }

    pub(super) fn sent_bytes(&self) -> u64 {
        self.sent_bytes
    }

    pub(super) fn is_reading_file(&self) -> bool {
        self.job.is_some()
    }

    /// How many bytes have been sent in all, if more are waiting for the peer to read.
    pub(super) fn progress(&self) -> Option<u64> {
        (self.job.is_none() && self.queued_bytes() > 0).then_some(self.sent_bytes)
    }

    /// Sends until the queue is empty, or else has `cx` woken when it can go on.
    pub(super) fn flush(&mut self, cx: &mut Context<'_>, stream: &Stream) -> Result<(), Error> {
        self.enqueue_gathered();
        loop {
            if let Some(job) = &mut self.job {
                let Poll::Ready((mut unsent, outcome)) = job.poll_unpin(cx) else {
                    return Ok(());
                };
                self.job = None;
                self.sent_bytes += (mem::take(&mut self.job_bytes) - unsent.bytes) as u64;
                self.queue.runs.drain(..).for_each(|run| unsent.push(run));
                self.queue = unsent;
                outcome?;
            }
            if self.queue.bytes == 0 || stream.poll_write_ready(cx)?.is_pending() {
                return Ok(());
            }
            let queued_bytes = self.queue.bytes;
            if self
                .queue
                .runs
                .iter()
                .any(|run| matches!(run, Bulk::File(_)))
            {
                let mut runs = mem::take(&mut self.queue);
                let stream = stream.clone();
                self.job_bytes = queued_bytes;
                self.job = Some(run_between_turns(move || {
                    let outcome = runs.send(&stream);
                    (runs, outcome)
                }));
            } else {
                self.queue.send(stream)?;
                self.sent_bytes += (queued_bytes - self.queue.bytes) as u64;
            }
        }
    }

    /// Like [`Self::flush`], through TLS. The queue must hold no file.
    pub(super) fn flush_tls(
        &mut self,
        cx: &mut Context<'_>,
        tls: &mut TlsStream,
    ) -> Result<(), Error> {
        self.enqueue_gathered();
        while self.queue.bytes > 0 {
            let runs = self.queue.runs.iter().map(|run| match run {
                Bulk::Memory(bytes) => &bytes[..],
                Bulk::File(_) => unreachable!("files are read before they are queued for TLS"),
            });
            let Poll::Ready(len) = tls.poll_write(cx, runs, self.queue.bytes)? else {
                break;
            };
            self.queue.advance(len);
            self.sent_bytes += len as u64;
        }
        Ok(())
    }

    fn enqueue_gathered(&mut self) {
        if !self.gathered.is_empty() {
            let bytes = match self.gathered.len() {
                ..KEPT_BYTES_MAX => self.gathered.split().freeze(),
                _ => mem::take(&mut self.gathered).freeze(),
            };
            self.queue.push(bytes.into());
        }
    }
}

/// Runs of bytes in sending order, none of them empty.
#[derive(Default)]
struct SendQueue {
    runs: VecDeque<Bulk>,
    bytes: usize,
}

impl SendQueue {
    fn push(&mut self, run: Bulk) {
        if run.is_empty() {
            close_files([&run].into_iter());
        } else {
            self.bytes += run.len();
            self.runs.push_back(run);
        }
    }

    /// Sends until none is left or the socket is full.
    fn send(&mut self, stream: &Stream) -> Result<(), Error> {
        while let Some(next) = self.runs.front() {
            let sent = stream.try_write(|socket| match next {
                Bulk::Memory(_) => self.send_memory(socket),
                Bulk::File(range) => send_file(socket, range),
            });
            match sent {
                Ok(len) => self.advance(len),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                // The reply's length has been sent already, so the only remedy is a new connection.
                Err(error) if matches!(next, Bulk::File(_)) && !is_disconnection(&error) => {
                    return Err(Error::FileFailed(error));
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// Sends the runs up to the next file.
    fn send_memory(&self, socket: &Socket) -> io::Result<usize> {
        let slices: SmallVec<[_; SLICES_MAX]> = self
            .runs
            .iter()
            .take(SLICES_MAX)
            .map_while(|run| match run {
                Bulk::Memory(bytes) => Some(IoSlice::new(bytes)),
                Bulk::File(_) => None,
            })
            .collect();
        let mut flags = SendFlags::NOSIGNAL;
        flags.set(SendFlags::MORE, slices.len() < self.runs.len());
        socket.send_vectored_with_flags(&slices, flags.bits().cast_signed())
    }

    fn advance(&mut self, mut len: usize) {
        self.bytes -= len;
        while let Some(run) = self.runs.pop_front_if(|run| run.len() <= len) {
            len -= run.len();
        }
        match self.runs.front_mut() {
            Some(Bulk::Memory(bytes)) => bytes.advance(len),
            Some(Bulk::File(range)) => {
                range.offset += len as u64;
                range.len -= len;
            }
            None => {}
        }
    }
}

impl Drop for SendQueue {
    fn drop(&mut self) {
        close_files(self.runs.iter());
    }
}

fn send_file(socket: &Socket, range: &FileRange) -> io::Result<usize> {
    let mut offset = range.offset;
    match rustix::fs::sendfile(socket, &range.file, Some(&mut offset), range.len)? {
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

/// Room for the encoded bytes of a batch of small records, so that they share one allocation.
const GATHER_BYTES_MIN: usize = 2 * 1024;
/// A gather buffer that has grown beyond this is given away with its bytes, so that an idle
/// connection does not keep it.
const KEPT_BYTES_MAX: usize = 16 * 1024;
const SLICES_MAX: usize = 64;
