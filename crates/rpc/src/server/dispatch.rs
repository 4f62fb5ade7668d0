//! Turns a call into its reply, through the service's table of programs.

use std::panic::AssertUnwindSafe;

use bytes::Bytes;
use flitfs_runtime::Pool;
use flitfs_xdr::{Decoder, Encode, Message};
use futures_util::FutureExt;

use super::backchannel::Backchannel;
use super::service::{Call, Demand, Program, Service};
use crate::{CallHeader, Error, Procedure, Refusal, ReplyHeader, Transport};

/// What the calls of one peer borrow while they run.
pub(super) struct Dispatcher<'a, S: Service> {
    pub(super) service: &'a S,
    pub(super) session: S::Session,
    pub(super) transport: Transport,
    pub(super) pool: Pool,
    pub(super) backchannel: Backchannel,
}

impl<S: Service> Dispatcher<'_, S> {
    /// What the call that starts with `head` will need.
    pub(super) fn demand(&self, head: &Bytes) -> Demand {
        let mut arguments = Decoder::new(head);
        // A header that is cut short may yet prove valid.
        let Ok(procedure) = CallHeader::skip(&mut arguments) else {
            return Demand::UNKNOWN;
        };
        match route(self.service.programs(), self.transport, procedure) {
            Ok(handler) => self
                .service
                .demand(&self.session, handler, procedure, arguments),
            Err(_) => Demand::SMALL,
        }
    }

    /// The whole reply, which is empty if there is to be none. An error means that `message`
    /// is not a call, or that the service panicked.
    pub(super) async fn run(
        &self,
        message: &Bytes,
        takes_files: bool,
        must_retry_later: bool,
    ) -> Result<Message, Error> {
        let mut arguments = Decoder::new(message);
        let header = match CallHeader::decode(&mut arguments)? {
            Ok(header) => header,
            Err(refusal) => return Ok(refusal.to_message()),
        };
        let xid = header.xid;
        let procedure = header.procedure;
        let reply_header = |status| ReplyHeader { xid, status }.to_message();
        let handler = match route(self.service.programs(), self.transport, procedure) {
            Ok(handler) => handler,
            Err(refusal) => {
                self.service.unserved(&self.session, procedure, refusal);
                return Ok(reply_header(Err(refusal)));
            }
        };
        let call = Call {
            xid,
            procedure,
            transport: self.transport,
            credential: &header.credential,
            arguments,
            message_bytes: message.len(),
            takes_files,
            must_retry_later,
            pool: &self.pool,
            backchannel: &self.backchannel,
        };
        let mut reply = reply_header(Ok(()));
        let outcome = AssertUnwindSafe(self.service.call(&self.session, handler, call, &mut reply))
            .catch_unwind()
            .await;
        match outcome {
            Ok(Ok(())) => Ok(reply),
            Ok(Err(Refusal::Dropped)) if !matches!(self.transport, Transport::Rdma(_)) => {
                Ok(Message::new())
            }
            Ok(Err(refusal)) => Ok(reply_header(Err(refusal))),
            Err(_) => Err(Error::Panicked),
        }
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
