//! What a client holds on a stalled export holds up nothing elsewhere.

mod minor0;
mod nlm;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::thread;

use bytes::Bytes;
use flitfs_nfs::v4::{self, CreateHow, Handle, Open, Stateid, Status};
use flitfs_runtime::BoxFuture;
use flitfs_server::fs::*;
use flitfs_server::{Builder, Clients, Export, Options, Server, Squash, Transport};
use flitfs_test_support::{eventually, wait_until};
use tempfile::TempDir;
use tokio::sync::watch;

use super::client::*;
use super::restart::{reclaim_lock, reclaim_open};
use crate::v4::harness::block_on;

/// A directory in which every name is the same file. Its opens, changes and locks can be stalled.
#[derive(Clone, Default)]
struct StallingFs {
    is_stalled: watch::Sender<bool>,
    waiting_calls: Arc<AtomicU32>,
    writes: Arc<AtomicU32>,
    stalls_opens: bool,
    /// How many of the next opens are to be tried again.
    busy_opens: Arc<AtomicU32>,
    /// Whether every use of the file is to be tried again.
    is_busy: Arc<AtomicBool>,
}

impl StallingFs {
    async fn answer(&self) {
        self.waiting_calls.fetch_add(1, SeqCst);
        let mut is_stalled = self.is_stalled.subscribe();
        is_stalled.wait_for(|it| !it).await.unwrap();
        self.waiting_calls.fetch_sub(1, SeqCst);
    }

    fn stall(&self, is_stalled: bool) {
        self.is_stalled.send_replace(is_stalled);
    }

    fn wait_for_a_stalled_call(&self) {
        wait_until(|| self.waiting_calls.load(SeqCst) > 0);
    }
}

fn entry(number: u64) -> Entry {
    let file_type = [FileType::Directory, FileType::Regular][number as usize];
    Entry {
        id: number.into(),
        attributes: Attributes::new(file_type, number + 1, 0o777),
    }
}

impl FileSystem for StallingFs {
    type Node = u64;

    fn root(&self) -> FileId {
        0.into()
    }

    async fn resolve(&self, _: &Context<'_>, id: &FileId) -> Result<(u64, Attributes)> {
        let number = id.to_u64().ok_or(Error::Stale)?;
        if number == 1 && self.is_busy.load(SeqCst) {
            return Err(Error::TryLater);
        }
        Ok((number, entry(number).attributes))
    }

    async fn attributes(&self, _: &Context<'_>, number: &u64) -> Result<Attributes> {
        Ok(entry(*number).attributes)
    }

    async fn lookup(&self, _: &Context<'_>, _: &u64, _: Name<'_>) -> Result<Entry> {
        Ok(entry(1))
    }

    async fn parent(&self, _: &Context<'_>, _: &u64) -> Result<Entry> {
        Ok(entry(0))
    }

    async fn read_dir(&self, _: &Context<'_>, _: &u64, _: Cookie, _: &mut Listing) -> Result<()> {
        Ok(())
    }

    async fn read(&self, _: &Context<'_>, _: &u64, _: u64, _: usize) -> Result<Bytes> {
        Ok(Bytes::new())
    }

    async fn write(
        &self,
        _: &Context<'_>,
        _: &u64,
        _: u64,
        data: Bytes,
        _: Stability,
    ) -> Result<usize> {
        self.answer().await;
        self.writes.fetch_add(1, SeqCst);
        Ok(data.len())
    }

    async fn create(
        &self,
        _: &Context<'_>,
        _: &u64,
        _: Name<'_>,
        _: NewFile<'_>,
        _: &SetAttributes,
    ) -> Result<Entry> {
        self.answer().await;
        Ok(entry(1))
    }

    async fn open(
        &self,
        _: &Context<'_>,
        _: &u64,
        _: Access,
    ) -> Result<Option<Box<dyn OpenFile<u64>>>> {
        if self.stalls_opens {
            self.answer().await;
        }
        match self
            .busy_opens
            .fetch_update(SeqCst, SeqCst, |it| it.checked_sub(1))
        {
            Ok(_) => Err(Error::TryLater),
            Err(_) => Ok(None),
        }
    }

