//! One client: its name, and what calls can read about it without taking a lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use flitfs_nfs::v4::{ClientId, Verifier};
use flitfs_rpc::{Credential, Transport};

use crate::v4::state::ledger::Standing;
use crate::v4::state::locks::LockCounts;

/// One run of a client.
pub(in crate::v4::state) struct Client {
    pub(in crate::v4::state) id: ClientId,
    pub(in crate::v4::state) name: Name,
    pub(super) verifier: Verifier,
    pub(in crate::v4::state) standing: Standing,
    pub(in crate::v4::state) locks: LockCounts,
    /// Set by each SEQUENCE, which so needs no clock, and cleared by each sweep.
    pub(super) was_heard: AtomicBool,
    pub(super) is_courtesy: AtomicBool,
    pub(super) is_gone: AtomicBool,
    has_revoked: AtomicBool,
}

/// What a client is known by across restarts, its own and ours.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(in crate::v4::state) struct Name {
    pub(in crate::v4::state) server: ServerOwner,
    pub(in crate::v4::state) owner: Arc<[u8]>,
    pub(in crate::v4::state) principal: Option<u32>,
}

/// To Linux clients, TCP and RDMA are two server owners in one scope (RFC 8881 §2.10.5), each with
/// client IDs of its own.
///
/// Linux sends the calls of all mounts that share a client ID and a server owner over the transport
/// of the first (`nfs41_walk_client_list`). A TCP mount of a `secure` export would then be refused
/// after an RDMA mount of any other. The split does not depend on the exports or the options,
/// since those can change under a mount.
///
/// Other clients see one owner, so they can change their transport and still reclaim.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(in crate::v4::state) enum ServerOwner {
    Main,
    Rdma,
    /// Stored records of format 1 do not say which.
    Unknown,
}

impl ServerOwner {
    /// The one that is shown to a client that calls itself `client_owner`.
    pub(in crate::v4::state) fn shown_to(client_owner: &[u8], transport: Transport) -> Self {
        if transport != Transport::Tcp && client_owner.starts_with(LINUX_PREFIX) {
            Self::Rdma
        } else {
            Self::Main
        }
    }
}

/// The part of a [`Name`] that no two confirmed clients share.
pub(super) type NameKey = (ServerOwner, Arc<[u8]>);

impl Name {
    pub(super) fn key(&self) -> NameKey {
        (self.server, self.owner.clone())
    }

    /// The name as a record of format 1 has it.
    pub(in crate::v4::state) fn without_server(&self) -> Self {
        Self {
            server: ServerOwner::Unknown,
            ..self.clone()
        }
    }

    /// Whether the same machine may be another client of the other server owner.
    pub(in crate::v4::state) fn may_have_namesake(&self) -> bool {
        self.owner.starts_with(LINUX_PREFIX)
    }
}

/// The user that a call claims to be from, before any squashing.
pub(in crate::v4::state) fn principal(credential: &Credential) -> Option<u32> {
    match credential {
        Credential::Sys(claim) => Some(claim.uid),
        _ => None,
    }
}

impl Client {
    pub(in crate::v4::state) fn new(id: ClientId, name: Name, verifier: Verifier) -> Self {
        Self {
            id,
            name,
            verifier,
            standing: Standing::default(),
            locks: LockCounts::default(),
            was_heard: false.into(),
            is_courtesy: false.into(),
            is_gone: false.into(),
            has_revoked: false.into(),
        }
    }

    pub(in crate::v4::state) fn renew(&self) {
        // Most calls only read, so that the cores share the cache line.
        if !self.was_heard.load(SeqCst) {
            self.was_heard.store(true, SeqCst);
        }
    }

    /// Whether its lease had run out at the last sweep. It may have called since.
    pub(in crate::v4::state) fn is_courtesy(&self) -> bool {
        self.is_courtesy.load(SeqCst)
    }

    /// Whether it has left the table. A call of its may still run, but must be granted nothing.
    pub(in crate::v4::state) fn is_gone(&self) -> bool {
        self.is_gone.load(SeqCst)
    }

    /// Whether it has lost a delegation and not yet acknowledged that.
    pub(in crate::v4::state) fn has_revoked(&self) -> bool {
        self.has_revoked.load(SeqCst)
    }

    pub(in crate::v4::state) fn set_has_revoked(&self, has_revoked: bool) {
        self.has_revoked.store(has_revoked, SeqCst);
    }
}

/// How each name of Linux's begins, also with `nfs4_unique_id` (`nfs4_init_uniform_client_string`).
const LINUX_PREFIX: &[u8] = b"Linux NFSv4.";
