//! Copying by reads and writes, for files that the file system cannot copy between itself.

use std::time::Duration;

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
    // `TryLater` promises that nothing was done, which is no longer true, so `finish` retries.
    // A new write epoch means that the unstable writes may have been lost, so they are repeated.
    for _ in 0..ATTEMPTS_MAX {
        finish(|| fs.commit(cx, to.0)).await?;
        if fs.write_epoch() == epoch {
            return Ok(done);
        }
        epoch = fs.write_epoch();
        done = finish(|| write_unstable(fs, cx, from, to, done)).await?;
    }
    Err(Error::Io)
}

/// Repeats `step` until it returns anything but [`Error::TryLater`].
async fn finish<T, F: Future<Output = Result<T>>>(step: impl Fn() -> F) -> Result<T> {
    loop {
        match step().await {
            Err(Error::TryLater) => {}
            outcome => return outcome,
        }
        tokio::time::sleep(PAUSE).await;
    }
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
const PAUSE: Duration = Duration::from_millis(50);
const PIECE_BYTES: u64 = 1 << 20;

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

    use super::*;
    use crate::{Attributes, Bytes, Caller, Cookie, Entry, FileId, Listing, Name};

    /// A file system whose first two commits fail with `TryLater`.
    #[derive(Default)]
    struct BusyFs {
        commits: AtomicU32,
    }

    impl FileSystem for BusyFs {
        type Node = ();

        fn root(&self) -> FileId {
            0.into()
        }

        async fn resolve(&self, _: &Context<'_>, _: &FileId) -> Result<((), Attributes)> {
            Err(Error::Unsupported)
        }

        async fn attributes(&self, _: &Context<'_>, _: &()) -> Result<Attributes> {
            Err(Error::Unsupported)
        }

        async fn lookup(&self, _: &Context<'_>, _: &(), _: Name<'_>) -> Result<Entry> {
            Err(Error::Unsupported)
        }

        async fn parent(&self, _: &Context<'_>, _: &()) -> Result<Entry> {
            Err(Error::Unsupported)
        }

        async fn read_dir(
            &self,
            _: &Context<'_>,
            _: &(),
            _: Cookie,
            _: &mut Listing,
        ) -> Result<()> {
            Err(Error::Unsupported)
        }

        async fn read(&self, _: &Context<'_>, _: &(), _: u64, len: usize) -> Result<Bytes> {
            Ok(vec![0; len].into())
        }

        async fn write(
            &self,
            _: &Context<'_>,
            _: &(),
            _: u64,
            data: Bytes,
            _: Stability,
        ) -> Result<usize> {
            Ok(data.len())
        }

        async fn commit(&self, _: &Context<'_>, _: &()) -> Result<()> {
            match self.commits.fetch_add(1, SeqCst) {
                0 | 1 => Err(Error::TryLater),
                _ => Ok(()),
            }
        }
    }

    #[tokio::test]
    async fn a_copy_that_has_written_waits_for_its_commit() {
        let fs = BusyFs::default();
        let cx = Context::new(Caller::ROOT);
        assert_eq!(fs.copy(&cx, (&(), 0), (&(), 10), 10).await, Ok(10));
        assert_eq!(fs.commits.load(SeqCst), 3);
    }
}
