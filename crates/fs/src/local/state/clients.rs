//! Which clients may reclaim their locks after a restart (RFC 8881 §8.4.3).
//!
//! Each server has a directory of its own, with a file for each record. A file's name is the hash
//! of its record, so a file that a crash cut short is recognised, and no file is ever rewritten.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::StateError;
use super::files::{self, PrivateDir};
use super::location::name_at_home;
use super::running::RunningLock;
use crate::FileId;
use crate::digest::digest;

/// A set of byte strings on stable storage, and the identity of the server that keeps them.
///
/// No other server uses the same set while this lives.
pub struct ClientRecords {
    directory: PrivateDir,
    server_id: [u8; 16],
    _running: Option<RunningLock>,
}

impl ClientRecords {
    /// The length of the longest record.
    pub const RECORD_BYTES_MAX: usize = 2048;

    /// Takes the first set of the export `root` that is free. Set 0 is for the one writing server,
    /// so that it finds its clients in whatever order the servers start.
    ///
    /// If the last server ran alone, the next one to start inherits its set, whether it writes or
    /// not.
    pub(super) fn open(state: &Path, root: &FileId, writable: bool) -> Result<Self, StateError> {
        let prefix = format!("clients-{}", name_at_home(root));
        let set = |number: u32| state.join(format!("{prefix}-{number}"));
        let first = u32::from(!writable);
        let other = u32::from(writable);
        let inherit = |predecessor| {
            if predecessor == other {
                move_set(&set(other), &set(first))?;
            }
            Ok(())
        };
        let path = state.join(format!("{prefix}-last"));
        let warn = |error: &_| tracing::warn!("cannot update {path:?}: {error}");
        let running = RunningLock::join(&path, first, inherit)
            .inspect_err(warn)
            .ok();
        for number in first..SETS_MAX {
            if let Some(directory) = PrivateDir::open_alone(&set(number))? {
                return Ok(Self {
                    server_id: identify(&directory)?,
                    directory,
                    _running: running,
                });
            }
        }
        Err(StateError::Unusable {
            path: state.to_owned(),
            error: io::Error::other("too many servers are using it"),
        })
    }

    /// Random bytes that tell this server from every other, and are the same after a restart.
    pub fn server_id(&self) -> [u8; 16] {
        self.server_id
    }

    /// Returns a new NSM state number, which is odd, and greater than the last that this returned.
    ///
    /// A client ignores a restart whose number it has seen before. So the number also keeps up with
    /// the clock, in case the file is lost.
    pub fn advance_nsm_state(&self) -> io::Result<i32> {
        let stored = self.directory.read(NSM)?.unwrap_or_default();
        let last = stored
            .strip_prefix(NSM_FORMAT_1)
            .and_then(<[u8]>::first_chunk);
        let last = last.map_or(0, |&bytes| i32::from_be_bytes(bytes));
        let age = (SystemTime::UNIX_EPOCH + NSM_EPOCH).elapsed();
        let by_clock = i32::try_from(age.unwrap_or_default().as_secs()).unwrap_or(0);
        let state = by_clock.max(last.wrapping_add(2)) | 1;
        let stored = [NSM_FORMAT_1, &state.to_be_bytes()].concat();
        self.directory.write(NSM, &stored)?;
        Ok(state)
    }

    /// Every record, in no order.
    pub fn load(&self) -> io::Result<Vec<Vec<u8>>> {
        let mut records = Vec::new();
        for name in self.directory.names()? {
            if name == SERVER || name == NSM {
                continue;
            }
            match self.directory.read(&name)? {
                Some(record) if name_of(&record) == name => records.push(record),
                _ => self.directory.remove(&name)?,
            }
        }
        Ok(records)
    }

    /// Adds `record`, if it is not there yet.
    pub fn insert(&self, record: &[u8]) -> io::Result<()> {
        if record.len() > Self::RECORD_BYTES_MAX {
            return Err(ErrorKind::InvalidInput.into());
        }
        self.directory.write_in_place(&name_of(record), record)
    }

    /// Removes `record`, if it is there.
    pub fn remove(&self, record: &[u8]) -> io::Result<()> {
        self.directory.remove(&name_of(record))
    }
}

/// Renames the set `from` to `to`. The old `to` is obsolete: another server has served its clients
/// since.
fn move_set(from: &Path, to: &Path) -> io::Result<()> {
    if !from.exists() {
        return Ok(());
    }
    // Servers of earlier versions lock their set and nothing else.
    let lock = |path| PrivateDir::open_alone(path).map_err(io::Error::other);
    if let (Some(_from), Some(_to)) = (lock(from)?, lock(to)?) {
        fs::remove_dir_all(to)?;
        fs::rename(from, to)?;
        File::open(to.join(".."))?.sync_all()?;
    }
    Ok(())
}

/// Reads the server's id. If it is missing or damaged, this drops the records and makes a new id,
/// which tells clients not to reclaim.
fn identify(directory: &PrivateDir) -> Result<[u8; 16], StateError> {
    let path = directory.path.clone();
    let unusable = |error| StateError::Unusable {
        path: path.clone(),
        error,
    };
    let stored = directory.read(SERVER).map_err(unusable)?;
    let stored = stored.unwrap_or_default();
    match stored.strip_prefix(FORMAT_1).map(files::without_checksum) {
        Some(Some(id)) => return Ok(id),
        None if stored.starts_with(FORMAT_ANY) => return Err(StateError::UnknownFormat { path }),
        _ => {}
    }
    for name in directory.names().map_err(unusable)? {
        directory.remove(&name).map_err(unusable)?;
    }
    let id = files::random_key();
    let stored = [FORMAT_1, &files::with_checksum(&id)].concat();
    directory.write(SERVER, &stored).map_err(unusable)?;
    Ok(id)
}

fn name_of(record: &[u8]) -> String {
    format!("{:032x}", digest(&[record]))
}

const SERVER: &str = "server";
const FORMAT_1: &[u8] = b"flitfs clients 1\n";
const FORMAT_ANY: &[u8] = b"flitfs clients ";
const NSM: &str = "nsm";
const NSM_FORMAT_1: &[u8] = b"flitfs nsm 1\n";
/// The start of 2025. The seconds since then fit in a state number until 2093.
const NSM_EPOCH: Duration = Duration::from_secs(1_735_689_600);
const SETS_MAX: u32 = 1024;
