//! Bounds the connections of peers that are not admitted, or not yet.
//!
//! Their number is limited, so that strangers cannot use up the connections that are meant for
//! others. A new one displaces the oldest, so that idle connections cannot keep a client from getting
//! its turn.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

/// Connections that may stay only for a short time, and only a few at once.
#[derive(Debug)]
pub struct EvictionQueue {
    /// The oldest comes first.
    slots: Mutex<VecDeque<Weak<Notify>>>,
    slots_max: usize,
    lifetime: Duration,
}

/// One connection's place in an [`EvictionQueue`], until this is dropped.
#[derive(Debug)]
pub struct EvictionSlot {
    displaced: Arc<Notify>,
    lifetime: Duration,
}

impl EvictionQueue {
    /// A queue for `slots_max` connections, each of which may stay for `lifetime`.
    pub fn new(slots_max: usize, lifetime: Duration) -> Self {
        Self {
            slots: Mutex::default(),
            slots_max,
            lifetime,
        }
    }

    /// Adds a connection, and displaces the oldest if the queue is full.
    pub fn add(&self) -> EvictionSlot {
        let mut slots = self.slots.lock();
        slots.retain(|slot| slot.strong_count() > 0);
        if slots.len() >= self.slots_max
            && let Some(oldest) = slots.pop_front().and_then(|slot| slot.upgrade())
        {
            oldest.notify_one();
        }
        let displaced = Arc::default();
        slots.push_back(Arc::downgrade(&displaced));
        EvictionSlot {
            displaced,
            lifetime: self.lifetime,
        }
    }
}

impl EvictionSlot {
    /// Completes when the connection must close, because it was displaced or has timed out.
    pub async fn evicted(&self) {
        _ = tokio::time::timeout(self.lifetime, self.displaced.notified()).await;
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slot_lasts_until_it_is_displaced_or_times_out() {
        let lifetime = Duration::from_secs(10);
        let queue = EvictionQueue::new(16, lifetime);
        let began = Instant::now();
        let [first, second] = [queue.add(), queue.add()];
        (0..100).for_each(|_| drop(queue.add()));
        let _others: Vec<_> = (1..16).map(|_| queue.add()).collect();
        first.evicted().await;
        assert_eq!(began.elapsed(), Duration::ZERO);
        second.evicted().await;
        assert_eq!(began.elapsed(), lifetime);
    }
}
