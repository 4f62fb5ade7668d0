//! The calls of one connection that have begun.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};

use flitfs_runtime::{BoxFuture, Pool, pin_in_place};
use flitfs_xdr::{Bulk, Message};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::authenticator::Incoming;
use super::dispatch::Dispatcher;
use super::service::{Demand, Service};
use crate::Error;
use crate::memory_grant::MemoryGrant;
use crate::transport::close_files;

pub(super) struct RunningCalls<'a, T> {
    suspended: FuturesUnordered<BoxFuture<'a, FinishedCall<T>>>,
    finished_count: u64,
}

/// A whole call that has its memory, or the head of a call that must be retried later.
pub(super) struct ReadyCall<T> {
    pub(super) incoming: Incoming,
    pub(super) message_bytes: usize,
    pub(super) demand: Demand,
    pub(super) reply_context: T,
    pub(super) grant: MemoryGrant,
    pub(super) must_retry_later: bool,
}

impl<T> ReadyCall<T> {
    /// The account whose share of the [window](super::window) the call uses.
    pub(super) fn account(&self) -> Option<u64> {
        self.demand.account.filter(|_| !self.must_retry_later)
    }
}

/// A call that has ended.
pub(super) struct FinishedCall<T> {
    pub(super) reply: Result<Message, Error>,
    pub(super) account: Option<u64>,
    pub(super) reply_context: T,
    pub(super) grant: MemoryGrant,
}

impl<'a, T: Send + 'a> RunningCalls<'a, T> {
    pub(super) fn new() -> Self {
        Self {
            suspended: FuturesUnordered::new(),
            finished_count: 0,
        }
    }

    /// Polls a call once, and returns it if it has ended. If it is suspended, nothing wakes the
    /// task for it until [`Self::poll_finished`] has been called.
    pub(super) fn start(
        &mut self,
        dispatcher: &'a Dispatcher<'a, impl Service>,
        mut call: ReadyCall<T>,
        takes_files: bool,
    ) -> Option<FinishedCall<T>> {
        let mut running = pin_in_place(|| async move {
            let account = call.account();
            let reply = dispatcher
                .run(&mut call.incoming, takes_files, call.must_retry_later)
                .await;
            drop(call.incoming);
            let reply_context = call.reply_context;
            let mut grant = call.grant;
            grant.shrink_to(
                reply
                    .as_ref()
                    .map_or(0, |reply| reply_bytes(reply, call.demand)),
            );
            FinishedCall {
                reply,
                account,
                reply_context,
                grant,
            }
        });
        let first_poll = running
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()));
        match first_poll {
            Poll::Ready(finished) => {
                self.finished_count += 1;
                Some(finished)
            }
            Poll::Pending => {
                self.suspended.push(running);
                None
            }
        }
    }

    pub(super) fn poll_finished(&mut self, cx: &mut Context<'_>) -> Poll<FinishedCall<T>> {
        if !self.suspended.is_empty()
            && let Poll::Ready(Some(finished)) = self.suspended.poll_next_unpin(cx)
        {
            self.finished_count += 1;
            return Poll::Ready(finished);
        }
        Poll::Pending
    }

    /// How many calls are suspended.
    pub(super) fn len(&self) -> usize {
        self.suspended.len()
    }

    /// How many calls have ended.
    pub(super) fn finished_count(&self) -> u64 {
        self.finished_count
    }

    /// Drives the calls of a connection that has gone. A call that was dropped halfway could
    /// neither be run again nor be answered from a reply cache.
    pub(super) async fn finish(mut self, orphans: &AtomicUsize) {
        orphans.fetch_add(self.len(), Relaxed);
        while let Some(finished) = self.suspended.next().await {
            orphans.fetch_sub(1, Relaxed);
            if let Ok(reply) = finished.reply {
                close_files(reply.bulks());
            }
        }
    }
}

/// The memory of a reply that is waiting to be sent. The data of a short read may lie in a buffer
/// of the size that was asked for.
fn reply_bytes(reply: &Message, demand: Demand) -> usize {
    let is_buffer = |bulk: &Bulk| matches!(bulk, Bulk::Memory(bytes) if !bytes.is_empty());
    if reply.bulks().any(is_buffer) {
        reply.reduced().len() + Pool::capacity_for(demand.reply_bytes)
    } else {
        reply.reduced().len()
    }
}
