//! Slots, retries, reconnects, callbacks and the end.

use std::io::ErrorKind;
use std::task::{Context, Waker};
use std::time::Duration;
use std::{fs, thread};

use flitfs_client::{Cause, Client, LockKind};
use flitfs_nfs::v4::{Opcode, Status};
use flitfs_test_support::until;
use tokio::task::JoinSet;

use crate::relay::Action;
use crate::{RelayedServer, connect};

async fn stat_at_once(client: &Client, count: usize) {
    let mut calls = JoinSet::new();
    for client in std::iter::repeat_n(client.clone(), count) {
        calls.spawn(async move { client.metadata("/").await.unwrap() });
    }
    calls.join_all().await;
}

#[tokio::test]
async fn a_change_whose_reply_is_lost_runs_once() {
    let setup = RelayedServer::new();
    let client = setup.connect().await;
    setup.relay.on_next(1, Opcode::CREATE, Action::LoseReply);
    client.create_dir("/dir", 0o755).await.unwrap();
    let log = setup.relay.take_log();
    let sent = log.iter().filter(|call| call.has(Opcode::CREATE));
    let sent: Vec<_> = sent.map(|call| call.sequence.unwrap()).collect();
    assert!(
        sent.len() == 2 && sent[0] == sent[1] && sent[0].cache_this,
        "{sent:?}"
    );

    // Unlike in version 3, a failure is not mistaken for the trace of an earlier run.
    setup.relay.on_next(1, Opcode::CREATE, Action::LoseReply);
    let error = client.create_dir("/dir", 0o755).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::AlreadyExists);
}

#[tokio::test]
async fn a_file_whose_open_is_refused_is_written_without_one() {
    let setup = RelayedServer::new();
    let client = setup.connect().await;
    for status in [Status::ACCESS, Status::PERM] {
        fs::write(setup.path("file"), "").unwrap();
        setup
            .relay
            .on_next(1, Opcode::OPEN, Action::FailOpen(status));
        let file = client.open("/file").await.unwrap();
        file.write_at(0, "data").await.unwrap();
        assert_eq!(fs::read(setup.path("file")).unwrap(), b"data");
    }
}

#[tokio::test]
async fn a_read_whose_reply_is_lost_is_made_again() {
    let setup = RelayedServer::new();
    fs::write(setup.path("file"), vec![7; 100_000]).unwrap();
    let file = setup.connect().await.open("/file").await.unwrap();
    setup.relay.on_next(1, Opcode::READ, Action::LoseReply);
    assert_eq!(file.read_at(0, 100_000).await.unwrap(), vec![7; 100_000]);
    assert_eq!(setup.relay.count(Opcode::CREATE_SESSION), 0);
}

#[tokio::test]
async fn dropped_calls_leave_their_slots_usable() {
    let setup = RelayedServer::new();
    let client = setup.connect().await;
    for _ in 0..300 {
        // The call takes its slot, and is dropped before it can be answered.
        tokio::select! {
            biased;
            _ = client.metadata("/") => panic!("it was answered at once"),
            () = async {} => {}
        }
    }
    stat_at_once(&client, 200).await;
    assert_eq!(setup.relay.count(Opcode::CREATE_SESSION), 0);
}

#[tokio::test]
async fn the_servers_target_bounds_the_slots() {
    let setup = RelayedServer::new();
    let client = setup.connect().await;
    for target in [1, 9] {
        setup.relay.script(move |_| Action::Target(target));
        client.metadata("/").await.unwrap();
        setup.relay.take_log();
        stat_at_once(&client, 50).await;
        let log = setup.relay.take_log();
        let slots = log.iter().map(|call| call.sequence.unwrap().slot);
        assert_eq!(slots.max(), Some(target));
    }
}

#[tokio::test]
async fn delay_and_grace_last_beyond_the_timeout() {
    let setup = RelayedServer::new();
    let client = connect(setup.relay.port, Duration::from_secs(3)).await;
    // The client's pauses before nine retries add up to four seconds.
    setup
        .relay
        .on_next(9, Opcode::CREATE, Action::Fail(Status::DELAY));
    client.create_dir("/a", 0o755).await.unwrap();
    setup
        .relay
        .on_next(9, Opcode::CREATE, Action::Fail(Status::GRACE));
    client.create_dir("/b", 0o755).await.unwrap();
}

