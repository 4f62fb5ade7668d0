//! Letting go of a device that the kernel is removing.
//!
//! With some drivers, such as Soft-RoCE and Soft-iWARP, a removal waits until every process has
//! closed the device. But librdmacm closes a removed device only once it sees a list of devices
//! without it, and it ignores an empty list. So the only device of a host could never be removed, or
//! added again. We therefore close the device's files ourselves, when nothing of ours uses them.
//!
//! The kernel announces a removal only to the identifiers that are bound to the device. An idle
//! client or a wildcard listener has none, so a thread keeps one for that purpose.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread;

use tracing::{debug, warn};

use super::device::Context;
use super::{CmEventKind, CmId};
use crate::error::Error;
use crate::lock;

/// Shared by all that use one device. Each holder also keeps the [`Context`] valid.
pub(super) struct DeviceUse {
    context: Context,
    is_removed: AtomicBool,
    watching: Once,
}

impl DeviceUse {
    pub(super) fn of(context: Context) -> Arc<Self> {
        static USES: Mutex<Vec<(usize, Weak<DeviceUse>)>> = Mutex::new(Vec::new());
        let (mut uses, address) = (lock(&USES), context.raw.addr().get());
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

    /// Has a thread wait for the removal of the device, to which `id` is bound, unless one does.
    pub(super) fn watch(self: &Arc<Self>, id: &CmId) {
        self.watching.call_once(|| {
            if let Err(error) = self.start_watching(id) {
                debug!("cannot watch for the removal of an RDMA device: {error}");
            }
        });
    }

    fn start_watching(self: &Arc<Self>, id: &CmId) -> Result<(), Error> {
        let mut addr = id.local_addr().ok_or(Error::DeviceRemoved)?;
        addr.set_port(0);
        let mut own_id = CmId::new()?;
        own_id.bind(addr)?;
        if own_id.context()?.raw != self.context.raw {
            return Err(Error::NoDeviceFor { ip: addr.ip() });
        }
        let watcher = Watcher {
            device: self.clone(),
            id: own_id,
        };
        let thread = thread::Builder::new().name("flitfs-device".into());
        thread.spawn(move || watcher.run())?;
        Ok(())
    }

    /// Has the last holder close the device's files.
    pub(super) fn mark_removed(&self) {
        self.is_removed.store(true, Ordering::Relaxed);
    }
}

struct Watcher {
    device: Arc<DeviceUse>,
    /// It keeps the context valid, and so is dropped last.
    id: CmId,
}

impl Watcher {
    fn run(mut self) {
        let name = self.device.context.name();
        loop {
            match self.id.wait_for_event().map(|event| event.kind) {
                Ok(CmEventKind::DeviceRemoved) => return warn!("RDMA device {name} was removed"),
                Ok(_) => {}
                Err(error) => return debug!("cannot watch RDMA device {name}: {error}"),
            }
        }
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
