//! The calls that await a reply, and the rules for timing them out and sending them again.
//!
//! A call is never sent twice on one connection (RFC 8267 §6.7.2). When the connection breaks, or
//! the server stays silent, every unanswered call is queued again in its original order. The
//! timeout runs from the last reply to any call, so a long queue on a slow link is not mistaken for
//! a dead server. Nor is one slow call: when nothing else arrives, a NULL call tests the server.
//!
//! A hard client follows the same rules for sending again, but fails no call.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::future::poll_fn;
use std::mem;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use flitfs_xdr::Encode;
use tokio::sync::mpsc;
use tokio::time::{self, Instant, Interval, MissedTickBehavior};
use tracing::debug;

use super::Config;
use super::callbacks::{self, Callbacks};
use super::request::{ConnectionStatus, OutgoingCall, Request};
use super::suspension::SuspensionDetector;
use crate::transport::{CallOutcome, RawReply, ReplySize, Requester, RequesterEvent};
use crate::{CallHeader, Credential, Error, Procedure};

/// The calls of one client, and the record of how its server has been answering.
pub(super) struct CallTable {
    requests: mpsc::Receiver<Request>,
    /// The calls that were taken from `requests`, and have not been sent on this connection.
    unsent: VecDeque<Pending>,
    sent: HashMap<u32, Pending>,
    ping: Option<Ping>,
    calls_max: usize,
    last_sequence: u64,
    /// The sequence number of the oldest call that this connection has answered.
    oldest_answered: u64,
    timeout: Duration,
    checks: Interval,
    pub(super) suspensions: SuspensionDetector,
    /// The time of the last reply, or when waiting began if that was later.
    silent_since: Instant,
    /// Connections and attempts that failed since the last reply.
    failures: u32,
    last_failure: Option<Arc<Error>>,
    was_ever_answered: bool,
    callbacks: Option<Arc<dyn Callbacks>>,
    pub(super) status: Arc<ConnectionStatus>,
}

struct Pending {
    request: Request,
    /// Numbers the calls in the order in which they were made.
    sequence: u64,
    /// The RPCSEC_GSS sequence number of the last transmission.
    gss_sequence: u32,
    sent_at: Instant,
    transmissions: u32,
    /// How many connections broke while this call was outstanding, having answered other calls but
    /// no older one.
    breakages: u32,
    /// How often its [`retransmit_timeout`] has expired while the server answered other calls.
    delays: u32,
}

/// A NULL call of our own that is outstanding.
struct Ping {
    xid: u32,
    sent_at: Instant,
    /// Whether it was sent after the outstanding calls. Only then does its reply show that they got
    /// through.
    follows_calls: bool,
}

