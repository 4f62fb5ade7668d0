//! Protection domains, each of which keeps its device open.

use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use super::abi::*;
use super::device::DeviceContext;
use super::device_use::DeviceUse;
use super::library::Library;
use super::{CmId, created, removal};
use crate::error::Error;

/// The scope of memory keys: a registration works with every queue pair of its domain.
pub(in crate::verbs) struct ProtectionDomain {
    pub(super) context: DeviceContext,
    pub(super) raw: NonNull<ibv_pd>,
    /// librdmacm closes a removed device with its last reference, and this list is one.
    devices: NonNull<*mut ibv_context>,
    /// Dropped before `devices` is freed.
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
        let device_use = DeviceUse::of(context);
        let mut count = 0;
        removal::watch(&device_use, id);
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
