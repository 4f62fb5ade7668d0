//! A client that reaches both exports through one connection, and goes on writing to the stalled
//! one.

use std::fs;

use flitfs_client::Transport::{Roce, Tcp};
use flitfs_client::{Transport, Version};
use flitfs_test_support::until;
use tokio::task::JoinSet;

use super::disk::Stall;
use super::fixture::{CONTENTS, Fixture};

tests_with_disks! {
    async fn writes_that_would_take_all_slots_or_credits_hold_up_no_other_export() {
        assert_healthy_export_is_reachable("stalled", 300, 4096).await;
    }

    async fn writes_that_wait_for_memory_hold_up_no_other_export() {
        assert_healthy_export_is_reachable("stalled", 70, 128 * 1024).await;
    }

    async fn writes_to_a_frozen_mount_do_not_hold_up_the_export_around_it() {
        assert_healthy_export_is_reachable("healthy/inner", 70, 128 * 1024).await;
    }
}

/// Has each of the [`CLIENTS`] start `count` writes of `bytes` to a frozen disk at `mount_point`,
/// and then use the healthy export over the same connection.
async fn assert_healthy_export_is_reachable(mount_point: &str, count: u16, bytes: usize) {
    let exports: &[_] = if mount_point == "stalled" {
        &["healthy", "stalled"]
    } else {
        &["healthy"]
    };
    let fixture = Fixture::with(Stall::Frozen, mount_point, exports, &["--memory", "16M"]);
    let mut clients = Vec::new();
    for (number, (transport, version)) in CLIENTS.into_iter().enumerate() {
        let client = fixture.library_client(transport, version, "healthy").await;
        let healthy = client.open(fixture.path("healthy/file")).await.unwrap();
        let client = client
            .connect_also(&fixture.url(mount_point))
            .await
            .unwrap();
        let path = fixture.path(&format!("{mount_point}/{number}"));
        let stalled = client.create_new(&path, 0o644).await.unwrap();
        clients.push((healthy, stalled, path));
    }

    fixture.disk.stall();
    let mut writes = JoinSet::new();
    for (_, stalled, _) in &clients {
        for block in 0..count {
            let file = stalled.clone();
            let offset = u64::from(block) * bytes as u64;
            writes.spawn(async move {
                file.write_at(offset, vec![block as u8; bytes])
                    .await
                    .unwrap()
            });
        }
    }
    until(async || fixture.home.read("log").contains("is stalled")).await;
    for (healthy, ..) in &clients {
        healthy.write_at(0, CONTENTS).await.unwrap();
        healthy.sync().await.unwrap();
        assert_eq!(healthy.read_at(0, 100).await.unwrap(), CONTENTS);
    }
    assert!(writes.try_join_next().is_none());

    fixture.disk.resume();
    writes.join_all().await;
    let expected = Vec::from_iter((0..count).map(|block| vec![block as u8; bytes])).concat();
    for (_, _, path) in clients {
        assert!(fs::read(path).unwrap() == expected);
    }
}

const CLIENTS: [(Transport, Version); 4] = [
    (Tcp, Version::V3),
    (Tcp, Version::V4_2),
    (Roce, Version::V3),
    (Roce, Version::V4_2),
];
