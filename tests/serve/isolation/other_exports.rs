//! Clients of a healthy export, beside many calls that wait for a stalled one.

use bytes::Bytes;
use flitfs_client::LockKind::Exclusive;
use flitfs_nfs::v3::{self, Handle, Stability};
use flitfs_rpc::Transport;
use flitfs_rpc::rdma::Provider;
use flitfs_test_support::until;

use super::disk::Stall;
use super::fixture::{CONTENTS, Fixture, TRANSPORTS, for_three_leases};
use super::load::{Load, ZEROS};
use crate::nfs3_client::{Nfs3Client, write_call};

tests_with_disks! {
    async fn a_frozen_export_holds_up_no_other_and_costs_no_lock() {
        assert_isolated(Fixture::new(Stall::Frozen), "stalled", Stall::Frozen).await;
    }

    async fn a_hung_export_holds_up_no_other_and_costs_no_lock() {
        assert_isolated(Fixture::new(Stall::Hung), "stalled", Stall::Hung).await;
    }

    async fn a_slow_export_holds_up_no_other_and_costs_no_lock() {
        assert_isolated(Fixture::new(Stall::Slow), "stalled", Stall::Slow).await;
    }

    async fn a_hung_mount_does_not_hold_up_the_export_around_it() {
        let fixture = Fixture::with(Stall::Hung, "healthy/inner", &["healthy"], &[]);
        assert_isolated(fixture, "healthy/inner", Stall::Hung).await;
    }

    async fn a_hundred_writers_to_a_slow_export_stay_within_the_memory_budget() {
        assert_memory_is_bounded(Transport::Tcp, 100, 32).await;
    }

    async fn hundreds_of_roce_writers_stay_within_the_memory_budget() {
        assert_memory_is_bounded(Transport::Rdma(Provider::Roce), 512, 4).await;
    }

    async fn a_stalled_export_is_logged_and_counted_and_the_server_stays_healthy() {
        let fixture = Fixture::new(Stall::Frozen);
        let client = fixture.connect(Transport::Tcp).await;
        let file = client.file_in(&fixture.path("stalled")).await;
        let stalled_count_is = |count| {
            let line = format!("\nflitfs_stalled_exports {count}\n");
            fixture.home.http_get("/metrics").contains(&line)
        };
        assert!(stalled_count_is(0));
        let banner = fixture.home.read("log");

        fixture.disk.stall();
        let mut load = Load::default();
        load.add_writers(&client, file, 2, 4096);
        until(async || stalled_count_is(1) && fixture.home.read("log") != banner).await;
        let new_lines = fixture.home.read("log").split_off(banner.len());
        let mentions = |export| new_lines.contains(fixture.path(export).to_str().unwrap());
        assert!(mentions("stalled") && !mentions("healthy"), "{new_lines}");
        assert!(fixture.home.http_get("/health").starts_with("HTTP/1.1 200 "));

        fixture.disk.resume();
        load.finish().await;
        until(async || stalled_count_is(0)).await;
    }
}

/// Stalls the disk at `mount_point` while connections of every transport have calls on it. Asserts
/// that old and new connections can use the export `healthy`, and that its locks outlive three
/// leases.
async fn assert_isolated(fixture: Fixture, mount_point: &str, kind: Stall) {
    use flitfs_client::Transport::{Iwarp, Opa, Roce, Tcp};

    let mounter = fixture.connect(Transport::Tcp).await;
    let healthy = mounter.mount(&fixture.path("healthy")).await.unwrap();
    let stalled = mounter.file_in(&fixture.path(mount_point)).await;
    let mut clients = Vec::new();
    for transport in TRANSPORTS {
        clients.push(fixture.connect(transport).await);
    }
    let mut holders = Vec::new();
    for (byte, transport) in (0..).zip([Tcp, Iwarp, Roce, Opa]) {
        let file = fixture.open(transport).await;
        assert!(file.try_lock(byte..=byte, Exclusive).await.unwrap());
        holders.push(file);
    }

    fixture.disk.stall();
    let mut load = Load::default();
    for client in &clients {
        // These calls together leave a few of the connection's 64 credits free.
        load.add_writers(client, stalled, 16, 4096);
        if kind != Stall::Frozen {
            load.add(client, v3::GetAttr { object: stalled }, 32);
        }
    }
    for _ in 0..10 {
        load.add_writers(&fixture.connect(Transport::Tcp).await, stalled, 32, 4096);
    }
    let rival = fixture.open(Tcp).await;
    let mut round = 0;
    for_three_leases(async || {
        assert!(!rival.try_lock(0..=0, Exclusive).await.unwrap());
        let turn = round % TRANSPORTS.len();
        let newcomer = fixture.connect(TRANSPORTS[turn]).await;
        use_export(&newcomer, healthy, &format!("new-{round}")).await;
        round += 1;
    })
    .await;
    for (number, client) in clients.iter().enumerate() {
        use_export(client, healthy, &format!("old-{number}")).await;
    }
    for byte in 0..holders.len() as u64 {
        assert!(!rival.try_lock(byte..=byte, Exclusive).await.unwrap());
    }
    assert_eq!(load.answered() > 0, kind == Stall::Slow);

    fixture.disk.resume();
    load.finish().await;
    for file in holders {
        // This fails for a client that has lost its lock.
        assert_eq!(file.read_at(0, 100).await.unwrap(), CONTENTS);
    }
}

/// Reads and writes the file in `dir`, and makes a directory `name` there.
async fn use_export(client: &Nfs3Client, dir: Handle, name: &str) {
    let file = client.lookup(dir, "file").await;
    for _ in 0..20 {
        client.call(v3::GetAttr { object: file }).await;
        assert_eq!(client.read(file).await.unwrap(), CONTENTS);
    }
    let name = name.as_bytes();
    let entry = v3::DirOpArgs { dir, name };
    let attributes = v3::SetAttributes::default();
    client.call(v3::MkDir { entry, attributes }).await;
    for stability in [Stability::Unstable, Stability::FileSync] {
        client
            .call(write_call(file, CONTENTS.into(), stability))
            .await;
    }
}

/// Has `count` connections keep `depth` writes of 1 MiB in flight to a slow disk.
async fn assert_memory_is_bounded(transport: Transport, count: usize, depth: usize) {
    let fixture = Fixture::new(Stall::Slow);
    let mounter = fixture.connect(Transport::Tcp).await;
    let healthy = mounter.mount(&fixture.path("healthy")).await.unwrap();
    let slow = mounter.file_in(&fixture.path("stalled")).await;
    let mut clients = Vec::new();
    for _ in 0..count {
        clients.push(fixture.connect(transport).await);
    }

    fixture.disk.stall();
    let mut load = Load::default();
    for client in &clients {
        load.add_writers(client, slow, depth, 1 << 20);
    }
    until(async || {
        let peak_mib = fixture.server.proc_number("status", "VmHWM:") / 1024;
        assert!(peak_mib < 512, "the server took {peak_mib} MiB");
        load.answered() >= 100
    })
    .await;

    // The slow export has not taken all of the budget.
    let newcomer = fixture.connect(transport).await;
    let file = newcomer.lookup(healthy, "file").await;
    let data = Bytes::from_static(&ZEROS);
    newcomer
        .call(write_call(file, data, Stability::Unstable))
        .await;
    load.assert_none_failed();
}
