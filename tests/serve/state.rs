//! A state directory that is taken or damaged.

use std::fs;

use crate::handles::Client;
use crate::{EXPORT, Home};

#[test]
fn a_second_writing_server_is_refused_until_the_first_is_gone() {
    let (home, other) = (Home::new(), Home::new());
    let first = home.serve(&["--rw"]).unwrap();
    std::os::unix::fs::symlink(home.0.path().join("state"), other.0.path().join("state")).unwrap();
    let error = other.serve(&["--rw"]).unwrap_err();
    assert!(
        error.contains("another flitfs server") && error.contains("--state-dir"),
        "{error}"
    );
    drop(other.serve(&[]).expect("one that only reads may share it"));
    // The first server is killed, so it has no chance to unlock the directory itself.
    drop(first);
    other.serve(&["--rw"]).unwrap();
}

#[tokio::test]
async fn a_damaged_index_is_rebuilt() {
    let home = Home::new();
    let (dir, index) = (
        home.0.path().join(EXPORT),
        home.0.path().join("state/index"),
    );
    fs::create_dir(dir.join("dir")).unwrap();
    for name in (0..300).map(|number| number.to_string()) {
        fs::write(dir.join("dir").join(&name), name).unwrap();
    }
    let server = home.serve_confined();
    let client = Client::connect(&home).await;
    let files = client.list(client.mount("/dir").await).await;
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
            let client = Client::connect(&home).await;
            for (name, handle) in &files {
                assert_eq!(client.read(*handle).await.as_ref(), Ok(name));
            }
            server.stop();
            assert!(!is_rebuilt || home.searches() == 0);
        }
    }
}

#[tokio::test]
async fn a_damaged_key_is_an_error_and_restoring_or_removing_it_helps() {
    let home = Home::new();
    let path = home.0.path().join("state/key");
    let root = async || {
        let _server = home.serve(&[]).unwrap();
        Client::connect(&home).await.mount("/").await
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
