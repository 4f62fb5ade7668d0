//! Who the NFSv4.0 clients are (RFC 7530 §16.33, §16.34, with RFC 7931 §8.4).
//!
//! A client's name may have two records: a confirmed one, and an unconfirmed one that replaces or
//! updates it if SETCLIENTID_CONFIRM follows. Client IDs are made unguessable, because knowing one
//! is enough to use it.
//!
//! This table does no I/O and reads no clock. Whenever it drops a confirmed client, it returns that
//! client, and the caller ends it in [`crate::state`].

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use flitfs_nfs::v4::{ClientAddress, ClientId, SetClientIdConfirm, Stateid, Status, Verifier};
use flitfs_rpc::server::Backchannel;
use parking_lot::{Mutex, RwLock};
use siphasher::sip::SipHasher24;

use crate::state::{
    Client, ClientDescription, ClientName, ClientNameKey, ClientProtocol, PrincipalId, limits,
    may_be_stateid_of,
};
use crate::v4::compound::RunningCall;
use crate::v4::{OpFailure, OpReply};

pub(in crate::v4) struct ClientTable {
    confirmed: foldhash::HashMap<ClientId, ConfirmedRecord>,
    names: HashMap<ClientNameKey, ClientId>,
    /// The oldest is first.
    unconfirmed: VecDeque<UnconfirmedRecord>,
    /// The clients that have ended most recently. They are told `EXPIRED`, because the answer for
    /// an unknown client says that the server has restarted.
    ended: VecDeque<ClientId>,
    secret: SipHasher24,
    ids_made: u64,
    lease: Duration,
    protocol: Arc<dyn ClientProtocol>,
}

struct ConfirmedRecord {
    client: Arc<Client>,
    verifier: Verifier,
    confirm: Verifier,
    /// The connections on which the client has called, each with the peer's address.
    connections: Mutex<Vec<(Backchannel, IpAddr)>>,
}

struct UnconfirmedRecord {
    name: ClientName,
    verifier: Verifier,
    given: SetClientIdConfirm,
    host: IpAddr,
    made_at: Instant,
}

impl ClientTable {
    pub(super) fn new(
        secret: [u8; 16],
        lease: Duration,
        protocol: Arc<dyn ClientProtocol>,
    ) -> Self {
        Self {
            confirmed: Default::default(),
            names: HashMap::new(),
            unconfirmed: VecDeque::new(),
            ended: VecDeque::new(),
            secret: SipHasher24::new_with_key(&secret),
            ids_made: 0,
            lease,
            protocol,
        }
    }

    /// SETCLIENTID. A client that has not restarted keeps its ID, and only updates its callback.
    pub(super) fn set(
        &mut self,
        name: ClientName,
        verifier: Verifier,
        host: IpAddr,
        holds_state: impl FnOnce(ClientId) -> bool,
        now: Instant,
    ) -> OpReply<SetClientIdConfirm> {
        if self.is_in_use(&name, holds_state) {
            // Another user's address is not given away.
            let address = ClientAddress::default();
            return Err(OpFailure::with_body(Status::CLID_INUSE, &address));
        }
        let same_run = self
            .record_named(&name)
            .filter(|record| record.client.name == name && record.verifier == verifier)
            .map(|record| record.client.id);
        let given = SetClientIdConfirm {
            client: same_run.unwrap_or_else(|| self.new_id()),
            confirm: self.new_id().to_be_bytes(),
        };
        self.unconfirmed.retain(|record| {
            (record.name.server, &record.name.owner) != (name.server, &name.owner)
        });
        if self.unconfirmed.len() == UNCONFIRMED_MAX {
            self.unconfirmed.pop_front();
        }
        self.unconfirmed.push_back(UnconfirmedRecord {
            name,
            verifier,
            given,
            host,
            made_at: now,
        });
        Ok(given)
    }

