//! Client IDs and sessions (RFC 8881 §2.4, §2.10). A session has limits, slots and connections.
//!
//! A session's mutex and the tables of [`crate::state`] may be locked while the [`ClientTable`] is,
//! but never the other way round. Only memory is touched under any of these locks.

mod callback;
mod clients;
mod protection;
mod sequence;
mod slots;

use std::net::IpAddr;
use std::sync::Arc;

use flitfs_nfs::v4::{BackchannelCtl, CallbackSecurity, Channel, Sequence, SessionId, Status};
use flitfs_rpc::server::Backchannel;
use flitfs_rpc::{Credential, PAYLOAD_BYTES_MAX, SysCredential, Transport, TransportSecurity};
use parking_lot::{Mutex, RwLock};

use self::callback::Callbacks;
pub(super) use self::clients::ClientTable;
pub(super) use self::protection::StateProtection;
pub(super) use self::sequence::{SequenceOutcome, SlotGuard};
use self::slots::{CachedReply, RequestFingerprint, SlotLookup, SlotTable};
use crate::state::{Client, State};

/// The client IDs and sessions of a server.
pub(super) struct Sessions {
    pub(super) clients: Arc<RwLock<ClientTable>>,
    /// The [server owner](crate::state::ServerOwner) that Linux is shown over RDMA.
    pub(super) rdma_owner: Vec<u8>,
}

impl Sessions {
    pub(super) fn new(state: &State) -> Self {
        let clients = Arc::new_cyclic(|clients| {
            let callbacks = Arc::new(Callbacks::new(clients.clone(), state.lease()));
            RwLock::new(ClientTable::new(state.secret, state.lease(), callbacks))
        });
        let rdma_owner = [&state.server_id[..], b"rdma"].concat();
        Self {
            clients,
            rdma_owner,
        }
    }

    pub(super) fn has_backchannel(&self, client: &Client) -> bool {
        self.clients.read().callback_session(client.id).is_some()
    }
}

pub(super) struct Session {
    pub(super) id: SessionId,
    pub(super) client: Arc<Client>,
    pub(super) protection: StateProtection,
    limits: SessionLimits,
    state: Mutex<SessionState>,
    /// The backchannel's only slot.
    backchannel_slot: tokio::sync::Mutex<BackchannelSlot>,
}

/// The limits that CREATE_SESSION negotiated.
#[derive(Clone, Copy)]
struct SessionLimits {
    minor_version: u32,
    fore: Channel,
    back: Channel,
}

#[derive(Default)]
struct BackchannelSlot {
    /// The sequence ID of the last callback that the client is known to have received.
    sequence: u32,
    /// Whether the client may have received the next callback too.
    is_in_doubt: bool,
}

/// The part of a session that changes.
struct SessionState {
    slots: SlotTable,
    connections: Vec<BoundConnection>,
    /// Whether the client ever offered a backchannel, and so wants to hear that it is down.
    expects_callbacks: bool,
    /// The RPC program number for callbacks.
    program: u32,
    /// The credential for callbacks, or `None` if the client accepts no flavor that the server has.
    credential: Option<Credential>,
}

struct BoundConnection {
    backchannel: Backchannel,
    host: IpAddr,
    carries_callbacks: bool,
}

/// How to call a client back.
struct CallbackRoute {
    backchannel: Backchannel,
    program: u32,
    credential: Credential,
}

impl Session {
    fn new(
        id: SessionId,
        client: Arc<Client>,
        protection: StateProtection,
        limits: SessionLimits,
    ) -> Self {
        Self {
            id,
            client,
            protection,
            limits,
            state: Mutex::new(SessionState {
                slots: SlotTable::new(limits.fore.slots),
                connections: Vec::new(),
                expects_callbacks: false,
                program: 0,
                credential: None,
            }),
            backchannel_slot: Default::default(),
        }
    }

