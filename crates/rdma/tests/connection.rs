//! The connection API, on the in-process pair and on RoCE over loopback.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use bytes::Bytes;
use flitfs_rdma::{
    Completion, Config, Connection, Error, Key, Listener, Origin, Provider, RejectReason, Status,
};
use tokio::runtime::{Builder, Handle};

struct Server {
    listener: Listener,
    config: Config,
}

impl Server {
    fn new(ip: &str, loops: usize) -> Self {
        let mut config = Config {
            udp_port: 0,
            receive_depth: 4,
            connect_timeout: PATIENCE,
            ..Config::default()
        };
        let loops = vec![Handle::current(); loops];
        let listener = Listener::bind(Provider::Roce, service(ip), &config, &loops).unwrap();
        config.udp_port = listener.udp_port().unwrap();
        Self { listener, config }
    }

    /// The client's end, then the server's.
    async fn connect(&mut self, ip: &str) -> (Connection, Connection) {
        let connect = Connection::connect(Provider::Roce, service(ip), &self.config, b"client");
        let accept = async { self.listener.accept().await?.accept(b"server") };
        tokio::try_join!(connect, accept).unwrap()
    }
}

const PATIENCE: Duration = Duration::from_secs(20);

fn service(ip: &str) -> SocketAddr {
    SocketAddr::new(ip.parse().unwrap(), 20049)
}

/// One connection of each kind. Their listeners are gone.
async fn every_kind() -> [(Connection, Connection); 3] {
    let config = Config {
        receive_depth: 4,
        ..Config::default()
    };
    [
        Connection::pair(&config, b"client", b"server"),
        Server::new("127.0.0.1", 1).connect("127.0.0.1").await,
        Server::new("::1", 2).connect("::1").await,
    ]
}

/// The next completion that is not a `Sent`.
async fn next(connection: &mut Connection) -> Result<Completion, Error> {
    loop {
        match tokio::time::timeout(PATIENCE, connection.completion())
            .await
            .unwrap()
        {
            Ok(Completion::Sent { .. }) => {}
            other => return other,
        }
    }
}

async fn received(connection: &mut Connection) -> (Bytes, Option<Key>) {
    match next(connection).await {
        Ok(Completion::Received { data, invalidated }) => (data, invalidated),
        other => panic!("{other:?}"),
    }
}

async fn assert_alive(a: &mut Connection, b: &mut Connection) {
    a.send(1, "ping".into(), None);
    assert_eq!(received(b).await.0, "ping");
    b.send(1, "pong".into(), None);
    assert_eq!(received(a).await.0, "pong");
}

fn pattern(len: usize) -> Bytes {
    let mut data = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut data);
    data.into()
}

#[tokio::test]
async fn each_end_gets_the_others_private_data() {
    for (client, server) in every_kind().await {
        assert!(client.peer_private_data().starts_with(b"server"));
        assert!(server.peer_private_data().starts_with(b"client"));
    }
}

#[tokio::test]
async fn sends_beyond_the_receive_depth_wait_for_the_receiver() {
    for (mut a, mut b) in every_kind().await {
        let lengths = (0..20).chain(4090..=4096);
        lengths
            .clone()
            .for_each(|len| a.send(len as u64, pattern(len), None));
        for len in lengths.clone() {
            assert_eq!(received(&mut b).await, (pattern(len), None));
        }
        for len in lengths {
            assert!(
                matches!(a.completion().await, Ok(Completion::Sent { id }) if id == len as u64)
            );
        }
    }
}

#[tokio::test]
async fn a_write_is_in_place_when_the_send_after_it_arrives() {
    for (mut a, mut b) in every_kind().await {
        for len in [0, 1, 4095, 4096, 4097, 8192, 70_001, 5 << 20] {
            let segment = b.expose_writable(b.pool().take(len)).unwrap();
            a.write(pattern(len), segment);
            a.send(1, "done".into(), Some(segment.key));
            assert_eq!(received(&mut b).await.1, Some(segment.key));
            b.revoke(2, segment.key);
            let Ok(Completion::Revoked {
                id: 2,
                buffer: Some(buffer),
            }) = next(&mut b).await
            else {
                panic!()
            };
            assert!(*buffer == pattern(len), "{len} bytes");
        }
    }
}

#[tokio::test]
async fn a_read_gathers_its_parts() {
    for (mut a, mut b) in every_kind().await {
        let sources = [3, 0, 4096, 3 << 20, 70_001].map(pattern);
        let (mut parts, mut len) = (Vec::new(), 0);
        for source in &sources {
            parts.push((len, a.expose_readable(source.clone()).unwrap()));
            len += source.len();
        }
        b.read(7, b.pool().take(len), parts);
        let Ok(Completion::Read { id: 7, buffer }) = next(&mut b).await else {
            panic!()
        };
        assert!(*buffer == sources.concat());
    }
}

#[tokio::test]
async fn a_key_is_no_good_on_another_connection() {
    let mut server = Server::new("127.0.0.1", 1);
    let (mut owner, mut owner_peer) = server.connect("127.0.0.1").await;
    let segment = owner_peer.expose_readable("secret".into()).unwrap();
    for (mut a, mut b) in every_kind()
        .await
        .into_iter()
        .chain([server.connect("127.0.0.1").await])
    {
        a.read(1, a.pool().take(6), vec![(0, segment)]);
        assert!(matches!(
            next(&mut a).await,
            Err(Error::Failed(Status::RemoteAccess))
        ));
        assert!(matches!(
            next(&mut b).await,
            Err(Error::Failed(Status::LocalAccess))
        ));
    }
    assert_alive(&mut owner, &mut owner_peer).await;
}

