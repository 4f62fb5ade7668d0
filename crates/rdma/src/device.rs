//! This machine's RDMA devices, or why it has none.

use std::{fmt, io};

/// One port of an RDMA device.
#[derive(Clone, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Device {
    /// The kernel's name for the device, such as `mlx5_0`.
    pub name: String,
    /// The port's number, from 1.
    pub port: u8,
    /// What the port speaks.
    pub fabric: Fabric,
    /// Whether it can carry traffic.
    pub state: PortState,
    /// The most data in one of its packets.
    pub mtu_bytes: usize,
    /// Whether it has type 2 memory windows. Without them each call registers its buffers.
    pub has_windows: bool,
}

/// What an RDMA device speaks on the wire.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Fabric {
    /// InfiniBand, or Omni-Path, which presents itself as that.
    InfiniBand,
    /// InfiniBand's transport over Ethernet.
    Roce,
    /// RDMA over TCP.
    Iwarp,
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Roce => "RoCE",
            Self::Iwarp => "iWARP",
        })
    }
}

/// The state of a device's port.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum PortState {
    /// It has no link.
    Down,
    /// It has a link, and waits for a subnet manager.
    Initializing,
    /// It carries traffic.
    Active,
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Down => "down",
            Self::Initializing => "initializing",
            Self::Active => "active",
        })
    }
}

/// Why this process can use no RDMA device.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Unavailable {
    /// One of rdma-core's libraries is missing, or too old.
    #[error("{name} cannot be loaded; an RDMA adapter needs rdma-core installed")]
    NoLibrary {
        /// Its file name.
        name: &'static str,
    },
    /// The kernel knows of no RDMA device.
    #[error("this machine has no RDMA device")]
    NoDevice,
    /// The kernel has a device that libibverbs does not offer.
    #[error(
        "libibverbs cannot drive RDMA device {device:?}; install its driver (ibverbs-providers), \
         load the ib_uverbs module, and give a container /dev/infiniband"
    )]
    NoDriver {
        /// The device's name.
        device: String,
    },
    /// A device cannot be opened.
    #[error(
        "cannot open RDMA device {device:?} ({cause}); this user needs to read and write the \
         files in /dev/infiniband"
    )]
    NoAccess {
        /// The device's name.
        device: String,
        /// The error from opening it.
        cause: io::ErrorKind,
    },
    /// There are devices, but no way to make connections on them.
    #[error(
        "cannot open /dev/infiniband/rdma_cm; load the rdma_ucm module, and let this user read \
         and write that file"
    )]
    NoConnectionManager,
    /// This process was forked from one that had used a device.
    #[error("a process cannot use RDMA devices after its parent did and forked; spawn it instead")]
    Forked,
}
