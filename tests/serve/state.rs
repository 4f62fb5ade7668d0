//! A state directory that is taken or damaged.

use std::fs;

use flitfs_rpc::Transport;

use crate::home::{EXPORT, Home};
use crate::nfs3_client::Nfs3Client;

#[test]
fn a_second_writing_server_is_refused_until_the_first_is_gone() {
    let home = Home::new();
    let other = Home::new();
    let first = home.serve(&["--rw"]).unwrap();
    std::os::unix::fs::symlink(home.path("state"), other.path("state")).unwrap();
    let error = other.serve(&["--rw"]).unwrap_err();
    assert!(
        error.contains("another flitfs server") && error.contains("--state-dir"),
        "{error}"
    );
    drop(other.serve(&[]).expect("a read-only server may share it"));
    // The first server is killed, so it has no chance to unlock the directory itself.
    drop(first);
    other.serve(&["--rw"]).unwrap();
}

#[tokio::test]
async fn a_damaged_index_is_rebuilt() {
    let home = Home::new();
    let dir = home.path(EXPORT);
    let index = home.path("state/index");
    fs::create_dir(dir.join("dir")).unwrap();
    for name in (0..300).map(|number| number.to_string()) {
        fs::write(dir.join("dir").join(&name), name).unwrap();
    }
    let server = home.serve_confined();
    let client = Nfs3Client::connect(&home, Transport::Tcp).await;
    let files = client.list(client.mount("/dir").await.unwrap()).await;
    server.stop();

    let damages: [fn(&mut Vec<u8>); 4] = [
        |bytes| bytes.truncate(bytes.len() / 2 + 7),
        |bytes| fastrand::Rng::with_seed(1).fill(bytes),
        |bytes| bytes.fill(0xff),
        |bytes| bytes.fill(0),
    ];
    for damage in damages {
        let mut bytes = fs::read(&index).unwrap();
        damage(&mut bytes);
        fs::write(&index, bytes).unwrap();
        for is_rebuilt in [false, true] {
            let server = home.serve_confined();
            let client = Nfs3Client::connect(&home, Transport::Tcp).await;
            for (name, handle) in &files {
                assert_eq!(client.read_text(*handle).await.as_ref(), Ok(name));
            }
            server.stop();
            assert!(!is_rebuilt || home.searches() == 0);
        }
    }
}

#[tokio::test]
async fn a_damaged_key_is_an_error_and_restoring_or_removing_it_helps() {
    let home = Home::new();
    let path = home.path("state/key");
    let root = async || {
        let _server = home.serve(&[]).unwrap();
        Nfs3Client::connect(&home, Transport::Tcp)
            .await
            .mount("/")
            .await
            .unwrap()
    };
    let handle = root().await;
    let key = fs::read(&path).unwrap();
    let mut flipped = key.clone();
    flipped[5] ^= 4;
    for damaged in [&flipped[..], &key[..10], &[], &[&key[..], b"\n"].concat()] {
        fs::write(&path, damaged).unwrap();
        let error = home.serve(&[]).unwrap_err();
        for expected in ["state/key", "every file handle", "backup", "mount again"] {
            assert!(error.contains(expected), "{error}");
        }
        assert_eq!(fs::read(&path).unwrap(), damaged);
    }
    fs::write(&path, key).unwrap();
    assert_eq!(root().await, handle);
    fs::remove_file(&path).unwrap();
    assert_ne!(root().await, handle);
    assert!(home.read("log").contains("new key"));
}
