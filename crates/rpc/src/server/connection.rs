//! Serves one connection: read a batch, serve a batch, write a batch.

use std::future::poll_fn;
use std::mem;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use flitfs_rdma::Watchdog;
use tokio::time::{Interval, MissedTickBehavior};

use super::backchannel::ReverseCalls;
use super::calls::{Calls, Finished, Ready};
use super::dispatch::Dispatcher;
use super::memory::{Claim, Memory, running_bytes};
use super::seats::{Notice, Seat};
use super::service::{Demand, Service};
use super::traffic::Meter;
use super::window::{Room, Window};
use crate::Error;
use crate::grant::Grant;
use crate::link::{Arrival, Offer, Responder};

pub(super) struct Connection<'a, S: Service, L: Responder> {
    link: L,
    dispatcher: &'a Dispatcher<'a, S>,
    calls: Calls<'a, L::Ticket>,
    memory: Memory<'a, L::Ticket>,
    window: Window<L::Ticket>,
    /// How many calls of the peer's host have outlived their connections.
    orphans: &'a AtomicUsize,
    /// For looking whether the calls that wait to begin are behind a stalled account.
    stall_checks: Option<Interval>,
    /// The service's guard, while it is we who hold the peer's calls up.
    pause: Option<Box<dyn Send>>,
    /// Since the connection last ran out of work.
    had_calls: bool,
    /// Of the calls that were suspended in this batch.
    suspended_bytes: usize,
    reverse_calls: ReverseCalls,
    /// Until then, results are read into memory even if the link takes files.
    files_from: Option<Instant>,
    intake: Intake,
    /// For the rest of a call, and for the peer to take replies.
    watchdogs: [Watchdog; 2],
    /// For our own work, once the server is stopping.
    stop_watchdog: Option<Watchdog>,
    meter: Option<Box<Meter>>,
}

/// Whether further calls are taken. Unless it is `Open`, the connection ends when all are answered.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Intake {
    Open,
    /// Only until the peer pauses.
    Closing,
    Closed,
}

impl<'a, S: Service, L: Responder> Connection<'a, S, L> {
    pub(super) fn new(
        link: L,
        dispatcher: &'a Dispatcher<'a, S>,
        reverse_calls: ReverseCalls,
        memory: Memory<'a, L::Ticket>,
        orphans: &'a AtomicUsize,
        files_from: Option<Instant>,
        stall: Duration,
    ) -> Self {
        let traffic = dispatcher.service.traffic();
        Self {
            link,
            dispatcher,
            calls: Calls::new(),
            memory,
            window: Window::new(),
            orphans,
            stall_checks: None,
            pause: None,
            had_calls: false,
            suspended_bytes: 0,
            reverse_calls,
            files_from,
            intake: Intake::Open,
            watchdogs: [stall; 2].map(Watchdog::new),
            stop_watchdog: None,
            meter: traffic.map(|traffic| Meter::new(traffic, dispatcher.transport)),
        }
    }

    /// Serves until the connection ends. Returns why it did, and the calls that have yet to end.
    pub(super) async fn serve(mut self, seat: &mut Seat) -> (Error, Calls<'a, L::Ticket>) {
        let Dispatcher {
            service, session, ..
        } = self.dispatcher;
        let end = tokio::select! {
            biased;
            () = service.dismissal(session) => Error::Dismissed,
            notice = seat.notice() => match notice {
                Notice::Stopping => self.drain().await,
                Notice::Evicted => Error::Dismissed,
            },
            error = self.serve_batches() => error,
        };
        if let Some(meter) = &mut self.meter {
            meter.sample(&self.link);
        }
        match end {
            Error::Stopped => self.link.close().await,
            Error::Stalled => self.link.abort(),
            _ => {}
        }
        (end, self.calls)
    }

