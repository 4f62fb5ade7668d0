//! Which file handles a server accepts.

use std::sync::Arc;

use flitfs_nfs::v3::{GetAttr, Handle, Status};
use flitfs_server::Server;
use flitfs_server::fs::{LocalFs, MemoryFs, StateDir};

use crate::harness::*;

#[test]
fn an_altered_handle_reaches_nothing() {
    let (_server, root) = start(builder());
    let file = root.create(root.root(), "f", 0o600).unwrap();
    let get = |bytes: &[u8]| {
        root.call(GetAttr {
            object: Handle::new(bytes).unwrap(),
        })
    };
    for index in 0..file.as_bytes().len() {
        let mut bytes = file.as_bytes().to_vec();
        bytes[index] ^= 1;
        assert_eq!(get(&bytes), Err(Status::STALE));
    }
    assert_eq!(get(b""), Err(Status::BADHANDLE));
}

#[test]
fn handles_outlive_a_restart_with_the_same_key_and_the_verifier_does_not() {
    let fs = Arc::new(MemoryFs::new());
    let first = builder().key([1; 16]).start(fs.clone()).unwrap();
    let root = Client::connect(&first);
    let file = root.create(root.root(), "f", 0o600).unwrap();
    let verifier = root.write(file, 0, b"x").unwrap().verifier;
    drop(first);

    let second = builder().key([1; 16]).start(fs.clone()).unwrap();
    assert_ne!(Client::connect(&second).commit(file).unwrap(), verifier);
    let rekeyed = builder().start(fs).unwrap();
    assert_eq!(Client::connect(&rekeyed).commit(file), Err(Status::STALE));
}

#[test]
fn a_handle_of_the_parent_export_is_useless_in_a_child_with_the_same_key() {
    let outer = tempfile::tempdir().unwrap();
    let states = tempfile::tempdir().unwrap();
    let inner = outer.path().join("inner");
    std::fs::create_dir(&inner).unwrap();
    let serve = |dir, name| -> Server {
        let state = StateDir::open(dir, Some(&states.path().join(name)), true).unwrap();
        builder()
            .key([1; 16])
            .start(Arc::new(LocalFs::open(dir, state).unwrap()))
            .unwrap()
    };
    let servers = [serve(outer.path(), "outer"), serve(&inner, "inner")];
    let [outer, inner] = servers.each_ref().map(Client::connect);
    for object in [outer.root(), outer.mount("/inner").unwrap()] {
        assert_eq!(inner.call(GetAttr { object }), Err(Status::STALE));
    }
}
