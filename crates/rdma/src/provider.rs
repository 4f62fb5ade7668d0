//! The ways of doing RDMA that this crate offers.

use std::fmt;

/// A way of doing RDMA.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
#[non_exhaustive]
pub enum Provider {
    /// An RDMA device, through libibverbs and librdmacm, which are loaded on first use.
    Verbs,
    /// RoCEv2 in software, over a UDP socket.
    Roce,
    /// iWARP in software, over a TCP socket.
    Iwarp,
    /// Omni-Path in software, over a UDP socket. Its only peer is flitfs.
    Opa,
}

impl Provider {
    /// The provider's name on a command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Verbs => "verbs",
            Self::Roce => "roce",
            Self::Iwarp => "iwarp",
            Self::Opa => "opa",
        }
    }

    /// Whether the provider can make [unreliable connections](crate::Config::unreliable).
    pub fn supports_unreliable(self) -> bool {
        !matches!(self, Self::Verbs | Self::Iwarp)
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
