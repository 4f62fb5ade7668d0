//! What a listener promises.

use super::*;

pub(super) async fn a_wildcard_listener_answers_from_the_address_that_was_asked(subject: Subject) {
    let mut unbound = subject.client();
    let ip = &*unbound.addr.ip().to_string();
    let cases: &[_] = match unbound.addr.ip() {
        IpAddr::V4(_) if subject.is_device() => &[("0.0.0.0", ip), ("::", ip)],
        IpAddr::V4(_) => &[("0.0.0.0", "127.0.0.3"), ("::", "127.0.0.3")],
        IpAddr::V6(_) => &[("::", ip)],
    };
    for (wildcard, ip) in cases {
        unbound.addr.set_ip(wildcard.parse().unwrap());
        let Server {
            mut listener,
            mut client,
        } = unbound.listen(2).unwrap();
        client.addr.set_ip(ip.parse().unwrap());
        let accept = async {
            let request = listener.accept().await?;
            let (port, local, peer) = match request.origin() {
                Origin::Udp { local, peer, .. } => (client.config.udp_port, local, peer),
                Origin::Tcp { local, peer } => (client.addr.port(), local, peer),
                Origin::Device => {
                    assert_eq!(request.peer_addr().ip(), client.addr.ip());
                    return request.accept(b"");
                }
                other => panic!("{other:?}"),
            };
            assert_eq!(local, SocketAddr::new(client.addr.ip(), port));
            assert_eq!(
                (peer, peer.is_ipv4()),
                (request.peer_addr(), local.is_ipv4())
            );
            request.accept(b"")
        };
        let (mut a, mut b) = tokio::try_join!(client.connect(b""), accept).unwrap();
        assert_alive(&mut a, &mut b).await;
    }
}

pub(super) async fn many_connections_on_many_loops_outlive_their_listener(subject: Subject) {
    let mut server = subject.listen(3);
    let mut connections = Vec::new();
    for _ in 0..24 {
        connections.push(server.connect().await);
    }
    drop(server);
    for (mut a, mut b) in connections {
        assert_alive(&mut a, &mut b).await;
    }
}

pub(super) async fn a_port_is_free_as_soon_as_the_listener_and_its_connections_are_gone(
    subject: Subject,
) {
    let mut server = subject.listen(2);
    let (connected, accepted) = server.connect().await;
    let Server { listener, client } = server;
    let is_taken = || match client.listen(2) {
        Err(Error::Io(error)) => error.kind() == ErrorKind::AddrInUse,
        other => matches!(
            other,
            Err(Error::UdpPortTaken { .. } | Error::OpaPortTaken { .. })
        ),
    };
    assert!(is_taken());
    drop(listener);
    // Connections over UDP share their listener's socket.
    assert!(!client.is_over_udp() || is_taken());
    connected.close().await;
    assert!(!client.is_over_udp() || UdpSocket::bind(accepted.peer_addr()).is_ok());
    drop(accepted);
    let (mut a, mut b) = client.listen(2).unwrap().connect().await;
    assert_alive(&mut a, &mut b).await;
}

pub(super) async fn a_failure_to_connect_names_its_cause(subject: Subject) {
    let Server {
        mut listener,
        client,
    } = subject.listen(2);
    let fail = async |client: &Client, data| client.connect(data).await.unwrap_err();
    let reject = async { listener.accept().await.unwrap().reject() };
    let (error, ()) = tokio::join!(fail(&client, b""), reject);
    assert!(
        matches!(error, Error::Rejected(RejectReason::REFUSED)),
        "{error}"
    );

    let Error::PrivateDataTooLong { len: 600, max } = fail(&client, &[0; 600]).await else {
        panic!()
    };
    assert_eq!(
        max,
        if client.provider == Provider::Iwarp {
            508
        } else {
            56
        }
    );

    let mut other = client.clone();
    other.config.connect_timeout = Duration::from_millis(30);
    let error = fail(&other, b"").await;
    assert!(matches!(error, Error::ConnectTimeout { .. }), "{error}");
    if client.is_over_udp() {
        other = client.clone();
        other.addr.set_port(1);
        let expected = "connection rejected: nothing listens on that RDMA port";
        assert_eq!(fail(&other, b"").await.to_string(), expected);
    }

    drop(listener);
    let error = fail(&client, b"").await;
    let is_expected = if subject.is_device() {
        matches!(error, Error::Rejected(RejectReason::NO_LISTENER))
    } else {
        matches!(
            error,
            Error::Refused { .. } | Error::OpaRefused { .. } | Error::TcpRefused { .. }
        )
    };
    assert!(is_expected, "{error}");
}

pub(super) async fn a_runtime_that_shuts_down_ends_its_connections(subject: Subject) {
    let on_another_runtime = move || {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let mut server = subject.listen(1);
            let ends = server.connect().await;
            (server, ends)
        })
    };
    let (mut server, (mut a, mut b)) = thread::spawn(on_another_runtime).join().unwrap();
    assert!(matches!(next(&mut a).await, Err(Error::LoopStopped)));
    assert!(matches!(next(&mut b).await, Err(Error::LoopStopped)));
    assert!(matches!(
        server.listener.accept().await,
        Err(Error::LoopStopped)
    ));
}
