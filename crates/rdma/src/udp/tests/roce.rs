//! Our RoCE endpoints against a scripted peer.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::UdpSocket;
use tokio::time::timeout;

use super::buffers::SMALL_BUFFER_BYTES;
use super::peer::{LOCAL_IP, PEER_IP, Peer, SERVICE, TIMEOUT, params, received};
use crate::ib::cm::message::{CmBody, Guid, Rejected};
use crate::ib::{Mtu, Qpn};
use crate::udp::endpoint::HALF_OPEN_MAX;
use crate::udp::socket::BUFFER_BYTES_WANTED;
use crate::{Config, Connection, Error, Listener, Provider, RejectReason};

const STANDARD: Guid = Guid(0x5054_00FF_FE12_3456);

#[tokio::test]
async fn a_standard_client_is_answered_on_the_standard_port_and_may_send_from_any() {
    let (peer, _) = Peer::with_local_socket().await;
    let (mut listener, server) = peer.listen();
    let sender = Peer::new().await;
    sender.request(server, 1, STANDARD).await;
    let request = listener.accept().await.unwrap();
    let origin = crate::Origin::Udp {
        local: server,
        peer: (PEER_IP, sender.port()).into(),
        answered: (PEER_IP, peer.port()).into(),
    };
    assert_eq!(request.origin(), origin);
    let mut connection = request.accept(b"").unwrap();
    Peer::new()
        .await
        .send_first_message(server, &peer.receive_reply().await, b"hello")
        .await;
    assert_eq!(received(&mut connection).await, "hello");
}

#[tokio::test]
async fn a_flitfs_clients_packets_are_accepted_only_from_the_socket_that_connected() {
    let (mut listener, server) = { Peer::with_local_socket().await.0 }.listen();
    let peer = Peer::new().await;
    let neighbour = Peer::new().await;
    peer.request(server, 1, Guid::random()).await;
    let mut connection = listener.accept().await.unwrap().accept(b"").unwrap();
    let params = peer.receive_reply().await;
    neighbour
        .send_first_message(server, &params, b"neighbour")
        .await;
    peer.send_first_message(server, &params, b"peer").await;
    assert_eq!(received(&mut connection).await, "peer");
}

#[tokio::test]
async fn messages_for_unknown_connections_are_answered() {
    let (peer, _) = Peer::with_local_socket().await;
    let (_listener, server) = peer.listen();
    peer.send_cm(
        server,
        1,
        2,
        CmBody::DisconnectRequest(Qpn::new(2), STANDARD),
    )
    .await;
    let (answer, _) = peer.receive_cm(Some).await;
    assert_eq!(
        (answer.sender, answer.receiver, answer.body),
        (2, 1, CmBody::DisconnectReply)
    );
    peer.send_cm(server, 1, 2, CmBody::Reply(params(STANDARD)))
        .await;
    assert_eq!(peer.receive_rejection().await, RejectReason::STALE);
}

#[tokio::test]
async fn half_open_connections_are_bounded_and_a_repeated_request_is_not_a_new_one() {
    let (peer, _) = Peer::with_local_socket().await;
    let (mut listener, server) = peer.listen();
    let mut requests = Vec::new();
    for id in 1..=HALF_OPEN_MAX as u32 {
        peer.request(server, id, STANDARD).await;
        peer.request(server, id, STANDARD).await;
        requests.push(listener.accept().await.unwrap());
    }
    peer.request(server, u32::MAX, STANDARD).await;
    let (answer, _) = peer.receive_cm(Some).await;
    assert_eq!(
        (answer.receiver, answer.body),
        (
            u32::MAX,
            CmBody::Reject(Rejected::Request, RejectReason::NO_RESOURCES)
        )
    );
}

#[tokio::test]
async fn connections_to_standard_servers_share_the_standard_port_and_the_last_frees_it() {
    let (peer, _) = Peer::with_local_socket().await;
    let standard = SocketAddr::from((LOCAL_IP, peer.port()));
    let mut connections = Vec::new();
    let mut known = 0;
    for text in ["one", "two"] {
        let connecting = peer.connect(peer.config());
        let ((id, client, _), source) = peer.receive_request(known).await;
        assert_eq!(source, standard);
        Peer::new()
            .await
            .send_cm(standard, id + 1, id, CmBody::Reply(params(STANDARD)))
            .await;
        connections.push((connecting.await.unwrap().unwrap(), client, text));
        known = id;
    }
    for (mut connection, client, text) in connections {
        assert!(UdpSocket::bind(standard).await.is_err());
        peer.send_first_message(standard, &client, text.as_bytes())
            .await;
        assert_eq!(received(&mut connection).await, text);
    }
    UdpSocket::bind(standard).await.unwrap();
}

