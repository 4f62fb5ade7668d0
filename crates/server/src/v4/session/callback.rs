//! Calls to a client, one at a time in each session (RFC 8881 §19.2, §20.9).

use std::net::IpAddr;
use std::sync::Weak;
use std::time::Duration;

use flitfs_nfs::v3;
use flitfs_nfs::v4::callback::{self, Operation};
use flitfs_nfs::v4::{self, ClientId, CompoundResults, NfsStat, StateOwner, Stateid, Status};
use flitfs_rpc::{Error, Procedure};
use flitfs_runtime::BoxFuture;
use flitfs_xdr::{self as xdr, Decoder, Encode, Message};
use parking_lot::RwLock;

use super::clients::ClientTable;
use super::{BackchannelSlot, Session};
use crate::state::{Client, ClientDescription, ClientProtocol};
use crate::v4::convert;

/// How [`crate::state`] calls NFSv4 clients back.
pub(super) struct Callbacks {
    clients: Weak<RwLock<ClientTable>>,
    timeout: Duration,
}

impl ClientProtocol for Callbacks {
    fn recall<'a>(
        &'a self,
        client: &'a Client,
        stateid: Stateid,
        file: v3::Handle,
        is_wanted: &'a (dyn Fn() -> bool + Sync),
    ) -> BoxFuture<'a, bool> {
        let call = callback::Recall {
            stateid,
            truncate: false,
            file: convert::handle(file),
        };
        Box::pin(async move { self.call(client.id, &call, is_wanted).await })
    }

    fn notify_lock<'a>(
        &'a self,
        client: &'a Client,
        owner: &'a [u8],
        file: v3::Handle,
    ) -> BoxFuture<'a, ()> {
        let client = client.id;
        let call = callback::NotifyLock {
            file: convert::handle(file),
            owner: StateOwner { client, owner },
        };
        Box::pin(async move {
            // The first try may only have cleared up a slot that was in doubt. If the second fails
            // too, the client polls.
            if !self.call(client, &call, || true).await {
                self.call(client, &call, || true).await;
            }
        })
    }

    fn addresses(&self, client: &Client) -> Vec<IpAddr> {
        let clients = self.clients.upgrade();
        clients.map_or_else(Vec::new, |clients| clients.read().addresses(client.id))
    }

    fn describe(&self, client: &Client) -> ClientDescription {
        let clients = self.clients.upgrade();
        let sessions = clients.map_or_else(Vec::new, |clients| {
            clients.read().sessions_of(client.id).to_vec()
        });
        let is_v4_2 = sessions
            .iter()
            .any(|session| session.limits.minor_version == 2);
        ClientDescription {
            name: client.name.owner.to_vec(),
            version: if is_v4_2 { "4.2" } else { "4.1" },
            connections: sessions
                .iter()
                .flat_map(|session| session.connections())
                .collect(),
        }
    }

    fn ended(&self, client: &Client) {
        if let Some(clients) = self.clients.upgrade() {
            clients.write().remove(client.id);
        }
    }
}

impl Callbacks {
    pub(super) fn new(clients: Weak<RwLock<ClientTable>>, lease: Duration) -> Self {
        let timeout = lease / TIMEOUTS_PER_LEASE;
        Self { clients, timeout }
    }

    /// Sends `operation`, if `is_wanted` still returns true when its turn comes. Returns whether
    /// the client is known to have carried it out.
    async fn call<O: Operation>(
        &self,
        client: ClientId,
        operation: &O,
        is_wanted: impl Fn() -> bool,
    ) -> bool {
        let clients = self.clients.upgrade();
        let Some(session) = clients.and_then(|clients| clients.read().callback_session(client))
        else {
            return false;
        };
        let mut slot = session.backchannel_slot.lock().await;
        // A client that unmounts returns all its delegations, and no recall may follow that. Linux
        // 6.12 deadlocks if it is serving one when it lets go of the server.
        if !is_wanted() {
            return false;
        }
        // The callback before this one may have found the connection dead.
        let Some(route) = session.callback_route() else {
            return false;
        };
        let call = compound(&session, &slot, operation);
        if call.len() + RPC_HEADER_BYTES_MAX > session.limits.back.request_bytes_max as usize {
            return false;
        }
        let procedure = Procedure {
            program: route.program,
            version: callback::VERSION,
            number: v4::COMPOUND,
        };
        let reply = route.backchannel.call(procedure, &route.credential, &call);
        match tokio::time::timeout(self.timeout, reply).await {
            Ok(Ok(reply)) => match statuses(reply.decoder()) {
                Ok((sequence, whole)) => return slot.handle_reply(sequence, whole),
                Err(error) => tracing::debug!("the reply to a callback is malformed: {error}"),
            },
            Ok(Err(Error::TooLong { .. })) => return false,
            Ok(Err(error)) => tracing::debug!("a callback failed: {error}"),
            Err(_) => tracing::debug!("a callback was not answered"),
        }
        slot.is_in_doubt = true;
        // The next SEQUENCE tells the client that the backchannel is down, and it binds a
        // connection again.
        session.unbind_callbacks(&route.backchannel);
        false
    }
}

impl BackchannelSlot {
    /// Takes note of a reply, given the status of its CB_SEQUENCE and of the whole call. Returns
    /// whether the callback is known to have succeeded.
    fn handle_reply(&mut self, sequence: NfsStat, whole: NfsStat) -> bool {
        let is_taken = matches!(
            sequence.0,
            Ok(()) | Err(Status::RETRY_UNCACHED_REP | Status::SEQ_FALSE_RETRY)
        );
        if !is_taken {
            return false;
        }
        self.sequence = self.sequence.wrapping_add(1);
        // If the slot was in doubt, this may be the cached reply to an earlier callback.
        !std::mem::take(&mut self.is_in_doubt) && whole.0.is_ok()
    }
}

fn compound<O: Operation>(session: &Session, slot: &BackchannelSlot, operation: &O) -> Message {
    let header = callback::Compound {
        tag: b"",
        minor_version: session.limits.minor_version,
        callback_ident: 0,
        count: 2,
    };
    // No referring calls are listed. If a recall overtakes the reply that grants its delegation,
    // the client refuses it, and it is sent again.
    let sequence = callback::Sequence {
        slot: v4::Sequence {
            session: session.id,
            sequence: slot.sequence.wrapping_add(1),
            slot: 0,
            highest_slot: 0,
            cache_this: false,
        },
        referring: Vec::new(),
    };
    let mut call = header.to_message();
    call.put(&callback::Sequence::OPCODE).put(&sequence);
    call.put(&O::OPCODE).put(operation);
    call
}

/// The status of CB_SEQUENCE, and the status of the whole call.
fn statuses(mut reply: Decoder) -> Result<(NfsStat, NfsStat), xdr::Error> {
    let results: CompoundResults = reply.decode()?;
    if results.count == 0 {
        return Ok((results.status, results.status));
    }
    let _opcode: u32 = reply.decode()?;
    Ok((reply.decode()?, results.status))
}

/// The size of a callback's RPC header, with the longest credential that the server sends.
const RPC_HEADER_BYTES_MAX: usize = 132;
/// A callback times out after this fraction of a lease, which leaves the client time to mend its
/// backchannel before it loses a delegation.
const TIMEOUTS_PER_LEASE: u32 = 3;
