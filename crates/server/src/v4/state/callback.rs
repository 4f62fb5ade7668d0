//! Calls to a client, one at a time in each session (RFC 5661 §19.2, §20.9).

use std::sync::Arc;

use flitfs_fs::FileSystem;
use flitfs_nfs::v4::callback::{self, Operation};
use flitfs_nfs::v4::{self, ClientId, CompoundResults, Status, Verdict};
use flitfs_rpc::{Error, Procedure};
use flitfs_xdr::{self as xdr, Decoder, Encode, Message};

use super::session::{BackSlot, Route, Session};
use super::{State, read};

impl<F: FileSystem> State<F> {
    /// The client's newest session that has a backchannel.
    pub(super) fn route(&self, client: ClientId) -> Option<(Arc<Session>, Route)> {
        let clients = read(&self.clients);
        let mut sessions = clients.sessions_of(client).iter().rev();
        sessions.find_map(|session| Some((session.clone(), session.route()?)))
    }

    /// Tells whether the client is known to have carried `operation` out. It is sent only if it
    /// `is_wanted` when its turn comes.
    pub(super) async fn call_back<O: Operation>(
        &self,
        client: ClientId,
        operation: &O,
        is_wanted: impl Fn() -> bool,
    ) -> bool {
        let Some((session, _)) = self.route(client) else {
            return false;
        };
        let mut slot = session.back_slot.lock().await;
        // A client that unmounts returns all its delegations. Recalls must end there: Linux 6.12
        // deadlocks if it is serving one when it lets go of the server.
        if !is_wanted() {
            return false;
        }
        // The callback before this one may have found the connection dead.
        let Some(route) = session.route() else {
            return false;
        };
        let call = compound(&session, &slot, operation);
        if call.len() + RPC_HEADER_BYTES_MAX > session.terms.back.request_bytes_max as usize {
            return false;
        }
        let procedure = Procedure {
            program: route.program,
            version: callback::VERSION,
            number: v4::COMPOUND,
        };
        let reply = route.link.call(procedure, &route.credential, &call);
        match tokio::time::timeout(self.lease / TIMEOUTS_PER_LEASE, reply).await {
            Ok(Ok(reply)) => match verdicts(reply.decoder()) {
                Ok((sequence, whole)) => return slot.answered(sequence, whole),
                Err(error) => tracing::debug!("the reply to a callback is malformed: {error}"),
            },
            Ok(Err(Error::TooLong { .. })) => return false,
            Ok(Err(error)) => tracing::debug!("a callback failed: {error}"),
            Err(_) => tracing::debug!("a callback was not answered"),
        }
        slot.is_in_doubt = true;
        // SEQUENCE now tells the client, which answers by binding a connection again.
        session.bind(&route.link, false);
        false
    }
}

impl BackSlot {
    fn answered(&mut self, sequence: Verdict, whole: Verdict) -> bool {
        let is_taken = matches!(
            sequence.0,
            Ok(()) | Err(Status::RETRY_UNCACHED_REP | Status::SEQ_FALSE_RETRY)
        );
        if !is_taken {
            return false;
        }
        self.sequence = self.sequence.wrapping_add(1);
        // If it was in doubt, this may be the kept reply to an earlier callback.
        !std::mem::take(&mut self.is_in_doubt) && whole.0.is_ok()
    }
}

fn compound<O: Operation>(session: &Session, slot: &BackSlot, operation: &O) -> Message {
    let header = callback::Compound {
        tag: b"",
        minor_version: session.terms.minor_version,
        callback_ident: 0,
        count: 2,
    };
    // A recall that overtakes the reply with its delegation is refused and sent again, so it need
    // not refer to that call.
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

/// How CB_SEQUENCE ended, and how the whole call did.
fn verdicts(mut reply: Decoder) -> Result<(Verdict, Verdict), xdr::Error> {
    let results: CompoundResults = reply.decode()?;
    if results.count == 0 {
        return Ok((results.verdict, results.verdict));
    }
    let _opcode: u32 = reply.decode()?;
    Ok((reply.decode()?, results.verdict))
}

/// With the longest credential that we send.
const RPC_HEADER_BYTES_MAX: usize = 132;
/// Leaves a client time to mend its backchannel before it loses a delegation.
const TIMEOUTS_PER_LEASE: u32 = 3;
