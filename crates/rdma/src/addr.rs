//! The addresses of a UDP datagram.

use std::net::SocketAddr;

/// The two UDP addresses of a packet. IPv4 addresses are never in their IPv6-mapped form.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Path {
    pub(crate) source: SocketAddr,
    pub(crate) destination: SocketAddr,
}

impl Path {
    pub(crate) fn reversed(self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
        }
    }

    /// The way back to the sender. Only flitfs listens where it sends from: any other RoCE end
    /// picks a source port at will, and listens on the port that it sends to.
    pub(crate) fn reply_path(self, is_flitfs: bool) -> Self {
        let mut back = self.reversed();
        if !is_flitfs {
            back.destination.set_port(back.source.port());
        }
        back
    }
}