    /// Takes a slot and binds the connection (§2.10.3.1). Also returns whether to tell the client
    /// that the backchannel is down.
    fn begin(
        &self,
        request: &Sequence,
        fingerprint: &RequestFingerprint,
        backchannel: &Backchannel,
        host: IpAddr,
    ) -> Result<(SlotLookup, bool), Status> {
        let mut state = self.state.lock();
        if state.position(backchannel).is_none() {
            // Only the machine may add a connection, and says so with BIND_CONN_TO_SESSION.
            if matches!(self.protection, StateProtection::Machine(..)) {
                return Err(Status::CONN_NOT_BOUND_TO_SESSION);
            }
            state.slots.note_new_connection();
        }
        let lookup = state.slots.begin(request, fingerprint)?;
        state.bind(backchannel, host);
        state.report_free_slots();
        // Before Linux mends a backchannel, it holds back all calls until those in flight have
        // ended. A call that has outlived its connection may be waiting for a stalled export, so
        // the client is not told until such calls are over.
        let is_backchannel_down = state.expects_callbacks && state.callback_connection().is_none();
        Ok((
            lookup,
            is_backchannel_down && !state.slots.has_old_request(),
        ))
    }

    fn finish(&self, slot: u32, fingerprint: RequestFingerprint, reply: Option<CachedReply>) {
        let mut state = self.state.lock();
        state.slots.finish(slot, fingerprint, reply);
        state.report_free_slots();
    }

    fn abandon(&self, slot: u32) {
        let mut state = self.state.lock();
        state.slots.abandon(slot);
        state.report_free_slots();
    }

    /// Whether a call is running in this session, apart from the caller's. `own` is the session
    /// that the caller runs in.
    fn is_busy(&self, own: Option<SessionId>) -> bool {
        self.state.lock().slots.running() > usize::from(own == Some(self.id))
    }

    pub(super) fn bind(&self, backchannel: &Backchannel, host: IpAddr, carries_callbacks: bool) {
        let mut state = self.state.lock();
        if state.position(backchannel).is_none() {
            state.slots.note_new_connection();
        }
        state.expects_callbacks |= carries_callbacks;
        state.bind(backchannel, host).carries_callbacks = carries_callbacks;
    }

    /// Sends no more callbacks on `backchannel`.
    fn unbind_callbacks(&self, backchannel: &Backchannel) {
        let mut state = self.state.lock();
        if let Some(index) = state.position(backchannel) {
            state.connections[index].carries_callbacks = false;
        }
    }

    /// The peer's address on each open connection.
    fn addresses(&self) -> Vec<IpAddr> {
        let state = self.state.lock();
        let open = state
            .connections
            .iter()
            .filter(|connection| !connection.backchannel.is_closed());
        open.map(|connection| connection.host).collect()
    }

    /// What carries each open connection, and what protects it.
    fn connections(&self) -> Vec<(Transport, TransportSecurity)> {
        let state = self.state.lock();
        let all = state.connections.iter().map(|it| &it.backchannel);
        all.filter(|it| !it.is_closed())
            .map(|it| (it.transport(), it.security()))
            .collect()
    }

    pub(super) fn is_bound_to(&self, backchannel: &Backchannel) -> bool {
        self.state.lock().position(backchannel).is_some()
    }

    pub(super) fn set_callbacks(&self, control: &BackchannelCtl) {
        let mut state = self.state.lock();
        state.program = control.program;
        state.credential = control.security.iter().find_map(credential);
    }

    fn callback_route(&self) -> Option<CallbackRoute> {
        let state = self.state.lock();
        Some(CallbackRoute {
            backchannel: state.callback_connection()?.clone(),
            program: state.program,
            credential: state.credential.clone()?,
        })
    }
}

impl SessionState {
    fn position(&self, backchannel: &Backchannel) -> Option<usize> {
        self.connections
            .iter()
            .position(|connection| connection.backchannel == *backchannel)
    }

    fn bind(&mut self, backchannel: &Backchannel, host: IpAddr) -> &mut BoundConnection {
        if let Some(index) = self.position(backchannel) {
            return &mut self.connections[index];
        }
        self.connections
            .retain(|connection| !connection.backchannel.is_closed());
        if self.connections.len() == CONNECTIONS_MAX {
            // The connection that is dropped here is bound again by its next SEQUENCE.
            let spare = self
                .connections
                .iter()
                .position(|connection| !connection.carries_callbacks);
            self.connections.remove(spare.unwrap_or(0));
        }
        self.connections.push_mut(BoundConnection {
            backchannel: backchannel.clone(),
            host,
            carries_callbacks: false,
        })
    }

