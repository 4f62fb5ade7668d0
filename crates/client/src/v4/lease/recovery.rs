//! Getting a session, the first time and whenever the last is broken, and destroying the client ID.
//!
//! EXCHANGE_ID tells how much was lost. If the server still knows our client ID, only the session
//! needs replacing. If not, the server has restarted or let our lease run out, and a new epoch
//! begins: every open and lock is reclaimed, or marked as lost, before any other call is let
//! through (RFC 8881 §8.4.2.1). Each step may be cut short by a further restart, so the progress is
//! kept in the [`Registration`].

use std::sync::Arc;
use std::sync::atomic::Ordering;

use flitfs_nfs::v4::{self, ClientId, SessionId, Status, callback};
use tracing::debug;

use super::Lease;
use crate::Cause;
use crate::connection::Backoff;
use crate::v4::compound::Compound;
use crate::v4::session::{OPERATIONS_MIN, Session};

/// The client's identity, and how far it has got in establishing that with the server.
pub(in crate::v4) struct Registration {
    /// The client owner, which is random: a client that starts again has no state to come back to.
    owner: String,
    verifier: v4::Verifier,
    client: Option<ClientId>,
    /// The sequence number of the next CREATE_SESSION.
    sequence: u32,
    scope: Vec<u8>,
    epoch: u64,
    has_reclaimed: bool,
    /// The last session that was made, until it is destroyed.
    session: Option<SessionId>,
}

impl Registration {
    pub(in crate::v4) fn new() -> Self {
        let mut random = [0; 16];
        getrandom::fill(&mut random).expect("the kernel has random numbers");
        let random = u128::from_ne_bytes(random);
        Self {
            owner: format!("flitfs {random:032x}"),
            verifier: (random as u64).to_ne_bytes(),
            client: None,
            sequence: 0,
            scope: Vec::new(),
            epoch: 0,
            has_reclaimed: false,
            session: None,
        }
    }
}

impl Lease {
    /// Replaces the session, unless another caller has done so meanwhile.
    pub(in crate::v4) async fn recover(self: &Arc<Self>) -> Result<Arc<Session>, Cause> {
        let failures = self.failed_recoveries.load(Ordering::Relaxed);
        // A caller that is dropped while it waits here leaves nothing behind.
        let mut registration = self.registration.clone().lock_owned().await;
        self.check_not_ended()?;
        if self.failed_recoveries.load(Ordering::Relaxed) != failures {
            self.connection.check_alive()?;
        }
        let lease = self.clone();
        let recovery = async move {
            let session = lease.ensure_session(&mut registration).await;
            session.inspect_err(|_| _ = lease.failed_recoveries.fetch_add(1, Ordering::Relaxed))
        };
        self.connection.run_to_completion(recovery).await
    }

    /// Has the server forget us, so that it need not wait for us after a restart.
    pub(in crate::v4) async fn deregister(self: &Arc<Self>) -> Result<(), Cause> {
        let registration = &mut *self.registration.lock().await;
        self.has_ended.store(true, Ordering::Relaxed);
        if self.destroy_session(registration).await? == Some(Status::BADSESSION) {
            // The server may have restarted, and be holding its grace period open for us.
            self.ensure_session(registration).await?;
            self.destroy_session(registration).await?;
        }
        let Some(client) = registration.client.take() else {
            return Ok(());
        };
        let destroy = v4::DestroyClientId(client);
        self.call_sessionless(&self.connection, &destroy)
            .await?
            .check()
    }

    async fn ensure_session(
        self: &Arc<Self>,
        registration: &mut Registration,
    ) -> Result<Arc<Session>, Cause> {
        let mut backoff = Backoff::default();
        loop {
            if let Some(session) = self.usable_session() {
                return Ok(session);
            }
            self.destroy_session(registration).await?;
            self.exchange_id(registration).await?;
            if let Some(session) = self.create_session(registration).await?
                && self.reclaim(&session, registration).await?
            {
                *self.session.lock() = Some(session.clone());
                return Ok(session);
            }
            self.pause_after_loss(&mut backoff).await?;
        }
    }

