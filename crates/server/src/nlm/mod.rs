//! The lock manager of NFSv3: NLM version 4 (RFC 1813, appendix II), with its status monitor, NSM.
//!
//! The locks themselves are in `state`, beside those of NFSv4. This front end adds what NLM does
//! differently:
//!
//! - There are no client IDs. `hosts` makes a client of each name that calls over each route.
//! - A lock that is not free is waited for here and not in the client. `blocked` takes it when it
//!   can, and calls the client back.
//! - There are no leases. A client keeps its locks until `monitor` learns that it has restarted.
//!   `monitor` also tells the clients when the server has.
//! - There are no sequence numbers. The reply cache answers a call that has run before, the calls
//!   of one process for one file run in order of arrival, and `reordering` catches a LOCK that
//!   arrives after its own release.
//!
//! No call waits for a callback. Whatever outlasts a call is a [`Task`], which [`Nlm::run`] drives.

mod attempt;
mod blocked;
mod caller;
mod convert;
mod hosts;
mod locks;
mod monitor;
mod queues;
mod reclaim;
mod remote;
mod reordering;
mod restart_report;
mod shares;
mod slots;

use std::sync::{Arc, Weak};
use std::time::Instant;

use flitfs_nfs::nlm::{self, Netobj, Results, ShareResults, Status, TestResults};
use flitfs_nfs::{Request, nsm};
use flitfs_rpc::server::{Call, Demand};
use flitfs_rpc::{Procedure, Refusal};
use flitfs_runtime::BoxFuture;
use flitfs_xdr::{Decoder, Encode, Message};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc;

use self::blocked::{BlockedLock, BlockedLocks};
pub(crate) use self::caller::{Caller, Readmit};
use self::hosts::{Host, Hosts};
use self::queues::Queues;
use self::remote::Remote;
use self::slots::{Slot, Slots};
use crate::export::{FileId, RequestContext};
use crate::metrics::Event;
use crate::reply_cache::{CacheLookup, ConnectionId, ReplyCache};
use crate::state::{NlmRoute, PrincipalId, State};

/// What NLM and NSM remember between calls.
pub(crate) struct Nlm {
    /// Each client refers back to this, through its protocol.
    this: Weak<Self>,
    state: Arc<State>,
    hosts: Hosts,
    blocked: BlockedLocks,
    /// The running calls, by route, process and file.
    calls: Queues<(NlmRoute, i32, FileId)>,
    replies: ReplyCache,
    remote: Remote,
    /// Bounds the responses that have yet to be sent.
    responses: Slots,
    /// This needs no bound, because each task stands for a host or holds a [`Slot`].
    tasks: mpsc::UnboundedSender<Task>,
    task_receiver: tokio::sync::Mutex<mpsc::UnboundedReceiver<Task>>,
}

/// Work that outlasts the call which began it.
enum Task {
    /// Take a lock when it is free, and tell its client.
    AwaitLock(Arc<BlockedLock>),
    /// Send the results of a `_MSG` call to this `_RES` procedure.
    Respond(NlmRoute, u32, Box<[u8]>, Slot),
    /// Tell a client that the server has restarted.
    Notify(Arc<Host>),
    /// Ask a client whether it has really restarted.
    Verify(Arc<Host>),
}

/// One NLM call being served. Each procedure is a method, in the module of its kind.
struct NlmHandler<'a> {
    nlm: &'a Nlm,
    request: &'a RequestContext<'a>,
    caller: &'a Caller,
    xid: u32,
    /// Whether the call is a `_MSG`.
    is_message: bool,
    must_retry_later: bool,
}

