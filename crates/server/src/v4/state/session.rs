//! A session: its limits, its slots and its connections (RFC 5661 §2.10).

use std::sync::{Arc, Mutex};

use flitfs_nfs::v4::{BackchannelCtl, CallbackSecurity, Channel, Sequence, SessionId, Status};
use flitfs_rpc::server::Backchannel;
use flitfs_rpc::{Credential, PAYLOAD_BYTES_MAX, SysCredential};

use super::clients::Client;
use super::lock;
use super::slots::{Kept, Outline, Seen, Slots};

pub(super) struct Session {
    pub(super) id: SessionId,
    pub(super) client: Arc<Client>,
    pub(super) terms: Terms,
    inner: Mutex<Inner>,
    /// The backchannel's only slot.
    pub(super) back_slot: tokio::sync::Mutex<BackSlot>,
}

/// What CREATE_SESSION settled.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub(super) minor_version: u32,
    pub(super) fore: Channel,
    pub(super) back: Channel,
}

#[derive(Default)]
pub(super) struct BackSlot {
    /// That of the last callback that the client is known to have taken.
    pub(super) sequence: u32,
    /// Whether it may have taken the next one too.
    pub(super) is_in_doubt: bool,
}

struct Inner {
    slots: Slots,
    connections: Vec<Connection>,
    /// Whether the client ever offered a backchannel, and so wants to hear that it is down.
    expects_callbacks: bool,
    program: u32,
    /// `None` if the client takes no flavor that we have.
    credential: Option<Credential>,
}

struct Connection {
    link: Backchannel,
    carries_callbacks: bool,
}

/// How to call a client back.
pub(super) struct Route {
    pub(super) link: Backchannel,
    pub(super) program: u32,
    pub(super) credential: Credential,
}

impl Session {
    pub(super) fn new(id: SessionId, client: Arc<Client>, terms: Terms) -> Self {
        Self {
            id,
            client,
            terms,
            inner: Mutex::new(Inner {
                slots: Slots::new(terms.fore.slots),
                connections: Vec::new(),
                expects_callbacks: false,
                program: 0,
                credential: None,
            }),
            back_slot: Default::default(),
        }
    }

    /// Takes a slot, binds the connection (§2.10.3.1), and tells whether the backchannel is down.
    pub(super) fn begin(
        &self,
        request: &Sequence,
        outline: Outline,
        link: &Backchannel,
    ) -> Result<(Seen, bool), Status> {
        let mut inner = lock(&self.inner);
        let seen = inner.slots.begin(request, outline)?;
        inner.bind(link);
        Ok((seen, inner.expects_callbacks && inner.back().is_none()))
    }

    pub(super) fn finish(&self, slot: u32, outline: Outline, reply: Option<Kept>) {
        lock(&self.inner).slots.finish(slot, outline, reply);
    }

    pub(super) fn abandon(&self, slot: u32) {
        lock(&self.inner).slots.abandon(slot);
    }

    /// Whether a call is running in it, other than the caller's, which is in the session `own`.
    pub(super) fn is_busy(&self, own: Option<SessionId>) -> bool {
        lock(&self.inner).slots.running() > usize::from(own == Some(self.id))
    }

    pub(super) fn bind(&self, link: &Backchannel, carries_callbacks: bool) {
        let mut inner = lock(&self.inner);
        inner.expects_callbacks |= carries_callbacks;
        inner.bind(link).carries_callbacks = carries_callbacks;
    }

    pub(super) fn is_bound_to(&self, link: &Backchannel) -> bool {
        lock(&self.inner).position(link).is_some()
    }

    pub(super) fn set_callbacks(&self, control: &BackchannelCtl) {
        let mut inner = lock(&self.inner);
        inner.program = control.program;
        inner.credential = control.security.iter().find_map(credential);
    }

    pub(super) fn route(&self) -> Option<Route> {
        let inner = lock(&self.inner);
        Some(Route {
            link: inner.back()?.clone(),
            program: inner.program,
            credential: inner.credential.clone()?,
        })
    }
}

impl Inner {
    fn position(&self, link: &Backchannel) -> Option<usize> {
        self.connections.iter().position(|it| it.link == *link)
    }

    fn bind(&mut self, link: &Backchannel) -> &mut Connection {
        if let Some(index) = self.position(link) {
            return &mut self.connections[index];
        }
        self.connections.retain(|it| !it.link.is_closed());
        if self.connections.len() == CONNECTIONS_MAX {
            // Its next SEQUENCE binds it again.
            let spare = self.connections.iter().position(|it| !it.carries_callbacks);
            self.connections.remove(spare.unwrap_or(0));
        }
        self.connections.push_mut(Connection {
            link: link.clone(),
            carries_callbacks: false,
        })
    }

    /// The newest connection for callbacks. An older one may be dead without our knowing.
    fn back(&self) -> Option<&Backchannel> {
        let offered = self.connections.iter().filter(|it| it.carries_callbacks);
        offered.map(|it| &it.link).rfind(|link| !link.is_closed())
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

impl Terms {
    /// Cuts what a client asks for down to what we offer (§18.36.3).
    pub(super) fn agree(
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
        Ok(Self {
            minor_version,
            fore: Channel {
                header_pad_bytes: 0,
                request_bytes_max: fore.request_bytes_max.min(MESSAGE_BYTES_MAX),
                response_bytes_max,
                cached_bytes_max: (fore.cached_bytes_max.min(CACHED_BYTES_MAX))
                    .min(response_bytes_max),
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

/// A call or reply with nothing but SEQUENCE.
pub(super) const SEQUENCE_BYTES: u32 = 80;
/// CB_SEQUENCE and CB_RECALL under the longest credential that we send.
const RECALL_BYTES_MAX: u32 = 280;
const RECALL_REPLY_BYTES: u32 = 84;
/// A whole payload, and more around it than Linux asks for.
const MESSAGE_BYTES_MAX: u32 = PAYLOAD_BYTES_MAX as u32 + 2048;
const CACHED_BYTES_MAX: u32 = 4096;
const OPERATIONS_MAX: u32 = 64;
/// Linux's `nconnect` goes to 16.
const CONNECTIONS_MAX: usize = 64;
/// RFC 5531, appendix A.
const GROUPS_MAX: usize = 16;

#[cfg(test)]
impl Session {
    /// Starts a call in slot 0, without a connection.
    pub(super) fn occupy(&self) {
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
        lock(&self.inner).slots.begin(&request, outline).unwrap();
    }
}