#[tokio::test]
async fn a_flitfs_server_on_another_host_leaves_the_standard_port_free() {
    let config = { Peer::with_local_socket().await.0 }.config();
    let mut listener =
        Listener::bind(Provider::Roce, (PEER_IP, SERVICE).into(), &config, &[]).unwrap();
    let connect = Connection::connect(Provider::Roce, (PEER_IP, SERVICE).into(), &config, b"");
    let (client, server) = tokio::join!(connect, async { listener.accept().await?.accept(b"") });
    let _client = client.unwrap();
    let server = server.unwrap();
    assert_ne!(server.peer_addr().port(), config.udp_port);
    UdpSocket::bind((LOCAL_IP, config.udp_port)).await.unwrap();
}

#[tokio::test]
async fn a_taken_standard_port_is_named_as_the_cause() {
    let (peer, taken) = Peer::with_local_socket().await;
    let config = Config {
        connect_timeout: Duration::from_millis(50),
        ..peer.config()
    };
    let error = peer.connect(config).await.unwrap().unwrap_err();
    assert!(
        matches!(error, Error::ReplyPortTaken { addr } if addr == taken.local_addr().unwrap()),
        "{error}"
    );
}

#[tokio::test]
async fn a_rejected_mtu_is_halved() {
    let (peer, _taken) = Peer::with_local_socket().await;
    let connecting = peer.connect(peer.config());
    let mut known = 0;
    for bytes in [4096, 2048, 1024, 512, 256] {
        let ((id, _, route), source) = peer.receive_request(known).await;
        assert_eq!(route.mtu.map(Mtu::bytes), Some(bytes));
        peer.send_cm(
            source,
            0,
            id,
            CmBody::Reject(Rejected::Request, RejectReason::BAD_MTU),
        )
        .await;
        known = id;
    }
    assert!(matches!(
        connecting.await.unwrap(),
        Err(Error::Rejected(RejectReason::BAD_MTU))
    ));
}

#[tokio::test]
async fn a_small_buffer_lowers_the_mtu_toward_a_standard_server_only() {
    BUFFER_BYTES_WANTED.set(SMALL_BUFFER_BYTES);
    let (peer, _) = Peer::with_local_socket().await;
    let _connecting = peer.connect(peer.config());
    let ((id, _, route), source) = peer.receive_request(0).await;
    assert_eq!(route.mtu.map(Mtu::bytes), Some(1024));
    let redirect = CmBody::Reject(Rejected::Request, RejectReason::PORT_REDIRECT);
    peer.send_cm(source, 0, id, redirect).await;
    let ((.., route), _) = peer.receive_request(id).await;
    assert_eq!(route.mtu.map(Mtu::bytes), Some(4096));
}

/// A connection to a flitfs server that then disappears without a word, and that server's settings.
async fn connection_to_vanished_server() -> (Connection, Config) {
    let (peer, _taken) = Peer::with_local_socket().await;
    let connecting = peer.connect(Config {
        peer_timeout: 100 * TIMEOUT,
        ..peer.config()
    });
    let ((id, ..), source) = peer.receive_request(0).await;
    peer.send_cm(source, 1, id, CmBody::Reply(params(Guid::random())))
        .await;
    peer.receive_cm(|message| (message.body == CmBody::ReadyToUse).then_some(()))
        .await;
    (connecting.await.unwrap().unwrap(), peer.config())
}

#[tokio::test]
async fn an_idle_client_notices_that_its_server_was_killed() {
    let (mut connection, _) = connection_to_vanished_server().await;
    assert!(matches!(
        timeout(TIMEOUT, connection.completion()).await,
        Ok(Err(Error::PeerVanished))
    ));
}

#[tokio::test]
async fn a_client_notices_that_its_server_was_restarted() {
    let (mut connection, config) = connection_to_vanished_server().await;
    let _listener =
        Listener::bind(Provider::Roce, (PEER_IP, SERVICE).into(), &config, &[]).unwrap();
    connection.send(1, "anyone?".into(), None);
    assert!(matches!(
        timeout(TIMEOUT, connection.completion()).await,
        Ok(Err(Error::Disconnected))
    ));
}

#[tokio::test]
async fn every_loop_of_a_server_notices_killed_clients() {
    let config = Config {
        udp_port: 0,
        peer_timeout: 100 * TIMEOUT,
        ..Config::default()
    };
    let loops = vec![tokio::runtime::Handle::current(); 4];
    let mut listener =
        Listener::bind(Provider::Roce, (LOCAL_IP, SERVICE).into(), &config, &loops).unwrap();
    let server = SocketAddr::from((LOCAL_IP, listener.udp_port().unwrap()));
    for id in 1..=12 {
        let peer = Peer::new().await;
        peer.request(server, id, Guid::random()).await;
        let mut connection = listener.accept().await.unwrap().accept(b"").unwrap();
        peer.send_first_message(server, &peer.receive_reply().await, b"last words")
            .await;
        drop(peer);
        assert_eq!(received(&mut connection).await, "last words");
        assert!(matches!(
            timeout(TIMEOUT, connection.completion()).await,
            Ok(Err(Error::PeerVanished))
        ));
    }
}
