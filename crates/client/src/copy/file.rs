//! Copying one regular file.
//!
//! A file shorter than one call takes one read and one stable write. A longer one goes in
//! segments. The pieces of a segment are in flight together, written unstably, and then committed.
//! If the server lost any, the segment is read again and written stably, which no further restart
//! can undo. So nothing is kept for resending, and memory does not grow with the file.
//!
//! Each read brings the source's attributes, and all must show the same version of the file.

use std::ffi::OsStr;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use super::job::{Job, Stopped};
use super::side::{Destination, Draft, Reader, Source};
use crate::task::Tasks;
use crate::v3::Stability;
use crate::{Cause, Metadata, Result};

/// Copies `source` to `name` in `dir`. If the job stops first, it leaves nothing and is no failure.
pub(super) async fn copy<S: Source, D: Destination>(
    job: &Arc<Job>,
    source: S,
    dir: &D,
    name: &OsStr,
) -> Result<()> {
    let Ok(reading) = job.unless_stopped(Reading::start(job, source)).await else {
        return Ok(());
    };
    let (reading, whole) = reading?;
    // This is never dropped half-way: a file might come to be that nobody then removes.
    let draft = dir.draft(name).await?;
    let filled = match whole {
        Some(data) => job.unless_stopped(reading.put(data, &draft)).await,
        None => job.unless_stopped(reading.stream(&draft)).await,
    };
    let published = match filled {
        Err(Stopped) => {
            discard(&draft).await;
            return Ok(());
        }
        Ok(Err(error)) => Err(error),
        Ok(Ok(())) => draft.publish(&reading.metadata).await,
    };
    or_discard(&draft, published).await?;
    job.advance(|progress| progress.files += 1);
    Ok(())
}

/// Removes `draft` if `result` is a failure.
pub(super) async fn or_discard(draft: &impl Draft, result: Result<()>) -> Result<()> {
    if result.is_err() {
        discard(draft).await;
    }
    result
}

async fn discard(draft: &impl Draft) {
    if let Err(error) = draft.discard().await {
        tracing::warn!("a temporary file may be left: {error}");
    }
}

/// One version of a source file.
struct Reading<S: Source> {
    job: Arc<Job>,
    source: S,
    reader: S::Reader,
    metadata: Metadata,
}

impl<S: Source> Reading<S> {
    /// Opens the source, and reads it at once if it is short.
    async fn start(job: &Arc<Job>, source: S) -> Result<(Arc<Self>, Option<Whole>)> {
        let reader = source.open().await?;
        let mut metadata = *source.found();
        let mut whole = None;
        if metadata.size < job.piece_bytes as u64 {
            let len = metadata.size as usize;
            let room = job.reserve_bytes(len).await;
            let (data, after) = reader.read_piece(0, len + 1, &job.pool).await?;
            if data.len() == len && after.version() == metadata.version() {
                whole = Some(Whole { data, room });
            }
        }
        if whole.is_none() {
            // It may have waited long since it was listed, and a change until now does no harm.
            metadata = source.stat().await?;
        }
        let size = metadata.size;
        job.advance(|progress| progress.bytes_found = progress.bytes_found.saturating_add(size));
        let reading = Self {
            job: job.clone(),
            source,
            reader,
            metadata,
        };
        Ok((Arc::new(reading), whole))
    }

    async fn put(self: &Arc<Self>, whole: Whole, draft: &impl Draft) -> Result<()> {
        let size = self.metadata.size;
        draft.write(0, whole.data, Stability::Stable).await?;
        drop(whole.room);
        self.job.advance(|progress| progress.bytes += size);
        self.commit(0..size, draft).await
    }

    async fn stream(self: &Arc<Self>, draft: &impl Draft) -> Result<()> {
        let size = self.metadata.size;
        for segment in split(0..size, SEGMENT_BYTES) {
            self.send(segment.clone(), draft, Stability::Unstable)
                .await?;
            self.commit(segment, draft).await?;
        }
        // It must end where its size says, and not have changed up to the last moment.
        self.read(size..size + 1).await.map(drop)
    }

    async fn commit(self: &Arc<Self>, range: Range<u64>, draft: &impl Draft) -> Result<()> {
        match draft.commit().await {
            Err(error) if matches!(error.cause(), Cause::WritesLost) => {
                let len = range.end - range.start;
                tracing::debug!("{error}: sending {len} bytes again");
                self.job.advance(|progress| progress.bytes -= len);
                self.send(range, draft, Stability::Stable).await?;
                draft.commit().await
            }
            committed => committed,
        }
    }

    async fn send(
        self: &Arc<Self>,
        range: Range<u64>,
        draft: &impl Draft,
        stability: Stability,
    ) -> Result<()> {
        let mut pieces = Tasks::<Result<()>>::new();
        for piece in split(range, self.job.piece_bytes) {
            let len = piece.end - piece.start;
            let room = self.job.reserve_bytes(len as usize).await;
            while pieces.reap(usize::MAX).await.transpose()?.is_some() {}
            let (this, draft) = (self.clone(), draft.clone());
            pieces.spawn(async move {
                let data = this.read(piece.clone()).await?;
                draft.write(piece.start, data, stability).await?;
                this.job.advance(|progress| progress.bytes += len);
                drop(room);
                Ok(())
            });
        }
        while pieces.next().await.transpose()?.is_some() {}
        Ok(())
    }

    /// Reads what this version of the file has in `range`.
    async fn read(&self, Range { start, end }: Range<u64>) -> Result<Bytes> {
        let (len, pool) = ((end - start) as usize, &self.job.pool);
        let (data, after) = self.reader.read_piece(start, len, pool).await?;
        let expected = end.min(self.metadata.size) - start;
        if data.len() as u64 != expected || after.version() != self.metadata.version() {
            return Err(self.source.error(Cause::SourceChanged));
        }
        Ok(data)
    }
}

/// All of a short file.
struct Whole {
    data: Bytes,
    room: tokio::sync::OwnedSemaphorePermit,
}

fn split(range: Range<u64>, step: usize) -> impl Iterator<Item = Range<u64>> {
    let end = range.end;
    let part = move |start: u64| start..end.min(start.saturating_add(step as u64));
    range.step_by(step).map(part)
}

/// The most that is sent again after a server's restart.
const SEGMENT_BYTES: usize = 256 << 20;
