//! Whether a read will set a file's atime, which can wait for the journal.

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

use crate::{Attributes, Timestamp};

/// What a mount's options say of atimes. A remount can change them.
pub(super) struct AtimePolicy {
    /// The mount flags, from `statfs`.
    flags: AtomicU64,
    /// The second in which the flags were last read.
    refreshed: AtomicI64,
}

impl AtimePolicy {
    pub(super) fn new(flags: u64) -> Self {
        Self {
            flags: flags.into(),
            refreshed: Timestamp::now_coarse().seconds.into(),
        }
    }

    /// Whether the caller should [refresh](Self::refresh) the flags. This is true for one caller
    /// each second.
    pub(super) fn claim_refresh(&self, now: Timestamp) -> bool {
        self.refreshed.load(Relaxed) != now.seconds
            && self.refreshed.swap(now.seconds, Relaxed) != now.seconds
    }

    pub(super) fn refresh(&self, flags: u64) {
        self.flags.store(flags, Relaxed);
    }

    /// Whether a read would give `file` a new atime.
    pub(super) fn is_due(&self, file: &Attributes, now: Timestamp) -> bool {
        let flags = self.flags.load(Relaxed);
        if flags & (ST_NOATIME | ST_RDONLY) != 0 {
            return false;
        }
        let is_outdated = file.atime <= file.mtime.max(file.ctime)
            || now.seconds.saturating_sub(file.atime.seconds) >= RELATIME_SECONDS_MAX;
        (flags & ST_RELATIME == 0 || is_outdated) && file.atime != now
    }
}

// From statfs(2).
const ST_RDONLY: u64 = 0x0001;
const ST_NOATIME: u64 = 0x0400;
const ST_RELATIME: u64 = 0x1000;

const RELATIME_SECONDS_MAX: i64 = 24 * 60 * 60;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::FileType;

    #[test]
    fn relatime_is_due_after_a_change_or_a_day() {
        let is_due = |flags, read_seconds_ago: i64, changed_seconds_ago: i64| {
            let mut file = Attributes::new(FileType::Regular, 1, 0);
            file.atime.seconds = Timestamp::now().seconds - read_seconds_ago;
            file.ctime.seconds = Timestamp::now().seconds - changed_seconds_ago;
            AtimePolicy::new(flags).is_due(&file, Timestamp::now())
        };
        assert!(is_due(ST_RELATIME, 200, 100) && is_due(ST_RELATIME, 90_000, 99_000));
        assert!(!is_due(ST_RELATIME, 100, 200) && is_due(0, 100, 200));
        assert!(!is_due(ST_NOATIME, 200, 100) && !is_due(ST_RDONLY | ST_RELATIME, 200, 100));
    }
}