    /// Answers the calls that the peer has sent.
    async fn drain(&mut self) -> Error {
        // The loop learns of what has arrived only when it next turns.
        tokio::task::yield_now().await;
        self.watchdogs = [STOPPING_STALL; 2].map(Watchdog::new);
        self.stop_watchdog = Some(Watchdog::new(STOPPING_PATIENCE));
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
        let mut spin = L::SPIN;
        loop {
            let turn = poll_fn(|cx| {
                let batch = self.poll_batch(cx);
                self.check_for_stalls(cx);
                self.update_pause(batch.is_pending() && !self.had_calls);
                if let Some(meter) = &mut self.meter {
                    meter.poll(cx, &self.link);
                }
                if batch.is_ready() {
                    return batch;
                }
                let had_calls = mem::take(&mut self.had_calls);
                // One more turn shows whether a file is slow.
                if spin.bridges(had_calls) || had_calls && self.link.is_reading_file() {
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

    /// Is ready when there is more to do, but the loop's other connections are due a turn.
    fn poll_batch(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.reverse_calls.send(cx, &mut self.link)?;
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
            } else if self.link.is_congested() {
                self.link.flush(cx)?;
                return if self.link.is_congested() {
                    self.rest(cx, false)
                } else {
                    Poll::Ready(Ok(()))
                };
            } else if self.window.waiting_calls() > 0
                && let Some(call) = self.window.pop(&self.room())
            {
                self.start(call)?;
            } else if let Poll::Ready((claim, grant)) = self.memory.poll_granted(cx) {
                match grant {
                    Some(grant) => self.accept(claim, grant)?,
                    None => self.put_off(claim.offer)?,
                }
            } else if let Poll::Ready(arrival) = self.poll_arrival(cx)? {
                self.handle_arrival(cx, arrival)?;
            } else if !self.link.is_congested() {
                self.link.flush(cx)?;
                return self.rest(cx, self.is_listening());
            }
        }
        Poll::Ready(self.link.flush(cx))
    }

    fn is_listening(&self) -> bool {
        // Where there are credits, they bound the calls.
        let has_room = self.link.credits().is_some()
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

    fn room(&self) -> Room<impl Fn(u64) -> bool + use<'a, S, L>> {
        let service = self.dispatcher.service;
        // Until its first reply, a peer has one credit (RFC 8166 §3.3.3).
        let has_replied = self.calls.finished_count() > 0;
        let credits = self
            .link
            .credits()
            .map(|it| if has_replied { it } else { 1 });
        let free = credits
            .unwrap_or(CALLS_MAX)
            .saturating_sub(self.window.running_calls());
        Room {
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
            self.memory.check(is_stalled);
            self.window.check(is_stalled);
            // The next batch puts the calls off.
            cx.waker().wake_by_ref();
        }
    }

    /// A file is nearly always sent by the next turn, so it counts only once the connection `is_idle`.
    fn update_pause(&mut self, is_idle: bool) {
        let is_full = self.calls.len() >= self.link.credits().unwrap_or(CALLS_MAX);
        let is_behind_file = is_idle && self.link.is_reading_file();
        let is_held_up = is_full || is_behind_file || self.waiting_calls() > 0;
        if !is_held_up || self.dispatcher.backchannel.is_closed() {
            self.pause = None;
        } else if self.pause.is_none() {
            self.pause = self.dispatcher.service.pause(&self.dispatcher.session);
        }
    }

    fn poll_arrival(&mut self, cx: &mut Context<'_>) -> Poll<Result<Arrival<L::Ticket>, Error>> {
        if !self.is_listening() {
            return Poll::Pending;
        }
        match self.link.poll_arrival(cx) {
            Poll::Ready(Err(Error::Disconnected)) if L::HALF_CLOSES => {
                self.intake = Intake::Closed;
                self.reverse_calls.close();
                Poll::Pending
            }
            arrival => arrival,
        }
    }

    /// Sleeps, unless the connection has to end. A peer cannot finish a call while nobody listens.
    fn rest(&mut self, cx: &mut Context<'_>, is_listening: bool) -> Poll<Result<(), Error>> {
        // A brief job runs between two turns, so the next batch will most likely find it done.
        if self.suspended_bytes > 0 {
            return Poll::Ready(Ok(()));
        }
        if !is_listening {
            self.link.stand_by(cx)?;
        }
        let awaited = self.link.awaited();
        let progress = [awaited.calls.filter(|_| is_listening), awaited.replies];
        let is_busy = self.unanswered_calls() > 0 || self.link.is_reading_file();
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

    fn handle_arrival(
        &mut self,
        cx: &mut Context<'_>,
        arrival: Arrival<L::Ticket>,
    ) -> Result<(), Error> {
        match arrival {
            Arrival::Offer(offer) => {
                let demand = self.dispatcher.demand(&offer.head);
                let claim = Claim { offer, demand };
                match self.memory.reserve(claim, self.dispatcher.service) {
                    Some((claim, grant)) => self.accept(claim, grant),
                    None => Ok(()),
                }
            }
            Arrival::Fetched(call) => {
                // The whole of a call may show that its reply is shorter than its head suggested.
                let (demand, mut grant) = (self.dispatcher.demand(&call.message), call.grant);
                grant.shrink_to(running_bytes(call.buffer_bytes, demand));
                self.admit(Ready {
                    message: call.message,
                    demand,
                    ticket: call.ticket,
                    grant,
                    is_put_off: false,
                })
            }
            Arrival::Skipped(offer) => self.put_off(offer),
            Arrival::Answer(answer) => {
                self.reverse_calls.deliver(answer);
                self.reverse_calls.send(cx, &mut self.link)
            }
        }
    }

    /// Goes on with a call that has its memory.
    fn accept(&mut self, claim: Claim<L::Ticket>, grant: Grant) -> Result<(), Error> {
        let Claim { offer, demand } = claim;
        if offer.buffer_bytes.is_some() {
            self.link.fetch(offer, grant);
            return Ok(());
        }
        self.admit(Ready {
            message: offer.head,
            demand,
            ticket: offer.ticket,
            grant,
            is_put_off: false,
        })
    }

    /// Has the service answer a call that gets no memory, from its head alone.
    fn put_off(&mut self, offer: Offer<L::Ticket>) -> Result<(), Error> {
        if offer.buffer_bytes.is_some() {
            self.link.skip(offer);
            return Ok(());
        }
        self.start(Ready {
            message: offer.head,
            demand: Demand::SMALL,
            ticket: offer.ticket,
            grant: Grant::None,
            is_put_off: true,
        })
    }

    fn admit(&mut self, call: Ready<L::Ticket>) -> Result<(), Error> {
        let call = self.window.admit(call, &self.room());
        call.map_or(Ok(()), |call| self.start(call))
    }

    fn start(&mut self, call: Ready<L::Ticket>) -> Result<(), Error> {
        self.had_calls = true;
        let (message_bytes, account) = (call.message.len(), call.account());
        if let Some(meter) = &mut self.meter {
            meter.count_call(message_bytes, &self.link);
        }
        self.files_from.take_if(|from| Instant::now() >= *from);
        let takes_files = self.link.takes_files() && self.files_from.is_none();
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

    fn reply(&mut self, finished: Finished<L::Ticket>) -> Result<(), Error> {
        let reply = finished.reply?;
        if reply.is_empty() {
            return Ok(());
        }
        if let Some(meter) = &self.meter {
            meter.count_reply(reply.len());
        }
        self.link.reply(finished.ticket, &reply, finished.grant)
    }
}

/// How long a stopping server takes calls from a peer that never pauses.
const CLOSING_TIME: Duration = Duration::from_secs(1);
/// Stalled peers must not hold a stopping server up for long.
const STOPPING_STALL: Duration = Duration::from_secs(3);
/// Nor must a stalled disk. A watchdog gives up after up to a third more.
pub(super) const STOPPING_PATIENCE: Duration = Duration::from_secs(4);
/// Calls are put off only if their queue has stood still for this long.
const STALL_CHECK_PERIOD: Duration = Duration::from_secs(1);
/// Few enough that a client has the first replies to work on while we serve the rest. If all its
/// calls were one batch, each end would sleep while the other works.
const BATCH_CALLS: usize = 8;
/// A batch ends here, so that the job of a large WRITE finds its data in the processor's cache.
const BATCH_SUSPENDED_BYTES: usize = 256 * 1024;
/// How many unanswered calls a TCP connection may have.
const CALLS_MAX: usize = 1024;
/// How much of them may have been read while they wait for memory.
const WAITING_BYTES_MAX: usize = 128 * 1024;
