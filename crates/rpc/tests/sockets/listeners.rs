//! Several services on one server, UDP, and a client on a Unix socket.

use std::collections::BTreeSet;
use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use flitfs_rpc::client::{Client, Config};
use flitfs_rpc::server::{Call, Demand, Limits, Peer, Program, Server, Service};
use flitfs_rpc::{Procedure, Refusal, ReplyHeader, Transport};
use flitfs_xdr::{Decoder, Message};
use tokio::net::UnixListener;
use tokio::sync::RwLock;

use super::limits::call;
use super::{PROGRAMS, echo, echo_service, fetch, serve};

/// Answers procedure *n* with *n* bytes. Procedure 0 has an account, and waits for the gate.
#[derive(Default)]
struct PublicService {
    calls: AtomicUsize,
    gate: RwLock<()>,
    knows_everybody: bool,
}

impl Service for PublicService {
    type Session = ();
    type Handler = ();

    fn programs(&self) -> &[Program<()>] {
        PROGRAMS
    }

    async fn admit(&self, _: &Peer) -> Option<()> {
        Some(())
    }

    async fn call(
        &self,
        (): &(),
        (): (),
        call: Call<'_>,
        results: &mut Message,
    ) -> Result<(), Refusal> {
        self.calls.fetch_add(1, SeqCst);
        if call.procedure.number == 0 {
            drop(self.gate.read().await);
        }
        results.put(&vec![0u8; call.procedure.number as usize][..]);
        Ok(())
    }

    async fn is_known_host(&self, (): &()) -> bool {
        self.knows_everybody
    }

    fn demand(&self, (): &(), (): (), procedure: Procedure, _: Decoder<'_>) -> Demand {
        Demand {
            account: (procedure.number == 0).then_some(1),
            ..Demand::SMALL
        }
    }

    fn has_account(&self, _: u64) -> bool {
        true
    }

    fn connections_max(&self) -> Option<NonZeroUsize> {
        NonZeroUsize::new(4)
    }
}

fn any_port() -> SocketAddr {
    (Ipv4Addr::LOCALHOST, 0).into()
}

fn udp_peer(server: &Server, service: Arc<PublicService>) -> UdpSocket {
    let listener = server.listen_udp(service, any_port()).unwrap();
    let socket = UdpSocket::bind(any_port()).unwrap();
    socket.connect(listener.local_addr()).unwrap();
    socket
}

#[test]
fn an_unknown_host_gets_no_datagram_that_is_longer_than_its_call() {
    let server = Server::new().unwrap();
    let peer = udp_peer(&server, Arc::default());
    peer.send(b"no call").unwrap();
    peer.send(call(1, 0).put_fixed(&[0; 9000]).reduced())
        .unwrap();
    peer.send(call(2, 16).reduced()).unwrap();
    peer.send(call(3, 12).reduced()).unwrap();
    assert_eq!(peer.recv(&mut [0; 100]).unwrap(), 40);
}

#[test]
fn a_known_host_gets_a_long_datagram_from_the_address_that_it_called() {
    let server = Server::new().unwrap();
    let service = Arc::new(PublicService {
        knows_everybody: true,
        ..PublicService::default()
    });
    for wildcard in ["0.0.0.0:0", "[::]:0"] {
        let listener = server.listen_udp(service.clone(), wildcard.parse().unwrap());
        let port = listener.unwrap().local_addr().port();
        let peer = UdpSocket::bind(any_port()).unwrap();
        peer.send_to(call(1, 4000).reduced(), ("127.0.0.2", port))
            .unwrap();
        let received = peer.recv_from(&mut [0; 5000]).unwrap();
        assert_eq!(received, (4028, ([127, 0, 0, 2], port).into()));
    }
}

#[test]
fn a_reply_that_is_too_long_for_a_datagram_becomes_an_error() {
    let server = Server::new().unwrap();
    let service = Arc::new(PublicService {
        knows_everybody: true,
        ..PublicService::default()
    });
    let peer = udp_peer(&server, service);
    let mut reply = vec![0; 1 << 16];
    peer.send(call(1, 8772).reduced()).unwrap();
    assert_eq!(peer.recv(&mut reply).unwrap(), 8800);
    peer.send(call(2, 8773).reduced()).unwrap();
    let len = peer.recv(&mut reply).unwrap();
    let reply = reply[..len].to_vec().into();
    let header: ReplyHeader = Decoder::new(&reply).decode().unwrap();
    assert_eq!((header.xid, header.status), (2, Err(Refusal::SystemError)));
}

#[test]
fn the_datagrams_of_a_stalled_account_run_once_and_hold_up_no_others() {
    let server = Server::new().unwrap();
    let service = Arc::<PublicService>::default();
    let peer = udp_peer(&server, service.clone());
    let gate = service.gate.blocking_write();
    for xid in 0..600 {
        peer.send(call(xid / 2, 0).reduced()).unwrap();
        peer.send(call(1000 + xid, 4).reduced()).unwrap();
        assert_eq!(peer.recv(&mut [0; 100]).unwrap(), 32);
    }
    assert_eq!(service.calls.load(SeqCst), 600 + 64);
    drop(gate);
    let xids = BTreeSet::from_iter((0..64).map(|_| {
        let mut reply = [0; 100];
        assert_eq!(peer.recv(&mut reply).unwrap(), 28);
        reply[3]
    }));
    assert_eq!(xids, BTreeSet::from_iter(0..64));
}

#[tokio::test]
async fn idle_peers_of_a_public_service_keep_nobody_out_of_it_or_of_another() {
    let mut limits = Limits::default();
    limits.connections = 1;
    let server = Server::with_limits(limits).unwrap();
    let private = server
        .listen_tcp(echo_service(), any_port())
        .unwrap()
        .local_addr();
    let public = server
        .listen_tcp(Arc::<PublicService>::default(), any_port())
        .unwrap();
    let connect = |_| TcpStream::connect(public.local_addr()).unwrap();
    let idle = Vec::from_iter((0..10).map(connect));
    for mut evicted in &idle[..6] {
        assert_eq!(evicted.read(&mut [0]).unwrap(), 0);
    }
    let newcomer = Client::connect(public.local_addr(), Config::default())
        .await
        .unwrap();
    assert_eq!(fetch(&newcomer, 8, &(), 8).await.unwrap().len(), 8);
    echo(
        &Client::connect(private, Config::default()).await.unwrap(),
        5,
    )
    .await
    .unwrap();
}

#[tokio::test]
async fn a_client_calls_over_a_unix_socket() {
    let (_server, addr, config) = serve(Transport::Tcp, any_port(), 0);
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("socket");
    let relay = UnixListener::bind(&path).unwrap();
    tokio::spawn(async move {
        let (mut near, _) = relay.accept().await?;
        let mut far = tokio::net::TcpStream::connect(addr).await?;
        tokio::io::copy_bidirectional(&mut near, &mut far).await
    });
    let client = Client::connect_unix(&path, config).await.unwrap();
    echo(&client, 300_000).await.unwrap();
}
