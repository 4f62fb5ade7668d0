//! The owner's side of a connection or a connection request.

use std::net::SocketAddr;
use std::task::{Context, Poll};
use std::time::Instant;

use super::endpoint::{Endpoint, Shared};
use super::entry::Entry;
use crate::connection::{Channel, Connection};
use crate::counters::Counters;
use crate::error::{Error, RejectReason};
use crate::ib::Qpn;
use crate::ib::cm::State;
use crate::listener::Pending;
use crate::work::{Completion, Memory, Segment, Work};

/// Owns one entry of an endpoint. Dropping it rejects or disconnects.
pub(super) struct Handle {
    pub(super) endpoint: Shared,
    pub(super) qpn: Qpn,
    pub(super) peer_addr: SocketAddr,
}

impl Handle {
    pub(super) fn inspect<T>(&self, look: impl FnOnce(&mut Entry) -> T) -> T {
        look(self.entry(&mut self.endpoint.lock()))
    }

    /// Like `inspect`, for what may give the connection something to send.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Entry) -> T) -> T {
        let mut endpoint = self.endpoint.lock();
        let result = change(self.entry(&mut endpoint));
        endpoint.schedule(self.qpn);
        result
    }

    fn entry<'a>(&self, endpoint: &'a mut Endpoint) -> &'a mut Entry {
        endpoint
            .entries
            .get_mut(&self.qpn)
            .expect("an entry lives as long as its handle")
    }

    /// Ready when the server has answered our request.
    pub(super) fn poll_connected(&self, cx: &Context<'_>) -> Poll<Result<(), Error>> {
        self.inspect(
            |entry| match (entry.managed.peer_offer(), entry.managed.end()) {
                (Some(_), _) => Poll::Ready(Ok(())),
                (None, Some(end)) => Poll::Ready(Err(entry.error(end))),
                (None, None) => entry.sleep(cx),
            },
        )
    }

    pub(super) fn peer_private_data(&self) -> Vec<u8> {
        self.inspect(|entry| {
            entry
                .managed
                .peer_offer()
                .map(|offer| offer.private_data.clone())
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

impl Channel for Handle {
    fn pipeline_bytes(&self) -> usize {
        // The largest window: 512 packets of 4 KiB. With longer packets, more would only be colder.
        2 << 20
    }

    fn supports_remote_invalidation(&self) -> bool {
        true
    }

    fn is_reliable(&self) -> bool {
        self.inspect(|entry| entry.managed.qp.is_reliable())
    }

    fn counters(&self) -> Option<Counters> {
        Some(self.inspect(|entry| entry.managed.qp.counters()))
    }

    fn path_mtu(&self) -> Option<usize> {
        Some(self.inspect(|entry| entry.managed.mtu().bytes()))
    }

    fn post(&mut self, work: Work) {
        self.endpoint.lock().post(self.qpn, work);
    }

    fn expose(&mut self, memory: Memory) -> Result<Segment, Error> {
        self.inspect(|entry| entry.managed.qp.expose(memory))
    }

    fn poll_completion(&mut self, cx: &mut Context<'_>) -> Poll<Result<Completion, Error>> {
        self.inspect(|entry| match entry.managed.poll_completion() {
            Some(outcome) => Poll::Ready(outcome.map_err(|end| entry.error(end))),
            None => entry.sleep(cx),
        })
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.change(|entry| {
            entry.managed.close(Instant::now());
            // Nobody will take these, and they would wake us without end.
            while let Some(Ok(_)) = entry.managed.poll_completion() {}
            match entry.managed.state() {
                State::Closed => Poll::Ready(()),
                _ => entry.sleep(cx),
            }
        })
    }
}

impl Pending for Handle {
    fn accept(self: Box<Self>, private_data: &[u8]) -> Result<Connection, Error> {
        self.change(|entry| entry.managed.accept(private_data, Instant::now()))?;
        Ok(self.into_connection())
    }

    fn plead_no_room(&mut self) {
        self.change(|entry| entry.managed.reject(RejectReason::NO_RESOURCES));
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.endpoint.lock().remove(self.qpn);
    }
}
