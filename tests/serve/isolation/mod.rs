//! A file system that is frozen, hung or slow holds up only the calls on it.
//!
//! The tests ask for progress and never for speed: a server that is held up runs into one long
//! timeout.

/// Each test runs in a process and namespaces of its own.
macro_rules! tests_with_disks {
    ($(async fn $name:ident() $body:block)*) => {$(
        #[test]
        #[ignore = "needs root, a C compiler and libfuse3-dev"]
        fn $name() {
            crate::isolation::site::run_unshared(async $body);
        }
    )*};
}

mod disk;
mod full_connection;
mod loading;
mod peer;
mod shared_connection;
mod site;

use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use flitfs_client::LockKind::Exclusive;
use flitfs_nfs::v3::{self, Handle, Stability};
use flitfs_rpc::Transport;
use flitfs_rpc::rdma::Provider;
use rustix::process::Signal;
use tokio::task::JoinSet;

use self::disk::Stall;
use self::peer::{Peer, write};
use self::site::{CONTENTS, Site, TRANSPORTS, for_three_leases, until};

tests_with_disks! {
    async fn a_frozen_export_holds_up_no_other_and_costs_no_lock() {
        assert_isolated(Site::new(Stall::Frozen), "stalled", Stall::Frozen).await;
    }

    async fn a_hung_export_holds_up_no_other_and_costs_no_lock() {
        assert_isolated(Site::new(Stall::Hung), "stalled", Stall::Hung).await;
    }

    async fn a_slow_export_holds_up_no_other_and_costs_no_lock() {
        assert_isolated(Site::new(Stall::Slow), "stalled", Stall::Slow).await;
    }

    async fn a_hung_mount_does_not_hold_up_the_export_around_it() {
        let site = Site::with(Stall::Hung, "healthy/inner", &["healthy"], &[]);
        assert_isolated(site, "healthy/inner", Stall::Hung).await;
    }

    async fn a_hundred_writers_to_a_slow_export_stay_within_the_memory_budget() {
        assert_memory_is_bounded(Transport::Tcp, 100, 32).await;
    }

    async fn hundreds_of_roce_writers_stay_within_the_memory_budget() {
        assert_memory_is_bounded(Transport::Rdma(Provider::Roce), 512, 4).await;
    }

    async fn signals_reload_and_stop_a_server_whose_export_hangs() {
        assert_obeys_signals(Stall::Hung).await;
    }

    async fn signals_reload_and_stop_a_server_whose_export_is_frozen() {
        assert_obeys_signals(Stall::Frozen).await;
    }

    async fn a_stalled_export_is_logged_and_counted_and_the_server_stays_healthy() {
        let site = Site::new(Stall::Frozen);
        let peer = site.connect(Transport::Tcp).await;
        let file = peer.file_in(&site.path("stalled")).await;
        let count_is = |count| {
            let line = format!("\nflitfs_stalled_exports {count}\n");
            site.get("/metrics").contains(&line)
        };
        assert!(count_is(0));
        let banner = site.home.read("log");

        site.disk.stall();
        let mut load = Load::default();
        load.add_writers(&peer, file, 2, 4096);
        until(async || count_is(1) && site.home.read("log") != banner).await;
        let news = site.home.read("log").split_off(banner.len());
        let names = |export| news.contains(site.path(export).to_str().unwrap());
        assert!(names("stalled") && !names("healthy"), "{news}");
        assert!(site.get("/health").starts_with("HTTP/1.1 200 "));

        site.disk.resume();
        load.finish().await;
        until(async || count_is(0)).await;
    }
}

/// Stalls the disk at `mount_point` under a connection of each transport, and uses `healthy`.
async fn assert_isolated(site: Site, mount_point: &str, kind: Stall) {
    use flitfs_client::Transport::{Iwarp, Opa, Roce, Tcp};

    let mounter = site.connect(Transport::Tcp).await;
    let healthy = mounter.mount(&site.path("healthy")).await.unwrap();
    let stalled = mounter.file_in(&site.path(mount_point)).await;
    let (mut peers, mut holders) = (Vec::new(), Vec::new());
    for transport in TRANSPORTS {
        peers.push(site.connect(transport).await);
    }
    for (byte, transport) in (0..).zip([Tcp, Iwarp, Roce, Opa]) {
        let file = site.open(transport).await;
        assert!(file.try_lock(byte..=byte, Exclusive).await.unwrap());
        holders.push(file);
    }

    site.disk.stall();
    let mut load = Load::default();
    for peer in &peers {
        // Together they leave a few of the 64 credits.
        load.add_writers(peer, stalled, 16, 4096);
        if kind != Stall::Frozen {
            load.add(peer, v3::GetAttr { object: stalled }, 32);
        }
    }
    for _ in 0..10 {
        load.add_writers(&site.connect(Transport::Tcp).await, stalled, 32, 4096);
    }
    let (rival, mut round) = (site.open(Tcp).await, 0);
    for_three_leases(async || {
        assert!(!rival.try_lock(0..=0, Exclusive).await.unwrap());
        let turn = round % TRANSPORTS.len();
        let newcomer = site.connect(TRANSPORTS[turn]).await;
        use_export(&newcomer, healthy, &format!("new-{round}")).await;
        round += 1;
    })
    .await;
    for (number, peer) in peers.iter().enumerate() {
        use_export(peer, healthy, &format!("old-{number}")).await;
    }
    for byte in 0..holders.len() as u64 {
        assert!(!rival.try_lock(byte..=byte, Exclusive).await.unwrap());
    }
    assert_eq!(load.answered() > 0, kind == Stall::Slow);

    site.disk.resume();
    load.finish().await;
    for file in holders {
        // This fails for a client that has lost its lock.
        assert_eq!(file.read_at(0, 100).await.unwrap(), CONTENTS);
    }
}

