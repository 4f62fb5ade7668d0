//! Turns a call into its reply, through the service's table of programs.

use std::mem;
use std::panic::AssertUnwindSafe;

use bytes::Bytes;
use flitfs_runtime::Pool;
use flitfs_xdr::{Decoder, Encode, Message};
use futures_util::FutureExt;

use super::authenticator::{self, AuthenticatedCall, Incoming};
use super::backchannel::Backchannel;
use super::service::{Call, Demand, Peer, Program, Service};
use crate::{AuthStatus, Error, Procedure, Refusal, ReplyHeader, Transport};

/// What the calls of one peer borrow while they run.
pub(super) struct Dispatcher<'a, S: Service> {
    pub(super) service: &'a S,
    pub(super) session: S::Session,
    pub(super) peer: Peer,
    pub(super) pool: Pool,
    pub(super) backchannel: Backchannel,
}

impl<S: Service> Dispatcher<'_, S> {
    /// Finds out who makes a call. An error means that `message` is not a call, or is a replay.
    pub(super) fn authenticate(&self, message: Bytes) -> Result<Incoming, Error> {
        let authenticator = self.service.authenticator();
        authenticator.authenticate(message, self.peer.security, |error| self.report(error))
    }

    /// What the long call that starts with `head` will need, if its head tells.
    pub(super) fn demand_of_head(&self, head: &Bytes) -> Option<Demand> {
        let (procedure, arguments) = authenticator::peek(head)?;
        Some(self.demand_of(procedure, arguments))
    }

    /// What a call will need.
    pub(super) fn demand(&self, incoming: &Incoming) -> Demand {
        match incoming {
            Incoming::Call(call) => self.demand_of(call.procedure, Decoder::new(&call.arguments)),
            Incoming::Answered(_) | Incoming::NewContext { .. } | Incoming::StartTls { .. } => {
                Demand::SMALL
            }
        }
    }

    fn demand_of(&self, procedure: Procedure, arguments: Decoder<'_>) -> Demand {
        match route(self.service.programs(), self.peer.transport, procedure) {
            Ok(handler) => self
                .service
                .demand(&self.session, handler, procedure, arguments),
            Err(_) => Demand::SMALL,
        }
    }

    /// The whole reply, which is empty if there is to be none. An error ends the connection.
    pub(super) async fn run(
        &self,
        incoming: &mut Incoming,
        takes_files: bool,
        must_retry_later: bool,
    ) -> Result<Message, Error> {
        let call = match incoming {
            Incoming::Call(call) => &*call,
            Incoming::Answered(reply) => return Ok(mem::take(reply)),
            Incoming::NewContext { xid, token } => {
                let authenticator = self.service.authenticator();
                let report = |error: &_| self.report(error);
                return Box::pin(authenticator.establish_context(*xid, token.clone(), report))
                    .await;
            }
            // A connection that can change to TLS has done so instead of running the call.
            &mut Incoming::StartTls { xid } => {
                let status = Err(Refusal::Auth(AuthStatus::BAD_CREDENTIAL));
                return Ok(ReplyHeader { xid, status }.to_message());
            }
        };
        let &AuthenticatedCall { xid, procedure, .. } = call;
        let transport = self.peer.transport;
        let handler = match route(self.service.programs(), transport, procedure) {
            Ok(handler) => handler,
            Err(refusal) => {
                self.service.unserved(&self.session, procedure, refusal);
                return refuse(call, refusal);
            }
        };
        let wraps_results = call
            .gss
            .as_ref()
            .is_some_and(|gss| gss.service.wraps_body());
        let service_call = Call {
            xid,
            procedure,
            transport,
            principal: &call.principal,
            arguments: Decoder::new(&call.arguments),
            message_bytes: call.message_bytes,
            takes_files: takes_files && !wraps_results,
            must_retry_later,
            pool: &self.pool,
            backchannel: &self.backchannel,
        };
        let status = Ok(());
        let mut reply = ReplyHeader { xid, status }.to_message();
        let results_start = reply.position();
        let outcome =
            AssertUnwindSafe(
                self.service
                    .call(&self.session, handler, service_call, &mut reply),
            )
            .catch_unwind()
            .await;
        match (outcome, &call.gss) {
            (Ok(Ok(())), None) => Ok(reply),
            (Ok(Ok(())), Some(gss)) => gss.reply(xid, &reply.since(results_start)),
            (Ok(Err(Refusal::Dropped)), _) if !matches!(transport, Transport::Rdma(_)) => {
                Ok(Message::new())
            }
            (Ok(Err(refusal)), _) => refuse(call, refusal),
            (Err(_), _) => Err(Error::Panicked),
        }
    }

    fn report(&self, error: &Error) {
        self.service.authentication_failed(&self.peer, error);
    }
}

fn refuse(call: &AuthenticatedCall, refusal: Refusal) -> Result<Message, Error> {
    let xid = call.xid;
    let status = Err(refusal);
    match &call.gss {
        Some(gss) => gss.reply_header(xid, status),
        None => Ok(ReplyHeader { xid, status }.to_message()),
    }
}

fn route<H: Copy>(
    programs: &[Program<H>],
    transport: Transport,
    procedure: Procedure,
) -> Result<H, Refusal> {
    let is_offered =
        |row: &&Program<H>| row.number == procedure.program && (row.transports)(transport);
    let rows = || programs.iter().filter(is_offered);
    if let Some(row) = rows().find(|row| row.versions.contains(&procedure.version)) {
        return Ok(row.handler);
    }
    let low = rows().map(|row| *row.versions.start()).min();
    let high = rows().map(|row| *row.versions.end()).max();
    Err(match low.zip(high) {
        Some((low, high)) => Refusal::ProgramMismatch { low, high },
        None => Refusal::ProgramUnavailable,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_the_versions_that_are_served_on_that_transport() {
        let row = |versions, transports: fn(Transport) -> bool, handler| Program {
            number: 7,
            versions,
            transports,
            handler,
        };
        let table = [
            row(2..=3, |_| true, 'a'),
            row(5..=5, |it| it == Transport::Tcp, 'b'),
        ];
        let find = |transport, program, version| {
            let procedure = Procedure {
                program,
                version,
                number: 0,
            };
            route(&table, transport, procedure)
        };
        let mismatch = |low, high| Err(Refusal::ProgramMismatch { low, high });
        assert_eq!(find(Transport::Udp, 7, 3), Ok('a'));
        assert_eq!(find(Transport::Tcp, 7, 5), Ok('b'));
        assert_eq!(find(Transport::Tcp, 7, 4), mismatch(2, 5));
        assert_eq!(find(Transport::Udp, 7, 5), mismatch(2, 3));
        assert_eq!(find(Transport::Tcp, 8, 3), Err(Refusal::ProgramUnavailable));
    }
}
