//! Locks that are waited for.
//!
//! A blocking LOCK that is denied is answered BLOCKED, and becomes a task. The lock table wakes the
//! task when the lock may be free. The task then takes it, and calls the client's
//! GRANTED. Meanwhile the client may repeat its LOCK, as Linux does every 30 s, or CANCEL it. Those
//! calls and the task take turns.
//!
//! The tasks that want the same lock form a queue, and only the first of them tries for it.
//! Otherwise each release would make all of them open the file, although only one can succeed.
//!
//! A grant is undone only if the client cannot believe that it has the lock: when it cancels,
//! when it declines the first GRANTED that can have reached it, or when none can have. A client
//! also declines the repetition of a GRANTED that it has accepted, so after that the lock is kept.
//!
//! GRANTED names a lock and not a request. So it is no longer repeated once the owner has changed
//! that lock: the owner may be waiting for it again, and would take the repetition for a new grant.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use flitfs_fs::{ByteRange, Lock, LockKind};
use flitfs_nfs::Request;
use flitfs_nfs::nlm::{self, Granted, Netobj, Region, Results, Status};
use flitfs_nfs::v3::Handle;
use flitfs_rpc::Error;
use flitfs_runtime::RateLimitedLog;
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};
use tokio::time::{Instant, sleep, timeout};

use super::attempt::{Attempt, WantedLock};
use super::hosts::BusyHost;
use super::queues::Queues;
use super::remote::{CALL_TIMEOUT, Service};
use super::slots::{Slot, Slots};
use super::{Caller, Nlm, NlmHandler, Readmit, Task, convert};
use crate::export::FileId;
use crate::state::{ClientId, Limit, LockConflict, LockOwner, limits};

pub(super) struct BlockedLocks {
    by_client: Mutex<HashMap<ClientId, Vec<Arc<BlockedLock>>>>,
    queues: Queues<(FileId, Lock)>,
    slots: Slots,
    next_cookie: AtomicU32,
    log: RateLimitedLog,
}

pub(super) struct BlockedLock {
    wanted: WantedLock,
    host: BusyHost,
    caller: Caller,
    /// Whether the client has used the asynchronous form, and so expects GRANTED_MSG.
    is_message: bool,
    original: OwnedRegion,
    /// Pairs GRANTED_RES with GRANTED_MSG. macOS would take 8 bytes for a cookie of its own.
    cookie: [u8; 4],
    /// Held during each try at the lock, and while a grant is undone.
    turn: tokio::sync::Mutex<()>,
    /// Whose lock was in the way at the last try. `None` stands for a local process.
    blocker: Mutex<Option<LockOwner>>,
    may_be_free: Notify,
    /// Whether the task has taken the lock.
    is_granted: AtomicBool,
    answer: SetOnce<Status>,
    ended: SetOnce<()>,
    _slot: Slot,
}

/// The parts of a [`Region`] that GRANTED must repeat, and that are kept nowhere else.
struct OwnedRegion {
    file: Box<[u8]>,
    owner: Box<[u8]>,
    svid: i32,
    offset: u64,
    length: u64,
}

impl BlockedLocks {
    pub(super) fn new() -> Self {
        Self {
            by_client: Mutex::default(),
            queues: Queues::new(),
            slots: Slots::new(limits::BLOCKED_LOCKS.max, limits::HOST_BLOCKED_LOCKS.max),
            next_cookie: 0.into(),
            log: RateLimitedLog::new(LOG_INTERVAL),
        }
    }

    /// Has the tasks of `owner` try again for their locks on `file`.
    pub(super) fn wake(&self, client: ClientId, owner: &[u8], file: Handle) {
        for blocked in self.by_client.lock().get(&client).into_iter().flatten() {
            if *blocked.wanted.owner.name == *owner && *blocked.original.file == *file.as_bytes() {
                blocked.may_be_free.notify_one();
            }
        }
    }

