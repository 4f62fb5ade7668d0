//! Notices that a back end has kept a call waiting for long, without reading a clock for each call.
//!
//! A call that is suspended joins the newer of two generations. Whenever a look finds the older one
//! empty, the two change places. So the calls in the older have all waited since it became that.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use flitfs_fs::BoxFuture;
use parking_lot::Mutex;

/// The calls that are waiting for one volume of a back end.
#[derive(Default)]
pub(super) struct WaitTracker {
    cohorts: [AtomicUsize; 2],
    /// The index of the newer generation.
    newer: AtomicUsize,
    /// `None` until the two first change places.
    older: Mutex<Option<OlderCohort>>,
    is_stuck: AtomicBool,
}

/// What the looks have found of the older generation.
struct OlderCohort {
    since: Instant,
    calls: usize,
    /// When it was last seen to have lost a call.
    last_progress: Instant,
}

/// A call to a back end, which is counted from when it is first suspended until it is dropped.
#[must_use]
pub(crate) struct TrackedCall<'a, T> {
    call: BoxFuture<'a, T>,
    tracker: &'a WaitTracker,
    cohort: Option<&'a AtomicUsize>,
}

impl WaitTracker {
    pub(super) fn track<'a, T>(&'a self, call: BoxFuture<'a, T>) -> TrackedCall<'a, T> {
        TrackedCall {
            call,
            tracker: self,
            cohort: None,
        }
    }

    /// For at least how long a call has been waiting, if any has since before the last look.
    pub(super) fn longest_wait(&self) -> Option<Duration> {
        let is_idle = self.cohorts.iter().all(|it| it.load(Relaxed) == 0);
        if is_idle && !self.is_stuck() {
            return None;
        }
        self.sample(Instant::now())
    }

    /// Whether the oldest calls had ceased to come back, at the last look. A volume that is only
    /// slow works through them, however long they queue.
    pub(super) fn is_stuck(&self) -> bool {
        self.is_stuck.load(Relaxed)
    }

    fn sample(&self, now: Instant) -> Option<Duration> {
        let mut older = self.older.lock();
        let newer = self.newer.load(Relaxed);
        let calls = self.cohorts[1 - newer].load(Relaxed);
        if let Some(older) = older.as_mut().filter(|_| calls > 0) {
            if calls != older.calls {
                (older.calls, older.last_progress) = (calls, now);
            }
            self.is_stuck
                .store(now - older.last_progress >= STUCK_AFTER, Relaxed);
            return Some(now - older.since);
        }
        self.newer.store(1 - newer, Relaxed);
        self.is_stuck.store(false, Relaxed);
        *older = Some(OlderCohort {
            since: now,
            calls: self.cohorts[newer].load(Relaxed),
            last_progress: now,
        });
        None
    }
}

impl<T> TrackedCall<'_, T> {
    pub(super) fn has_waited(&self) -> bool {
        self.cohort.is_some()
    }
}

impl<T> Future for TrackedCall<'_, T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let poll = self.call.as_mut().poll(cx);
        if poll.is_pending() && self.cohort.is_none() {
            let cohort = &self.tracker.cohorts[self.tracker.newer.load(Relaxed)];
            cohort.fetch_add(1, Relaxed);
            self.cohort = Some(cohort);
        }
        poll
    }
}

impl<T> Drop for TrackedCall<'_, T> {
    fn drop(&mut self) {
        if let Some(cohort) = self.cohort {
            cohort.fetch_sub(1, Relaxed);
        }
    }
}

const STUCK_AFTER: Duration = Duration::from_secs(5);

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::task::Waker;

    use super::*;

    fn suspended(tracker: &WaitTracker) -> TrackedCall<'_, ()> {
        let mut call = tracker.track(Box::pin(pending()));
        let poll = Pin::new(&mut call).poll(&mut Context::from_waker(Waker::noop()));
        assert!(poll.is_pending());
        call
    }

    #[test]
    fn calls_that_come_back_one_by_one_are_not_stuck() {
        let (tracker, start) = (WaitTracker::default(), Instant::now());
        let mut calls = Vec::from_iter((0..4).map(|_| suspended(&tracker)));
        for second in 0..=17 {
            if [4, 8, 12].contains(&second) {
                calls.pop();
            }
            tracker.sample(start + Duration::from_secs(second));
            assert_eq!(tracker.is_stuck(), second == 17);
        }
        calls.clear();
        assert_eq!(tracker.sample(start + Duration::from_secs(18)), None);
        assert!(!tracker.is_stuck());
    }

    #[test]
    fn one_call_that_hangs_shows_among_many_that_end() {
        let tracker = WaitTracker::default();
        for _ in 0..4 {
            let _brief = suspended(&tracker);
            assert_eq!(tracker.longest_wait(), None);
        }
        let hung = suspended(&tracker);
        assert_eq!(tracker.longest_wait(), None);
        for _ in 0..4 {
            drop(suspended(&tracker));
            assert!(tracker.longest_wait().is_some());
        }
        drop(hung);
        assert_eq!(tracker.longest_wait(), None);
    }
}
