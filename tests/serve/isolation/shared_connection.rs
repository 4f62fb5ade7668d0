//! A client that reaches both exports through one connection, and goes on writing to the stalled one.

use std::fs;

use flitfs_client::Transport::{Roce, Tcp};
use flitfs_client::{Transport, Version};
use tokio::task::JoinSet;

use super::disk::Stall;
use super::site::{CONTENTS, Site, until};

tests_with_disks! {
    async fn writes_that_would_take_all_slots_or_credits_hold_up_no_other_export() {
        assert_writes_are_put_off("stalled", 100, 4096).await;
    }

    async fn writes_that_wait_for_memory_hold_up_no_other_export() {
        assert_writes_are_put_off("stalled", 70, 128 * 1024).await;
    }

    async fn writes_to_a_frozen_mount_do_not_hold_up_the_export_around_it() {
        assert_writes_are_put_off("healthy/inner", 70, 128 * 1024).await;
    }
}

async fn assert_writes_are_put_off(mount_point: &str, count: u8, bytes: usize) {
    let exports: &[_] = if mount_point == "stalled" {
        &["healthy", "stalled"]
    } else {
        &["healthy"]
    };
    let site = Site::with(Stall::Frozen, mount_point, exports, &["--memory", "16M"]);
    let mut clients = Vec::new();
    for (number, (transport, version)) in CLIENTS.into_iter().enumerate() {
        let client = site.client(transport, version, "healthy").await;
        let healthy = client.open(site.path("healthy/file")).await.unwrap();
        let client = client.connect_also(&site.url(mount_point)).await.unwrap();
        let path = site.path(&format!("{mount_point}/{number}"));
        let stalled = client.create_new(&path, 0o644).await.unwrap();
        clients.push((healthy, stalled, path));
    }

    site.disk.stall();
    let mut writes = JoinSet::new();
    for (_, stalled, _) in &clients {
        for block in 0..count {
            let (file, offset) = (stalled.clone(), u64::from(block) * bytes as u64);
            writes.spawn(async move { file.write_at(offset, vec![block; bytes]).await.unwrap() });
        }
    }
    until(async || site.home.read("log").contains("is stalled")).await;
    for (healthy, ..) in &clients {
        healthy.write_at(0, CONTENTS).await.unwrap();
        healthy.sync().await.unwrap();
        assert_eq!(healthy.read_at(0, 100).await.unwrap(), CONTENTS);
    }
    assert!(writes.try_join_next().is_none());

    site.disk.resume();
    writes.join_all().await;
    let expected = Vec::from_iter((0..count).map(|block| vec![block; bytes])).concat();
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
