//! Clients of the two protocols that the client library does not speak: NLM and NFSv4.0.
//!
//! Each has a host of its own. They take turns at the lock of `/main/shared`, with each other and
//! with the users of NFSv4, and reclaim it after a restart of the server as Linux does.

mod minor0;
mod nlm;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use flitfs_rpc::client::{Client, Config, OutageLog};
use flitfs_rpc::{Credential, SysCredential, Transport};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use self::minor0::Minor0Locker;
use self::nlm::NlmLocker;
use crate::world::World;

pub(crate) struct Lockers {
    must_stop: Arc<AtomicBool>,
    jobs: [JoinHandle<()>; 2],
}

trait Locker: Send + 'static {
    /// Tries to take the lock, keep it for `length` and release it. Returns whether it was taken.
    fn take_turn(&mut self, length: Duration) -> impl Future<Output = bool> + Send;
}

impl Lockers {
    /// Must come before the faults.
    pub(crate) fn start(world: &mut World) -> Self {
        let environment = world.environment.clone();
        let [first, second] = [1, 2].map(|n| environment.plan.clients + n);
        let connect = Minor0Locker::connect(environment.clone(), world.rng.bool());
        let minor0 = world.run(first, connect);
        // A file has one handle in all versions.
        let file = minor0.file.as_bytes().to_vec();
        let connect = NlmLocker::connect(environment, file, world.rng.fork());
        let nlm = world.run(second, connect);

        let must_stop = Arc::new(AtomicBool::new(false));
        let minor0 = take_turns(minor0, world.rng.fork(), must_stop.clone());
        let nlm = take_turns(nlm, world.rng.fork(), must_stop.clone());
        let jobs = [world.start(first, minor0), world.start(second, nlm)];
        Self { must_stop, jobs }
    }

    /// Waits until each has had the lock once more, which shows that none was left behind.
    pub(crate) fn stop(self, world: &mut World) {
        self.must_stop.store(true, Relaxed);
        for job in self.jobs {
            world.finish(job);
        }
    }
}

async fn take_turns(mut locker: impl Locker, mut rng: Rng, must_stop: Arc<AtomicBool>) {
    loop {
        let is_last = must_stop.load(Relaxed);
        let length = Duration::from_millis(1 << rng.u32(..15));
        if locker.take_turn(length).await && is_last {
            return;
        }
        sleep(Duration::from_millis(1 << rng.u32(..13))).await;
    }
}

/// Like Linux's, this client is hard, so no call fails however often its connection breaks.
async fn connect(transport: Transport) -> Client {
    let config = Config {
        transport,
        ..Config::default()
    };
    let port = match transport {
        Transport::Rdma(_) => 20049,
        _ => SERVER.port(),
    };
    let addr = SocketAddr::new(SERVER.ip(), port);
    let client = Client::connect(addr, config).await.unwrap();
    client.make_hard(Arc::new(OutageLog::new(addr)));
    client
}

fn credential() -> Credential {
    Credential::Sys(SysCredential {
        uid: 1000,
        gid: 1000,
        groups: Default::default(),
    })
}

const SERVER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 2049);
/// How long a locker waits before it repeats a call that the server could not serve yet.
const RETRY_DELAY: Duration = Duration::from_secs(1);
