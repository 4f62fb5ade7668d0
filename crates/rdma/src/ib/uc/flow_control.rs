//! Flow control for UC between two flitfs ends, in place of the credits of an InfiniBand link.
//!
//! Without it, a message longer than the peer's socket buffer would hardly ever arrive. The sender
//! sets AckReq a few times in each window. The receiver answers with an RC ACK that names the
//! newest packet that has come, and how many it has room for. This ACK does not confirm delivery.
//! It says only that each earlier packet has arrived or been lost, and none is ever repeated.
//!
//! If no answer comes, one more packet may leave at each timeout, to ask again.

use std::time::{Duration, Instant};

use crate::error::Status;
use crate::ib::rc::PEER_WINDOW_INITIAL;

/// The sending side of flow control. Packets are counted from the start of the connection.
pub(super) struct FlowControl {
    /// How many packets have left the path, delivered or lost.
    passed: u64,
    /// How many packets had been sent when we last requested credits.
    ack_requested: u64,
    window: u64,
    /// Set while a request for credits is unanswered.
    deadline: Option<Instant>,
    is_overdue: bool,
    /// The sum of the timeouts since the last answer.
    waited: Duration,
    peer_timeout: Duration,
}

impl FlowControl {
    pub(super) fn new(peer_timeout: Duration) -> Self {
        Self {
            passed: 0,
            ack_requested: 0,
            window: PEER_WINDOW_INITIAL,
            deadline: None,
            is_overdue: false,
            waited: Duration::ZERO,
            peer_timeout,
        }
    }

    /// Whether another packet may follow the `sent` that have left. A full window stops the sender
    /// only while a request for credits is outstanding.
    pub(super) fn allows(&self, sent: u64) -> bool {
        sent < self.passed + self.window || self.deadline.is_none()
    }

    /// Whether the last of the `sent` packets asks for credits.
    pub(super) fn should_request_credits(
        &mut self,
        sent: u64,
        is_probe: bool,
        now: Instant,
    ) -> bool {
        let should_request_credits = is_probe
            || self.is_overdue
            || sent - self.ack_requested >= self.window / CREDIT_REQUESTS_PER_WINDOW;
        if should_request_credits {
            self.ack_requested = sent;
            self.is_overdue = false;
            self.deadline.get_or_insert(now + self.timeout());
        }
        should_request_credits
    }

    /// The peer has room for `window` packets after the first `passed`.
    pub(super) fn grant(&mut self, passed: u64, window: u64, now: Instant) {
        if passed > self.passed {
            self.passed = passed;
            self.window = window;
            self.waited = Duration::ZERO;
            self.deadline = (passed < self.ack_requested).then(|| now + self.timeout());
        }
    }

    /// Returns whether it is time to ask for credits again. Fails once the peer has been silent for
    /// `peer_timeout`.
    pub(super) fn handle_timeout(&mut self, now: Instant) -> Result<bool, Status> {
        if self.deadline.take_if(|deadline| *deadline <= now).is_none() {
            return Ok(false);
        }
        self.waited += self.timeout();
        self.is_overdue = true;
        if self.waited < self.peer_timeout {
            Ok(true)
        } else {
            Err(Status::RetryExceeded)
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.deadline
    }

    /// The timeout doubles for as long as the peer is silent.
    fn timeout(&self) -> Duration {
        self.waited.clamp(TIMEOUT_MIN, TIMEOUT_MAX)
    }
}

const CREDIT_REQUESTS_PER_WINDOW: u64 = 4;
/// A peer in software often has to wait for a time slice before it can answer.
const TIMEOUT_MIN: Duration = Duration::from_millis(10);
const TIMEOUT_MAX: Duration = Duration::from_secs(1);
