//! Devices, and what they can do.

use std::ffi::CStr;
use std::ptr::NonNull;
use std::{fs, io, slice};

use super::abi::*;
use super::library::Library;
use super::window_support::driver_has_windows;
use super::{check, created};
use crate::device::{Device, Fabric, PortState, Unavailable};

/// Every port of every device that has reliable connections; at least one.
pub(in crate::verbs) fn devices() -> Result<Vec<Device>, Unavailable> {
    let library = Library::load()?;
    let mut count = 0;
    // SAFETY: it only writes the count.
    let list = unsafe { (library.verbs.ibv_get_device_list)(&mut count) };
    let mut ports = Vec::new();
    let mut failure = None;
    if !list.is_null() {
        // SAFETY: the list holds that many devices, which live until it is freed.
        unsafe {
            for &device in slice::from_raw_parts(list, count as usize) {
                failure = list_ports(library, device, &mut ports).err().or(failure);
            }
            (library.verbs.ibv_free_device_list)(list);
        }
    }
    if ports.is_empty() {
        Err(failure.unwrap_or_else(why_none_is_listed))
    } else {
        Ok(ports)
    }
}

/// libibverbs leaves out a device that it has no driver for, or whose node is not in `/dev`.
fn why_none_is_listed() -> Unavailable {
    let entries = fs::read_dir("/sys/class/infiniband").into_iter().flatten();
    match entries.flatten().next() {
        Some(entry) => Unavailable::NoDriver {
            device: entry.file_name().to_string_lossy().into(),
        },
        None => Unavailable::NoDevice,
    }
}

/// # Safety
///
/// `device` must be in a device list that is not yet freed.
unsafe fn list_ports(
    library: &'static Library,
    device: *mut ibv_device,
    ports: &mut Vec<Device>,
) -> Result<(), Unavailable> {
    // SAFETY: the caller vouches for the device, and its name ends in a NUL.
    let (name, transport) = unsafe {
        let name = CStr::from_ptr((*device).name.as_ptr());
        (name.to_string_lossy(), (*device).transport_type)
    };
    if ![IBV_TRANSPORT_IB, IBV_TRANSPORT_IWARP].contains(&transport) {
        return Ok(());
    }
    let no_access = |error: io::Error| Unavailable::NoAccess {
        device: name.to_string(),
        cause: error.kind(),
    };
    // SAFETY: as above.
    let raw = created(unsafe { (library.verbs.ibv_open_device)(device) }).map_err(no_access)?;
    let context = DeviceContext { library, raw };
    let listed = context.attributes().and_then(|attributes| {
        for port in 1..=attributes.phys_port_cnt {
            ports.push(context.describe(&name, &attributes, port)?);
        }
        Ok(())
    });
    // SAFETY: we opened it, and made nothing on it.
    unsafe { (library.verbs.ibv_close_device)(raw.as_ptr()) };
    listed.map_err(no_access)
}

/// An open device. Whoever holds this also holds something that keeps the device open.
#[derive(Clone, Copy)]
pub(super) struct DeviceContext {
    pub(super) library: &'static Library,
    pub(super) raw: NonNull<ibv_context>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for DeviceContext {}
// SAFETY: as above.
unsafe impl Sync for DeviceContext {}

impl DeviceContext {
    pub(super) fn ops(&self) -> &ibv_context_ops {
        // SAFETY: the device is open, and the table does not change after opening.
        unsafe { &(*self.raw.as_ptr()).ops }
    }

    pub(super) fn name(self) -> String {
        // SAFETY: the device is open, and its name ends in a NUL.
        let name = unsafe { CStr::from_ptr((*(*self.raw.as_ptr()).device).name.as_ptr()) };
        name.to_string_lossy().into()
    }

    pub(super) fn completion_vectors(self) -> usize {
        // SAFETY: the device is open.
        unsafe { (*self.raw.as_ptr()).num_comp_vectors.max(1) as usize }
    }

    pub(super) fn limits(self, port: u8) -> io::Result<DeviceLimits> {
        let device = self.attributes()?;
        let port = self.port_attributes(port)?;
        let depth = |limit: i32| limit.clamp(0, READ_DEPTH_MAX) as u8;
        let fabric = self.fabric_of(&port);
        let has_windows = self.has_windows(&device);
        Ok(DeviceLimits {
            fabric,
            has_windows,
            sends_invalidation: sends_invalidation(&device, fabric, has_windows),
            queue_depth: device.max_qp_wr.min(device.max_cqe / 2).max(1) as usize,
            initiator_depth: depth(device.max_qp_init_rd_atom),
            responder_resources: depth(device.max_qp_rd_atom),
            message_bytes: port.max_msg_sz.max(1) as usize,
        })
    }

