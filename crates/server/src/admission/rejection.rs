//! Connections that stay open only to be told "access denied".
//!
//! They are few, so that refused hosts cannot use up the connections meant for allowed ones. A
//! newcomer takes the place of the oldest, so that idle ones cannot keep it from being told.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use tokio::sync::Notify;

/// The places for such connections, oldest first.
#[derive(Default)]
pub(crate) struct Rejections(Mutex<VecDeque<Weak<Notify>>>);

/// One of those places.
pub(crate) struct Rejection {
    displaced: Arc<Notify>,
}

impl Rejections {
    pub(crate) fn add(&self) -> Rejection {
        let mut slots = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        slots.retain(|slot| slot.strong_count() > 0);
        if slots.len() == REJECTIONS_MAX
            && let Some(oldest) = slots.pop_front().and_then(|slot| slot.upgrade())
        {
            oldest.notify_one();
        }
        let displaced = Arc::default();
        slots.push_back(Arc::downgrade(&displaced));
        Rejection { displaced }
    }
}

impl Rejection {
    /// Completes when the place is another's, or its time is up.
    pub(crate) async fn end(&self) {
        _ = tokio::time::timeout(LIFETIME, self.displaced.notified()).await;
    }
}

const REJECTIONS_MAX: usize = 16;
/// Ample for the few calls of a mount. A client that connects again is judged again.
const LIFETIME: Duration = Duration::from_secs(10);

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_rejection_lasts_until_it_is_displaced_or_times_out() {
        let (rejections, began) = (Rejections::default(), Instant::now());
        let [first, second] = [rejections.add(), rejections.add()];
        (0..100).for_each(|_| drop(rejections.add()));
        let _others: Vec<_> = (1..REJECTIONS_MAX).map(|_| rejections.add()).collect();
        first.end().await;
        assert_eq!(began.elapsed(), Duration::ZERO);
        second.end().await;
        assert_eq!(began.elapsed(), LIFETIME);
    }
}