    async fn lock_holder(
        &self,
        _: &Context<'_>,
        _: &u64,
        _: LockKind,
    ) -> Result<Option<Box<dyn LockHolder>>> {
        Ok(Some(Box::new(self.clone())))
    }
}

impl LockHolder for StallingFs {
    fn can_hold(&self, _: LockKind) -> bool {
        true
    }

    fn lock(&self, _: Lock) -> BoxFuture<'_, Result<Option<Lock>>> {
        Box::pin(async { Ok(None) })
    }

    fn unlock(&self, _: ByteRange) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            self.answer().await;
            Ok(())
        })
    }

    fn test(&self, _: Lock) -> BoxFuture<'_, Result<Option<Lock>>> {
        Box::pin(async { Ok(None) })
    }

    fn watch_opens(&self, _: OnBreak) -> BoxFuture<'_, Option<Watch>> {
        Box::pin(async {
            self.answer().await;
            Some(Watch::new(()))
        })
    }
}

fn start(
    builder: Builder,
    lease_seconds: u16,
    disk: &StallingFs,
    healthy: Arc<MemoryFs>,
) -> Server {
    let builder = builder
        .any_ports()
        .transports([Transport::Tcp])
        .lease_seconds(lease_seconds.try_into().unwrap());
    let exports = [
        Export::new("/disk", Arc::new(disk.clone())).key([1; 16]),
        Export::new("/healthy", healthy).key([2; 16]),
    ];
    let options = Options::new().writable(true).squash(Squash::None);
    let exports = exports.map(|it| {
        it.acts_as_caller(true)
            .client(Clients::OwnUsers, options.clone())
    });
    builder.start_with(exports).unwrap()
}

/// A server of two exports, and a file in each.
struct TwoExports {
    server: Server,
    disk: StallingFs,
    on_disk: Handle,
    healthy: Handle,
}

impl TwoExports {
    fn new(lease_seconds: u16) -> Self {
        let disk = StallingFs::default();
        let server = start(
            Server::builder(),
            lease_seconds,
            &disk,
            Arc::new(MemoryFs::new()),
        );
        let peer = V4Client::new(&server, "maker");
        let [on_disk, healthy] = ["disk", "healthy"].map(|export| {
            let dir = peer.lookup(peer.root(), export).unwrap();
            let made = peer.on(dir, create("file", CreateHow::Unchecked(mode(0o666))));
            let file = peer.lookup(dir, "file").unwrap();
            peer.close(file, made.unwrap().stateid).unwrap();
            file
        });
        Self {
            server,
            disk,
            on_disk,
            healthy,
        }
    }

    /// A client that has both files locked, and the stateid of its lock on the disk.
    fn holder(&self) -> (V4Client, Stateid) {
        let peer = V4Client::new(&self.server, "holder");
        lock_whole(&peer, self.healthy).unwrap();
        let held = lock_whole(&peer, self.on_disk).unwrap();
        (peer, held)
    }

    /// Leaves a WRITE of `peer` waiting for the disk, and closes its connection.
    fn abandon_write(&self, peer: V4Client, stateid: Stateid) {
        let write = v4::Write {
            stateid,
            ..crate::v4::harness::write(0, b"late")
        };
        self.abandon(peer, Ops::on(self.on_disk).op(write));
    }

    fn abandon(&self, peer: V4Client, ops: Ops) {
        self.disk.stall(true);
        let call = ops.after(peer.next_sequence());
        let connection = &peer.connection;
        thread::scope(|scope| {
            scope.spawn(|| assert!(connection.try_run(call).is_err()));
            self.disk.wait_for_a_stalled_call();
            block_on(connection.rpc.close());
        });
    }
}

