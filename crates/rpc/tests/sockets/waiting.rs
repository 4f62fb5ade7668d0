//! Calls that wait, for a stalled disk or for memory, and what goes on beside them.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use flitfs_rpc::client::{Client, Config};
use flitfs_rpc::rdma::Provider;
use flitfs_rpc::server::{Backchannel, Call, Demand, Limits, Peer, Program, Server, Service};
use flitfs_rpc::{Error, PAYLOAD_BYTES_MAX, Procedure, Refusal, Transport};
use flitfs_test_support::{TIMEOUT, record, until};
use flitfs_xdr::{Bulk, Decoder, Encode, Message};
use socket2::SockRef;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::limits::call;
use super::{PROGRAMS, TRANSPORTS, fetch, listen};

const TRANSFER: u32 = 1;
const PANIC: u32 = 2;

/// The one account whose calls do not wait for the thaw.
const HEALTHY: u64 = 0;
const FROZEN: u64 = 1;

const MIB: usize = PAYLOAD_BYTES_MAX;
const MEMORY: usize = 32 * MIB;
/// An account that is alone gets half of the memory.
const LARGE_CALLS_MAX: usize = MEMORY / 2 / MIB;

#[derive(Default)]
struct StallingService {
    is_thawed: watch::Sender<bool>,
    /// How many calls have begun, and how many have ended, on the accounts that wait for the thaw.
    begun: AtomicUsize,
    ended: AtomicUsize,
    is_stalled: AtomicBool,
    told_to_retry: AtomicUsize,
    /// Each connection whose calls the server is holding back has a reference.
    pauses: Arc<()>,
    first_backchannel: OnceLock<Backchannel>,
}

#[derive(Encode)]
struct Transfer {
    account: u64,
    read_bytes: u32,
    written: Bulk,
}

impl Transfer {
    fn new(account: u64, read_bytes: usize, written_bytes: usize) -> Self {
        Self {
            account,
            read_bytes: read_bytes as u32,
            written: Bytes::from(vec![7; written_bytes]).into(),
        }
    }

    async fn run(self, client: Client) -> Result<(), Error> {
        let data = fetch(&client, TRANSFER, &self, self.read_bytes as usize).await?;
        assert_eq!(data.len(), self.read_bytes as usize);
        Ok(())
    }

    fn record(&self, xid: u32) -> Vec<u8> {
        let call = call(xid, TRANSFER).put(self).clone().into_bytes().unwrap();
        record(&call)
    }
}

impl Service for StallingService {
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
        mut call: Call<'_>,
        results: &mut Message,
    ) -> Result<(), Refusal> {
        assert_ne!(call.procedure.number, PANIC, "as the test asks");
        let account: u64 = call.arguments.decode()?;
        let read_bytes: u32 = call.arguments.decode()?;
        if call.must_retry_later {
            self.told_to_retry.fetch_add(1, SeqCst);
            return Err(Refusal::SystemError);
        }
        self.first_backchannel
            .get_or_init(|| call.backchannel.clone());
        if account != HEALTHY {
            self.begun.fetch_add(1, SeqCst);
            _ = self
                .is_thawed
                .subscribe()
                .wait_for(|&is_thawed| is_thawed)
                .await;
            self.ended.fetch_add(1, SeqCst);
        }
        results.put(&Bulk::from(call.pool.take(read_bytes as usize).freeze()));
        Ok(())
    }

    fn demand(&self, (): &(), (): (), _: Procedure, mut arguments: Decoder<'_>) -> Demand {
        Demand {
            account: arguments.decode().ok(),
            reply_bytes: 4 + arguments.decode::<u32>().unwrap_or(0) as usize,
        }
    }

    fn has_account(&self, account: u64) -> bool {
        [HEALTHY, FROZEN].contains(&account)
    }

    fn is_stalled(&self, account: u64) -> bool {
        account == FROZEN && self.is_stalled.load(SeqCst)
    }

    fn pause(&self, (): &()) -> Option<Box<dyn Send>> {
        Some(Box::new(self.pauses.clone()))
    }
}

struct StallingServer {
    server: Server,
    service: Arc<StallingService>,
    addr: SocketAddr,
    config: Config,
}

