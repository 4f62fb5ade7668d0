//! The locks, format and key of a state directory.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::StateError;
use crate::digest::digest64;
use crate::local::fd;

pub(super) struct PrivateDir {
    pub(super) path: PathBuf,
    file: File,
    /// Whether `file` holds the directory's lock, which gives the right to the index.
    pub(super) is_first: bool,
    /// The undo file of a writing server. Its lock keeps other writing servers out.
    pub(super) undo: Option<File>,
}

/// A directory, its key, and whether the key is new.
pub(super) type KeyedDir = (PrivateDir, [u8; 16], bool);

impl PrivateDir {
    /// Opens a state directory, making the directory, its format file and its key if they are
    /// missing.
    pub(super) fn open(path: &Path) -> Result<KeyedDir, StateError> {
        let unusable = |error| StateError::Unusable {
            path: path.to_owned(),
            error,
        };
        let mut directory = Self::make(path).map_err(unusable)?;
        directory.lock_or_await_key()?;
        let path = directory.path.clone();
        let stored = directory.read(KEY).map_err(unusable)?;
        let key = stored.as_deref().and_then(without_checksum);
        match directory.read(FORMAT).map_err(unusable)? {
            Some(format) if format == FORMAT_1 => {}
            Some(_) => return Err(StateError::UnknownFormat { path }),
            None => {
                let mut files = [KEY, INDEX, UNDO].into_iter();
                if let Some(name) = files.find(|name| key.is_none() && directory.has(name)) {
                    let path = path.join(name);
                    return Err(StateError::ForeignFile { path });
                }
                directory.write(FORMAT, FORMAT_1).map_err(unusable)?;
            }
        }
        match (key, stored) {
            (Some(key), _) => Ok((directory, key, false)),
            (None, Some(_)) => Err(StateError::DamagedKey {
                path: path.join(KEY),
            }),
            (None, None) => {
                let key = random_key();
                let stored = with_checksum(&key);
                directory.write(KEY, &stored).map_err(unusable)?;
                Ok((directory, key, true))
            }
        }
    }

    /// Makes and locks a directory that has no key. `None` if another server has it.
    pub(super) fn open_alone(path: &Path) -> Result<Option<Self>, StateError> {
        let directory = Self::make(path).map_err(|error| StateError::Unusable {
            path: path.to_owned(),
            error,
        })?;
        Ok(directory.try_lock(&directory.file)?.then_some(directory))
    }

    /// Makes this the one writing server. A server that cannot open the undo file needs no lock, as
    /// it will override no mode.
    pub(super) fn claim_undo(&mut self) -> Result<(), StateError> {
        self.undo = self.open_scratch(UNDO);
        match &self.undo {
            Some(undo) if !self.try_lock(undo)? => Err(self.locked()),
            _ => Ok(()),
        }
    }

    /// Takes the directory's lock, or waits until the server that holds it has made the key.
    fn lock_or_await_key(&mut self) -> Result<(), StateError> {
        let start = Instant::now();
        while start.elapsed() < KEY_WAIT_MAX {
            self.is_first = self.try_lock(&self.file)?;
            if self.is_first || self.has(KEY) {
                return Ok(());
            }
            std::thread::sleep(KEY_POLL_INTERVAL);
        }
        Err(self.locked())
    }

    fn try_lock(&self, file: &File) -> Result<bool, StateError> {
        match file.try_lock() {
            Ok(()) => Ok(true),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(StateError::Unusable {
                path: self.path.clone(),
                error,
            }),
        }
    }

    fn locked(&self) -> StateError {
        let path = self.path.clone();
        StateError::Locked { path }
    }

    fn make(path: &Path) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        let missing = path.ancestors().take_while(|it| !it.exists()).count();
        let mut builder = DirBuilder::new();
        builder.recursive(true).mode(0o700).create(&path)?;
        for parent in path.ancestors().skip(1).take(missing) {
            File::open(parent)?.sync_all()?;
        }
        let file = File::open(&path)?;
        // Restrict only an empty directory: one with other contents is the user's, and the state's
        // files are private anyway.
        if fs::read_dir(&path)?.next().is_none() {
            _ = file.set_permissions(Permissions::from_mode(0o700));
        }
        Ok(Self {
            path,
            file,
            is_first: false,
            undo: None,
        })
    }

    pub(super) fn pin(&self, name: &str) -> io::Result<OwnedFd> {
        Ok(fd::pin(&self.file, name.as_bytes())?)
    }

    /// Opens or makes a file that the server can do without.
    pub(super) fn open_scratch(&self, name: &str) -> Option<File> {
        let opened = self.open_file(name, OFlags::RDWR | OFlags::CREATE);
        let warn = |error: &_| tracing::warn!("cannot open {:?}: {error}", self.path.join(name));
        opened.inspect_err(warn).ok()
    }

    fn open_file(&self, name: &str, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.file, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    fn has(&self, name: &str) -> bool {
        self.pin(name).is_ok()
    }

    pub(super) fn names(&self) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(fd::proc_path(&self.file))?;
        let names = entries.map(|entry| Ok(entry?.file_name().into_string().ok()));
        names.filter_map(Result::transpose).collect()
    }

    pub(super) fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        match self.open_file(name, OFlags::RDONLY) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            file => file?.take(FILE_BYTES_MAX).read_to_end(&mut bytes)?,
        };
        Ok(Some(bytes))
    }

    /// Replaces a file atomically: after a crash it is whole or absent.
    pub(super) fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let draft = format!("{name}.new");
        let mut file = self.open_file(&draft, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        rustix::fs::renameat(&self.file, draft, &self.file, name)?;
        self.file.sync_all()
    }

    /// Writes a file that only ever has these contents, so that concurrent writers need no lock.
    pub(super) fn write_in_place(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let mut file = self.open_file(name, OFlags::WRONLY | OFlags::CREATE)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        self.file.sync_all()
    }

    pub(super) fn remove(&self, name: &str) -> io::Result<()> {
        match rustix::fs::unlinkat(&self.file, name, AtFlags::empty()) {
            Ok(()) | Err(Errno::NOENT) => self.file.sync_all(),
            Err(errno) => Err(errno.into()),
        }
    }
}

impl Drop for PrivateDir {
    fn drop(&mut self) {
        // Closing is not enough while a child between `fork` and `exec` shares the descriptor.
        for file in self.undo.iter().chain([&self.file]) {
            _ = file.unlock();
        }
    }
}

pub(super) fn random_key() -> [u8; 16] {
    let mut key = [0; 16];
    getrandom::fill(&mut key).expect("the kernel has random numbers");
    key
}

pub(super) fn with_checksum(key: &[u8; 16]) -> Vec<u8> {
    [key.as_slice(), &digest64(&[key]).to_be_bytes()].concat()
}

pub(super) fn without_checksum(stored: &[u8]) -> Option<[u8; 16]> {
    let key = stored.first_chunk()?;
    (with_checksum(key) == stored).then_some(*key)
}

pub(super) const KEY: &str = "key";
pub(super) const INDEX: &str = "index";
const UNDO: &str = "undo";
const FORMAT: &str = "format";
const FORMAT_1: &[u8] = b"flitfs state 1\n";
const FILE_BYTES_MAX: u64 = 4096;
const KEY_WAIT_MAX: Duration = Duration::from_secs(30);
const KEY_POLL_INTERVAL: Duration = Duration::from_millis(20);
