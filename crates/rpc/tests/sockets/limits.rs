//! Peers that are too many, that stall or that half-close, and a server that stops.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use flitfs_rpc::client::{Client, Config};
use flitfs_rpc::rdma::{self, Completion, Connection, Provider, RejectReason};
use flitfs_rpc::rpcrdma::{Body, Chunk, ChunkLists, Header, ReadSegment};
use flitfs_rpc::server::{Call, Limits, Peer, Program, Server, Service};
use flitfs_rpc::{CallHeader, Credential, Error, PAYLOAD_BYTES_MAX, Refusal, Transport};
use flitfs_test_support::{record, until};
use flitfs_xdr::{Bulk, Encode, Message};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::RwLock;

use super::{PROGRAMS, fetch, listen, procedure};

/// A procedure whose reply is as long as a reply can be.
const LARGE: u32 = 1;
/// Like [`LARGE`], but its reply waits while a test holds the service's gate.
const GATED: u32 = 2;

const PROVIDERS: [Provider; 3] = [Provider::Roce, Provider::Iwarp, Provider::Opa];

fn transports() -> impl Iterator<Item = Transport> {
    PROVIDERS
        .map(Transport::Rdma)
        .into_iter()
        .chain([Transport::Tcp])
}

#[derive(Default)]
struct CountingService {
    admissions: AtomicUsize,
    gated_calls: AtomicUsize,
    /// Each connection and each reply's data holds a reference.
    held: Arc<()>,
    gate: RwLock<()>,
}