#[tokio::test]
async fn what_was_sent_before_closing_or_dropping_arrives_before_the_end() {
    for is_orderly in [true, false] {
        for (mut a, mut b) in every_kind().await {
            let len = if is_orderly { 200_000 } else { 100 };
            let segment = b.expose_writable(b.pool().take(len)).unwrap();
            a.write(pattern(len), segment);
            a.send(1, "goodbye".into(), None);
            if is_orderly {
                a.close().await
            } else {
                drop(a)
            }
            assert_eq!(received(&mut b).await.0, "goodbye");
            b.revoke(2, segment.key);
            assert!(
                matches!(next(&mut b).await, Ok(Completion::Revoked { buffer: Some(buffer), .. }) if *buffer == pattern(len))
            );
            assert!(matches!(next(&mut b).await, Err(Error::Disconnected)));
        }
    }
}

#[tokio::test]
async fn a_wildcard_listener_answers_from_the_address_that_was_asked() {
    for (wildcard, ip) in [("0.0.0.0", "127.0.0.3"), ("::", "127.0.0.3"), ("::", "::1")] {
        let Server {
            mut listener,
            config,
        } = Server::new(wildcard, 2);
        let connect = Connection::connect(Provider::Roce, service(ip), &config, b"");
        let accept = async {
            let request = listener.accept().await?;
            let Origin::Udp { local, peer } = request.origin() else {
                panic!()
            };
            assert_eq!(local, SocketAddr::new(service(ip).ip(), config.udp_port));
            assert_eq!(
                (peer, peer.is_ipv4()),
                (request.peer_addr(), local.is_ipv4())
            );
            request.accept(b"")
        };
        let (mut a, mut b) = tokio::try_join!(connect, accept).unwrap();
        assert_alive(&mut a, &mut b).await;
    }
}

#[tokio::test]
async fn many_clients_are_steered_to_their_own_loops() {
    let mut server = Server::new("127.0.0.1", 3);
    let mut connections = Vec::new();
    for _ in 0..24 {
        connections.push(server.connect("127.0.0.1").await);
    }
    drop(server);
    for (mut a, mut b) in connections {
        assert_alive(&mut a, &mut b).await;
    }
}

#[tokio::test]
async fn a_port_is_taken_until_the_listener_and_its_connections_are_gone() {
    let mut server = Server::new("127.0.0.1", 2);
    let (client, accepted) = server.connect("127.0.0.1").await;
    let Server { listener, config } = server;
    let loops = [Handle::current(), Handle::current()];
    let bind = || Listener::bind(Provider::Roce, service("127.0.0.1"), &config, &loops);
    assert!(matches!(bind(), Err(Error::UdpPortTaken { .. })));
    drop(listener);
    assert!(matches!(bind(), Err(Error::UdpPortTaken { .. })));

    client.close().await;
    UdpSocket::bind(accepted.peer_addr()).unwrap();
    drop(accepted);
    let (mut a, mut b) = Server {
        listener: bind().unwrap(),
        config,
    }
    .connect("127.0.0.1")
    .await;
    assert_alive(&mut a, &mut b).await;
}

#[tokio::test]
async fn a_failure_to_connect_names_its_cause() {
    for ip in ["127.0.0.1", "::1"] {
        let Server {
            mut listener,
            config,
        } = Server::new(ip, 2);
        let connect = async |addr, config, data| {
            Connection::connect(Provider::Roce, addr, config, data)
                .await
                .unwrap_err()
        };

        let (error, ()) = tokio::join!(connect(service(ip), &config, b""), async {
            listener.accept().await.unwrap().reject()
        });
        assert!(
            matches!(error, Error::Rejected(RejectReason::REFUSED)),
            "{error}"
        );
        let error = connect(SocketAddr::new(service(ip).ip(), 1), &config, b"").await;
        assert_eq!(
            error.to_string(),
            "connection rejected: nothing listens on that RDMA port"
        );
        let error = connect(service(ip), &config, &[0; 57]).await;
        assert!(
            matches!(error, Error::PrivateDataTooLong { len: 57, max: 56 }),
            "{error}"
        );
        let hasty = Config {
            connect_timeout: Duration::from_millis(30),
            ..config.clone()
        };
        let error = connect(service(ip), &hasty, b"").await;
        assert!(matches!(error, Error::ConnectTimeout { .. }), "{error}");
        drop(listener);
        let error = connect(service(ip), &config, b"").await;
        assert!(matches!(error, Error::Refused { .. }), "{error}");
    }
}

#[test]
fn a_runtime_that_shuts_down_ends_its_connections() {
    let runtime = || Builder::new_current_thread().enable_all().build().unwrap();
    let (mut server, (mut a, mut b)) = runtime().block_on(async {
        let mut server = Server::new("127.0.0.1", 1);
        let ends = server.connect("127.0.0.1").await;
        (server, ends)
    });
    runtime().block_on(async {
        assert!(matches!(next(&mut a).await, Err(Error::LoopStopped)));
        assert!(matches!(next(&mut b).await, Err(Error::LoopStopped)));
        assert!(matches!(
            server.listener.accept().await,
            Err(Error::LoopStopped)
        ));
    });
}
