//! Our standing with a server, and making a call under it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use flitfs_nfs::v4::{self, Operation, SessionId, Status};
use flitfs_rpc as rpc;
use tracing::{debug, warn};

use super::backchannel::Backchannel;
use super::compound::{Answer, Compound, PROCEDURE};
use super::open::{Owner, TRIES_MAX};
use super::recovery::Registration;
use super::session::{Exchanged, Session};
use crate::link::{Backoff, Link};
use crate::task::lock;
use crate::{Cause, Version};

/// A client ID with all that the server holds under it. It outlasts restarts of the server.
pub(crate) struct Lease {
    pub(super) link: Link,
    version: Version,
    pub(super) backchannel: Arc<Backchannel>,
    /// The session that calls may use. State has been reclaimed before one is put here.
    pub(super) session: Mutex<Option<Arc<Session>>>,
    /// Whoever replaces the session holds this.
    pub(super) registration: tokio::sync::Mutex<Registration>,
    /// Counts the tries at that which failed.
    pub(super) failed_recoveries: AtomicU64,
    pub(super) owners: Mutex<HashMap<u64, Weak<Owner>>>,
    pub(super) next_owner: AtomicU64,
    period: Mutex<Duration>,
    /// Whether a call has renewed it since the keeper last looked.
    pub(super) was_renewed: AtomicBool,
    /// Whether the user knows of the present grace period.
    pub(super) has_told_of_grace: AtomicBool,
    /// Once it is being ended, no call waits for the server's good time.
    pub(super) is_ending: AtomicBool,
    pub(super) has_ended: AtomicBool,
}

impl Lease {
    /// It reaches the server with the first call.
    pub(super) fn new(link: Link, version: Version, backchannel: Arc<Backchannel>) -> Self {
        Self {
            link,
            version,
            backchannel,
            session: Mutex::default(),
            registration: Registration::new().into(),
            failed_recoveries: AtomicU64::default(),
            owners: Mutex::default(),
            next_owner: AtomicU64::default(),
            period: Mutex::new(USUAL_PERIOD),
            was_renewed: AtomicBool::default(),
            has_told_of_grace: AtomicBool::default(),
            is_ending: AtomicBool::default(),
            has_ended: AtomicBool::default(),
        }
    }

    pub(crate) fn version(&self) -> Version {
        self.version
    }

    pub(super) fn minor_version(&self) -> u32 {
        if self.version == Version::V4_1 { 1 } else { 2 }
    }

    /// How long the server keeps our state without hearing from us.
    pub(super) fn period(&self) -> Duration {
        *lock(&self.period)
    }

    pub(super) fn set_period(&self, period: Duration) {
        *lock(&self.period) = period.clamp(PERIOD_MIN, PERIOD_MAX);
        self.backchannel.wake_keeper();
    }

    /// Those who may have a file open.
    pub(super) fn owners(&self) -> Vec<Arc<Owner>> {
        let owners = lock(&self.owners);
        owners.values().filter_map(Weak::upgrade).collect()
    }

    /// The present session, unless it is broken.
    pub(super) fn sound_session(&self) -> Option<Arc<Session>> {
        let session = lock(&self.session).clone();
        session.filter(|session| !session.is_broken())
    }

    /// The present session, or a new one in place of one that is broken.
    pub(super) async fn session(self: &Arc<Self>) -> Result<Arc<Session>, Cause> {
        match self.sound_session() {
            Some(session) => Ok(session),
            None => self.link.see_through(self.clone().recover()).await,
        }
    }

