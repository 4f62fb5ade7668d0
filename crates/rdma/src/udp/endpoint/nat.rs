//! Telling a RoCE client that there is NAT in its path.
//!
//! The ICRC covers addresses and ports, so nothing that crosses NAT passes it, and a standard peer
//! silently drops every packet. To a user that looks like a firewall. So a listener logs a
//! connection request that is well formed but for its ICRC, and rejects it if it is from flitfs.
//! The rejection is rewritten too, which is how the client tells it from any other rejection. Such
//! a packet can do nothing but end the request whose random ID it repeats.

use super::Endpoint;
use crate::addr::Path;
use crate::error::RejectReason;
use crate::ib::Qpn;
use crate::ib::cm::CmState;
use crate::ib::cm::message::{CmBody, CmMessage, Rejected};
use crate::ib::packet::Operation;
use crate::roce;
use crate::udp::framing::LinkAddress;

impl Endpoint {
    /// Handles a datagram that failed its ICRC.
    pub(super) fn handle_rewritten(&mut self, path: &Path, datagram: &[u8]) {
        let Some(message) = management_message(datagram) else {
            return;
        };
        match (&message.body, &mut self.listener) {
            (CmBody::Request(..), Some(listener)) => {
                listener.log_refusal(
                    path,
                    LinkAddress::Roce,
                    "its packets are rewritten on the way, as by NAT; use iWARP or TCP",
                );
                if message.is_from_flitfs() && !self.transmit_queue.is_full() {
                    let reject = CmBody::Reject(Rejected::Request, RejectReason::BAD_GID);
                    self.transmit_queue.push(
                        &path.reversed(),
                        &mut LinkAddress::Roce,
                        message.answer(reject).packet(),
                    );
                }
            }
            (CmBody::Reject(Rejected::Request, RejectReason::BAD_GID), _) => {
                if let Some(connection) = self.connections.get_mut(&Qpn::new(message.receiver))
                    && connection.cm.state() == CmState::AwaitReply
                    && connection.accepts_source(path.source)
                    && connection.cm.owns(&message)
                {
                    connection.fail_rewritten();
                }
            }
            _ => {}
        }
    }
}

fn management_message(datagram: &[u8]) -> Option<CmMessage> {
    let packet = roce::parse_unchecked(datagram)
        .filter(|packet| packet.operation == Operation::Management)?;
    CmMessage::parse(packet.payload)
}
