//! How to connect.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use flitfs_rpc::tls::{KeyDirectory, PublicKey};
use flitfs_rpc::{self as rpc, Flavor, rdma};

/// How to connect. Start from [`Options::default`] and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The transport to use or fail. With `None`, the fastest that the server offers is taken.
    pub transport: Option<Transport>,
    /// The version of NFS to use or fail. With `None`, the highest that reaches the path is taken.
    pub nfs_version: Option<Version>,
    /// With no transport named, how long an RDMA transport may stay silent before the next is
    /// tried. A server that was slow to mount gets up to a second more.
    pub rdma_wait: Duration,
    /// The server's RDMA port.
    pub rdma_port: u16,
    /// The UDP port on which the server takes RoCE. Only a flitfs server can use any but the
    /// default.
    pub udp_port: u16,
    /// The server's UDP port and our LID, for [`Transport::Opa`].
    pub opa: rdma::OpaConfig,
    /// The TCP port of the server's MOUNT service. With `None`, it is looked for.
    pub mount_port: Option<u16>,
    /// The user to act as. With `None`, the process's.
    pub uid: Option<u32>,
    /// The group to act as. With `None`, the process's. The process's further groups are sent
    /// only if neither this nor `uid` is set.
    pub gid: Option<u32>,
    /// How long to go on reconnecting and retrying without an answer.
    pub timeout: Duration,
    /// Whether calls wait for the server for ever, as on a `hard` mount. `timeout` then bounds only
    /// connecting: no later call fails because the server is away, stalled, busy or in its grace
    /// period. To stop waiting, drop the call's future.
    pub hard: bool,
    /// How many connections to spread the calls over, from 1 to [`Self::CONNECTIONS_MAX`]. If there
    /// are several, each has a thread of its own. In NFSv4 they share one session.
    pub connections: usize,
    /// The most calls to have in flight on all connections, if fewer than the server allows.
    pub calls_max: Option<NonZeroUsize>,
    /// Whether to put XDR padding in RDMA chunks even for a server that says it needs none.
    pub always_pad: bool,
    /// Where the user's key and their known servers are. By default, in their home directory.
    pub key_directory: Option<KeyDirectory>,
    /// A key to trust as the server's, besides the user's own or the one that it is known by. With
    /// this, keys are used or connecting fails.
    pub server_key: Option<PublicKey>,
    /// Whether an NFSv4 session that was made with keys may run on RDMA, which is not encrypted.
    /// Whoever can read the fabric can then act as this user. The server must allow it too.
    pub clear_rdma: bool,
    /// A PEM file with the authorities that may have signed the server's certificate. With this, TLS
    /// is used or connecting fails.
    pub tls_ca: Option<PathBuf>,
    /// A PEM file with the certificate to show to the server.
    pub tls_cert: Option<PathBuf>,
    /// A PEM file with that certificate's private key.
    pub tls_key: Option<PathBuf>,
    /// The security flavor to use or fail. With `None`, it is AUTH_SYS unless the export demands
    /// Kerberos, which uses the ticket that `KRB5CCNAME` names.
    pub sec: Option<Flavor>,
}

impl Options {
    /// The most [`connections`](Self::connections), as for Linux's `nconnect`.
    pub const CONNECTIONS_MAX: usize = 16;
}

impl Default for Options {
    fn default() -> Self {
        Self {
            transport: None,
            nfs_version: None,
            rdma_wait: Duration::from_millis(400),
            rdma_port: NFS_RDMA_PORT,
            udp_port: rdma::Config::default().udp_port,
            opa: rdma::OpaConfig::default(),
            mount_port: None,
            uid: None,
            gid: None,
            timeout: Duration::from_secs(60),
            hard: false,
            connections: 1,
            calls_max: None,
            always_pad: false,
            key_directory: KeyDirectory::of_user(),
            server_key: None,
            clear_rdma: false,
            tls_ca: None,
            tls_cert: None,
            tls_key: None,
            sec: None,
        }
    }
}

/// What carries the calls.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Transport {
    /// RDMA, on a device.
    Verbs,
    /// RDMA, as RoCEv2 in software.
    Roce,
    /// RDMA, as iWARP in software.
    Iwarp,
    /// RDMA, as Omni-Path in software. Only flitfs serves it, and it is used only when named.
    Opa,
    /// TCP.
    Tcp,
}

impl Transport {
    pub(crate) fn to_rpc(self) -> rpc::Transport {
        match self {
            Self::Verbs => rpc::Transport::Rdma(rdma::Provider::Verbs),
            Self::Roce => rpc::Transport::Rdma(rdma::Provider::Roce),
            Self::Iwarp => rpc::Transport::Rdma(rdma::Provider::Iwarp),
            Self::Opa => rpc::Transport::Rdma(rdma::Provider::Opa),
            Self::Tcp => rpc::Transport::Tcp,
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_rpc().fmt(f)
    }
}

/// A version of NFS.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
#[non_exhaustive]
pub enum Version {
    /// RFC 1813.
    V3,
    /// RFC 8881, which has locks.
    V4_1,
    /// RFC 7862, which also finds holes and copies within the server.
    V4_2,
}

impl Version {
    /// As `mount -o vers=` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::V3 => "3",
            Self::V4_1 => "4.1",
            Self::V4_2 => "4.2",
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The port that is assigned to NFS over RDMA (RFC 8267 §9).
pub const NFS_RDMA_PORT: u16 = 20049;
