//! Several services on one server, UDP, and a client on a Unix socket.

use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use flitfs_rpc::client::{Client, Config};
use flitfs_rpc::server::{Call, Limits, Peer, Program, Server, Service};
use flitfs_rpc::{Refusal, Transport};
use flitfs_test_support::until;
use flitfs_xdr::Message;
use tokio::net::UnixListener;
use tokio::sync::RwLock;

use super::limits::call;
use super::{PROGRAMS, echo, echo_service, fetch, serve};

/// Answers procedure *n* with *n* bytes, once its gate is open.
#[derive(Default)]
struct PublicService {
    calls: AtomicUsize,
    gate: RwLock<()>,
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
        drop(self.gate.read().await);
        results.put(&vec![0u8; call.procedure.number as usize][..]);
        Ok(())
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
fn a_datagram_gets_no_reply_that_is_longer_than_itself() {
    let server = Server::new().unwrap();
    let peer = udp_peer(&server, Arc::default());
    peer.send(b"no call").unwrap();
    peer.send(call(1, 0).put_fixed(&[0; 9000]).reduced())
        .unwrap();
    peer.send(call(2, 16).reduced()).unwrap();
    peer.send(call(3, 12).reduced()).unwrap();
    assert_eq!(peer.recv(&mut [0; 100]).unwrap(), 40);
}

#[tokio::test]
async fn datagrams_beyond_the_calls_in_flight_wait_their_turn() {
    let server = Server::new().unwrap();
    let service = Arc::<PublicService>::default();
    let peer = udp_peer(&server, service.clone());
    let gate = service.gate.write().await;
    for xid in 0..80 {
        peer.send(call(xid, 0).reduced()).unwrap();
    }
    until(async || service.calls.load(SeqCst) >= 64).await;
    assert_eq!(service.calls.load(SeqCst), 64);
    drop(gate);
    for _ in 0..80 {
        assert_eq!(peer.recv(&mut [0; 100]).unwrap(), 28);
    }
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