fn lock_whole(peer: &V4Client, file: Handle) -> Result<Stateid, Status> {
    let open = peer.open(file, Open::BOTH, 0)?;
    peer.on(file, lock(open, "o", v4::LockKind::WriteBlocking, WHOLE))
}

#[test]
fn a_client_expires_and_is_evicted_although_its_lock_on_a_stalled_export_cannot_be_freed() {
    let exports = TwoExports::new(3);
    let (holder, _) = exports.holder();
    exports.disk.stall(true);
    // Each client gets the lock once its holder has expired, which shows that leases are still reaped.
    for name in ["first", "second"] {
        let peer = V4Client::new(&exports.server, name);
        eventually(|| lock_whole(&peer, exports.healthy).ok());
    }
    exports.disk.wait_for_a_stalled_call();
    assert_eq!(holder.flags(), Err(Status::BADSESSION));
    exports.server.shutdown();
}

#[test]
fn a_client_that_restarts_loses_its_locks_in_each_export_once_its_writes_there_are_over() {
    let exports = TwoExports::new(90);
    let (holder, held) = exports.holder();
    let waiter = V4Client::new(&exports.server, "waiter");
    assert_eq!(lock_whole(&waiter, exports.healthy), Err(Status::DENIED));
    exports.abandon_write(holder, held);

    let restarted = V4Client::reclaiming(&exports.server, "holder", 1);
    restarted.reclaim_complete().unwrap();
    assert_eq!(waiter.callback(), Callback::NotifyLock(b"o".into()));
    lock_whole(&waiter, exports.healthy).unwrap();

    let file = exports.on_disk;
    let writes = exports.disk.writes.clone();
    let next = thread::spawn(move || lock_whole(&restarted, file).map(|_| writes.load(SeqCst)));
    waiter.flags().unwrap();
    assert!(!next.is_finished());
    exports.disk.stall(false);
    assert_eq!(next.join().unwrap(), Ok(1));
}

#[test]
fn an_open_that_outlives_its_client_does_not_keep_the_clients_locks() {
    let exports = TwoExports::new(90);
    let (holder, _) = exports.holder();
    let dir = holder.lookup(holder.root(), "disk").unwrap();
    let creating = create("file", CreateHow::Guarded(mode(0o666)));
    exports.abandon(holder, Ops::on(dir).op(creating));
    let restarted = V4Client::reclaiming(&exports.server, "holder", 1);
    restarted.reclaim_complete().unwrap();
    exports.disk.stall(false);
    lock_whole(&restarted, exports.on_disk).unwrap();
}

#[test]
fn an_open_that_has_made_its_file_stops_waiting_when_its_client_ends() {
    let exports = TwoExports::new(90);
    let (holder, _) = exports.holder();
    let waiter = V4Client::new(&exports.server, "waiter");
    assert_eq!(lock_whole(&waiter, exports.on_disk), Err(Status::DENIED));
    let dir = holder.lookup(holder.root(), "disk").unwrap();
    let creating = create("file", CreateHow::Guarded(mode(0o666)));
    exports.abandon(holder, Ops::on(dir).op(creating));
    exports.disk.busy_opens.store(u32::MAX, SeqCst);
    exports.disk.stall(false);
    V4Client::reclaiming(&exports.server, "holder", 1);
    assert_eq!(waiter.callback(), Callback::NotifyLock(b"o".into()));
}

#[test]
fn a_stalled_call_does_not_keep_the_lease_of_a_client_that_has_gone() {
    let exports = TwoExports::new(3);
    let (holder, held) = exports.holder();
    exports.abandon_write(holder, held);
    let other = V4Client::new(&exports.server, "other");
    eventually(|| lock_whole(&other, exports.healthy).ok());
    exports.disk.stall(false);
}

