//! Listing a large directory again, in place of many lookups.
//!
//! A program such as tar lists a directory, and then takes longer over its files than their
//! attributes last. Each further file would cost a LOOKUP. So once the lookups in a directory have
//! cost about as much as listing it did, it is listed into the name cache.

use std::collections::HashMap;
use std::sync::Arc;

use fuser::INodeNo;
use futures_util::FutureExt;
use parking_lot::Mutex;

use super::{Caller, FileSystem};
use crate::Result;
use crate::moment::Moment;
use crate::names::{CachedName, NAMES_MAX};

/// The large directories that have lately been listed.
#[derive(Default)]
pub(super) struct ListedDirectories(Mutex<HashMap<INodeNo, ListedDirectory>>);

struct ListedDirectory {
    entries: usize,
    listed_at: Moment,
    lookups: usize,
}

impl ListedDirectories {
    pub(super) fn note_listing(&self, dir: INodeNo, entries: usize) {
        if !(ENTRIES_MIN..=NAMES_MAX).contains(&entries) {
            return;
        }
        let mut directories = self.0.lock();
        if directories.len() == DIRECTORIES_MAX {
            directories.clear();
        }
        let listed = ListedDirectory {
            entries,
            listed_at: Moment::now(),
            lookups: 0,
        };
        directories.insert(dir, listed);
    }

    /// Counts a LOOKUP. If that makes a listing due, forgets the directory and returns when it was
    /// listed.
    fn note_lookup(&self, dir: INodeNo) -> Option<Moment> {
        let mut directories = self.0.lock();
        let listed = directories.get_mut(&dir)?;
        listed.lookups += 1;
        if listed.lookups < listed.entries / ENTRIES_PER_LOOKUP {
            return None;
        }
        Some(directories.remove(&dir)?.listed_at)
    }
}

impl FileSystem {
    /// Takes note that a name in `dir` had to be looked up on the server.
    pub(super) fn note_lookup(self: &Arc<Self>, caller: &Caller, dir: INodeNo) {
        // A listing is of no use once this mount has changed the directory, as it may do again.
        if let Some(listed_at) = self.listed.note_lookup(dir)
            && !self.inodes.lock().has_changed_since(dir, listed_at)
            && !self.options.cache_time.is_zero()
        {
            tokio::spawn(self.clone().relist(caller.clone(), dir).map(drop));
        }
    }

    async fn relist(self: Arc<Self>, caller: Caller, dir: INodeNo) -> Result<()> {
        let asked_at = Moment::now();
        let mut listing = caller.mount.read_dir(self.handle(dir)?, Default::default());
        let mut entries = 0;
        while let Some(entry) = listing.next().await {
            if entries == NAMES_MAX || self.time_left(asked_at).is_zero() {
                return Ok(());
            }
            let entry = entry?;
            let cached = CachedName {
                user: caller.user.clone(),
                node: entry.node?,
                asked_at,
            };
            self.names.insert(dir, &entry.name, cached);
            entries += 1;
        }
        self.listed.note_listing(dir, entries);
        Ok(())
    }
}

/// Listing this many entries costs about as much as one LOOKUP.
const ENTRIES_PER_LOOKUP: usize = 32;
const ENTRIES_MIN: usize = 256;
const DIRECTORIES_MAX: usize = 1024;
