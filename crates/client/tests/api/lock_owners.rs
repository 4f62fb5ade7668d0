//! Byte-range locks through the handle-level API.

use flitfs_client::LockKind::{Exclusive, Shared};
use flitfs_client::mount::{LockOwner, Stability};
use flitfs_client::{LockKind, Version};

use crate::local_export::{LocalExport, errno, without_hanging};

#[tokio::test]
async fn lock_owners_of_one_open_file_conflict_with_each_other() {
    for version in [Version::V4_1, Version::V4_2] {
        let served = LocalExport::new(version).await;
        served.write("file", "");
        let file = served.open("file").await;
        let first = file.new_lock_owner();
        let second = file.new_lock_owner();
        first.lock(10..20, Exclusive).await.unwrap();
        first.lock(100.., Shared).await.unwrap();

        assert_eq!(conflict(&first, 0..99, Exclusive).await, None);
        assert_eq!(
            conflict(&second, 0..99, Shared).await,
            Some((10..20, Exclusive))
        );
        assert_eq!(conflict(&second, 20..999, Shared).await, None);
        let endless = Some((100..u64::MAX, Shared));
        assert_eq!(conflict(&second, 20..999, Exclusive).await, endless);
        assert!(!second.try_lock(19..21, Shared).await.unwrap());
        assert!(!file.lock_owner().try_lock(19..21, Shared).await.unwrap());

        second.lock(..5, Exclusive).await.unwrap();
        first.unlock(..15).await.unwrap();
        assert_eq!(
            conflict(&first, 0..99, Shared).await,
            Some((0..5, Exclusive))
        );
        assert_eq!(
            conflict(&second, 0..99, Shared).await,
            Some((15..20, Exclusive))
        );

        drop(first);
        without_hanging(second.lock(.., Exclusive)).await.unwrap();
        assert!(!served.can_lock_locally("file"));
        second.unlock(..).await.unwrap();
        assert!(served.can_lock_locally("file"));
    }
}

#[tokio::test]
async fn the_locks_of_every_owner_are_reclaimed_after_a_restart() {
    let mut served = LocalExport::new(Version::V4_2).await;
    served.write("file", "");
    let file = served.open("file").await;
    let owners = [
        file.lock_owner(),
        file.new_lock_owner(),
        file.new_lock_owner(),
    ];
    for (byte, owner) in (0..).zip(&owners) {
        owner.lock(byte..=byte, Exclusive).await.unwrap();
    }
    served.restart();
    file.write(0, "x".into(), Stability::Stable).await.unwrap();
    for (own, owner) in (0..).zip(&owners) {
        for byte in 0..3 {
            let found = conflict(owner, byte..byte + 1, Shared).await;
            assert_eq!(found.is_none(), byte == own, "owner {own}, byte {byte}");
        }
    }
}

#[tokio::test]
async fn a_wait_for_a_lock_that_is_stopped_changes_nothing() {
    let served = LocalExport::new(Version::V4_2).await;
    served.write("file", "");
    let file = served.open("file").await;
    let [first, second] = [0, 1].map(|_| file.new_lock_owner());
    let stopped = || std::future::ready(());
    assert!(first.lock_until(..10, Shared, stopped()).await.unwrap());
    second.lock(..10, Shared).await.unwrap();
    assert!(!second.lock_until(.., Exclusive, stopped()).await.unwrap());
    let found = conflict(&first, 0..99, Exclusive).await;
    assert_eq!(found, Some((0..10, Shared)));
}

#[tokio::test]
async fn locks_are_refused_over_version_3() {
    let served = LocalExport::new(Version::V3).await;
    served.write("file", "");
    let owner = served.open("file").await.new_lock_owner();
    assert_eq!(errno(owner.test_lock(.., Shared).await), Some(libc::ENOLCK));
    assert_eq!(errno(owner.lock(.., Shared).await), Some(libc::ENOLCK));
}

async fn conflict(
    owner: &LockOwner,
    range: std::ops::Range<u64>,
    kind: LockKind,
) -> Option<(std::ops::Range<u64>, LockKind)> {
    let found = owner.test_lock(range, kind).await.unwrap();
    found.map(|lock| (lock.range, lock.kind))
}