    /// GRANTED_RES.
    pub(super) fn answer(&self, sender: IpAddr, Results { cookie, status }: Results<'_>) {
        for blocked in self.by_client.lock().values().flatten() {
            if blocked.cookie == cookie.0 && blocked.host.client.host == sender {
                _ = blocked.answer.set(status);
            }
        }
    }

    /// Stops repeating GRANTED for the locks that `owner` is about to change.
    pub(super) fn end_granted(&self, owner: &LockOwner, file: FileId, range: ByteRange) {
        for blocked in self.of_owner(owner) {
            let wanted = &blocked.wanted;
            if blocked.is_granted.load(SeqCst)
                && wanted.file == file
                && convert::overlap(wanted.lock.range, range)
            {
                self.end(&blocked);
            }
        }
    }

    pub(super) fn end_all(&self, client: ClientId) {
        let removed = self.by_client.lock().remove(&client);
        for blocked in removed.into_iter().flatten() {
            _ = blocked.ended.set(());
        }
    }

    fn end(&self, blocked: &Arc<BlockedLock>) {
        _ = blocked.ended.set(());
        let client = blocked.host.client.id;
        let mut by_client = self.by_client.lock();
        let siblings = by_client.entry(client).or_default();
        siblings.retain(|other| !Arc::ptr_eq(other, blocked));
        if siblings.is_empty() {
            by_client.remove(&client);
        }
    }

    fn of_owner(&self, owner: &LockOwner) -> Vec<Arc<BlockedLock>> {
        let by_client = self.by_client.lock();
        let blocked = by_client.get(&owner.client.id).into_iter().flatten();
        let blocked = blocked.filter(|blocked| blocked.wanted.owner == *owner);
        blocked.cloned().collect()
    }

    /// The limit that keeps one more lock from being blocked.
    fn reached_limit(&self) -> Limit {
        if self.slots.is_full() {
            limits::BLOCKED_LOCKS
        } else {
            limits::HOST_BLOCKED_LOCKS
        }
    }
}

impl NlmHandler<'_> {
    /// A LOCK whose client will wait.
    pub(super) async fn lock_or_block(
        &self,
        host: BusyHost,
        wanted: WantedLock,
        region: &Region<'_>,
    ) -> Result<(), Status> {
        let Self { nlm, request, .. } = *self;
        let Some((blocked, is_new)) = self.find_or_add_blocked(host, &wanted, region) else {
            return match wanted.try_take(&nlm.state, request, Attempt::Once).await? {
                None => Ok(()),
                Some(_) => Err(convert::status(request, nlm.blocked.reached_limit().into())),
            };
        };
        let _turn = blocked.turn.lock().await;
        let outcome = match wanted.try_take(&nlm.state, request, Attempt::Once).await {
            Ok(None) => Ok(()),
            Ok(Some(conflict)) => Err(nlm.block_behind(&blocked, conflict).await),
            Err(status) => Err(status),
        };
        if !is_new {
            // This try has taken the task off the lock table's list of waiters.
            blocked.may_be_free.notify_one();
        }
        if outcome != Err(Status::BLOCKED) {
            // A grant that has been made already must still reach the client, or be undone.
            if is_new || outcome.is_ok() || outcome == Err(Status::DEADLCK) {
                nlm.blocked.end(&blocked);
            }
        } else if blocked.ended.initialized() {
            return Err(Status::DENIED_GRACE_PERIOD);
        } else if is_new {
            nlm.post(Task::AwaitLock(blocked.clone()));
        }
        outcome
    }

    /// Returns the entry for `wanted` and whether it is new, or `None` if there is no room for it.
    fn find_or_add_blocked(
        &self,
        host: BusyHost,
        wanted: &WantedLock,
        region: &Region<'_>,
    ) -> Option<(Arc<BlockedLock>, bool)> {
        let table = &self.nlm.blocked;
        let client = host.client.id;
        let mut by_client = table.by_client.lock();
        let mut siblings = by_client.get(&client).into_iter().flatten();
        if let Some(known) = siblings.find(|blocked| blocked.wanted == *wanted) {
            return Some((known.clone(), false));
        }
        let blocked = Arc::new(BlockedLock {
            _slot: table.slots.try_take(host.client.host)?,
            wanted: wanted.clone(),
            host,
            caller: self.caller.clone(),
            is_message: self.is_message,
            original: OwnedRegion {
                file: region.file.0.into(),
                owner: region.owner.0.into(),
                svid: region.svid,
                offset: region.offset,
                length: region.length,
            },
            cookie: table.next_cookie.fetch_add(1, SeqCst).to_be_bytes(),
            turn: Default::default(),
            blocker: Mutex::default(),
            may_be_free: Notify::new(),
            is_granted: false.into(),
            answer: SetOnce::new(),
            ended: SetOnce::new(),
        });
        by_client.entry(client).or_default().push(blocked.clone());
        Some((blocked, true))
    }
}

