//! Whether a read will set a file's atime, which can wait for the journal.

use crate::{Attributes, Timestamp};

/// What a mount's options say of atimes.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum AtimePolicy {
    /// `noatime`, or `ro`.
    Never,
    /// `relatime`.
    Relative,
    /// `strictatime`.
    Always,
}

impl AtimePolicy {
    /// `flags` are those of `statfs`.
    pub(super) fn from_mount_flags(flags: u64) -> Self {
        if flags & (ST_NOATIME | ST_RDONLY) != 0 {
            Self::Never
        } else if flags & ST_RELATIME != 0 {
            Self::Relative
        } else {
            Self::Always
        }
    }

    /// Whether a read would give `file` a new atime now.
    pub(super) fn is_due(self, file: &Attributes) -> bool {
        if self == Self::Never {
            return false;
        }
        let now = Timestamp::now_coarse();
        let is_outdated = file.atime <= file.mtime.max(file.ctime)
            || now.seconds.saturating_sub(file.atime.seconds) >= RELATIME_SECONDS_MAX;
        (self == Self::Always || is_outdated) && file.atime != now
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
            AtimePolicy::from_mount_flags(flags).is_due(&file)
        };
        assert!(is_due(ST_RELATIME, 200, 100) && is_due(ST_RELATIME, 90_000, 99_000));
        assert!(!is_due(ST_RELATIME, 100, 200) && is_due(0, 100, 200));
        assert!(!is_due(ST_NOATIME, 200, 100) && !is_due(ST_RDONLY | ST_RELATIME, 200, 100));
    }
}
