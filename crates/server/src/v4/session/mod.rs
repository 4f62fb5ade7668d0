//! Client IDs and sessions (RFC 8881 §2.4, §2.10). A session has limits, slots and connections.
//!
//! A session's mutex and the tables of [`crate::state`] may be locked while the [`Clients`] is, but
//! never the other way round. Only memory is touched under any of these locks.

mod callback;
mod clients;
mod sequence;
mod slots;

use std::net::IpAddr;
use std::sync::Arc;

use flitfs_nfs::v4::{BackchannelCtl, CallbackSecurity, Channel, Sequence, SessionId, Status};
use flitfs_rpc::server::Backchannel;
use flitfs_rpc::{Credential, PAYLOAD_BYTES_MAX, SysCredential};
use parking_lot::{Mutex, RwLock};

use self::callback::Callbacks;
pub(super) use self::clients::Clients;
pub(super) use self::sequence::{Sequenced, Slot};
use self::slots::{Kept, Outline, Seen, Slots};
use crate::state::{Client, State};

/// The client IDs and sessions of a server.
pub(super) struct Sessions {
    pub(super) clients: Arc<RwLock<Clients>>,
    /// The [server owner](crate::state::ServerOwner) that Linux is shown over RDMA.
    pub(super) rdma_owner: Vec<u8>,
}

impl Sessions {
    pub(super) fn new(state: &State) -> Self {
        let clients = Arc::new_cyclic(|clients| {
            let callbacks = Arc::new(Callbacks::new(clients.clone(), state.lease()));
            RwLock::new(Clients::new(state.secret, state.lease(), callbacks))
        });
        let rdma_owner = [&state.server_id[..], b"rdma"].concat();
        Self {
            clients,
            rdma_owner,
        }
    }

    pub(super) fn has_backchannel(&self, client: &Client) -> bool {
        self.clients.read().route(client.id).is_some()
    }
}

pub(super) struct Session {
    pub(super) id: SessionId,
    pub(super) client: Arc<Client>,
    limits: SessionLimits,
    inner: Mutex<Inner>,
    /// The backchannel's only slot.
    back_slot: tokio::sync::Mutex<BackSlot>,
}

/// The limits that CREATE_SESSION negotiated.
#[derive(Clone, Copy)]
struct SessionLimits {
    minor_version: u32,
    fore: Channel,
    back: Channel,
}

#[derive(Default)]
struct BackSlot {
    /// The sequence ID of the last callback that the client is known to have received.
    sequence: u32,
    /// Whether the client may have received the next callback too.
    is_in_doubt: bool,
}

/// The part of a session that changes.
struct Inner {
    slots: Slots,
    connections: Vec<Connection>,
    /// Whether the client ever offered a backchannel, and so wants to hear that it is down.
    expects_callbacks: bool,
    /// The RPC program number for callbacks.
    program: u32,
    /// The credential for callbacks, or `None` if the client accepts no flavor that the server has.
    credential: Option<Credential>,
}

struct Connection {
    link: Backchannel,
    host: IpAddr,
    carries_callbacks: bool,
}

/// How to call a client back.
struct Route {
    link: Backchannel,
    program: u32,
    credential: Credential,
}

impl Session {
    fn new(id: SessionId, client: Arc<Client>, limits: SessionLimits) -> Self {
        Self {
            id,
            client,
            limits,
            inner: Mutex::new(Inner {
                slots: Slots::new(limits.fore.slots),
                connections: Vec::new(),
                expects_callbacks: false,
                program: 0,
                credential: None,
            }),
            back_slot: Default::default(),
        }
    }

