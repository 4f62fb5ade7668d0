//! What version 4 does for a copy.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use bytes::Bytes;
use flitfs_client::{Access, Client, Location, Progress, Transfer};
use flitfs_nfs::v4::{Opcode, Status};
use flitfs_test_support::{pattern, until};

use crate::Site;
use crate::relay::Fate;

/// Copies between paths, of which those that start with `@` are the server's.
fn transfer(site: &Site, client: &Client, from: &str, to: &str) -> Transfer {
    let [from, to] = [from, to].map(|path| match path.strip_prefix('@') {
        Some(path) => Location::remote(client, path),
        None => Location::local(site.dir.path().join(path)),
    });
    Transfer::new(from, to)
}

async fn copy(site: &Site, client: &Client, from: &str, to: &str) -> Progress {
    transfer(site, client, from, to).run().await.unwrap()
}

fn write_pattern(path: &Path, len: usize) -> Bytes {
    let bytes = pattern(len);
    fs::write(path, &bytes).unwrap();
    bytes
}

const MIB: usize = 1 << 20;

#[tokio::test]
async fn reading_a_write_protected_file_takes_no_access_call() {
    let site = Site::new();
    let client = site.connect().await;
    client.create_new("/file", 0o444).await.unwrap();
    copy(&site, &client, "@/file", "local").await;
    let (file, _) = client.open_for("/file", Access::Read).await.unwrap();
    file.read_at(0, 1).await.unwrap();
    client
        .open("/file")
        .await
        .unwrap()
        .read_at(0, 1)
        .await
        .unwrap();
    assert_eq!(site.relay.count(Opcode::ACCESS), 0);
}

#[tokio::test]
async fn a_short_file_takes_two_calls_up_and_one_down() {
    use Opcode as O;
    let site = Site::new();
    let (client, data) = (
        site.connect().await,
        write_pattern(&site.path("../local"), 100),
    );
    let calls = || {
        let mut calls: Vec<_> = site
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
    copy(&site, &client, "local", "@/file").await;
    assert_eq!(
        calls(),
        [&[O::OPEN, O::WRITE, O::CLOSE][..], &[O::SETATTR, O::RENAME]]
    );
    copy(&site, &client, "@/file", "back").await;
    assert_eq!(calls(), [[O::READ]]);
    assert_eq!(fs::read(site.path("../back")).unwrap(), data);
}

#[tokio::test]
async fn holes_are_kept_in_every_direction() {
    let site = Site::new();
    let client = site.connect().await;
    for (size, offsets) in [
        (MIB / 2, &[][..]),
        (8 * MIB, &[0, 3 * MIB - 2]),
        (8 * MIB, &[8 * MIB - 4]),
    ] {
        let file = fs::File::create(site.path("../local")).unwrap();
        file.set_len(size as u64).unwrap();
        offsets
            .iter()
            .for_each(|&at| file.write_all_at(b"data", at as u64).unwrap());
        for (from, to) in [
            ("local", "@/up"),
            ("@/up", "@/across"),
            ("@/across", "back"),
        ] {
            let progress = copy(&site, &client, from, to).await;
            assert_eq!(
                (progress.bytes, progress.bytes_found),
                (size as u64, size as u64)
            );
        }
        for path in ["up", "across", "../back"].map(|name| site.path(name)) {
            assert!(path.metadata().unwrap().blocks() < 512, "{path:?}");
            assert!(fs::read(path).unwrap() == fs::read(site.path("../local")).unwrap());
        }
    }
    site.relay
        .on_next(usize::MAX, Opcode::SEEK, Fate::Fail(Status::NOTSUPP));
    copy(&site, &client, "@/up", "dense").await;
    assert!(fs::read(site.path("../dense")).unwrap() == fs::read(site.path("up")).unwrap());
}

#[tokio::test]
async fn the_server_copies_by_itself_unless_it_declines() {
    let site = Site::new();
    let (client, data) = (
        site.connect().await,
        write_pattern(&site.path("file"), 2 * MIB + 1),
    );
    copy(&site, &client, "@/file", "@/offloaded").await;
    assert_eq!(site.relay.count(Opcode::WRITE), 0);

    site.relay.take_log();
    site.relay
        .on_next(usize::MAX, Opcode::COPY, Fate::Fail(Status::NOTSUPP));
    copy(&site, &client, "@/file", "@/written").await;
    assert_eq!(
        [Opcode::COPY, Opcode::WRITE].map(|opcode| site.relay.count(opcode)),
        [1, 3]
    );
    for name in ["offloaded", "written"] {
        assert!(fs::read(site.path(name)).unwrap() == data);
    }
}

#[tokio::test]
async fn an_upload_is_sent_again_after_a_restart() {
    let mut site = Site::new();
    let (client, data) = (
        site.connect().await,
        write_pattern(&site.path("../local"), 3 * MIB),
    );
    site.relay
        .on_next(usize::MAX, Opcode::COMMIT, Fate::Fail(Status::DELAY));
    let upload = tokio::spawn(transfer(&site, &client, "local", "@/file").run());
    until(async || site.relay.count(Opcode::COMMIT) > 0).await;
    site.restart(true);
    site.relay.script(|_| Fate::Pass);
    assert_eq!(upload.await.unwrap().unwrap().bytes, data.len() as u64);
    assert_eq!(site.relay.count(Opcode::WRITE), 6);
    assert!(fs::read(site.path("file")).unwrap() == data);
}
