//! What only NFSv4.0 has (RFC 7530, RFC 7931). Its other operations run the handlers of 4.1.
//!
//! NFSv4.0 has no sessions, so it does each of their jobs in another way:
//!
//! | Job | How | Module |
//! |---|---|---|
//! | Naming the caller, and renewing its lease | By each operation's client ID or stateid | `caller`, `clients` |
//! | Running a change to opens or locks once | By the sequence number of its owner | `sequence`, `owners` |
//! | Running any other change once | By the call's XID, as in NFSv3 | `duplicates` |
//!
//! Callbacks would need a connection from the server to the client. The server makes none, and so
//! grants these clients no delegations.
//!
//! The tables of [`crate::state`] may be locked while `clients` or `owners` is, but never the other
//! way round. Only memory is touched under these two locks.

mod caller;
mod client_operations;
mod clients;
mod duplicates;
mod owners;
mod sequence;
mod status;

use std::sync::Arc;

use flitfs_nfs::v4::{Opcode, Status};
use parking_lot::{Mutex, RwLock};

use self::clients::{ClientTable, NoCallbacks};
use self::duplicates::ReplyCaches;
use self::owners::OwnerTable;
use self::sequence::SequencedRequest;
pub(super) use self::status::status;
use super::{Compound, OpReply};
use crate::state::State;

/// What NFSv4.0 remembers between calls.
pub(super) struct Minor0 {
    pub(super) clients: Arc<RwLock<ClientTable>>,
    owners: Mutex<OwnerTable>,
    replies: ReplyCaches,
}

impl Minor0 {
    pub(super) fn new(state: &State) -> Self {
        let clients = Arc::new_cyclic(|clients| {
            let protocol = Arc::new(NoCallbacks(clients.clone()));
            RwLock::new(ClientTable::new(state.secret, state.lease(), protocol))
        });
        Self {
            clients,
            owners: Mutex::new(OwnerTable::new(state.now())),
            replies: ReplyCaches::new(),
        }
    }
}

impl Compound<'_> {
    /// Runs one operation of an NFSv4.0 call.
    pub(super) async fn run_minor0(&mut self, opcode: Opcode) -> OpReply {
        if self.count > OPERATIONS_MAX {
            return Err(Status::RESOURCE.into());
        }
        // This comes first, so that the operation uses up no sequence number.
        if self.call.must_retry_later {
            return Err(Status::DELAY.into());
        }
        if let Some(request) = SequencedRequest::peek(opcode, &self.arguments)? {
            return Box::pin(self.run_in_sequence(request)).await;
        }
        self.identify_caller(opcode)?;
        let outcome = self.dispatch(opcode).await;
        self.must_cache_reply |= duplicates::must_run_once(opcode) && is_final(&outcome);
        outcome
    }
}

/// Whether a retransmission must get this outcome again. That holds for a failure too, since a late
/// duplicate of a failed REMOVE could otherwise remove a newer file.
///
/// `DELAY` and `GRACE` promise that nothing was done. Linux then tries again with the next sequence
/// number, but macOS repeats the same arguments, and must not get the same answer for ever.
fn is_final(outcome: &OpReply) -> bool {
    let status = outcome.as_ref().map_err(|failure| failure.status());
    !matches!(status, Err(Status::DELAY | Status::GRACE))
}

/// The most operations in one call. libnfs sends a LOOKUP for each component of a path.
const OPERATIONS_MAX: u32 = 256;
