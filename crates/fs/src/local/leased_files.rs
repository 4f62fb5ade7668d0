//! The open file descriptions that hold a [lease for a file's locks](super::lock_leases).
//!
//! Opening such a file again would break the lease, so all I/O on it shares that description.

use std::collections::HashMap;

use parking_lot::Mutex;
use rustix::fs::OFlags;

use super::inode::OpenDescription;
use crate::FileId;

#[derive(Default)]
pub(super) struct LeasedFiles(Mutex<HashMap<FileId, OpenDescription>>);

impl LeasedFiles {
    pub(super) fn get(&self, id: &FileId) -> Option<OpenDescription> {
        self.0.lock().get(id).cloned()
    }

    /// The description to use in place of opening the file for `access`, if there is one.
    pub(super) fn allowing(&self, id: &FileId, access: OFlags) -> Option<OpenDescription> {
        self.get(id).filter(|opened| opened.allows(access))
    }

    pub(super) fn insert(&self, id: FileId, opened: OpenDescription) {
        self.0.lock().insert(id, opened);
    }

    pub(super) fn remove(&self, id: &FileId) {
        self.0.lock().remove(id);
    }
}
