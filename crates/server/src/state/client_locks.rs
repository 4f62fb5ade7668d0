//! A tally of one client's byte-range locks, which can be read without waiting for any file.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::export::FileId;

/// `locks` holds the locks themselves, and keeps this up to date.
#[derive(Default)]
pub(super) struct ClientLocks {
    /// How many ranges the client has locked, in all files.
    pub(super) ranges: AtomicUsize,
    /// How many of the client's lock owners have a lock on each file.
    files: Mutex<foldhash::HashMap<FileId, usize>>,
}

impl ClientLocks {
    pub(super) fn holds_any(&self) -> bool {
        self.ranges.load(Relaxed) > 0
    }

    pub(super) fn files(&self) -> Vec<FileId> {
        self.files.lock().keys().copied().collect()
    }

    pub(super) fn file_count(&self) -> usize {
        self.files.lock().len()
    }

    pub(super) fn add_owner(&self, file: FileId) {
        *self.files.lock().entry(file).or_default() += 1;
    }

    pub(super) fn remove_owner(&self, file: FileId) {
        let mut files = self.files.lock();
        let owners = files.get_mut(&file).expect("the owner was added");
        *owners -= 1;
        if *owners == 0 {
            files.remove(&file);
        }
    }
}
