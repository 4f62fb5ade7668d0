//! A client ID with its session, opens and locks, and making a call under it.
//!
//! `open` and `locks` get state from the server, which `open_state` records. `recovery` replaces
//! the session, and reclaims that state when the server has lost it. `renewal` keeps the lease
//! alive, and `delegation` returns delegations.

pub(super) mod delegation;
mod locks;
pub(super) mod open;
pub(super) mod open_state;
mod recovery;
pub(super) mod renewal;

use std::collections::HashMap;
use std::io::ErrorKind;
use std::iter;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use flitfs_nfs::v4::{self, Operation, SessionId, Status};
use flitfs_rpc as rpc;
use futures_util::FutureExt;
use open::OpenOwner;
use parking_lot::Mutex;
use recovery::Registration;
use tokio::sync::Semaphore;
use tracing::{debug, warn};

use crate::connection::{Backoff, Connection};
use crate::v4::backchannel::{Backchannel, PATH_FLAGS, REVOCATION_FLAGS};
use crate::v4::compound::{Compound, CompoundReply, PROCEDURE};
use crate::v4::delegations::boot_time;
use crate::v4::session::{SequenceOutcome, Session};
use crate::v4::slots::SLOTS_MAX;
use crate::{Cause, Version};

/// A client ID with all that the server holds under it. It outlasts restarts of the server.
pub(crate) struct Lease {
    pub(in crate::v4) connection: Connection,
    version: Version,
    pub(in crate::v4) backchannel: Arc<Backchannel>,
    /// The session that calls may use. State has been reclaimed before one is put here.
    pub(in crate::v4) session: Mutex<Option<Arc<Session>>>,
    /// Locked by the task that replaces the session.
    pub(in crate::v4) registration: Arc<tokio::sync::Mutex<Registration>>,
    /// Bounds the work of [`Self::change_state`].
    state_changes: Arc<Semaphore>,
    /// Counts the failed tries at replacing the session.
    pub(in crate::v4) failed_recoveries: AtomicU64,
    pub(in crate::v4) owners: Mutex<HashMap<u64, Weak<OpenOwner>>>,
    pub(in crate::v4) next_owner: AtomicU64,
    period: Mutex<Duration>,
    /// Whether a call has renewed the lease since the renewal task last checked.
    pub(in crate::v4) was_renewed: AtomicBool,
    /// Whether the present grace period has been logged.
    pub(in crate::v4) has_warned_of_grace: AtomicBool,
    /// Whether the lease is being ended. Calls that get DELAY or GRACE are then not retried.
    pub(in crate::v4) is_ending: AtomicBool,
    pub(in crate::v4) has_ended: AtomicBool,
}

impl Lease {
    /// A lease that the server learns of with the first call.
    pub(in crate::v4) fn new(
        connection: Connection,
        version: Version,
        backchannel: Arc<Backchannel>,
    ) -> Self {
        Self {
            connection,
            version,
            backchannel,
            session: Mutex::default(),
            registration: Arc::new(Registration::new().into()),
            state_changes: Arc::new(Semaphore::new(STATE_CHANGES_MAX)),
            failed_recoveries: AtomicU64::default(),
            owners: Mutex::default(),
            next_owner: AtomicU64::default(),
            period: Mutex::new(DEFAULT_PERIOD),
            was_renewed: AtomicBool::default(),
            has_warned_of_grace: AtomicBool::default(),
            is_ending: AtomicBool::default(),
            has_ended: AtomicBool::default(),
        }
    }

    pub(crate) fn version(&self) -> Version {
        self.version
    }

    pub(in crate::v4) fn minor_version(&self) -> u32 {
        if self.version == Version::V4_1 { 1 } else { 2 }
    }

    /// How long the server keeps our state without hearing from us.
    pub(in crate::v4) fn period(&self) -> Duration {
        *self.period.lock()
    }

    pub(in crate::v4) fn set_period(&self, period: Duration) {
        *self.period.lock() = period.clamp(PERIOD_MIN, PERIOD_MAX);
        self.delegations().shorten_trust(self.period());
        self.backchannel.wake_renewal_task();
    }

    /// The open owners that are alive.
    pub(in crate::v4) fn owners(&self) -> Vec<Arc<OpenOwner>> {
        let owners = self.owners.lock();
        owners.values().filter_map(Weak::upgrade).collect()
    }

    /// The present session, unless it is broken.
    pub(in crate::v4) fn usable_session(&self) -> Option<Arc<Session>> {
        let session = self.session.lock().clone();
        session.filter(|session| !session.is_broken())
    }

    /// The present session, or a new one in place of one that is broken.
    pub(in crate::v4) async fn session(self: &Arc<Self>) -> Result<Arc<Session>, Cause> {
        match self.usable_session() {
            Some(session) => Ok(session),
            None => self.recover().boxed().await,
        }
    }

    /// Does `work`, which opens, locks or unlocks, to its end once it has begun.
    pub(in crate::v4) async fn change_state<T: 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> T {
        self.connection.run_bounded(&self.state_changes, work).await
    }

