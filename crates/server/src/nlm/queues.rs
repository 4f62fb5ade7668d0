//! A mutex for each key, which is handed on in order of arrival.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio::task::coop::unconstrained;

/// A key takes memory only while its queue is in use.
pub(super) struct Queues<K>(Mutex<HashMap<K, Queue>>);

#[derive(Default)]
struct Queue {
    mutex: Arc<tokio::sync::Mutex<()>>,
    /// How many hold the mutex or wait for it.
    users: usize,
}

/// Keeps the others in its queue waiting, until it is dropped.
pub(super) struct QueueGuard<'a, K: Eq + Hash> {
    queues: &'a Queues<K>,
    key: K,
    /// `None` while it is still waiting itself.
    held: Option<OwnedMutexGuard<()>>,
}

impl<K: Copy + Eq + Hash> Queues<K> {
    pub(super) fn new() -> Self {
        Self(Mutex::default())
    }

    /// Joins the queue of `key` when it is first polled, and waits for those who joined earlier.
    pub(super) async fn enter(&self, key: K) -> QueueGuard<'_, K> {
        let mutex = {
            let mut queues = self.0.lock();
            let queue = queues.entry(key).or_default();
            queue.users += 1;
            queue.mutex.clone()
        };
        let mut guard = QueueGuard {
            queues: self,
            key,
            held: None,
        };
        // A task that had used up its budget would otherwise yield before it joined the queue.
        guard.held = Some(unconstrained(mutex.lock_owned()).await);
        guard
    }
}

impl<K: Eq + Hash> Drop for QueueGuard<'_, K> {
    fn drop(&mut self) {
        let mut queues = self.queues.0.lock();
        let queue = queues.get_mut(&self.key).expect("it has a user");
        queue.users -= 1;
        if queue.users == 0 {
            queues.remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_queue_waits_only_for_its_own_key_and_leaves_nothing_behind() {
        let queues = Queues::new();
        let first = queues.enter(1).now_or_never().unwrap();
        let mut second = Box::pin(queues.enter(1));
        assert!(second.as_mut().now_or_never().is_none());
        assert!(queues.enter(2).now_or_never().is_some());
        drop(first);
        assert!(queues.enter(1).now_or_never().is_none());
        assert!(second.now_or_never().is_some());
        assert!(queues.0.lock().is_empty());
    }
}
