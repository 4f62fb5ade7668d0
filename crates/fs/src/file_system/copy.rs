//! Copying by reads and writes, for files that the file system cannot copy between itself.

use super::{FileSystem, Stability};
use crate::{Context, Error, Result};

/// [`FileSystem::copy`] by reads, writes and a commit.
pub(crate) async fn through_memory<F: FileSystem + ?Sized>(
    fs: &F,
    cx: &Context<'_>,
    from: (&F::Node, u64),
    to: (&F::Node, u64),
    len: u64,
) -> Result<u64> {
    let mut epoch = fs.write_epoch();
    let mut done = write_unstable(fs, cx, from, to, len).await?;
    // `TryLater` promises that nothing was done, which is no longer true.
    let without_try_later = |error| match error {
        Error::TryLater => Error::Io,
        error => error,
    };
    // A new write epoch means that the unstable writes may have been lost, so they are repeated.
    for _ in 0..ATTEMPTS_MAX {
        fs.commit(cx, to.0).await.map_err(without_try_later)?;
        if fs.write_epoch() == epoch {
            return Ok(done);
        }
        epoch = fs.write_epoch();
        done = write_unstable(fs, cx, from, to, done)
            .await
            .map_err(without_try_later)?;
    }
    Err(Error::Io)
}

async fn write_unstable<F: FileSystem + ?Sized>(
    fs: &F,
    cx: &Context<'_>,
    (from, from_offset): (&F::Node, u64),
    (to, to_offset): (&F::Node, u64),
    len: u64,
) -> Result<u64> {
    let mut done = 0;
    while done < len {
        let piece_bytes = (len - done).min(PIECE_BYTES) as usize;
        let copied = match fs.read(cx, from, from_offset + done, piece_bytes).await {
            Ok(piece) if piece.is_empty() => break,
            Ok(piece) => {
                fs.write(cx, to, to_offset + done, piece, Stability::Unstable)
                    .await
            }
            Err(error) => Err(error),
        };
        match copied {
            Ok(count @ 1..) => done += count as u64,
            _ if done > 0 => break,
            failed => return Err(failed.err().unwrap_or(Error::Io)),
        }
    }
    Ok(done)
}

const ATTEMPTS_MAX: usize = 3;
const PIECE_BYTES: u64 = 1 << 20;