    /// SETCLIENTID_CONFIRM. Returns the client of the same name that this one replaces, if any.
    pub(super) fn confirm(
        &mut self,
        given: SetClientIdConfirm,
        principal: &PrincipalId,
        holds_state: impl FnOnce(ClientId) -> bool,
        now: Instant,
    ) -> OpReply<Option<Arc<Client>>> {
        let position = self.unconfirmed.iter().position(|record| {
            record.given == given && now.duration_since(record.made_at) <= self.lease
        });
        let Some(position) = position else {
            // This may be a retransmission.
            return match self.confirmed.get(&given.client) {
                Some(record) if record.client.name.principal != *principal => {
                    Err(Status::CLID_INUSE.into())
                }
                Some(record) if record.confirm == given.confirm => Ok(None),
                _ => Err(Status::STALE_CLIENTID.into()),
            };
        };
        let record = &self.unconfirmed[position];
        if record.name.principal != *principal || self.is_in_use(&record.name, holds_state) {
            return Err(Status::CLID_INUSE.into());
        }
        self.check_limits(record)?;
        let record = self.unconfirmed.remove(position).expect("it was found");
        if let Some(confirmed) = self.confirmed.get_mut(&given.client) {
            confirmed.confirm = given.confirm;
            return Ok(None);
        }
        let earlier = self.names.get(&record.name.key()).copied();
        let replaced = earlier.and_then(|id| self.remove(id));
        self.names.insert(record.name.key(), given.client);
        let protocol = self.protocol.clone();
        let confirmed = ConfirmedRecord {
            client: Arc::new(Client::new(
                given.client,
                record.name,
                record.host,
                protocol,
            )),
            verifier: record.verifier,
            confirm: given.confirm,
            connections: Mutex::default(),
        };
        self.confirmed.insert(given.client, confirmed);
        Ok(replaced)
    }

    /// Whether another user has a client of this name, with state and a lease.
    fn is_in_use(&self, name: &ClientName, holds_state: impl FnOnce(ClientId) -> bool) -> bool {
        self.record_named(name).is_some_and(|record| {
            let client = &record.client;
            client.name.principal != name.principal
                && !client.lease.is_expired()
                && holds_state(client.id)
        })
    }

    /// Checks that `new` may be confirmed. The client that it replaces does not count.
    fn check_limits(&self, new: &UnconfirmedRecord) -> OpReply {
        let replaced = self.names.get(&new.name.key());
        let others = || {
            let clients = self.confirmed.values().map(|record| &record.client);
            clients.filter(|client| Some(&client.id) != replaced)
        };
        limits::HOST_CLIENTS.check(others().filter(|client| client.host == new.host).count())?;
        Ok(limits::CLIENTS.check(others().count())?)
    }

    /// Renews the lease of client `id`, and notes the connection on which it calls.
    pub(super) fn begin_call(
        &self,
        id: ClientId,
        connection: &Backchannel,
        host: IpAddr,
    ) -> Result<RunningCall, Status> {
        let Some(record) = self.confirmed.get(&id) else {
            if self.ended.contains(&id) {
                return Err(Status::EXPIRED);
            }
            return Err(Status::STALE_CLIENTID);
        };
        // The lease is renewed before the check, so that a client which passes it cannot then be
        // evicted.
        let call = RunningCall::begin(&record.client);
        if record.client.lease.has_ended() {
            return Err(Status::EXPIRED);
        }
        record.note_connection(connection, host);
        Ok(call)
    }

    pub(super) fn contains(&self, id: ClientId) -> bool {
        self.confirmed.contains_key(&id)
    }

    /// Whether `stateid` seems to have been given to a client that has ended.
    pub(super) fn has_expired(&self, stateid: Stateid) -> bool {
        self.ended.iter().any(|&id| may_be_stateid_of(id, stateid))
    }

