//! The operations on client IDs and sessions.

use flitfs_fs::FileSystem;
use flitfs_nfs::v4::{
    BackchannelCtl, BindConnToSession, CallbackSecurity, CreateSession, CreateSessionOk,
    DestroyClientId, DestroySession, Direction, ExchangeId, ExchangeIdOk, GrantedProtection,
    Protection, ReclaimComplete, Sequence, SequenceOk, SessionId, Status,
};

use super::owner_name;
use crate::v4::state::clients::{Name, ServerOwner, principal};
use crate::v4::state::{read, write};
use crate::v4::{Compound, Reply};

impl<'a, F: FileSystem> Compound<'a, F> {
    pub(in crate::v4) fn sequence(&mut self, call: Sequence) -> Reply<SequenceOk> {
        let (sequenced, results) = self.state().sequence(&call, self.call, self.count)?;
        self.sequenced = Some(sequenced);
        Ok(results)
    }

    /// RFC 5661 §18.35.
    pub(in crate::v4) fn exchange_id(&mut self, call: ExchangeId) -> Reply<ExchangeIdOk<'a>> {
        let state = self.state();
        let server = ServerOwner::shown_to(call.owner, self.call.transport);
        let name = Name {
            server,
            owner: owner_name(call.owner)?.into(),
            principal: principal(self.call.credential),
        };
        let fencing = ExchangeId::SUPP_FENCE_OPS * u32::from(self.minor_version >= 2);
        if call.flags & !(EXCHANGE_FLAGS | fencing) != 0 {
            return Err(Status::INVAL.into());
        }
        match call.protection {
            Protection::None => {}
            // It needs RPCSEC_GSS with integrity.
            Protection::MachineCredential(_) => return Err(Status::INVAL.into()),
            Protection::Ssv { .. } => return Err(Status::ENCR_ALG_UNSUPP.into()),
        }
        let holds_state = |id| read(&state.holdings).holds_any(id);
        let (host, now) = (self.actor.client(), state.now());
        let exchanged = match call.flags & ExchangeId::UPD_CONFIRMED_REC_A {
            0 => write(&state.clients).exchange(name, call.verifier, host, holds_state, now),
            _ => read(&state.clients).update(&name, call.verifier),
        }?;
        exchanged.displaced.inspect(|client| state.retire(client));
        Ok(ExchangeIdOk {
            client: exchanged.id,
            sequence: exchanged.sequence,
            flags: ExchangeId::USE_NON_PNFS
                | (ExchangeId::CONFIRMED_R * u32::from(exchanged.is_confirmed)),
            protection: GrantedProtection::None,
            owner_minor: 0,
            owner_major: match server {
                ServerOwner::Rdma => &state.rdma_owner,
                _ => &state.server_id,
            },
            scope: &state.server_id,
            implementation: None,
        })
    }

    /// §18.36.
    pub(in crate::v4) fn create_session(&mut self, call: CreateSession) -> Reply<CreateSessionOk> {
        if call.flags & !SESSION_FLAGS != 0 {
            return Err(Status::INVAL.into());
        }
        let (state, principal) = (self.state(), principal(self.call.credential));
        let own = self.session_id();
        let (results, replaced) = self.with_room(|| {
            write(&state.clients).create_session(&call, principal, self.minor_version, own)
        })?;
        if let Some(client) = replaced {
            if read(&state.holdings).holds_any(client.id) {
                let (name, host) = (client.name.owner.escape_ascii(), self.actor.client());
                tracing::warn!(
                    "client \"{name}\" restarted, or {host} took its name; its files are closed"
                );
            }
            state.retire(&client);
        }
        // A retry may come on a new connection, which the client then takes for bound.
        if let Ok(session) = read(&state.clients).session(&results.session) {
            session.set_callbacks(&call.callbacks);
            let carries_callbacks = results.flags & CreateSession::CONN_BACK_CHAN != 0;
            session.bind(self.call.backchannel, carries_callbacks);
        }
        Ok(results)
    }

    /// §18.34. A connection carries calls whatever it is bound as.
    pub(in crate::v4) fn bind_conn_to_session(
        &mut self,
        call: BindConnToSession,
    ) -> Reply<BindConnToSession> {
        let session = read(&self.state().clients).session(&call.session)?;
        session.client.renew();
        session.bind(self.call.backchannel, call.direction != Direction::Fore);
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
    pub(in crate::v4) fn backchannel_ctl(&mut self, call: BackchannelCtl) -> Reply {
        // There are no RPCSEC_GSS contexts for a handle to name.
        if (call.security.iter()).any(|it| matches!(it, CallbackSecurity::Gss { .. })) {
            return Err(Status::NOENT.into());
        }
        self.slot()?.session.set_callbacks(&call);
        Ok(())
    }

    /// §18.37.
    pub(in crate::v4) fn destroy_session(&mut self, DestroySession(id): DestroySession) -> Reply {
        if self.session_id() == Some(id) && !self.is_last() {
            return Err(Status::NOT_ONLY_OP.into());
        }
        let session = read(&self.state().clients).session(&id)?;
        if !session.is_bound_to(self.call.backchannel) {
            return Err(Status::CONN_NOT_BOUND_TO_SESSION.into());
        }
        Ok(write(&self.state().clients).destroy_session(&session, self.session_id())?)
    }

    /// §18.50.
    pub(in crate::v4) fn destroy_clientid(
        &mut self,
        DestroyClientId(id): DestroyClientId,
    ) -> Reply {
        let state = self.state();
        let holds_state = |id| read(&state.holdings).holds_any(id);
        let destroyed = write(&state.clients).destroy(id, holds_state)?;
        destroyed.inspect(|client| state.retire(client));
        Ok(())
    }

    /// §18.51. The form for one file system is for migration, and means nothing here.
    pub(in crate::v4) fn reclaim_complete(&mut self, call: ReclaimComplete) -> Reply {
        if call.one_fs {
            self.current()?;
            return Ok(());
        }
        let (state, client) = (self.state(), self.client()?);
        Ok(state.ledger.complete(&client, || state.stake(&client))?)
    }

    /// That of the session in which the call runs.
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
