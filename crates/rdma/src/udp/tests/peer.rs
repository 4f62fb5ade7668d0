//! Our endpoints against a scripted peer on a plain socket.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::net::UdpSocket;
use tokio::time::timeout;

use super::buffers::SMALL_BUFFER_BYTES;
use crate::addr::Path;
use crate::ib::cm::message::{Body, Guid, Message, Offer, Rejected, Route};
use crate::ib::packet::{Format, Operation, Packet, Position, Service};
use crate::ib::{Mtu, Psn, Qpn};
use crate::roce::{self, icrc};
use crate::udp::listen::HALF_OPEN_MAX;
use crate::udp::socket::BUFFER_BYTES_WANTED;
use crate::{Completion, Config, Connection, Error, Listener, Provider, RejectReason};

const HERE: Ipv4Addr = Ipv4Addr::LOCALHOST;
/// Loopback too, but packets to it leave from `HERE`, so it passes for another host.
const THERE: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
const STANDARD: Guid = Guid(0x5054_00FF_FE12_3456);
const SERVICE: u16 = 20049;
const PATIENCE: Duration = Duration::from_secs(20);

struct Peer(UdpSocket);

impl Peer {
    async fn new() -> Self {
        Self(UdpSocket::bind((THERE, 0)).await.unwrap())
    }

    /// A peer, and our end's socket on the same port.
    async fn facing() -> (Self, UdpSocket) {
        loop {
            let ours = UdpSocket::bind((HERE, 0)).await.unwrap();
            if let Ok(theirs) = UdpSocket::bind((THERE, ours.local_addr().unwrap().port())).await {
                return (Self(theirs), ours);
            }
        }
    }

    fn port(&self) -> u16 {
        self.0.local_addr().unwrap().port()
    }

    fn config(&self) -> Config {
        Config {
            udp_port: self.port(),
            connect_timeout: PATIENCE,
            ..Config::default()
        }
    }

    async fn send(&self, destination: SocketAddr, packet: Packet<impl AsRef<[u8]>>) {
        let mut bytes = Vec::new();
        packet.emit(Format::Roce, &mut bytes);
        let path = Path {
            source: self.0.local_addr().unwrap(),
            destination,
        };
        bytes.extend(icrc::compute(&path, 0x1234, &[&bytes]).to_le_bytes());
        self.0.send_to(&bytes, destination).await.unwrap();
    }

    async fn say(&self, to: SocketAddr, sender: u32, receiver: u32, body: Body) {
        self.send(
            to,
            Message {
                transaction: 1,
                sender,
                receiver,
                body,
            }
            .packet(),
        )
        .await;
    }

    async fn request(&self, to: SocketAddr, id: u32, guid: Guid) {
        let source = self.0.local_addr().unwrap();
        let route = Route {
            source,
            destination: to.ip(),
            port: Some(SERVICE),
            mtu: Some(Mtu::MAX),
            service: Some(Service::Reliable),
        };
        self.say(to, id, 0, Body::Request(offer(guid), route)).await;
    }

    async fn send_first_message(&self, to: SocketAddr, offer: &Offer, payload: &[u8]) {
        let operation = Operation::Send(Position::Only, None);
        self.send(
            to,
            Packet {
                ack_request: true,
                ..Packet::new(offer.qpn, offer.psn, operation, payload)
            },
        )
        .await;
    }

    /// Waits for a management message that `pick` wants, and says where it came from.
    async fn hear<T>(&self, pick: impl Fn(Message) -> Option<T>) -> (T, SocketAddr) {
        let mut buffer = [0; 512];
        loop {
            let (len, source) = timeout(PATIENCE, self.0.recv_from(&mut buffer))
                .await
                .unwrap()
                .unwrap();
            let path = Path {
                source,
                destination: self.0.local_addr().unwrap(),
            };
            let packet = roce::parse(&path, 0, &buffer[..len]).unwrap();
            if let Some(picked) = Message::parse(packet.payload).and_then(&pick) {
                return (picked, source);
            }
        }
    }

    async fn hear_reply(&self) -> Offer {
        self.hear(|message| {
            if let Body::Reply(offer) = message.body {
                Some(offer)
            } else {
                None
            }
        })
        .await
        .0
    }

    async fn hear_rejection(&self) -> RejectReason {
        self.hear(|message| {
            if let Body::Reject(_, reason) = message.body {
                Some(reason)
            } else {
                None
            }
        })
        .await
        .0
    }

