//! Copying one regular file.
//!
//! A file shorter than one call takes one read and one stable write. A longer one goes in
//! segments. The pieces of a segment are in flight together, written unstably, and then committed.
//! If the server lost any, the segment is read again and written stably, which no further restart
//! can undo. So nothing is kept for resending, and memory does not grow with the file.
//!
//! If a file takes much less storage than its size, only its runs of data are sent. If both files
//! are on one server, the server is asked to copy the data itself, until it first declines.
//!
//! A sync records a [`Checkpoint`] after each segment of a long file. If it fails after the first,
//! it leaves the temporary file for the next sync to resume.
//!
//! Each read brings the source's attributes, and all must show the same version of the file.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;

use super::archive::{self, Present};
use super::directory::DestDir;
use super::extents::Extents;
use super::job::{Job, Stopped};
use super::partial::{self, Checkpoint, Leftovers};
use super::permissions::{self, Permissions};
use super::recorder::Recorder;
use super::side::{self, Destination, Inode, Reader, Source, TEMP_FILE_MODE, TempFile};
use crate::acl::Acl;
use crate::mount::{SetAttributes, Stability};
use crate::task::Tasks;
use crate::{Cause, Error, Metadata, Result};

/// Copies `source` to `name` in a directory, where it may keep the permissions of a `replaced`
/// file. Returns false if the job stops first, which is no failure.
pub(super) async fn copy<S: Source, D: Destination>(
    job: &Arc<Job>,
    source: S,
    into: &DestDir<D>,
    name: &OsStr,
    replaced: Option<Permissions>,
    leftovers: Leftovers<D::Entry>,
) -> Result<bool> {
    let Ok(file_copy) = job.unless_stopped(FileCopy::start(job, source)).await else {
        return Ok(false);
    };
    let (file_copy, small_file) = file_copy?;
    let dir = &into.dir;
    // These calls are not cancelled when the job stops: the file might still be created, and
    // nothing would remove it.
    let mut resumed = None;
    if !leftovers.is_empty() {
        resumed = Box::pin(leftovers.resume(dir, name, &file_copy.metadata)).await?;
    }
    let (temp_file, written, kept) = match resumed {
        Some((temp_file, kept)) => (temp_file, 0, kept),
        None => {
            let contents = small_file.as_ref().map(|small_file| &small_file.data);
            let (temp_file, written) = dir
                .create_temp_file(name, job.temporary_name(name), contents)
                .await?;
            (temp_file, written, 0)
        }
    };
    file_copy.can_resume.store(kept > 0, Ordering::Relaxed);
    job.advance(|progress| {
        let rest = file_copy.metadata.size - kept;
        progress.bytes_found = progress.bytes_found.saturating_add(rest);
        progress.bytes_kept = progress.bytes_kept.saturating_add(kept);
    });
    let filled = match small_file.filter(|_| kept == 0) {
        Some(small_file) => {
            job.unless_stopped(file_copy.write_small_file(small_file, written, &temp_file))
                .await
        }
        None => {
            job.unless_stopped(file_copy.write_segments(kept, &temp_file, name))
                .await
        }
    };
    let failure = match filled {
        Err(Stopped) => None,
        Ok(Err(error)) => Some(error),
        Ok(Ok(())) => match file_copy.publish(&temp_file, into, replaced).await {
            Err(error) => Some(error),
            Ok(()) => {
                job.advance(|progress| progress.files += 1);
                return Ok(true);
            }
        },
    };
    let has_changed = matches!(
        failure.as_ref().map(Error::cause),
        Some(Cause::SourceChanged)
    );
    if has_changed || !file_copy.can_resume.load(Ordering::Relaxed) {
        discard(&temp_file).await;
    }
    failure.map_or(Ok(false), Err)
}

pub(super) async fn discard(temp_file: &impl TempFile) {
    if let Err(error) = temp_file.discard().await
        && error.kind() != ErrorKind::NotFound
    {
        tracing::warn!("a temporary file may be left: {error}");
    }
}

