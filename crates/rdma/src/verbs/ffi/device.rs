//! Devices, what they can do, and protection domains on them.

use std::ffi::CStr;
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fs, io, slice};

use super::abi::*;
use super::library::Library;
use super::removal::DeviceUse;
use super::{CmId, check, created, windows};
use crate::error::Error;
use crate::verbs::{Device, Fabric, PortState, Unavailable};

/// Every port of every device that has reliable connections; at least one.
pub(in crate::verbs) fn devices() -> Result<Vec<Device>, Unavailable> {
    let library = Library::load()?;
    let mut count = 0;
    // SAFETY: it only writes the count.
    let list = unsafe { (library.verbs.ibv_get_device_list)(&mut count) };
    let (mut ports, mut failure) = (Vec::new(), None);
    if !list.is_null() {
        // SAFETY: the list holds that many devices, which live until it is freed.
        unsafe {
            for &device in slice::from_raw_parts(list, count as usize) {
                failure = list_ports(library, device, &mut ports).err().or(failure);
            }
            (library.verbs.ibv_free_device_list)(list);
        }
    }
    match ports.is_empty() {
        true => Err(failure.unwrap_or_else(why_none_is_listed)),
        false => Ok(ports),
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
    let context = Context { library, raw };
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
pub(super) struct Context {
    pub(super) library: &'static Library,
    pub(super) raw: NonNull<ibv_context>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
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

    pub(super) fn limits(self, port: u8) -> io::Result<Limits> {
        let (device, port) = (self.attributes()?, self.port_attributes(port)?);
        let depth = |limit: i32| limit.clamp(0, READ_DEPTH_MAX) as u8;
        let (fabric, has_windows) = (self.fabric_of(&port), self.has_windows(&device));
        Ok(Limits {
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

    /// The attributes speak for the kernel's driver. Broadcom's has windows, but not for programs.
    fn has_windows(self, device: &ibv_device_attr) -> bool {
        if device.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B == 0 || device.max_mw <= 0 {
            return false;
        }
        let verbs = &self.library.verbs;
        // SAFETY: the device is open, and the domain is ours and empty again when we free it.
        unsafe {
            created((verbs.ibv_alloc_pd)(self.raw.as_ptr())).map_or(true, |domain| {
                let are_supported = windows::are_supported(self.ops(), domain);
                (verbs.ibv_dealloc_pd)(domain.as_ptr());
                are_supported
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
        // SAFETY: the device is open. The exported function fills only the structure's first version.
        check(unsafe { query(self.raw.as_ptr(), port, &mut attributes) })?;
        Ok(attributes)
    }
}

/// The flag speaks for the kernel's driver: bnxt_re before rdma-core 47 refuses the request from a
/// program, as does ocrdma. So we also want a sign that the request is implemented. Without it the
/// peer invalidates its own keys, as it must be ready to do anyway.
fn sends_invalidation(device: &ibv_device_attr, fabric: Fabric, has_windows: bool) -> bool {
    device.device_cap_flags & IBV_DEVICE_MEM_MGT_EXTENSIONS != 0
        && (has_windows || fabric == Fabric::Iwarp)
}

/// What one port of a device can do.
#[derive(Clone, Copy, Debug)]
pub(in crate::verbs) struct Limits {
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

impl Limits {
    /// Whether the peer answers an RDMA Read with writes to a key of ours (RFC 5040 §5.2.2).
    pub(in crate::verbs) fn exposes_read_buffers(&self) -> bool {
        self.fabric == Fabric::Iwarp
    }

    /// Whether a Send or an RDMA Write completes when it is handed on, not when it is acknowledged.
    pub(in crate::verbs) fn completes_unheard(&self) -> bool {
        self.fabric == Fabric::Iwarp
    }
}

/// The scope of memory keys: a registration works with every queue pair of its domain.
pub(in crate::verbs) struct ProtectionDomain {
    pub(super) context: Context,
    pub(super) raw: NonNull<ibv_pd>,
    /// librdmacm closes a removed device with its last reference, and this list is one.
    devices: NonNull<*mut ibv_context>,
    /// It is dropped before that list is freed.
    device_use: Option<Arc<DeviceUse>>,
}

// SAFETY: both libraries are thread-safe.
unsafe impl Send for ProtectionDomain {}
// SAFETY: as above.
unsafe impl Sync for ProtectionDomain {}

impl ProtectionDomain {
    /// A new domain on the device that `id` is bound to.
    pub(in crate::verbs) fn new(id: &CmId) -> Result<Self, Error> {
        let context = id.context()?;
        let Library { verbs, cm, .. } = context.library;
        let (device_use, mut count) = (DeviceUse::of(context), 0);
        device_use.watch(id);
        // SAFETY: the list holds `count` devices, and `id` keeps ours open meanwhile.
        unsafe {
            let devices = created((cm.rdma_get_devices)(&mut count))?;
            let listed = slice::from_raw_parts(devices.as_ptr(), count as usize);
            // The list leaves out a device that is being removed, and so would not keep it open.
            let raw = if listed.contains(&context.raw.as_ptr()) {
                created((verbs.ibv_alloc_pd)(context.raw.as_ptr())).map_err(Error::from)
            } else {
                Err(Error::DeviceRemoved)
            };
            let raw = raw.inspect_err(|_| (cm.rdma_free_devices)(devices.as_ptr()))?;
            Ok(Self {
                context,
                raw,
                devices,
                device_use: Some(device_use),
            })
        }
    }

    pub(in crate::verbs) fn is_on_device_of(&self, id: &CmId) -> bool {
        id.context()
            .is_ok_and(|other| other.raw == self.context.raw)
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        let Library { verbs, cm, .. } = self.context.library;
        // SAFETY: all that was made in the domain held a reference to it, and so is gone.
        unsafe {
            (verbs.ibv_dealloc_pd)(self.raw.as_ptr());
            self.device_use = None;
            (cm.rdma_free_devices)(self.devices.as_ptr());
        }
    }
}

/// The connection manager has a byte for it, and librdmacm gives 255 another meaning.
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