impl Nlm {
    /// `rpcbind_port` is where every host is asked for its ports, this one included.
    pub(crate) fn new(state: Arc<State>, rpcbind_port: u16) -> Arc<Self> {
        let (tasks, task_receiver) = mpsc::unbounded_channel();
        let nlm = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            state,
            hosts: Hosts::default(),
            blocked: BlockedLocks::new(),
            calls: Queues::new(),
            replies: ReplyCache::new(REPLIES_MAX),
            remote: Remote::new(rpcbind_port),
            responses: Slots::new(RESPONSES_MAX, HOST_RESPONSES_MAX),
            tasks,
            task_receiver: task_receiver.into(),
        });
        for name in &nlm.state.nlm_clients_before_restart {
            nlm.post(Task::Notify(nlm.add_awaited_host(name.clone())));
        }
        nlm
    }

    /// Runs for as long as the server does. `udp_port` is where it takes datagrams.
    pub(crate) async fn run(&self, service: &impl Readmit, udp_port: u16) {
        tokio::join!(
            self.run_tasks(service),
            self.monitor_through_statd(udp_port)
        );
    }

    /// Serves a call of an admitted peer, other than those that [`is_monitor_call`] accepts.
    pub(crate) async fn call(
        &self,
        request: &RequestContext<'_>,
        caller: &Caller,
        connection: ConnectionId,
        mut call: Call<'_>,
        out: &mut Message,
    ) -> Result<(), Refusal> {
        let (number, is_message) = match Form::of(call.procedure.number) {
            Form::Call(number) => (number, false),
            Form::Message(number) => (number, true),
            Form::Response(nlm::Granted::NUMBER) => {
                self.blocked
                    .answer(request.client(), call.arguments.decode()?);
                return Ok(());
            }
            // The server makes no other call that these could answer.
            Form::Response(_) => return Ok(()),
        };
        let handler = NlmHandler {
            nlm: self,
            request,
            caller,
            xid: call.xid,
            is_message,
            must_retry_later: call.must_retry_later,
        };
        let results = handler.run_once(number, call.arguments, connection).await?;
        let route = caller.route();
        if !is_message {
            out.put_fixed(&results);
        } else if let Some(slot) = self.responses.try_take(route.client.ip()) {
            self.post(Task::Respond(route, nlm::response(number), results, slot));
        }
        Ok(())
    }

    async fn run_tasks(&self, service: &impl Readmit) {
        let mut task_receiver = self.task_receiver.lock().await;
        let mut running = FuturesUnordered::new();
        loop {
            tokio::select! {
                Some(task) = task_receiver.recv() => running.push(self.start_task(service, task)),
                Some(()) = running.next() => {}
            }
        }
    }

    fn start_task<'a>(&'a self, service: &'a impl Readmit, task: Task) -> BoxFuture<'a, ()> {
        match task {
            Task::AwaitLock(blocked) => Box::pin(self.await_lock(service, blocked)),
            Task::Respond(route, number, results, slot) => Box::pin(async move {
                self.remote.respond(route, number, &results).await;
                drop(slot);
            }),
            Task::Notify(host) => Box::pin(self.notify(host)),
            Task::Verify(host) => Box::pin(self.verify(host)),
        }
    }

    fn post(&self, task: Task) {
        // `self` owns the receiver, so this cannot fail.
        _ = self.tasks.send(task);
    }
}

impl NlmHandler<'_> {
    /// Runs a procedure and returns its results, unless the reply cache has or will have them.
    async fn run_once(
        &self,
        number: u32,
        arguments: Decoder<'_>,
        connection: ConnectionId,
    ) -> Result<Box<[u8]>, Refusal> {
        let cache = &self.nlm.replies;
        let contents = (
            number,
            PrincipalId::of(&self.caller.principal),
            arguments.rest(),
        );
        let key = cache.key(self.request.client(), self.xid, contents);
        let pending = loop {
            match cache.begin(key, connection, Instant::now()) {
                CacheLookup::Miss(pending) => break pending,
                CacheLookup::InProgress(duplicate) if duplicate.is_redundant => {
                    return Err(Refusal::Dropped);
                }
                CacheLookup::InProgress(duplicate) => _ = duplicate.ended.await,
                CacheLookup::Hit(results) => {
                    self.request.common.count(Event::ReplyCacheHit);
                    return Ok(results);
                }
            }
        };
        let results = self.run(number, arguments).await?;
        pending.finish(results.reduced(), connection, Instant::now());
        Ok(results.reduced().into())
    }

    async fn run(&self, number: u32, mut arguments: Decoder<'_>) -> Result<Message, Refusal> {
        // Every call but FREE_ALL starts with a cookie. If it is bad, so are the arguments.
        let cookie = arguments.clone().decode().unwrap_or(Netobj(b""));
        let results = |outcome: Result<(), Status>| Results {
            cookie,
            status: outcome.err().unwrap_or(Status::GRANTED),
        };
        let share_results = |outcome| ShareResults {
            results: results(outcome),
            sequence: 0,
        };
        Ok(match number {
            nlm::Test::NUMBER => {
                let outcome = self.test(arguments.decode()?).await;
                let holder = outcome.unwrap_or(None);
                let outcome = outcome.and(holder.map_or(Ok(()), |_| Err(Status::DENIED)));
                let results = results(outcome);
                TestResults { results, holder }.to_message()
            }
            nlm::Lock::NUMBER | nlm::NonMonitoredLock::NUMBER => {
                let mut call: nlm::Lock = arguments.decode()?;
                if number == nlm::NonMonitoredLock::NUMBER {
                    // A host without a monitor takes no callbacks either.
                    (call.block, call.state) = (false, 0);
                }
                let locking = self.acquire(call.region.caller, call.reclaim, self.lock(call));
                results(locking.await?).to_message()
            }
            nlm::Cancel::NUMBER => results(self.cancel(arguments.decode()?).await).to_message(),
            nlm::Unlock::NUMBER => results(self.unlock(arguments.decode()?).await).to_message(),
            // The server waits for no other server's lock.
            nlm::Granted::NUMBER => {
                arguments.decode::<nlm::Granted>()?;
                results(Err(Status::DENIED)).to_message()
            }
            nlm::Share::NUMBER => {
                let call: nlm::Share = arguments.decode()?;
                let sharing = self.acquire(call.caller, call.reclaim, self.share(call));
                share_results(sharing.await?).to_message()
            }
            nlm::Unshare::NUMBER => {
                share_results(self.unshare(arguments.decode()?).await).to_message()
            }
            nlm::FreeAll::NUMBER => {
                self.nlm.free_all(self.caller.peer(), arguments.decode()?);
                Message::new()
            }
            _ => return Err(Refusal::ProcedureUnavailable),
        })
    }
}

