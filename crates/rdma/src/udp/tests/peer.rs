//! A scripted peer on a plain socket.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use tokio::net::UdpSocket;
use tokio::time::timeout;

use crate::addr::Path;
use crate::ib::cm::message::{Body, Guid, Message, Offer, Route};
use crate::ib::packet::{Operation, Packet, Position, Service};
use crate::ib::{Mtu, Psn, Qpn};
use crate::udp::framing::{Framing, Link};
use crate::{Completion, Config, Connection, Error, Listener, Provider, RejectReason};

pub(super) const HERE: Ipv4Addr = Ipv4Addr::LOCALHOST;
/// Loopback too, but packets to it leave from `HERE`, so it passes for another host.
pub(super) const THERE: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
pub(super) const SERVICE: u16 = 20049;
pub(super) const PATIENCE: Duration = Duration::from_secs(20);

pub(super) struct Peer {
    socket: UdpSocket,
    pub(super) framing: Framing,
    pub(super) link: Link,
}

impl Peer {
    pub(super) async fn new() -> Self {
        Self::on(UdpSocket::bind((THERE, 0)).await.unwrap())
    }

    fn on(socket: UdpSocket) -> Self {
        let framing = Framing::Roce;
        let link = Link::Roce;
        Self {
            socket,
            framing,
            link,
        }
    }

    /// A peer, and our end's socket on the same port.
    pub(super) async fn facing() -> (Self, UdpSocket) {
        loop {
            let ours = UdpSocket::bind((HERE, 0)).await.unwrap();
            if let Ok(theirs) = UdpSocket::bind((THERE, ours.local_addr().unwrap().port())).await {
                return (Self::on(theirs), ours);
            }
        }
    }

    pub(super) fn port(&self) -> u16 {
        self.socket.local_addr().unwrap().port()
    }

    pub(super) fn config(&self) -> Config {
        Config {
            udp_port: self.port(),
            connect_timeout: PATIENCE,
            ..Config::default()
        }
    }

    pub(super) async fn send(&self, destination: SocketAddr, packet: Packet<Bytes>) {
        let path = Path {
            source: self.socket.local_addr().unwrap(),
            destination,
        };
        let mut link = self.link;
        let mut headers = Vec::new();
        let mut trailer = vec![0; link.emit_headers(&packet, &mut headers)];
        link.seal(&path, 0x1234, [&headers, &packet.payload], &mut trailer);
        let datagram = [&headers[..], &packet.payload, &trailer].concat();
        self.socket.send_to(&datagram, destination).await.unwrap();
    }

    pub(super) async fn say(&self, to: SocketAddr, sender: u32, receiver: u32, body: Body) {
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

    pub(super) async fn request(&self, to: SocketAddr, id: u32, guid: Guid) {
        let source = self.socket.local_addr().unwrap();
        let route = Route {
            source,
            destination: to.ip(),
            port: Some(SERVICE),
            mtu: Some(Mtu::MAX),
            service: Some(Service::Reliable),
        };
        self.say(to, id, 0, Body::Request(offer(guid), route)).await;
    }

    pub(super) async fn send_first_message(&self, to: SocketAddr, offer: &Offer, payload: &[u8]) {
        let operation = Operation::Send(Position::Only, None);
        self.send(
            to,
            Packet {
                ack_request: true,
                ..Packet::new(
                    offer.qpn,
                    offer.psn,
                    operation,
                    Bytes::copy_from_slice(payload),
                )
            },
        )
        .await;
    }

    /// Waits for a management message that `pick` wants, and says where it came from.
    pub(super) async fn hear<T>(&self, pick: impl Fn(Message) -> Option<T>) -> (T, SocketAddr) {
        self.hear_packet(|packet| pick(Message::parse(packet.payload)?))
            .await
    }

    pub(super) async fn hear_packet<T>(
        &self,
        pick: impl Fn(Packet<&[u8]>) -> Option<T>,
    ) -> (T, SocketAddr) {
        let mut buffer = [0; 512];
        loop {
            let (len, source) = timeout(PATIENCE, self.socket.recv_from(&mut buffer))
                .await
                .unwrap()
                .unwrap();
            let path = Path {
                source,
                destination: self.socket.local_addr().unwrap(),
            };
            let (_, packet) = self.framing.parse(&path, 0, &buffer[..len]).unwrap();
            if let Some(picked) = pick(packet) {
                return (picked, source);
            }
        }
    }

    pub(super) async fn hear_reply(&self) -> Offer {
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

    pub(super) async fn hear_rejection(&self) -> RejectReason {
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
    pub(super) async fn hear_request(&self, known: u32) -> ((u32, Offer, Route), SocketAddr) {
        let pick = |message: Message| match message.body {
            Body::Request(offer, route) if message.sender != known => {
                Some((message.sender, offer, route))
            }
            _ => None,
        };
        self.hear(pick).await
    }

    pub(super) fn connect(
        &self,
        config: Config,
    ) -> tokio::task::JoinHandle<Result<Connection, Error>> {
        tokio::spawn(async move {
            Connection::connect(Provider::Roce, (THERE, SERVICE).into(), &config, b"").await
        })
    }

    pub(super) fn listen(&self) -> (Listener, SocketAddr) {
        let listener =
            Listener::bind(Provider::Roce, (HERE, SERVICE).into(), &self.config(), &[]).unwrap();
        (listener, (HERE, self.port()).into())
    }
}

pub(super) fn offer(guid: Guid) -> Offer {
    let qpn = Qpn::new(17);
    let psn = Psn::new(5);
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

pub(super) async fn received(connection: &mut Connection) -> Bytes {
    match timeout(PATIENCE, connection.completion()).await.unwrap() {
        Ok(Completion::Received { data, .. }) => data,
        other => panic!("{other:?}"),
    }
}
