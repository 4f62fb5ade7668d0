//! What version 4 does for a copy.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use bytes::Bytes;
use flitfs_client::{Access, Client, Location, Progress, Transfer};
use flitfs_nfs::v4::{Opcode, Status};
use flitfs_test_support::{pattern, until};

use crate::RelayedServer;
use crate::relay::Action;

/// Copies between paths, of which those that start with `@` are the server's.
fn transfer(setup: &RelayedServer, client: &Client, from: &str, to: &str) -> Transfer {
    let [from, to] = [from, to].map(|path| match path.strip_prefix('@') {
        Some(path) => Location::remote(client, path),
        None => Location::local(setup.dir.path().join(path)),
    });
    Transfer::new(from, to)
}

async fn copy(setup: &RelayedServer, client: &Client, from: &str, to: &str) -> Progress {
    transfer(setup, client, from, to).run().await.unwrap()
}

fn write_pattern(path: &Path, len: usize) -> Bytes {
    let bytes = pattern(len);
    fs::write(path, &bytes).unwrap();
    bytes
}

const MIB: usize = 1 << 20;

#[tokio::test]
async fn reading_a_write_protected_file_takes_no_access_call() {
    let setup = RelayedServer::new();
    let client = setup.connect().await;
    client.create_new("/file", 0o444).await.unwrap();
    copy(&setup, &client, "@/file", "local").await;
    let (file, _) = client.open_for("/file", Access::Read).await.unwrap();
    file.read_at(0, 1).await.unwrap();
    client
        .open("/file")
        .await
        .unwrap()
        .read_at(0, 1)
        .await
        .unwrap();
    assert_eq!(setup.relay.count(Opcode::ACCESS), 0);
}

#[tokio::test]
async fn a_short_file_takes_two_calls_up_and_one_down() {
    use Opcode as O;
    let setup = RelayedServer::new();
    let client = setup.connect().await;
    let data = write_pattern(&setup.path("../local"), 100);
    let calls = || {
        let mut calls: Vec<_> = setup
            .relay
            .take_log()
            .into_iter()
            .map(|c| c.operations)
            .collect();
        let looks = [O::PUTFH, O::SAVEFH, O::LOOKUP, O::GETFH, O::GETATTR];
        calls
            .iter_mut()
            .for_each(|call| call.retain(|opcode| !looks.contains(opcode)));
        calls.retain(|call| !call.is_empty());
        calls
    };
    copy(&setup, &client, "local", "@/file").await;
    assert_eq!(
        calls(),
        [&[O::OPEN, O::WRITE, O::CLOSE][..], &[O::SETATTR, O::RENAME]]
    );
    copy(&setup, &client, "@/file", "back").await;
    assert_eq!(calls(), [[O::READ]]);
    assert_eq!(fs::read(setup.path("../back")).unwrap(), data);
}

#[tokio::test]
async fn holes_are_kept_in_every_direction() {
    let setup = RelayedServer::new();
    let client = setup.connect().await;
    let close = (0..40).map(|n| 20 * MIB + n * 8192);
    let uneven = Vec::from_iter((0..8).map(|n| n * 8 * MIB).chain(close));
    for (size, offsets) in [
        (MIB / 2, &[][..]),
        (8 * MIB, &[0, 3 * MIB - 2]),
        (8 * MIB, &[8 * MIB - 4]),
        // Runs that lie far apart, then close together, and then far apart again.
        (64 * MIB, &uneven[..]),
    ] {
        let file = fs::File::create(setup.path("../local")).unwrap();
        file.set_len(size as u64).unwrap();
        offsets
            .iter()
            .for_each(|&at| file.write_all_at(b"data", at as u64).unwrap());
        for (from, to) in [
            ("local", "@/up"),
            ("@/up", "@/across"),
            ("@/across", "back"),
        ] {
            let progress = copy(&setup, &client, from, to).await;
            assert_eq!(
                (progress.bytes, progress.bytes_found),
                (size as u64, size as u64)
            );
        }
        for path in ["up", "across", "../back"].map(|name| setup.path(name)) {
            assert!(path.metadata().unwrap().blocks() < 512, "{path:?}");
            assert!(fs::read(path).unwrap() == fs::read(setup.path("../local")).unwrap());
        }
    }
    setup
        .relay
        .on_next(usize::MAX, Opcode::SEEK, Action::Fail(Status::NOTSUPP));
    copy(&setup, &client, "@/up", "dense").await;
    assert!(fs::read(setup.path("../dense")).unwrap() == fs::read(setup.path("up")).unwrap());
}

#[tokio::test]
async fn the_server_copies_by_itself_unless_it_declines() {
    let setup = RelayedServer::new();
    let client = setup.connect().await;
    let data = write_pattern(&setup.path("file"), 2 * MIB + 1);
    copy(&setup, &client, "@/file", "@/offloaded").await;
    assert_eq!(setup.relay.count(Opcode::WRITE), 0);

    setup.relay.take_log();
    setup
        .relay
        .on_next(usize::MAX, Opcode::COPY, Action::Fail(Status::NOTSUPP));
    copy(&setup, &client, "@/file", "@/written").await;
    assert_eq!(
        [Opcode::COPY, Opcode::WRITE].map(|opcode| setup.relay.count(opcode)),
        [1, 3]
    );
    for name in ["offloaded", "written"] {
        assert!(fs::read(setup.path(name)).unwrap() == data);
    }
}

#[tokio::test]
async fn an_upload_is_sent_again_after_a_restart() {
    let mut setup = RelayedServer::new();
    let client = setup.connect().await;
    let data = write_pattern(&setup.path("../local"), 3 * MIB);
    setup
        .relay
        .on_next(usize::MAX, Opcode::COMMIT, Action::Fail(Status::DELAY));
    let upload = tokio::spawn(transfer(&setup, &client, "local", "@/file").run());
    until(async || setup.relay.count(Opcode::COMMIT) > 0).await;
    setup.restart(true);
    setup.relay.script(|_| Action::Pass);
    assert_eq!(upload.await.unwrap().unwrap().bytes, data.len() as u64);
    assert_eq!(setup.relay.count(Opcode::WRITE), 6);
    assert!(fs::read(setup.path("file")).unwrap() == data);
}
