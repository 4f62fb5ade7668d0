//! The hosts whose calls the server is not reading, and which therefore cannot renew a lease.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The pauses that are going on.
#[derive(Default)]
pub(super) struct Pauses(Arc<Mutex<PauseTable>>);

#[derive(Default)]
struct PauseTable {
    last_number: u64,
    began: HashMap<u64, (IpAddr, Instant)>,
}

/// A period in which the server does not read one connection of a host. It ends when this is
/// dropped.
#[must_use]
pub(crate) struct Pause {
    table: Arc<Mutex<PauseTable>>,
    number: u64,
}

impl Pauses {
    pub(super) fn begin(&self, host: IpAddr, now: Instant) -> Pause {
        let mut table = self.0.lock();
        table.last_number += 1;
        let number = table.last_number;
        table.began.insert(number, (host.to_canonical(), now));
        let table = self.0.clone();
        Pause { table, number }
    }

    /// The hosts with a pause that has lasted for at least `time`. Shorter pauses do not count, or
    /// else a busy host would keep its dead clients alive.
    pub(super) fn longer_than(&self, time: Duration, now: Instant) -> HashSet<IpAddr> {
        let table = self.0.lock();
        table
            .began
            .values()
            .filter(|(_, began)| *began + time <= now)
            .map(|&(host, _)| host)
            .collect()
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        self.table.lock().began.remove(&self.number);
    }
}