    /// Makes a call, through reconnects, restarts and grace periods.
    pub(super) async fn call(self: &Arc<Self>, mut call: Compound) -> Result<Answer<'_>, Cause> {
        let mut backoff = Backoff::default();
        loop {
            let session = self.session().await?;
            if let Some(answer) = self.call_in(&session, &mut call).await? {
                return Ok(answer);
            }
            self.pause_after_loss(&mut backoff).await?;
        }
    }

    /// Waits before the next session. Time alone does not show that the server keeps forgetting
    /// them: a call may sit out a grace period between two restarts.
    pub(super) async fn pause_after_loss(&self, backoff: &mut Backoff) -> Result<(), Cause> {
        let patience = match backoff.pauses {
            ..TRIES_MAX => Duration::MAX,
            _ => self.link.timeout,
        };
        backoff.pause(patience).await.then_some(()).ok_or(FORGETFUL)
    }

    /// Makes a call, and again while the server puts it off. Returns `None` if the session breaks.
    pub(super) async fn call_in(
        self: &Arc<Self>,
        session: &Arc<Session>,
        call: &mut Compound,
    ) -> Result<Option<Answer<'_>>, Cause> {
        let (mut delays, mut grace) = (Backoff::default(), Backoff::default());
        let mut lost_replies = 0;
        loop {
            let reply = match self.exchange(session, call).await? {
                Exchanged::Answered(reply, flags) => {
                    self.was_renewed.store(true, Ordering::Relaxed);
                    self.backchannel.raise(flags);
                    reply
                }
                Exchanged::Again { may_have_run } => {
                    call.may_have_run |= may_have_run;
                    if session.is_broken() {
                        return Ok(None);
                    }
                    lost_replies += 1;
                    if let Some(watch) = &self.link.mtu_watch {
                        let (rpc, size) = (&self.link.rpc, call.reply_size());
                        watch.note_lost_replies(rpc, &size, lost_replies).await;
                    }
                    let after = self.link.timeout;
                    if !delays.pause(after).await {
                        // Each time it ran, and its reply was lost.
                        return Err(Cause::Rpc(rpc::Error::TimedOut { after, cause: None }));
                    }
                    continue;
                }
            };
            let mut answer = Answer::new(reply, &self.link, session.epoch)?;
            answer.may_be_second_run = call.may_have_run;
            let tries_again = match answer.status {
                None => false,
                _ if call.has_changed(answer.successes) || session.is_broken() => false,
                _ if self.is_ending.load(Ordering::Relaxed) => false,
                Some(Status::DELAY) => delays.pause(self.link.patience()).await,
                Some(Status::GRACE) => self.wait_for_grace(&mut grace).await,
                Some(_) => false,
            };
            if !tries_again {
                return Ok(Some(answer));
            }
        }
    }

    /// Calls an operation that stands alone, outside any session, over `link`.
    pub(super) async fn call_alone<'l>(
        &self,
        link: &'l Link,
        operation: &(impl Operation + Sync),
    ) -> Result<Answer<'l>, Cause> {
        let call = Compound::new().then(operation).expecting(NAMES_BYTES_MAX);
        let message = call.encode(self.minor_version(), None);
        let mut backoff = Backoff::default();
        loop {
            let reply = link.send_to(PROCEDURE, &message, call.reply_size()).await;
            let answer = Answer::new(reply.map_err(|error| link.explain(error))?, link, 0)?;
            let is_put_off = matches!(answer.status, Some(Status::DELAY | Status::BACK_CHAN_BUSY));
            if !is_put_off || !backoff.pause(link.timeout).await {
                return Ok(answer);
            }
        }
    }

    /// Tells the server that `link` carries these channels of a session.
    pub(super) async fn bind<'l>(
        &self,
        link: &'l Link,
        session: SessionId,
        direction: v4::Direction,
    ) -> Result<Answer<'l>, Cause> {
        let bind = v4::BindConnToSession {
            session,
            direction,
            rdma_mode: false,
        };
        self.call_alone(link, &bind).await
    }

    /// Fails unless `other` leads to the same server, which alone knows our session.
    pub(crate) async fn check_same_server(self: &Arc<Self>, other: &Link) -> Result<(), Cause> {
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
        Err(FORGETFUL)
    }

    pub(super) fn check_not_ended(&self) -> Result<(), Cause> {
        match self.has_ended.load(Ordering::Relaxed) {
            true => Err(Cause::Rpc(rpc::Error::Closed)),
            false => Ok(()),
        }
    }

    async fn exchange(
        self: &Arc<Self>,
        session: &Arc<Session>,
        call: &Compound,
    ) -> Result<Exchanged, Cause> {
        let slot = session.slots.take().await;
        if session.is_broken() {
            // Whoever broke it may have waited a whole timeout, and all in line would do so again.
            self.link.check_alive()?;
            let may_have_run = false;
            return Ok(Exchanged::Again { may_have_run });
        }
        let sequence = session.sequence(&slot, call.has_change());
        let message = call.encode(self.minor_version(), Some(&sequence));
        let (lease, session, size) = (self.clone(), session.clone(), call.reply_size());
        let exchange = async move { session.exchange(&lease.link, slot, message, size).await };
        self.link.see_through(exchange).await
    }

    /// A grace period usually lasts one lease, and Linux draws it out to two at most.
    async fn wait_for_grace(&self, backoff: &mut Backoff) -> bool {
        let period = self.period();
        if !self.has_told_of_grace.swap(true, Ordering::Relaxed) {
            warn!(
                "the server has restarted, and is letting its clients reclaim their locks; waiting \
                 for that grace period to end, which may take about {} s",
                period.as_secs()
            );
        }
        debug!("the grace period goes on");
        let patience = self.link.timeout.saturating_add(2 * period);
        backoff.pause(patience).await
    }
}

pub(super) const FORGETFUL: Cause = Cause::Protocol("it keeps forgetting our session or our opens");

/// Linux's, which stands until the server has told its own.
const USUAL_PERIOD: Duration = Duration::from_secs(90);
const PERIOD_MIN: Duration = Duration::from_secs(1);
/// The most that Linux can be set to.
const PERIOD_MAX: Duration = Duration::from_secs(3600);
/// Room for the server's names for itself in EXCHANGE_ID.
const NAMES_BYTES_MAX: usize = 3 * v4::OPAQUE_BYTES_MAX;
