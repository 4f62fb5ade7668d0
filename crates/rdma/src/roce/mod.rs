//! RoCEv2 in software: InfiniBand transport packets in UDP datagrams, from an ordinary socket.
//!
//! An [endpoint](endpoint) is one socket and the connections on it, behind one lock. Its
//! [driver](driver) task does the I/O; a [handle](handle) only queues work and takes completions.
//! A listener has one endpoint for each loop, all on one port, and the kernel steers each packet
//! to the right one by its destination queue pair. A client has an endpoint to itself, unless its
//! server is not flitfs (see [connect](mod@connect)).

mod connect;
mod driver;
mod endpoint;
mod entry;
mod frame;
mod handle;
mod icrc;
mod listen;
mod outbox;
mod rewritten;
mod share;
mod socket;
mod sys;
#[cfg(test)]
mod tests;
pub mod wire;

pub(crate) use connect::connect;
pub(crate) use listen::listen;

use std::net::SocketAddr;

/// The two UDP addresses of a packet. IPv4 addresses are never in their IPv6-mapped form.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
struct Path {
    source: SocketAddr,
    destination: SocketAddr,
}

impl Path {
    fn reversed(self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
        }
    }

    /// The way back to the sender. Only flitfs listens where it sends from: any other RoCE end
    /// picks a source port at will, and listens on the port that it sends to.
    fn back(self, is_flitfs: bool) -> Self {
        let mut back = self.reversed();
        if !is_flitfs {
            back.destination.set_port(back.source.port());
        }
        back
    }
}
