//! Immediate data and atomics, which none of rdma-core's programs checks, against `verbs-peer.c`.

use std::path::Path;
use std::process::Command;

use flitfs_rdma::{Completion, Config, Connection, Segment};

use super::pingpong::{PORT, connect};
use super::{decode, encode, next, receive, run_both_ends, take_back, text};
use crate::harness::{Checked, Lab, PROJECT};

pub(super) fn on_rc_and_uc(lab: &Lab) {
    let program = lab.scratch().join("verbs-peer");
    Command::new("cc")
        .arg(Path::new(PROJECT).join("tests/lab/interop/verbs-peer.c"))
        .args(["-Wall", "-Wextra", "-Werror", "-libverbs", "-o"])
        .arg(&program)
        .succeeds();
    lab.install(&program);
    for (service, unreliable) in [("rc", false), ("uc", true)] {
        let host = lab.host_address();
        let script = format!("$limit verbs-peer {service} <>/dev/tcp/{host}/{PORT} >&0");
        let config = Config {
            unreliable,
            receive_bytes: LEN_MAX,
            ..Config::default()
        };
        run_both_ends(lab, &script, async {
            let (mut connection, _tcp) = connect(lab, false, &config, 1024).await;
            let theirs = decode(receive(&mut connection).await);
            for len in [0, 5, 1024, 2051, LEN_MAX] {
                immediate_data_comes_back(&mut connection, theirs, len).await;
            }
            if connection.is_reliable() {
                our_atomics_work(&mut connection, theirs).await;
                their_atomics_work(&mut connection).await;
            }
            connection.send(0, Default::default(), None);
            connection.close().await;
        });
    }
}

async fn immediate_data_comes_back(connection: &mut Connection, theirs: Segment, len: usize) {
    let ours = connection.pool().take(len);
    let ours = connection.expose_writable(ours).unwrap();
    connection.send(0, encode(ours), None);
    receive(connection).await;

    let sent = text(len + 1, len, |_| false);
    connection.send_with_immediate(0, sent.clone(), 0x0102_03FF);
    match next(connection).await {
        Completion::ReceivedImmediate {
            data,
            immediate: 0x0102_0400,
        } => assert_eq!(data, sent),
        other => panic!("{other:?}"),
    }

    let written = text(len, len, |_| false);
    connection.write_with_immediate(0, written.clone(), theirs, 0xFFFE_FDFF);
    match next(connection).await {
        Completion::Written {
            len,
            immediate: 0xFFFE_FE00,
        } => assert_eq!(len, ours.len),
        other => panic!("{other:?}"),
    }
    assert_eq!(take_back(connection, ours).await, written);
}

/// The guest's region must still hold the last Write of [`immediate_data_comes_back`].
async fn our_atomics_work(connection: &mut Connection, theirs: Segment) {
    let first = u64::from_ne_bytes(*text(LEN_MAX, 8, |_| false).first_chunk().unwrap());
    connection.fetch_and_add(0, theirs, 1000);
    connection.compare_and_swap(0, theirs, first, 1);
    connection.compare_and_swap(0, theirs, first + 1000, 2);
    connection.fetch_and_add(0, theirs, 0);
    for expected in [first, first + 1000, first + 1000, 2] {
        match next(connection).await {
            Completion::Atomic { original, .. } => assert_eq!(original, expected),
            other => panic!("{other:?}"),
        }
    }
}

async fn their_atomics_work(connection: &mut Connection) {
    let ours = connection.pool().copy_from(&37_u64.to_ne_bytes());
    let ours = connection.expose_atomic(ours).unwrap();
    connection.send(0, [&encode(ours), &b"!"[..]].concat().into(), None);
    receive(connection).await;
    assert_eq!(*take_back(connection, ours).await, 1234_u64.to_ne_bytes());
}

const LEN_MAX: usize = 8192;
