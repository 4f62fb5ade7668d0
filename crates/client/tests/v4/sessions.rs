//! Slots, retries, reconnects, callbacks and the end.

use std::io::ErrorKind;
use std::task::{Context, Waker};
use std::time::Duration;
use std::{fs, thread};

use flitfs_client::{Cause, Client, LockKind};
use flitfs_nfs::v4::{Opcode, Status};
use flitfs_test_support::until;
use tokio::task::JoinSet;

use crate::relay::Fate;
use crate::{Site, connect};

async fn stat_at_once(client: &Client, count: usize) {
    let mut calls = JoinSet::new();
    for client in std::iter::repeat_n(client.clone(), count) {
        calls.spawn(async move { client.metadata("/").await.unwrap() });
    }
    calls.join_all().await;
}

#[tokio::test]
async fn a_change_whose_reply_is_lost_runs_once() {
    let site = Site::new();
    let client = site.connect().await;
    site.relay.on_next(1, Opcode::CREATE, Fate::LoseReply);
    client.create_dir("/dir", 0o755).await.unwrap();
    let log = site.relay.take_log();
    let sent = log.iter().filter(|call| call.has(Opcode::CREATE));
    let sent: Vec<_> = sent.map(|call| call.sequence.unwrap()).collect();
    assert!(
        sent.len() == 2 && sent[0] == sent[1] && sent[0].cache_this,
        "{sent:?}"
    );

    // Unlike in version 3, a failure is not mistaken for the trace of an earlier run.
    site.relay.on_next(1, Opcode::CREATE, Fate::LoseReply);
    let error = client.create_dir("/dir", 0o755).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AlreadyExists);
}

#[tokio::test]
async fn a_file_whose_open_is_refused_is_written_without_one() {
    let site = Site::new();
    let client = site.connect().await;
    for status in [Status::ACCESS, Status::PERM] {
        fs::write(site.path("file"), "").unwrap();
        site.relay.on_next(1, Opcode::OPEN, Fate::FailOpen(status));
        let file = client.open("/file").await.unwrap();
        file.write_at(0, "data").await.unwrap();
        assert_eq!(fs::read(site.path("file")).unwrap(), b"data");
    }
}

#[tokio::test]
async fn a_read_whose_reply_is_lost_is_made_again() {
    let site = Site::new();
    fs::write(site.path("file"), vec![7; 100_000]).unwrap();
    let file = site.connect().await.open("/file").await.unwrap();
    site.relay.on_next(1, Opcode::READ, Fate::LoseReply);
    assert_eq!(file.read_at(0, 100_000).await.unwrap(), vec![7; 100_000]);
    assert_eq!(site.relay.count(Opcode::CREATE_SESSION), 0);
}

#[tokio::test]
async fn calls_that_are_dropped_spoil_no_slot() {
    let site = Site::new();
    let client = site.connect().await;
    for _ in 0..200 {
        // The call takes its slot, and is dropped before it can be answered.
        tokio::select! {
            biased;
            _ = client.metadata("/") => panic!("it was answered at once"),
            () = async {} => {}
        }
    }
    stat_at_once(&client, 200).await;
    assert_eq!(site.relay.count(Opcode::CREATE_SESSION), 0);
}

#[tokio::test]
async fn the_servers_target_bounds_the_slots() {
    let site = Site::new();
    let client = site.connect().await;
    for target in [1, 9] {
        site.relay.script(move |_| Fate::Target(target));
        client.metadata("/").await.unwrap();
        site.relay.take_log();
        stat_at_once(&client, 50).await;
        let log = site.relay.take_log();
        let slots = log.iter().map(|call| call.sequence.unwrap().slot);
        assert_eq!(slots.max(), Some(target));
    }
}

#[tokio::test]
async fn delay_and_grace_last_beyond_the_timeout() {
    let site = Site::new();
    let client = connect(site.relay.port, Duration::from_secs(3)).await;
    // So many pauses take four seconds.
    site.relay
        .on_next(9, Opcode::CREATE, Fate::Fail(Status::DELAY));
    client.create_dir("/a", 0o755).await.unwrap();
    site.relay
        .on_next(9, Opcode::CREATE, Fate::Fail(Status::GRACE));
    client.create_dir("/b", 0o755).await.unwrap();
}

#[tokio::test]
async fn a_call_whose_reply_is_always_lost_times_out() {
    let site = Site::new();
    let client = connect(site.relay.port, Duration::from_secs(2)).await;
    let ran_already = Fate::Fail(Status::RETRY_UNCACHED_REP);
    site.relay.on_next(99, Opcode::GETATTR, ran_already);
    let error = client.usage("/").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
}