impl Nlm {
    /// Stops waiting for the locks of `owner` on exactly this range.
    pub(super) async fn cancel(&self, owner: &LockOwner, file: FileId, range: ByteRange) {
        for blocked in self.blocked.of_owner(owner) {
            if (blocked.wanted.file, blocked.wanted.lock.range) == (file, range) {
                self.give_up(&blocked).await;
            }
        }
    }

    pub(super) async fn await_lock(&self, service: &impl Readmit, blocked: Arc<BlockedLock>) {
        if self.take_in_order(service, &blocked).await.is_some() {
            let may_be_held = tokio::select! {
                biased;
                _ = blocked.ended.wait() => return,
                may_be_held = self.tell_granted(&blocked) => may_be_held,
            };
            if !may_be_held {
                self.give_up(&blocked).await;
            }
        }
        self.blocked.end(&blocked);
    }

    async fn give_up(&self, blocked: &Arc<BlockedLock>) {
        let WantedLock { owner, file, lock } = &blocked.wanted;
        let _turn = blocked.turn.lock().await;
        if !blocked.ended.initialized() {
            self.state.undo_grant(owner, *file, *lock).await;
            self.blocked.end(blocked);
        }
    }

    /// Like [`Self::take_when_free`], but after the earlier waiters for the same lock.
    async fn take_in_order(&self, service: &impl Readmit, blocked: &BlockedLock) -> Option<()> {
        let WantedLock { owner, file, lock } = &blocked.wanted;
        // The earlier waiters may be waiting for this very owner.
        let _first = if self.state.has_lock(owner, *file).await {
            None
        } else {
            tokio::select! {
                _ = blocked.ended.wait() => return None,
                first = self.blocked.queues.enter((*file, *lock)) => Some(first),
            }
        };
        self.take_when_free(service, blocked).await
    }

    /// Returns `None` if the lock is no longer wanted, or cannot be had. The client learns why when
    /// it next repeats its LOCK.
    async fn take_when_free(&self, service: &impl Readmit, blocked: &BlockedLock) -> Option<()> {
        loop {
            let turn = blocked.turn.lock().await;
            if blocked.ended.initialized() {
                return None;
            }
            let (state, wanted) = (self.state.clone(), blocked.wanted.clone());
            let attempt = service.readmit(&blocked.caller, move |request| {
                Box::pin(async move { wanted.try_take(&state, request, Attempt::Grant).await })
            });
            match attempt.await? {
                Ok(None) => {
                    blocked.is_granted.store(true, SeqCst);
                    return Some(());
                }
                Ok(Some(conflict)) => *blocked.blocker.lock() = conflict.owner,
                Err(Status::DENIED_GRACE_PERIOD) if !blocked.host.client.lease.has_ended() => {}
                Err(_) => return None,
            }
            drop(turn);
            let is_behind_local_process = blocked.blocker.lock().is_none();
            tokio::select! {
                _ = blocked.ended.wait() => {}
                () = sleep(LOCAL_POLL), if is_behind_local_process => {}
                _ = timeout(POLL, blocked.may_be_free.notified()), if !is_behind_local_process => {}
            }
        }
    }

