//! What a copy tells its caller while it runs.

use std::path::PathBuf;

use crate::Metadata;

/// How far a copy has come. A dry run counts what it would do.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    /// The bytes written so far.
    pub bytes: u64,
    /// The bytes to be written of all files met so far. It grows as a tree is walked.
    pub bytes_found: u64,
    /// The files and symlinks that are complete.
    pub files: u64,
    /// The bytes that need no writing: those that a sync found in place, in whole and in partial
    /// files, and those of further hard links. [`Self::bytes`] and [`Self::bytes_found`] do not
    /// include them.
    pub bytes_kept: u64,
    /// The files and symlinks that a sync found in place. [`Self::files`] does not include them.
    pub files_kept: u64,
    /// The files, symlinks and directories that a sync has deleted.
    pub deleted: u64,
    /// The copies that an [archive](super::Transfer::archive) could not give their source's owner
    /// or group.
    pub owners_lost: u64,
    /// The bytes of the source that have been [counted](super::Transfer::count_ahead) so far.
    pub bytes_total: u64,
    /// The files and symlinks of the source that have been counted so far.
    pub files_total: u64,
    /// Whether all of the source has been counted.
    pub is_total_known: bool,
}

impl Progress {
    pub(super) fn add_kept(&mut self, file: &Metadata) {
        self.bytes_kept = self.bytes_kept.saturating_add(data_bytes(file));
        self.files_kept += 1;
    }

    /// Counts a file that a dry run would copy.
    pub(super) fn add_planned(&mut self, file: &Metadata) {
        self.bytes_found = self.bytes_found.saturating_add(data_bytes(file));
        self.bytes = self.bytes_found;
        self.files += 1;
    }

    pub(super) fn add_to_total(&mut self, file: &Metadata) {
        self.bytes_total = self.bytes_total.saturating_add(data_bytes(file));
        self.files_total += 1;
    }
}

pub(super) fn data_bytes(file: &Metadata) -> u64 {
    if file.is_file() { file.size } else { 0 }
}

/// A change to the destination, which a copy has made or a dry run would make.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Change {
    /// What happens to the file.
    pub kind: ChangeKind,
    /// Its path below the top directory of the copy, whose own path is empty.
    pub path: PathBuf,
    /// Whether it is a directory.
    pub is_dir: bool,
}

/// What happens to a file of the destination.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ChangeKind {
    /// It is made where there was none.
    Create,
    /// It is replaced.
    Update,
    /// It keeps its contents, and gets another mode, time, owner, ACL or extended attribute.
    Attributes,
    /// It is removed.
    Delete,
}
