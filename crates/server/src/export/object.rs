//! Files, as the front ends know them.

use flitfs_fs::{self as fs, Access, Attributes, Error, FileType, Result};

use super::Node;
use super::handle::ExportTag;

/// Names a file as it is reached through one export. Through another export, the same file has
/// another id.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct FileId {
    pub(super) export: ExportTag,
    pub(super) file: fs::FileId,
}

impl FileId {
    pub(crate) fn export(&self) -> ExportTag {
        self.export
    }

    /// The back end's id of the file, which is the same through every export of it.
    pub(crate) fn in_back_end(&self) -> fs::FileId {
        self.file
    }
}

/// A file that was looked up or created, and is not yet resolved.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub(crate) id: FileId,
    pub(crate) attributes: Attributes,
}

/// A file that has been resolved for one call, so that the call can act on it.
pub(crate) struct Object {
    pub(crate) id: FileId,
    /// The attributes at the time that the file was resolved.
    pub(crate) attributes: Attributes,
    pub(super) kind: ObjectKind,
    /// The access that the caller's open grants, even if the mode has changed since.
    pub(super) opened: Access,
}

/// Where an object comes from. All kinds but `Real` are *synthetic* directories.
pub(super) enum ObjectKind {
    /// A file of a back end.
    Real {
        node: Node,
        /// The position of the export whose back end has the node.
        export: usize,
        /// The position of the export whose options say what is allowed: `export` itself, or an
        /// export that is mounted inside it.
        governing_export: usize,
    },
    /// A directory of the pseudo file system, with its number in the export tree.
    Pseudo(u64),
    /// An empty directory in place of a mount that is not exported.
    Covered { parent: FileId },
}

impl Object {
    pub(crate) fn entry(&self) -> Entry {
        Entry {
            id: self.id,
            attributes: self.attributes,
        }
    }

    pub(crate) fn ensure_directory(&self) -> Result<()> {
        match self.attributes.file_type {
            FileType::Directory => Ok(()),
            _ => Err(Error::NotDirectory),
        }
    }

    pub(super) fn ensure_regular(&self) -> Result<()> {
        match self.attributes.file_type {
            FileType::Regular => Ok(()),
            FileType::Directory => Err(Error::IsDirectory),
            _ => Err(Error::Invalid),
        }
    }

    /// Whether this is a file of a back end, and not a synthetic directory.
    pub(crate) fn is_real(&self) -> bool {
        matches!(self.kind, ObjectKind::Real { .. })
    }
}
