//! Our Omni-Path endpoints against a scripted peer.

use std::net::SocketAddr;

use bytes::Bytes;
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::peer::{LOCAL_IP, PEER_IP, Peer, SERVICE, TIMEOUT, params, received};
use crate::ib::cm::message::{CmBody, ConnectionParams, Guid, Rejected};
use crate::ib::packet::{Operation, Packet};
use crate::ib::{Mtu, Psn};
use crate::opa::Address;
use crate::udp::framing::{Framing, LinkAddress};
use crate::{Config, Connection, Error, Lid, Listener, Provider, RejectReason};

/// The peer's LID, and whether its address is global: 9B, 9B with a GRH, and 16B.
const LINKS: [(u32, bool); 3] = [(7, false), (7, true), (0xAB_CDEF, false)];

fn link(lid: u32, remote: Lid, is_global: bool) -> LinkAddress {
    LinkAddress::Opa(Address::new(Lid::new(lid).unwrap(), remote, is_global))
}

async fn peer(lid: u32, remote: Lid, is_global: bool) -> Peer {
    let mut peer = Peer::new().await;
    peer.framing = Framing::Opa(Lid::new(lid).unwrap());
    peer.link = link(lid, remote, is_global);
    peer
}

fn config(udp_port: u16) -> Config {
    let mut config = Config {
        connect_timeout: TIMEOUT,
        peer_timeout: 100 * TIMEOUT,
        ..Config::default()
    };
    config.opa.udp_port = udp_port;
    config
}

fn listen(loops: usize) -> (Listener, SocketAddr) {
    let addr = (LOCAL_IP, SERVICE).into();
    let loops = vec![Handle::current(); loops];
    let listener = Listener::bind(Provider::Opa, addr, &config(0), &loops).unwrap();
    let udp_addr = (LOCAL_IP, listener.udp_port().unwrap()).into();
    (listener, udp_addr)
}

fn connect(peer: &Peer) -> tokio::task::JoinHandle<Result<Connection, Error>> {
    let addr = (PEER_IP, SERVICE).into();
    let config = config(peer.port());
    tokio::spawn(async move { Connection::connect(Provider::Opa, addr, &config, b"").await })
}

#[tokio::test]
async fn a_connection_ignores_another_lid_and_a_missing_grh() {
    let (mut listener, server) = listen(1);
    let mut peer = peer(7, Lid::SERVER, true).await;
    peer.request(server, 1, Guid::random()).await;
    let mut connection = listener.accept().await.unwrap().accept(b"").unwrap();
    let params = peer.receive_reply().await;
    for (lid, is_global, text) in [(8, true, "other"), (7, false, "bare"), (7, true, "right")] {
        peer.link = link(lid, Lid::SERVER, is_global);
        peer.send_first_message(server, &params, text.as_bytes())
            .await;
    }
    assert_eq!(received(&mut connection).await, "right");
}

#[tokio::test]
async fn psns_go_on_past_24_bits() {
    for (lid, is_global) in LINKS {
        let peer = peer(lid, Lid::CLIENT, is_global).await;
        let connecting = connect(&peer);
        let ((id, ..), client) = peer.receive_request(0).await;
        let params = ConnectionParams {
            psn: Psn::new(0xFF_FFFF),
            ..params(Guid::random())
        };
        peer.send_cm(client, 1, id, CmBody::Reply(params)).await;
        let mut connection = connecting.await.unwrap().unwrap();
        connection.send(1, Bytes::new(), None);
        connection.send(2, "second".into(), None);
        let second = |packet: Packet<&[u8]>| {
            let is_send = matches!(packet.operation, Operation::Send(..));
            (is_send && packet.payload == b"second").then(|| packet.psn.value())
        };
        assert_eq!(peer.receive_packet(second).await.0, 0x100_0000);
    }
}

#[tokio::test]
async fn a_client_asks_for_8192_bytes_and_halves_that_when_rejected() {
    let peer = peer(7, Lid::CLIENT, false).await;
    let _connecting = connect(&peer);
    let mut known = 0;
    for expected in [8192, 4096, 2048] {
        let ((id, _, route), client) = peer.receive_request(known).await;
        assert_eq!(route.mtu.map(Mtu::bytes), Some(expected));
        let reject = CmBody::Reject(Rejected::Request, RejectReason::BAD_MTU);
        peer.send_cm(client, 0, id, reject).await;
        known = id;
    }
}

#[tokio::test]
async fn every_loop_finds_its_connections_and_notices_killed_clients() {
    let (mut listener, server) = listen(4);
    for (id, (lid, is_global)) in (1..=12).zip(LINKS.into_iter().cycle()) {
        let peer = peer(lid, Lid::SERVER, is_global).await;
        peer.request(server, id, Guid::random()).await;
        let mut connection = listener.accept().await.unwrap().accept(b"").unwrap();
        let params = peer.receive_reply().await;
        peer.send_first_message(server, &params, b"last words")
            .await;
        drop(peer);
        assert_eq!(received(&mut connection).await, "last words");
        assert!(matches!(
            timeout(TIMEOUT, connection.completion()).await,
            Ok(Err(Error::PeerVanished))
        ));
    }
}