impl StallingServer {
    fn new(transport: Transport, adjust: impl FnOnce(&mut Limits)) -> Self {
        let service = Arc::<StallingService>::default();
        let mut limits = Limits::default();
        limits.memory = MEMORY;
        adjust(&mut limits);
        let server = Server::with_limits(limits).unwrap();
        let any_port = (Ipv4Addr::LOCALHOST, 0).into();
        let (addr, config) = listen(&server, service.clone(), transport, any_port, 0);
        Self {
            server,
            service,
            addr,
            config,
        }
    }

    /// A client that has been granted its credits.
    async fn client(&self) -> Result<Client, Error> {
        let client = Client::connect(self.addr, self.config.clone()).await?;
        Transfer::new(HEALTHY, 0, 0).run(client.clone()).await?;
        Ok(client)
    }

    fn send(&self, calls: impl Iterator<Item = Transfer>) -> TcpStream {
        let mut peer = TcpStream::connect(self.addr).unwrap();
        let records = calls.zip(0..).flat_map(|(call, xid)| call.record(xid));
        peer.write_all(&Vec::from_iter(records)).unwrap();
        peer
    }

    fn begun(&self) -> usize {
        self.service.begun.load(SeqCst)
    }

    fn pauses(&self) -> usize {
        Arc::strong_count(&self.service.pauses) - 1
    }

    /// Lets the calls end, and checks that each ran once.
    async fn thaw(&self, calls: JoinSet<Result<(), Error>>) {
        let count = calls.len();
        self.service.is_thawed.send_replace(true);
        calls.join_all().await.into_iter().for_each(Result::unwrap);
        assert_eq!(self.begun(), count);
        until(async || self.pauses() == 0).await;
    }
}

fn reset(peer: TcpStream) {
    SockRef::from(&peer)
        .set_linger(Some(Duration::ZERO))
        .unwrap();
}

#[tokio::test]
async fn writers_on_a_stalled_account_wait_for_memory_and_leave_some_for_another() {
    for transport in TRANSPORTS {
        let setup = StallingServer::new(transport, |_| {});
        let mut calls = JoinSet::new();
        let writers = LARGE_CALLS_MAX + 4;
        for _ in 0..writers {
            calls.spawn(Transfer::new(FROZEN, 0, MIB).run(setup.client().await.unwrap()));
        }
        until(async || setup.begun() + setup.pauses() == writers).await;
        assert!((LARGE_CALLS_MAX - 2..=LARGE_CALLS_MAX).contains(&setup.begun()));
        Transfer::new(HEALTHY, MIB, MIB)
            .run(setup.client().await.unwrap())
            .await
            .unwrap();
        setup.thaw(calls).await;
    }
}

#[tokio::test]
async fn calls_for_another_account_pass_those_that_wait_on_the_same_connection() {
    let roce = Transport::Rdma(Provider::Roce);
    for (transport, read, written) in [(Transport::Tcp, MIB, 0), (roce, MIB, 0), (roce, 0, MIB)] {
        let setup = StallingServer::new(transport, |_| {});
        let mut calls = JoinSet::new();
        let client = setup.client().await.unwrap();
        for _ in 0..20 {
            calls.spawn(Transfer::new(FROZEN, read, written).run(client.clone()));
        }
        until(async || setup.pauses() == 1).await;
        Transfer::new(HEALTHY, MIB, MIB).run(client).await.unwrap();
        // One connection gets only a share of its account.
        assert!(setup.begun() <= LARGE_CALLS_MAX / 2);
        setup.thaw(calls).await;
    }
}

