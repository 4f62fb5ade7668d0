//! Whether the last server of an export ran alone, and which set of client records it had.
//!
//! Every running server of the export has a shared lock on one file. A server that starts alone
//! writes the number of its set there, as one digit. A server that finds another running empties
//! the file.

use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

/// Counts a server as running until it is dropped.
pub(super) struct RunningLock(File);

impl RunningLock {
    /// Adds a server that prefers the set `number`. If no other is running, and the last one ran
    /// alone, `inherit` is first given the number of that server's set, while no other server can
    /// start.
    pub(super) fn join(
        path: &Path,
        number: u32,
        inherit: impl FnOnce(u32) -> io::Result<()>,
    ) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600);
        let running = Self(options.custom_flags(libc::O_NOFOLLOW).open(path)?);
        let mut file = &running.0;
        match file.try_lock() {
            Ok(()) => {
                let mut last = String::new();
                file.read_to_string(&mut last)?;
                if let Ok(last) = last.parse() {
                    inherit(last)?;
                }
                file.write_all_at(number.to_string().as_bytes(), 0)?;
                file.lock_shared()?;
            }
            Err(TryLockError::WouldBlock) => {
                file.lock_shared()?;
                file.set_len(0)?;
            }
            Err(TryLockError::Error(error)) => return Err(error),
        }
        file.sync_all()?;
        Ok(running)
    }
}

impl Drop for RunningLock {
    fn drop(&mut self) {
        // Closing is not enough while a child between `fork` and `exec` shares the descriptor.
        _ = self.0.unlock();
    }
}