    /// The tries that a call gets while the server rejects its stateids. A hard client counts anew
    /// after each restart of the server.
    pub(in crate::v4) fn tries(&self) -> impl Iterator<Item = ()> {
        let mut count = 0;
        let mut last_epoch = None;
        iter::from_fn(move || {
            if count > 0 && self.connection.rpc.is_hard() {
                let epoch = self.usable_session().map(|session| session.epoch);
                if epoch.is_none() || epoch != last_epoch {
                    count = 0;
                }
                last_epoch = epoch;
            }
            count += 1;
            (count <= TRIES_MAX).then_some(())
        })
    }

    /// Repeats `release` for as long as it times out. If the client gave up instead, its renewals
    /// of the lease would keep the state alive for as long as it runs.
    async fn retry_through_outage<F>(&self, release: impl Fn() -> F) -> Result<(), Cause>
    where
        F: Future<Output = Result<(), Cause>>,
    {
        let mut backoff = Backoff::default();
        while let Err(cause) = release().await {
            if cause.kind() != ErrorKind::TimedOut || self.is_ending.load(Ordering::Relaxed) {
                return Err(cause);
            }
            backoff.pause(Duration::MAX).await;
        }
        Ok(())
    }

    /// Makes a call, through reconnects, restarts and grace periods.
    pub(in crate::v4) async fn call(
        self: &Arc<Self>,
        mut call: Compound,
    ) -> Result<CompoundReply<'_>, Cause> {
        let mut backoff = Backoff::default();
        loop {
            let session = self.session().await?;
            if let Some(answer) = self.call_in(&session, &mut call).await? {
                return Ok(answer);
            }
            self.pause_after_loss(&mut backoff).await?;
        }
    }

    /// Pauses after a session was lost, or fails if that has happened too often and for too long.
    /// Time alone is no reason to fail: a call may sit out a grace period between two restarts.
    pub(in crate::v4) async fn pause_after_loss(&self, backoff: &mut Backoff) -> Result<(), Cause> {
        let wait_max = match backoff.pauses {
            ..TRIES_MAX => Duration::MAX,
            _ => self.connection.retry_timeout(),
        };
        if !backoff.pause(wait_max).await {
            return Err(STATE_LOST_REPEATEDLY);
        }
        Ok(())
    }

    /// Makes a call, and again while the server answers DELAY or GRACE. Returns `None` if the
    /// session breaks.
    pub(in crate::v4) async fn call_in(
        self: &Arc<Self>,
        session: &Arc<Session>,
        call: &mut Compound,
    ) -> Result<Option<CompoundReply<'_>>, Cause> {
        let mut delays = Backoff::default();
        let mut grace = Backoff::default();
        let mut lost_replies = 0;
        loop {
            let sent = boot_time();
            let exchanged = self.exchange(session, call).await;
            if session.is_broken() {
                self.backchannel.note_broken(session);
            }
            let (reply, flags) = match exchanged? {
                SequenceOutcome::Answered(reply, flags) => {
                    self.was_renewed.store(true, Ordering::Relaxed);
                    self.backchannel.note_flags(flags.unwrap_or(0));
                    if let Some(flags) = flags {
                        let is_bad = flags & (PATH_FLAGS | REVOCATION_FLAGS) != 0;
                        self.delegations().note_renewal(sent, self.period(), is_bad);
                    }
                    (reply, flags.unwrap_or(0))
                }
                SequenceOutcome::Again { may_have_run } => {
                    call.may_have_run |= may_have_run;
                    if session.is_broken() {
                        return Ok(None);
                    }
                    lost_replies += 1;
                    let size = call.reply_size();
                    for (rpc, watch) in Vec::from_iter(self.connection.all()) {
                        if let Some(watch) = watch {
                            watch
                                .note_lost_replies(rpc, &size, lost_replies)
                                .boxed()
                                .await;
                        }
                    }
                    let after = self.connection.retry_timeout();
                    if !delays.pause(after).await {
                        // The call ran each time, and each time its reply was lost.
                        return Err(Cause::Rpc(rpc::Error::TimedOut { after, cause: None }));
                    }
                    continue;
                }
            };
            let mut answer = CompoundReply::new(reply, &self.connection, session.epoch)?;
            answer.may_be_second_run = call.may_have_run;
            answer.reports_revocation = flags & REVOCATION_FLAGS != 0;
            if let Some(credential) = &call.credential {
                answer.uid = credential.uid();
            }
            let tries_again = match answer.status {
                None => false,
                _ if call.has_changed(answer.successes) || session.is_broken() => false,
                _ if self.is_ending.load(Ordering::Relaxed) => false,
                Some(Status::DELAY) => delays.pause(self.connection.slow_call_timeout()).await,
                Some(Status::GRACE) => self.wait_for_grace(&mut grace).await,
                Some(_) => false,
            };
            if !tries_again {
                return Ok(Some(answer));
            }
        }
    }

    /// Calls an operation that stands alone, outside any session, over the first connection of
    /// `connection`.
    pub(in crate::v4) async fn call_sessionless<'l>(
        &self,
        connection: &'l Connection,
        operation: &(impl Operation + Sync),
    ) -> Result<CompoundReply<'l>, Cause> {
        let call = Compound::new().then(operation).expecting(NAMES_BYTES_MAX);
        let message = call.encode(self.minor_version(), None);
        let first = connection.first_only();
        let mut backoff = Backoff::default();
        loop {
            let reply = first
                .send_as(
                    &connection.credential,
                    PROCEDURE,
                    &message,
                    call.reply_size(),
                )
                .await;
            let answer = CompoundReply::new(
                reply.map_err(|error| connection.error_cause(error))?,
                connection,
                0,
            )?;
            let is_delayed = matches!(answer.status, Some(Status::DELAY | Status::BACK_CHAN_BUSY));
            if !is_delayed || !backoff.pause(connection.retry_timeout()).await {
                return Ok(answer);
            }
        }
    }

    /// Tells the server that `connection` carries these channels of a session.
    pub(in crate::v4) async fn bind<'l>(
        &self,
        connection: &'l Connection,
        session: SessionId,
        direction: v4::Direction,
    ) -> Result<CompoundReply<'l>, Cause> {
        let bind = v4::BindConnToSession {
            session,
            direction,
            rdma_mode: false,
        };
        self.call_sessionless(connection, &bind).await
    }

    /// Fails unless `other` leads to the same server, which alone knows our session.
    pub(crate) async fn check_same_server(
        self: &Arc<Self>,
        other: &Connection,
    ) -> Result<(), Cause> {
        for _ in 0..TRIES_MAX {
            let session = self.session().await?;
            let answer = self.bind(other, session.id, v4::Direction::Fore).await?;
            if answer.status.is_none() {
                return Ok(());
            }
            // The session may have ended meanwhile, by a restart or while we were suspended.
            self.call(Compound::new()).await?.check()?;
            if !session.is_broken() {
                return Err(Cause::OtherServer);
            }
        }
        Err(STATE_LOST_REPEATEDLY)
    }

    pub(in crate::v4) fn check_not_ended(&self) -> Result<(), Cause> {
        if self.has_ended.load(Ordering::Relaxed) {
            return Err(Cause::Rpc(rpc::Error::Closed));
        }
        Ok(())
    }

    async fn exchange(
        self: &Arc<Self>,
        session: &Arc<Session>,
        call: &Compound,
    ) -> Result<SequenceOutcome, Cause> {
        let slot = session.slots.take().await;
        if session.is_broken() {
            // The call that broke the session may have waited a whole timeout. Each call that was
            // queued for a slot would otherwise wait as long again.
            self.connection.check_alive()?;
            return Ok(SequenceOutcome::Again {
                may_have_run: false,
            });
        }
        let sequence = session.sequence(&slot, call.has_change());
        let message = call.encode(self.minor_version(), Some(&sequence));
        let size = call.reply_size();
        let credential = call.credential.clone();
        let lease = self.clone();
        let session = session.clone();
        let exchange = async move {
            let connection = &lease.connection;
            let credential = credential.as_ref().unwrap_or(&connection.credential);
            session
                .exchange(connection, credential, slot, message, size)
                .await
        };
        self.connection.run_to_completion(exchange).await
    }

    /// Pauses for the grace period, and returns whether to try again. It usually lasts one lease,
    /// and Linux draws it out to two at most.
    async fn wait_for_grace(&self, backoff: &mut Backoff) -> bool {
        let period = self.period();
        if !self.has_warned_of_grace.swap(true, Ordering::Relaxed) {
            warn!(
                "the server has restarted, and is letting its clients reclaim their locks; waiting \
                 for that grace period to end, which may take about {} s",
                period.as_secs()
            );
        }
        debug!("the grace period goes on");
        let wait_max = self.connection.retry_timeout().saturating_add(2 * period);
        backoff.pause(wait_max).await
    }
}

pub(in crate::v4) const STATE_LOST_REPEATEDLY: Cause =
    Cause::Protocol("it keeps forgetting our session or our opens");

/// How often one call may find that the server has just lost its state.
const TRIES_MAX: usize = 8;
/// Enough to keep every slot of a session busy.
const STATE_CHANGES_MAX: usize = SLOTS_MAX as usize;

/// Linux's lease time, which is assumed until the server has told its own.
const DEFAULT_PERIOD: Duration = Duration::from_secs(90);
const PERIOD_MIN: Duration = Duration::from_secs(1);
/// The longest lease time that Linux can be set to.
const PERIOD_MAX: Duration = Duration::from_secs(3600);
/// Room for the server's names for itself in EXCHANGE_ID.
const NAMES_BYTES_MAX: usize = 3 * v4::OPAQUE_BYTES_MAX;
