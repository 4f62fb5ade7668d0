//! Writing with many calls in flight, through restarts of the server.
//!
//! Writes are unstable, so each is kept until a COMMIT has covered it. After any failure, all the
//! kept writes count as unsent and are sent again. A successful commit therefore covers every
//! write, even if an earlier attempt failed.

use std::collections::VecDeque;

use bytes::Bytes;
use flitfs_client::{self as nfs, Cause, File};
use pyo3::PyResult;

use crate::runtime::{Task, Waiter};

pub(crate) struct Writer {
    file: File,
    call_bytes: usize,
    /// The offset and data of each write that no COMMIT has covered, in order.
    uncommitted: Vec<(u64, Bytes)>,
    uncommitted_bytes: usize,
    /// How many of `uncommitted` have been sent.
    sent: usize,
    in_flight: VecDeque<Task<nfs::Result<()>>>,
    /// No write in flight reaches past this.
    in_flight_end: u64,
}

/// An exception from a signal handler, or else what the server said.
type Outcome = PyResult<nfs::Result<()>>;

/// Like `?`, for both levels of an [`Outcome`].
macro_rules! attempt {
    ($outcome:expr) => {
        if let Err(error) = $outcome? {
            return Ok(Err(error));
        }
    };
}

impl Writer {
    pub(crate) fn new(file: File, call_bytes: usize) -> Self {
        Self {
            file,
            call_bytes,
            uncommitted: Vec::new(),
            uncommitted_bytes: 0,
            sent: 0,
            in_flight: VecDeque::new(),
            in_flight_end: 0,
        }
    }

    pub(crate) fn write(&mut self, waiter: &mut Waiter, mut offset: u64, data: &[u8]) -> Outcome {
        for piece in data.chunks(self.call_bytes) {
            if self.uncommitted_bytes >= UNCOMMITTED_BYTES_MAX
                || self.uncommitted.len() >= UNCOMMITTED_WRITES_MAX
            {
                attempt!(self.commit(waiter));
            }
            self.uncommitted
                .push((offset, Bytes::copy_from_slice(piece)));
            self.uncommitted_bytes += piece.len();
            offset = offset.saturating_add(piece.len() as u64);
            attempt!(self.send(waiter));
        }
        Ok(Ok(()))
    }

    /// Waits until the server has every write.
    pub(crate) fn drain(&mut self, waiter: &mut Waiter) -> Outcome {
        attempt!(self.send(waiter));
        self.wait_for_writes(waiter, 0)
    }

    /// Waits until every write is on stable storage.
    pub(crate) fn commit(&mut self, waiter: &mut Waiter) -> Outcome {
        let mut resends = 0;
        while !self.uncommitted.is_empty() {
            attempt!(self.drain(waiter));
            self.sent = 0;
            let file = self.file.clone();
            match waiter.run(async move { file.sync().await })? {
                Ok(()) => {
                    self.uncommitted = Vec::new();
                    self.uncommitted_bytes = 0;
                }
                Err(error)
                    if matches!(error.cause(), Cause::WritesLost) && resends < RESENDS_MAX =>
                {
                    resends += 1;
                }
                Err(error) => return Ok(Err(error)),
            }
        }
        Ok(Ok(()))
    }

    /// Gives up the uncommitted writes, so that none is sent again.
    pub(crate) fn forget(&mut self) {
        *self = Self::new(self.file.clone(), self.call_bytes);
    }

    fn send(&mut self, waiter: &mut Waiter) -> Outcome {
        while let Some((offset, data)) = self.uncommitted.get(self.sent).cloned() {
            // Calls may overtake each other, so a write that may overlap earlier ones waits for
            // them.
            let may_overlap = offset < self.in_flight_end;
            attempt!(self.wait_for_writes(waiter, if may_overlap { 0 } else { IN_FLIGHT_MAX - 1 }));
            self.in_flight_end = offset.saturating_add(data.len() as u64);
            let file = self.file.clone();
            let write = async move { file.write_at(offset, data).await };
            self.in_flight.push_back(waiter.runtime.spawn(write));
            self.sent += 1;
        }
        Ok(Ok(()))
    }

    /// Waits until at most `left` calls are in flight.
    fn wait_for_writes(&mut self, waiter: &mut Waiter, left: usize) -> Outcome {
        let mut result = Ok(());
        // After a failure, wait for all the other writes too, so that the failure is reported once.
        while self.in_flight.len() > if result.is_ok() { left } else { 0 } {
            let written = waiter.wait(&mut self.in_flight[0])?;
            self.in_flight.pop_front();
            if written.is_err() {
                self.sent = 0;
                result = result.and(written);
            }
        }
        Ok(result)
    }
}

const IN_FLIGHT_MAX: usize = 16;
const UNCOMMITTED_BYTES_MAX: usize = 64 << 20;
const UNCOMMITTED_WRITES_MAX: usize = 64 << 10;
/// How often the server may lose the same writes.
const RESENDS_MAX: u32 = 4;