impl CallTable {
    pub(super) fn new(
        requests: mpsc::Receiver<Request>,
        config: &Config,
        status: Arc<ConnectionStatus>,
    ) -> Self {
        let timeout = config.timeout.clamp(TIMEOUT_MIN, TIMEOUT_MAX);
        let mut checks = time::interval(timeout / CHECKS_PER_TIMEOUT);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            requests,
            unsent: VecDeque::new(),
            sent: HashMap::new(),
            ping: None,
            calls_max: config.calls_max.map_or(usize::MAX, NonZeroUsize::get),
            last_sequence: 0,
            oldest_answered: u64::MAX,
            timeout,
            suspensions: SuspensionDetector::new(checks.period()),
            checks,
            silent_since: Instant::now(),
            failures: 0,
            last_failure: None,
            was_ever_answered: false,
            callbacks: config.callbacks.clone(),
            status,
        }
    }

    /// Sends calls and delivers replies until the connection has to end.
    pub(super) async fn exchange<R: Requester>(
        &mut self,
        requester: &mut R,
    ) -> Result<Infallible, Error> {
        let mut spin = R::SPIN;
        let mut last_sequence = self.last_sequence;
        self.status
            .credits
            .store(requester.credits(), Ordering::Relaxed);
        if requester.credits() == 1 && self.may_repeat_slow_call() {
            self.send_ping(requester)?;
        }
        loop {
            poll_fn(|cx| {
                let _ = self.poll_exchange(cx, requester)?;
                let has_called =
                    mem::replace(&mut last_sequence, self.last_sequence) != self.last_sequence;
                if !self.sent.is_empty() && spin.polls_while_idle(has_called) {
                    Poll::Ready(Ok::<_, Error>(()))
                } else {
                    Poll::Pending
                }
            })
            .await?;
            tokio::task::yield_now().await;
        }
    }

    /// Whether the next call is a retransmission, which may be slow. It would take a new
    /// connection's only credit and hold up every other call, so a NULL call goes first to get more
    /// credits. But if the server has only ever hung up on us, the calls themselves must be tried.
    fn may_repeat_slow_call(&self) -> bool {
        let is_repeat = |call: &Pending| call.transmissions > 0;
        let may_be_alive = self.was_ever_answered || self.last_failure.is_none();
        may_be_alive && self.unsent.front().is_some_and(is_repeat)
    }

    fn poll_exchange(
        &mut self,
        cx: &mut Context<'_>,
        requester: &mut impl Requester,
    ) -> Poll<Result<Infallible, Error>> {
        let mut delivered_bytes = 0;
        loop {
            self.fill_window(cx, requester)?;
            if let Poll::Ready(event) = requester.poll_event(cx)? {
                self.status
                    .credits
                    .store(requester.credits(), Ordering::Relaxed);
                match event {
                    RequesterEvent::Ended(answer) => {
                        delivered_bytes += answer.reply.as_ref().map_or(0, RawReply::len);
                        self.deliver(answer);
                    }
                    RequesterEvent::Callback(call, xid) => {
                        delivered_bytes += call.len();
                        let reply = callbacks::answer(self.callbacks.as_deref(), &call)?;
                        requester.answer_callback(xid, &reply)?;
                    }
                }
                if delivered_bytes >= TURN_BYTES {
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
                continue;
            }
            if self.sent.is_empty() && self.ping.is_none() {
                return Poll::Pending;
            }
            ready!(self.checks.poll_tick(cx));
            self.check_timeouts(requester)?;
        }
    }

    fn fill_window(
        &mut self,
        cx: &mut Context<'_>,
        requester: &mut impl Requester,
    ) -> Result<(), Error> {
        let pings = usize::from(self.ping.is_some());
        while self.sent.len() + pings < requester.window() && self.sent.len() < self.calls_max {
            if self.unsent.is_empty()
                && let Poll::Ready(Some(request)) = self.requests.poll_recv(cx)
            {
                self.admit(request);
            }
            let Some(mut call) = self.unsent.pop_front() else {
                break;
            };
            if call.request.caller.is_closed() {
                continue;
            }
            let OutgoingCall {
                xid,
                procedure,
                auth,
                arguments,
                reply_size,
            } = &call.request.call;
            let (message, gss_sequence) = match auth.seal(*xid, *procedure, arguments) {
                Ok(sealed) => sealed,
                Err(error) => {
                    call.request.end(Err(error));
                    continue;
                }
            };
            call.gss_sequence = gss_sequence;
            call.sent_at = Instant::now();
            call.transmissions += 1;
            let result = requester.send(*xid, &message, reply_size);
            self.sent.insert(*xid, call);
            result?;
        }
        Ok(())
    }

    fn admit(&mut self, request: Request) {
        let now = Instant::now();
        if self.sent.is_empty() && self.unsent.is_empty() {
            self.silent_since = now;
        }
        self.last_sequence += 1;
        self.unsent.push_back(Pending {
            request,
            sequence: self.last_sequence,
            gss_sequence: 0,
            sent_at: now,
            transmissions: 0,
            breakages: 0,
            delays: 0,
        });
    }

    fn deliver(&mut self, CallOutcome { xid, reply }: CallOutcome) {
        if let Some(call) = self.sent.remove(&xid) {
            self.oldest_answered = self.oldest_answered.min(call.sequence);
            self.note_answer();
            let auth = &call.request.call.auth;
            let reply =
                reply.and_then(|raw| auth.open(raw, call.gss_sequence, call.transmissions > 1));
            call.request.end(reply);
        } else if let Some(ping) = self.ping.take_if(|ping| ping.xid == xid)
            && ping.follows_calls
        {
            self.note_answer();
        }
    }

    fn note_answer(&mut self) {
        self.silent_since = Instant::now();
        self.failures = 0;
        self.last_failure = None;
        self.was_ever_answered = true;
        self.status.is_server_away.store(false, Ordering::Relaxed);
        if let Some(log) = self.status.hard.get() {
            log.note_answer();
        }
    }

    fn is_hard(&self) -> bool {
        self.status.hard.get().is_some()
    }

    /// Logs an outage if a hard client's calls have had no reply for long enough.
    fn log_silence(&self) {
        if let Some(log) = self.status.hard.get()
            && !self.unsent.is_empty()
            && self.silent_since.elapsed() >= self.timeout / 3
        {
            self.status.is_server_away.store(true, Ordering::Relaxed);
            log.note_silence(self.silent_since);
        }
    }

    /// Sends a NULL call to a quiet server. Gives the connection up if the server stays silent, or
    /// has left one call unanswered for too long.
    fn check_timeouts(&mut self, requester: &mut impl Requester) -> Result<(), Error> {
        self.discount_suspension();
        let mut oldest = self
            .ping
            .as_ref()
            .map_or(Duration::ZERO, |ping| ping.sent_at.elapsed());
        let mut is_delayed = false;
        for call in self.sent.values_mut() {
            let waited = call.sent_at.elapsed();
            oldest = oldest.max(waited);
            if waited >= retransmit_timeout(self.timeout, call.delays) {
                call.delays = DELAYS_MAX.min(call.delays + 1);
                is_delayed = true;
            }
        }
        let silence = self.silent_since.elapsed();
        let quiet = silence.min(oldest);
        let is_silent = if self.is_hard() {
            // Each connection gets longer than the last, or a short timeout would keep a slow link
            // from ever finishing a call.
            quiet >= (self.timeout / 3).max(HARD_QUIET_MAX.min(silence / 2))
        } else {
            quiet >= self.timeout / 3 || silence >= self.timeout
        };
        if is_delayed || is_silent {
            return Err(Error::TimedOut {
                after: self.timeout,
                cause: None,
            });
        }
        if quiet >= self.timeout / CHECKS_PER_TIMEOUT
            && self.ping.is_none()
            && self.sent.len() < requester.credits()
        {
            self.send_ping(requester)?;
        }
        Ok(())
    }

    /// Moves the start of each wait forward by the time in which this process did not run. A time
    /// without calls looks like a suspension too, which is harmless because no start is moved past
    /// the present.
    pub(super) fn discount_suspension(&mut self) {
        let Some(suspended) = self.suspensions.check() else {
            return;
        };
        let now = Instant::now();
        let calls = self.sent.values_mut().map(|call| &mut call.sent_at);
        let ping = self.ping.as_mut().map(|ping| &mut ping.sent_at);
        for start in calls.chain(ping).chain([&mut self.silent_since]) {
            *start = now.min(*start + suspended);
        }
    }

    /// Calls procedure 0 of a program that we are waiting for. Even a refusal is an answer.
    fn send_ping(&mut self, requester: &mut impl Requester) -> Result<(), Error> {
        let Some(call) = self.sent.values().next().or(self.unsent.front()) else {
            return Ok(());
        };
        let header = CallHeader {
            xid: self.status.new_xid(),
            procedure: Procedure {
                number: 0,
                ..call.request.call.procedure
            },
            credential: Credential::None,
        };
        self.ping = Some(Ping {
            xid: header.xid,
            sent_at: Instant::now(),
            follows_calls: !self.sent.is_empty(),
        });
        requester.send(header.xid, &header.to_message(), &ReplySize::new(0))
    }

    /// Queues the unanswered calls again, and fails those that no new connection would help.
    pub(super) fn requeue(&mut self, error: Error) {
        if let Some(callbacks) = &self.callbacks {
            callbacks.connection_lost();
        }
        self.discount_suspension();
        let is_silence = matches!(error, Error::TimedOut { .. });
        let answered_others = self.failures == 0 && self.was_ever_answered;
        let error = Arc::new(error);
        self.ping = None;
        self.failures += 1;
        if self.failures > 1 {
            self.status.is_server_away.store(true, Ordering::Relaxed);
        }
        self.last_failure = (!is_silence).then(|| error.clone());
        let is_refused =
            !is_silence && !self.was_ever_answered && self.failures >= REFUSAL_FAILURES;

        let oldest_answered = mem::replace(&mut self.oldest_answered, u64::MAX);
        let mut calls: Vec<_> = self.sent.drain().map(|(_, call)| call).collect();
        calls.sort_by_key(|call| call.sequence);
        for mut call in calls.into_iter().rev() {
            // A call is not blamed for the breakage as long as older calls are being answered.
            call.breakages += u32::from(answered_others && call.sequence < oldest_answered);
            if self.is_hard() {
                self.unsent.push_front(call);
            } else if is_refused || call.breakages >= BREAKAGES_MAX {
                call.request.end(Err(Error::Dropped(error.clone())));
            } else if call.delays >= DELAYS_MAX {
                let after = slow_call_timeout(self.timeout);
                call.request.end(Err(Error::Unfinished { after }));
            } else {
                self.unsent.push_front(call);
            }
        }
        self.log_silence();
        if Instant::now() >= self.deadline() && !self.unsent.is_empty() {
            self.time_out();
        }
    }

    pub(super) fn note_failure(&mut self, error: Error) {
        debug!("cannot reconnect: {error}");
        if let Some(log) = self.status.hard.get() {
            log.note_failure(&error);
        }
        self.failures += 1;
        self.last_failure = Some(Arc::new(error));
        self.status.is_server_away.store(true, Ordering::Relaxed);
        self.log_silence();
    }

    /// Fails every call that is waiting, so that none starts a full wait of its own.
    pub(super) fn time_out(&mut self) {
        let cause = self.last_failure.take();
        let queued = std::iter::from_fn(|| self.requests.try_recv().ok());
        for request in self.unsent.drain(..).map(|call| call.request).chain(queued) {
            request.end(Err(Error::TimedOut {
                after: self.timeout,
                cause: cause.clone(),
            }));
        }
    }

    /// Waits until there is a call to send. Returns false if no call can ever come.
    pub(super) async fn wait_for_call(&mut self) -> bool {
        self.unsent.retain(|call| !call.request.caller.is_closed());
        if self.unsent.is_empty()
            && let Some(request) = self.requests.recv().await
        {
            self.admit(request);
        }
        !self.unsent.is_empty()
    }

    /// How long to wait before connecting: not at all after a connection that worked.
    pub(super) fn pause(&self) -> Duration {
        let breaks_connections = |call: &Pending| call.breakages >= BREAKAGES_MAX;
        match self.failures {
            _ if self.unsent.iter().any(breaks_connections) => PAUSE_MAX,
            0 | 1 => Duration::ZERO,
            failures => PAUSE_MAX.min(PAUSE_MIN * 2u32.saturating_pow(failures - 2)),
        }
    }

    pub(super) fn deadline(&self) -> Instant {
        if self.is_hard() {
            return Instant::now() + TIMEOUT_MAX;
        }
        self.silent_since + self.timeout
    }
}

