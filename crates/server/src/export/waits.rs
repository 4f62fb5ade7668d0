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
pub(super) struct Waits {
    generations: [AtomicUsize; 2],
    /// The index of the newer generation.
    newer: AtomicUsize,
    /// `None` until the two first change places.
    older: Mutex<Option<Older>>,
    is_stuck: AtomicBool,
}

/// What the looks have found of the older generation.
struct Older {
    since: Instant,
    calls: usize,
    /// When it was last seen to have lost a call.
    shrunk: Instant,
}

/// A call to a back end, which is counted from when it is first suspended until it is dropped.
#[must_use]
pub(crate) struct Counted<'a, T> {
    call: BoxFuture<'a, T>,
    waits: &'a Waits,
    generation: Option<&'a AtomicUsize>,
}

impl Waits {
    pub(super) fn count<'a, T>(&'a self, call: BoxFuture<'a, T>) -> Counted<'a, T> {
        Counted {
            call,
            waits: self,
            generation: None,
        }
    }

    /// For at least how long a call has been waiting, if any has since before the last look.
    pub(super) fn oldest(&self) -> Option<Duration> {
        let is_idle = self.generations.iter().all(|it| it.load(Relaxed) == 0);
        if is_idle && !self.is_stuck() {
            return None;
        }
        self.look(Instant::now())
    }

    /// Whether the oldest calls had ceased to come back, at the last look. A volume that is only
    /// slow works through them, however long they queue.
    pub(super) fn is_stuck(&self) -> bool {
        self.is_stuck.load(Relaxed)
    }

    fn look(&self, now: Instant) -> Option<Duration> {
        let mut older = self.older.lock();
        let newer = self.newer.load(Relaxed);
        let calls = self.generations[1 - newer].load(Relaxed);
        if let Some(older) = older.as_mut().filter(|_| calls > 0) {
            if calls != older.calls {
                (older.calls, older.shrunk) = (calls, now);
            }
            self.is_stuck.store(now - older.shrunk >= STUCK, Relaxed);
            return Some(now - older.since);
        }
        self.newer.store(1 - newer, Relaxed);
        self.is_stuck.store(false, Relaxed);
        *older = Some(Older {
            since: now,
            calls: self.generations[newer].load(Relaxed),
            shrunk: now,
        });
        None
    }
}

impl<T> Counted<'_, T> {
    pub(super) fn has_waited(&self) -> bool {
        self.generation.is_some()
    }
}

impl<T> Future for Counted<'_, T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let poll = self.call.as_mut().poll(cx);
        if poll.is_pending() && self.generation.is_none() {
            let generation = &self.waits.generations[self.waits.newer.load(Relaxed)];
            generation.fetch_add(1, Relaxed);
            self.generation = Some(generation);
        }
        poll
    }
}

impl<T> Drop for Counted<'_, T> {
    fn drop(&mut self) {
        if let Some(generation) = self.generation {
            generation.fetch_sub(1, Relaxed);
        }
    }
}

const STUCK: Duration = Duration::from_secs(5);

#[cfg(test)]
mod tests {
    use std::future::pending;
    use std::task::Waker;

    use super::*;

    fn suspended(waits: &Waits) -> Counted<'_, ()> {
        let mut call = waits.count(Box::pin(pending()));
        let poll = Pin::new(&mut call).poll(&mut Context::from_waker(Waker::noop()));
        assert!(poll.is_pending());
        call
    }

    #[test]
    fn calls_that_come_back_one_by_one_are_not_stuck() {
        let (waits, start) = (Waits::default(), Instant::now());
        let mut calls = Vec::from_iter((0..4).map(|_| suspended(&waits)));
        for second in 0..=17 {
            if [4, 8, 12].contains(&second) {
                calls.pop();
            }
            waits.look(start + Duration::from_secs(second));
            assert_eq!(waits.is_stuck(), second == 17);
        }
        calls.clear();
        assert_eq!(waits.look(start + Duration::from_secs(18)), None);
        assert!(!waits.is_stuck());
    }

    #[test]
    fn one_call_that_hangs_shows_among_many_that_end() {
        let waits = Waits::default();
        for _ in 0..4 {
            let _brief = suspended(&waits);
            assert_eq!(waits.oldest(), None);
        }
        let hung = suspended(&waits);
        assert_eq!(waits.oldest(), None);
        for _ in 0..4 {
            drop(suspended(&waits));
            assert!(waits.oldest().is_some());
        }
        drop(hung);
        assert_eq!(waits.oldest(), None);
    }
}
