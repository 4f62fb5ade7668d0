//! What only some providers have: UC, immediate data, atomics, counters, and queue pairs that are
//! connected out of band.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use bytes::Bytes;
use flitfs_rdma::{
    Completion, Config, Connection, Error, Key, Listener, Parameters, Provider, QueuePair,
    RejectReason, Segment, Status,
};
use flitfs_runtime::Buffer;
use flitfs_test_support::{TIMEOUT, pattern};

#[derive(Clone, Copy, Debug)]
enum Subject {
    Pair,
    OutOfBand,
    Managed(Provider),
}

const SUBJECTS: [Subject; 4] = [
    Subject::Pair,
    Subject::OutOfBand,
    Subject::Managed(Provider::Roce),
    Subject::Managed(Provider::Opa),
];

#[tokio::test]
async fn immediate_data_arrives_with_sends_and_writes() {
    for (subject, unreliable) in SUBJECTS.into_iter().flat_map(|s| [(s, false), (s, true)]) {
        let (mut a, mut b) = subject.connect(&config(unreliable)).await;
        assert_eq!([a.is_reliable(), b.is_reliable()], [!unreliable; 2]);
        for len in [0, 1, 4096, 20_003] {
            let to = b.expose_writable(b.pool().take(len)).unwrap();
            a.send_with_immediate(1, pattern(len), 7);
            a.write_with_immediate(2, pattern(len), to, u32::MAX);
            assert!(matches!(next(&mut a).await, Completion::Sent { id: 1 }));
            assert!(matches!(next(&mut a).await, Completion::Sent { id: 2 }));
            assert!(matches!(
                next(&mut b).await,
                Completion::ReceivedImmediate { data, immediate: 7 } if data == pattern(len)
            ));
            assert!(matches!(
                next(&mut b).await,
                Completion::Written { len, immediate: u32::MAX } if len == to.len
            ));
            assert_eq!(*take_back(&mut b, to).await, pattern(len));
        }
    }
}

#[tokio::test]
async fn atomics_return_the_value_before() {
    for subject in SUBJECTS {
        let (mut a, mut b) = subject.connect(&config(false)).await;
        let numbers = |pair: [u64; 2]| pair.map(u64::to_ne_bytes).concat();
        let first = b
            .expose_atomic(b.pool().copy_from(&numbers([5, 6])))
            .unwrap();
        let second = Segment {
            addr: first.addr + 8,
            len: 8,
            ..first
        };
        a.compare_and_swap(0, first, 4, 10);
        a.compare_and_swap(1, first, 5, 20);
        a.fetch_and_add(2, second, u64::MAX);
        for expected in [(0, 5), (1, 5), (2, 6)] {
            let completion = next(&mut a).await;
            assert!(
                matches!(completion, Completion::Atomic { id, original } if (id, original) == expected)
            );
        }
        assert_eq!(*take_back(&mut b, first).await, numbers([20, 5]));
    }
}

#[tokio::test]
async fn uc_drops_a_message_that_it_cannot_place_and_stays_connected() {
    for subject in SUBJECTS {
        let (mut a, mut b) = subject.connect(&config(true)).await;
        a.send(0, pattern(RECEIVE_BYTES + 1), None);
        a.write(pattern(1), NOWHERE);
        a.send(0, pattern(9), None);
        assert!(
            matches!(next(&mut b).await, Completion::Received { data, .. } if data == pattern(9))
        );
        assert_eq!(b.counters().unwrap().drops, 2, "{subject:?}");
    }
}

/// Both ends are on one thread, so nothing reads the socket while the sender fills it.
#[tokio::test]
async fn a_uc_message_may_be_longer_than_the_socket_buffer() {
    for subject in SUBJECTS
        .into_iter()
        .filter(|s| matches!(s, Subject::Managed(_)))
    {
        let (mut a, mut b) = subject.connect(&config(true)).await;
        let data = Bytes::from(vec![7; 12 << 20]);
        let to = b.expose_writable(b.pool().take(data.len())).unwrap();
        a.write_with_immediate(0, data.clone(), to, 0);
        assert!(matches!(next(&mut b).await, Completion::Written { .. }));
        assert!(*take_back(&mut b, to).await == data);
        a.close().await;
        assert!(matches!(b.completion().await, Err(Error::Disconnected)));
    }
}

