//! Telling a RoCE client that there is NAT in its path.
//!
//! The ICRC covers addresses and ports, so nothing that crosses NAT passes it, and a standard peer
//! drops all of it in silence. To its user that looks like a firewall. So a listener logs a
//! connection request that is well formed but for its ICRC, and rejects it if it is from flitfs.
//! The rejection is rewritten too, which is how the client knows it from any other. Such a packet
//! can do nothing but end the request whose random ID it repeats.

use super::endpoint::Endpoint;
use super::framing::Link;
use crate::addr::Path;
use crate::error::RejectReason;
use crate::ib::Qpn;
use crate::ib::cm::State;
use crate::ib::cm::message::{Body, Message, Rejected};
use crate::ib::packet::Operation;
use crate::roce;

impl Endpoint {
    /// Handles a datagram that failed its ICRC.
    pub(super) fn handle_rewritten(&mut self, path: &Path, datagram: &[u8]) {
        let Some(message) = management_message(datagram) else {
            return;
        };
        match (&message.body, &mut self.service) {
            (Body::Request(..), Some(service)) => {
                service.log_refusal(
                    path,
                    Link::Roce,
                    "its packets are rewritten on the way, as by NAT; use iWARP or TCP",
                );
                if message.is_from_flitfs() && !self.outbox.is_full() {
                    let reject = Body::Reject(Rejected::Request, RejectReason::BAD_GID);
                    self.outbox.push(
                        &path.reversed(),
                        &mut Link::Roce,
                        message.answer(reject).packet(),
                    );
                }
            }
            (Body::Reject(Rejected::Request, RejectReason::BAD_GID), _) => {
                if let Some(entry) = self.entries.get_mut(&Qpn::new(message.receiver))
                    && entry.managed.state() == State::AwaitReply
                    && entry.hears(path.source)
                    && entry.managed.owns(&message)
                {
                    entry.end_rewritten();
                }
            }
            _ => {}
        }
    }
}

fn management_message(datagram: &[u8]) -> Option<Message> {
    let packet = roce::parse_unchecked(datagram)
        .filter(|packet| packet.operation == Operation::Management)?;
    Message::parse(packet.payload)
}
