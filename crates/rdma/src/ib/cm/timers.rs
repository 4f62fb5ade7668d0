//! A connection's own timers: retries of CM messages, keep-alives, and the limit on a stalled
//! message.
//!
//! A state that awaits the peer repeats its message until a deadline. Once established, a peer
//! that has been silent for a while is sent an empty RDMA Write, which needs no key and no receive
//! buffer but must be acknowledged; if it is not, the queue pair's own timeout ends the connection.
//! The longer a connection has carried no data, the rarer these probes get.

use std::time::{Duration, Instant};

use bytes::Bytes;

use super::message::{CmBody, CmMessage};
use super::{CloseReason, CmConnection, CmState};
use crate::error::Status;
use crate::ib::qp::QueuePair;
use crate::work::{Segment, Work};

/// A CM message that is sent again until the peer answers it.
pub(super) struct Retry {
    message: CmMessage,
    next: Instant,
    interval: Duration,
    until: Instant,
}

impl CmConnection {
    pub(crate) fn handle_timeout(&mut self, now: Instant) {
        match &mut self.retry {
            Some(retry) if retry.until <= now => {
                self.abandon(CloseReason::Unanswered(self.config.connect_timeout))
            }
            Some(retry) if retry.next <= now => {
                retry.interval = (retry.interval * 2).min(RETRY_INTERVAL_MAX);
                retry.next = now + retry.interval;
                self.outgoing = Some(retry.message.clone());
            }
            _ => {}
        }
        if self.stall_time().is_some_and(|time| time <= now) {
            self.abandon(CloseReason::Failed(Status::RetryExceeded));
        }
        if self.probe_time().is_some_and(|time| time <= now) {
            let to = Segment::EMPTY;
            self.qp.post(Work::Write {
                data: Bytes::new(),
                to,
            });
            self.quiet_since = now;
        }
        self.qp.handle_timeout(now);
        self.disconnect_if_finished(now);
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        let own = match (self.state, &self.retry) {
            (CmState::AwaitDrain { until }, _) => Some(until),
            (_, Some(retry)) => Some(retry.next.min(retry.until)),
            _ => self.probe_time(),
        };
        [own, self.stall_time(), self.qp.poll_timeout()]
            .into_iter()
            .flatten()
            .min()
    }

    fn probe_time(&self) -> Option<Instant> {
        let is_idle = self.state == CmState::Established && self.qp.is_drained();
        (is_idle && !self.is_out_of_band).then(|| {
            let first = (self.config.peer_timeout / 4).min(PROBE_INTERVAL);
            let idle = self.quiet_since.saturating_duration_since(self.idle_since);
            self.quiet_since + (3 * idle).clamp(first, PROBE_INTERVAL_GROWTH * first)
        })
    }

    /// When to give up on a peer that has stopped in mid-message, even if it answers probes. The
    /// wait is twice the peer timeout, so a peer whose packets were merely lost has had time to
    /// retransmit them.
    fn stall_time(&self) -> Option<Instant> {
        let is_in_mid_message =
            matches!(&self.qp, QueuePair::Reliable(qp) if qp.is_in_mid_message());
        is_in_mid_message.then(|| self.idle_since + 2 * self.config.peer_timeout.min(TIMEOUT_MAX))
    }

    /// Sends `body`, and repeats it until the state changes or `timeout` runs out.
    pub(super) fn queue_with_retries(&mut self, body: CmBody, timeout: Duration, now: Instant) {
        self.queue_message(body);
        self.retry = self.outgoing.clone().map(|message| Retry {
            message,
            next: now + RETRY_INTERVAL,
            interval: RETRY_INTERVAL,
            until: now + timeout.min(TIMEOUT_MAX),
        });
    }
}

const RETRY_INTERVAL: Duration = Duration::from_millis(20);
const RETRY_INTERVAL_MAX: Duration = Duration::from_millis(320);
/// Keeps a caller's "for ever" from overflowing an `Instant`.
const TIMEOUT_MAX: Duration = Duration::from_secs(1 << 30);
const PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// The interval grows to a minute, which is within the two minutes for which a Linux firewall
/// remembers a UDP flow.
const PROBE_INTERVAL_GROWTH: u32 = 30;