/// The total time for which a client with this `timeout` waits for one call, while the server
/// answers other calls.
pub fn slow_call_timeout(timeout: Duration) -> Duration {
    let timeout = timeout.min(TIMEOUT_MAX);
    retransmit_timeout(timeout, DELAYS_MAX) - retransmit_timeout(timeout, 0)
}

/// How long a call may be outstanding on one connection while the server answers others. A server
/// may drop a call, but sending it again may also start slow work anew, so each wait is twice the
/// last.
fn retransmit_timeout(timeout: Duration, delays: u32) -> Duration {
    timeout.max(RETRANSMIT_TIMEOUT_MIN) * (1 << delays)
}

/// After this many bytes of replies the driver yields, so that callers can keep the server supplied
/// with calls.
const TURN_BYTES: usize = 256 * 1024;
const CHECKS_PER_TIMEOUT: u32 = 12;
const TIMEOUT_MIN: Duration = Duration::from_millis(12);
const TIMEOUT_MAX: Duration = Duration::from_secs(365 * 24 * 3600);
/// As long as the Linux client waits before it sends a call again.
const RETRANSMIT_TIMEOUT_MIN: Duration = Duration::from_secs(60);
/// The longest that a hard client with a short timeout keeps a silent connection.
const HARD_QUIET_MAX: Duration = Duration::from_secs(20);
const DELAYS_MAX: u32 = 4;
const PAUSE_MIN: Duration = Duration::from_millis(10);
const PAUSE_MAX: Duration = Duration::from_secs(1);
/// A call that was outstanding on this many broken connections is taken to be the cause.
const BREAKAGES_MAX: u32 = 16;
/// A server that ends this many connections before its first reply is taken to refuse us.
const REFUSAL_FAILURES: u32 = 3;
