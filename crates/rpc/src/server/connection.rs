//! Serves one connection: read a batch, serve a batch, write a batch.
//!
//! Each call passes through these stages:
//!
//! 1. The [`Responder`] delivers the call's head, and the service states its [`Demand`].
//! 2. [`ConnectionMemory`] reserves the memory for the call and its reply.
//! 3. The responder fetches the rest of a long call. A call is authenticated as soon as it is whole.
//! 4. The [`Window`] lets the call begin.
//! 5. [`RunningCalls`] polls it until it ends, and the responder sends the reply.
//!
//! Stages 2 and 4 queue calls by account, so that a stalled account holds up no other. A call that
//! is queued behind a stalled account does not run, and the client is told to retry it.

use std::future::poll_fn;
use std::mem;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use flitfs_runtime::Watchdog;
use tokio::time::{Interval, MissedTickBehavior};

use super::authenticator::{self, Incoming};
use super::backchannel::ReverseCalls;
use super::calls::{FinishedCall, ReadyCall, RunningCalls};
use super::connection_limit::{CloseReason, ConnectionPermit};
use super::dispatch::Dispatcher;
use super::memory::{ConnectionMemory, MemoryRequest, running_bytes};
use super::service::{Demand, Service};
use super::traffic::Meter;
use super::window::{FreeSlots, Window};
use crate::memory_grant::MemoryGrant;
use crate::transport::{Responder, ResponderEvent};
use crate::{Error, Transport};

pub(super) struct Connection<'a, S: Service, R: Responder> {
    responder: R,
    dispatcher: &'a Dispatcher<'a, S>,
    calls: RunningCalls<'a, R::ReplyContext>,
    memory: ConnectionMemory<'a, R::ReplyContext>,
    window: Window<R::ReplyContext>,
    /// How many calls of the peer's host have outlived their connections.
    orphans: &'a AtomicUsize,
    /// The timer for checking whether waiting calls are behind a stalled account.
    stall_checks: Option<Interval>,
    /// The guard from [`Service::pause`], held while the server is holding the peer's calls up.
    pause: Option<Box<dyn Send>>,
    /// Whether a call has begun since the connection last ran out of work.
    had_calls: bool,
    /// The bytes of the calls that were suspended in this batch.
    suspended_bytes: usize,
    reverse_calls: ReverseCalls,
    /// Until this time, results are read into memory even if the transport can `sendfile`.
    no_sendfile_until: Option<Instant>,
    intake: Intake,
    /// Detect a peer that stalls in sending a call, and one that stalls in taking replies.
    watchdogs: [Watchdog; 2],
    /// Detects a stall of the server's own work, once the server is stopping.
    stop_watchdog: Option<Watchdog>,
    meter: Option<Box<Meter>>,
}

/// Whether further calls are taken. Unless it is `Open`, the connection ends when all are answered.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Intake {
    Open,
    /// The server is stopping, and takes calls only until the peer pauses.
    Closing,
    Closed,
}

impl<'a, S: Service, R: Responder> Connection<'a, S, R> {
    pub(super) fn new(
        responder: R,
        dispatcher: &'a Dispatcher<'a, S>,
        reverse_calls: ReverseCalls,
        memory: ConnectionMemory<'a, R::ReplyContext>,
        orphans: &'a AtomicUsize,
        no_sendfile_until: Option<Instant>,
        stall: Duration,
    ) -> Self {
        let traffic = dispatcher.service.traffic();
        Self {
            responder,
            dispatcher,
            calls: RunningCalls::new(),
            memory,
            window: Window::new(),
            orphans,
            stall_checks: None,
            pause: None,
            had_calls: false,
            suspended_bytes: 0,
            reverse_calls,
            no_sendfile_until,
            intake: Intake::Open,
            watchdogs: [stall; 2].map(Watchdog::new),
            stop_watchdog: None,
            meter: traffic.map(|traffic| Meter::new(traffic, dispatcher.peer.transport)),
        }
    }

    /// Serves until the connection ends. Returns why it did, and the calls that have yet to end. If
    /// the peer has [asked for TLS](Error::TlsRequested), the responder is returned too.
    pub(super) async fn serve(
        mut self,
        permit: &mut ConnectionPermit,
    ) -> (Error, RunningCalls<'a, R::ReplyContext>, Option<R>) {
        let Dispatcher {
            service, session, ..
        } = self.dispatcher;
        let end = tokio::select! {
            biased;
            () = service.evicted(session) => Error::Evicted,
            reason = permit.close_requested() => match reason {
                CloseReason::Stopping => self.drain().await,
                CloseReason::Evicted => Error::Evicted,
            },
            error = self.serve_batches() => error,
        };
        if let Some(meter) = &mut self.meter {
            meter.sample(&self.responder);
        }
        match end {
            Error::Stopped => self.responder.close().await,
            Error::Stalled => self.responder.abort(),
            Error::TlsRequested(_) => return (end, self.calls, Some(self.responder)),
            _ => {}
        }
        (end, self.calls, None)
    }

