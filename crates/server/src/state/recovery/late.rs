//! What the server remembers so that a client which it has held up can reclaim late.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use flitfs_fs::FileId;

use crate::state::{ClientName, ReclaimLevel};

/// When the server last held up each client that has not finished reclaiming.
#[derive(Default)]
pub(super) struct ReclaimDelays {
    /// The keys are names [without the server owner](ClientName::without_server), because a stored
    /// record may lack that.
    clients: HashMap<ClientName, Instant>,
    /// When the server was last not reading some host's calls. Any client that has yet to call may
    /// be on that host.
    any_host: Option<Instant>,
}

impl ReclaimDelays {
    pub(super) fn note_client(&mut self, name: &ClientName, now: Instant) {
        self.clients.insert(name.without_server(), now);
    }

    pub(super) fn note_host(&mut self, now: Instant) {
        self.any_host = Some(now);
    }

    pub(super) fn forget_older(&mut self, age: Duration, now: Instant) {
        self.clients.retain(|_, time| now < *time + age);
        self.any_host.take_if(|time| now >= *time + age);
    }

    /// Whether the server may have held this client up recently.
    pub(super) fn includes(&self, name: &ClientName) -> bool {
        self.any_host.is_some() || self.clients.contains_key(&name.without_server())
    }
}

/// The files that were locked or reserved while late clients could still reclaim, each with the
/// lowest level of reclaim that could collide with that.
///
/// Files are known by the back end's ID alone, because exports that overlap share their locks.
#[derive(Default)]
pub(super) struct ReclaimConflicts {
    files: HashMap<FileId, ReclaimLevel>,
    /// The lowest level among the files that did not fit in `files`. It applies to every file.
    overflow: Option<ReclaimLevel>,
}

impl ReclaimConflicts {
    pub(super) fn insert(&mut self, file: FileId, level: ReclaimLevel) {
        let lowest = if self.files.len() < FILES_MAX || self.files.contains_key(&file) {
            self.files.entry(file).or_insert(level)
        } else {
            self.overflow.get_or_insert(level)
        };
        *lowest = level.min(*lowest);
    }

    pub(super) fn collides(&self, file: &FileId, reclaim: ReclaimLevel) -> bool {
        let mut levels = self.files.get(file).into_iter().chain(&self.overflow);
        levels.any(|&lowest| lowest <= reclaim)
    }
}

const FILES_MAX: usize = 65_536;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_conflict_beyond_the_limit_collides_with_lock_reclaims_on_every_file() {
        let mut conflicts = ReclaimConflicts::default();
        let lock = ReclaimLevel::Delegations;
        let untouched = u64::MAX.into();
        for file in 0..=FILES_MAX as u64 {
            assert!(!conflicts.collides(&untouched, lock));
            conflicts.insert(file.into(), lock);
        }
        assert!(conflicts.collides(&untouched, lock));
        assert!(!conflicts.collides(&untouched, ReclaimLevel::Opens));
    }
}
