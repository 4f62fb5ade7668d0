//! What NFSv4 asks of a back end, and on which threads.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::thread;

use flitfs_nfs::v4::{self, Access, Bitmap, GetAttr, GetFh, Lookup, Status};
use flitfs_server::fs::*;
use flitfs_server::{Clients, Export, Options, Server, Transport};
use flitfs_test_support::eventually;

use super::harness::*;
use crate::back_end::{Sink, serve_sink};
use crate::harness::builder;

/// A top directory, a file system mounted on it, a directory in that, and a file in that.
///
/// Every name leads one level down. An id is a depth.
#[derive(Default)]
struct Chain {
    writes: AtomicU32,
    calls_off_loops: AtomicU32,
    /// How many of the next lookups find a file that is gone by the time it is resolved.
    replacements: AtomicU32,
}

const GONE: u64 = 100;

impl Chain {
    fn entry(&self, depth: u64) -> Entry {
        let is_off_loop = !flitfs_runtime::is_event_loop();
        self.calls_off_loops.fetch_add(is_off_loop.into(), SeqCst);
        let (file_type, fsid, fileid) = match depth {
            0 => (FileType::Directory, 10, 2),
            1 => (FileType::Directory, 20, 2),
            2 => (FileType::Directory, 20, 3),
            _ => (FileType::Regular, 20, 4),
        };
        let mut attributes = Attributes::new(file_type, fileid, 0o777);
        attributes.fsid = fsid;
        let id = depth.into();
        Entry { id, attributes }
    }
}

impl FileSystem for Chain {
    type Node = u64;

    fn root(&self) -> FileId {
        0.into()
    }

    async fn resolve(&self, _: &Context<'_>, id: &FileId) -> Result<(u64, Attributes)> {
        let depth = id.to_u64().filter(|&it| it < GONE).ok_or(Error::Stale)?;
        Ok((depth, self.entry(depth).attributes))
    }

    async fn attributes(&self, _: &Context<'_>, depth: &u64) -> Result<Attributes> {
        Ok(self.entry(*depth).attributes)
    }

    async fn lookup(&self, _: &Context<'_>, depth: &u64, _: Name<'_>) -> Result<Entry> {
        let left = self
            .replacements
            .fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1));
        Ok(self.entry(left.map_or(depth + 1, |left| GONE + u64::from(left))))
    }

    async fn parent(&self, _: &Context<'_>, depth: &u64) -> Result<Entry> {
        Ok(self.entry(depth.saturating_sub(1)))
    }

    async fn read_dir(&self, _: &Context<'_>, _: &u64, _: Cookie, _: &mut Listing) -> Result<()> {
        Err(Error::TryLater)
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
        self.writes.fetch_add(1, SeqCst);
        Ok(data.len())
    }

    async fn usage(&self, _: &Context<'_>, _: &u64) -> Result<Usage> {
        tokio::task::yield_now().await;
        Ok(Usage::default())
    }
}

/// The array holds the handle at each depth.
fn serve_chain() -> (Arc<Chain>, Server, Session, [v4::Handle; 4]) {
    let chain = Arc::new(Chain::default());
    let server = builder().start(chain.clone()).unwrap();
    let session = Session::new(Connection::tcp(&server));
    let mut handles = [session.root(); 4];
    for depth in 1..4 {
        handles[depth] = session.lookup(handles[depth - 1], "any").unwrap();
    }
    (chain, server, session, handles)
}

#[test]
fn the_calls_that_linux_makes_most_end_on_an_event_loop() {
    let (chain, _server, session, [.., dir, file]) = serve_chain();
    let get = GetAttr(Bitmap::CHANGE | Bitmap::SIZE | Bitmap::MOUNTED_ON_FILEID);
    for ops in [
        Ops::on(file).op(read(0, 1)),
        Ops::on(file).op(write(0, b"x")).op(get),
        Ops::on(file).op(get),
        Ops::on(file).op(Access(1)).op(get),
        Ops::on(dir).op(Lookup(b"any")).op(GetFh).op(get),
    ] {
        assert_eq!(session.run(ops).status(), Ok(()));
    }
    assert_eq!(chain.calls_off_loops.load(SeqCst), 0);
}

#[test]
fn a_write_runs_once_although_the_getattr_after_it_waits() {
    let (chain, _server, session, [.., file]) = serve_chain();
    let ops = Ops::on(file)
        .op(write(0, b"x"))
        .op(GetAttr(Bitmap::SPACE_FREE));
    assert_eq!(session.run(ops).status(), Ok(()));
    assert_eq!(chain.writes.load(SeqCst), 1);
}

#[test]
fn a_call_that_waits_runs_once_although_its_connection_breaks_and_it_is_sent_again() {
    let (sink, server, _, file) = serve_sink();
    let session = Session::new(Connection::tcp(&server));
    let sequence = v4::Sequence {
        cache_this: true,
        ..session.next_sequence()
    };
    let ops = Ops::on(fh(file)).op(write(0, b"x")).after(sequence);
    let first = &session.connection;
    let pause = sink.pause.blocking_write();
    thread::scope(|scope| {
        scope.spawn(|| assert!(first.try_run(ops.clone()).is_err()));
        sink.await_writes(1);
        block_on(first.rpc.close());
    });

    let second = Connection::tcp(&server);
    assert_eq!(second.run(ops.clone()).status(), Err(Status::DELAY));
    drop(pause);
    let status = || second.run(ops.clone()).status();
    let answer = eventually(|| Some(status()).filter(|&it| it != Err(Status::DELAY)));
    assert_eq!((answer, sink.writes_begun()), (Ok(()), 1));
}

