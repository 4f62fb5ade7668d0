//! Answers the calls that a server makes on our connection (RFC 8167).

use std::fmt;

use bytes::Bytes;
use flitfs_xdr::{Decoder, Encode, Message};

use crate::{CallHeader, Error, Procedure, Refusal, ReplyHeader};

/// The RPC programs that a client offers to its server.
pub trait Callbacks: fmt::Debug + Send + Sync + 'static {
    /// Runs a procedure and appends its results. No reply arrives meanwhile, so it must not wait.
    fn call(
        &self,
        procedure: Procedure,
        arguments: Decoder<'_>,
        results: &mut Message,
    ) -> Result<(), Refusal>;

    /// Takes note that the connection has ended, so that the server cannot call on it any more.
    fn connection_lost(&self) {}
}

/// The whole reply to `call`.
pub(super) fn answer(callbacks: Option<&dyn Callbacks>, call: &Bytes) -> Result<Message, Error> {
    let mut arguments = Decoder::new(call);
    let CallHeader { xid, procedure, .. } = match CallHeader::decode(&mut arguments)? {
        Ok(header) => header,
        Err(refusal) => return Ok(refusal.to_message()),
    };
    let header = |status| ReplyHeader { xid, status }.to_message();
    let mut reply = header(Ok(()));
    let outcome = callbacks.map_or(Err(Refusal::ProgramUnavailable), |callbacks| {
        callbacks.call(procedure, arguments, &mut reply)
    });
    Ok(outcome.map_or_else(|refusal| header(Err(refusal)), |()| reply))
}