#[tokio::test]
async fn a_call_whose_reply_is_always_lost_times_out() {
    let setup = RelayedServer::new();
    let client = connect(setup.relay.port, Duration::from_secs(2)).await;
    let ran_already = Action::Fail(Status::RETRY_UNCACHED_REP);
    setup.relay.on_next(99, Opcode::GETATTR, ran_already);
    let error = client.usage("/").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
}

#[tokio::test]
async fn the_backchannel_is_bound_to_the_connection_after_a_lost_one() {
    let setup = RelayedServer::new();
    let client = setup.connect().await;
    setup.relay.on_next(1, Opcode::GETATTR, Action::LoseReply);
    client.metadata("/").await.unwrap();
    until(async || setup.relay.count(Opcode::BIND_CONN_TO_SESSION) == 1).await;
}

#[tokio::test]
async fn no_delegation_is_wanted_or_kept() {
    let setup = RelayedServer::new();
    let client = setup.connect().await;
    for (action, returns) in [(Action::Pass, 0), (Action::Delegate, 1)] {
        let name = returns.to_string();
        fs::write(setup.path(&name), "data").unwrap();
        setup.relay.on_next(1, Opcode::OPEN, action);
        let file = client.open(format!("/{name}")).await.unwrap();
        for _ in 0..2 {
            file.read_at(0, 4).await.unwrap();
        }
        until(async || setup.relay.count(Opcode::DELEGRETURN) == returns).await;
        let other = setup.connect_directly().await;
        other.remove_file(format!("/{name}")).await.unwrap();
        assert_eq!(setup.relay.count(Opcode::DELEGRETURN), returns);
    }
}

/// A blocking wrapper of the client drops calls and files like this, on its caller's thread.
#[tokio::test]
async fn a_call_or_file_dropped_outside_the_runtime_is_still_cleaned_up() {
    let setup = RelayedServer::new();
    let client = setup.connect().await;
    let file = client.create_new("/file", 0o644).await.unwrap();
    file.lock(.., LockKind::Exclusive).await.unwrap();
    let mut call = Box::pin(client.metadata("/"));
    let polled = call.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    assert!(polled.is_pending());
    thread::scope(|scope| _ = scope.spawn(move || drop(call)));
    // If the slot's sequence ID were out of step, the server would take this for a retry of the
    // dropped call.
    client.create_dir("/dir", 0o755).await.unwrap();
    assert!(setup.path("dir").is_dir());

    thread::spawn(move || drop(file)).join().unwrap();
    until(async || setup.relay.count(Opcode::CLOSE) == 1).await;
}

#[tokio::test]
async fn closing_or_dropping_the_client_leaves_no_grace_period() {
    for closes in [true, false] {
        let mut setup = RelayedServer::new();
        let client = setup.connect().await;
        let file = client.create_new("/file", 0o644).await.unwrap();
        file.lock(.., LockKind::Exclusive).await.unwrap();
        setup.relay.take_log();
        if closes {
            client.close().await;
            let error = file.read_at(0, 1).await.unwrap_err();
            assert!(matches!(error.cause(), Cause::Rpc(_)), "{error}");
        }
        drop((file, client));
        until(async || setup.relay.count(Opcode::DESTROY_CLIENTID) == 1).await;
        let log = setup.relay.take_log();
        let last: Vec<_> = log
            .iter()
            .filter_map(|call| call.operations.last().copied())
            .collect();
        use Opcode as O;
        assert_eq!(
            last,
            [O::LOCKU, O::CLOSE, O::DESTROY_SESSION, O::DESTROY_CLIENTID]
        );

        setup.restart(true);
        setup
            .connect()
            .await
            .create_new("/new", 0o644)
            .await
            .unwrap();
        assert_eq!(setup.relay.count(Opcode::OPEN), 1);
    }
}

#[tokio::test]
async fn calls_that_wait_for_a_slot_of_a_dead_server_fail_together() {
    let mut setup = RelayedServer::new();
    let client = connect(setup.relay.port, Duration::from_secs(2)).await;
    setup.server = None;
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
    let setup = RelayedServer::new();
    fs::create_dir_all(setup.path("a/b/c/d/e")).unwrap();
    let client = setup.connect().await;
    assert!(client.metadata("/a/b/c/d/e").await.unwrap().is_dir());
    assert_eq!(setup.relay.count(Opcode::LOOKUP), 1);
}
