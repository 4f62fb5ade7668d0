//! `ibv_rc_pingpong` and `ibv_uc_pingpong`, which trade parameters over TCP and then Sends.
//!
//! They send from the buffer that they receive into, so each message of ours must come back as it
//! was. Their own check, `-c`, wants a zero at the start of each page.

use std::net::{Ipv6Addr, SocketAddr};

use flitfs_rdma::{Config, Connection, Parameters, QueuePair};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{addr, receive, run_both_ends, text, when_listening};
use crate::harness::Lab;

pub(super) fn in_every_way(lab: &Lab) {
    for (service, unreliable) in [("rc", false), ("uc", true)] {
        for (is_client, size, mtu) in [(true, 9001, 1024), (false, 9002, 4096)] {
            let server = if is_client { "" } else { lab.host_address() };
            let script = format!(
                "$limit ibv_{service}_pingpong -g 1 -e -c -n {ROUNDS} -s {size} -m {mtu} {server}"
            );
            let config = Config {
                unreliable,
                receive_bytes: size,
                ..Config::default()
            };
            let printed = run_both_ends(lab, &script, async {
                let (connection, _tcp) = connect(lab, is_client, &config, mtu).await;
                play(connection, is_client, size).await;
            });
            let has_finished = printed.contains(&format!("{ROUNDS} iters in"));
            assert!(has_finished && !printed.contains("invalid"), "{printed}");
        }
    }
}

async fn play(mut connection: Connection, is_client: bool, size: usize) {
    let starts_page = |index: usize| index.is_multiple_of(4096);
    if !is_client {
        let first = receive(&mut connection).await;
        let expected = (0..size).map(|index| if starts_page(index) { 0 } else { 0x7B });
        assert_eq!(first, Vec::from_iter(expected));
    }
    for round in 1..=ROUNDS {
        let ping = text(round, size, starts_page);
        connection.send(0, ping.clone(), None);
        if is_client || round < ROUNDS {
            assert_eq!(receive(&mut connection).await, ping);
        }
    }
    connection.close().await;
}

/// The client tells its parameters, hears the server's, and says that it is done.
pub(super) async fn connect(
    lab: &Lab,
    is_client: bool,
    config: &Config,
    mtu: usize,
) -> (Connection, TcpStream) {
    let qp = QueuePair::bind(addr(lab.host_address(), config.udp_port), config).unwrap();
    let mut tcp = if is_client {
        let server = addr(lab.guest_address(), PORT);
        when_listening(|| TcpStream::connect(server)).await
    } else {
        let listener = TcpListener::bind(addr(lab.host_address(), PORT)).await;
        listener.unwrap().accept().await.unwrap().0
    };
    tcp.write_all(&encode(qp.parameters())).await.unwrap();
    let mut theirs = [0; 52];
    tcp.read_exact(&mut theirs).await.unwrap();
    let connection = qp.connect(decode(&theirs, config.udp_port), mtu).unwrap();
    if is_client {
        tcp.write_all(b"done\0").await.unwrap();
    } else {
        tcp.read_exact(&mut [0; 5]).await.unwrap();
    }
    (connection, tcp)
}

/// LID, queue pair number, PSN and GID, in hexadecimal.
fn encode(Parameters { addr, qpn, psn, .. }: Parameters) -> Vec<u8> {
    let SocketAddr::V4(addr) = addr else {
        panic!("the link is IPv4")
    };
    let gid = addr.ip().to_ipv6_mapped().to_bits();
    format!("0000:{qpn:06x}:{psn:06x}:{gid:032x}\0").into()
}

fn decode(message: &[u8], udp_port: u16) -> Parameters {
    let fields = str::from_utf8(message)
        .unwrap()
        .trim_end_matches('\0')
        .split(':');
    let fields = Vec::from_iter(fields.map(|field| u128::from_str_radix(field, 16).unwrap()));
    Parameters {
        addr: (Ipv6Addr::from_bits(fields[3]), udp_port).into(),
        qpn: fields[1] as u32,
        psn: fields[2] as u32,
        responder_resources: 1,
    }
}

pub(super) const PORT: u16 = 18515;
const ROUNDS: usize = 20;
