//! What a server keeps between runs. `docs/reference/stored-formats.md` says where and how.

mod clients;
mod files;
mod location;
mod origin;
mod running;
mod shared;

use std::ffi::OsString;
use std::fs::{DirBuilder, File};
use std::io;
use std::io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::CWD;

pub use self::clients::ClientRecords;
use self::files::PrivateDir;
pub(super) use self::location::EXPORT_STATE_NAME;
pub use self::shared::SharedState;
use crate::local::fd;

/// The state directory of one export. Servers may share it, as long as only one of them writes.
pub struct StateDir {
    /// `None` if there was nowhere to write.
    directory: Option<PrivateDir>,
    /// The directories that hold the states of other exports.
    homes: Vec<PathBuf>,
    export: PathBuf,
    writable: bool,
    key: [u8; 16],
    key_is_new: bool,
    is_clone: bool,
}

impl StateDir {
    /// Finds or makes the state of the directory `export`, in `explicit` if that is given.
    ///
    /// `writable` says whether clients may change the export. If not, nothing is ever made or
    /// changed in it; and if there is then nowhere to write, the state is kept in memory.
    pub fn open(
        export: &Path,
        explicit: Option<&Path>,
        writable: bool,
    ) -> Result<Self, StateError> {
        Self::open_with_home(export, explicit, writable, location::home())
    }

    fn open_with_home(
        export: &Path,
        explicit: Option<&Path>,
        writable: bool,
        home: Option<PathBuf>,
    ) -> Result<Self, StateError> {
        let mut opened = match explicit {
            Some(path) if is_same_directory(path, export) => return Err(StateError::IsExport),
            Some(path) => Some(PrivateDir::open(path)?),
            None => location::choose(export, home.as_deref(), writable)?,
        };
        if writable && let Some((directory, ..)) = &mut opened {
            directory.claim_undo()?;
        }
        let (directory, key, key_is_new) = match opened {
            Some((directory, key, is_new)) => (Some(directory), key, is_new),
            None => (None, files::random_key(), true),
        };
        Ok(Self {
            directory,
            homes: Vec::from_iter(home.filter(|home| home.exists())),
            export: export.to_owned(),
            writable,
            key,
            key_is_new,
            is_clone: false,
        })
    }

    /// The secret that file handles are signed with.
    pub fn key(&self) -> [u8; 16] {
        self.key
    }

    /// Whether the key was made just now, so that no earlier handle is valid. Tell the user.
    pub fn key_is_new(&self) -> bool {
        self.key_is_new
    }

    /// Where the state is; `None` if it is in memory, so that handles die with the process.
    pub fn path(&self) -> Option<&Path> {
        Some(&self.directory.as_ref()?.path)
    }

    /// This server's record of the clients that may reclaim their locks after a restart.
    ///
    /// `None` if there is nowhere to write. Call it once: every call takes
    /// a set of records that is not in use.
    pub fn client_records(&self) -> Result<Option<ClientRecords>, StateError> {
        let Some(path) = self.path() else {
            return Ok(None);
        };
        let root = location::pin_export(&self.export)?.id;
        match ClientRecords::open(path, &root, self.writable) {
            // A directory that can only be read still gives its key.
            Err(StateError::Unusable { path, error }) => {
                tracing::warn!("clients will lose their locks at a restart: {path:?}: {error}");
                Ok(None)
            }
            records => records.map(Some),
        }
    }

    /// Whether another export of the server has the UUID of this one's file system.
    pub(super) fn is_clone(&self) -> bool {
        self.is_clone
    }

    /// The index's file, unless an earlier server is using it.
    pub(super) fn index(&self) -> Option<File> {
        let directory = self.directory.as_ref().filter(|it| it.is_first)?;
        directory.open_scratch(files::INDEX)
    }

    /// The undo file, unless the server is read-only.
    pub(super) fn undo(&self) -> io::Result<Option<File>> {
        let undo = self.directory.as_ref().and_then(|it| it.undo.as_ref());
        undo.map(File::try_clone).transpose()
    }

    /// Pins what clients must never reach: this state, its key, those of other exports, and the
    /// directory with the serving user's own key.
    pub(super) fn secrets(&self) -> io::Result<Vec<OwnedFd>> {
        let mut secrets = Vec::new();
        if let Some(directory) = &self.directory {
            secrets.push(directory.pin(".")?);
            secrets.push(directory.pin(files::KEY)?);
        }
        secrets.extend(self.homes.iter().filter_map(|home| pin(&home.join("."))));
        if let Some(keys) = self.key_directory()? {
            // The key may be a symlink into a tree of dotfiles.
            let real = |name| keys.join(name).canonicalize().ok();
            secrets.extend(
                [".", "key"]
                    .into_iter()
                    .filter_map(|name| pin(&real(name)?)),
            );
        }
        Ok(secrets)
    }

