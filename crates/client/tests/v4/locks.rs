//! Locks, and what becomes of them when the server loses them.

use std::io::ErrorKind;
use std::ops::Range;

use flitfs_client::LockKind::{Exclusive, Shared};
use flitfs_client::{Cause, Client, File, LockKind, Result};
use flitfs_nfs::v4::{Opcode, Status};
use flitfs_test_support::until;
use tokio::io::AsyncWriteExt;

use crate::RelayedServer;
use crate::relay::Action;

/// Whether another owner could take this lock on `/file`.
async fn is_free(client: &Client, range: Range<u64>, kind: LockKind) -> bool {
    let file = client.open("/file").await.unwrap();
    let is_free = file.try_lock(range, kind).await.unwrap();
    file.unlock(..).await.unwrap();
    is_free
}

/// A file with exclusive locks on 0..4 and 6..10, and a shared lock on 20...
async fn locked_file(client: &Client) -> File {
    let file = client.create_new("/file", 0o644).await.unwrap();
    file.lock(..10, Exclusive).await.unwrap();
    file.lock(20.., Shared).await.unwrap();
    file.unlock(4..=5).await.unwrap();
    file
}

async fn assert_locked(client: &Client) {
    for (range, kind, expected) in [
        (3..4, Shared, false),
        (4..6, Exclusive, true),
        (9..10, Shared, false),
        (10..20, Exclusive, true),
        (20..30, Shared, true),
        (1 << 40..1 << 41, Exclusive, false),
    ] {
        assert_eq!(
            is_free(client, range.clone(), kind).await,
            expected,
            "{range:?}"
        );
    }
}

/// Asserts that every call on `file` fails until it is unlocked, and that it then holds no lock.
async fn assert_lost(client: &Client, file: &File) {
    let is_lost = |result: Result<()>| matches!(result.unwrap_err().cause(), Cause::LockLost);
    assert!(is_lost(file.write_at(0, "unprotected").await));
    assert!(is_lost(file.read_at(0, 1).await.map(drop)));
    assert!(is_lost(file.sync().await));
    assert!(is_lost(file.lock(..1, Shared).await));
    assert!(is_lost(file.unlock(..1).await));
    assert_eq!(file.read_at(0, 99).await.unwrap(), "");
    assert!(is_free(client, 0..u64::MAX, Exclusive).await);
    file.lock(.., Exclusive).await.unwrap();
}

#[tokio::test]
async fn locks_hold_against_every_other_file_until_theirs_is_dropped() {
    let setup = RelayedServer::new();
    let client = setup.connect().await;
    let other = setup.connect_directly().await;
    let file = locked_file(&client).await;
    assert_locked(&client).await;
    assert_locked(&other).await;
    let empty = file.lock(5..5, Shared).await.unwrap_err();
    assert_eq!(empty.kind(), ErrorKind::InvalidInput);

    let waiter = client.open("/file").await.unwrap();
    setup.relay.take_log();
    let release = async {
        until(async || setup.relay.count(Opcode::LOCK) >= 2).await;
        drop(file);
    };
    tokio::join!(waiter.lock(.., Exclusive), release).0.unwrap();
    assert!(!is_free(&other, 4..6, Shared).await);
}

#[tokio::test]
async fn an_idle_client_keeps_its_locks_past_its_lease() {
    let setup = RelayedServer::with_lease(3);
    let client = setup.connect().await;
    let _file = locked_file(&client).await;
    setup.relay.take_log();
    let mut renewals = 0;
    until(async || {
        let log = setup.relay.take_log();
        renewals += log.iter().filter(|call| call.operations.is_empty()).count();
        renewals >= 6
    })
    .await;
    assert_locked(&setup.connect_directly().await).await;
}

#[tokio::test]
async fn an_idle_client_reclaims_its_locks_after_a_restart() {
    let mut setup = RelayedServer::new();
    let client = setup.connect().await;
    let file = locked_file(&client).await;
    file.write_at(0, "unstable").await.unwrap();
    setup.restart(true);
    // This waits for the grace period, which ends when the first client has reclaimed.
    assert_locked(&setup.connect_directly().await).await;

    let error = file.unlock(..).await.unwrap_err();
    assert!(matches!(error.cause(), Cause::WritesLost), "{error}");
    assert_locked(&client).await;
    file.write_at(0, "again").await.unwrap();
    file.unlock(..).await.unwrap();
    assert!(is_free(&client, 0..u64::MAX, Exclusive).await);
}

#[tokio::test]
async fn a_reclaim_goes_on_after_its_connection_is_lost() {
    let mut setup = RelayedServer::new();
    let client = setup.connect().await;
    let _file = locked_file(&client).await;
    setup.relay.on_next(2, Opcode::LOCK, Action::LoseReply);
    setup.restart(true);
    assert_locked(&client).await;
}

#[tokio::test]
async fn after_a_restart_without_reclaim_locks_are_reported_lost_and_files_reopened() {
    let mut setup = RelayedServer::new();
    let client = setup.connect().await;
    let file = locked_file(&client).await;
    let plain = client.create_new("/plain", 0o444).await;
    setup.restart(false);
    assert_lost(&client, &file).await;
    plain.unwrap().write_at(0, "data").await.unwrap();
}

#[tokio::test]
async fn unlock_reports_a_write_that_failed_because_another_owner_lost_its_lock() {
    let mut setup = RelayedServer::new();
    let client = setup.connect().await;
    let mut file = client.create_new("/file", 0o644).await.unwrap();
    let owner = file.as_open_file().new_lock_owner();
    owner.lock(.., Exclusive).await.unwrap();
    setup.restart(false);
    file.write_all(b"unprotected").await.unwrap();
    let error = file.unlock(..).await.unwrap_err();
    assert!(matches!(error.cause(), Cause::LockLost), "{error}");
}

#[tokio::test]
async fn one_lock_that_is_not_reclaimed_loses_them_all() {
    let mut setup = RelayedServer::new();
    let client = setup.connect().await;
    let file = locked_file(&client).await;
    let mut count = 0;
    setup.relay.script(move |call| {
        count += usize::from(call.has(Opcode::LOCK));
        if call.has(Opcode::LOCK) && count == 2 {
            Action::Fail(Status::RECLAIM_CONFLICT)
        } else {
            Action::Pass
        }
    });
    setup.restart(true);
    assert_lost(&client, &file).await;
}

#[tokio::test]
async fn a_write_fails_if_the_server_has_revoked_the_locks_of_any_owner() {
    let setup = RelayedServer::new();
    let client = setup.connect().await;
    let file = client.create_new("/file", 0o644).await.unwrap();
    let owners = [0, 1].map(|_| file.as_open_file().new_lock_owner());
    file.write_at(0, "unlocked").await.unwrap();
    for (byte, owner) in (0..).zip(&owners) {
        owner.lock(byte..=byte, Exclusive).await.unwrap();
    }
    file.write_at(0, "locked").await.unwrap();
    let log = setup.relay.take_log();
    let stateids = Vec::from_iter(log.iter().filter_map(|call| call.write_stateid));
    assert_ne!(stateids[0].other, stateids[1].other);

    setup.relay.script(|_| Action::RevokeLastLock);
    let error = file.write_at(0, "unprotected").await.unwrap_err();
    assert!(matches!(error.cause(), Cause::LockLost), "{error}");
}
