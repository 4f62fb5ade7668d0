//! What the server makes of a back end that loses data, is busy or waits.

use std::collections::HashSet;
use std::io::Write;
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::{self, ThreadId};

use flitfs_nfs::Request;
use flitfs_nfs::v3::{self, Status};
use flitfs_rpc::{CallHeader, Credential, ReplyHeader};
use flitfs_server::Server;
use flitfs_server::fs::{
    Attributes, Bytes, Context, Cookie, DirEntry, Entry, Error, FileId, FileSystem, FileType,
    Listing, Name, Result, Stability,
};
use flitfs_test_support::{TIMEOUT, read_record, record, wait_until};
use flitfs_xdr::{Decoder, Encode};
use parking_lot::Mutex;
use tokio::sync::RwLock;

use crate::harness::*;

/// A directory in which every name is the same file. Nothing that is written to it is kept.
#[derive(Default)]
pub(crate) struct Sink {
    is_busy: AtomicBool,
    losses: AtomicU64,
    /// The size of the file after any change. Before it, the file is empty.
    size: AtomicU64,
    /// The file's change attribute.
    pub(crate) change: AtomicU64,
    pub(crate) lookups: AtomicU64,
    /// Writes wait while a test holds this lock.
    pub(crate) pause: RwLock<()>,
    /// The thread on which each write began.
    writes: Mutex<Vec<ThreadId>>,
}

impl Sink {
    /// The size that the directory's listing gives for its one entry.
    pub(crate) const LISTED_SIZE: u64 = 77;

    pub(crate) fn writes_begun(&self) -> usize {
        self.writes.lock().len()
    }

    #[track_caller]
    pub(crate) fn await_writes(&self, count: usize) {
        wait_until(|| self.writes_begun() >= count);
    }
}

impl FileSystem for Sink {
    type Node = Attributes;

    fn root(&self) -> FileId {
        0.into()
    }

    async fn resolve(&self, _: &Context<'_>, id: &FileId) -> Result<(Attributes, Attributes)> {
        let mut attributes = match id.to_u64() {
            Some(0) => Attributes::new(FileType::Directory, 1, 0o777),
            _ => Attributes::new(FileType::Regular, 2, 0o666),
        };
        attributes.change = Some(self.change.load(SeqCst));
        Ok((attributes, attributes))
    }

    async fn attributes(&self, _: &Context<'_>, node: &Attributes) -> Result<Attributes> {
        let mut attributes = *node;
        attributes.size = self.size.load(SeqCst);
        Ok(attributes)
    }

    async fn lookup(&self, cx: &Context<'_>, _: &Attributes, _: Name<'_>) -> Result<Entry> {
        self.lookups.fetch_add(1, SeqCst);
        let id = 1.into();
        Ok(Entry {
            id,
            attributes: self.resolve(cx, &id).await?.1,
        })
    }

    async fn parent(&self, _: &Context<'_>, dir: &Attributes) -> Result<Entry> {
        Ok(Entry {
            id: self.root(),
            attributes: *dir,
        })
    }

    async fn read_dir(
        &self,
        cx: &Context<'_>,
        _: &Attributes,
        after: Cookie,
        listing: &mut Listing,
    ) -> Result<()> {
        let id = 1.into();
        let (_, mut attributes) = self.resolve(cx, &id).await?;
        attributes.size = Self::LISTED_SIZE;
        let name = Name::new("listed").unwrap();
        let file = Entry { id, attributes };
        let entry = DirEntry::with_attributes(name, file, Cookie::MIN);
        listing.extend((after == Cookie::START).then_some(entry));
        Ok(())
    }

    async fn read(&self, _: &Context<'_>, _: &Attributes, _: u64, _: usize) -> Result<Bytes> {
        Ok(Bytes::new())
    }

    async fn write(
        &self,
        _: &Context<'_>,
        _: &Attributes,
        _: u64,
        data: Bytes,
        _: Stability,
    ) -> Result<usize> {
        self.writes.lock().push(thread::current().id());
        drop(self.pause.read().await);
        if self.is_busy.load(SeqCst) {
            return Err(Error::TryLater);
        }
        // The data is lost before the call even returns.
        self.losses.fetch_add(1, SeqCst);
        Ok(data.len())
    }

    async fn commit(&self, _: &Context<'_>, _: &Attributes) -> Result<()> {
        Ok(())
    }

    fn write_epoch(&self) -> u64 {
        self.losses.load(SeqCst)
    }
}

