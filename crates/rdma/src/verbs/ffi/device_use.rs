//! Letting go of a device that the kernel is removing.
//!
//! With some drivers, such as Soft-RoCE and Soft-iWARP, a removal waits until every process has
//! closed the device. But librdmacm closes a removed device only once it sees a list of devices
//! without it, and it ignores an empty list. So the only device of a host could never be removed,
//! or added again. We therefore close the device's files ourselves, when nothing of ours uses them.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once, Weak};

use parking_lot::Mutex;
use tracing::warn;

use super::device::DeviceContext;

/// Shared by all that use one device. Each holder also keeps the [`DeviceContext`] valid.
pub(super) struct DeviceUse {
    pub(super) context: DeviceContext,
    is_removed: AtomicBool,
    /// Starts the thread of [`removal`](super::removal).
    pub(super) watching: Once,
}

impl DeviceUse {
    pub(super) fn of(context: DeviceContext) -> Arc<Self> {
        static USES: Mutex<Vec<(usize, Weak<DeviceUse>)>> = Mutex::new(Vec::new());
        let mut uses = USES.lock();
        let address = context.raw.addr().get();
        uses.retain(|(_, device)| device.strong_count() > 0);
        let known = uses.iter().find(|(known, _)| *known == address);
        if let Some(device) = known.and_then(|(_, device)| device.upgrade()) {
            return device;
        }
        let device = Arc::new(Self {
            context,
            is_removed: AtomicBool::new(false),
            watching: Once::new(),
        });
        uses.push((address, Arc::downgrade(&device)));
        device
    }

    /// Notes the removal, so that the last holder closes the device's files.
    pub(super) fn mark_removed(&self) {
        self.is_removed.store(true, Ordering::Relaxed);
    }
}

impl Drop for DeviceUse {
    fn drop(&mut self) {
        if !*self.is_removed.get_mut() {
            return;
        }
        // librdmacm may close the descriptors later, so their numbers must stay taken.
        let null = match File::open("/dev/null") {
            Ok(null) => null,
            Err(error) => return warn!("cannot close a removed RDMA device: {error}"),
        };
        // SAFETY: the context is valid and owns both descriptors. Any later command on them fails,
        // as it would on a device that is gone.
        unsafe {
            let context = self.context.raw.as_ptr();
            for descriptor in [(*context).cmd_fd, (*context).async_fd] {
                libc::dup3(null.as_raw_fd(), descriptor, libc::O_CLOEXEC);
            }
        }
    }
}
