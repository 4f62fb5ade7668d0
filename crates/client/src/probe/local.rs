//! The checks of this host: its devices and its limits.

use std::io::{self, ErrorKind};
use std::net::UdpSocket;

use flitfs_rpc::rdma::{self, Device, Unavailable};
use rustix::net::{AddressFamily, SocketType, sockopt};

use super::host;
use super::remedy::Remedy;
use super::report::{Check, Fact, Fault, Step};
use super::target::Target;
use crate::{Transport, escape};

/// Checks this host. No check here can fail the probe, since each concerns only one transport.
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
                Fault::NoDevice.remedy(Remedy::FixDeviceOrUseSoftware),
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
    let check = if devices.iter().any(host::is_active) {
        step.passed(summary)
    } else {
        step.warning(summary, Fault::NoDevice.remedy(Remedy::BringPortUp))
    };
    let names = devices
        .iter()
        .map(|device| escape(&device.name).to_string());
    check.with("devices", Fact::Names(names.collect()))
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
            Fault::LockedMemory.remedy(Remedy::RaiseLockedMemory),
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
    let check = if bytes < BUFFER_BYTES {
        step.warning(
            summary,
            Fault::SmallSocketBuffers.remedy(Remedy::RaiseSocketBuffers {
                bytes: BUFFER_BYTES,
            }),
        )
    } else {
        step.passed(summary)
    };
    check.with("receive_bytes", Fact::Number(bytes))
}

/// The receive buffer that this process is granted when it asks for as much as software RoCE does.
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
    if let Some(adapter) = target.roce_adapter() {
        return step.warning(
            format_args!(
                "the RoCE adapter {} takes what is sent to {addr}",
                escape(&adapter)
            ),
            Fault::UdpPortTaken.remedy(Remedy::UseAdapter),
        );
    }
    match UdpSocket::bind(addr) {
        Ok(_) => step.passed(format_args!("{addr} is free")),
        Err(error) if error.kind() == ErrorKind::AddrInUse => step.warning(
            format_args!("{addr} is taken"),
            Fault::UdpPortTaken.remedy(Remedy::FreeUdpPort),
        ),
        Err(error) => step.skipped(format_args!("cannot bind {addr}: {error}")),
    }
}

/// What most systems allow a user, and what the verbs provider is tested with.
const LOCKED_BYTES_USUAL: usize = 8 << 20;
const BUFFER_BYTES: usize = 4 << 20;
