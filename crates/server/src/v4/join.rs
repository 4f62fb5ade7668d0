//! Lets an RDMA connection join a session that was made over TLS with a key.
//!
//! TLS does not run on RDMA. But a session's ID has 128 unguessable bits, and was sent only inside
//! TLS, so a call that names it from the same host can only come from the holder of the key. Each
//! call is judged by itself, and the connection gains no other right.

use std::net::IpAddr;

use flitfs_nfs::v4::{self, CompoundResults, NfsStat, OpResult, Opcode, SessionId, Status};
use flitfs_rpc::server::Call;
use flitfs_rpc::tls::PublicKey;
use flitfs_xdr::Message;

use super::V4;
use crate::state::PrincipalId;

/// What a call without a key amounts to.
pub(crate) enum Join {
    /// It is in a session of this key.
    Key(PublicKey),
    /// It names no session that it may use, and has been answered so. That is how a client learns of
    /// a restart.
    BadSession,
    /// It has no use for a session.
    Refused,
}

impl V4 {
    pub(crate) fn join(&self, call: &Call<'_>, host: IpAddr, out: &mut Message) -> Join {
        let Some((tag, opcode, id)) = named_session(call) else {
            return Join::Refused;
        };
        if let Ok(session) = self.sessions.clients.read().session(&id)
            && let PrincipalId::Key(key) = session.client.name.principal
            && session.client.host == host
        {
            return Join::Key(key);
        }
        let status = NfsStat(Err(Status::BADSESSION));
        let count = 1;
        out.put(&CompoundResults { status, tag, count });
        out.put(&OpResult { opcode, status });
        Join::BadSession
    }
}

/// The tag of a COMPOUND, its first operation, and the session that this names.
fn named_session<'a>(call: &Call<'a>) -> Option<(&'a [u8], Opcode, SessionId)> {
    let mut arguments = call.arguments.clone();
    let header: v4::Compound = arguments.decode().ok()?;
    let opcode = arguments.decode().ok()?;
    // The arguments of both operations start with the ID.
    let is_in_session = call.procedure.number == v4::COMPOUND
        && header.minor_version > 0
        && header.count > 0
        && [Opcode::SEQUENCE, Opcode::BIND_CONN_TO_SESSION].contains(&opcode);
    is_in_session.then_some((header.tag, opcode, arguments.decode().ok()?))
}