    /// Answers the calls that the peer has sent.
    async fn drain(&mut self) -> Error {
        // The loop learns of what has arrived only when it next turns.
        tokio::task::yield_now().await;
        self.watchdogs = [STOPPING_STALL; 2].map(Watchdog::new);
        self.stop_watchdog = Some(Watchdog::new(STOPPING_WORK_TIMEOUT));
        if self.intake == Intake::Open {
            self.intake = Intake::Closing;
        }
        let end = match tokio::time::timeout(CLOSING_TIME, self.serve_batches()).await {
            Ok(end) => end,
            Err(_) => {
                self.intake = Intake::Closed;
                self.serve_batches().await
            }
        };
        match end {
            Error::Disconnected => Error::Stopped,
            end => end,
        }
    }

    async fn serve_batches(&mut self) -> Error {
        let mut spin = R::SPIN;
        loop {
            let turn = poll_fn(|cx| {
                let batch = self.poll_batch(cx);
                self.check_for_stalls(cx);
                self.update_pause(batch.is_pending() && !self.had_calls);
                if let Some(meter) = &mut self.meter {
                    meter.poll(cx, &self.responder);
                }
                if batch.is_ready() {
                    return batch;
                }
                let had_calls = mem::take(&mut self.had_calls);
                // While a `sendfile` job runs, take one more turn: if the job has not ended by
                // then, it counts as a hold-up.
                if spin.polls_while_idle(had_calls) || had_calls && self.responder.is_reading_file()
                {
                    return Poll::Ready(Ok(()));
                }
                Poll::Pending
            });
            if let Err(error) = turn.await {
                return error;
            }
            tokio::task::yield_now().await;
        }
    }

    /// Serves one batch. It returns `Ready` when there is more to do, but the loop's other
    /// connections are due a turn.
    fn poll_batch(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.reverse_calls.send(cx, &mut self.responder)?;
        while let Poll::Ready(finished) = self.calls.poll_finished(cx) {
            if let Some(account) = finished.account {
                self.window.call_ended(account);
            }
            self.reply(finished)?;
        }
        self.suspended_bytes = 0;
        for _ in 0..BATCH_CALLS {
            if self.suspended_bytes >= BATCH_SUSPENDED_BYTES {
                break;
            }
            if self.responder.is_congested() {
                self.responder.flush(cx)?;
                return if self.responder.is_congested() {
                    self.wait_for_work(cx, false)
                } else {
                    Poll::Ready(Ok(()))
                };
            } else if self.window.waiting_calls() > 0
                && let Some(call) = self.window.pop(&self.free_slots())
            {
                self.start(call)?;
            } else if let Poll::Ready((request, grant)) = self.memory.poll_granted(cx) {
                match grant {
                    Some(grant) => self.accept(request, grant)?,
                    None => self.tell_to_retry(request)?,
                }
            } else if let Poll::Ready(event) = self.poll_event(cx)? {
                self.handle_event(cx, event)?;
            } else if !self.responder.is_congested() {
                self.responder.flush(cx)?;
                return self.wait_for_work(cx, self.is_listening());
            }
        }
        Poll::Ready(self.responder.flush(cx))
    }

    fn is_listening(&self) -> bool {
        // Where there are credits, they bound the calls.
        let has_room = self.responder.credits().is_some()
            || self.unanswered_calls() < CALLS_MAX
                && self.memory.waiting_bytes() < WAITING_BYTES_MAX;
        has_room && self.intake != Intake::Closed
    }

    fn unanswered_calls(&self) -> usize {
        self.calls.len() + self.waiting_calls()
    }

    /// The calls that have not begun.
    fn waiting_calls(&self) -> usize {
        self.memory.waiting_calls() + self.window.waiting_calls()
    }

