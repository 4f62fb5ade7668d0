//! The log of a mount in the background: a file for each mount point, which is kept only if
//! something was logged.
//!
//! It is not the system's log, which an ordinary user often may not read.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, thread};

use rustix::process::geteuid;
use tracing::warn;

pub(super) struct Log(Option<(PathBuf, File)>);

impl Log {
    /// Opens the log for the mount point `dir`. A mount does not fail for want of one.
    pub(super) fn open(dir: &Path) -> Self {
        let open = |path: PathBuf| Some((path.clone(), create(&path).ok()?));
        let log = paths(dir).find_map(open);
        if log.is_none() {
            warn!("the mount has no log, as none can be made; set XDG_STATE_HOME");
        }
        Self(log)
    }

    /// The path of the log for the mount point `dir`, if anything is in it.
    pub(super) fn find(dir: &Path) -> Option<PathBuf> {
        paths(dir).find(|path| path.metadata().is_ok_and(|it| it.len() > 0))
    }

    /// Sends all that is written to standard error here from now on.
    pub(super) fn replace_stderr(&self) -> io::Result<()> {
        let Some((_, file)) = &self.0 else {
            return Ok(nix::unistd::dup2_stderr(File::create("/dev/null")?)?);
        };
        let trimmed = file.try_clone()?;
        thread::Builder::new().name("log".into()).spawn(move || {
            loop {
                // There is nowhere to report a failure of the log.
                _ = trim(&trimmed);
                thread::sleep(TRIM_INTERVAL);
            }
        })?;
        Ok(nix::unistd::dup2_stderr(file)?)
    }

    pub(super) fn remove_if_empty(self) {
        // The next mount on the same directory may have opened it already, and then has a lock.
        if let Some((path, file)) = self.0
            && file.try_lock().is_ok()
            && file.metadata().is_ok_and(|it| it.len() == 0)
        {
            _ = fs::remove_file(path);
        }
    }
}

/// Where the log for the mount point `dir` may be, with the best place first.
fn paths(dir: &Path) -> impl Iterator<Item = PathBuf> {
    let temporary = env::temp_dir().join(format!("flitfs-mounts-{}", geteuid().as_raw()));
    let dirs = [
        flitfs_runtime::state_dir().map(|state| state.join("mounts")),
        Some(temporary),
    ];
    let name = file_name(dir);
    dirs.into_iter().flatten().map(move |dir| dir.join(&name))
}

/// Such as `node7-home-ann-data.log`. Machines may share a home directory.
fn file_name(dir: &Path) -> String {
    let dir = dir.as_os_str().as_bytes();
    let dir = &dir[dir.len().saturating_sub(DIR_BYTES_MAX)..];
    let name = [rustix::system::uname().nodename().to_bytes(), dir].concat();
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._".contains(c);
    String::from_utf8_lossy(&name).replace(|c| !is_plain(c), "-") + ".log"
}

fn create(path: &Path) -> io::Result<File> {
    let dir = path.parent().expect("the path ends in a name");
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    // In a temporary directory, another user may have been first.
    let metadata = dir.symlink_metadata()?;
    if !metadata.is_dir() || metadata.uid() != geteuid().as_raw() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let mut options = File::options();
    options.read(true).append(true).create(true).mode(0o600);
    let file = options.open(path)?;
    // Not every file system has locks.
    _ = file.try_lock_shared();
    Ok(file)
}

/// Drops the older part of a log that has grown too long.
fn trim(mut file: &File) -> io::Result<()> {
    let len = file.metadata()?.len();
    if len > BYTES_MAX {
        let mut tail = vec![0; KEPT_BYTES];
        file.read_exact_at(&mut tail, len - KEPT_BYTES as u64)?;
        file.set_len(0)?;
        let whole_lines = tail.splitn(2, |&byte| byte == b'\n').last();
        file.write_all(whole_lines.unwrap_or_default())?;
    }
    Ok(())
}

const BYTES_MAX: u64 = 8 << 20;
const KEPT_BYTES: usize = 1 << 20;
const TRIM_INTERVAL: Duration = Duration::from_secs(60);
/// With a host name of 64 bytes, this fits the 255 of a file name.
const DIR_BYTES_MAX: usize = 180;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_log_keeps_its_last_lines() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("log");
        let mut file = create(&path).unwrap();
        file.set_len(BYTES_MAX).unwrap();
        file.write_all(b"old\nnew\n").unwrap();
        trim(&file).unwrap();
        assert_eq!(fs::read(path).unwrap(), b"new\n");
    }
}