#[tokio::test]
async fn calls_that_cannot_begin_are_told_to_retry_once_their_account_is_stalled() {
    let rdma = [Provider::Roce, Provider::Iwarp].map(Transport::Rdma);
    let long = TRANSPORTS.map(|transport| (transport, MIB));
    let cases = long.into_iter().chain(rdma.map(|transport| (transport, 0)));
    let cases = cases.map(|(transport, written)| async move {
        let setup = StallingServer::new(transport, |_| {});
        let mut calls = JoinSet::new();
        let client = setup.client().await.unwrap();
        for _ in 0..70 {
            calls.spawn(Transfer::new(FROZEN, 0, written).run(client.clone()));
        }
        until(async || setup.pauses() == 1).await;
        // The server, whose clock is real, gets time to tell calls to retry, and must not.
        tokio::time::sleep(Duration::from_millis(2500)).await;
        assert_eq!(
            setup.service.told_to_retry.load(SeqCst),
            0,
            "it is only slow"
        );

        setup.service.is_stalled.store(true, SeqCst);
        until(async || setup.begun() + setup.service.told_to_retry.load(SeqCst) == 70).await;
        assert!(setup.begun() <= 56);
        Transfer::new(HEALTHY, MIB, MIB)
            .run(client.clone())
            .await
            .unwrap();

        setup.service.is_thawed.send_replace(true);
        let outcomes = calls.join_all().await;
        assert_eq!(outcomes.into_iter().flatten().count(), setup.begun());
        setup.service.is_stalled.store(false, SeqCst);
        Transfer::new(FROZEN, 0, written).run(client).await.unwrap();
    });
    futures_util::future::join_all(cases).await;
}

#[tokio::test]
async fn stalled_calls_of_a_hosts_closed_connection_count_against_its_new_one() {
    let setup = StallingServer::new(Transport::Rdma(Provider::Iwarp), |_| {});
    let mut calls = JoinSet::new();
    let client = setup.client().await.unwrap();
    for _ in 0..56 {
        calls.spawn(Transfer::new(FROZEN, 0, 0).run(client.clone()));
    }
    until(async || setup.begun() == 56).await;
    setup.service.is_stalled.store(true, SeqCst);
    calls.shutdown().await;
    drop(client);
    until(async || setup.service.first_backchannel.get().unwrap().is_closed()).await;

    let client = setup.client().await.unwrap();
    for _ in 0..20 {
        calls.spawn(Transfer::new(FROZEN, 0, 0).run(client.clone()));
    }
    until(async || setup.begun() + setup.service.told_to_retry.load(SeqCst) == 56 + 20).await;
    assert_eq!(setup.begun(), 63);
}

#[tokio::test]
async fn a_stalled_account_does_not_get_a_new_connections_only_credit() {
    let setup = StallingServer::new(Transport::Rdma(Provider::Iwarp), |_| {});
    setup.service.is_stalled.store(true, SeqCst);
    let client = Client::connect(setup.addr, setup.config.clone())
        .await
        .unwrap();
    Transfer::new(FROZEN, 0, 0).run(client).await.unwrap_err();
    assert_eq!(
        (setup.begun(), setup.service.told_to_retry.load(SeqCst)),
        (0, 1)
    );
}

#[tokio::test]
async fn unknown_accounts_share_one_allowance_of_memory() {
    let setup = StallingServer::new(Transport::Tcp, |_| {});
    let reads = (100..200).map(|account| Transfer::new(account, MIB, 0));
    let mut peer = setup.send(reads.chain([Transfer::new(HEALTHY, 0, 0)]));
    peer.read_exact(&mut [0; 32]).unwrap();
    assert!(setup.begun() <= LARGE_CALLS_MAX / 2);
}

