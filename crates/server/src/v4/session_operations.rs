//! The operations on client IDs and sessions.

use std::sync::Arc;

use flitfs_nfs::v4::{
    BackchannelCtl, BindConnToSession, CallbackSecurity, CreateSession, CreateSessionOk,
    DestroyClientId, DestroySession, Direction, ExchangeId, ExchangeIdOk, ReclaimComplete,
    Sequence, SequenceOk, SessionId, Status,
};
use flitfs_rpc::{Principal, Transport};
use parking_lot::RwLock;

use super::convert::owner_name;
use super::session::{ClientTable, StateProtection};
use super::{Compound, OpFailure, OpReply};
use crate::state::{Client, ClientName, PrincipalId, ServerOwner};

impl<'a> Compound<'a> {
    pub(super) fn sequence(&mut self, call: Sequence) -> OpReply<SequenceOk> {
        let sessions = &self.v4.sessions;
        let host = self.request.client();
        let (sequence_outcome, results) = sessions.sequence(&call, self.call, host, self.count)?;
        self.sequence_outcome = Some(sequence_outcome);
        Ok(results)
    }

    /// RFC 8881 §18.35.
    pub(super) fn exchange_id(&mut self, call: ExchangeId) -> OpReply<ExchangeIdOk<'a>> {
        self.ensure_not_joined()?;
        let state = self.state();
        let server = ServerOwner::shown_to(call.owner, self.call.transport);
        let name = ClientName {
            server,
            owner: owner_name(call.owner)?.into(),
            principal: PrincipalId::of(self.call.principal),
        };
        let mut known_flags = EXCHANGE_FLAGS;
        if self.minor_version >= 2 {
            known_flags |= ExchangeId::SUPP_FENCE_OPS;
        }
        if call.flags & !known_flags != 0 {
            return Err(Status::INVAL.into());
        }
        let protection = StateProtection::new(&call.protection, self.call.principal)?;
        self.clients()
            .read()
            .check_owner(&name, self.call.principal)?;
        let holds_state = |id| state.stateids().holds_any(id);
        let host = self.request.client();
        let now = state.now();
        let exchanged = if call.flags & ExchangeId::UPD_CONFIRMED_REC_A == 0 {
            let mut clients = self.clients().write();
            clients.exchange(name, protection, call.verifier, host, holds_state, now)?
        } else {
            self.clients().read().update(&name, call.verifier)?
        };
        if let Some(client) = &exchanged.displaced {
            state.end_client(client);
        }
        let mut flags = ExchangeId::USE_NON_PNFS;
        if exchanged.is_confirmed {
            flags |= ExchangeId::CONFIRMED_R;
        }
        Ok(ExchangeIdOk {
            client: exchanged.id,
            sequence: exchanged.sequence,
            flags,
            protection: exchanged.protection,
            owner_minor: 0,
            owner_major: match server {
                ServerOwner::Rdma => &self.v4.sessions.rdma_owner,
                _ => &state.server_id,
            },
            scope: &state.server_id,
            implementation: None,
        })
    }

    /// §18.36.
    pub(super) fn create_session(&mut self, call: CreateSession) -> OpReply<CreateSessionOk> {
        self.ensure_not_joined()?;
        if call.flags & !SESSION_FLAGS != 0 {
            return Err(Status::INVAL.into());
        }
        let state = self.state();
        let principal = self.call.principal;
        let host = self.request.client();
        let mut client = None;
        let (results, replaced) = loop {
            let mut clients = self.clients().write();
            let now = state.now();
            let created = clients.create_session(&call, principal, self.minor_version, now);
            if let Ok((results, _)) = &created
                && let Ok(session) = clients.session(&results.session)
            {
                state.start_lease(client.insert(session.client.clone()));
                // A retry may come on a new connection, which the client then assumes to be bound.
                session.set_callbacks(&call.callbacks);
                let carries_callbacks = results.flags & CreateSession::CONN_BACK_CHAN != 0;
                session.bind(self.call.backchannel, host, carries_callbacks);
            }
            drop(clients);
            match created {
                Err(OpFailure::Full(limit)) if state.evict_for_limit(limit, host).is_some() => {}
                created => break created?,
            }
        };
        self.end_replaced(replaced);
        let namesake = client.and_then(|client| self.v4.minor0.clients.read().named(&client.name));
        self.end_replaced(namesake);
        Ok(results)
    }

    /// Ends a client whose name a newly confirmed one has taken. The two may differ in their minor
    /// versions (§2.4.1), since a name has only one recovery record.
    pub(super) fn end_replaced(&self, replaced: Option<Arc<Client>>) {
        let state = self.state();
        if let Some(client) = replaced {
            if state.stateids().holds_any(client.id) {
                let name = client.name.owner.escape_ascii();
                let host = self.request.client();
                tracing::warn!(
                    "client \"{name}\" restarted, or {host} took its name; its files are closed"
                );
            }
            state.end_client(&client);
        }
    }

    /// §18.34. A connection may carry calls whichever direction it is bound for.
    pub(super) fn bind_conn_to_session(
        &mut self,
        call: BindConnToSession,
    ) -> OpReply<BindConnToSession> {
        let session = self.clients().read().session(&call.session)?;
        session.protection.check_owner(self.call.principal)?;
        session.client.lease.renew();
        session.bind(
            self.call.backchannel,
            self.request.client(),
            call.direction != Direction::Fore,
        );
        Ok(BindConnToSession {
            session: call.session,
            direction: match call.direction {
                Direction::BackOrBoth => Direction::Both,
                direction => direction,
            },
            rdma_mode: false,
        })
    }

    /// §18.33.
    pub(super) fn backchannel_ctl(&mut self, call: BackchannelCtl) -> OpReply {
        // The server makes no callbacks with RPCSEC_GSS.
        let is_gss = |flavor: &CallbackSecurity| matches!(flavor, CallbackSecurity::Gss { .. });
        if call.security.iter().any(is_gss) {
            return Err(Status::NOENT.into());
        }
        self.slot()?.session.set_callbacks(&call);
        Ok(())
    }

    /// §18.37.
    pub(super) fn destroy_session(&mut self, DestroySession(id): DestroySession) -> OpReply {
        if self.session_id() == Some(id) && !self.is_last() {
            return Err(Status::NOT_ONLY_OP.into());
        }
        let session = self.clients().read().session(&id)?;
        session.protection.check_owner(self.call.principal)?;
        if !session.is_bound_to(self.call.backchannel) {
            return Err(Status::CONN_NOT_BOUND_TO_SESSION.into());
        }
        let own = self.session_id();
        Ok(self.clients().write().destroy_session(&session, own)?)
    }

    /// §18.50.
    pub(super) async fn destroy_clientid(
        &mut self,
        DestroyClientId(id): DestroyClientId,
    ) -> OpReply {
        let state = self.state();
        let holds_state = |id| state.stateids().holds_any(id);
        let destroyed = self
            .clients()
            .write()
            .destroy(id, self.call.principal, holds_state)?;
        if let Some(client) = destroyed {
            state.end_client(&client);
            state.recovery.wait_until_removed(&client).await;
        }
        Ok(())
    }

    /// §18.51. The form for one file system is for migration, and means nothing here.
    pub(super) async fn reclaim_complete(&mut self, call: ReclaimComplete) -> OpReply {
        if call.one_fs {
            self.current()?;
            return Ok(());
        }
        Ok(self.state().recovery.complete(self.client()?).await?)
    }

    /// Fails on an RDMA connection that has [joined](super::join) a session, and may make no other.
    fn ensure_not_joined(&self) -> Result<(), Status> {
        match (self.call.principal, self.call.transport) {
            (Principal::Key(_), Transport::Rdma(_)) => Err(Status::PERM),
            _ => Ok(()),
        }
    }

    fn clients(&self) -> &'a RwLock<ClientTable> {
        &self.v4.sessions.clients
    }

    /// The ID of the session in which the call runs.
    fn session_id(&self) -> Option<SessionId> {
        self.slot().ok().map(|slot| slot.session.id)
    }
}

const EXCHANGE_FLAGS: u32 = ExchangeId::SUPP_MOVED_REFER
    | ExchangeId::SUPP_MOVED_MIGR
    | ExchangeId::BIND_PRINC_STATEID
    | ExchangeId::USE_NON_PNFS
    | ExchangeId::USE_PNFS_MDS
    | ExchangeId::USE_PNFS_DS
    | ExchangeId::UPD_CONFIRMED_REC_A;
const SESSION_FLAGS: u32 =
    CreateSession::PERSIST | CreateSession::CONN_BACK_CHAN | CreateSession::CONN_RDMA;