    /// Destroys the last session, if there is one. Returns the server's error if that fails.
    async fn destroy_session(
        &self,
        registration: &mut Registration,
    ) -> Result<Option<Status>, Cause> {
        if let Some(session) = self.session.lock().take() {
            session.mark_broken();
            self.delegations().give_up_all();
        }
        let Some(session) = registration.session else {
            return Ok(None);
        };
        let connection = &self.connection;
        let destroy = v4::DestroySession(session);
        let mut status = self.call_sessionless(connection, &destroy).await?.status;
        if status == Some(Status::CONN_NOT_BOUND_TO_SESSION) {
            self.bind(connection, session, v4::Direction::Fore).await?;
            status = self.call_sessionless(connection, &destroy).await?.status;
        }
        registration.session = None;
        Ok(status)
    }

    async fn exchange_id(&self, registration: &mut Registration) -> Result<(), Cause> {
        let request = v4::ExchangeId {
            verifier: registration.verifier,
            owner: registration.owner.as_bytes(),
            flags: v4::ExchangeId::USE_NON_PNFS,
            protection: v4::Protection::None,
            implementation: None,
        };
        let answer = self.call_sessionless(&self.connection, &request).await?;
        let results = answer.results()?.take::<v4::ExchangeId>()?;
        let is_confirmed = results.flags & v4::ExchangeId::CONFIRMED_R != 0;
        if is_confirmed && registration.client == Some(results.client) {
            return Ok(());
        }
        if registration.client.is_some() {
            debug!("the server has restarted, or our lease has run out");
        }
        registration.epoch += 1;
        let is_same_server = registration.scope == results.scope;
        for owner in self.owners() {
            owner.begin_epoch(registration.epoch, is_same_server);
        }
        registration.client = Some(results.client);
        registration.sequence = results.sequence;
        registration.scope = results.scope.into();
        registration.has_reclaimed = false;
        self.has_warned_of_grace.store(false, Ordering::Relaxed);
        Ok(())
    }

    /// Sends CREATE_SESSION. Returns `None` if the server has lost the client ID again.
    async fn create_session(
        &self,
        registration: &mut Registration,
    ) -> Result<Option<Arc<Session>>, Cause> {
        let request = v4::CreateSession {
            client: registration.client.unwrap_or_default(),
            sequence: registration.sequence,
            flags: v4::CreateSession::CONN_BACK_CHAN,
            fore: Session::channel(self.connection.rpc.transport(), self.connection.count),
            back: crate::v4::backchannel::channel(self.connection.first().callback_bytes_max()),
            callbacks: v4::BackchannelCtl {
                program: callback::PROGRAM,
                security: vec![v4::CallbackSecurity::None],
            },
        };
        let connection_number = *self.connection.first().connections().borrow();
        let answer = self.call_sessionless(&self.connection, &request).await?;
        if answer.status == Some(Status::STALE_CLIENTID) {
            return Ok(None);
        }
        // The server caches any other reply, and would repeat it for this number (RFC 8881
        // §18.36.4).
        if !matches!(answer.status, Some(Status::SEQ_MISORDERED | Status::DELAY)) {
            registration.sequence = registration.sequence.wrapping_add(1);
        }
        let granted = answer.results()?.take::<v4::CreateSession>()?;
        registration.session = Some(granted.session);
        if granted.fore.operations_max < OPERATIONS_MIN {
            return Err(Cause::Protocol("it allows too few operations in a call"));
        }
        let session = Arc::new(Session::new(
            &granted,
            request.fore.slots,
            registration.epoch,
            connection_number,
        ));
        self.backchannel.serve(&session);
        Ok(Some(session))
    }

    /// Reclaims every open and lock, and sends RECLAIM_COMPLETE. Returns false if the session
    /// breaks first.
    async fn reclaim(
        self: &Arc<Self>,
        session: &Arc<Session>,
        registration: &mut Registration,
    ) -> Result<bool, Cause> {
        if registration.has_reclaimed {
            return Ok(true);
        }
        for owner in self.owners() {
            if owner.reclaim(session).await?.is_none() {
                return Ok(false);
            }
        }
        let mut complete = Compound::new().then_once(&v4::ReclaimComplete { one_fs: false });
        match self.call_in(session, &mut complete).await? {
            None => return Ok(false),
            Some(answer) if answer.status == Some(Status::COMPLETE_ALREADY) => {}
            Some(answer) => answer.check()?,
        }
        registration.has_reclaimed = true;
        Ok(true)
    }
}
