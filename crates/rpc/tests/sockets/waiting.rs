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
use flitfs_xdr::{Bulk, Decoder, Encode, Message};
use socket2::SockRef;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::limits::call;
use super::{PROGRAMS, TRANSPORTS, fetch, listen, until};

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
struct Disks {
    is_thawed: watch::Sender<bool>,
    /// Of the calls that wait for the thaw.
    begun: AtomicUsize,
    ended: AtomicUsize,
    is_stalled: AtomicBool,
    put_off: AtomicUsize,
    /// Each pause holds a reference.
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
        [&(1 << 31 | call.len() as u32).to_be_bytes()[..], &call].concat()
    }
}

impl Service for Disks {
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
        let (account, read_bytes): (u64, u32) =
            (call.arguments.decode()?, call.arguments.decode()?);
        if call.is_put_off {
            self.put_off.fetch_add(1, SeqCst);
            return Err(Refusal::SystemError);
        }
        self.first_backchannel
            .get_or_init(|| call.backchannel.clone());
        if account != HEALTHY {
            self.begun.fetch_add(1, SeqCst);
            _ = self.is_thawed.subscribe().wait_for(|&it| it).await;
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

struct Rig {
    server: Server,
    disks: Arc<Disks>,
    addr: SocketAddr,
    config: Config,
}

impl Rig {
    fn new(transport: Transport, adjust: impl FnOnce(&mut Limits)) -> Self {
        let (disks, mut limits) = (Arc::<Disks>::default(), Limits::default());
        limits.memory = MEMORY;
        adjust(&mut limits);
        let server = Server::with_limits(limits).unwrap();
        let any_port = (Ipv4Addr::LOCALHOST, 0).into();
        let (addr, config) = listen(&server, disks.clone(), transport, any_port, 0);
        Self {
            server,
            disks,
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
        self.disks.begun.load(SeqCst)
    }

    fn pauses(&self) -> usize {
        Arc::strong_count(&self.disks.pauses) - 1
    }

    /// Lets the calls end, and checks that each ran once.
    async fn thaw(&self, calls: JoinSet<Result<(), Error>>) {
        let count = calls.len();
        self.disks.is_thawed.send_replace(true);
        calls.join_all().await.into_iter().for_each(Result::unwrap);
        assert_eq!(self.begun(), count);
        until(|| self.pauses() == 0).await;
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
        let (rig, mut calls) = (Rig::new(transport, |_| {}), JoinSet::new());
        let writers = LARGE_CALLS_MAX + 4;
        for _ in 0..writers {
            calls.spawn(Transfer::new(FROZEN, 0, MIB).run(rig.client().await.unwrap()));
        }
        until(|| rig.begun() + rig.pauses() == writers).await;
        assert!((LARGE_CALLS_MAX - 2..=LARGE_CALLS_MAX).contains(&rig.begun()));
        Transfer::new(HEALTHY, MIB, MIB)
            .run(rig.client().await.unwrap())
            .await
            .unwrap();
        rig.thaw(calls).await;
    }
}

#[tokio::test]
async fn calls_for_another_account_pass_those_that_wait_on_the_same_connection() {
    let roce = Transport::Rdma(Provider::Roce);
    for (transport, read, written) in [(Transport::Tcp, MIB, 0), (roce, MIB, 0), (roce, 0, MIB)] {
        let (rig, mut calls) = (Rig::new(transport, |_| {}), JoinSet::new());
        let client = rig.client().await.unwrap();
        for _ in 0..20 {
            calls.spawn(Transfer::new(FROZEN, read, written).run(client.clone()));
        }
        until(|| rig.pauses() == 1).await;
        Transfer::new(HEALTHY, MIB, MIB).run(client).await.unwrap();
        // One connection gets only a share of its account.
        assert!(rig.begun() <= LARGE_CALLS_MAX / 2);
        rig.thaw(calls).await;
    }
}

#[tokio::test]
async fn calls_that_cannot_begin_are_put_off_once_their_account_is_stalled() {
    let rdma = [Provider::Roce, Provider::Iwarp].map(Transport::Rdma);
    let long = TRANSPORTS.map(|transport| (transport, MIB));
    let scenes = long.into_iter().chain(rdma.map(|transport| (transport, 0)));
    let scenes = scenes.map(|(transport, written)| async move {
        let (rig, mut calls) = (Rig::new(transport, |_| {}), JoinSet::new());
        let client = rig.client().await.unwrap();
        for _ in 0..70 {
            calls.spawn(Transfer::new(FROZEN, 0, written).run(client.clone()));
        }
        until(|| rig.pauses() == 1).await;
        tokio::time::sleep(Duration::from_millis(2500)).await;
        assert_eq!(rig.disks.put_off.load(SeqCst), 0, "it is only slow");

        rig.disks.is_stalled.store(true, SeqCst);
        until(|| rig.begun() + rig.disks.put_off.load(SeqCst) == 70).await;
        assert!(rig.begun() <= 56);
        Transfer::new(HEALTHY, MIB, MIB)
            .run(client.clone())
            .await
            .unwrap();

        rig.disks.is_thawed.send_replace(true);
        let outcomes = calls.join_all().await;
        assert_eq!(outcomes.into_iter().flatten().count(), rig.begun());
        rig.disks.is_stalled.store(false, SeqCst);
        Transfer::new(FROZEN, 0, written).run(client).await.unwrap();
    });
    futures_util::future::join_all(scenes).await;
}

#[tokio::test]
async fn a_new_connection_leaves_credits_for_the_stalled_calls_of_its_hosts_last() {
    let (rig, mut calls) = (
        Rig::new(Transport::Rdma(Provider::Iwarp), |_| {}),
        JoinSet::new(),
    );
    let client = rig.client().await.unwrap();
    for _ in 0..56 {
        calls.spawn(Transfer::new(FROZEN, 0, 0).run(client.clone()));
    }
    until(|| rig.begun() == 56).await;
    rig.disks.is_stalled.store(true, SeqCst);
    calls.shutdown().await;
    drop(client);
    until(|| rig.disks.first_backchannel.get().unwrap().is_closed()).await;

    let client = rig.client().await.unwrap();
    for _ in 0..20 {
        calls.spawn(Transfer::new(FROZEN, 0, 0).run(client.clone()));
    }
    until(|| rig.begun() + rig.disks.put_off.load(SeqCst) == 56 + 20).await;
    assert_eq!(rig.begun(), 63);
}

#[tokio::test]
async fn a_stalled_account_does_not_get_a_new_connections_only_credit() {
    let rig = Rig::new(Transport::Rdma(Provider::Iwarp), |_| {});
    rig.disks.is_stalled.store(true, SeqCst);
    let client = Client::connect(rig.addr, rig.config.clone()).await.unwrap();
    Transfer::new(FROZEN, 0, 0).run(client).await.unwrap_err();
    assert_eq!((rig.begun(), rig.disks.put_off.load(SeqCst)), (0, 1));
}

#[tokio::test]
async fn accounts_that_do_not_exist_are_all_one() {
    let rig = Rig::new(Transport::Tcp, |_| {});
    let reads = (100..200).map(|account| Transfer::new(account, MIB, 0));
    let mut peer = rig.send(reads.chain([Transfer::new(HEALTHY, 0, 0)]));
    peer.read_exact(&mut [0; 32]).unwrap();
    assert!(rig.begun() <= LARGE_CALLS_MAX / 2);
}

#[tokio::test]
async fn a_reply_keeps_its_memory_until_the_peer_has_taken_it() {
    let rig = Rig::new(Transport::Tcp, |limits| limits.memory = 0);
    rig.disks.is_thawed.send_replace(true);
    // The kernel's buffers hold fewer replies than these.
    let deaf = rig.send((0..100).map(|_| Transfer::new(FROZEN, MIB, 0)));
    let mut begun = 0;
    while begun == 0 || begun != rig.begun() {
        begun = rig.begun();
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let pauses = rig.pauses();
    let reading = tokio::spawn(Transfer::new(FROZEN, MIB, 0).run(rig.client().await.unwrap()));
    until(|| rig.pauses() > pauses || reading.is_finished()).await;
    // If the machine was too busy to fill the buffers in time, the other peer has had more replies.
    assert!(!reading.is_finished() || rig.begun() > begun + 1);
    reset(deaf);
    reading.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_tcp_connection_has_a_bounded_number_of_calls_under_way() {
    let rig = Rig::new(Transport::Tcp, |_| {});
    let mut peer = rig.send((0..1100).map(|_| Transfer::new(FROZEN, 0, 0)));
    until(|| rig.pauses() == 1).await;
    until(|| rig.begun() == 1024 / 8 * 7).await;
    rig.disks.is_thawed.send_replace(true);
    peer.read_exact(&mut [0; 1100 * 32]).unwrap();
}

#[tokio::test]
async fn a_peer_that_is_not_read_is_not_taken_to_stall_but_is_seen_to_leave() {
    let stall = Duration::from_millis(600);
    let rig = Rig::new(Transport::Tcp, |limits| {
        (limits.memory, limits.stall) = (0, stall)
    });
    let mut peer = rig.send([Transfer::new(FROZEN, MIB, 0)].into_iter());
    peer.write_all(&Transfer::new(FROZEN, 0, MIB).record(1)[..2000])
        .unwrap();
    until(|| rig.pauses() == 1).await;
    tokio::time::sleep(2 * stall).await;
    assert_eq!(rig.pauses(), 1);
    reset(peer);
    until(|| rig.pauses() == 0).await;
}

/// A process that is killed sends no reset, only the end of its stream.
#[tokio::test]
async fn a_peer_that_stops_sending_counts_as_gone_but_its_calls_are_answered() {
    let rig = Rig::new(Transport::Tcp, |limits| limits.memory = 0);
    let mut peer = rig.send((0..2).map(|_| Transfer::new(FROZEN, MIB, 0)));
    until(|| rig.pauses() == 1).await;
    let backchannel = rig.disks.first_backchannel.get().unwrap();
    assert!(!backchannel.is_closed());
    peer.shutdown(Shutdown::Write).unwrap();
    until(|| backchannel.is_closed() && rig.pauses() == 0).await;
    rig.disks.is_thawed.send_replace(true);
    let replies_bytes = peer.read_to_end(&mut Vec::new()).unwrap();
    assert_eq!(replies_bytes, 2 * (32 + MIB));
}

#[tokio::test]
async fn a_call_outlives_its_connection_but_not_in_the_connection_limit() {
    let rig = Rig::new(Transport::Tcp, |limits| limits.connections = 1);
    let peer = rig.send([Transfer::new(FROZEN, 0, 0)].into_iter());
    until(|| rig.begun() == 1).await;
    reset(peer);
    while rig.client().await.is_err() {}
    rig.disks.is_thawed.send_replace(true);
    until(|| rig.disks.ended.load(SeqCst) == 1).await;
}

#[tokio::test]
async fn a_panic_ends_its_connection_and_neither_other_connections_nor_other_calls() {
    let rig = Rig::new(Transport::Tcp, |_| {});
    let other = rig.client().await.unwrap();
    let mut peer = rig.send([Transfer::new(FROZEN, 0, 0)].into_iter());
    peer.write_all(&super::limits::record(1, PANIC)).unwrap();
    assert_eq!(peer.read(&mut [0]).unwrap(), 0);
    rig.disks.is_thawed.send_replace(true);
    until(|| rig.disks.ended.load(SeqCst) == 1).await;
    let transfer = Transfer::new(HEALTHY, 9, 9);
    transfer.run(other.clone()).await.unwrap();
    assert_eq!(*other.connections().borrow(), 1);
}

#[tokio::test]
async fn stalled_calls_do_not_keep_a_server_from_stopping() {
    let rig = Rig::new(Transport::Tcp, |limits| {
        limits.drain = Duration::from_secs(3600)
    });
    let mut peer = rig.send((0..20).map(|_| Transfer::new(FROZEN, MIB, 0)));
    until(|| rig.pauses() == 1).await;
    let stopping = tokio::task::spawn_blocking(|| rig.server.shutdown());
    peer.set_read_timeout(Some(Duration::from_secs(120)))
        .unwrap();
    assert_eq!(peer.read(&mut [0]).unwrap(), 0);
    drop(peer);
    stopping.await.unwrap();
    assert_eq!(Arc::strong_count(&rig.disks), 1);
}
