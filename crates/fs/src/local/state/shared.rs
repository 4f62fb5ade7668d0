//! The state of a server that has several exports.

use std::io;
use std::path::{Path, PathBuf};

use super::files::PrivateDir;
use super::{ClientRecords, StateDir, StateError, is_same_directory, location};
use crate::FileId;
use crate::digest::digest;

/// A state directory with a subdirectory for each export. One server uses it at a time.
pub struct SharedState {
    directory: PrivateDir,
    key: [u8; 16],
    key_is_new: bool,
}

impl SharedState {
    /// Finds or makes the state, in `explicit` if that is given.
    pub fn open(explicit: Option<&Path>) -> Result<Self, StateError> {
        let at_home = || Some(location::home()?.join(NAME_AT_HOME));
        let path = explicit.map(Path::to_owned).or_else(at_home);
        let path = path.ok_or_else(|| StateError::Unusable {
            path: NAME_AT_HOME.into(),
            error: io::Error::other("this user has no home directory"),
        })?;
        let (mut directory, key, key_is_new) = PrivateDir::open(&path)?;
        directory.claim_undo().map_err(|error| match error {
            StateError::Locked { path } => StateError::InUse { path },
            error => error,
        })?;
        Ok(Self {
            directory,
            key,
            key_is_new,
        })
    }

    /// The secret for the handles that belong to no export.
    pub fn key(&self) -> [u8; 16] {
        self.key
    }

    /// Whether the key was made just now, so that no earlier handle is valid. Tell the user.
    pub fn key_is_new(&self) -> bool {
        self.key_is_new
    }

    /// Where the state is.
    pub fn path(&self) -> &Path {
        &self.directory.path
    }

    /// The record of the clients that may reclaim their locks after a restart. Call it once.
    pub fn client_records(&self) -> Result<ClientRecords, StateError> {
        ClientRecords::open(self.path(), &FileId::from(0), true)
    }

    /// Finds or makes the state of the directory that is now at the canonical path `export`.
    ///
    /// Each pair of a path and a directory has a key of its own, so a handle says which of two
    /// exports it is for even if both show the same files.
    pub fn of_export(&self, export: &Path) -> Result<StateDir, StateError> {
        let homes: Vec<PathBuf> = location::home()
            .into_iter()
            .chain([self.path().to_owned()])
            .collect();
        let is_home = |dir| homes.iter().any(|home| is_same_directory(home, dir));
        if export.ancestors().any(is_home) {
            return Err(StateError::IsExport);
        }
        let root = location::pin_export(export)?;
        let path = self.path().join(name_of(&root.id, export));
        // A reload may make any export writable.
        let mut state = StateDir::open_with_home(export, Some(&path), true, None)?;
        state.homes = homes.into_iter().filter(|home| home.exists()).collect();
        let link = self.path().join(format!("fsid-{:016x}", root.fsid()));
        state.is_clone = !location::origin_of(&root, export)?.claim(&link);
        Ok(state)
    }
}

fn name_of(root: &FileId, export: &Path) -> String {
    let name = digest(&[root.as_bytes(), export.as_os_str().as_encoded_bytes()]);
    format!("export-{name:032x}")
}

const NAME_AT_HOME: &str = "exports";

#[cfg(test)]
mod tests {
    use super::*;

    /// Under another name, an export would get a new key, and all its handles would go stale.
    #[test]
    fn an_exports_state_keeps_the_name_that_users_have_on_disk() {
        let name = name_of(&FileId::from(2), Path::new("/srv/data"));
        assert_eq!(
            Path::new(NAME_AT_HOME).join(name),
            Path::new("exports/export-928d435165a548b57bdd342574324c03")
        );
    }
}
