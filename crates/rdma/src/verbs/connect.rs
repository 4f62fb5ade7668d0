//! The connecting side.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::thread;

use flitfs_runtime::{Pool, WeakPool};
use parking_lot::Mutex;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use super::domain::new_pool;
use super::driver::{self, PeerInfo};
use super::ffi::{CmEvent, CmEventKind, CmId, ConnParam, EventChannel};
use super::resources::DeviceResources;
use crate::config::Config;
use crate::connection::Connection;
use crate::device::Fabric;
use crate::error::{Error, RejectReason};
use crate::random;

pub(crate) async fn connect(
    addr: SocketAddr,
    config: &Config,
    private_data: &[u8],
) -> Result<Connection, Error> {
    check_private_data(private_data, REQUEST_DATA_BYTES_MAX)?;
    let mut id = CmId::new()?;
    check_not_loopback(addr.ip())?;
    let events = id.watch()?;
    // Only the waits for the network count towards the timeout. Opening an adapter and setting up
    // its queues can take longer than a short timeout allows, and says nothing about the server.
    id.open_devices()
        .map_err(|error| no_device_for(addr.ip(), error))?;
    let start = Instant::now();
    let after = config.connect_timeout;
    let timed_out = |_| Error::ConnectTimeout { after };
    let resolved = timeout(after, resolve(&mut id, &events, addr, config)).await;
    resolved.map_err(timed_out)??;
    let left = after.saturating_sub(start.elapsed());

    let resources = DeviceResources::new(id, config, &pool_for(addr), random::u32() as usize)?;
    let established = timeout(
        left,
        establish(resources, &events, addr, config, private_data),
    )
    .await;
    let (resources, peer) = established.map_err(timed_out)??;
    // The driver registers the channel again, for itself.
    drop(events);
    driver::start(resources, peer, config, ())
}

async fn establish(
    resources: DeviceResources,
    events: &AsyncFd<Arc<EventChannel>>,
    addr: SocketAddr,
    config: &Config,
    private_data: &[u8],
) -> Result<(DeviceResources, PeerInfo), Error> {
    let limits = *resources.qp.limits();
    let param = ConnParam {
        private_data: private_data.to_vec(),
        initiator_depth: limits.initiator_depth,
        responder_resources: limits.responder_resources,
        rnr_retry: config.rnr_retry,
    };
    let mut resources = request(resources, param).await?;
    let CmEvent {
        kind,
        status,
        param,
    } = next_event(resources.qp.id(), events).await?;
    if !matches!(kind, CmEventKind::Established) {
        return Err(failure(&kind, status, config));
    }
    // The drivers of iWARP devices disagree on which depth is whose.
    resources.may_read = param.initiator_depth > 0
        && (limits.fabric != Fabric::Iwarp || param.responder_resources > 0);
    let peer = PeerInfo {
        addr,
        private_data: param.private_data,
        has_confirmed: true,
    };
    Ok((resources, peer))
}

/// Finds the device and the path that lead to `addr`.
async fn resolve(
    id: &mut CmId,
    events: &AsyncFd<Arc<EventChannel>>,
    addr: SocketAddr,
    config: &Config,
) -> Result<(), Error> {
    let explain = |error| no_device_for(addr.ip(), error);
    let resolved = |event: CmEvent| match event.kind {
        CmEventKind::Resolved => Ok(()),
        kind => match failure(&kind, event.status, config) {
            Error::Io(error) => Err(explain(error)),
            error => Err(error),
        },
    };
    id.resolve_addr(addr, config.connect_timeout)
        .map_err(explain)?;
    resolved(next_event(id, events).await?)?;
    id.resolve_route(config.connect_timeout).map_err(explain)?;
    resolved(next_event(id, events).await?)
}

/// Sends the request from a thread that nothing waits for, as Soft-iWARP may block for minutes.
async fn request(
    mut resources: DeviceResources,
    param: ConnParam,
) -> Result<DeviceResources, Error> {
    let (sender, receiver) = oneshot::channel();
    thread::Builder::new()
        .name("flitfs-connect".into())
        .spawn(move || {
            let result = resources.qp.id().connect(&param);
            // The caller may have stopped waiting.
            let _ = sender.send(result.map(|()| resources));
        })?;
    match receiver.await.map_err(io::Error::other)? {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
            Err(Error::Rejected(RejectReason::NO_LISTENER))
        }
        result => Ok(result?),
    }
}

async fn next_event(id: &mut CmId, events: &AsyncFd<Arc<EventChannel>>) -> io::Result<CmEvent> {
    loop {
        match id.event()? {
            Some(event) if matches!(event.kind, CmEventKind::Other) => {}
            Some(event) => return Ok(event),
            None => events.readable().await?.clear_ready(),
        }
    }
}

fn failure(kind: &CmEventKind, status: i32, config: &Config) -> Error {
    match (kind, u16::try_from(status)) {
        (CmEventKind::Rejected, Ok(reason)) => Error::Rejected(RejectReason(reason)),
        // An iWARP rejection carries no reason code.
        (CmEventKind::Rejected, Err(_)) => Error::Rejected(RejectReason::REFUSED),
        (CmEventKind::DeviceRemoved, _) => Error::DeviceRemoved,
        _ if status == -libc::ETIMEDOUT => Error::ConnectTimeout {
            after: config.connect_timeout,
        },
        _ if status < 0 => io::Error::from_raw_os_error(-status).into(),
        _ => Error::Disconnected,
    }
}

/// All connections to one server share a pool, so its buffers stay usable across a reconnect.
fn pool_for(server: SocketAddr) -> Pool {
    static POOLS: Mutex<Vec<(SocketAddr, WeakPool)>> = Mutex::new(Vec::new());
    let mut pools = POOLS.lock();
    pools.retain(|(_, pool)| pool.upgrade().is_some());
    let known = pools.iter().find(|(addr, _)| *addr == server);
    known
        .and_then(|(_, pool)| pool.upgrade())
        .unwrap_or_else(|| {
            let pool = new_pool();
            pools.push((server, pool.downgrade()));
            pool
        })
}

/// The kernel takes a loopback address to mean any device: a listener on it would face the network.
pub(super) fn check_not_loopback(ip: IpAddr) -> Result<(), Error> {
    if ip.to_canonical().is_loopback() {
        Err(Error::NoDeviceFor { ip })
    } else {
        Ok(())
    }
}

pub(super) fn no_device_for(ip: IpAddr, error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::ENODEV | libc::ENOENT) => Error::NoDeviceFor { ip },
        _ => error.into(),
    }
}

pub(super) fn check_private_data(data: &[u8], max: usize) -> Result<(), Error> {
    match data.len() {
        len if len > max => Err(Error::PrivateDataTooLong { len, max }),
        _ => Ok(()),
    }
}

/// InfiniBand's limit, which is the lowest of any fabric.
const REQUEST_DATA_BYTES_MAX: usize = 56;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_keeps_its_pool_and_shares_it_with_no_other() {
        let [one, other] = ["192.0.2.1:1", "192.0.2.2:1"].map(|addr| addr.parse().unwrap());
        let pool = pool_for(one);
        assert!(pool_for(one).is(&pool) && !pool_for(other).is(&pool));
    }
}
