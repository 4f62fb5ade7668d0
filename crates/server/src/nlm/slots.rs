//! A limit that hosts share, of which each may use only a part.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

pub(super) struct Slots {
    total_max: usize,
    host_max: usize,
    usage: Arc<Usage>,
}

/// One of the [`Slots`], until it is dropped.
pub(super) struct Slot {
    host: IpAddr,
    usage: Arc<Usage>,
}

#[derive(Default)]
struct Usage {
    counts: Mutex<Counts>,
    freed: Notify,
}

#[derive(Default)]
struct Counts {
    total: usize,
    hosts: HashMap<IpAddr, usize>,
}

impl Slots {
    pub(super) fn new(total_max: usize, host_max: usize) -> Self {
        Self {
            total_max,
            host_max,
            usage: Arc::default(),
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.usage.counts.lock().total == self.total_max
    }

    pub(super) fn try_take(&self, host: IpAddr) -> Option<Slot> {
        let mut counts = self.usage.counts.lock();
        if counts.total == self.total_max || counts.hosts.get(&host) == Some(&self.host_max) {
            return None;
        }
        counts.total += 1;
        *counts.hosts.entry(host).or_default() += 1;
        let usage = self.usage.clone();
        Some(Slot { host, usage })
    }

    pub(super) async fn take(&self, host: IpAddr) -> Slot {
        loop {
            let freed = self.usage.freed.notified();
            if let Some(slot) = self.try_take(host) {
                return slot;
            }
            freed.await;
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut counts = self.usage.counts.lock();
        counts.total -= 1;
        if let Some(count @ 2..) = counts.hosts.remove(&self.host) {
            counts.hosts.insert(self.host, count - 1);
        }
        self.usage.freed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_host_at_its_limit_leaves_slots_for_others_up_to_the_total() {
        let [first, second] = [1, 2].map(|host| IpAddr::from([192, 0, 2, host]));
        let slots = Slots::new(3, 2);
        let [freed, _kept] = [first; 2].map(|host| slots.try_take(host).unwrap());
        assert!(slots.try_take(first).is_none() && !slots.is_full());
        let _last = slots.try_take(second).unwrap();
        let mut waiting = Box::pin(slots.take(second));
        assert!(waiting.as_mut().now_or_never().is_none() && slots.is_full());
        drop(freed);
        assert!(waiting.now_or_never().is_some());
    }
}
