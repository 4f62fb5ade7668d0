//! Connections that stay open only to be told "access denied".
//!
//! Their number is limited, so that refused hosts cannot use up the connections that are meant for
//! allowed ones. A new one displaces the oldest, so that idle connections cannot keep a client from
//! getting its answer.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

/// The refused connections that are open, oldest first.
#[derive(Default)]
pub(crate) struct Rejections(Mutex<VecDeque<Weak<Notify>>>);

/// One refused connection's slot in [`Rejections`].
pub(crate) struct Rejection {
    displaced: Arc<Notify>,
}

impl Rejections {
    pub(crate) fn add(&self) -> Rejection {
        let mut slots = self.0.lock();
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
    /// Completes when the connection must close, because it was displaced or has timed out.
    pub(crate) async fn end(&self) {
        _ = tokio::time::timeout(LIFETIME, self.displaced.notified()).await;
    }
}

const REJECTIONS_MAX: usize = 16;
/// This is ample for the few calls of a mount. A client that connects again is evaluated again.
const LIFETIME: Duration = Duration::from_secs(10);

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_rejection_lasts_until_it_is_displaced_or_times_out() {
        let rejections = Rejections::default();
        let began = Instant::now();
        let [first, second] = [rejections.add(), rejections.add()];
        (0..100).for_each(|_| drop(rejections.add()));
        let _others: Vec<_> = (1..REJECTIONS_MAX).map(|_| rejections.add()).collect();
        first.end().await;
        assert_eq!(began.elapsed(), Duration::ZERO);
        second.end().await;
        assert_eq!(began.elapsed(), LIFETIME);
    }
}
