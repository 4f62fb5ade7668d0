//! Notices that a back end has kept a call waiting for long, without reading a clock for each call.
//!
//! Waiting calls are counted in two cohorts. A call that is suspended joins the newer one. The
//! counts are sampled now and then, and whenever a sample finds the older cohort empty, the two
//! swap roles and the time is noted. So every call in the older cohort has waited at least since
//! the last swap.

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
    /// The index of the newer cohort.
    newer: AtomicUsize,
    /// `None` until the cohorts first swap roles.
    older: Mutex<Option<OlderCohort>>,
    is_stuck: AtomicBool,
}

/// What the samples have found out about the older cohort.
struct OlderCohort {
    /// When it became the older cohort.
    since: Instant,
    calls: usize,
    /// When a sample last found that one of its calls had ended.
    last_progress: Instant,
}

/// A call to a back end. It counts as waiting from when it is first suspended until it is dropped.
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

    /// Takes a sample, and returns a lower bound on the longest wait of any call. Returns `None` if
    /// no call has been waiting since the previous sample.
    pub(super) fn longest_wait(&self) -> Option<Duration> {
        let is_idle = self.cohorts.iter().all(|cohort| cohort.load(Relaxed) == 0);
        if is_idle && !self.is_stuck() {
            return None;
        }
        self.sample(Instant::now())
    }

    /// Whether, at the last sample, none of the oldest calls had ended for [`STUCK_AFTER`]. A
    /// volume that is merely slow is not stuck: it keeps finishing calls, however long they queue.
    pub(super) fn is_stuck(&self) -> bool {
        self.is_stuck.load(Relaxed)
    }

    fn sample(&self, now: Instant) -> Option<Duration> {
        let mut older = self.older.lock();
        let newer = self.newer.load(Relaxed);
        let calls = self.cohorts[1 - newer].load(Relaxed);
        if let Some(older) = older.as_mut().filter(|_| calls > 0) {
            if calls != older.calls {
                older.calls = calls;
                older.last_progress = now;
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
        let tracker = WaitTracker::default();
        let start = Instant::now();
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
