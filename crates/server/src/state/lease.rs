//! A client's lease (RFC 8881 §8.3).
//!
//! A call renews the lease by setting a flag, and so needs neither a clock nor a lock. Each sweep
//! of the reaper clears the flag, or else adds the time since the last sweep to the client's
//! silence.

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Lease {
    /// The flags share one word, so that a renewal and an eviction cannot both succeed.
    flags: AtomicU8,
    running_calls: AtomicUsize,
    /// How long the client had been silent at the last sweep.
    silence: Mutex<Duration>,
}

/// How a sweep changed a lease.
#[derive(Debug, PartialEq)]
pub(super) enum LeaseTransition {
    Unchanged,
    /// The lease has just run out, and its client is now a courtesy client.
    Expired,
    /// The courtesy client has called again.
    Returned,
    /// The courtesy client has been silent for too long to be kept.
    Abandoned,
}

impl Lease {
    pub(crate) fn renew(&self) {
        // Most calls find the flag set. Not writing it again lets the cores share the cache line.
        if self.flags.load(SeqCst) & RENEWED == 0 {
            self.flags.fetch_or(RENEWED, SeqCst);
        }
    }

    /// Renews the lease and counts a call until [`Self::end_call`].
    pub(crate) fn begin_call(&self) {
        self.renew();
        self.running_calls.fetch_add(1, SeqCst);
    }

    pub(crate) fn end_call(&self) {
        self.renew();
        self.running_calls.fetch_sub(1, SeqCst);
    }

    pub(super) fn has_running_calls(&self) -> bool {
        self.running_calls.load(SeqCst) > 0
    }

    /// Whether a call is running, and none has begun or ended since the last sweep.
    pub(super) fn has_stalled_call(&self) -> bool {
        self.has_running_calls() && self.flags.load(SeqCst) & RENEWED == 0
    }

    /// Whether the lease had run out at the last sweep. The client may have called since.
    pub(super) fn is_courtesy(&self) -> bool {
        self.flags.load(SeqCst) & COURTESY != 0
    }

    /// Whether the lease has run out, and the client has neither called since nor ended.
    pub(crate) fn is_expired(&self) -> bool {
        self.flags.load(SeqCst) == COURTESY
    }

    /// Whether the client has ended. Its calls may still be running, but must be granted nothing.
    pub(crate) fn has_ended(&self) -> bool {
        self.flags.load(SeqCst) & ENDED != 0
    }

    /// Whether the client's state can be taken: it is expired, or has ended already.
    pub(super) fn may_be_evicted(&self) -> bool {
        self.is_expired() || self.has_ended()
    }

    /// Whether the client keeps its state even if somebody else wants it.
    pub(super) fn is_valid(&self) -> bool {
        self.flags.load(SeqCst) & (COURTESY | ENDED) == 0
    }

    pub(super) fn silence(&self) -> Duration {
        *self.silence.lock()
    }

    /// Ends the lease. Returns false if it had ended before.
    pub(super) fn end(&self) -> bool {
        self.flags.fetch_or(ENDED, SeqCst) & ENDED == 0
    }

    /// Ends the lease if it [is expired](Self::is_expired), and returns whether it did.
    pub(super) fn end_if_expired(&self) -> bool {
        let ended = COURTESY | ENDED;
        self.flags
            .compare_exchange(COURTESY, ended, SeqCst, SeqCst)
            .is_ok()
    }

    /// Ages a lease of length `period` by `elapsed`.
    ///
    /// A client whose calls are all waiting for the server may have no way to renew. So a running
    /// call renews the lease for as long as the client `is_connected`.
    pub(super) fn sweep(
        &self,
        elapsed: Duration,
        period: Duration,
        is_connected: impl FnOnce() -> bool,
    ) -> LeaseTransition {
        let silence = self.silence() + elapsed;
        if silence > period && self.has_running_calls() && is_connected() {
            self.renew();
        }
        let next = |flags: u8| {
            if flags & ENDED != 0 {
                None
            } else if flags & RENEWED != 0 {
                Some(0)
            } else {
                (silence > period).then_some(COURTESY)
            }
        };
        let (Ok(before) | Err(before)) = self.flags.fetch_update(SeqCst, SeqCst, next);
        let was_renewed = before & RENEWED != 0;
        *self.silence.lock() = if was_renewed { Duration::ZERO } else { silence };
        match before {
            0 if silence > period => LeaseTransition::Expired,
            COURTESY if silence > period + COURTESY_MAX => LeaseTransition::Abandoned,
            _ if before == COURTESY | RENEWED => LeaseTransition::Returned,
            _ => LeaseTransition::Unchanged,
        }
    }
}

/// The client has called since the last sweep.
const RENEWED: u8 = 1;
/// The lease had run out at the last sweep.
const COURTESY: u8 = 2;
/// The client has ended. This flag is never cleared.
const ENDED: u8 = 4;
/// How long after its lease a silent client keeps its state, as with Linux nfsd.
const COURTESY_MAX: Duration = Duration::from_secs(24 * 60 * 60);

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: Duration = Duration::from_secs(90);
    const SECOND: Duration = Duration::from_secs(1);

    fn sweep(lease: &Lease, elapsed: Duration) -> LeaseTransition {
        lease.sweep(elapsed, PERIOD, || true)
    }

    #[test]
    fn a_lease_runs_out_only_after_a_whole_period_of_silence() {
        let lease = Lease::default();
        assert_eq!(sweep(&lease, PERIOD), LeaseTransition::Unchanged);
        lease.renew();
        assert_eq!(sweep(&lease, SECOND), LeaseTransition::Unchanged);
        assert_eq!(sweep(&lease, PERIOD), LeaseTransition::Unchanged);
        assert!(!lease.end_if_expired());
        assert_eq!(sweep(&lease, SECOND), LeaseTransition::Expired);
        assert!(lease.end_if_expired() && !lease.end());
    }

    #[test]
    fn a_courtesy_client_is_kept_for_a_day_and_may_return() {
        let [silent, returning] = [(); 2].map(|()| Lease::default());
        for lease in [&silent, &returning] {
            assert_eq!(sweep(lease, PERIOD + SECOND), LeaseTransition::Expired);
            assert_eq!(
                sweep(lease, COURTESY_MAX - SECOND),
                LeaseTransition::Unchanged
            );
        }
        returning.renew();
        assert!(!returning.end_if_expired());
        assert_eq!(sweep(&returning, SECOND), LeaseTransition::Returned);
        assert!(returning.is_valid());
        assert_eq!(sweep(&silent, SECOND), LeaseTransition::Abandoned);
    }

    #[test]
    fn a_client_that_is_only_busy_has_no_stalled_call() {
        let lease = Lease::default();
        lease.begin_call();
        for _ in 0..3 {
            sweep(&lease, SECOND);
            lease.begin_call();
            lease.end_call();
            assert!(!lease.has_stalled_call());
        }
        sweep(&lease, SECOND);
        assert!(lease.has_stalled_call());
    }

    #[test]
    fn a_running_call_keeps_the_lease_of_a_client_only_while_it_is_connected() {
        let lease = Lease::default();
        lease.begin_call();
        for _ in 0..3 {
            assert_eq!(sweep(&lease, PERIOD * 2), LeaseTransition::Unchanged);
        }
        assert_eq!(
            lease.sweep(PERIOD * 2, PERIOD, || false),
            LeaseTransition::Expired
        );
    }
}