    /// Tells the connections how many slots are free, so that they can keep some from an export
    /// that may stall. A session with few slots has none to keep.
    fn report_free_slots(&self) {
        if self.slots.len() >= SHARED_SLOTS_MIN {
            let free = self.slots.len() - self.slots.running();
            for connection in &self.connections {
                connection.backchannel.set_free_slots(free);
            }
        }
    }

    /// The newest connection for callbacks. An older one may have died without the server noticing.
    fn callback_connection(&self) -> Option<&Backchannel> {
        let offered = self
            .connections
            .iter()
            .filter(|connection| connection.carries_callbacks);
        offered
            .map(|connection| &connection.backchannel)
            .rfind(|backchannel| !backchannel.is_closed())
    }
}

fn credential(security: &CallbackSecurity) -> Option<Credential> {
    match security {
        CallbackSecurity::None => Some(Credential::None),
        CallbackSecurity::Sys {
            uid, gid, groups, ..
        } => Some(Credential::Sys(SysCredential {
            uid: *uid,
            gid: *gid,
            groups: groups.iter().copied().take(GROUPS_MAX).collect(),
        })),
        CallbackSecurity::Gss { .. } => None,
    }
}

impl SessionLimits {
    /// Cuts the limits that a client asks for down to what the server offers (§18.36.3).
    fn negotiate(
        minor_version: u32,
        fore: Channel,
        back: Channel,
        slots_max: u32,
    ) -> Result<Self, Status> {
        let is_too_small = fore.request_bytes_max < SEQUENCE_BYTES
            || fore.response_bytes_max < SEQUENCE_BYTES
            || fore.operations_max == 0
            || back.request_bytes_max < RECALL_BYTES_MAX
            || back.response_bytes_max < RECALL_REPLY_BYTES
            || back.operations_max < 2;
        if is_too_small {
            return Err(Status::TOOSMALL);
        }
        if fore.slots == 0 || back.slots == 0 {
            return Err(Status::INVAL);
        }
        let response_bytes_max = fore.response_bytes_max.min(MESSAGE_BYTES_MAX);
        let cached_bytes_max = fore.cached_bytes_max.min(CACHED_BYTES_MAX);
        Ok(Self {
            minor_version,
            fore: Channel {
                header_pad_bytes: 0,
                request_bytes_max: fore.request_bytes_max.min(MESSAGE_BYTES_MAX),
                response_bytes_max,
                cached_bytes_max: cached_bytes_max.min(response_bytes_max),
                operations_max: fore.operations_max.min(OPERATIONS_MAX),
                slots: fore.slots.min(slots_max),
                rdma_ird: None,
            },
            back: Channel {
                header_pad_bytes: 0,
                rdma_ird: None,
                ..back
            },
        })
    }
}

/// The size of a call or reply with nothing but SEQUENCE.
const SEQUENCE_BYTES: u32 = 80;
/// The size of CB_SEQUENCE and CB_RECALL, with the longest credential that the server sends.
const RECALL_BYTES_MAX: u32 = 280;
const RECALL_REPLY_BYTES: u32 = 84;
/// The largest payload, and more room around it than Linux asks for.
const MESSAGE_BYTES_MAX: u32 = PAYLOAD_BYTES_MAX as u32 + 2048;
const CACHED_BYTES_MAX: u32 = 4096;
const OPERATIONS_MAX: u32 = 64;
/// The most connections of one session. Linux's `nconnect` goes up to 16.
const CONNECTIONS_MAX: usize = 64;
/// A session with fewer slots has none to spare.
const SHARED_SLOTS_MIN: usize = 8;
/// The most groups in an AUTH_SYS credential (RFC 5531, appendix A).
const GROUPS_MAX: usize = 16;

#[cfg(test)]
impl Session {
    /// Starts a call in slot 0, without a connection.
    fn occupy(&self) {
        let request = Sequence {
            session: self.id,
            sequence: 1,
            slot: 0,
            highest_slot: 0,
            cache_this: false,
        };
        let fingerprint = RequestFingerprint {
            principal: crate::state::PrincipalId::Anonymous,
            operations: 1,
        };
        self.state
            .lock()
            .slots
            .begin(&request, &fingerprint)
            .unwrap();
    }
}
