//! What to do about a problem, as values. The caller words them in terms of its own options.

use std::net::IpAddr;

#[cfg(doc)]
use crate::{Options, Transport};

/// What to do about the likeliest cause of a [`Problem`](super::Problem).
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Remedy {
    /// Check the name of the host, or give an address.
    CheckHostName,
    /// Check that the server listens on that address and port, and that no firewall blocks it.
    CheckServerRuns,
    /// Check that the URL's port is the NFS server's.
    CheckNfsPort,
    /// Enable NFSv3 or NFSv4.1 on a server that has only NFSv4.0, which the probe cannot use.
    EnableNfs3,
    /// Check that rpcbind and mountd run and can be reached, or set [`Options::mount_port`].
    CheckMountService,
    /// Correct or clear [`Options::mount_port`].
    CorrectMountPort,
    /// Use a path in one of the server's exports, or export this one.
    UseExportedPath,
    /// Use a path that exists in the export.
    UseExistingPath,
    /// Allow this host on the server.
    AllowClient {
        /// This host's address on the route to the server.
        addr: Option<IpAddr>,
    },
    /// Run as root, or have the export marked `insecure`.
    UsePrivilegedPort,
    /// Use TCP, or have the export marked `insecure`, or have the server trust RDMA.
    TrustRdma,
    /// Mend what the check's error says about keys, certificates or Kerberos.
    FixSecurity,
    /// Check the file's owner and mode, or act as another user.
    CheckOwnerAndMode,
    /// Repair the RDMA device. The software transports work without it.
    FixDeviceOrUseSoftware,
    /// Bring a port of the RDMA device up.
    BringPortUp,
    /// Use the address of the server's RDMA interface, or a software transport.
    UseRdmaAddress,
    /// Raise `RLIMIT_MEMLOCK`.
    RaiseLockedMemory,
    /// Raise `net.core.rmem_max` and `net.core.wmem_max`.
    RaiseSocketBuffers {
        /// The size that software RoCE asks for.
        bytes: usize,
    },
    /// Use [`Transport::Verbs`], since this host's adapter takes the packets of software RoCE.
    UseAdapter,
    /// Free RoCE's UDP port on this host, which servers other than flitfs reply to.
    FreeUdpPort,
    /// Free RoCE's UDP port on this host, which this server has replied to.
    FreeReplyPort,
    /// Stop this host's iwpmd, or run one on the server.
    StopIwpmd,
    /// Start an RDMA listener on the server.
    StartListener {
        /// The port.
        port: u16,
    },
    /// Start an iWARP listener on the server. The server's iwpmd may be hiding one.
    StartIwarpListener {
        /// The port.
        port: u16,
    },
    /// Have the server listen for Omni-Path, on the UDP port that this client uses.
    ServeOmniPath,
    /// Set [`Options::rdma_port`] to the server's RDMA port.
    CorrectRdmaPort,
    /// Set [`Options::rdma_port`] to the port on which the server was found.
    UseRdmaPort {
        /// The port.
        port: u16,
    },
    /// Set [`Options::udp_port`] to the server's, or to the default.
    CorrectUdpPort,
    /// Use the RDMA and UDP ports of the server that has the URL's TCP port.
    UseThisServersPorts,
    /// Let a port through every firewall, in both directions.
    OpenFirewall {
        /// `TCP` or `UDP`.
        protocol: &'static str,
        /// The port.
        port: u16,
    },
    /// Check that the server's address is on the same RDMA fabric.
    CheckFabric,
    /// Use iWARP or TCP, or a path without NAT.
    AvoidNat,
    /// Give every link on the path the same MTU.
    EqualizeMtu {
        /// The MTU of this host's route to the server.
        local_mtu: Option<usize>,
    },
    /// Raise the server's limit on credits.
    RaiseCredits,
    /// Use TCP for the few calls that need a position-zero Read chunk.
    UseTcpForLongCalls,
    /// Use TCP with this server, or try [`Options::always_pad`].
    UseTcpOrPad,
    /// Clear [`Options::nfs_version`].
    AllowAnyVersion,
    /// Set [`Options::transport`] to an RDMA transport, or clear it.
    NameRdmaTransport,
    /// Remove the scratch file that may be left.
    RemoveScratchFile,
    /// Name a directory in which this user may write.
    UseWritableDirectory,
    /// See the server's log, or give the probe a longer timeout.
    WaitLonger,
    /// Run again with tracing on, and see the server's log.
    TraceClient,
    /// See the server's log.
    SeeServerLog,
}

/// Why a step was skipped, where other options would have had it run.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub enum SkipReason {
    /// [`Options::transport`] is another transport.
    #[error("another transport was named")]
    OtherTransport,
    /// [`Options::nfs_version`] is version 3.
    #[error("version 3 was named")]
    Version3,
    /// [`Options::mount_port`] is set.
    #[error("not needed, since the MOUNT port was given")]
    MountPortGiven,
    /// [`Probe::write`](super::Probe::write) is off, so no scratch file was made.
    #[error("the probe may not write")]
    NoScratchFile,
    /// Only a WRITE has a Read chunk, and there is no scratch file.
    #[error("it takes a WRITE, and so a scratch file")]
    NeedsWrite,
    /// No file was found to read, and there is no scratch file.
    #[error("found no file with data to read")]
    NoFileToRead,
    /// No reply was long enough to fill a packet.
    #[error("found nothing long to read")]
    NoLongReply,
    /// Only a WRITE would be long enough to fill a packet.
    #[error("this server takes no full-size packet inline")]
    NoLongCall,
}

/// What Linux needs in order to mount an export that flitfs reaches over RDMA.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum MountNote {
    /// Another address of the server, since Linux refuses RDMA on loopback.
    Loopback,
    /// Another host, since Linux does no RoCE to its own.
    RoceToOwnHost,
    /// A server on UDP port 4791, the only one that Linux sends RoCE to.
    RoceUdpPort,
    /// The same MTU on every link, since Linux does not go down to a smaller one.
    MtuMismatch,
    /// A RoCE device.
    RoceDevice,
    /// An iWARP device.
    IwarpDevice,
    /// A RoCE or an iWARP device.
    RoceOrIwarpDevice,
}
