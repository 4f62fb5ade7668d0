//! Which calls share memory, credits and slots, and are put off together when they stall.

use super::Table;
use super::handle::{self, Tag};

/// One volume of one export.
#[derive(Clone, Copy)]
pub(crate) struct Account {
    pub(crate) export: Tag,
    /// See [`Backend::bucket`](super::Backend::bucket).
    bucket: u8,
}

impl Account {
    /// That of the file which `handle` claims to be of.
    pub(crate) fn of(handle: &[u8], table: &Table) -> Self {
        let export = handle::tag_of(handle);
        let file = table.position(export).zip(handle::id_of(handle));
        let bucket = file.map_or(0, |(position, id)| {
            table.exports[position].store.fs.bucket(&&id)
        });
        Self { export, bucket }
    }

    pub(crate) fn is_stuck(self, table: &Table) -> bool {
        let is_stuck = |position: usize| table.exports[position].store.fs.is_stuck(self.bucket);
        table.position(self.export).is_some_and(is_stuck)
    }
}

impl From<Account> for u64 {
    fn from(account: Account) -> Self {
        Self::from(account.export) << 8 | Self::from(account.bucket)
    }
}

impl From<u64> for Account {
    fn from(number: u64) -> Self {
        let (export, bucket) = ((number >> 8) as Tag, number as u8);
        Self { export, bucket }
    }
}
