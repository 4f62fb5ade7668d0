//! A user's key, and the keys of the servers that they know.
//!
//! Many machines may share the directory, and start at the same moment. So no file is ever changed
//! in place and no lock is taken: each file is written whole under another name first, and each
//! server has a file of its own.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{self, Path, PathBuf};

use tempfile::NamedTempFile;

use crate::error::FileError;
use crate::key::{PrivateKey, PublicKey, generate_pem};

/// The directory with a user's `key` and their `known_servers`. It is made when first written to.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct KeyDirectory(PathBuf);

impl KeyDirectory {
    /// The directory at `path`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self(path::absolute(&path).unwrap_or(path))
    }

    /// `$XDG_CONFIG_HOME/flitfs`, or else `~/.config/flitfs`. `None` if the user has no home.
    pub fn of_user() -> Option<Self> {
        flitfs_runtime::config_dir().map(Self)
    }

    /// Where the directory is.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The user's key, which is made if there is none yet.
    pub fn key(&self) -> Result<PrivateKey, FileError> {
        let path = self.0.join("key");
        let pem = match read_private(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                create_key(&path).and_then(|()| read_private(&path))
            }
            pem => pem,
        };
        PrivateKey::from_pem(&pem.map_err(FileError::at(&path))?).ok_or_else(|| {
            FileError::invalid(
                &path,
                "not an Ed25519 private key in PEM form, without a password",
            )
        })
    }

    /// The key that the server at `host` and `port` is known to have.
    ///
    /// Another user's closed directory holds none of this user's servers. Any other failure to read
    /// is an error, since the server might be there.
    pub fn known_server(&self, host: &str, port: u16) -> Result<Option<PublicKey>, FileError> {
        use ErrorKind::{NotADirectory, NotFound, PermissionDenied};

        let path = self.known_server_path(host, port);
        let text = match fs::read_to_string(&path) {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => return Ok(None),
            Err(error) if error.kind() == PermissionDenied && is_closed_by_other_user(&path) => {
                return Ok(None);
            }
            text => text.map_err(FileError::at(&path))?,
        };
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        match *Vec::from_iter(lines.filter(|line| !line.is_empty() && !line.starts_with('#'))) {
            [key] => key
                .parse()
                .map(Some)
                .map_err(|why| FileError::invalid(&path, why)),
            _ => Err(FileError::invalid(&path, "it must hold exactly one key")),
        }
    }

    /// Records that the server at `host` and `port` has `key`, in place of any other.
    pub fn remember_server(&self, host: &str, port: u16, key: PublicKey) -> Result<(), FileError> {
        let path = self.known_server_path(host, port);
        let remember = || {
            write_beside(&path, &format!("{key}\n"))?.persist(&path)?;
            sync_parent(&path)
        };
        remember().map_err(FileError::at(&path))
    }

    /// The file that holds a server's key. Removing it forgets the server.
    pub fn known_server_path(&self, host: &str, port: u16) -> PathBuf {
        // These are two spellings of one name, and no host's name has a slash.
        let host = host
            .trim_end_matches('.')
            .to_lowercase()
            .replace('/', "%2f");
        self.0.join("known_servers").join(format!("{host}:{port}"))
    }
}

/// Whether the last directory that can be reached on the way to `path` belongs to somebody else.
fn is_closed_by_other_user(path: &Path) -> bool {
    let reached = path.ancestors().find_map(|it| it.metadata().ok());
    reached.is_some_and(|it| it.is_dir() && it.uid() != rustix::process::geteuid().as_raw())
}

fn read_private(path: &Path) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let mode = file.metadata()?.mode() & 0o777;
    if mode & 0o077 != 0 {
        let why = format!("its mode, {mode:04o}, opens the key to other users; it must be 0600");
        return Err(io::Error::new(ErrorKind::PermissionDenied, why));
    }
    let mut pem = Vec::new();
    file.take(KEY_BYTES_MAX).read_to_end(&mut pem)?;
    Ok(pem)
}

fn create_key(path: &Path) -> io::Result<()> {
    match write_beside(path, &generate_pem()?)?.persist_noclobber(path) {
        // Another process was first, and its key counts.
        Err(failure) if failure.error.kind() == ErrorKind::AlreadyExists => Ok(()),
        Err(failure) => Err(failure.error),
        Ok(_) => sync_parent(path),
    }
}

/// Writes `text` to disk, in a new file of mode 0600 in the directory of `path`.
fn write_beside(path: &Path, text: &str) -> io::Result<NamedTempFile> {
    let directory = parent(path);
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(directory)?;
    let mut file = NamedTempFile::new_in(directory)?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    Ok(file)
}

fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(parent(path))?.sync_all()
}

fn parent(path: &Path) -> &Path {
    path.parent().expect("the file is in the key directory")
}

const KEY_BYTES_MAX: u64 = 64 * 1024;
