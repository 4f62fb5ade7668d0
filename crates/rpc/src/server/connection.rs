//! Serves one connection: read a batch, serve a batch, write a batch.

use std::future::poll_fn;
use std::mem;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use flitfs_rdma::{Pool, Watchdog};
use flitfs_xdr::{Decoder, Encode, Message};
use tokio::task::JoinSet;

use super::backchannel::{Backchannel, ReverseCalls};
use super::pace::Pace;
use super::seats::Seat;
use super::service::{Call, Fault, Service};
use super::threads::spawn_worker_in;
use super::traffic::Meter;
use crate::link::{Incoming, Responder};
use crate::{CallHeader, Error, Refusal, ReplyHeader, Transport};

pub(super) struct Connection<S: Service, L: Responder> {
    link: L,
    runner: Arc<Runner<S>>,
    workers: JoinSet<Finished<L::Ticket>>,
    pace: Pace,
    /// Since the last pause.
    had_calls: bool,
    reverse_calls: ReverseCalls,
    /// Until then, results are read into memory even if the link takes files.
    files_from: Instant,
    intake: Intake,
    /// For the rest of a call, and for the peer to take replies.
    watchdogs: [Watchdog; 2],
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

/// What a worker hands back.
struct Finished<T> {
    ticket: T,
    reply: Message,
    kind: u32,
    took: Duration,
}

impl<S: Service, L: Responder> Connection<S, L> {
    pub(super) fn new(
        link: L,
        transport: Transport,
        service: Arc<S>,
        session: S::Session,
        files_from: Instant,
        stall: Duration,
    ) -> Self {
        let pool = link.pool().clone();
        let (reverse_calls, backchannel) = ReverseCalls::new(&link);
        Self {
            link,
            meter: (service.traffic()).map(|traffic| Meter::new::<L>(traffic, transport)),
            runner: Arc::new(Runner {
                service,
                session,
                transport,
                pool,
                backchannel,
            }),
            workers: JoinSet::new(),
            pace: Pace::default(),
            had_calls: false,
            reverse_calls,
            files_from,
            intake: Intake::Open,
            watchdogs: [stall; 2].map(Watchdog::new),
        }
    }

