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

    /// The path for a reply to a packet that came along this path. Only flitfs receives on the port
    /// that it sends from. Any other RoCE end picks an arbitrary source port, and receives on the
    /// port that it sends to.
    pub(crate) fn reply_path(self, is_flitfs: bool) -> Self {
        let mut back = self.reversed();
        if !is_flitfs {
            back.destination.set_port(back.source.port());
        }
        back
    }
}