    fn free_slots(&self) -> FreeSlots<impl Fn(u64) -> bool + use<'a, S, R>> {
        let service = self.dispatcher.service;
        // Until its first reply, a peer has one credit (RFC 8166 §3.3.3).
        let has_replied = self.calls.finished_count() > 0;
        let credits = self
            .responder
            .credits()
            .map(|granted| if has_replied { granted } else { 1 });
        let free = credits
            .unwrap_or(CALLS_MAX)
            .saturating_sub(self.window.running_calls());
        FreeSlots {
            free: free.min(self.dispatcher.backchannel.free_slots()),
            orphans: credits.map_or(0, |_| self.orphans.load(Relaxed)),
            is_stalled: move |account| service.is_stalled(account),
        }
    }

    fn check_for_stalls(&mut self, cx: &mut Context<'_>) {
        if self.waiting_calls() == 0 {
            return;
        }
        let checks = self.stall_checks.get_or_insert_with(|| {
            let mut checks = tokio::time::interval(STALL_CHECK_PERIOD);
            checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            checks
        });
        while checks.poll_tick(cx).is_ready() {
            let is_stalled = |account| self.dispatcher.service.is_stalled(account);
            self.memory.mark_stalled(is_stalled);
            self.window.mark_stalled(is_stalled);
            // The next batch tells the calls of the stalled accounts to retry.
            cx.waker().wake_by_ref();
        }
    }

    /// Takes or drops the service's pause guard. A `sendfile` has nearly always ended by the next
    /// turn, so it counts as a hold-up only once the connection `is_idle`.
    fn update_pause(&mut self, is_idle: bool) {
        let is_full = self.calls.len() >= self.responder.credits().unwrap_or(CALLS_MAX);
        let is_behind_file = is_idle && self.responder.is_reading_file();
        let is_held_up = is_full || is_behind_file || self.waiting_calls() > 0;
        if !is_held_up || self.dispatcher.backchannel.is_closed() {
            self.pause = None;
        } else if self.pause.is_none() {
            self.pause = self.dispatcher.service.pause(&self.dispatcher.session);
        }
    }

    fn poll_event(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<ResponderEvent<R::ReplyContext>, Error>> {
        if !self.is_listening() {
            return Poll::Pending;
        }
        match self.responder.poll_event(cx) {
            Poll::Ready(Err(Error::Disconnected)) if R::HALF_CLOSES => {
                self.intake = Intake::Closed;
                self.reverse_calls.close();
                Poll::Pending
            }
            event => event,
        }
    }

    /// Returns `Pending`, unless the connection has to end. A half-sent call counts as a stall only
    /// while the server `is_listening`, since otherwise the peer cannot finish it.
    fn wait_for_work(
        &mut self,
        cx: &mut Context<'_>,
        is_listening: bool,
    ) -> Poll<Result<(), Error>> {
        // A brief job runs between two turns, so the next batch will most likely find it done.
        if self.suspended_bytes > 0 {
            return Poll::Ready(Ok(()));
        }
        if !is_listening {
            self.responder.pause_receiving(cx)?;
        }
        let peer_progress = self.responder.peer_progress();
        let progress = [
            peer_progress.calls.filter(|_| is_listening),
            peer_progress.replies,
        ];
        let is_busy = self.unanswered_calls() > 0 || self.responder.is_reading_file();
        if self.intake != Intake::Open && !is_busy && progress == [None; 2] {
            return Poll::Ready(Err(Error::Disconnected));
        }
        for (watchdog, progress) in self.watchdogs.iter_mut().zip(progress) {
            if watchdog.has_stalled(cx, progress) {
                return Poll::Ready(Err(Error::Stalled));
            }
        }
        let own_progress = (is_busy && progress == [None; 2]).then(|| self.calls.finished_count());
        if let Some(watchdog) = &mut self.stop_watchdog
            && watchdog.has_stalled(cx, own_progress)
        {
            return Poll::Ready(Err(Error::Stopped));
        }
        Poll::Pending
    }

    fn handle_event(
        &mut self,
        cx: &mut Context<'_>,
        event: ResponderEvent<R::ReplyContext>,
    ) -> Result<(), Error> {
        match event {
            ResponderEvent::Head(call) => {
                let request = match call.buffer_bytes {
                    Some(buffer_bytes) => {
                        let demand = self.dispatcher.demand_of_head(&call.head);
                        MemoryRequest::Long(call, buffer_bytes, demand.unwrap_or(Demand::UNKNOWN))
                    }
                    None => MemoryRequest::Whole(self.authenticate(call.head, call.reply_context)?),
                };
                self.reserve(request)
            }
            ResponderEvent::Whole(fetched) => {
                let was_wrapped = authenticator::peek(&fetched.message).is_none();
                let mut call = self.authenticate(fetched.message, fetched.reply_context)?;
                // The whole of a call may show that its reply is shorter than its head suggested.
                call.grant = fetched.grant;
                call.grant
                    .shrink_to(running_bytes(fetched.buffer_bytes, call.demand));
                if was_wrapped && call.demand.account.is_some() {
                    return self.reserve(MemoryRequest::Whole(call));
                }
                self.admit(call)
            }
            ResponderEvent::Skipped(call) => {
                let call = self.authenticate(call.head, call.reply_context)?;
                self.tell_to_retry(MemoryRequest::Whole(call))
            }
            ResponderEvent::Ended(answer) => {
                self.reverse_calls.deliver(answer);
                self.reverse_calls.send(cx, &mut self.responder)
            }
        }
    }

    /// Authenticates a call, which has no memory yet. A request for TLS ends the connection in its
    /// present form, if no other call is under way.
    fn authenticate(
        &self,
        message: Bytes,
        reply_context: R::ReplyContext,
    ) -> Result<ReadyCall<R::ReplyContext>, Error> {
        let message_bytes = message.len();
        let incoming = self.dispatcher.authenticate(message)?;
        if let Incoming::StartTls { xid } = incoming
            && self.dispatcher.peer.transport == Transport::Tcp
            && self.unanswered_calls() == 0
        {
            return Err(Error::TlsRequested(xid));
        }
        Ok(ReadyCall {
            demand: self.dispatcher.demand(&incoming),
            incoming,
            message_bytes,
            reply_context,
            grant: MemoryGrant::None,
            must_retry_later: false,
        })
    }

    fn reserve(&mut self, request: MemoryRequest<R::ReplyContext>) -> Result<(), Error> {
        let has_account = |account| self.dispatcher.service.has_account(account);
        match self.memory.reserve(request, has_account) {
            Some((request, grant)) => self.accept(request, grant),
            None => Ok(()),
        }
    }

    /// Continues a call that has its memory.
    fn accept(
        &mut self,
        request: MemoryRequest<R::ReplyContext>,
        grant: MemoryGrant,
    ) -> Result<(), Error> {
        match request {
            MemoryRequest::Long(call, ..) => {
                self.responder.fetch(call, grant);
                Ok(())
            }
            MemoryRequest::Whole(call) => self.admit(ReadyCall { grant, ..call }),
        }
    }

    /// Has the service tell the client to retry a call that gets no memory. Of a long call, the
    /// service sees only the head.
    fn tell_to_retry(&mut self, request: MemoryRequest<R::ReplyContext>) -> Result<(), Error> {
        match request {
            MemoryRequest::Long(call, ..) => {
                self.responder.skip(call);
                Ok(())
            }
            MemoryRequest::Whole(call) => self.start(ReadyCall {
                demand: Demand::SMALL,
                must_retry_later: true,
                ..call
            }),
        }
    }

    fn admit(&mut self, call: ReadyCall<R::ReplyContext>) -> Result<(), Error> {
        let call = self.window.admit(call, &self.free_slots());
        call.map_or(Ok(()), |call| self.start(call))
    }

    fn start(&mut self, call: ReadyCall<R::ReplyContext>) -> Result<(), Error> {
        self.had_calls = true;
        let message_bytes = call.message_bytes;
        let account = call.account();
        if let Some(meter) = &mut self.meter {
            meter.count_call(message_bytes, &self.responder);
        }
        self.no_sendfile_until
            .take_if(|until| Instant::now() >= *until);
        let takes_files = self.responder.takes_files() && self.no_sendfile_until.is_none();
        match self.calls.start(self.dispatcher, call, takes_files) {
            Some(finished) => self.reply(finished),
            None => {
                self.suspended_bytes += message_bytes;
                if let Some(account) = account {
                    self.window.call_suspended(account);
                }
                Ok(())
            }
        }
    }

    fn reply(&mut self, finished: FinishedCall<R::ReplyContext>) -> Result<(), Error> {
        let reply = finished.reply?;
        if reply.is_empty() {
            return Ok(());
        }
        if let Some(meter) = &self.meter {
            meter.count_reply(reply.len());
        }
        self.responder
            .reply(finished.reply_context, &reply, finished.grant)
    }
}

/// How long a stopping server takes calls from a peer that never pauses.
const CLOSING_TIME: Duration = Duration::from_secs(1);
/// How long a stopping server waits for a stalled peer.
const STOPPING_STALL: Duration = Duration::from_secs(3);
/// How long a stopping server waits for a stalled disk. The watchdog may take up to a third longer.
pub(super) const STOPPING_WORK_TIMEOUT: Duration = Duration::from_secs(4);
/// Calls are told to retry only if their queue has stood still for this long.
const STALL_CHECK_PERIOD: Duration = Duration::from_secs(1);
/// The calls in a batch: few enough that a client has the first replies to work on while the rest
/// are served. If all its calls were one batch, each end would sleep while the other works.
const BATCH_CALLS: usize = 8;
/// A batch ends once its suspended calls hold this many bytes, so that the job of a large WRITE
/// finds its data in the processor's cache.
const BATCH_SUSPENDED_BYTES: usize = 256 * 1024;
/// How many unanswered calls a TCP connection may have.
const CALLS_MAX: usize = 1024;
/// How many bytes of a TCP connection's calls may have been read while they wait for memory.
const WAITING_BYTES_MAX: usize = 128 * 1024;
