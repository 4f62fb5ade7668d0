//! Reading ahead of the kernel.
//!
//! The kernel itself reads only 128 KiB ahead, unless root tells it otherwise. That cannot fill a
//! link. So reads that follow one another are taken as a stream, and what comes next is fetched in
//! large chunks. A stream fetches at most twice as much ahead as has been read of it, so a program
//! that jumps about wastes little. A file can have several streams, as when threads share it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use flitfs_client::mount::OpenFile;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::moment::Moment;

/// The memory that the streams of all files share.
pub(crate) struct ReadBudget(Arc<Semaphore>);

/// The streams of one file, the most recently used first.
#[derive(Default)]
pub(crate) struct Readahead(VecDeque<Stream>);

/// The chunks that hold the data of one read.
pub(crate) struct Prefetched {
    range: Range<u64>,
    chunks: Vec<Chunk>,
}

struct Stream {
    /// The end of the furthest read.
    position: u64,
    bytes_read: u64,
    /// These follow one another without a gap.
    chunks: VecDeque<Chunk>,
    used_at: Moment,
}

#[derive(Clone)]
struct Chunk {
    offset: u64,
    /// This is `None` if the READ failed.
    data: Shared<BoxFuture<'static, Option<Arc<ChunkData>>>>,
}

struct ChunkData {
    bytes: Bytes,
    _permit: OwnedSemaphorePermit,
}

impl ReadBudget {
    pub(crate) fn new() -> Self {
        Self(Arc::new(Semaphore::new(CHUNKS_MAX)))
    }
}

impl Readahead {
    /// Takes note of a read of a file that has `size` bytes, and fetches what is likely to follow.
    /// Returns the chunks for the read itself, if there are any.
    pub(crate) fn read(
        &mut self,
        file: &OpenFile,
        range: Range<u64>,
        size: u64,
        budget: &ReadBudget,
    ) -> Option<Prefetched> {
        let known = self.0.iter().position(|it| it.is_continued_by(&range));
        let known = known.and_then(|index| self.0.remove(index));
        self.0.truncate(STREAMS_MAX - 1);
        let stream = self.0.push_front_mut(known.unwrap_or_else(Stream::new));
        stream.advance(&range);
        if stream.bytes_read > STREAM_BYTES_MIN {
            let ahead = WINDOW_BYTES_MAX.min(2 * stream.bytes_read);
            stream.fetch(file, range.start..size.min(stream.position + ahead), budget);
        }
        stream.chunks_for(range, size)
    }

    /// Drops all that was fetched, because it is out of date or no longer wanted.
    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    /// Gives back the memory of the streams that nobody reads.
    pub(crate) fn drop_idle_streams(&mut self) {
        self.0.retain(|it| it.used_at.elapsed() < IDLE_TIME_MAX);
    }
}

impl Prefetched {
    /// The data, in pieces. Returns `None` if a READ failed.
    pub(crate) async fn data(self) -> Option<Vec<Bytes>> {
        let mut pieces = Vec::new();
        for chunk in self.chunks {
            let bytes = &chunk.data.await?.bytes;
            let index = |at: u64| at.saturating_sub(chunk.offset).min(bytes.len() as u64) as usize;
            pieces.push(bytes.slice(index(self.range.start)..index(self.range.end)));
            if bytes.len() < CHUNK_BYTES as usize {
                break;
            }
        }
        Some(pieces)
    }
}

impl Stream {
    fn new() -> Self {
        Self {
            position: 0,
            bytes_read: 0,
            chunks: VecDeque::new(),
            used_at: Moment::default(),
        }
    }

    /// The kernel has a few reads under way at once, and they can arrive out of order.
    fn is_continued_by(&self, range: &Range<u64>) -> bool {
        range.start.abs_diff(self.position) <= REORDERED_READS_MAX * (range.end - range.start)
    }

    fn advance(&mut self, range: &Range<u64>) {
        let len = range.end - range.start;
        self.position = self.position.max(range.end);
        self.bytes_read += len;
        self.used_at = Moment::now();
        let is_behind = |chunk: &mut Chunk| chunk.end() + REORDERED_READS_MAX * len <= range.start;
        while self.chunks.pop_front_if(is_behind).is_some() {}
    }

    /// Starts the READs for what it lacks of `range`, as far as the budget allows.
    fn fetch(&mut self, file: &OpenFile, range: Range<u64>, budget: &ReadBudget) {
        let mut offset = self.chunks.back().map_or(range.start, Chunk::end);
        while offset < range.end
            && let Ok(permit) = budget.0.clone().try_acquire_owned()
        {
            let file = file.clone();
            let read = tokio::spawn(async move {
                let bytes = file.read(offset, CHUNK_BYTES as usize).await.ok()?;
                Some(Arc::new(ChunkData {
                    bytes,
                    _permit: permit,
                }))
            });
            let data = read.map(|joined| joined.ok().flatten()).boxed().shared();
            self.chunks.push_back(Chunk { offset, data });
            offset += CHUNK_BYTES;
        }
    }

    fn chunks_for(&self, range: Range<u64>, size: u64) -> Option<Prefetched> {
        let overlaps = |chunk: &&Chunk| chunk.offset < range.end && range.start < chunk.end();
        let chunks: Vec<_> = self.chunks.iter().filter(overlaps).cloned().collect();
        let covered = chunks.first()?.offset..chunks.last()?.end();
        let is_covered = covered.start <= range.start && range.end.min(size) <= covered.end;
        is_covered.then_some(Prefetched { range, chunks })
    }
}

impl Chunk {
    fn end(&self) -> u64 {
        self.offset + CHUNK_BYTES
    }
}

const CHUNK_BYTES: u64 = 1 << 20;
const CHUNKS_MAX: usize = 48;
const WINDOW_BYTES_MAX: u64 = 16 << 20;
/// The kernel reads this much around a page of a mapped file, whether or not more will follow.
const STREAM_BYTES_MIN: u64 = 128 << 10;
const STREAMS_MAX: usize = 8;
const REORDERED_READS_MAX: u64 = 3;
const IDLE_TIME_MAX: Duration = Duration::from_secs(2);
