//! Who the clients are, and which sessions they have (RFC 8881 §2.4, §18.35, §18.36).
//!
//! A client's name may have two records: a confirmed one, and an unconfirmed one that replaces it
//! if CREATE_SESSION follows. Client and session IDs are made unguessable, because knowing one is
//! enough to use it.
//!
//! This table does no I/O and reads no clock. Whenever it drops a confirmed client, it returns that
//! client, and the caller ends it in [`crate::state`].

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flitfs_nfs::v4::{
    ClientId, CreateSession, CreateSessionOk, GrantedProtection, SessionId, Status, Verifier,
};
use flitfs_rpc::Principal;
use siphasher::sip128::SipHasher24;

use super::{Session, SessionLimits, StateProtection};
use crate::state::{Client, ClientName, ClientNameKey, ClientProtocol, PrincipalId, limits};
use crate::v4::OpReply;

pub(in crate::v4) struct ClientTable {
    records: foldhash::HashMap<ClientId, ClientIdRecord>,
    confirmed: HashMap<ClientNameKey, ClientId>,
    unconfirmed: HashMap<ClientNameKey, ClientId>,
    sessions: foldhash::HashMap<SessionId, Arc<Session>>,
    /// The sum of [`ClientIdRecord::session_count`] over the clients at each address.
    hosts: HashMap<IpAddr, usize>,
    secret: SipHasher24,
    ids_made: u64,
    lease: Duration,
    protocol: Arc<dyn ClientProtocol>,
}

struct ClientIdRecord {
    client: Arc<Client>,
    protection: StateProtection,
    verifier: Verifier,
    /// The results of the client's last CREATE_SESSION. The record is confirmed once there are
    /// some.
    created: Option<CreateSessionOk>,
    sessions: Vec<Arc<Session>>,
    exchanged_at: Instant,
}

impl ClientIdRecord {
    /// How many sessions count against the client's host. A confirmed client counts for at least
    /// one.
    fn session_count(&self) -> usize {
        self.created.map_or(0, |_| self.sessions.len().max(1))
    }

    fn next_sequence(&self) -> u32 {
        self.created.map_or(1, |last| last.sequence.wrapping_add(1))
    }

    fn exchanged(&self, displaced: Option<Arc<Client>>) -> ExchangeOutcome {
        ExchangeOutcome {
            id: self.client.id,
            sequence: self.next_sequence(),
            is_confirmed: self.created.is_some(),
            protection: self.protection.granted(),
            displaced,
        }
    }
}

/// The outcome of an EXCHANGE_ID.
pub(in crate::v4) struct ExchangeOutcome {
    pub(in crate::v4) id: ClientId,
    pub(in crate::v4) sequence: u32,
    pub(in crate::v4) is_confirmed: bool,
    pub(in crate::v4) protection: GrantedProtection,
    /// Another user's client of the same name, which the caller must end.
    pub(in crate::v4) displaced: Option<Arc<Client>>,
}

impl ClientTable {
    pub(super) fn new(
        secret: [u8; 16],
        lease: Duration,
        protocol: Arc<dyn ClientProtocol>,
    ) -> Self {
        Self {
            records: Default::default(),
            confirmed: HashMap::new(),
            unconfirmed: HashMap::new(),
            sessions: Default::default(),
            hosts: HashMap::new(),
            secret: SipHasher24::new_with_key(&secret),
            ids_made: 0,
            lease,
            protocol,
        }
    }

    /// EXCHANGE_ID for a new or known client: cases 1 to 5 of §18.35.4.
    pub(in crate::v4) fn exchange(
        &mut self,
        name: ClientName,
        protection: StateProtection,
        verifier: Verifier,
        host: IpAddr,
        holds_state: impl FnOnce(ClientId) -> bool,
        now: Instant,
    ) -> Result<ExchangeOutcome, Status> {
        let mut displaced = None;
        if let Some(&id) = self.confirmed.get(&name.key()) {
            let record = &self.records[&id];
            if record.client.name.principal != name.principal {
                if (!record.sessions.is_empty() || holds_state(id))
                    && !record.client.lease.is_expired()
                {
                    return Err(Status::CLID_INUSE);
                }
                displaced = self.remove(id);
            } else if record.verifier == verifier {
                record.client.lease.renew();
                return Ok(record.exchanged(None));
            }
        }
        let earlier = self.unconfirmed.get(&name.key()).copied();
        if let Some(id) = earlier.or_else(|| self.oldest_unconfirmed_if_full()) {
            self.remove(id);
        }
        let [id @ .., _, _, _, _, _, _, _, _] = self.new_id();
        let id = ClientId::from_be_bytes(id);
        self.unconfirmed.insert(name.key(), id);
        let record = ClientIdRecord {
            client: Arc::new(Client::new(id, name, host, self.protocol.clone())),
            protection,
            verifier,
            created: None,
            sessions: Vec::new(),
            exchanged_at: now,
        };
        let exchanged = record.exchanged(displaced);
        self.records.insert(id, record);
        Ok(exchanged)
    }