    fn describe(self, name: &str, device: &ibv_device_attr, port: u8) -> io::Result<Device> {
        let attributes = self.port_attributes(port)?;
        let mtu = attributes.active_mtu.clamp(IBV_MTU_256, IBV_MTU_4096);
        Ok(Device {
            name: name.to_owned(),
            port,
            fabric: self.fabric_of(&attributes),
            state: match attributes.state {
                IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => PortState::Active,
                IBV_PORT_INIT | IBV_PORT_ARMED => PortState::Initializing,
                _ => PortState::Down,
            },
            mtu_bytes: 256 << (mtu - IBV_MTU_256),
            has_windows: self.has_windows(device),
        })
    }

    /// The attributes describe the kernel's driver, so the user-space driver is tested too.
    /// Broadcom's kernel driver has windows, but offers none to programs.
    fn has_windows(self, device: &ibv_device_attr) -> bool {
        if device.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B == 0 || device.max_mw <= 0 {
            return false;
        }
        let verbs = &self.library.verbs;
        // SAFETY: the device is open, and the domain is ours and empty again when we free it.
        unsafe {
            created((verbs.ibv_alloc_pd)(self.raw.as_ptr())).map_or(true, |domain| {
                let has_windows = driver_has_windows(self.ops(), domain);
                (verbs.ibv_dealloc_pd)(domain.as_ptr());
                has_windows
            })
        }
    }

    pub(super) fn fabric(self, port: u8) -> io::Result<Fabric> {
        Ok(self.fabric_of(&self.port_attributes(port)?))
    }

    fn fabric_of(self, port: &ibv_port_attr) -> Fabric {
        // SAFETY: the device is open.
        match unsafe { (*(*self.raw.as_ptr()).device).transport_type } {
            IBV_TRANSPORT_IWARP => Fabric::Iwarp,
            _ if port.link_layer == IBV_LINK_LAYER_ETHERNET => Fabric::Roce,
            _ => Fabric::InfiniBand,
        }
    }

    fn attributes(self) -> io::Result<ibv_device_attr> {
        let mut attributes = ibv_device_attr::default();
        // SAFETY: the device is open.
        check(unsafe {
            (self.library.verbs.ibv_query_device)(self.raw.as_ptr(), &mut attributes)
        })?;
        Ok(attributes)
    }

    fn port_attributes(self, port: u8) -> io::Result<ibv_port_attr> {
        let mut attributes = ibv_port_attr::default();
        let query = self.library.verbs.ibv_query_port;
        // SAFETY: the device is open. The exported function fills only the structure's first
        // version.
        check(unsafe { query(self.raw.as_ptr(), port, &mut attributes) })?;
        Ok(attributes)
    }
}

/// Whether we may post a Send with Invalidate.
///
/// The capability flag describes the kernel's driver: bnxt_re before rdma-core 47 refuses the
/// request from a program, as does ocrdma. So we also want a sign that the user-space driver
/// implements it. Without that sign the peer invalidates its own keys, as it must be ready to do
/// anyway.
fn sends_invalidation(device: &ibv_device_attr, fabric: Fabric, has_windows: bool) -> bool {
    device.device_cap_flags & IBV_DEVICE_MEM_MGT_EXTENSIONS != 0
        && (has_windows || fabric == Fabric::Iwarp)
}

/// What one port of a device can do.
#[derive(Clone, Copy, Debug)]
pub(in crate::verbs) struct DeviceLimits {
    pub(in crate::verbs) fabric: Fabric,
    /// Whether it has type 2B memory windows, whose keys work on one queue pair only.
    pub(in crate::verbs) has_windows: bool,
    /// Whether it can do Send with Invalidate.
    pub(in crate::verbs) sends_invalidation: bool,
    pub(in crate::verbs) queue_depth: usize,
    /// How many RDMA Reads it can have outstanding, and how many of the peer's it can serve.
    pub(in crate::verbs) initiator_depth: u8,
    pub(in crate::verbs) responder_resources: u8,
    pub(in crate::verbs) message_bytes: usize,
}

impl DeviceLimits {
    /// Whether the peer answers an RDMA Read with writes to a key of ours (RFC 5040 §5.2.2).
    pub(in crate::verbs) fn exposes_read_buffers(&self) -> bool {
        self.fabric == Fabric::Iwarp
    }

    /// Whether a Send or an RDMA Write completes when it is handed to TCP, not when it is
    /// acknowledged.
    pub(in crate::verbs) fn completes_without_ack(&self) -> bool {
        self.fabric == Fabric::Iwarp
    }
}

/// The connection manager has one byte for a depth, and librdmacm gives 255 a special meaning.
const READ_DEPTH_MAX: i32 = 128;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flag_alone_does_not_vouch_for_send_with_invalidate() {
        let mut device = ibv_device_attr::default();
        assert!(!sends_invalidation(&device, Fabric::Roce, true));
        device.device_cap_flags = IBV_DEVICE_MEM_MGT_EXTENSIONS;
        assert!(!sends_invalidation(&device, Fabric::Roce, false));
        assert!(sends_invalidation(&device, Fabric::Roce, true));
        assert!(sends_invalidation(&device, Fabric::Iwarp, false));
    }
}
