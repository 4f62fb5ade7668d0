//! Facts about this host: its RDMA devices, and its route to a server.

use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::Path;
use std::{fs, io};

use flitfs_rpc::rdma::{self, Device, Fabric, PortState};
use rustix::net::sockopt;

use crate::Transport;
use crate::diagnostics::PACKET_BYTES_MAX;

/// The fabric that `transport` runs on. `None` if it has none, or if the devices differ.
pub(super) fn fabric(transport: Transport) -> Option<Fabric> {
    match transport {
        Transport::Roce => Some(Fabric::Roce),
        Transport::Iwarp => Some(Fabric::Iwarp),

        Transport::Verbs => {
            let mut active = rdma::devices().ok()?.into_iter().filter(is_active);
            let fabric = active.next()?.fabric;
            active
                .all(|device| device.fabric == fabric)
                .then_some(fabric)
        }
        _ => None,
    }
}

pub(super) fn is_active(device: &Device) -> bool {
    device.state == PortState::Active
}

/// The hardware RoCE adapter under the sysfs directory `class` that has the address `ip`.
///
/// A RoCE port lists each of its IP addresses as a GID. A software device has no `device` link.
pub(super) fn adapter_with_address(class: &Path, ip: IpAddr) -> Option<OsString> {
    let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    let is_ip = |gid: fs::DirEntry| {
        let gid = fs::read_to_string(gid.path()).unwrap_or_default();
        gid.trim()
            .parse::<IpAddr>()
            .is_ok_and(|gid| gid.to_canonical() == ip)
    };
    let has_ip = |port: fs::DirEntry| entries(&port.path().join("gids")).any(is_ip);
    let mut adapters = entries(class).filter(|device| device.path().join("device").exists());
    let adapter = adapters.find(|device| entries(&device.path().join("ports")).any(has_ip))?;
    Some(adapter.file_name())
}

/// Whether `transport` is an iWARP device on a host where a port mapper has its UDP port, 3935.
pub(super) fn asks_iwpmd(transport: Transport) -> bool {
    let has_port = |socket: &str| {
        let local = socket.split_whitespace().nth(1);
        local.is_some_and(|addr| addr.ends_with(":0F5F"))
    };
    let is_iwarp = |device: &Device| device.fabric == Fabric::Iwarp;
    transport == Transport::Verbs
        && fs::read_to_string("/proc/net/udp").is_ok_and(|sockets| sockets.lines().any(has_port))
        && rdma::devices().is_ok_and(|devices| devices.iter().any(is_iwarp))
}

/// What the routing table says of the way to a server.
#[derive(Clone, Copy)]
pub(super) struct Route {
    pub(super) source: SocketAddr,
    pub(super) mtu: usize,
}

impl Route {
    /// Looks the route up by connecting a UDP socket, which sends nothing.
    pub(super) fn to(server: SocketAddr) -> io::Result<Self> {
        let (any, mtu): (IpAddr, fn(&UdpSocket) -> _) = match server {
            SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED.into(), |socket| {
                sockopt::ip_mtu(socket)
            }),
            SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED.into(), |socket| {
                sockopt::ipv6_mtu(socket)
            }),
        };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(server)?;
        Ok(Self {
            source: socket.local_addr()?,
            mtu: mtu(&socket)? as usize,
        })
    }

    /// The path MTU that Linux picks for RoCE on this route.
    pub(super) fn roce_mtu(self) -> usize {
        let room = self.mtu.saturating_sub(ROCE_HEADER_BYTES_MAX);
        1 << room.clamp(1, PACKET_BYTES_MAX).ilog2()
    }
}

const ROCE_HEADER_BYTES_MAX: usize = 96;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_hardware_with_our_address_takes_the_roce_port() {
        let class = tempfile::tempdir().unwrap();
        for (device, gid) in [("mlx5_0", "0a00:0001"), ("rxe0", "0a00:0002")] {
            let gids = class.path().join(device).join("ports/1/gids");
            fs::create_dir_all(&gids).unwrap();
            fs::write(
                gids.join("3"),
                format!("0000:0000:0000:0000:0000:ffff:{gid}\n"),
            )
            .unwrap();
        }
        fs::create_dir(class.path().join("mlx5_0/device")).unwrap();
        let adapter = |host| adapter_with_address(class.path(), [10, 0, 0, host].into());
        assert_eq!([1, 2, 3].map(adapter), [Some("mlx5_0".into()), None, None]);
    }
}
