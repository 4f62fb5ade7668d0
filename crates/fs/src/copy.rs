//! Copying between files that have no better way.

use crate::{Context, Error, FileSystem, Result, Stability};

/// [`FileSystem::copy`] by reads, writes and a commit.
pub(crate) fn through_memory<F: FileSystem + ?Sized>(
    fs: &F,
    cx: &Context,
    (from, from_offset): (&F::Node, u64),
    (to, to_offset): (&F::Node, u64),
    len: u64,
) -> Result<u64> {
    cx.ensure_may_block()?;
    let epoch = fs.write_epoch();
    let mut buffer = vec![0; len.min(PIECE_BYTES) as usize];
    let mut done = 0;
    while done < len {
        let piece = &mut buffer[..(len - done).min(PIECE_BYTES) as usize];
        let copied = match fs.read(cx, from, from_offset + done, piece) {
            Ok(0) => break,
            Ok(count) => fs.write(
                cx,
                to,
                to_offset + done,
                &piece[..count],
                Stability::Unstable,
            ),
            failed => failed,
        };
        match copied {
            Ok(count @ 1..) => done += count as u64,
            _ if done > 0 => break,
            failed => return Err(failed.err().unwrap_or(Error::Io)),
        }
    }
    fs.commit(cx, to)?;
    let is_safe = fs.write_epoch() == epoch;
    is_safe.then_some(done).ok_or(Error::TryLater)
}

const PIECE_BYTES: u64 = 1 << 20;
