//! A queue pair whose owner has exchanged parameters with the peer without connection management.
//!
//! It sends nothing but the owner's work and its answers to the peer's. There is no management,
//! and no empty Write as a probe or a marker: the peer may have turned remote Writes off.

use std::time::Instant;

use super::message::ConnectionParams;
use super::{Attributes, CmConnection, QueuePair, attributes};
use crate::ib::Psn;
use crate::ib::packet::Service;

impl CmConnection {
    /// Goes straight to the established state. We send from `send_psn`, and the peer from the PSN
    /// in `peer`.
    pub(crate) fn establish_out_of_band(
        &mut self,
        send_psn: Psn,
        peer: ConnectionParams,
        now: Instant,
    ) {
        let attributes = Attributes {
            send_psn,
            receive_psn: peer.psn,
            paces_responses: false,
            ..attributes(&self.params, &peer, self.mtu, &self.config)
        };
        self.qp = QueuePair::new(Service::of(&self.config), attributes, self.pool.clone());
        self.peer_params = Some(peer);
        self.is_out_of_band = true;
        self.establish(now);
    }
}
