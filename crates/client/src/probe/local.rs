//! This host: its devices and its limits.

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::Path;

use flitfs_rpc::rdma::{self, Device, Fabric, PortState, Unavailable};
use rustix::net::{AddressFamily, SocketType, sockopt};

use super::diagnose;
use super::report::{Check, Fact, Fault, Step};
use super::server::Target;
use crate::diagnostics::PACKET_BYTES_MAX;
use crate::{Transport, escape};

/// None of these can fail the probe, since each concerns only one transport.
pub(super) fn examine(target: Option<&Target>) -> Vec<Check> {
    let devices = rdma::devices();
    vec![
        describe(&devices),
        locked_memory(devices.is_ok()),
        socket_buffers(),
        udp_port(target),
    ]
}

fn describe(devices: &Result<Vec<Device>, rdma::Error>) -> Check {
    let step = Step::Devices;
    let devices = match devices {
        Ok(devices) => devices,
        Err(
            error @ rdma::Error::NoVerbs(Unavailable::NoDevice | Unavailable::NoLibrary { .. }),
        ) => {
            return step.skipped(format_args!("{error}; flitfs can do without"));
        }
        Err(error) => {
            return step.warning(
                error,
                Fault::NoDevice.cure("until then, flitfs does RDMA in software"),
            );
        }
    };
    let ports = devices.iter().map(|device| {
        let Device {
            name,
            port,
            fabric,
            state,
            mtu_bytes,
            ..
        } = device;
        format!(
            "{} port {port} ({fabric}, {state}, MTU {mtu_bytes})",
            escape(name)
        )
    });
    let summary = ports.collect::<Vec<_>>().join(", ");
    let check = match devices.iter().any(is_active) {
        true => step.passed(summary),
        false => step.warning(
            summary,
            Fault::NoDevice.cure("bring a port up; InfiniBand also needs a subnet manager"),
        ),
    };
    let names = devices
        .iter()
        .map(|device| escape(&device.name).to_string());
    check.with("devices", Fact::Names(names.collect()))
}

/// What `transport` speaks on the wire, unless it could be several things.
pub(super) fn fabric(transport: Transport) -> Option<Fabric> {
    match transport {
        Transport::Roce => Some(Fabric::Roce),
        Transport::Iwarp => Some(Fabric::Iwarp),
        Transport::Opa | Transport::Tcp => None,
        Transport::Verbs => {
            let mut active = rdma::devices().ok()?.into_iter().filter(is_active);
            let fabric = active.next()?.fabric;
            active
                .all(|device| device.fabric == fabric)
                .then_some(fabric)
        }
    }
}

fn is_active(device: &Device) -> bool {
    device.state == PortState::Active
}

fn locked_memory(has_device: bool) -> Check {
    let step = Step::LockedMemory;
    let Some(bytes) = rdma::locked_memory_limit() else {
        return step.passed("unlimited");
    };
    let summary = format!("{} KiB", bytes >> 10);
    let check = match (has_device, bytes < LOCKED_BYTES_USUAL) {
        (false, _) => step.skipped(format_args!("{summary}, which matters only with a device")),
        (true, true) => step.warning(
            summary,
            Fault::LockedMemory.cure(diagnose::LOCKED_MEMORY_CURE),
        ),
        (true, false) => step.passed(summary),
    };
    check.with("limit_bytes", Fact::Number(bytes))
}

fn socket_buffers() -> Check {
    let step = Step::SocketBuffers;
    let bytes = match receive_buffer_bytes() {
        Ok(bytes) => bytes,
        Err(error) => return step.skipped(format_args!("cannot make a UDP socket: {error}")),
    };
    let summary = format!("{} KiB to receive software RoCE", bytes >> 10);
    let cure = format!(
        "for full speed: sudo sysctl net.core.rmem_max={BUFFER_BYTES} net.core.wmem_max={BUFFER_BYTES}"
    );
    let check = match bytes < BUFFER_BYTES {
        true => step.warning(summary, Fault::SmallSocketBuffers.cure(cure)),
        false => step.passed(summary),
    };
    check.with("receive_bytes", Fact::Number(bytes))
}

/// What this process gets when it asks for as much as software RoCE does.
fn receive_buffer_bytes() -> io::Result<usize> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER_BYTES)
        .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, BUFFER_BYTES))?;
    // Linux doubles the size, to allow for its own overhead.
    Ok(sockopt::socket_recv_buffer_size(&socket)? / 2)
}

fn udp_port(target: Option<&Target>) -> Check {
    let step = Step::UdpPort;
    let Some((target, route)) = target.and_then(|target| Some((target, target.route?))) else {
        return step.skipped("the server was not reached");
    };
    if target.is_local() {
        return step.skipped("not needed for a server on this host");
    }
    if target.probe.options.transport == Some(Transport::Opa) {
        return step.skipped("not needed for Omni-Path");
    }
    let mut addr = route.source;
    addr.set_port(target.probe.options.udp_port);
    if let Some(adapter) = roce_adapter(target) {
        return step.warning(
            format_args!(
                "the RoCE adapter {} takes what is sent to {addr}",
                escape(&adapter)
            ),
            Fault::UdpPortTaken.cure(diagnose::ADAPTER_CURE),
        );
    }
    match UdpSocket::bind(addr) {
        Ok(_) => step.passed(format_args!("{addr} is free")),
        Err(error) if error.kind() == ErrorKind::AddrInUse => {
            let cure = "software RoCE needs it for any server but flitfs. If the kernel's rxe driver has it, \
                        use --transport verbs; otherwise stop what `ss -ulpn` shows there";
            step.warning(
                format_args!("{addr} is taken"),
                Fault::UdpPortTaken.cure(cure),
            )
        }
        Err(error) => step.skipped(format_args!("cannot bind {addr}: {error}")),
    }
}

/// The RoCE adapter that would get a server's answers to software RoCE, if there is one.
///
/// An adapter takes packets to UDP 4791 before the kernel sees them, though a socket can still bind it.
pub(super) fn roce_adapter(target: &Target) -> Option<OsString> {
    if target.is_local() || target.probe.options.udp_port != rdma::Config::default().udp_port {
        return None;
    }
    adapter_with_address(
        Path::new("/sys/class/infiniband"),
        target.route?.source.ip(),
    )
}

/// A RoCE port has each of its IP addresses as a GID. A software device has no `device` behind it.
fn adapter_with_address(class: &Path, ip: IpAddr) -> Option<OsString> {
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
    /// Connecting a UDP socket sends nothing.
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

/// What most systems allow a user, and what the verbs provider is tested with.
const LOCKED_BYTES_USUAL: usize = 8 << 20;
const BUFFER_BYTES: usize = 4 << 20;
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