struct Payload(#[expect(dead_code)] Arc<()>);

impl AsRef<[u8]> for Payload {
    fn as_ref(&self) -> &[u8] {
        static ZEROS: [u8; PAYLOAD_BYTES_MAX] = [0; _];
        &ZEROS
    }
}

impl Service for CountingService {
    type Session = Arc<()>;
    type Handler = ();

    fn programs(&self) -> &[Program<()>] {
        PROGRAMS
    }

    async fn admit(&self, _: &Peer) -> Option<Arc<()>> {
        let session = self.held.clone();
        self.admissions.fetch_add(1, SeqCst);
        Some(session)
    }

    async fn call(
        &self,
        _: &Arc<()>,
        (): (),
        call: Call<'_>,
        results: &mut Message,
    ) -> Result<(), Refusal> {
        if call.procedure.number == GATED {
            self.gated_calls.fetch_add(1, SeqCst);
            drop(self.gate.read().await);
        }
        results.put(&Bulk::from(Bytes::from_owner(Payload(self.held.clone()))));
        Ok(())
    }
}

struct CountingServer {
    server: Server,
    counter: Arc<CountingService>,
    addr: SocketAddr,
    config: Config,
}

impl CountingServer {
    fn new(transport: Transport, adjust: impl FnOnce(&mut Limits)) -> Self {
        let counter = Arc::<CountingService>::default();
        let mut limits = Limits::default();
        adjust(&mut limits);
        let server = Server::with_limits(limits).unwrap();
        let (addr, config) = listen(
            &server,
            counter.clone(),
            transport,
            (Ipv4Addr::LOCALHOST, 0).into(),
            0,
        );
        Self {
            server,
            counter,
            addr,
            config,
        }
    }

    fn with_short_stall_limit(transport: Transport) -> Self {
        Self::new(transport, |limits| {
            limits.stall = Duration::from_millis(600)
        })
    }

    async fn client(&self) -> Result<Client, Error> {
        Client::connect(self.addr, self.config.clone()).await
    }

    async fn served_client(&self) -> Result<Client, Error> {
        let client = self.client().await?;
        large(&client, LARGE).await.map(|()| client)
    }

    /// A peer that takes one message and no more, on a runtime that stands still between uses.
    fn rdma_peer(&self, provider: Provider) -> (Connection, Runtime) {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let config = rdma::Config {
            udp_port: self.config.udp_port,
            opa: self.config.opa,
            receive_depth: 1,
            ..Default::default()
        };
        let connecting = Connection::connect(provider, self.addr, &config, &[]);
        (runtime.block_on(connecting).unwrap(), runtime)
    }

    /// Whether the server has admitted `count` peers, and holds `staying` connections and no reply.
    fn has_seen(&self, count: usize, staying: usize) -> bool {
        self.counter.admissions.load(SeqCst) == count
            && Arc::strong_count(&self.counter.held) == 1 + staying
    }
}

async fn large(client: &Client, number: u32) -> Result<(), Error> {
    let data = fetch(client, number, &(), PAYLOAD_BYTES_MAX).await?;
    assert_eq!(data.len(), PAYLOAD_BYTES_MAX);
    Ok(())
}

pub(super) fn call(xid: u32, number: u32) -> Message {
    let procedure = procedure(number);
    let credential = Credential::None;
    let header = CallHeader {
        xid,
        procedure,
        credential,
    };
    header.to_message()
}

pub(super) fn call_record(xid: u32, number: u32) -> Vec<u8> {
    record(&call(xid, number).into_bytes().unwrap())
}

/// Sends as many calls as a peer has credits for, each with the chunk that `offer` adds.
fn flood(peer: &mut Connection, mut offer: impl FnMut(&mut Connection, &mut ChunkLists)) {
    for xid in 0..64 {
        let mut lists = ChunkLists::default();
        offer(peer, &mut lists);
        let credits = 64;
        let body = Body::Message(lists);
        let mut send = Header { xid, credits, body }.to_message();
        send.put(&call(xid, LARGE));
        peer.send(0, send.into_bytes().unwrap(), None);
    }
}

/// Runs `test` for all providers in parallel, as each run mostly waits.
fn for_each_provider(test: fn(Provider)) {
    std::thread::scope(|scope| {
        for provider in PROVIDERS {
            scope.spawn(move || test(provider));
        }
    });
}

#[tokio::test]
async fn one_connection_too_many_is_refused_until_another_ends() {
    for transport in transports() {
        let setup = CountingServer::new(transport, |limits| limits.connections = 2);
        let [first, second] = [setup.served_client().await, setup.served_client().await];
        match (transport, setup.served_client().await.unwrap_err()) {
            (Transport::Tcp, Error::Dropped(_)) => {}
            (Transport::Rdma(provider), Error::Rdma(rdma::Error::Rejected(reason))) => {
                assert!(reason == RejectReason::NO_RESOURCES || provider == Provider::Iwarp);
            }
            other => panic!("{other:?}"),
        }
        large(&first.unwrap(), LARGE).await.unwrap();
        second.unwrap().close().await;
        until(async || setup.has_seen(2, 0)).await;
        setup.served_client().await.unwrap();
    }
}

#[tokio::test]
async fn only_connections_with_a_socket_of_their_own_need_descriptors() {
    for transport in transports() {
        let setup = CountingServer::new(transport, |limits| limits.descriptors = 1);
        let _first = setup.served_client().await.unwrap();
        let shares_socket = matches!(transport, Transport::Rdma(Provider::Roce | Provider::Opa));
        assert_eq!(setup.served_client().await.is_ok(), shares_socket);
    }
}

#[tokio::test]
async fn tcp_peers_that_stall_are_dropped_and_an_idle_one_stays() {
    let setup = CountingServer::with_short_stall_limit(Transport::Tcp);
    let idle = setup.client().await.unwrap();
    let stalls = [
        call_record(0, LARGE)[..2].to_vec(),
        call_record(0, LARGE)[..20].to_vec(),
        // A whole fragment that is not the last.
        vec![0, 0, 0, 1, 7],
        (0..200).flat_map(|xid| call_record(xid, LARGE)).collect(),
    ];
    let peers = stalls.map(|bytes| {
        let mut peer = TcpStream::connect(setup.addr).unwrap();
        peer.write_all(&bytes).unwrap();
        peer
    });
    until(async || setup.has_seen(5, 1)).await;
    for mut peer in peers {
        let end = peer.read_to_end(&mut Vec::new()).unwrap_err();
        assert_eq!(end.kind(), ErrorKind::ConnectionReset);
    }
    large(&idle, LARGE).await.unwrap();
    assert_eq!(*idle.connections().borrow(), 1);
}

#[tokio::test]
async fn a_peer_is_not_blamed_for_a_slow_call_nor_the_server_taken_for_dead() {
    let mut setup = CountingServer::with_short_stall_limit(Transport::Tcp);
    setup.config.timeout = Duration::from_secs(3);
    let client = setup.client().await.unwrap();
    let gate = setup.counter.gate.write().await;
    let (slow, ()) = tokio::join!(large(&client, GATED), async {
        // Real time must pass, because the server's timers run on its own threads.
        tokio::time::sleep(setup.config.timeout * 7 / 6).await;
        drop(gate);
    });
    slow.unwrap();
}

#[test]
fn an_rdma_peer_that_takes_no_replies_is_dropped_and_an_idle_one_stays() {
    for_each_provider(|provider| {
        let setup = CountingServer::with_short_stall_limit(Transport::Rdma(provider));
        let (mut peer, runtime) = setup.rdma_peer(provider);
        let room = peer.expose_writable(peer.pool().take(PAYLOAD_BYTES_MAX));
        let chunk = Chunk([room.unwrap()].into());
        flood(&mut peer, |_, lists| lists.writes.0.push(chunk.clone()));
        runtime.block_on(async {
            let idle = setup.client().await.unwrap();
            until(async || setup.has_seen(2, 1)).await;
            large(&idle, LARGE).await.unwrap();
            assert_eq!(*idle.connections().borrow(), 1);
        });
    });
}

#[test]
fn an_rdma_peer_that_answers_no_reads_is_dropped() {
    for_each_provider(|provider| {
        let setup = CountingServer::with_short_stall_limit(Transport::Rdma(provider));
        let (mut peer, runtime) = setup.rdma_peer(provider);
        let data = Bytes::from(vec![0; PAYLOAD_BYTES_MAX]);
        flood(&mut peer, |peer, lists| {
            let position = 40;
            let segment = peer.expose_readable(data.clone()).unwrap();
            lists.reads.0.push(ReadSegment { position, segment });
        });
        let first = runtime.block_on(peer.completion());
        assert!(matches!(first, Ok(Completion::Sent { .. })), "{first:?}");
        let elsewhere = Builder::new_current_thread().enable_all().build().unwrap();
        elsewhere.block_on(until(async || setup.has_seen(1, 0)));
    });
}

#[tokio::test]
async fn a_client_that_half_closes_gets_all_its_replies() {
    let setup = CountingServer::new(Transport::Tcp, |_| {});
    let mut peer = TcpStream::connect(setup.addr).unwrap();
    let gate = setup.counter.gate.write().await;
    let calls = (0..20).flat_map(|xid| call_record(xid, if xid < 2 { GATED } else { LARGE }));
    // The last call is cut short, and never will be whole.
    let calls: Vec<_> = calls.chain([128, 0, 0, 40, 0]).collect();
    peer.write_all(&calls).unwrap();
    peer.shutdown(Shutdown::Write).unwrap();
    let reply_bytes = 32 + PAYLOAD_BYTES_MAX;
    peer.read_exact(&mut vec![0; 18 * reply_bytes]).unwrap();
    until(async || setup.counter.gated_calls.load(SeqCst) == 2).await;
    drop(gate);
    assert_eq!(peer.read_to_end(&mut Vec::new()).unwrap(), 2 * reply_bytes);
}

#[tokio::test]
async fn a_server_that_stops_delivers_the_replies_to_calls_in_flight() {
    for transport in transports() {
        let setup = CountingServer::new(transport, |_| {});
        let counter = setup.counter.clone();
        let addr = setup.addr;
        let mut config = setup.config.clone();
        let client = setup.served_client().await.unwrap();
        let gate = counter.gate.write().await;
        let calls = [(); 8].map(|()| {
            let client = client.clone();
            tokio::spawn(async move { large(&client, GATED).await })
        });
        until(async || counter.gated_calls.load(SeqCst) == calls.len()).await;
        let stopped = tokio::task::spawn_blocking(|| setup.server.shutdown());
        // A request that arrives just as the listener closes may get no answer.
        config.connect_timeout = Duration::from_millis(500);
        while Client::connect(addr, config.clone()).await.is_ok() {}
        drop(gate);
        for call in calls {
            call.await.unwrap().unwrap();
        }
        stopped.await.unwrap();
        assert_eq!(Arc::strong_count(&counter.held), 1);
    }
}

#[tokio::test]
async fn a_peer_that_never_reads_does_not_keep_a_server_from_stopping() {
    let setup = CountingServer::new(Transport::Tcp, |limits| {
        limits.drain = Duration::from_millis(50)
    });
    let mut peer = TcpStream::connect(setup.addr).unwrap();
    let calls: Vec<_> = (0..200).flat_map(|xid| call_record(xid, LARGE)).collect();
    peer.write_all(&calls).unwrap();
    peer.read_exact(&mut [0]).unwrap();
    setup.server.shutdown();
    assert_eq!(Arc::strong_count(&setup.counter.held), 1);
}
