//! NFSv3's READ, WRITE, COMMIT and READLINK.

use std::sync::Arc;

use flitfs_nfs::v3::{self, Special, Stability, Status};
use flitfs_rpc::Refusal;
use flitfs_server::fs::{LocalFs, StateDir};
use flitfs_test_support::pattern;

use crate::harness::*;

#[test]
fn reads_return_what_was_written_and_know_the_end() {
    let (_server, root) = start(builder());
    let file = root.create(root.root(), "f", 0o600).unwrap();
    assert_eq!(root.read(file, 0, 10), Ok((vec![], true)));
    assert_eq!(root.write(file, 2, b"abc").unwrap().count, 3);
    assert_eq!(root.read(file, 0, 4), Ok((b"\0\0ab".into(), false)));
    assert_eq!(root.read(file, 2, 3), Ok((b"abc".into(), true)));
    assert_eq!(root.read(file, 4, u32::MAX), Ok((b"c".into(), true)));
    assert_eq!(root.read(file, 0, 0), Ok((vec![], false)));
}

#[test]
fn offsets_near_two_to_the_63_read_nothing_and_cannot_be_written() {
    let (_server, root) = start(builder());
    let file = root.create(root.root(), "f", 0o600).unwrap();
    for offset in [(1 << 63) - 1, 1 << 63, u64::MAX] {
        assert_eq!(root.read(file, offset, 4096), Ok((vec![], true)));
        assert_eq!(root.write(file, offset, b"xy").err(), Some(Status::FBIG));
    }
}

#[test]
fn long_reads_of_a_local_file_are_whole_at_every_remainder() {
    let dir = tempfile::tempdir().unwrap();
    let state = tempfile::tempdir().unwrap();
    let data = pattern((1 << 20) + 5);
    std::fs::write(dir.path().join("f"), &data).unwrap();
    let state = StateDir::open(dir.path(), Some(state.path()), true).unwrap();
    let server = builder()
        .start(Arc::new(LocalFs::open(dir.path(), state).unwrap()))
        .unwrap();
    let root = Client::connect(&server);
    let file = root.lookup(root.root(), "f").unwrap();
    for offset in 0..9 {
        let rest = &data[offset..];
        let expected = (
            rest[..rest.len().min(1 << 20)].to_vec(),
            rest.len() <= 1 << 20,
        );
        assert!(
            root.read(file, offset as u64, u32::MAX) == Ok(expected),
            "at {offset}"
        );
    }
}

#[test]
fn a_write_is_as_stable_as_asked_and_commit_repeats_its_verifier() {
    let (_server, root) = start(builder());
    let file = root.create(root.root(), "f", 0o600).unwrap();
    for stable in [
        Stability::Unstable,
        Stability::DataSync,
        Stability::FileSync,
    ] {
        let written = root
            .call(v3::Write {
                stable,
                ..write_call(file, 0, b"x")
            })
            .unwrap();
        assert_eq!(written.committed, stable);
        assert_eq!(root.commit(file), Ok(written.verifier));
    }
}

#[test]
fn a_write_whose_count_differs_from_its_data_gets_garbage_args() {
    let (_server, root) = start(builder());
    let file = root.create(root.root(), "f", 0o600).unwrap();
    let write = v3::Write {
        count: 4,
        ..write_call(file, 0, b"abc")
    };
    assert_eq!(root.encoded(&write), Err(Refusal::GarbageArguments));
    assert_eq!(root.stat(file).size, 0);
}

#[test]
fn only_regular_files_are_read_or_written() {
    let (_server, root) = start(builder());
    let top = root.root();
    let link = root.symlink(top, "link", b"f").unwrap();
    let fifo = root.mknod(top, "fifo", Special::Fifo(mode(0o666))).unwrap();
    for (file, status) in [
        (top, Status::ISDIR),
        (link, Status::INVAL),
        (fifo, Status::INVAL),
    ] {
        assert_eq!(root.read(file, 0, 1), Err(status));
        assert_eq!(root.write(file, 0, b"x").err(), Some(status));
        assert_eq!(root.commit(file), Err(status));
    }
}

#[test]
fn symlink_targets_come_back_whole_or_are_refused() {
    let (_server, root) = start(builder());
    let top = root.root();
    for len in [1, 2, 3, 4, 4001, 4095] {
        let target = vec![0xff; len];
        let symlink = root.symlink(top, &len.to_string(), &target).unwrap();
        assert_eq!(
            root.call(v3::ReadLink { symlink })
                .unwrap()
                .target
                .into_bytes()
                .unwrap(),
            target
        );
    }
    assert_eq!(
        root.symlink(top, "l", &[b'a'; 4096]),
        Err(Status::NAMETOOLONG)
    );
    assert_eq!(root.symlink(top, "l", b"a\0b"), Err(Status::INVAL));
    assert_eq!(root.call(v3::ReadLink { symlink: top }), Err(Status::INVAL));
}
