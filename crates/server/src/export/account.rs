//! Groups calls into accounts. The calls of one account share memory, credits and slots, and are
//! told to retry together when their volume stalls.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::ExportTable;
use super::handle::{self, ExportTag};

/// The account of the calls on one volume of one export.
#[derive(Clone, Copy)]
pub(crate) struct Account {
    pub(crate) export: ExportTag,
    /// See [`Backend::bucket`](super::Backend::bucket).
    bucket: u8,
}

impl Account {
    /// The account of the file that `handle` names.
    ///
    /// Each account gets a share of the memory, so a client must not be able to invent accounts. A
    /// handle that fails its MAC check is therefore charged to the volume of the top directory.
    pub(crate) fn of(handle: &[u8], table: &ExportTable) -> Self {
        let export = handle::tag_of(handle);
        let file = table.position(export).zip(handle::id_of(handle));
        let bucket = file
            .map(|(position, id)| table.exports[position].instance.fs.bucket(&&id))
            .filter(|&bucket| bucket != 0 && table.signer(export).verify(handle).is_ok())
            .unwrap_or(0);
        Self { export, bucket }
    }

    /// The account of the top volume of the innermost export that `path` begins with.
    pub(crate) fn of_path(path: &[u8], table: &ExportTable) -> Option<Self> {
        let mut prefix = PathBuf::from("/");
        let below_root = Path::new(OsStr::from_bytes(path)).iter().map_while(|name| {
            prefix.push(name);
            table.tree.find(&prefix)
        });
        let nodes = table
            .tree
            .find(Path::new("/"))
            .into_iter()
            .chain(below_root);
        let position = nodes.filter_map(|node| node.export).last()?;
        Some(Self {
            export: table.exports[position].tag(),
            bucket: 0,
        })
    }

    /// Whether the volume has stopped finishing calls.
    pub(crate) fn is_stuck(self, table: &ExportTable) -> bool {
        let is_stuck = |position: usize| table.exports[position].instance.fs.is_stuck(self.bucket);
        table.position(self.export).is_some_and(is_stuck)
    }
}

impl From<Account> for u64 {
    fn from(account: Account) -> Self {
        Self::from(account.export) << 8 | Self::from(account.bucket)
    }
}

impl From<u64> for Account {
    fn from(number: u64) -> Self {
        let export = (number >> 8) as ExportTag;
        let bucket = number as u8;
        Self { export, bucket }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use flitfs_fs::{FileId, LocalFs, StateDir};

    use super::*;
    use crate::Server;

    #[test]
    fn a_forged_handle_is_charged_to_the_top_volume() {
        let [dir, state] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let state = StateDir::open(dir.path(), Some(state.path()), true).unwrap();
        let fs = LocalFs::open(dir.path(), state).unwrap();
        let table = Server::builder().table(Arc::new(fs)).unwrap();
        let instance = &table.exports[0].instance;
        let mut id = instance.fs.root().as_bytes().to_vec();
        // This byte is part of the volume.
        id[8] ^= 1;
        let handle = instance.signer.sign(&FileId::new(&id).unwrap());
        let mut handle = handle.as_bytes().to_vec();
        assert_ne!(Account::of(&handle, &table).bucket, 0);
        *handle.last_mut().unwrap() ^= 1;
        assert_eq!(Account::of(&handle, &table).bucket, 0);
    }
}
