//! A scripted peer on a plain socket.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use tokio::net::UdpSocket;
use tokio::time::timeout;

use crate::addr::Path;
use crate::ib::cm::message::{CmBody, CmMessage, ConnectionParams, Guid, Route};
use crate::ib::packet::{Operation, Packet, Position, Service};
use crate::ib::{Mtu, Psn, Qpn};
use crate::udp::framing::{Framing, LinkAddress};
use crate::{Completion, Config, Connection, Error, Listener, Provider, RejectReason};

pub(super) const LOCAL_IP: Ipv4Addr = Ipv4Addr::LOCALHOST;
/// Loopback too, but packets to it leave from `LOCAL_IP`, so it passes for another host.
pub(super) const PEER_IP: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
pub(super) const SERVICE: u16 = 20049;
pub(super) const TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct Peer {
    socket: UdpSocket,
    pub(super) framing: Framing,
    pub(super) link: LinkAddress,
}

impl Peer {
    pub(super) async fn new() -> Self {
        Self::on(UdpSocket::bind((PEER_IP, 0)).await.unwrap())
    }

    fn on(socket: UdpSocket) -> Self {
        Self {
            socket,
            framing: Framing::Roce,
            link: LinkAddress::Roce,
        }
    }

    /// A peer, and a socket on `LOCAL_IP` that holds the same port.
    pub(super) async fn with_local_socket() -> (Self, UdpSocket) {
        loop {
            let ours = UdpSocket::bind((LOCAL_IP, 0)).await.unwrap();
            if let Ok(theirs) = UdpSocket::bind((PEER_IP, ours.local_addr().unwrap().port())).await
            {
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
            connect_timeout: TIMEOUT,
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

    pub(super) async fn send_cm(&self, to: SocketAddr, sender: u32, receiver: u32, body: CmBody) {
        self.send(
            to,
            CmMessage {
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
        self.send_cm(to, id, 0, CmBody::Request(params(guid), route))
            .await;
    }

    pub(super) async fn send_first_message(
        &self,
        to: SocketAddr,
        params: &ConnectionParams,
        payload: &[u8],
    ) {
        let operation = Operation::Send(Position::Only, None);
        self.send(
            to,
            Packet {
                ack_request: true,
                ..Packet::new(
                    params.qpn,
                    params.psn,
                    operation,
                    Bytes::copy_from_slice(payload),
                )
            },
        )
        .await;
    }

    /// Waits for a management message that `pick` wants, and says where it came from.
    pub(super) async fn receive_cm<T>(
        &self,
        pick: impl Fn(CmMessage) -> Option<T>,
    ) -> (T, SocketAddr) {
        self.receive_packet(|packet| pick(CmMessage::parse(packet.payload)?))
            .await
    }

    pub(super) async fn receive_packet<T>(
        &self,
        pick: impl Fn(Packet<&[u8]>) -> Option<T>,
    ) -> (T, SocketAddr) {
        let mut buffer = [0; 512];
        loop {
            let (len, source) = timeout(TIMEOUT, self.socket.recv_from(&mut buffer))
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

    pub(super) async fn receive_reply(&self) -> ConnectionParams {
        self.receive_cm(|message| {
            if let CmBody::Reply(params) = message.body {
                Some(params)
            } else {
                None
            }
        })
        .await
        .0
    }

    pub(super) async fn receive_rejection(&self) -> RejectReason {
        self.receive_cm(|message| {
            if let CmBody::Reject(_, reason) = message.body {
                Some(reason)
            } else {
                None
            }
        })
        .await
        .0
    }

    /// Waits for a REQ other than `known`.
    pub(super) async fn receive_request(
        &self,
        known: u32,
    ) -> ((u32, ConnectionParams, Route), SocketAddr) {
        let pick = |message: CmMessage| match message.body {
            CmBody::Request(params, route) if message.sender != known => {
                Some((message.sender, params, route))
            }
            _ => None,
        };
        self.receive_cm(pick).await
    }

    pub(super) fn connect(
        &self,
        config: Config,
    ) -> tokio::task::JoinHandle<Result<Connection, Error>> {
        tokio::spawn(async move {
            Connection::connect(Provider::Roce, (PEER_IP, SERVICE).into(), &config, b"").await
        })
    }

    pub(super) fn listen(&self) -> (Listener, SocketAddr) {
        let listener = Listener::bind(
            Provider::Roce,
            (LOCAL_IP, SERVICE).into(),
            &self.config(),
            &[],
        )
        .unwrap();
        (listener, (LOCAL_IP, self.port()).into())
    }
}

pub(super) fn params(guid: Guid) -> ConnectionParams {
    ConnectionParams {
        guid,
        qpn: Qpn::new(17),
        psn: Psn::new(5),
        responder_resources: 16,
        initiator_depth: 0,
        rnr_retry: 0,
        private_data: Vec::new(),
    }
}

pub(super) async fn received(connection: &mut Connection) -> Bytes {
    match timeout(TIMEOUT, connection.completion()).await.unwrap() {
        Ok(Completion::Received { data, .. }) => data,
        other => panic!("{other:?}"),
    }
}