#[test]
fn the_change_attribute_of_a_back_end_is_passed_on() {
    let (sink, server, _, file) = serve_sink();
    let session = Session::new(Connection::tcp(&server));
    for change in [7, 3, u64::MAX] {
        sink.change.store(change, SeqCst);
        assert_eq!(session.change(fh(file)), change);
    }
}

#[test]
fn attributes_in_a_listing_spare_the_lookups() {
    let (sink, server, _, _) = serve_sink();
    let session = Session::new(Connection::tcp(&server));
    let dir = session.root();
    let lookups = sink.lookups.load(SeqCst);
    sink.change.store(7, SeqCst);
    let listing = session.on(dir, list(0, 4096, Bitmap::SIZE | Bitmap::CHANGE));
    let listed = listing.unwrap().entries.0.pop().unwrap().attributes;
    assert_eq!(
        (listed.size, listed.change),
        (Some(Sink::LISTED_SIZE), Some(7))
    );
    assert_eq!(sink.lookups.load(SeqCst), lookups);
}

#[test]
fn an_open_whose_name_is_replaced_meanwhile_gets_the_new_file() {
    let (chain, _server, session, [.., dir, file]) = serve_chain();
    let open = v4::Open {
        seqid: 0,
        access: v4::Open::READ,
        deny: 0,
        owner: v4::StateOwner {
            client: 0,
            owner: b"",
        },
        create: None,
        claim: v4::Claim::Null(b"any"),
    };
    for (replacements, opened) in [(1, Ok(file)), (2, Err(Status::DELAY))] {
        chain.replacements.store(replacements, SeqCst);
        assert_eq!(session.follow(dir, open.clone()), opened);
    }
}

#[test]
fn a_busy_back_end_asks_the_client_to_wait() {
    let (_, _server, session, [top, ..]) = serve_chain();
    assert_eq!(
        session.on(top, list(0, 1000, Bitmap::EMPTY)),
        Err(Status::DELAY)
    );
}

/// A directory with a mount point that hangs. The directory itself may hang too.
struct Hanging {
    top_hangs: bool,
}

impl FileSystem for Hanging {
    type Node = ();

    fn root(&self) -> FileId {
        0.into()
    }

    async fn resolve(&self, cx: &Context<'_>, _: &FileId) -> Result<((), Attributes)> {
        Ok(((), self.attributes(cx, &()).await?))
    }

    async fn attributes(&self, _: &Context<'_>, (): &()) -> Result<Attributes> {
        if self.top_hangs {
            pending::<()>().await;
        }
        Ok(Attributes::new(FileType::Directory, 1, 0o777))
    }

    async fn lookup(&self, _: &Context<'_>, (): &(), _: Name<'_>) -> Result<Entry> {
        pending().await
    }

    async fn parent(&self, _: &Context<'_>, (): &()) -> Result<Entry> {
        pending().await
    }

    async fn read_dir(&self, _: &Context<'_>, (): &(), _: Cookie, to: &mut Listing) -> Result<()> {
        let mut mount = DirEntry::new(Name::new("mount").unwrap(), 2, Cookie::MIN);
        mount.is_mount_point = true;
        to.extend([mount]);
        Ok(())
    }

    async fn read(&self, _: &Context<'_>, (): &(), _: u64, _: usize) -> Result<Bytes> {
        pending().await
    }
}

#[test]
fn a_listing_does_without_the_attributes_of_a_mount_or_an_export_that_hangs() {
    let exports = [("/hung", true), ("/outer", false)].map(|(path, top_hangs)| {
        Export::new(path, Arc::new(Hanging { top_hangs })).client(Clients::OwnUsers, Options::new())
    });
    let builder = Server::builder().any_ports().transports([Transport::Tcp]);
    let server = builder.start_with(exports).unwrap();
    let session = Session::new(Connection::tcp(&server));
    let statuses = |dir| {
        let listing = session.on(dir, list(0, 4096, Bitmap::SIZE | Bitmap::RDATTR_ERROR));
        let entries = listing.unwrap().entries.0.into_iter();
        BTreeMap::from_iter(entries.map(|it| (it.name, it.attributes.rdattr_error.unwrap().0)))
    };
    let root = session.root();
    let delay = Err(Status::DELAY);
    let expected = BTreeMap::from([(&b"hung"[..], delay), (b"outer", Ok(()))]);
    assert_eq!(statuses(root), expected);
    let outer = session.lookup(root, "outer").unwrap();
    assert_eq!(statuses(outer), BTreeMap::from([(&b"mount"[..], delay)]));
}

#[test]
fn a_mount_point_does_not_pass_for_the_directory_above_it() {
    let (_, _server, session, handles) = serve_chain();
    let get = GetAttr(Bitmap::FSID | Bitmap::FILEID | Bitmap::MOUNTED_ON_FILEID);
    let [top, mount, dir, file] = handles.map(|handle| session.on(handle, get).unwrap());
    assert_ne!(mount.fsid, top.fsid);
    assert_eq!(mount.fileid, top.fileid);
    assert_ne!(mount.mounted_on_fileid, top.fileid);
    for plain in [top, dir, file] {
        assert_eq!(plain.mounted_on_fileid, plain.fileid);
    }
}
