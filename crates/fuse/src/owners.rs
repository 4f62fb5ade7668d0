//! The owners that files are shown with.
//!
//! The kernel refuses to change a file whose owner or group has no ID in the user namespace of the
//! mount, whatever the server would allow. Such a file is therefore shown as the mounting user's.

use std::fs;
use std::ops::Range;

use rustix::process::{getegid, geteuid};

pub(crate) struct Owners {
    pub(crate) users: IdMap,
    pub(crate) groups: IdMap,
}

/// The user or group IDs that exist, and the one that stands for all others.
pub(crate) struct IdMap {
    ranges: Vec<Range<u64>>,
    stand_in: u32,
}

impl Owners {
    /// Shows every file with the `only` owners, or else uses the IDs of this process's namespace.
    pub(crate) fn new(only: Option<(u32, u32)>) -> Self {
        let (uid, gid) = only.unwrap_or((geteuid().as_raw(), getegid().as_raw()));
        let read = |path| match only {
            Some(_) => String::new(),
            // A kernel without user namespaces has no such file.
            None => fs::read_to_string(path).unwrap_or(ALL_IDS.into()),
        };
        Self {
            users: IdMap::parse(&read("/proc/self/uid_map"), uid),
            groups: IdMap::parse(&read("/proc/self/gid_map"), gid),
        }
    }
}

impl IdMap {
    /// Each line has the first ID inside, the first outside, and a count (user_namespaces(7)).
    fn parse(text: &str, stand_in: u32) -> Self {
        let range = |line: &str| {
            let mut numbers = line.split_whitespace().flat_map(str::parse::<u64>);
            let first = numbers.next()?;
            Some(first..first + numbers.nth(1)?)
        };
        let ranges = text.lines().filter_map(range).collect();
        Self { ranges, stand_in }
    }

    pub(crate) fn show(&self, id: u32) -> u32 {
        if self.ranges.iter().any(|it| it.contains(&id.into())) {
            return id;
        }
        self.stand_in
    }
}

const ALL_IDS: &str = "0 0 4294967295";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_id_that_the_namespace_lacks_is_replaced() {
        let rootless = "         0       1000          1\n         1     100000      65536\n";
        let users = IdMap::parse(rootless, 0);
        assert_eq!([7, 65_536, 65_537].map(|id| users.show(id)), [7, 65_536, 0]);
        assert_eq!(IdMap::parse(ALL_IDS, 0).show(u32::MAX - 1), u32::MAX - 1);
    }
}
