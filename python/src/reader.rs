//! Reading with many calls in flight.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::{Buf, Bytes};
use flitfs_client::{self as nfs, File};
use pyo3::PyResult;

use crate::memory::Sink;
use crate::runtime::{Job, Runtime, Waiter};

/// A file, and the most that one call reads of it.
#[derive(Clone)]
pub(crate) struct Source {
    pub(crate) file: File,
    pub(crate) piece_bytes: usize,
}

impl Source {
    /// Starts to read one call's worth from the start of `range`, and takes that out of it.
    fn start(&self, runtime: &Runtime, range: &mut Range<u64>) -> Piece {
        let (file, offset) = (self.file.clone(), range.start);
        let len = (range.end - offset).min(self.piece_bytes as u64) as usize;
        range.start += len as u64;
        let job = runtime.spawn(async move { file.read_at(offset, len).await });
        Piece { len, job }
    }
}

struct Piece {
    len: usize,
    job: Job<nfs::Result<Bytes>>,
}

/// Reads one file. While each read starts where the last ended, it fetches ahead by as much as it
/// has read that way, up to a limit. So random reads cost nothing extra.
#[derive(Default)]
pub(crate) struct Reader {
    /// What has been read without a seek, and in how many reads.
    run: Range<u64>,
    reads: u64,
    /// The bytes that follow the run, and then the calls for those up to `requested`.
    ready: Bytes,
    pieces: VecDeque<Piece>,
    requested: u64,
}

impl Reader {
    /// Fills `sink` from `offset`, or up to the end of the file. That was at `size` when last seen.
    pub(crate) fn read(
        &mut self,
        waiter: &mut Waiter,
        (source, size): (&Source, u64),
        offset: u64,
        sink: &mut Sink,
    ) -> PyResult<nfs::Result<()>> {
        if offset != self.run.end {
            self.restart(offset);
        }
        let wanted = offset.saturating_add(sink.room() as u64);
        let window = (PIECES_MAX * source.piece_bytes) as u64;
        // Python's buffered files make two reads of one, so it takes three to show a habit.
        self.reads += 1;
        let ahead = match self.reads {
            ..3 => 0,
            _ => window.min(self.run.end - self.run.start),
        };
        let end = wanted.max(size.min(wanted.saturating_add(ahead)));
        loop {
            let count = self.ready.len().min(sink.room());
            sink.push(&self.ready[..count]);
            self.ready.advance(count);
            self.run.end += count as u64;

            // Past the likely end, one call at a time finds the real one.
            let mut missing = self.requested..end;
            while !missing.is_empty()
                && self.pieces.len() < if missing.start < size { PIECES_MAX } else { 1 }
                && (missing.start < wanted || worth_a_call(&missing, ahead, source, size))
            {
                self.pieces
                    .push_back(source.start(waiter.runtime, &mut missing));
            }
            self.requested = missing.start;

            let Some(piece) = self.pieces.front_mut().filter(|_| sink.room() > 0) else {
                return Ok(Ok(()));
            };
            let (len, outcome) = (piece.len, waiter.wait(&mut piece.job)?);
            self.pieces.pop_front();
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
            run: offset..offset,
            requested: offset,
            ..Self::default()
        };
    }
}

/// Fetching ahead waits until it can ask for much at once.
fn worth_a_call(missing: &Range<u64>, ahead: u64, source: &Source, size: u64) -> bool {
    missing.end == size || missing.end - missing.start >= (ahead / 2).min(source.piece_bytes as u64)
}

/// A range of a file that is wanted, and how its reading went.
pub(crate) struct Request<'a> {
    pub(crate) source: Source,
    pub(crate) offset: u64,
    pub(crate) sink: Sink<'a>,
    /// Set by a failure, or by the end of the file.
    pub(crate) stopped: Option<nfs::Result<()>>,
}

/// Fills the sinks of all `requests`, as far as their files go.
pub(crate) fn read_all(waiter: &mut Waiter, requests: &mut [Request]) -> PyResult<()> {
    let mut window = VecDeque::new();
    let mut bytes = 0;
    for index in 0..requests.len() {
        let offset = requests[index].offset;
        let mut missing = offset..offset.saturating_add(requests[index].sink.room() as u64);
        while !missing.is_empty() && requests[index].stopped.is_none() {
            let piece = requests[index].source.start(waiter.runtime, &mut missing);
            bytes += piece.len;
            window.push_back((index, piece));
            while (window.len() >= CALLS_MAX || bytes >= BYTES_MAX)
                && let Some((index, piece)) = window.pop_front()
            {
                bytes -= piece.len;
                requests[index].receive(waiter, piece)?;
            }
        }
    }
    (window.into_iter()).try_for_each(|(index, piece)| requests[index].receive(waiter, piece))
}

impl Request<'_> {
    fn receive(&mut self, waiter: &mut Waiter, mut piece: Piece) -> PyResult<()> {
        if self.stopped.is_none() {
            match waiter.wait(&mut piece.job)? {
                Ok(data) => {
                    self.sink.push(&data);
                    self.stopped = (data.len() < piece.len).then_some(Ok(()));
                }
                Err(error) => self.stopped = Some(Err(error)),
            }
        }
        Ok(())
    }
}

const PIECES_MAX: usize = 16;
const CALLS_MAX: usize = 64;
const BYTES_MAX: usize = 16 << 20;
