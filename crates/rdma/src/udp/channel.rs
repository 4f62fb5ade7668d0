//! The owner's side of a connection or a connection request.

use std::net::SocketAddr;
use std::task::{Context, Poll};
use std::time::Instant;

use super::connection::UdpConnection;
use super::endpoint::{Endpoint, SharedEndpoint};
use crate::connection::{Channel, Connection};
use crate::counters::Counters;
use crate::error::{Error, RejectReason};
use crate::ib::Qpn;
use crate::ib::cm::CmState;
use crate::listener::PendingRequest;
use crate::work::{Completion, Memory, Segment, Work};

/// Owns one connection of an endpoint. Dropping it rejects or disconnects.
pub(super) struct UdpChannel {
    pub(super) endpoint: SharedEndpoint,
    pub(super) qpn: Qpn,
    pub(super) peer_addr: SocketAddr,
}

impl UdpChannel {
    pub(super) fn inspect<T>(&self, look: impl FnOnce(&mut UdpConnection) -> T) -> T {
        look(self.connection(&mut self.endpoint.lock()))
    }

    /// Like `inspect`, for a change that may give the connection something to send.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut UdpConnection) -> T) -> T {
        let mut endpoint = self.endpoint.lock();
        let result = change(self.connection(&mut endpoint));
        endpoint.schedule(self.qpn);
        result
    }

    fn connection<'a>(&self, endpoint: &'a mut Endpoint) -> &'a mut UdpConnection {
        endpoint
            .connections
            .get_mut(&self.qpn)
            .expect("a connection lives as long as its channel")
    }

    /// Ready when the server has answered our request.
    pub(super) fn poll_connected(&self, cx: &Context<'_>) -> Poll<Result<(), Error>> {
        self.inspect(|connection| {
            match (connection.cm.peer_params(), connection.cm.close_reason()) {
                (Some(_), _) => Poll::Ready(Ok(())),
                (None, Some(reason)) => Poll::Ready(Err(connection.error(reason))),
                (None, None) => connection.wait(cx),
            }
        })
    }

    pub(super) fn peer_private_data(&self) -> Vec<u8> {
        self.inspect(|connection| {
            connection
                .cm
                .peer_params()
                .map(|params| params.private_data.clone())
        })
        .unwrap_or_default()
    }

    pub(super) fn into_connection(self) -> Connection {
        let pool = self.endpoint.lock().pool.clone();
        let peer_addr = self.peer_addr;
        let private_data = self.peer_private_data();
        Connection::new(self, peer_addr, private_data, pool)
    }
}

impl Channel for UdpChannel {
    fn pipeline_bytes(&self) -> usize {
        // The largest window: 512 packets of 4 KiB. Longer packets allow more, but the excess would
        // only drop out of the processor's cache.
        2 << 20
    }

    fn supports_remote_invalidation(&self) -> bool {
        true
    }

    fn is_reliable(&self) -> bool {
        self.inspect(|connection| connection.cm.qp.is_reliable())
    }

    fn counters(&self) -> Option<Counters> {
        Some(self.inspect(|connection| connection.cm.qp.counters()))
    }

    fn path_mtu(&self) -> Option<usize> {
        Some(self.inspect(|connection| connection.cm.mtu().bytes()))
    }

    fn post(&mut self, work: Work) {
        self.endpoint.lock().post(self.qpn, work);
    }

    fn expose(&mut self, memory: Memory) -> Result<Segment, Error> {
        self.inspect(|connection| connection.cm.qp.expose(memory))
    }

    fn poll_completion(&mut self, cx: &mut Context<'_>) -> Poll<Result<Completion, Error>> {
        self.inspect(|connection| match connection.cm.poll_completion() {
            Some(outcome) => Poll::Ready(outcome.map_err(|reason| connection.error(reason))),
            None => connection.wait(cx),
        })
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.change(|connection| {
            connection.cm.close(Instant::now());
            // Nobody will take these completions, and they would wake this task without end.
            while let Some(Ok(_)) = connection.cm.poll_completion() {}
            match connection.cm.state() {
                CmState::Closed => Poll::Ready(()),
                _ => connection.wait(cx),
            }
        })
    }
}

impl PendingRequest for UdpChannel {
    fn accept(self: Box<Self>, private_data: &[u8]) -> Result<Connection, Error> {
        self.change(|connection| connection.cm.accept(private_data, Instant::now()))?;
        Ok(self.into_connection())
    }

    fn reject_with_no_resources(&mut self) {
        self.change(|connection| connection.cm.reject(RejectReason::NO_RESOURCES));
    }
}

impl Drop for UdpChannel {
    fn drop(&mut self) {
        self.endpoint.lock().remove(self.qpn);
    }
}
