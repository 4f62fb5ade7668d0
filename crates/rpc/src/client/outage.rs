//! Tells the user of a hard client why calls are waiting.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::warn;

use crate::Error;

/// Logs the start and the end of each outage of one server, once for all connections to it.
#[derive(Debug)]
pub struct OutageLog {
    server: SocketAddr,
    is_ongoing: AtomicBool,
    has_named_cause: AtomicBool,
    last_ended: Mutex<Option<Instant>>,
}

impl OutageLog {
    /// A log that calls the server by this address.
    pub fn new(server: SocketAddr) -> Self {
        Self {
            server,
            is_ongoing: AtomicBool::new(false),
            has_named_cause: AtomicBool::new(false),
            last_ended: Mutex::default(),
        }
    }

    /// Takes note that a connection has had no reply `since` then. That is no new outage if another
    /// connection has seen the server come back meanwhile.
    pub(super) fn note_silence(&self, since: Instant) {
        let last_ended = self.last_ended.lock();
        if last_ended.is_none_or(|ended| ended <= since)
            && !self.is_ongoing.swap(true, Ordering::Relaxed)
        {
            warn!("server {} is not responding; still trying", self.server);
        }
    }

    /// Takes note of a failure to connect. One of TLS will not pass by itself, as an outage does.
    pub(super) fn note_failure(&self, failure: &Error) {
        if matches!(failure, Error::Tls(_) | Error::TlsDeclined)
            && !self.has_named_cause.swap(true, Ordering::Relaxed)
        {
            self.is_ongoing.store(true, Ordering::Relaxed);
            warn!("not using server {}: {failure}", self.server);
        }
    }

    pub(super) fn note_answer(&self) {
        if !self.is_ongoing.load(Ordering::Relaxed) {
            return;
        }
        let mut last_ended = self.last_ended.lock();
        if self.is_ongoing.swap(false, Ordering::Relaxed) {
            self.has_named_cause.store(false, Ordering::Relaxed);
            *last_ended = Some(Instant::now());
            warn!("server {} is back", self.server);
        }
    }
}
