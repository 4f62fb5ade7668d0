//! Opening a file at once, and read delegations.

use std::fs;

use flitfs_client::mount::{AccessMask, Credential, Delegation, OpenFile, Stability};
use flitfs_client::{Access, Version};
use flitfs_test_support::until;

use crate::local_export::{LocalExport, OTHER_USER, errno, in_each_version, without_hanging};

#[tokio::test]
async fn an_open_brings_the_rights_and_the_attributes() {
    in_each_version(async |served| {
        served.write("file", "contents");
        served.chmod("file", 0o644);
        let (mount, handle) = (served.mount(), served.lookup("file").await.handle);
        let wanted = AccessMask::READ | AccessMask::EXECUTE;
        let (granted, metadata) = mount.access_with_metadata(handle, wanted).await.unwrap();
        assert_eq!(granted, AccessMask::READ);
        served.assert_describes("file", &metadata);

        let file = mount.open_unchecked(handle);
        assert!(file.is(&file.clone()) && !file.is(&mount.open_unchecked(handle)));
        for access in [Access::Read, Access::ReadWrite, Access::Write] {
            served.write("file", &format!("{access:?}"));
            let opened = file.open_now(access, false).await.unwrap();
            let expected = AccessMask::READ | AccessMask::MODIFY | AccessMask::EXTEND;
            assert_eq!(opened.granted - AccessMask::DELETE, expected);
            assert!(opened.delegation.is_none());
            served.assert_describes("file", &opened.metadata);
        }
    })
    .await;
}

#[tokio::test]
async fn a_refused_open_leaves_the_file_usable() {
    let served = LocalExport::new(Version::V4_2).await;
    served.write("file", "old");
    served.chmod("file", 0o444);
    let other = Credential::new(OTHER_USER, OTHER_USER, &[]);
    let handle = served.lookup("file").await.handle;
    let file = served.mount().with_credential(other).open_unchecked(handle);
    let refused = file.open_now(Access::ReadWrite, false).await;
    assert_eq!(errno(refused), Some(libc::EACCES));
    file.open_now(Access::Read, false).await.unwrap();

    served.chmod("file", 0o666);
    file.open_now(Access::Write, false).await.unwrap();
    file.write(0, "new".into(), Stability::Stable)
        .await
        .unwrap();
    assert_eq!(served.read("file"), b"new");
}

#[tokio::test]
async fn a_delegation_has_ended_before_anybody_changes_its_file() {
    let served = LocalExport::new(Version::V4_1).await;
    let (_remote_file, remote) = delegated(&served, "remote").await;
    let (_local_file, local) = delegated(&served, "local").await;

    let other = served.connect().await;
    without_hanging(other.remove_file("/remote")).await.unwrap();
    assert!(!remote.is_held() && local.is_held());

    let path = served.path("local");
    let write = tokio::task::spawn_blocking(|| fs::write(path, "new").unwrap());
    without_hanging(write).await.unwrap();
    assert!(!local.is_held());
    local.give_back().await;
}

#[tokio::test]
async fn a_delegation_is_returned_when_given_back_dropped_or_closed() {
    let served = LocalExport::new(Version::V4_2).await;
    let (_first_file, first) = delegated(&served, "first").await;
    let (_second_file, second) = delegated(&served, "second").await;
    let (_third_file, third) = delegated(&served, "third").await;
    assert_eq!(served.delegations().await, 3);

    first.give_back().await;
    assert_eq!(served.delegations().await, 2);
    drop(second);
    until(async || served.delegations().await == 1).await;
    assert!(third.is_held());
    served.client.close().await;
    assert!(!third.is_held());
    assert!(served.status().await.clients.is_empty());
    without_hanging(third.give_back()).await;
}

#[tokio::test]
async fn a_delegation_ends_with_its_server_and_is_not_reclaimed() {
    let mut served = LocalExport::new(Version::V4_2).await;
    let (file, delegation) = delegated(&served, "file").await;
    served.restart();
    until(async || !delegation.is_held()).await;
    assert_eq!(file.read(0, 9).await.unwrap(), "contents");
    assert!(!delegation.is_held());
    assert_eq!(served.delegations().await, 0);
    // The server grants none until its grace period is over.
    until(async || {
        let opened = file.open_now(Access::Read, true).await.unwrap();
        opened.delegation.is_some_and(|it| it.is_held())
    })
    .await;
}

async fn delegated(served: &LocalExport, name: &str) -> (OpenFile, Delegation) {
    served.write(name, "contents");
    let file = served
        .mount()
        .open_unchecked(served.lookup(name).await.handle);
    let opened = file.open_now(Access::Read, true).await.unwrap();
    let delegation = opened.delegation.expect("the server grants a delegation");
    assert!(delegation.is_held());
    (file, delegation)
}