/// Reads, writes and makes `name` in the directory `dir`.
async fn use_export(peer: &Peer, dir: Handle, name: &str) {
    let file = peer.lookup(dir, "file").await;
    for _ in 0..20 {
        peer.call(v3::GetAttr { object: file }).await;
        assert_eq!(peer.read(file).await.unwrap(), CONTENTS);
    }
    let name = name.as_bytes();
    let (entry, attributes) = (v3::DirOpArgs { dir, name }, v3::SetAttributes::default());
    peer.call(v3::MkDir { entry, attributes }).await;
    for stability in [Stability::Unstable, Stability::FileSync] {
        peer.call(write(file, CONTENTS.into(), stability)).await;
    }
}

/// Has `count` connections keep `depth` writes of 1 MiB in flight to a slow disk.
async fn assert_memory_is_bounded(transport: Transport, count: usize, depth: usize) {
    let site = Site::new(Stall::Slow);
    let mounter = site.connect(Transport::Tcp).await;
    let healthy = mounter.mount(&site.path("healthy")).await.unwrap();
    let slow = mounter.file_in(&site.path("stalled")).await;
    let mut peers = Vec::new();
    for _ in 0..count {
        peers.push(site.connect(transport).await);
    }

    site.disk.stall();
    let mut load = Load::default();
    for peer in &peers {
        load.add_writers(peer, slow, depth, 1 << 20);
    }
    until(async || {
        let peak_mib = site.server.figure("status", "VmHWM:") / 1024;
        assert!(peak_mib < 512, "the server took {peak_mib} MiB");
        load.answered() >= 100
    })
    .await;

    // The slow export has not taken all of the budget.
    let newcomer = site.connect(transport).await;
    let file = newcomer.lookup(healthy, "file").await;
    let data = Bytes::from_static(&ZEROS);
    newcomer.call(write(file, data, Stability::Unstable)).await;
    load.assert_none_failed();
}

async fn assert_obeys_signals(kind: Stall) {
    let mut site = Site::with(kind, "stalled", &["stalled", "withdrawn"], &[]);
    let peer = site.connect(Transport::Tcp).await;
    let withdrawn = peer.file_in(&site.path("withdrawn")).await;
    let stalled = peer.file_in(&site.path("stalled")).await;
    site.disk.stall();
    let mut load = Load::default();
    for transport in TRANSPORTS {
        let writer = site.connect(transport).await;
        load.add_writers(&writer, stalled, 2, 4096);
        assert_eq!(writer.read(withdrawn).await.unwrap(), CONTENTS);
    }

    // The second reload must not queue behind what the first has left waiting.
    for added in ["first", "second"] {
        site.reload(&["stalled", added]);
        until(async || peer.mount(&site.path(added)).await.is_ok()).await;
        let file = peer.file_in(&site.path(added)).await;
        assert_eq!(peer.read(file).await.unwrap(), CONTENTS);
        assert!(peer.read(withdrawn).await.is_err());
    }
    assert_eq!(load.answered(), 0);
    load.assert_none_failed();

    let ports = ["tcp_port", "rdma_port"].map(|name| site.home.port(name));
    load.stop();
    site.signal(Signal::TERM);
    until(async || !site.path("ready").exists()).await;
    for port in ports {
        until(async || TcpStream::connect(("127.0.0.1", port)).is_err()).await;
    }
    // The calls that waited are still answered, so the stalled export outlived the reloads.
    site.disk.resume();
    load.finish().await;
    drop(peer);
    until(async || site.server.0.try_wait().unwrap().is_some()).await;
    assert!(site.server.0.wait().unwrap().success());
}

/// Callers that each repeat a call, which must succeed.
#[derive(Default)]
struct Load {
    callers: JoinSet<()>,
    answered: Arc<AtomicUsize>,
    is_stopped: Arc<AtomicBool>,
}

impl Load {
    fn add_writers(&mut self, peer: &Peer, file: Handle, count: usize, bytes: usize) {
        let data = Bytes::from_static(&ZEROS[..bytes]);
        self.add(peer, write(file, data, Stability::Unstable), count);
    }

    fn add<P>(&mut self, peer: &Peer, call: P, count: usize)
    where
        P: v3::Procedure + Clone + Send + Sync + 'static,
    {
        for _ in 0..count {
            let (peer, call) = (peer.clone(), call.clone());
            let (answered, is_stopped) = (self.answered.clone(), self.is_stopped.clone());
            self.callers.spawn(async move {
                while !is_stopped.load(Relaxed) {
                    peer.call(call.clone()).await;
                    answered.fetch_add(1, Relaxed);
                }
            });
        }
    }

    fn answered(&self) -> usize {
        self.answered.load(Relaxed)
    }

    fn assert_none_failed(&mut self) {
        assert!(self.callers.try_join_next().is_none());
    }

    /// Starts no further call.
    fn stop(&self) {
        self.is_stopped.store(true, Relaxed);
    }

    /// Waits for the calls in flight.
    async fn finish(self) {
        self.stop();
        self.callers.join_all().await;
    }
}

static ZEROS: [u8; 1 << 20] = [0; 1 << 20];