#[tokio::test]
async fn what_needs_rc_ends_a_uc_connection() {
    let posts: [fn(&mut Connection); 3] = [
        |c| c.read(0, c.pool().take(8), vec![(0, NOWHERE)]),
        |c| c.fetch_and_add(0, NOWHERE, 1),
        |c| c.send(0, pattern(1), Some(NOWHERE.key)),
    ];
    for (subject, post) in SUBJECTS
        .into_iter()
        .flat_map(|s| posts.map(|post| (s, post)))
    {
        let (mut a, _b) = subject.connect(&config(true)).await;
        assert!(!a.supports_remote_invalidation());
        post(&mut a);
        let error = a.completion().await.unwrap_err();
        assert!(
            matches!(error, Error::Failed(Status::NeedsReliable)),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_listener_takes_uc_only_if_told_to_and_rc_always() {
    let (rc, uc) = (config(false), config(true));
    let refused = connect(Provider::Roce, &uc, &rc).await.unwrap_err();
    assert!(matches!(
        refused,
        Error::Rejected(RejectReason::BAD_TRANSPORT)
    ));
    let (a, b) = connect(Provider::Roce, &rc, &uc).await.unwrap();
    assert!(a.is_reliable() && b.is_reliable());
}

#[tokio::test]
async fn a_provider_without_uc_or_atomics_says_so() {
    for provider in [Provider::Iwarp, Provider::Verbs] {
        let connecting = Connection::connect(provider, ANY_PORT, &config(true), &[]).await;
        let listening = Listener::bind(provider, ANY_PORT, &config(true), &[]);
        for error in [connecting.unwrap_err(), listening.unwrap_err()] {
            assert!(matches!(error, Error::NoUnreliable { .. }), "{error}");
        }
    }
    let (mut a, _b) = Subject::Managed(Provider::Iwarp)
        .connect(&config(false))
        .await;
    assert_eq!(a.counters(), None);
    let exposing = a.expose_atomic(a.pool().take(8));
    a.send_with_immediate(0, pattern(1), 0);
    for error in [exposing.unwrap_err(), a.completion().await.unwrap_err()] {
        assert!(
            matches!(error, Error::Failed(Status::Unsupported)),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_queue_pair_refuses_parameters_out_of_range() {
    let bind = |addr| QueuePair::bind(addr, &config(false));
    let other = bind(ANY_PORT).unwrap();
    let good = other.parameters();
    let ipv6 = "[::1]:9".parse().unwrap();
    for (peer, mtu, what) in [
        (good, 1000, "MTU"),
        (good, 8192, "MTU"),
        (Parameters { qpn: 1, ..good }, 256, "number"),
        (
            Parameters {
                qpn: 1 << 24 | 5,
                ..good
            },
            256,
            "number",
        ),
        (
            Parameters {
                psn: 1 << 24,
                ..good
            },
            256,
            "PSN",
        ),
        (Parameters { addr: ipv6, ..good }, 256, "address"),
    ] {
        let error = bind(ANY_PORT).unwrap().connect(peer, mtu).unwrap_err();
        assert!(error.to_string().contains(what), "{error}");
    }
    assert!(matches!(bind(good.addr), Err(Error::UdpPortTaken { .. })));
    assert!(matches!(
        bind(([0; 4], 0).into()),
        Err(Error::BadParameter(_))
    ));
}

#[tokio::test]
async fn a_queue_pair_sends_nothing_of_its_own_accord() {
    let peer = UdpSocket::bind(ANY_PORT).unwrap();
    let config = Config {
        peer_timeout: Duration::from_millis(4),
        ..config(true)
    };
    let qp = QueuePair::bind(ANY_PORT, &config).unwrap();
    let addr = peer.local_addr().unwrap();
    let parameters = Parameters {
        addr,
        ..qp.parameters()
    };
    let mut connection = qp.connect(parameters, 256).unwrap();
    connection.send(0, pattern(4), None);
    // The driver reads the real clock. It gets several peer timeouts in which to send a probe.
    tokio::time::sleep(Duration::from_millis(20)).await;
    connection.close().await;
    let mut datagram = [0; 64];
    peer.recv(&mut datagram).unwrap();
    assert_eq!(datagram[0], 0x24, "UC SEND ONLY");
    peer.set_nonblocking(true).unwrap();
    assert!(peer.recv(&mut datagram).is_err());
}

impl Subject {
    async fn connect(self, config: &Config) -> (Connection, Connection) {
        match self {
            Self::Pair => Connection::pair(config, b"", b""),
            Self::Managed(provider) => connect(provider, config, config).await.unwrap(),
            Self::OutOfBand => {
                let [a, b] = [(); 2].map(|()| QueuePair::bind(ANY_PORT, config).unwrap());
                let of_a = a.parameters();
                let of_b = b.parameters();
                (
                    a.connect(of_b, 4096).unwrap(),
                    b.connect(of_a, 4096).unwrap(),
                )
            }
        }
    }
}

async fn connect(
    provider: Provider,
    client: &Config,
    server: &Config,
) -> Result<(Connection, Connection), Error> {
    let mut listener = Listener::bind(provider, ANY_PORT, server, &[])?;
    let addr = listener.local_addr();
    let mut client = client.clone();
    client.udp_port = listener.udp_port().unwrap_or_default();
    client.opa.udp_port = client.udp_port;
    let accept = async { listener.accept().await?.accept(&[]) };
    tokio::try_join!(Connection::connect(provider, addr, &client, &[]), accept)
}

fn config(unreliable: bool) -> Config {
    let mut config = Config {
        unreliable,
        udp_port: 0,
        receive_bytes: RECEIVE_BYTES,
        ..Config::default()
    };
    config.opa.udp_port = 0;
    config
}

async fn next(connection: &mut Connection) -> Completion {
    let completion = tokio::time::timeout(TIMEOUT, connection.completion());
    completion.await.expect("nothing arrived").unwrap()
}

async fn take_back(connection: &mut Connection, region: Segment) -> Buffer {
    connection.revoke(0, region.key);
    match next(connection).await {
        Completion::Revoked { buffer, .. } => buffer.unwrap(),
        other => panic!("{other:?}"),
    }
}

const ANY_PORT: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 0);
const NOWHERE: Segment = Segment {
    key: Key(0),
    len: 8,
    addr: 0,
};
const RECEIVE_BYTES: usize = 32 << 10;