/// The copy of one version of a source file.
struct FileCopy<S: Source> {
    job: Arc<Job>,
    source: S,
    reader: S::Reader,
    metadata: Metadata,
    acl: Acl,
    /// Whether to try a server-side COPY. Cleared once the server declines.
    offloads: AtomicBool,
    /// Whether the temporary file may have a checkpoint, and so is worth keeping after a failure.
    can_resume: AtomicBool,
}

impl<S: Source> FileCopy<S> {
    /// Opens the source, and reads it at once if it is short.
    async fn start(job: &Arc<Job>, source: S) -> Result<(Arc<Self>, Option<SmallFile>)> {
        let reader = source.open().await?;
        let mut metadata = *source.metadata();
        let mut small_file = None;
        let mut acl = Acl::default();
        if metadata.size < job.piece_bytes as u64 && !may_have_holes(&reader, &metadata) {
            let len = metadata.size as usize;
            let permit = job.reserve_bytes(len).await;
            job.throttle(len).await;
            let (data, after);
            if permissions::is_private(&metadata) {
                (data, after) = reader.read_piece(0, len + 1, &job.pool).await?;
            } else {
                (data, after, acl) = source.read_with_acl(&reader, len + 1, &job.pool).await?;
            }
            if data.len() == len && after.version() == metadata.version() {
                small_file = Some(SmallFile { data, permit });
            }
        }
        if small_file.is_none() {
            // The listing's attributes may be old by now. Only a change from here on spoils the
            // copy.
            metadata = source.stat().await?;
            acl = Permissions::with_metadata(&source, metadata).await?.acl;
        }
        let file_copy = Self {
            job: job.clone(),
            source,
            reader,
            metadata,
            acl,
            offloads: AtomicBool::new(true),
            can_resume: AtomicBool::new(false),
        };
        Ok((Arc::new(file_copy), small_file))
    }

    /// Gives a complete temporary file its permissions and times, and then its final name.
    async fn publish<D: Destination>(
        &self,
        temp_file: &D::TempFile,
        into: &DestDir<D>,
        replaced: Option<Permissions>,
    ) -> Result<()> {
        let source = Permissions {
            metadata: self.metadata,
            acl: self.acl.clone(),
        };
        let refusals = &self.job.refusals;
        let inode = temp_file.inode();
        let found = temp_file.initial_metadata();
        if self.job.rules.archive {
            return Box::pin(self.publish_archived(temp_file, into, &source)).await;
        }
        let grants = into.inherited();
        let mode = match &replaced {
            Some(old) => {
                let mode = permissions::derive_from_replaced(
                    refusals, &inode, found, &source, old, grants,
                );
                Box::pin(mode).await?
            }
            None => {
                permissions::derive_from_source(refusals, &inode, found, &source, grants).await?
            }
        };
        // A file system that ignored the mode at creation may ignore the final mode too, so that
        // case goes through `apply`, which checks and warns.
        let ignored = permissions::ignored_mode(found);
        if ignored.is_none() {
            match temp_file
                .publish(Some(side::settings(Some(mode), &self.metadata)))
                .await
            {
                Err(error) if error.cause().is_refusal() => {}
                published => return published,
            }
        }
        Box::pin(permissions::apply(
            refusals,
            &inode,
            mode,
            &self.metadata,
            ignored,
        ))
        .await?;
        temp_file.publish(None).await
    }

    /// Like [`Self::publish`], with the owner, extended attributes and ACL of the source.
    async fn publish_archived<D: Destination>(
        &self,
        temp_file: &D::TempFile,
        into: &DestDir<D>,
        source: &Permissions,
    ) -> Result<()> {
        let job = &self.job;
        let found = temp_file.initial_metadata();
        let inode = Recorder::new(temp_file.inode(), found, false);
        // A resumed file dates from a time when its directory may have had another default ACL.
        let present = if self.can_resume.load(Ordering::Relaxed) {
            Present::Anything
        } else if into.inherited_bits().await?.is_some() {
            Present::InheritedAcl
        } else {
            Present::Nothing
        };
        let grants = into.inherited();
        let mode = archive::apply(job, &self.source, source, &inode, present, grants).await?;
        if permissions::ignored_mode(found).is_none() {
            // A needless chmod would discard the ACL on some servers.
            let mode = Some(mode).filter(|&mode| mode != inode.now().mode);
            match temp_file
                .publish(Some(side::settings(mode, &self.metadata)))
                .await
            {
                Err(error) if error.cause().is_refusal() => {}
                published => return published,
            }
        }
        permissions::apply(&job.refusals, &inode, mode, &self.metadata, None).await?;
        temp_file.publish(None).await
    }

