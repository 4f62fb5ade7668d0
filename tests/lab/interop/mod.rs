//! The software RoCE provider's own API against rdma-core's programs on Soft-RoCE.

mod pingpong;
mod rping;
mod verbs_peer;

use std::net::SocketAddr;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use flitfs_rdma::{Completion, Connection, Key, Segment};
use tokio::runtime::Builder;

use crate::harness::{Lab, Link};

lab_tests! {
    fn ibv_rc_pingpong_and_ibv_uc_pingpong_in_both_roles() {
        pingpong::in_every_way(&Lab::take(Link::ROCE));
    }

    fn rping_in_both_roles() {
        rping::in_both_roles(&Lab::take(Link::ROCE));
    }

    fn immediate_data_and_atomics_in_both_directions() {
        verbs_peer::on_rc_and_uc(&Lab::take(Link::ROCE));
    }
}

/// Runs `script` in the guest and `ours` at the host's end. Returns what the script printed.
fn run_both_ends(lab: &Lab, script: &str, ours: impl Future<Output = ()> + Send) -> String {
    let (started, has_started) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(move || {
            lab.enter_host();
            let runtime = Builder::new_current_thread().enable_all().build().unwrap();
            let (timed, _) = runtime.block_on(async {
                tokio::join!(tokio::time::timeout(TIME_LIMIT, ours), async {
                    started.send(())
                })
            });
            timed.expect("the host's end timed out");
        });
        // If `ours` is the listening end, it listens before its first `await`.
        has_started.recv().unwrap();
        let limit = format!("timeout {}", TIME_LIMIT.as_secs());
        lab.run(&format!("limit='{limit}'; {script}"))
    })
}

/// Tries until the guest's program listens. [`run_both_ends`] limits the time.
async fn when_listening<T, E, F: Future<Output = Result<T, E>>>(connect: impl Fn() -> F) -> T {
    loop {
        match connect().await {
            Ok(connected) => return connected,
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

fn addr(ip: &str, port: u16) -> SocketAddr {
    SocketAddr::new(ip.parse().unwrap(), port)
}

/// The next completion that is not a Send's.
async fn next(connection: &mut Connection) -> Completion {
    loop {
        match connection.completion().await.unwrap() {
            Completion::Sent { .. } => {}
            completion => return completion,
        }
    }
}

async fn receive(connection: &mut Connection) -> Bytes {
    match next(connection).await {
        Completion::Received { data, .. } => data,
        other => panic!("{other:?}"),
    }
}

/// What the peer wrote to a region.
async fn take_back(connection: &mut Connection, region: Segment) -> Bytes {
    connection.revoke(0, region.key);
    match next(connection).await {
        Completion::Revoked { buffer, .. } => buffer.unwrap().freeze(),
        other => panic!("{other:?}"),
    }
}

/// As in a RETH, which is how the guest's programs pass them too.
fn encode(segment: Segment) -> Bytes {
    let mut bytes = Vec::new();
    bytes.put_u64(segment.addr);
    bytes.put_u32(segment.key.0);
    bytes.put_u32(segment.len);
    bytes.into()
}

fn decode(mut bytes: Bytes) -> Segment {
    Segment {
        addr: bytes.get_u64(),
        key: Key(bytes.get_u32()),
        len: bytes.get_u32(),
    }
}

/// Letters that repeat nowhere, and a zero wherever `is_zero` says.
fn text(seed: usize, len: usize, is_zero: impl Fn(usize) -> bool) -> Bytes {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    let byte = |index| {
        if is_zero(index) {
            0
        } else {
            rng.u8(b'a'..=b'z')
        }
    };
    (0..len).map(byte).collect()
}

const TIME_LIMIT: Duration = Duration::from_secs(120);
