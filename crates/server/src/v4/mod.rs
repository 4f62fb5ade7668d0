//! The NFSv4.0, 4.1 and 4.2 front end (RFC 7530, 8881, 7862, 8276).
//!
//! `execute` runs the operations of a call, and `dispatch` finds each one's handler. A handler is a
//! method of [`Compound`] that asks the export, as in NFSv3, and returns its results. The handlers
//! are in one file for each kind of operation.
//!
//! What clients hold is in [`crate::state`]. Only their IDs and sessions are kept here, in
//! `session`, and what NFSv4.0 has in place of those, in `minor0`.

mod acl;
mod attributes;
mod compound;
mod convert;
mod delegation;
mod demand;
mod directory;
mod dispatch;
mod execute;
mod failure;
mod file;
mod filehandle;
mod join;
mod listing;
mod lock;
mod metadata;
mod minor0;
mod open;
mod session;
mod session_operations;
mod sparse;
mod stateid;
mod xattr;

use std::sync::Arc;

use flitfs_nfs::v4;
use flitfs_rpc::Refusal;
use flitfs_rpc::server::Call;
use flitfs_xdr::Message;

use self::compound::Compound;
pub(crate) use self::demand::demand;
use self::failure::{OpFailure, OpReply};
pub(crate) use self::join::Join;
use self::minor0::Minor0;
use self::session::Sessions;
use crate::export::RequestContext;
use crate::reply_cache::ConnectionId;
use crate::state::State;

/// What NFSv4 remembers between calls.
pub(crate) struct V4 {
    pub(crate) state: Arc<State>,
    sessions: Sessions,
    minor0: Minor0,
}

impl V4 {
    pub(crate) fn new(state: Arc<State>) -> Self {
        Self {
            sessions: Sessions::new(&state),
            minor0: Minor0::new(&state),
            state,
        }
    }

    pub(crate) async fn call(
        &self,
        request: &RequestContext<'_>,
        connection: ConnectionId,
        call: Call<'_>,
        out: &mut Message,
    ) -> Result<(), Refusal> {
        if call.procedure.number != v4::COMPOUND {
            return Err(Refusal::ProcedureUnavailable);
        }
        Compound::serve(self, request, connection, &call, out).await
    }
}
