//! A thread that waits for the removal of a device.
//!
//! The kernel announces a removal only to the identifiers that are bound to the device. An idle
//! client or a wildcard listener has none, so a thread keeps one for that purpose. Once it has seen
//! the event, the last holder of the [`DeviceUse`] closes the device.

use std::sync::Arc;
use std::thread;

use tracing::{debug, warn};

use super::device_use::DeviceUse;
use super::{CmEventKind, CmId};
use crate::error::Error;

/// Starts the thread for `device`, to which `id` is bound, unless it was started before.
pub(super) fn watch(device: &Arc<DeviceUse>, id: &CmId) {
    device.watching.call_once(|| {
        if let Err(error) = start_watching(device, id) {
            debug!("cannot watch for the removal of an RDMA device: {error}");
        }
    });
}

fn start_watching(device: &Arc<DeviceUse>, id: &CmId) -> Result<(), Error> {
    let mut addr = id.local_addr().ok_or(Error::DeviceRemoved)?;
    addr.set_port(0);
    let mut own_id = CmId::new()?;
    own_id.bind(addr)?;
    if own_id.context()?.raw != device.context.raw {
        return Err(Error::NoDeviceFor { ip: addr.ip() });
    }
    let watcher = Watcher {
        device: device.clone(),
        id: own_id,
    };
    let thread = thread::Builder::new().name("flitfs-device".into());
    thread.spawn(move || watcher.run())?;
    Ok(())
}

struct Watcher {
    device: Arc<DeviceUse>,
    /// Keeps the context valid, and so is dropped last.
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