/// The form in which a procedure is called, and the number of its synchronous form.
enum Form {
    Call(u32),
    Message(u32),
    Response(u32),
}

impl Form {
    fn of(number: u32) -> Self {
        let asynchronous = || nlm::Test::NUMBER..=nlm::Granted::NUMBER;
        if let Some(base) = asynchronous().find(|&base| nlm::message(base) == number) {
            Self::Message(base)
        } else if let Some(base) = asynchronous().find(|&base| nlm::response(base) == number) {
            Self::Response(base)
        } else {
            Self::Call(number)
        }
    }
}

/// Whether this call is for [`Nlm::monitor_call`]. Those touch no export, and may come from a port
/// or an address that is not admitted.
pub(crate) fn is_monitor_call(procedure: Procedure) -> bool {
    procedure.program == nsm::PROGRAM
        || (procedure.program, procedure.number) == (nlm::PROGRAM, nlm::StatusChanged::NUMBER)
}

/// The call's account and the most that its reply can take. `account_of` maps a handle to its
/// account.
pub(crate) fn demand(
    procedure: Procedure,
    mut arguments: Decoder<'_>,
    account_of: &dyn Fn(&[u8]) -> u64,
) -> Demand {
    let file = match Form::of(procedure.number) {
        _ if is_monitor_call(procedure) => None,
        Form::Call(number) | Form::Message(number) => file_of(number, &mut arguments),
        Form::Response(_) => None,
    };
    Demand {
        account: file.map(|file| account_of(file.0)),
        reply_bytes: Demand::SMALL.reply_bytes + Netobj::BYTES_MAX,
    }
}

fn file_of<'a>(number: u32, arguments: &mut Decoder<'a>) -> Option<Netobj<'a>> {
    Some(match number {
        nlm::Test::NUMBER => arguments.decode::<nlm::Test>().ok()?.region.file,
        nlm::Lock::NUMBER | nlm::NonMonitoredLock::NUMBER => {
            arguments.decode::<nlm::Lock>().ok()?.region.file
        }
        nlm::Cancel::NUMBER => arguments.decode::<nlm::Cancel>().ok()?.region.file,
        nlm::Unlock::NUMBER => arguments.decode::<nlm::Unlock>().ok()?.region.file,
        nlm::Share::NUMBER | nlm::Unshare::NUMBER => arguments.decode::<nlm::Share>().ok()?.file,
        _ => return None,
    })
}

const REPLIES_MAX: usize = 16 * 1024;
/// A response beyond these limits is not sent, and its client asks again.
const RESPONSES_MAX: usize = 4096;
const HOST_RESPONSES_MAX: usize = 256;