    /// The confirmed client that has exactly this name.
    pub(in crate::v4) fn named(&self, name: &ClientName) -> Option<Arc<Client>> {
        let client = &self.record_named(name)?.client;
        (client.name == *name).then(|| client.clone())
    }

    /// The clients that first called from `host`.
    pub(super) fn on_host(&self, host: IpAddr) -> impl Iterator<Item = &Arc<Client>> {
        let clients = self.confirmed.values().map(|record| &record.client);
        clients.filter(move |client| client.host == host)
    }

    /// The clients that have no open connection.
    pub(super) fn disconnected(&self) -> impl Iterator<Item = &Arc<Client>> {
        self.confirmed
            .values()
            .filter(|record| record.open_connections().is_empty())
            .map(|record| &record.client)
    }

    fn record_named(&self, name: &ClientName) -> Option<&ConfirmedRecord> {
        self.confirmed.get(self.names.get(&name.key())?)
    }

    fn remove(&mut self, id: ClientId) -> Option<Arc<Client>> {
        let client = self.confirmed.remove(&id)?.client;
        self.names.remove(&client.name.key());
        // An update of its callback must not bring the ID back.
        self.unconfirmed.retain(|record| record.given.client != id);
        if self.ended.len() == ENDED_MAX {
            self.ended.pop_front();
        }
        self.ended.push_back(id);
        Some(client)
    }

    fn new_id(&mut self) -> u64 {
        self.ids_made += 1;
        self.secret.hash(&self.ids_made.to_be_bytes())
    }
}

impl ConfirmedRecord {
    fn note_connection(&self, connection: &Backchannel, host: IpAddr) {
        let mut connections = self.connections.lock();
        if connections.iter().any(|(known, _)| known == connection) {
            return;
        }
        connections.retain(|(known, _)| !known.is_closed());
        if connections.len() == CONNECTIONS_MAX {
            connections.remove(0);
        }
        connections.push((connection.clone(), host));
    }

    fn open_connections(&self) -> Vec<(Backchannel, IpAddr)> {
        let connections = self.connections.lock();
        let open = connections.iter().filter(|(known, _)| !known.is_closed());
        open.cloned().collect()
    }
}

/// The protocol of NFSv4.0 clients. They are granted no delegations, and poll for locks.
pub(super) struct NoCallbacks(pub(super) Weak<RwLock<ClientTable>>);

impl NoCallbacks {
    fn open_connections(&self, client: &Client) -> Vec<(Backchannel, IpAddr)> {
        let find = |clients: Arc<RwLock<ClientTable>>| {
            Some(clients.read().confirmed.get(&client.id)?.open_connections())
        };
        self.0.upgrade().and_then(find).unwrap_or_default()
    }
}

impl ClientProtocol for NoCallbacks {
    fn sends_reclaim_complete(&self, _: &Client) -> bool {
        false
    }

    /// libnfs sends no RENEW, and never asks for a new client ID. If its ID ended while it was
    /// connected, every later OPEN would fail.
    fn is_kept_idle(&self, client: &Client) -> bool {
        !self.open_connections(client).is_empty()
    }

    fn addresses(&self, client: &Client) -> Vec<IpAddr> {
        let connections = self.open_connections(client).into_iter();
        connections.map(|(_, host)| host).collect()
    }

    fn describe(&self, client: &Client) -> ClientDescription {
        let connections = self.open_connections(client).into_iter();
        ClientDescription {
            name: client.name.owner.to_vec(),
            version: "4.0",
            connections: connections
                .map(|(open, _)| (open.transport(), open.security()))
                .collect(),
        }
    }

    fn ended(&self, client: &Client) {
        if let Some(clients) = self.0.upgrade() {
            clients.write().remove(client.id);
        }
    }
}

const UNCONFIRMED_MAX: usize = 1024;
const ENDED_MAX: usize = 4096;
/// The most connections that are noted for one client. Linux's `nconnect` goes up to 16.
const CONNECTIONS_MAX: usize = 64;