    /// EXCHANGE_ID that updates a record: cases 6 to 9. It only checks, because the server keeps
    /// nothing that a client could update.
    pub(in crate::v4) fn update(
        &self,
        name: &ClientName,
        verifier: Verifier,
    ) -> Result<ExchangeOutcome, Status> {
        let record = &self.records[self.confirmed.get(&name.key()).ok_or(Status::NOENT)?];
        if record.client.name.principal != name.principal {
            return Err(Status::PERM);
        }
        if record.verifier != verifier {
            return Err(Status::NOT_SAME);
        }
        Ok(record.exchanged(None))
    }

    /// The oldest unconfirmed record, if there is no room for another.
    fn oldest_unconfirmed_if_full(&self) -> Option<ClientId> {
        if self.unconfirmed.len() < UNCONFIRMED_MAX {
            return None;
        }
        let ids = self.unconfirmed.values().copied();
        ids.min_by_key(|id| self.records[id].exchanged_at)
    }

    /// CREATE_SESSION. Also returns the client's earlier instance, if this one replaces it.
    pub(in crate::v4) fn create_session(
        &mut self,
        request: &CreateSession,
        principal: &Principal,
        minor_version: u32,
        now: Instant,
    ) -> OpReply<(CreateSessionOk, Option<Arc<Client>>)> {
        let is_current = |record: &&ClientIdRecord| match record.created {
            Some(_) => !record.client.lease.has_ended(),
            None => now.duration_since(record.exchanged_at) <= self.lease,
        };
        let record = self.records.get(&request.client).filter(is_current);
        let record = record.ok_or(Status::STALE_CLIENTID)?;
        record.protection.check_owner(principal)?;
        let protection = record.protection.clone();
        let client = record.client.clone();
        match record.created {
            Some(last) if last.sequence == request.sequence => return Ok((last, None)),
            _ if request.sequence != record.next_sequence() => {
                return Err(Status::SEQ_MISORDERED.into());
            }
            None if client.name.principal != PrincipalId::of(principal) => {
                return Err(Status::CLID_INUSE.into());
            }
            _ => {}
        }
        let negotiated =
            SessionLimits::negotiate(minor_version, request.fore, request.back, self.slots_max())?;
        let is_first = record.created.is_none();
        self.check_session_limits(record)?;
        let replaced = if is_first {
            self.confirm(&client)
        } else {
            None
        };
        client.lease.renew();
        let session = Arc::new(Session::new(self.new_id(), client, protection, negotiated));
        let results = CreateSessionOk {
            session: session.id,
            sequence: request.sequence,
            flags: request.flags & CreateSession::CONN_BACK_CHAN,
            fore: negotiated.fore,
            back: negotiated.back,
        };
        self.change(request.client, |record| {
            record.created = Some(results);
            record.sessions.push(session.clone());
        });
        self.sessions.insert(session.id, session);
        Ok((results, replaced))
    }

    /// Checks that `record` may have another session. If the client has restarted, its earlier
    /// instance does not count against the limits.
    fn check_session_limits(&self, record: &ClientIdRecord) -> OpReply {
        let confirmed_id = self.confirmed.get(&record.client.name.key());
        let earlier_id = confirmed_id.filter(|&&id| id != record.client.id);
        let earlier = earlier_id.map(|id| &self.records[id]);
        let ending = earlier.map_or(&[][..], |earlier| &earlier.sessions);
        limits::CLIENT_SESSIONS.check(record.sessions.len())?;
        let earlier_on_host = earlier.filter(|earlier| earlier.client.host == record.client.host);
        let session_count = self.hosts.get(&record.client.host).copied().unwrap_or(0);
        let spare = earlier_on_host.map_or(
            record.session_count() - record.sessions.len(),
            ClientIdRecord::session_count,
        );
        limits::HOST_SESSIONS.check(session_count - spare)?;
        limits::SESSIONS.check(self.sessions.len() - ending.len())?;
        Ok(limits::CLIENTS.check(self.confirmed.len() - usize::from(confirmed_id.is_some()))?)
    }

