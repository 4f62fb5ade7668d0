//! Notices that a back end has kept a call waiting for long, without reading a clock for each call.
//!
//! A call that is suspended joins the newer of two generations. Whenever a look finds the older one
//! empty, the two change places. So the calls in the older have all waited since it became that.

use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use flitfs_fs::BoxFuture;
use parking_lot::Mutex;

/// The calls that are waiting for one back end.
#[derive(Default)]
pub(super) struct Waits {
    generations: [AtomicUsize; 2],
    /// The index of the newer generation.
    newer: AtomicUsize,
    /// When the two last changed places.
    swapped: Mutex<Option<Instant>>,
}

/// The oldest of those calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stall {
    /// For at least how long each has been waiting.
    pub(crate) waited: Duration,
    pub(crate) calls: usize,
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

    /// The calls that have been waiting since before the last look, if any have.
    pub(super) fn oldest(&self) -> Option<Stall> {
        let mut swapped = self.swapped.lock();
        let older = 1 - self.newer.load(Relaxed);
        let calls = self.generations[older].load(Relaxed);
        if calls > 0 {
            return swapped.map(|at| Stall {
                waited: at.elapsed(),
                calls,
            });
        }
        self.newer.store(older, Relaxed);
        *swapped = Some(Instant::now());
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