    /// Serves until the connection ends, and says why it did.
    pub(super) async fn serve(mut self, seat: &mut Seat) -> Error {
        let runner = self.runner.clone();
        let end = tokio::select! {
            biased;
            () = runner.service.dismissal(&runner.session) => Error::Dismissed,
            () = seat.notice() => self.drain().await,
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
        end
    }

    /// Answers the calls that the peer has sent.
    async fn drain(&mut self) -> Error {
        // The loop learns of what has arrived only when it next turns.
        tokio::task::yield_now().await;
        self.watchdogs = [STOPPING_STALL; 2].map(Watchdog::new);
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
                if let Some(meter) = &mut self.meter {
                    meter.poll(cx, &self.link);
                }
                match batch {
                    Poll::Pending if spin.bridges(mem::take(&mut self.had_calls)) => {
                        Poll::Ready(Ok(()))
                    }
                    batch => batch,
                }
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
        for _ in 0..BATCH_CALLS {
            if !self.workers.is_empty()
                && let Poll::Ready(Some(finished)) = self.workers.poll_join_next(cx)
            {
                let finished = finished.map_err(|_| Error::Panicked)?;
                self.pace.record(finished.kind, finished.took);
                self.reply(finished.ticket, &finished.reply)?;
            } else if self.link.is_congested() {
                self.link.flush(cx)?;
                return if self.link.is_congested() {
                    self.rest(cx, false)
                } else {
                    Poll::Ready(Ok(()))
                };
            } else if let Poll::Ready(incoming) = self.poll_incoming(cx)? {
                match incoming {
                    Incoming::Call(call, ticket) => self.dispatch(&call, ticket)?,
                    Incoming::Answer(answer) => {
                        self.reverse_calls.deliver(answer);
                        self.reverse_calls.send(cx, &mut self.link)?;
                    }
                }
            } else if !self.link.is_congested() {
                self.link.flush(cx)?;
                return self.rest(cx, self.is_listening());
            }
        }
        Poll::Ready(self.link.flush(cx))
    }

    fn is_listening(&self) -> bool {
        self.workers.len() < WORKERS_MAX && self.intake != Intake::Closed
    }

    fn poll_incoming(&mut self, cx: &mut Context<'_>) -> Poll<Result<Incoming<L::Ticket>, Error>> {
        if !self.is_listening() {
            return Poll::Pending;
        }
        match self.link.poll_incoming(cx) {
            Poll::Ready(Err(Error::Disconnected)) if L::HALF_CLOSES => {
                self.intake = Intake::Closed;
                Poll::Pending
            }
            incoming => incoming,
        }
    }

    /// Sleeps, unless the connection has to end. A peer cannot finish a call while nobody listens.
    fn rest(&mut self, cx: &mut Context<'_>, is_listening: bool) -> Poll<Result<(), Error>> {
        let awaited = self.link.awaited();
        let progress = [awaited.calls.filter(|_| is_listening), awaited.replies];
        if self.intake != Intake::Open && self.workers.is_empty() && progress == [None; 2] {
            return Poll::Ready(Err(Error::Disconnected));
        }
        for (watchdog, progress) in self.watchdogs.iter_mut().zip(progress) {
            if watchdog.has_stalled(cx, progress) {
                return Poll::Ready(Err(Error::Stalled));
            }
        }
        Poll::Pending
    }

    fn reply(&mut self, ticket: L::Ticket, reply: &Message) -> Result<(), Error> {
        if let Some(meter) = &self.meter {
            meter.count_reply(reply.len());
        }
        self.link.reply(ticket, reply)
    }

    fn dispatch(&mut self, call: &Bytes, ticket: L::Ticket) -> Result<(), Error> {
        self.had_calls = true;
        if let Some(meter) = &mut self.meter {
            meter.count_call(call.len(), &self.link);
        }
        let mut decoder = Decoder::new(call);
        let header = match CallHeader::decode(&mut decoder)? {
            Ok(header) => header,
            Err(refusal) => return self.reply(ticket, &refusal.to_message()),
        };
        let kind = self.runner.service.kind(header.procedure, decoder.clone());
        let message_bytes = call.len();

        if self.pace.is_quick(kind) {
            let start = Instant::now();
            let place = Place::Loop {
                takes_files: L::TAKES_FILES && start >= self.files_from,
            };
            if let Some(reply) = self
                .runner
                .run(&header, decoder.clone(), message_bytes, place)
            {
                self.pace.record(kind, start.elapsed());
                return self.reply(ticket, &reply);
            }
        }

        let (runner, arguments) = (self.runner.clone(), call.slice_ref(decoder.rest()));
        spawn_worker_in(&mut self.workers, move || {
            let start = Instant::now();
            let reply = (runner.run(
                &header,
                Decoder::new(&arguments),
                message_bytes,
                Place::Worker,
            ))
            .unwrap_or_else(|| refuse(&header, Refusal::SystemError));
            Finished {
                ticket,
                reply,
                kind,
                took: start.elapsed(),
            }
        });
        Ok(())
    }
}

/// All that it takes to run a connection's calls, on any thread.
struct Runner<S: Service> {
    service: Arc<S>,
    session: S::Session,
    transport: Transport,
    pool: Pool,
    backchannel: Backchannel,
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Place {
    Loop {
        takes_files: bool,
    },
    /// A file that made its call wait would make the loop wait to send it, so none is taken.
    Worker,
}

impl<S: Service> Runner<S> {
    /// The whole reply, or `None` if the call would block.
    fn run(
        &self,
        header: &CallHeader,
        arguments: Decoder<'_>,
        message_bytes: usize,
        place: Place,
    ) -> Option<Message> {
        let call = Call {
            xid: header.xid,
            procedure: header.procedure,
            transport: self.transport,
            credential: &header.credential,
            arguments,
            message_bytes,
            may_block: place == Place::Worker,
            takes_files: place == Place::Loop { takes_files: true },
            pool: &self.pool,
            backchannel: &self.backchannel,
        };
        let mut reply = ReplyHeader {
            xid: header.xid,
            status: Ok(()),
        }
        .to_message();
        match self.service.call(&self.session, call, &mut reply) {
            Ok(()) => Some(reply),
            Err(Fault::Refused(refusal)) => Some(refuse(header, refusal)),
            Err(Fault::WouldBlock) => None,
        }
    }
}

fn refuse(call: &CallHeader, refusal: Refusal) -> Message {
    ReplyHeader {
        xid: call.xid,
        status: Err(refusal),
    }
    .to_message()
}

/// How long a stopping server takes calls from a peer that never pauses.
const CLOSING_TIME: Duration = Duration::from_secs(1);
/// Stalled peers must not hold a stopping server up for long.
const STOPPING_STALL: Duration = Duration::from_secs(3);
/// Few enough that a client has the first replies to work on while we serve the rest. If all its
/// calls were one batch, each end would sleep while the other works.
const BATCH_CALLS: usize = 8;
/// Calls of one connection that may wait for a disk at once. Each can hold a full payload.
const WORKERS_MAX: usize = 32;