#[tokio::test]
async fn the_backchannel_is_bound_to_the_connection_after_a_lost_one() {
    let site = Site::new();
    let client = site.connect().await;
    site.relay.on_next(1, Opcode::GETATTR, Fate::LoseReply);
    client.metadata("/").await.unwrap();
    until(async || site.relay.count(Opcode::BIND_CONN_TO_SESSION) == 1).await;
}

#[tokio::test]
async fn no_delegation_is_wanted_or_kept() {
    let site = Site::new();
    let client = site.connect().await;
    for (fate, returns) in [(Fate::Pass, 0), (Fate::Delegate, 1)] {
        let name = returns.to_string();
        fs::write(site.path(&name), "data").unwrap();
        site.relay.on_next(1, Opcode::OPEN, fate);
        let file = client.open(format!("/{name}")).await.unwrap();
        for _ in 0..2 {
            file.read_at(0, 4).await.unwrap();
        }
        until(async || site.relay.count(Opcode::DELEGRETURN) == returns).await;
        let other = site.connect_directly().await;
        other.remove_file(format!("/{name}")).await.unwrap();
        assert_eq!(site.relay.count(Opcode::DELEGRETURN), returns);
    }
}

/// As a blocking wrapper does, on a thread of its caller.
#[tokio::test]
async fn what_is_dropped_outside_the_runtime_is_seen_through() {
    let site = Site::new();
    let client = site.connect().await;
    let file = client.create_new("/file", 0o644).await.unwrap();
    file.lock(.., LockKind::Exclusive).await.unwrap();
    let mut call = Box::pin(client.metadata("/"));
    let polled = call.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    assert!(polled.is_pending());
    thread::scope(|scope| _ = scope.spawn(move || drop(call)));
    // In a slot that was out of step, this would be taken for a retry of that.
    client.create_dir("/dir", 0o755).await.unwrap();
    assert!(site.path("dir").is_dir());

    thread::spawn(move || drop(file)).join().unwrap();
    until(async || site.relay.count(Opcode::CLOSE) == 1).await;
}

#[tokio::test]
async fn closing_or_dropping_the_client_leaves_no_grace_period() {
    for closes in [true, false] {
        let mut site = Site::new();
        let client = site.connect().await;
        let file = client.create_new("/file", 0o644).await.unwrap();
        file.lock(.., LockKind::Exclusive).await.unwrap();
        site.relay.take_log();
        if closes {
            client.close().await;
            let error = file.read_at(0, 1).await.unwrap_err();
            assert!(matches!(error.cause(), Cause::Rpc(_)), "{error}");
        }
        drop((file, client));
        until(async || site.relay.count(Opcode::DESTROY_CLIENTID) == 1).await;
        let log = site.relay.take_log();
        let last: Vec<_> = log
            .iter()
            .filter_map(|call| call.operations.last().copied())
            .collect();
        use Opcode as O;
        assert_eq!(
            last,
            [O::LOCKU, O::CLOSE, O::DESTROY_SESSION, O::DESTROY_CLIENTID]
        );

        site.restart(true);
        site.connect()
            .await
            .create_new("/new", 0o644)
            .await
            .unwrap();
        assert_eq!(site.relay.count(Opcode::OPEN), 1);
    }
}

#[tokio::test]
async fn calls_in_line_for_a_dead_server_fail_together() {
    let mut site = Site::new();
    let client = connect(site.relay.port, Duration::from_secs(2)).await;
    site.server = None;
    let mut calls = JoinSet::new();
    for client in std::iter::repeat_n(client, 1000) {
        calls.spawn(async move { client.metadata("/").await.unwrap_err() });
    }
    // One after the other, they would take half an hour.
    let errors = tokio::time::timeout(Duration::from_secs(60), calls.join_all()).await;
    assert!(
        errors
            .unwrap()
            .iter()
            .all(|error| matches!(error.cause(), Cause::Rpc(_)))
    );
}

#[tokio::test]
async fn a_long_path_takes_one_call() {
    let site = Site::new();
    fs::create_dir_all(site.path("a/b/c/d/e")).unwrap();
    let client = site.connect().await;
    assert!(client.metadata("/a/b/c/d/e").await.unwrap().is_dir());
    assert_eq!(site.relay.count(Opcode::LOOKUP), 1);
}
