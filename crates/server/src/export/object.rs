//! Files, as the front ends know them.

use flitfs_fs::{self as fs, Access, Attributes, Error, FileType, Result};

use super::Node;
use super::handle::ExportTag;

/// A file as it is reached through one export. Through another it has another id.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct FileId {
    pub(super) export: ExportTag,
    pub(super) file: fs::FileId,
}

impl FileId {
    pub(crate) fn export(&self) -> ExportTag {
        self.export
    }

    /// The part that is the same through every export of the file.
    pub(crate) fn in_back_end(&self) -> fs::FileId {
        self.file
    }
}

/// A file that was looked up or made.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub(crate) id: FileId,
    pub(crate) attributes: Attributes,
}

/// A resolved file.
pub(crate) struct Object {
    pub(crate) id: FileId,
    /// As they were when it was resolved.
    pub(crate) attributes: Attributes,
    pub(super) kind: ObjectKind,
    /// What an open allows, whatever the mode has become.
    pub(super) opened: Access,
}

pub(super) enum ObjectKind {
    Real {
        node: Node,
        /// The position in the table of the export that has the node.
        export: usize,
        /// That of the export whose rules it is under: the same, or one that is mounted inside.
        governing_export: usize,
    },
    /// A directory on the way to an export, by its number in the tree.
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

    /// Whether a back end has it, as opposed to a directory that the server makes up.
    pub(crate) fn is_real(&self) -> bool {
        matches!(self.kind, ObjectKind::Real { .. })
    }
}