    /// Calls GRANTED until the client answers. Returns whether it may believe that it has the lock.
    async fn tell_granted(&self, blocked: &BlockedLock) -> bool {
        let host = &blocked.host;
        let deadline = Instant::now() + GRANTED_RETRY_PERIOD;
        let mut deliveries = 0;
        while Instant::now() < deadline {
            let sent = match self.remote.find::<Granted>(host.route).await {
                Ok(lock_manager) => {
                    let sent = blocked.send_granted(&lock_manager).await;
                    deliveries += u32::from(!sent.as_ref().is_err_and(is_refused));
                    sent
                }
                Err(error) => Err(error),
            };
            if let Err(error) = sent {
                self.blocked.log.warn(format_args!(
                    "cannot tell {} that its lock is free, so it must wait until it asks again: \
                     {error}",
                    host.client.host
                ));
            }
            if let Ok(&status) = timeout(CALL_TIMEOUT, blocked.answer.wait()).await {
                return status == Status::GRANTED || deliveries > 1;
            }
        }
        deliveries > 0
    }

    /// Notes what `blocked` is waiting for, and returns the status of its LOCK.
    async fn block_behind(&self, blocked: &Arc<BlockedLock>, conflict: LockConflict) -> Status {
        *blocked.blocker.lock() = conflict.owner;
        // The cycle may pass through a stalled export, which must not hold this call up.
        match timeout(DEADLOCK_CHECK_MAX, self.is_deadlocked(blocked)).await {
            Ok(Some(())) => Status::DEADLCK,
            _ => Status::BLOCKED,
        }
    }

    /// Returns `Some` if the owner of `blocked` is waiting for itself, through other NLM owners.
    async fn is_deadlocked(&self, blocked: &Arc<BlockedLock>) -> Option<()> {
        let mut chain = Vec::new();
        let mut waiting = blocked.clone();
        while chain.len() < DEADLOCK_OWNERS_MAX {
            let holder = waiting.blocker.lock().clone()?;
            chain.push((waiting, holder.clone()));
            if holder == blocked.wanted.owner {
                // A holder may have unlocked since it was noted.
                for (waiting, holder) in chain {
                    let WantedLock { file, lock, .. } = waiting.wanted;
                    let is_in_the_way = self.state.is_in_the_way(&holder, file, lock).await;
                    is_in_the_way.then_some(())?;
                }
                return Some(());
            }
            waiting = self.blocked.of_owner(&holder).pop()?;
        }
        None
    }
}

impl BlockedLock {
    async fn send_granted(&self, lock_manager: &Service) -> Result<(), Error> {
        let original = &self.original;
        let granted = Granted(nlm::Test {
            cookie: Netobj(&self.cookie),
            exclusive: self.wanted.lock.kind == LockKind::Exclusive,
            region: Region {
                caller: Netobj(&self.host.client.name.owner),
                file: Netobj(&original.file),
                owner: Netobj(&original.owner),
                svid: original.svid,
                offset: original.offset,
                length: original.length,
            },
        });
        if self.is_message {
            return lock_manager
                .send(nlm::message(Granted::NUMBER), &granted)
                .await;
        }
        let reply = lock_manager.call(&granted).await?;
        _ = self.answer.set(reply.decode::<Results>()?.status);
        Ok(())
    }
}

fn is_refused(error: &Error) -> bool {
    matches!(error, Error::Io(error) if error.kind() == ErrorKind::ConnectionRefused)
}

/// How often a lock is tried for without a wake-up, which the lock table omits when it is full.
const POLL: Duration = Duration::from_secs(5);
/// How often a local process's lock is tried for. Nothing tells the server when that is released.
const LOCAL_POLL: Duration = Duration::from_millis(100);
/// For how long GRANTED is repeated. A client that it cannot reach repeats its LOCK in that time.
const GRANTED_RETRY_PERIOD: Duration = Duration::from_secs(90);
/// The longest cycle that is found, as in Linux.
const DEADLOCK_OWNERS_MAX: usize = 10;
const DEADLOCK_CHECK_MAX: Duration = Duration::from_secs(1);
const LOG_INTERVAL: Duration = Duration::from_secs(60);