    /// Changes a record, and the count of its host to match.
    fn change(&mut self, id: ClientId, change: impl FnOnce(&mut ClientIdRecord)) {
        let Some(record) = self.records.get_mut(&id) else {
            return;
        };
        let others = self.hosts.remove(&record.client.host).unwrap_or(0) - record.session_count();
        change(record);
        if others + record.session_count() > 0 {
            self.hosts
                .insert(record.client.host, others + record.session_count());
        }
    }

    fn confirm(&mut self, client: &Client) -> Option<Arc<Client>> {
        let key = client.name.key();
        let earlier = self.confirmed.get(&key).copied();
        let replaced = earlier.and_then(|id| self.remove(id));
        self.unconfirmed.remove(&key);
        self.confirmed.insert(key, client.id);
        replaced
    }

    fn slots_max(&self) -> u32 {
        // Later sessions get fewer, so that the cached replies of all slots fit in 252 MiB.
        match self.sessions.len() {
            ..16 => 256,
            16..512 => 64,
            _ => 8,
        }
    }

    pub(in crate::v4) fn session(&self, id: &SessionId) -> Result<Arc<Session>, Status> {
        self.sessions.get(id).cloned().ok_or(Status::BADSESSION)
    }

    /// Checks that `principal` may speak for the confirmed client of this `name`, if that is its own.
    pub(in crate::v4) fn check_owner(
        &self,
        name: &ClientName,
        principal: &Principal,
    ) -> Result<(), Status> {
        match self.confirmed.get(&name.key()).map(|id| &self.records[id]) {
            Some(record) if record.client.name == *name => record.protection.check_owner(principal),
            _ => Ok(()),
        }
    }

    /// The confirmed client that has exactly this name.
    pub(in crate::v4) fn named(&self, name: &ClientName) -> Option<Arc<Client>> {
        let client = &self.records[self.confirmed.get(&name.key())?].client;
        (client.name == *name).then(|| client.clone())
    }

    pub(super) fn sessions_of(&self, id: ClientId) -> &[Arc<Session>] {
        self.records.get(&id).map_or(&[], |record| &record.sessions)
    }

    /// The client's newest session that has a backchannel.
    pub(super) fn callback_session(&self, id: ClientId) -> Option<Arc<Session>> {
        let mut sessions = self.sessions_of(id).iter();
        sessions
            .rfind(|session| session.callback_route().is_some())
            .cloned()
    }

    /// The peer's address on each of the client's open connections.
    pub(super) fn addresses(&self, id: ClientId) -> Vec<IpAddr> {
        self.sessions_of(id)
            .iter()
            .flat_map(|session| session.addresses())
            .collect()
    }

    /// Fails with `DELAY` while any call but the caller's is running in the session. Otherwise the
    /// client would send those calls again in a new session, and an old WRITE could land on top of
    /// later ones. `own` is the session that the caller runs in.
    pub(in crate::v4) fn destroy_session(
        &mut self,
        session: &Session,
        own: Option<SessionId>,
    ) -> Result<(), Status> {
        if session.is_busy(own) {
            return Err(Status::DELAY);
        }
        self.sessions.remove(&session.id);
        self.change(session.client.id, |record| {
            record.sessions.retain(|other| other.id != session.id);
        });
        Ok(())
    }

    pub(in crate::v4) fn destroy(
        &mut self,
        id: ClientId,
        principal: &Principal,
        holds_state: impl FnOnce(ClientId) -> bool,
    ) -> Result<Option<Arc<Client>>, Status> {
        let record = self.records.get(&id).ok_or(Status::STALE_CLIENTID)?;
        record.protection.check_owner(principal)?;
        if !record.sessions.is_empty() || holds_state(id) {
            return Err(Status::CLIENTID_BUSY);
        }
        Ok(self.remove(id))
    }

    /// Forgets a client and its sessions. Returns the client if it was confirmed.
    pub(super) fn remove(&mut self, id: ClientId) -> Option<Arc<Client>> {
        let record = self.records.remove(&id)?;
        let others = self.hosts.remove(&record.client.host).unwrap_or(0) - record.session_count();
        if others > 0 {
            self.hosts.insert(record.client.host, others);
        }
        for session in &record.sessions {
            self.sessions.remove(&session.id);
        }
        let names = match record.created {
            Some(_) => &mut self.confirmed,
            None => &mut self.unconfirmed,
        };
        names.remove(&record.client.name.key());
        record.created.map(|_| record.client)
    }

    fn new_id(&mut self) -> [u8; 16] {
        self.ids_made += 1;
        self.secret.hash(&self.ids_made.to_be_bytes()).as_bytes()
    }
}

const UNCONFIRMED_MAX: usize = 1024;

#[cfg(test)]
mod tests;
