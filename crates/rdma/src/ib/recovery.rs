//! How much a requester may have in flight, and how long it waits before it retransmits.
//!
//! InfiniBand assumes a link that loses nothing, and so has a fixed timeout and no window. A socket
//! buffer does overflow, and go-back-N makes each loss costly, so both adapt here as TCP's do
//! (RFC 5681, RFC 6298).

use std::time::Duration;

/// A congestion window, in packets.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CongestionWindow {
    packets: u64,
    /// Below this the window doubles every round trip; from here on it grows by one.
    threshold: u64,
    acknowledged: u64,
}

impl CongestionWindow {
    pub(crate) fn new() -> Self {
        Self {
            packets: WINDOW_INITIAL,
            threshold: WINDOW_MAX,
            acknowledged: 0,
        }
    }

    pub(crate) fn packets(self) -> u64 {
        self.packets
    }

    pub(crate) fn grow(&mut self, acknowledged: u64) {
        if self.packets < self.threshold {
            self.packets = (self.packets + acknowledged).min(self.threshold);
            return;
        }
        self.acknowledged += acknowledged;
        if self.acknowledged >= self.packets {
            self.acknowledged = 0;
            self.packets = (self.packets + 1).min(WINDOW_MAX);
        }
    }

    /// Halves the window after a loss. `limit` is whatever else held the sender back.
    pub(crate) fn shrink(&mut self, limit: u64) {
        self.threshold = (self.packets.min(limit) / 2).max(WINDOW_MIN);
        self.packets = self.threshold;
    }

    /// Allows one packet until the peer answers, then climbs back quickly.
    pub(crate) fn restart(&mut self) {
        self.threshold = self.threshold.max(self.packets);
        self.packets = 1;
    }
}

/// The round-trip estimate, and the timeout that follows from it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RttEstimator {
    /// The smoothed time and its mean deviation.
    estimate: Option<(Duration, Duration)>,
    timeout: Duration,
    /// For this many more acknowledgements after a loss, silence more likely means another loss
    /// than a late peer, and the timeout has a smaller margin.
    lossy_steps: u32,
}

impl RttEstimator {
    pub(crate) fn new() -> Self {
        Self {
            estimate: None,
            timeout: TIMEOUT_INITIAL,
            lossy_steps: 0,
        }
    }

    pub(crate) fn timeout(self) -> Duration {
        self.timeout
    }

    pub(crate) fn sample(&mut self, time: Duration) {
        let (mean, deviation) = self.estimate.map_or((time, time / 2), |(mean, deviation)| {
            (
                (mean * 7 + time) / 8,
                (deviation * 3 + mean.abs_diff(time)) / 4,
            )
        });
        self.estimate = Some((mean, deviation));
        self.reset();
    }

    /// Notes that a packet was certainly lost. The peer is answering, so earlier timeouts were not
    /// due to its slowness, and the backoff is undone.
    pub(crate) fn note_loss(&mut self) {
        self.lossy_steps = LOSSY_STEPS;
        self.reset();
    }

    /// Notes that the peer has acknowledged more. On a lossy link this undoes the backoff, because
    /// an acknowledgement there often yields no RTT sample that would.
    pub(crate) fn note_progress(&mut self) {
        if self.lossy_steps > 0 {
            self.lossy_steps -= 1;
            self.reset();
        }
    }

    /// The estimate alone, for a sender that notes neither loss nor progress.
    pub(crate) fn without_losses(mut self) -> Self {
        self.lossy_steps = 0;
        self.reset();
        self
    }

    pub(crate) fn back_off(&mut self) {
        self.timeout = (self.timeout * 2).min(TIMEOUT_MAX);
    }

    /// Undoes backing off.
    pub(crate) fn reset(&mut self) {
        if let Some((mean, deviation)) = self.estimate {
            let margin = match self.lossy_steps {
                0 => TIMEOUT_MARGIN,
                _ => TIMEOUT_MARGIN_LOSSY,
            };
            self.timeout = (mean + (deviation * 4).max(margin)).min(TIMEOUT_MAX);
        }
    }
}

pub(crate) const WINDOW_MAX: u64 = 512;
pub(crate) const ACK_REQUESTS_PER_WINDOW: u64 = 4;
const WINDOW_INITIAL: u64 = 64;
/// One GSO batch, which costs the kernel little more than one packet.
const WINDOW_MIN: u64 = 16;

const TIMEOUT_INITIAL: Duration = Duration::from_millis(100);
/// A peer in software is often a scheduler's time slice late.
const TIMEOUT_MARGIN: Duration = Duration::from_millis(10);
/// A needless timeout only repeats one packet or Read request, whereas a late timeout stalls the
/// link.
const TIMEOUT_MARGIN_LOSSY: Duration = Duration::from_micros(500);
const LOSSY_STEPS: u32 = 256;
const TIMEOUT_MAX: Duration = Duration::from_secs(1);
