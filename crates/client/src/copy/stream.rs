//! Copying a stream, such as standard input, to a file.
//!
//! A stream cannot be read again. So each segment is kept until it is committed, and is sent once
//! more if the server has lost any of it.

use std::ffi::OsString;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;

use super::directory::DestDir;
use super::job::Job;
use super::permissions::{self, OWNER_BITS, Permissions};
use super::side::{Destination, Inode, Source, TempFile};
use super::{file, leaf};
use crate::mount::{SetAttributes, Stability};
use crate::task::{Tasks, blocking};
use crate::{Cause, Error, Mode, Result};

pub(super) struct Stream {
    pub(super) reader: Box<dyn Read + Send>,
    /// The mode of a new file.
    pub(super) mode: Mode,
}

pub(super) async fn copy<D: Destination>(
    job: &Arc<Job>,
    stream: Stream,
    dir: D,
    name: OsString,
) -> Result<()> {
    let into = DestDir::new(dir, PathBuf::new());
    let dir = &into.dir;
    let replaced = match into.find(&name.clone().into()).await? {
        Some(old) if old.metadata().is_file() => {
            Some(leaf::permissions_to_keep(job, stream.mode.bits, dir, &old).await?)
        }
        _ => None,
    };
    let temporary = job.temporary_name(&name);
    let (temp_file, _) = dir.create_temp_file(&name, temporary, None).await?;
    let published = async {
        let Ok(written) = job
            .unless_stopped(write(job, stream.reader, &temp_file))
            .await
        else {
            return Ok(false);
        };
        written?;
        publish(job, &temp_file, &into, stream.mode, replaced).await?;
        Ok(true)
    };
    let published = published.await;
    if !matches!(published, Ok(true)) {
        file::discard(&temp_file).await;
        return published.map(drop);
    }
    job.advance(|progress| progress.files += 1);
    dir.flush().await
}

async fn write(
    job: &Arc<Job>,
    mut reader: Box<dyn Read + Send>,
    temp_file: &impl TempFile,
) -> Result<()> {
    let mut offset = 0;
    let mut is_at_end = false;
    while !is_at_end {
        let segment_end = offset + SEGMENT_BYTES;
        let mut segment = Vec::new();
        let mut writes = Tasks::new();
        while offset < segment_end && !is_at_end {
            let len = job.piece_bytes;
            let piece;
            (reader, piece) = blocking(move || read(reader, len)).await;
            let piece = piece.map_err(|error| Error::new("the input", error))?;
            is_at_end = piece.len() < len;
            job.throttle(piece.len()).await;
            while writes.reap(WRITES_MAX).await.transpose()?.is_some() {}
            let count = piece.len() as u64;
            segment.push((offset, piece.clone()));
            let (job, temp_file) = (job.clone(), temp_file.clone());
            writes.spawn(async move {
                temp_file.write(offset, piece, Stability::Unstable).await?;
                job.advance(|progress| {
                    progress.bytes_found += count;
                    progress.bytes += count;
                });
                Result::Ok(())
            });
            offset += count;
        }
        while writes.next().await.transpose()?.is_some() {}
        match temp_file.commit().await {
            Err(error) if matches!(error.cause(), Cause::WritesLost) => {
                for (offset, piece) in segment {
                    temp_file.write(offset, piece, Stability::Stable).await?;
                }
                temp_file.commit().await?;
            }
            committed => committed?,
        }
    }
    Ok(())
}

/// Reads `len` bytes, or to the end, and hands the reader back.
fn read<R: Read>(mut reader: R, len: usize) -> (R, io::Result<Bytes>) {
    let mut piece = Vec::with_capacity(len);
    let read = reader.by_ref().take(len as u64).read_to_end(&mut piece);
    (reader, read.map(|_| piece.into()))
}

/// Gives the file the permissions that a shell's `>` would leave, and then its name.
async fn publish<D: Destination>(
    job: &Job,
    temp_file: &D::TempFile,
    into: &DestDir<D>,
    mode: Mode,
    replaced: Option<Permissions>,
) -> Result<()> {
    let inode = temp_file.inode();
    let found = temp_file.initial_metadata();
    let refusals = &job.refusals;
    let mode = match replaced {
        Some(old) => {
            // The stream puts no limit on who may read the file.
            let mut source = Permissions::by_mode(*found);
            source.metadata.mode = 0o666;
            let grants = into.inherited();
            permissions::derive_from_replaced(refusals, &inode, found, &source, &old, grants)
                .await?
        }
        None => {
            let inherited = into.inherited_bits().await?;
            mode.bits & inherited.map_or(!mode.umask, |bits| bits | OWNER_BITS)
        }
    };
    let actual = match inode.set(SetAttributes::mode(mode)).await {
        Err(error) if error.cause().is_refusal() => found.mode,
        set => set?.map_or(mode, |after| after.mode),
    };
    permissions::warn_of_mode(refusals, &inode, actual, mode);
    temp_file.publish(None).await
}

const SEGMENT_BYTES: u64 = 64 << 20;
const WRITES_MAX: usize = 16;
