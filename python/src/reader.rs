//! Reading with many calls in flight.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::{Buf, Bytes};
use flitfs_client::{self as nfs, File};
use pyo3::PyResult;

use crate::memory::Sink;
use crate::runtime::{Runtime, Task, Waiter};

/// A file, and the most bytes that one READ returns.
#[derive(Clone)]
pub(crate) struct ReadSource {
    pub(crate) file: File,
    pub(crate) call_bytes: usize,
}

impl ReadSource {
    /// Starts one READ at the start of `range`, and advances `range` past it.
    fn start(&self, runtime: &Runtime, range: &mut Range<u64>) -> PendingRead {
        let file = self.file.clone();
        let offset = range.start;
        let len = (range.end - offset).min(self.call_bytes as u64) as usize;
        range.start += len as u64;
        let task = runtime.spawn(async move { file.read_at(offset, len).await });
        PendingRead { len, task }
    }
}

struct PendingRead {
    len: usize,
    task: Task<nfs::Result<Bytes>>,
}

/// Reads one file, with read-ahead. While each read starts where the last one ended, the read-ahead
/// is as long as the sequential run so far, up to a limit. Random reads cause no read-ahead.
#[derive(Default)]
pub(crate) struct Reader {
    /// The range that has been read without a seek.
    sequential: Range<u64>,
    /// The number of reads in `sequential`.
    reads: u64,
    /// The bytes that have arrived and that follow `sequential`.
    ready: Bytes,
    /// The READs in flight, for the bytes from the end of `ready` up to `requested`.
    pending: VecDeque<PendingRead>,
    requested: u64,
}

impl Reader {
    /// Fills `sink` from `offset`, or up to the end of the file. `size` is the file's last known
    /// size.
    pub(crate) fn read(
        &mut self,
        waiter: &mut Waiter,
        source: &ReadSource,
        size: u64,
        offset: u64,
        sink: &mut Sink,
    ) -> PyResult<nfs::Result<()>> {
        if offset != self.sequential.end {
            self.restart(offset);
        }
        let wanted = offset.saturating_add(sink.room() as u64);
        let window = (READ_AHEAD_CALLS_MAX * source.call_bytes) as u64;
        // Python's buffered files split one read into two, so only a third shows sequential access.
        self.reads += 1;
        let ahead = match self.reads {
            ..3 => 0,
            _ => window.min(self.sequential.end - self.sequential.start),
        };
        let end = wanted.max(size.min(wanted.saturating_add(ahead)));
        loop {
            let count = self.ready.len().min(sink.room());
            sink.push(&self.ready[..count]);
            self.ready.advance(count);
            self.sequential.end += count as u64;

            // Past the last known size, send one READ at a time until the real end is found.
            let mut missing = self.requested..end;
            while !missing.is_empty()
                && self.pending.len()
                    < if missing.start < size {
                        READ_AHEAD_CALLS_MAX
                    } else {
                        1
                    }
                && (missing.start < wanted || worth_a_call(&missing, ahead, source, size))
            {
                self.pending
                    .push_back(source.start(waiter.runtime, &mut missing));
            }
            self.requested = missing.start;

            let Some(read) = self.pending.front_mut().filter(|_| sink.room() > 0) else {
                return Ok(Ok(()));
            };
            let len = read.len;
            let outcome = waiter.wait(&mut read.task)?;
            self.pending.pop_front();
            match outcome {
                Ok(data) if data.len() == len => self.ready = data,
                // The end of the file is not remembered, as the file may grow.
                outcome => {
                    self.restart(0);
                    return Ok(outcome.map(|data| sink.push(&data[..data.len().min(sink.room())])));
                }
            }
        }
    }

    /// Drops the read-ahead, and starts a new sequential run at `offset`.
    pub(crate) fn restart(&mut self, offset: u64) {
        *self = Self {
            sequential: offset..offset,
            requested: offset,
            ..Self::default()
        };
    }
}

/// Whether enough is `missing` to send a READ ahead. Small ones are put off until they add up.
fn worth_a_call(missing: &Range<u64>, ahead: u64, source: &ReadSource, size: u64) -> bool {
    missing.end == size || missing.end - missing.start >= (ahead / 2).min(source.call_bytes as u64)
}

/// A range of a file that is wanted, and how its reading went.
pub(crate) struct RangeRequest<'a> {
    pub(crate) source: ReadSource,
    pub(crate) offset: u64,
    pub(crate) sink: Sink<'a>,
    /// Set by a failure, or by the end of the file.
    pub(crate) stopped: Option<nfs::Result<()>>,
}

/// Fills the sinks of all `requests`, as far as their files go.
pub(crate) fn read_all(waiter: &mut Waiter, requests: &mut [RangeRequest]) -> PyResult<()> {
    let mut window = VecDeque::new();
    let mut bytes = 0;
    for index in 0..requests.len() {
        let offset = requests[index].offset;
        let mut missing = offset..offset.saturating_add(requests[index].sink.room() as u64);
        while !missing.is_empty() && requests[index].stopped.is_none() {
            let read = requests[index].source.start(waiter.runtime, &mut missing);
            bytes += read.len;
            window.push_back((index, read));
            while (window.len() >= CALLS_MAX || bytes >= BYTES_MAX)
                && let Some((index, read)) = window.pop_front()
            {
                bytes -= read.len;
                requests[index].receive(waiter, read)?;
            }
        }
    }
    window
        .into_iter()
        .try_for_each(|(index, read)| requests[index].receive(waiter, read))
}

impl RangeRequest<'_> {
    fn receive(&mut self, waiter: &mut Waiter, mut read: PendingRead) -> PyResult<()> {
        if self.stopped.is_none() {
            match waiter.wait(&mut read.task)? {
                Ok(data) => {
                    self.sink.push(&data);
                    self.stopped = (data.len() < read.len).then_some(Ok(()));
                }
                Err(error) => self.stopped = Some(Err(error)),
            }
        }
        Ok(())
    }
}

const READ_AHEAD_CALLS_MAX: usize = 16;
const CALLS_MAX: usize = 64;
const BYTES_MAX: usize = 16 << 20;