#[test]
fn an_open_that_has_made_its_file_waits_instead_of_asking_the_client_to_try_again() {
    let exports = TwoExports::new(90);
    let peer = V4Client::new(&exports.server, "a");
    let dir = peer.lookup(peer.root(), "disk").unwrap();
    exports.disk.busy_opens.store(3, SeqCst);
    assert_eq!(
        peer.open(exports.on_disk, Open::READ, 0),
        Err(Status::DELAY)
    );
    peer.on(dir, create("new", CreateHow::Guarded(mode(0o666))))
        .unwrap();
    assert_eq!(exports.disk.busy_opens.load(SeqCst), 0);
}

/// What outlives a server of two exports.
struct Machine {
    disk: StallingFs,
    healthy: Arc<MemoryFs>,
    dirs: [TempDir; 2],
}

impl Machine {
    /// Runs a server until its client "holder" has locked one file on the disk and two healthy ones.
    fn with_locks() -> (Self, [Handle; 3]) {
        let machine = Self {
            disk: StallingFs {
                stalls_opens: true,
                ..StallingFs::default()
            },
            healthy: Arc::new(MemoryFs::new()),
            dirs: [scratch(), scratch()],
        };
        let server = machine.start();
        let holder = V4Client::new(&server, "holder");
        let files = [("disk", "a"), ("healthy", "b"), ("healthy", "c")].map(|(export, name)| {
            let dir = holder.lookup(holder.root(), export).unwrap();
            let creating = create(name, CreateHow::Unchecked(mode(0o666)));
            holder.on(dir, creating).unwrap();
            let file = holder.lookup(dir, name).unwrap();
            lock_whole(&holder, file).unwrap();
            file
        });
        (machine, files)
    }

    fn start(&self) -> Server {
        let [export, state] = self.dirs.each_ref().map(TempDir::path);
        let state = StateDir::open(export, Some(state), true).unwrap();
        let records = state.client_records().unwrap().unwrap();
        let builder = Server::builder().client_records(records);
        start(builder, 3, &self.disk, self.healthy.clone())
    }
}

#[test]
fn a_client_whose_reclaim_hangs_loses_only_the_locks_that_others_take_after_the_grace_period() {
    let (machine, [on_disk, wanted, unwanted]) = Machine::with_locks();
    machine.disk.stall(true);
    let server = machine.start();
    let holder = V4Client::reclaiming(&server, "holder", 0);
    let hanging = thread::spawn(move || reclaim_lock(&holder, on_disk).map(|_| holder));
    machine.disk.wait_for_a_stalled_call();

    let other = V4Client::new(&server, "other");
    let held = eventually(|| lock_whole(&other, wanted).ok());
    other.unlock(wanted, held, WHOLE).unwrap();
    other.open(unwanted, Open::BOTH, 0).unwrap();

    machine.disk.stall(false);
    let holder = hanging.join().unwrap().unwrap();
    assert_eq!(reclaim_lock(&holder, wanted), Err(Status::RECLAIM_BAD));
    reclaim_lock(&holder, unwanted).unwrap();
    holder.reclaim_complete().unwrap();
    assert_eq!(lock_whole(&other, unwanted), Err(Status::DENIED));
}

#[test]
fn a_client_whose_reclaim_is_answered_with_delay_may_reclaim_after_the_grace_period() {
    let (machine, [on_disk, wanted, unwanted]) = Machine::with_locks();
    machine.disk.busy_opens.store(u32::MAX, SeqCst);
    let server = machine.start();
    let holder = V4Client::reclaiming(&server, "holder", 0);
    let other = V4Client::new(&server, "other");
    eventually(|| {
        assert_eq!(reclaim_open(&holder, on_disk), Err(Status::DELAY));
        lock_whole(&other, wanted).ok()
    });
    reclaim_lock(&holder, unwanted).unwrap();

    // The next server cannot know which files others have locked meanwhile.
    server.shutdown();
    let server = machine.start();
    let holder = V4Client::reclaiming(&server, "holder", 0);
    assert_eq!(reclaim_lock(&holder, wanted), Err(Status::NO_GRACE));
}