    /// Waits for a REQ other than `known`.
    async fn hear_request(&self, known: u32) -> ((u32, Offer, Route), SocketAddr) {
        let pick = |message: Message| match message.body {
            Body::Request(offer, route) if message.sender != known => {
                Some((message.sender, offer, route))
            }
            _ => None,
        };
        self.hear(pick).await
    }

    fn connect(&self, config: Config) -> tokio::task::JoinHandle<Result<Connection, Error>> {
        tokio::spawn(async move {
            Connection::connect(Provider::Roce, (THERE, SERVICE).into(), &config, b"").await
        })
    }

    fn listen(&self) -> (Listener, SocketAddr) {
        let listener =
            Listener::bind(Provider::Roce, (HERE, SERVICE).into(), &self.config(), &[]).unwrap();
        (listener, (HERE, self.port()).into())
    }
}

fn offer(guid: Guid) -> Offer {
    let (qpn, psn) = (Qpn::new(17), Psn::new(5));
    Offer {
        guid,
        qpn,
        psn,
        responder_resources: 16,
        initiator_depth: 0,
        rnr_retry: 0,
        private_data: Vec::new(),
    }
}

async fn received(connection: &mut Connection) -> bytes::Bytes {
    match timeout(PATIENCE, connection.completion()).await.unwrap() {
        Ok(Completion::Received { data, .. }) => data,
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn a_standard_client_is_answered_on_the_standard_port_and_may_send_from_any() {
    let (peer, _) = Peer::facing().await;
    let (mut listener, server) = peer.listen();
    Peer::new().await.request(server, 1, STANDARD).await;
    let mut connection = listener.accept().await.unwrap().accept(b"").unwrap();
    Peer::new()
        .await
        .send_first_message(server, &peer.hear_reply().await, b"hello")
        .await;
    assert_eq!(received(&mut connection).await, "hello");
}

#[tokio::test]
async fn a_flitfs_client_is_heard_only_from_the_socket_that_connected() {
    let (mut listener, server) = { Peer::facing().await.0 }.listen();
    let (peer, neighbour) = (Peer::new().await, Peer::new().await);
    peer.request(server, 1, Guid::random()).await;
    let mut connection = listener.accept().await.unwrap().accept(b"").unwrap();
    let offer = peer.hear_reply().await;
    neighbour
        .send_first_message(server, &offer, b"neighbour")
        .await;
    peer.send_first_message(server, &offer, b"peer").await;
    assert_eq!(received(&mut connection).await, "peer");
}

#[tokio::test]
async fn messages_for_unknown_connections_are_answered() {
    let (peer, _) = Peer::facing().await;
    let (_listener, server) = peer.listen();
    peer.say(server, 1, 2, Body::Disconnect(Qpn::new(2), STANDARD))
        .await;
    let (answer, _) = peer.hear(Some).await;
    assert_eq!(
        (answer.sender, answer.receiver, answer.body),
        (2, 1, Body::Disconnected)
    );
    peer.say(server, 1, 2, Body::Reply(offer(STANDARD))).await;
    assert_eq!(peer.hear_rejection().await, RejectReason::STALE);
}

#[tokio::test]
async fn half_open_connections_are_bounded_and_a_repeated_request_is_not_a_new_one() {
    let (peer, _) = Peer::facing().await;
    let (mut listener, server) = peer.listen();
    let mut requests = Vec::new();
    for id in 1..=HALF_OPEN_MAX as u32 {
        peer.request(server, id, STANDARD).await;
        peer.request(server, id, STANDARD).await;
        requests.push(listener.accept().await.unwrap());
    }
    peer.request(server, u32::MAX, STANDARD).await;
    let (answer, _) = peer.hear(Some).await;
    assert_eq!(
        (answer.receiver, answer.body),
        (
            u32::MAX,
            Body::Reject(Rejected::Request, RejectReason::NO_RESOURCES)
        )
    );
}

#[tokio::test]
async fn connections_to_standard_servers_share_the_standard_port_and_the_last_frees_it() {
    let (peer, _) = Peer::facing().await;
    let standard = SocketAddr::from((HERE, peer.port()));
    let (mut connections, mut known) = (Vec::new(), 0);
    for text in ["one", "two"] {
        let connecting = peer.connect(peer.config());
        let ((id, client, _), source) = peer.hear_request(known).await;
        assert_eq!(source, standard);
        Peer::new()
            .await
            .say(standard, id + 1, id, Body::Reply(offer(STANDARD)))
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
    let config = { Peer::facing().await.0 }.config();
    let mut listener =
        Listener::bind(Provider::Roce, (THERE, SERVICE).into(), &config, &[]).unwrap();
    let connect = Connection::connect(Provider::Roce, (THERE, SERVICE).into(), &config, b"");
    let (client, server) = tokio::join!(connect, async { listener.accept().await?.accept(b"") });
    let (_client, server) = (client.unwrap(), server.unwrap());
    assert_ne!(server.peer_addr().port(), config.udp_port);
    UdpSocket::bind((HERE, config.udp_port)).await.unwrap();
}

#[tokio::test]
async fn a_taken_standard_port_is_named_as_the_cause() {
    let (peer, taken) = Peer::facing().await;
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
    let (peer, _taken) = Peer::facing().await;
    let connecting = peer.connect(peer.config());
    let mut known = 0;
    for bytes in [4096, 2048, 1024, 512, 256] {
        let ((id, _, route), source) = peer.hear_request(known).await;
        assert_eq!(route.mtu.map(Mtu::bytes), Some(bytes));
        peer.say(
            source,
            0,
            id,
            Body::Reject(Rejected::Request, RejectReason::BAD_MTU),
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
    let (peer, _) = Peer::facing().await;
    let _connecting = peer.connect(peer.config());
    let ((id, _, route), source) = peer.hear_request(0).await;
    assert_eq!(route.mtu.map(Mtu::bytes), Some(1024));
    let redirect = Body::Reject(Rejected::Request, RejectReason::PORT_REDIRECT);
    peer.say(source, 0, id, redirect).await;
    let ((.., route), _) = peer.hear_request(id).await;
    assert_eq!(route.mtu.map(Mtu::bytes), Some(4096));
}

/// A connection to a flitfs server that then disappears without a word, and that server's settings.
async fn orphan() -> (Connection, Config) {
    let (peer, _taken) = Peer::facing().await;
    let connecting = peer.connect(Config {
        peer_timeout: 100 * PATIENCE,
        ..peer.config()
    });
    let ((id, ..), source) = peer.hear_request(0).await;
    peer.say(source, 1, id, Body::Reply(offer(Guid::random())))
        .await;
    peer.hear(|message| (message.body == Body::ReadyToUse).then_some(()))
        .await;
    (connecting.await.unwrap().unwrap(), peer.config())
}

#[tokio::test]
async fn an_idle_client_notices_that_its_server_was_killed() {
    let (mut connection, _) = orphan().await;
    assert!(matches!(
        timeout(PATIENCE, connection.completion()).await,
        Ok(Err(Error::PeerVanished))
    ));
}

#[tokio::test]
async fn a_client_notices_that_its_server_was_restarted() {
    let (mut connection, config) = orphan().await;
    let _listener = Listener::bind(Provider::Roce, (THERE, SERVICE).into(), &config, &[]).unwrap();
    connection.send(1, "anyone?".into(), None);
    assert!(matches!(
        timeout(PATIENCE, connection.completion()).await,
        Ok(Err(Error::Disconnected))
    ));
}

#[tokio::test]
async fn every_loop_of_a_server_notices_killed_clients() {
    let config = Config {
        udp_port: 0,
        peer_timeout: 100 * PATIENCE,
        ..Config::default()
    };
    let loops = vec![tokio::runtime::Handle::current(); 4];
    let mut listener =
        Listener::bind(Provider::Roce, (HERE, SERVICE).into(), &config, &loops).unwrap();
    let server = SocketAddr::from((HERE, listener.udp_port().unwrap()));
    for id in 1..=12 {
        let peer = Peer::new().await;
        peer.request(server, id, Guid::random()).await;
        let mut connection = listener.accept().await.unwrap().accept(b"").unwrap();
        peer.send_first_message(server, &peer.hear_reply().await, b"last words")
            .await;
        drop(peer);
        assert_eq!(received(&mut connection).await, "last words");
        assert!(matches!(
            timeout(PATIENCE, connection.completion()).await,
            Ok(Err(Error::PeerVanished))
        ));
    }
}