    /// Writes the rest of a small file, whose first `written` bytes went with its creation.
    async fn write_small_file(
        self: &Arc<Self>,
        small_file: SmallFile,
        written: usize,
        temp_file: &impl TempFile,
    ) -> Result<()> {
        let size = self.metadata.size;
        let rest = small_file.data.slice(written..);
        temp_file
            .write(written as u64, rest, Stability::Stable)
            .await?;
        drop(small_file.permit);
        self.job.advance(|progress| progress.bytes += size);
        self.commit(0..size, temp_file).await
    }

    /// Writes the file in segments, from offset `done` on. `name` is its final name.
    async fn write_segments(
        self: &Arc<Self>,
        mut done: u64,
        temp_file: &impl TempFile,
        name: &OsStr,
    ) -> Result<()> {
        if permissions::ignored_mode(temp_file.initial_metadata()).is_some() {
            permissions::ignore_refusal(
                temp_file
                    .inode()
                    .set(SetAttributes::mode(TEMP_FILE_MODE))
                    .await,
            )?;
        }
        let size = self.metadata.size;
        let segment_bytes = if self.job.rules.is_sync {
            (size / CHECKPOINTS).next_multiple_of(1 << 20)
        } else {
            u64::MAX
        };
        let segment_bytes = segment_bytes.clamp(SEGMENT_BYTES_MIN, SEGMENT_BYTES_MAX);
        if may_have_holes(&self.reader, &self.metadata) {
            temp_file.set_len(size).await?;
        }
        let mut extents = self.extents(done..size);
        while let Some(data) = extents.first_in(done..size).await? {
            self.skip(done..data.start);
            done = size.min(data.start.saturating_add(segment_bytes));
            self.send(
                &mut extents,
                data.start..done,
                temp_file,
                Stability::Unstable,
            )
            .await?;
            self.commit(data.start..done, temp_file).await?;
            if self.job.rules.is_sync && size > segment_bytes {
                self.can_resume.store(true, Ordering::Relaxed);
                let checkpoint = Some(Checkpoint::new(&self.metadata, done));
                temp_file
                    .checkpoint(partial::temporary_name(name, checkpoint))
                    .await?;
            }
        }
        self.skip(done..size);
        // Check that the source ends where its size says, and that it has still not changed.
        self.read(size..size + 1).await.map(drop)
    }

    async fn commit(self: &Arc<Self>, range: Range<u64>, temp_file: &impl TempFile) -> Result<()> {
        match temp_file.commit().await {
            Err(error) if matches!(error.cause(), Cause::WritesLost) => {
                let len = range.end - range.start;
                tracing::debug!("{error}: sending {len} bytes again");
                self.job.advance(|progress| progress.bytes -= len);
                let mut extents = self.extents(range.clone());
                Box::pin(self.send(&mut extents, range, temp_file, Stability::Stable)).await?;
                temp_file.commit().await
            }
            committed => committed,
        }
    }

