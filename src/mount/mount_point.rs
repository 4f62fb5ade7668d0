//! Checking that a directory is free to be mounted on.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use anyhow::{Result, bail};
use flitfs_client::escape;
use flitfs_fuse::Mounted;
use rustix::io::Errno;

use super::control;
use crate::shell;

/// The absolute path of `dir`, if it is a directory that is free to be mounted on.
pub(super) fn check(dir: &Path) -> Result<PathBuf> {
    match Mounted::at(dir) {
        Ok(None) => {}
        Ok(Some(mount)) => {
            let unmount = shell::quote(mount.dir.as_os_str().as_encoded_bytes());
            let source = escape(&mount.source);
            if !control::is_listening(&mount) && mount.is_dead() {
                bail!(
                    "the process that had mounted {source} there is gone; clean up with: \
                     flitfs unmount {unmount}"
                );
            }
            bail!("{source} is mounted there already; end that with: flitfs unmount {unmount}");
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound && !dir.exists() => {
            bail!("there is no such directory; make it with mkdir")
        }
        Err(error) => return Err(error.into()),
    }
    match dir.metadata() {
        Ok(metadata) if metadata.is_dir() => Ok(dir.canonicalize()?),
        Ok(_) => bail!("it is not a directory"),
        Err(error) if Errno::from_io_error(&error) == Some(Errno::NOTCONN) => {
            bail!("it is on a FUSE mount whose process is gone; clean that up with fusermount3 -u")
        }
        Err(error) => Err(error.into()),
    }
}

/// Checks `dir` again, and keeps other flitfs processes from mounting on it until the result is
/// dropped. Otherwise jobs that start together would cover each other's mounts.
///
/// The lock is given up on if the file system has none, or if some other program holds it for long.
pub(super) fn reserve(dir: &Path) -> Result<Option<File>> {
    // Opening another mount would wait for its server.
    check(dir)?;
    let lock = File::open(dir).ok();
    let is_taken = |file: &File| matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    for _ in 0..LOCK_ATTEMPTS_MAX {
        if !lock.as_ref().is_some_and(is_taken) {
            break;
        }
        thread::sleep(LOCK_RETRY_DELAY);
    }
    check(dir)?;
    Ok(lock)
}

const LOCK_ATTEMPTS_MAX: u32 = 200;
const LOCK_RETRY_DELAY: Duration = Duration::from_millis(10);
