//! Counts the calls that have outlived their connections, for each host.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

#[derive(Default)]
pub(super) struct Orphans(Mutex<HashMap<IpAddr, Weak<AtomicUsize>>>);

impl Orphans {
    /// The count that the connections of `host` share.
    pub(super) fn of(&self, host: IpAddr) -> Arc<AtomicUsize> {
        let mut hosts = self.0.lock();
        if let Some(count) = hosts.get(&host).and_then(Weak::upgrade) {
            return count;
        }
        // Remove unused hosts whenever the table would grow, at a constant cost for each insertion.
        if hosts.len() == hosts.capacity() {
            hosts.retain(|_, count| count.strong_count() > 0);
            let len = hosts.len();
            hosts.reserve(len);
        }
        let count = Arc::default();
        hosts.insert(host, Arc::downgrade(&count));
        count
    }
}