    async fn send(
        self: &Arc<Self>,
        extents: &mut Extents<S::Reader>,
        range: Range<u64>,
        temp_file: &impl TempFile,
        stability: Stability,
    ) -> Result<()> {
        let mut pieces = Tasks::new();
        let mut done = range.start;
        while let Some(mut data) = extents.first_in(done..range.end).await? {
            self.skip(done..data.start);
            done = data.end;
            // A short run is offloaded by its piece's task, so that many are in flight.
            let is_long = data.end - data.start > self.job.piece_bytes as u64;
            if is_long && stability == Stability::Unstable {
                data.start = self.offload(data.clone(), temp_file).await?;
            }
            for piece in split(data, self.job.piece_bytes) {
                self.start_piece(piece, temp_file, stability, &mut pieces)
                    .await?;
            }
        }
        self.skip(done..range.end);
        while pieces.next().await.transpose()?.is_some() {}
        Ok(())
    }

    async fn start_piece(
        self: &Arc<Self>,
        mut piece: Range<u64>,
        temp_file: &impl TempFile,
        stability: Stability,
        pieces: &mut Tasks<Result<()>>,
    ) -> Result<()> {
        let len = (piece.end - piece.start) as usize;
        let permit = self.job.reserve_bytes(len).await;
        while pieces.reap(usize::MAX).await.transpose()?.is_some() {}
        let this = self.clone();
        let temp_file = temp_file.clone();
        pieces.spawn(async move {
            if stability == Stability::Unstable {
                piece.start = this.offload(piece.clone(), &temp_file).await?;
            }
            if !piece.is_empty() {
                let len = piece.end - piece.start;
                this.job.throttle(len as usize).await;
                let data = this.read(piece.clone()).await?;
                temp_file.write(piece.start, data, stability).await?;
                this.job.advance(|progress| progress.bytes += len);
            }
            drop(permit);
            Ok(())
        });
        Ok(())
    }

    /// Asks the server to copy `range` itself. Returns the offset that it reached.
    async fn offload(&self, mut range: Range<u64>, temp_file: &impl TempFile) -> Result<u64> {
        while let Some(source) = self.reader.remote()
            && !range.is_empty()
            && self.offloads.load(Ordering::Relaxed)
        {
            let count = temp_file.copy_from(source, range.clone()).await?;
            self.offloads.fetch_and(count > 0, Ordering::Relaxed);
            self.job.advance(|progress| progress.bytes += count);
            range.start += count;
        }
        Ok(range.start)
    }

    fn extents(&self, range: Range<u64>) -> Extents<S::Reader> {
        let may_have_holes = may_have_holes(&self.reader, &self.metadata);
        Extents::new(&self.reader, range, may_have_holes)
    }

    /// Counts a hole as copied.
    fn skip(&self, hole: Range<u64>) {
        if !hole.is_empty() {
            self.job
                .advance(|progress| progress.bytes += hole.end - hole.start);
        }
    }

    /// Reads a range of the source, and fails if the source has changed.
    async fn read(&self, Range { start, end }: Range<u64>) -> Result<Bytes> {
        let len = (end - start) as usize;
        let pool = &self.job.pool;
        let (data, after) = self.reader.read_piece(start, len, pool).await?;
        let expected = end.min(self.metadata.size) - start;
        if data.len() as u64 != expected || after.version() != self.metadata.version() {
            return Err(self.source.error(Cause::SourceChanged));
        }
        Ok(data)
    }
}

/// The contents of a file that fits one call.
struct SmallFile {
    data: Bytes,
    permit: tokio::sync::OwnedSemaphorePermit,
}

/// Whether it is worth the calls to look for holes.
fn may_have_holes(reader: &impl Reader, file: &Metadata) -> bool {
    reader.finds_holes() && file.size.saturating_sub(file.used) >= HOLES_BYTES_MIN
}

fn split(range: Range<u64>, step: usize) -> impl Iterator<Item = Range<u64>> {
    let end = range.end;
    let part = move |start: u64| start..end.min(start.saturating_add(step as u64));
    range.step_by(step).map(part)
}

/// The most that is sent again after a server's restart.
const SEGMENT_BYTES_MAX: u64 = 256 << 20;
/// A sync aims at this many checkpoints in a file. Each waits for the disk.
const CHECKPOINTS: u64 = 32;
const SEGMENT_BYTES_MIN: u64 = 8 << 20;
const HOLES_BYTES_MIN: u64 = 64 << 10;