    /// Pins the directory that holds the serving user's key directory, and returns that one's name.
    pub(super) fn key_directory_entry(&self) -> Option<(OwnedFd, OsString)> {
        let keys = flitfs_runtime::config_dir()?;
        Some((pin(&keys.parent()?.join("."))?, keys.file_name()?.into()))
    }

    /// The directory with the serving user's key. If it would lie in the export, it is made now.
    /// Otherwise a key that is made later could be read, or a client could plant one.
    fn key_directory(&self) -> io::Result<Option<PathBuf>> {
        let Some(path) = flitfs_runtime::config_dir() else {
            return Ok(None);
        };
        let existing = path.ancestors().find_map(|it| it.canonicalize().ok());
        let is_in_export = |existing: PathBuf| {
            existing
                .ancestors()
                .any(|it| is_same_directory(it, &self.export))
        };
        if !path.exists() && existing.is_some_and(is_in_export) {
            match DirBuilder::new().recursive(true).mode(0o700).create(&path) {
                // The user can make no key there either.
                Err(error) if matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem) => {}
                made => made.map_err(|error| io::Error::other(format!("{path:?}: {error}")))?,
            }
        }
        Ok(Some(path).filter(|path| path.exists()))
    }

    /// Pins the directories and symlinks on the paths by which the next start will find the
    /// secrets.
    pub(super) fn paths_to_secrets(&self) -> Vec<OwnedFd> {
        let mut paths = self.homes.clone();
        paths.extend(self.path().map(Path::to_owned));
        let keys = flitfs_runtime::config_dir().filter(|keys| keys.exists());
        paths.extend(keys.map(|keys| keys.join("key")));
        let mut pinned = Vec::new();
        let mut links_left = SYMLINKS_MAX;
        while let Some(path) = paths.pop() {
            for step in path.ancestors() {
                pinned.extend(pin(step));
                if let (Ok(target), Some(parent), 1..) =
                    (step.read_link(), step.parent(), links_left)
                {
                    links_left -= 1;
                    paths.push(parent.join(target));
                }
            }
        }
        pinned
    }
}

fn is_same_directory(a: &Path, b: &Path) -> bool {
    let numbers = |path: &Path| path.metadata().map(|it| (it.dev(), it.ino())).ok();
    numbers(a).is_some_and(|a| Some(a) == numbers(b))
}

fn pin(path: &Path) -> Option<OwnedFd> {
    fd::pin(CWD, path.as_os_str().as_encoded_bytes()).ok()
}

/// Why a state directory cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StateError {
    /// The export itself is missing or out of reach.
    #[error("cannot open {path:?}: {error}")]
    Export {
        /// The export.
        path: PathBuf,
        /// What went wrong.
        error: io::Error,
    },
    /// The directory or a file in it cannot be made or read.
    #[error("cannot use the state directory {path:?}: {error}")]
    Unusable {
        /// The state directory.
        path: PathBuf,
        /// What went wrong.
        error: io::Error,
    },
    /// The export was named as its own state directory.
    #[error("the state directory cannot be the export itself")]
    IsExport,
    /// The directory is not a state directory yet, and making it one would overwrite a file in it.
    #[error("flitfs would overwrite {path:?}")]
    ForeignFile {
        /// The file that would be overwritten.
        path: PathBuf,
    },
    /// Another writing server is using the directory.
    #[error("another flitfs server that allows writes is using the state directory {path:?}")]
    Locked {
        /// The state directory.
        path: PathBuf,
    },
    /// Another server is using a [`SharedState`].
    #[error("another flitfs server is using the state directory {path:?}")]
    InUse {
        /// The state directory.
        path: PathBuf,
    },
    /// A later version of flitfs wrote the directory.
    #[error(
        "the state directory {path:?} is in a format that this version of flitfs does not know"
    )]
    UnknownFormat {
        /// The state directory.
        path: PathBuf,
    },
    /// The key does not match its checksum.
    #[error(
        "the key {path:?} is damaged, and every file handle that clients hold is signed with it; restore it from a backup, or delete it to get a new one, after which every client must mount again"
    )]
    DamagedKey {
        /// The key's file.
        path: PathBuf,
    },
}

/// As many as Linux follows in one path.
const SYMLINKS_MAX: u32 = 40;

#[cfg(test)]
mod tests;
