//! Socket buffers as small as most systems allow an ordinary user.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::udp::socket::BUFFER_BYTES_WANTED;
use crate::{Completion, Config, Connection, Listener, Provider};

/// Linux's default `rmem_max` and `wmem_max`.
pub(super) const SMALL_BUFFER_BYTES: i32 = 208 << 10;
const TRANSFER_BYTES: usize = 1 << 20;
const TRANSFERS: usize = 2;

#[derive(Clone, Copy, Debug)]
enum Direction {
    Write,
    Read,
}

#[tokio::test]
async fn roce_connections_that_all_send_to_one_small_buffer_seldom_overflow_it() {
    assert_few_drops_in_one_buffer(Provider::Roce).await;
}

#[tokio::test]
async fn tid_rdma_connections_that_all_send_to_one_small_buffer_seldom_overflow_it() {
    assert_few_drops_in_one_buffer(Provider::Opa).await;
}

async fn assert_few_drops_in_one_buffer(provider: Provider) {
    BUFFER_BYTES_WANTED.set(SMALL_BUFFER_BYTES);
    let mut data = vec![0; TRANSFER_BYTES];
    fastrand::Rng::with_seed(1).fill(&mut data);
    let data = Bytes::from(data);
    for (direction, count) in [
        (Direction::Write, 1),
        (Direction::Read, 1),
        (Direction::Write, 8),
        (Direction::Read, 8),
    ] {
        let addr = SocketAddr::from((Ipv4Addr::LOCALHOST, 20049));
        let mut config = Config {
            udp_port: 0,
            ..Config::default()
        };
        config.opa.udp_port = 0;
        let mut listener = Listener::bind(provider, addr, &config, &[]).unwrap();
        config.udp_port = listener.udp_port().unwrap();
        config.opa.udp_port = config.udp_port;
        let mut ends = Vec::new();
        for _ in 0..count {
            let connect = Connection::connect(provider, addr, &config, b"");
            let accept = async { listener.accept().await?.accept(b"") };
            ends.push(tokio::try_join!(connect, accept).unwrap());
        }
        let transfers: JoinSet<_> = ends
            .into_iter()
            .map(|(client, server)| transfer(direction, client, server, data.clone()))
            .collect();
        let all = timeout(Duration::from_secs(60), transfers.join_all());
        all.await.unwrap();
        let drops = drops(config.udp_port);
        let packets = count * TRANSFERS * 256;
        assert!(
            drops <= packets / 50,
            "{count} × {direction:?}: {drops} drops"
        );
    }
}

/// Moves `data` from `client` to `server` several times at once.
async fn transfer(
    direction: Direction,
    mut client: Connection,
    mut server: Connection,
    data: Bytes,
) {
    for _ in 0..TRANSFERS {
        let buffer = server.pool().take(data.len());
        match direction {
            Direction::Write => {
                let to = server.expose_writable(buffer).unwrap();
                client.write(data.clone(), to);
                client.send(0, Bytes::new(), Some(to.key));
            }
            Direction::Read => {
                let from = client.expose_readable(data.clone()).unwrap();
                server.read(0, buffer, vec![(0, from)]);
            }
        }
    }
    let mut arrived = 0;
    while arrived < TRANSFERS {
        match server.completion().await.unwrap() {
            Completion::Received { invalidated, .. } => server.revoke(0, invalidated.unwrap()),
            Completion::Read { buffer, .. }
            | Completion::Revoked {
                buffer: Some(buffer),
                ..
            } => {
                assert!(*buffer == data);
                arrived += 1;
            }
            other => panic!("{other:?}"),
        }
    }
}

/// How often the socket on `port` has had no room.
fn drops(port: u16) -> usize {
    let ip = u32::from_ne_bytes(Ipv4Addr::LOCALHOST.octets());
    let local = format!(": {ip:08X}:{port:04X} ");
    // A socket can be missed while others come and go.
    let found = (0..100).find_map(|_| {
        let table = std::fs::read_to_string("/proc/net/udp").unwrap();
        let line = table.lines().find(|line| line.contains(&local))?;
        line.split_whitespace().last()?.parse().ok()
    });
    found.unwrap()
}