pub(crate) fn serve_sink() -> (Arc<Sink>, Server, Client, v3::Handle) {
    let sink = Arc::new(Sink::default());
    let server = builder().start(sink.clone()).unwrap();
    let client = Client::connect(&server);
    let file = client.lookup(client.root(), "any").unwrap();
    (sink, server, client, file)
}

#[test]
fn lost_data_changes_the_verifier() {
    let (_, _server, client, file) = serve_sink();
    let written = client.write(file, 0, b"x").unwrap().verifier;
    assert_ne!(client.commit(file).unwrap(), written);
}

#[test]
fn hundreds_of_calls_wait_on_one_connection_and_hold_no_thread() {
    let (sink, server, _, file) = serve_sink();
    let mut stream = connect(&server);
    let pause = sink.pause.blocking_write();
    for xid in 0..500 {
        send(&mut stream, xid, &write_call(file, 0, b"x"));
    }
    sink.await_writes(500);
    let threads = HashSet::<ThreadId>::from_iter(sink.writes.lock().clone());
    assert_eq!(threads.len(), 1);
    send(&mut stream, 500, &v3::GetAttr { object: file });
    assert_eq!(receive(&mut stream), 500);

    drop(pause);
    let answered = HashSet::<u32>::from_iter((0..500).map(|_| receive(&mut stream)));
    assert_eq!((answered.len(), sink.writes_begun()), (500, 500));
}

#[test]
fn a_call_that_waits_runs_once_although_its_connection_breaks_and_it_is_sent_again() {
    let (sink, server, _, file) = serve_sink();
    let call = write_call(file, 0, b"x");
    let pause = sink.pause.blocking_write();
    let mut first = connect(&server);
    send(&mut first, 1, &call);
    sink.await_writes(1);
    drop(first);

    let mut second = connect(&server);
    send(&mut second, 1, &call);
    // Calls begin in order, so this reply shows that the repeated one has arrived.
    send(&mut second, 2, &v3::GetAttr { object: file });
    assert_eq!(receive(&mut second), 2);
    drop(pause);
    assert_eq!(receive(&mut second), 1);
    assert_eq!((sink.writes_begun(), sink.losses.load(SeqCst)), (1, 1));
}

#[test]
fn attributes_in_a_listing_spare_the_lookups() {
    let (sink, _server, client, file) = serve_sink();
    let dir = client.root();
    let lookups = sink.lookups.load(SeqCst);
    let listing = client.call(v3::ReadDirPlus {
        dir,
        cookie: 0,
        verifier: [0; 8],
        dir_count: 0,
        max_count: 4096,
    });
    let listed = listing.unwrap().entries.0.pop().unwrap();
    assert_eq!(listed.handle, Some(file));
    assert_eq!(listed.attributes.unwrap().size, Sink::LISTED_SIZE);
    assert_eq!(sink.lookups.load(SeqCst), lookups);
}

#[test]
fn a_jukebox_reply_is_not_kept_in_the_reply_cache() {
    let (sink, _server, client, file) = serve_sink();
    let xid = client.xid.get();
    sink.is_busy.store(true, SeqCst);
    assert_eq!(client.write(file, 0, b"x"), Err(Status::JUKEBOX));
    sink.is_busy.store(false, SeqCst);
    client.xid.set(xid);
    assert_eq!(client.write(file, 0, b"x").unwrap().count, 1);
}

#[test]
fn a_write_does_not_pass_off_a_local_append_as_its_own() {
    let (sink, _server, client, file) = serve_sink();
    for (size, is_alone) in [(3, true), (4, false), (2, false)] {
        sink.size.store(size, SeqCst);
        let wcc = client.write(file, 2, b"x").unwrap().wcc;
        assert_eq!(wcc.after.unwrap().size, size);
        assert_eq!(wcc.before.is_some(), is_alone);
    }
}

fn connect(server: &Server) -> TcpStream {
    let stream = TcpStream::connect((server.addresses()[0], server.ports().tcp)).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream
}

/// Unlike [`Client`], this does not wait for the reply.
fn send<R: Request>(stream: &mut TcpStream, xid: u32, request: &R) {
    let header = CallHeader {
        xid,
        procedure: procedure::<R>(),
        credential: Credential::None,
    };
    let mut call = header.to_message();
    call.put(request);
    stream
        .write_all(&record(&call.into_bytes().unwrap()))
        .unwrap();
}

/// Returns the XID of the next reply, which must report success.
fn receive(stream: &mut TcpStream) -> u32 {
    let reply = read_record(stream).unwrap();
    let mut decoder = Decoder::new(&reply);
    let header: ReplyHeader = decoder.decode().unwrap();
    assert_eq!((header.status, decoder.decode()), (Ok(()), Ok(0u32)));
    header.xid
}
