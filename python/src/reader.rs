//! Reading with many calls in flight.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::{Buf, Bytes};
use flitfs_client::{self as nfs, File};
use pyo3::PyResult;

use crate::memory::Sink;
use crate::runtime::{Runtime, Task, Waiter};

/// A file, and the most that one call reads of it.
#[derive(Clone)]
pub(crate) struct ReadSource {
    pub(crate) file: File,
    pub(crate) call_bytes: usize,
}

impl ReadSource {
    /// Starts to read one call's worth from the start of `range`, and takes that out of it.
    fn start(&self, runtime: &Runtime, range: &mut Range<u64>) -> PendingRead {
        let (file, offset) = (self.file.clone(), range.start);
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

/// Reads one file. While each read starts where the last ended, it fetches ahead by as much as it
/// has read that way, up to a limit. So random reads cost nothing extra.
#[derive(Default)]
pub(crate) struct Reader {
    /// What has been read without a seek, and in how many reads.
    sequential: Range<u64>,
    reads: u64,
    /// The bytes that follow the run, and then the calls for those up to `requested`.
    ready: Bytes,
    pending: VecDeque<PendingRead>,
    requested: u64,
}

impl Reader {
    /// Fills `sink` from `offset`, or up to the end of the file. That was at `size` when last seen.
    pub(crate) fn read(
        &mut self,
        waiter: &mut Waiter,
        (source, size): (&ReadSource, u64),
        offset: u64,
        sink: &mut Sink,
    ) -> PyResult<nfs::Result<()>> {
        if offset != self.sequential.end {
            self.restart(offset);
        }
        let wanted = offset.saturating_add(sink.room() as u64);
        let window = (READ_AHEAD_CALLS_MAX * source.call_bytes) as u64;
        // Python's buffered files make two reads of one, so it takes three to show a habit.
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

            // Past the likely end, one call at a time finds the real one.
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
            let (len, outcome) = (read.len, waiter.wait(&mut read.task)?);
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

    /// Forgets what was fetched ahead.
    pub(crate) fn restart(&mut self, offset: u64) {
        *self = Self {
            sequential: offset..offset,
            requested: offset,
            ..Self::default()
        };
    }
}

/// Fetching ahead waits until it can ask for much at once.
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
    (window.into_iter()).try_for_each(|(index, read)| requests[index].receive(waiter, read))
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