#[tokio::test]
async fn a_reply_keeps_its_memory_until_the_peer_has_taken_it() {
    let setup = StallingServer::new(Transport::Tcp, |limits| limits.memory = 0);
    setup.service.is_thawed.send_replace(true);
    // The kernel's buffers hold fewer replies than these.
    let non_reader = setup.send((0..100).map(|_| Transfer::new(FROZEN, MIB, 0)));
    // Nothing signals that the kernel's buffers are full, so wait until no more calls begin.
    let mut begun = 0;
    while begun == 0 || begun != setup.begun() {
        begun = setup.begun();
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let pauses = setup.pauses();
    let reading = tokio::spawn(Transfer::new(FROZEN, MIB, 0).run(setup.client().await.unwrap()));
    until(async || setup.pauses() > pauses || reading.is_finished()).await;
    // If the machine was too busy to fill the buffers in time, the other peer has had more replies.
    assert!(!reading.is_finished() || setup.begun() > begun + 1);
    reset(non_reader);
    reading.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_tcp_connection_has_a_bounded_number_of_calls_under_way() {
    let setup = StallingServer::new(Transport::Tcp, |_| {});
    let mut peer = setup.send((0..1100).map(|_| Transfer::new(FROZEN, 0, 0)));
    until(async || setup.pauses() == 1).await;
    until(async || setup.begun() == 1024 / 8 * 7).await;
    setup.service.is_thawed.send_replace(true);
    peer.read_exact(&mut [0; 1100 * 32]).unwrap();
}

#[tokio::test]
async fn a_peer_that_is_not_read_is_not_taken_to_stall_but_is_seen_to_leave() {
    let stall = Duration::from_millis(600);
    let setup = StallingServer::new(Transport::Tcp, |limits| {
        limits.memory = 0;
        limits.stall = stall;
    });
    let mut peer = setup.send([Transfer::new(FROZEN, MIB, 0)].into_iter());
    peer.write_all(&Transfer::new(FROZEN, 0, MIB).record(1)[..2000])
        .unwrap();
    until(async || setup.pauses() == 1).await;
    // The server, whose clock is real, gets time to drop the peer, and must not.
    tokio::time::sleep(2 * stall).await;
    assert_eq!(setup.pauses(), 1);
    reset(peer);
    until(async || setup.pauses() == 0).await;
}

/// A process that is killed sends no reset, only the end of its stream.
#[tokio::test]
async fn a_peer_that_stops_sending_counts_as_gone_but_its_calls_are_answered() {
    let setup = StallingServer::new(Transport::Tcp, |limits| limits.memory = 0);
    let mut peer = setup.send((0..2).map(|_| Transfer::new(FROZEN, MIB, 0)));
    until(async || setup.pauses() == 1).await;
    let backchannel = setup.service.first_backchannel.get().unwrap();
    assert!(!backchannel.is_closed());
    peer.shutdown(Shutdown::Write).unwrap();
    until(async || backchannel.is_closed() && setup.pauses() == 0).await;
    setup.service.is_thawed.send_replace(true);
    let replies_bytes = peer.read_to_end(&mut Vec::new()).unwrap();
    assert_eq!(replies_bytes, 2 * (32 + MIB));
}

#[tokio::test]
async fn a_call_outlives_its_connection_but_not_in_the_connection_limit() {
    let setup = StallingServer::new(Transport::Tcp, |limits| limits.connections = 1);
    let peer = setup.send([Transfer::new(FROZEN, 0, 0)].into_iter());
    until(async || setup.begun() == 1).await;
    reset(peer);
    until(async || setup.client().await.is_ok()).await;
    setup.service.is_thawed.send_replace(true);
    until(async || setup.service.ended.load(SeqCst) == 1).await;
}

#[tokio::test]
async fn a_panic_ends_its_connection_and_neither_other_connections_nor_other_calls() {
    let setup = StallingServer::new(Transport::Tcp, |_| {});
    let other = setup.client().await.unwrap();
    let mut peer = setup.send([Transfer::new(FROZEN, 0, 0)].into_iter());
    peer.write_all(&super::limits::call_record(1, PANIC))
        .unwrap();
    assert_eq!(peer.read(&mut [0]).unwrap(), 0);
    setup.service.is_thawed.send_replace(true);
    until(async || setup.service.ended.load(SeqCst) == 1).await;
    let transfer = Transfer::new(HEALTHY, 9, 9);
    transfer.run(other.clone()).await.unwrap();
    assert_eq!(*other.connections().borrow(), 1);
}

#[tokio::test]
async fn stalled_calls_do_not_keep_a_server_from_stopping() {
    let setup = StallingServer::new(Transport::Tcp, |limits| {
        limits.drain = Duration::from_secs(3600)
    });
    let mut peer = setup.send((0..20).map(|_| Transfer::new(FROZEN, MIB, 0)));
    until(async || setup.pauses() == 1).await;
    let stopping = tokio::task::spawn_blocking(|| setup.server.shutdown());
    peer.set_read_timeout(Some(TIMEOUT)).unwrap();
    assert_eq!(peer.read(&mut [0]).unwrap(), 0);
    drop(peer);
    stopping.await.unwrap();
    assert_eq!(Arc::strong_count(&setup.service), 1);
}