    /// Takes a slot and binds the connection (§2.10.3.1). Also returns whether to tell the client
    /// that the backchannel is down.
    fn begin(
        &self,
        request: &Sequence,
        outline: Outline,
        link: &Backchannel,
        host: IpAddr,
    ) -> Result<(Seen, bool), Status> {
        let mut inner = self.inner.lock();
        if inner.position(link).is_none() {
            inner.slots.age();
        }
        let seen = inner.slots.begin(request, outline)?;
        inner.bind(link, host);
        inner.report_free_slots();
        // Before Linux mends a backchannel, it holds back all calls until those in flight have
        // ended. A call that has outlived its connection may be waiting for a stalled export, so
        // the client is not told until such calls are over.
        let is_cut_off = inner.expects_callbacks && inner.back().is_none();
        Ok((seen, is_cut_off && !inner.slots.has_old_request()))
    }

    fn finish(&self, slot: u32, outline: Outline, reply: Option<Kept>) {
        let mut inner = self.inner.lock();
        inner.slots.finish(slot, outline, reply);
        inner.report_free_slots();
    }

    fn abandon(&self, slot: u32) {
        let mut inner = self.inner.lock();
        inner.slots.abandon(slot);
        inner.report_free_slots();
    }

    /// Whether a call is running in this session, apart from the caller's. `own` is the session
    /// that the caller runs in.
    fn is_busy(&self, own: Option<SessionId>) -> bool {
        self.inner.lock().slots.running() > usize::from(own == Some(self.id))
    }

    pub(super) fn bind(&self, link: &Backchannel, host: IpAddr, carries_callbacks: bool) {
        let mut inner = self.inner.lock();
        inner.expects_callbacks |= carries_callbacks;
        inner.bind(link, host).carries_callbacks = carries_callbacks;
    }

    /// Sends no more callbacks on `link`.
    fn unbind_callbacks(&self, link: &Backchannel) {
        let mut inner = self.inner.lock();
        if let Some(index) = inner.position(link) {
            inner.connections[index].carries_callbacks = false;
        }
    }

    /// The peer's address on each open connection.
    fn addresses(&self) -> Vec<IpAddr> {
        let inner = self.inner.lock();
        let open = inner
            .connections
            .iter()
            .filter(|connection| !connection.link.is_closed());
        open.map(|connection| connection.host).collect()
    }

    pub(super) fn is_bound_to(&self, link: &Backchannel) -> bool {
        self.inner.lock().position(link).is_some()
    }

    pub(super) fn set_callbacks(&self, control: &BackchannelCtl) {
        let mut inner = self.inner.lock();
        inner.program = control.program;
        inner.credential = control.security.iter().find_map(credential);
    }

    fn route(&self) -> Option<Route> {
        let inner = self.inner.lock();
        Some(Route {
            link: inner.back()?.clone(),
            program: inner.program,
            credential: inner.credential.clone()?,
        })
    }
}

impl Inner {
    fn position(&self, link: &Backchannel) -> Option<usize> {
        self.connections
            .iter()
            .position(|connection| connection.link == *link)
    }

    fn bind(&mut self, link: &Backchannel, host: IpAddr) -> &mut Connection {
        if let Some(index) = self.position(link) {
            return &mut self.connections[index];
        }
        self.connections
            .retain(|connection| !connection.link.is_closed());
        if self.connections.len() == CONNECTIONS_MAX {
            // The connection that is dropped here is bound again by its next SEQUENCE.
            let spare = self
                .connections
                .iter()
                .position(|connection| !connection.carries_callbacks);
            self.connections.remove(spare.unwrap_or(0));
        }
        self.connections.push_mut(Connection {
            link: link.clone(),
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
                connection.link.set_free_slots(free);
            }
        }
    }

    /// The newest connection for callbacks. An older one may have died without the server noticing.
    fn back(&self) -> Option<&Backchannel> {
        let offered = self
            .connections
            .iter()
            .filter(|connection| connection.carries_callbacks);
        offered
            .map(|connection| &connection.link)
            .rfind(|link| !link.is_closed())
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
    fn agree(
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
        let outline = Outline {
            principal: None,
            operations: 1,
        };
        self.inner.lock().slots.begin(&request, outline).unwrap();
    }
}
