//! The table of the source's files that have several names, for a copy that keeps hard links.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, OwnedMutexGuard};

use crate::Metadata;

/// A file stays in the table until all of its names have been met.
pub(super) struct HardLinks<L>(Mutex<HashMap<Key, Group<L>>>);

/// Not every server's inode numbers are unique, and sources may be on several servers. So the size
/// and times must agree too.
type Key = ((u64, u64), (u64, SystemTime, SystemTime));

struct Group<L> {
    names_left: u64,
    first: Arc<AsyncMutex<Option<FirstCopy<L>>>>,
}

/// The copy that a file's further names are linked to.
pub(super) enum FirstCopy<L> {
    /// It has these device and inode numbers.
    InPlace((u64, u64), L),
    /// A dry run would make it.
    Planned,
}

impl<L> Default for HardLinks<L> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<L> HardLinks<L> {
    /// Waits until no other name of `source` is being copied. The guard holds the file's first
    /// copy, or is to be given it.
    ///
    /// A walk that `follows_symlinks` may meet a file more often than the file has names.
    pub(super) async fn lock(
        &self,
        source: &Metadata,
        follows_symlinks: bool,
    ) -> OwnedMutexGuard<Option<FirstCopy<L>>> {
        let key = (source.id(), source.version());
        let first = {
            let mut table = self.0.lock();
            let group = table.entry(key).or_insert_with(|| Group {
                names_left: source.links,
                first: Arc::default(),
            });
            let first = group.first.clone();
            group.names_left -= u64::from(!follows_symlinks);
            if group.names_left == 0 {
                table.remove(&key);
            }
            first
        };
        first.lock_owned().await
    }
}
