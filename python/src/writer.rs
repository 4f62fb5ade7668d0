//! Writing with many calls in flight, through restarts of the server.
//!
//! Writes are unstable, so each is kept until a COMMIT has covered it. After any failure, all that
//! are kept count as unsent. A later success therefore means what it says, whatever went before.

use std::collections::VecDeque;

use bytes::Bytes;
use flitfs_client::{self as nfs, Cause, File};
use pyo3::PyResult;

use crate::runtime::{Job, Waiter};

pub(crate) struct Writer {
    file: File,
    piece_bytes: usize,
    /// The uncommitted writes in order, their total length, and how many have been sent.
    log: Vec<(u64, Bytes)>,
    log_bytes: usize,
    sent: usize,
    flying: VecDeque<Job<nfs::Result<()>>>,
    /// No write in flight reaches past this.
    flying_end: u64,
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
    pub(crate) fn new(file: File, piece_bytes: usize) -> Self {
        Self {
            file,
            piece_bytes,
            log: Vec::new(),
            log_bytes: 0,
            sent: 0,
            flying: VecDeque::new(),
            flying_end: 0,
        }
    }

    pub(crate) fn write(&mut self, waiter: &mut Waiter, mut offset: u64, data: &[u8]) -> Outcome {
        for piece in data.chunks(self.piece_bytes) {
            if self.log_bytes >= LOG_BYTES_MAX || self.log.len() >= LOG_WRITES_MAX {
                attempt!(self.commit(waiter));
            }
            self.log.push((offset, Bytes::copy_from_slice(piece)));
            self.log_bytes += piece.len();
            offset = offset.saturating_add(piece.len() as u64);
            attempt!(self.send(waiter));
        }
        Ok(Ok(()))
    }

    /// Waits until the server has every write.
    pub(crate) fn drain(&mut self, waiter: &mut Waiter) -> Outcome {
        attempt!(self.send(waiter));
        self.land(waiter, 0)
    }

    /// Waits until every write is on stable storage.
    pub(crate) fn commit(&mut self, waiter: &mut Waiter) -> Outcome {
        let mut resends = 0;
        while !self.log.is_empty() {
            attempt!(self.drain(waiter));
            self.sent = 0;
            let file = self.file.clone();
            match waiter.run(async move { file.sync().await })? {
                Ok(()) => (self.log, self.log_bytes) = (Vec::new(), 0),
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
        *self = Self::new(self.file.clone(), self.piece_bytes);
    }

    fn send(&mut self, waiter: &mut Waiter) -> Outcome {
        while let Some((offset, data)) = self.log.get(self.sent).cloned() {
            // Calls may overtake each other, so one that goes back waits for all before it.
            let may_overlap = offset < self.flying_end;
            attempt!(self.land(waiter, if may_overlap { 0 } else { FLYING_MAX - 1 }));
            self.flying_end = offset.saturating_add(data.len() as u64);
            let file = self.file.clone();
            let write = async move { file.write_at(offset, data).await };
            self.flying.push_back(waiter.runtime.spawn(write));
            self.sent += 1;
        }
        Ok(Ok(()))
    }

    /// Waits until at most `left` calls are in flight.
    fn land(&mut self, waiter: &mut Waiter, left: usize) -> Outcome {
        let mut result = Ok(());
        // After a failure the rest are waited for, so that it is reported only once.
        while self.flying.len() > if result.is_ok() { left } else { 0 } {
            let landed = waiter.wait(&mut self.flying[0])?;
            self.flying.pop_front();
            if landed.is_err() {
                (self.sent, result) = (0, result.and(landed));
            }
        }
        Ok(result)
    }
}

const FLYING_MAX: usize = 16;
const LOG_BYTES_MAX: usize = 64 << 20;
const LOG_WRITES_MAX: usize = 64 << 10;
/// How often the server may lose the same writes.
const RESENDS_MAX: u32 = 4;
