//! What the server makes of a back end that loses data or is busy.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use flitfs_nfs::v3::{self, Status};
use flitfs_server::Server;
use flitfs_server::fs::{
    Attributes, Context, Cookie, Entry, Error, FileId, FileSystem, FileType, Name, Result,
    Stability, Visitor,
};

use crate::harness::*;

/// A directory in which every name is the same file. All I/O on it waits, and none is kept.
#[derive(Default)]
struct Sink {
    is_busy: AtomicBool,
    losses: AtomicU64,
    /// The size of the file after any change. Before it, the file is empty.
    size: AtomicU64,
}

impl FileSystem for Sink {
    type Node = Attributes;

    fn root(&self) -> FileId {
        0.into()
    }

    fn resolve(&self, _: &Context, id: &FileId) -> Result<(Attributes, Attributes)> {
        let attributes = match id.to_u64() {
            Some(0) => Attributes::new(FileType::Directory, 1, 0o777),
            _ => Attributes::new(FileType::Regular, 2, 0o666),
        };
        Ok((attributes, attributes))
    }

    fn attributes(&self, _: &Context, node: &Attributes) -> Result<Attributes> {
        let mut attributes = *node;
        attributes.size = self.size.load(SeqCst);
        Ok(attributes)
    }

    fn lookup(&self, cx: &Context, _: &Attributes, _: Name) -> Result<Entry> {
        let id = 1.into();
        Ok(Entry {
            id,
            attributes: self.resolve(cx, &id)?.1,
        })
    }

    fn parent(&self, _: &Context, dir: &Attributes) -> Result<Entry> {
        Ok(Entry {
            id: self.root(),
            attributes: *dir,
        })
    }

    fn read_dir(
        &self,
        _: &Context,
        _: &Attributes,
        _: Cookie,
        _: &mut Visitor,
    ) -> Result<ControlFlow<()>> {
        Ok(ControlFlow::Continue(()))
    }

    fn read(&self, cx: &Context, _: &Attributes, _: u64, _: &mut [u8]) -> Result<usize> {
        cx.ensure_may_block().map(|()| 0)
    }

    fn write(
        &self,
        cx: &Context,
        _: &Attributes,
        _: u64,
        data: &[u8],
        _: Stability,
    ) -> Result<usize> {
        cx.ensure_may_block()?;
        if self.is_busy.load(SeqCst) {
            return Err(Error::TryLater);
        }
        // The data is lost before the call even returns.
        self.losses.fetch_add(1, SeqCst);
        Ok(data.len())
    }

    fn commit(&self, cx: &Context, _: &Attributes) -> Result<()> {
        assert!(cx.may_block, "a commit must not hold up an event loop");
        Ok(())
    }

    fn write_epoch(&self) -> u64 {
        self.losses.load(SeqCst)
    }
}

fn serve_sink() -> (Arc<Sink>, Server, Client, v3::Handle) {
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
fn a_call_that_would_block_runs_once_on_a_worker() {
    let (sink, _server, client, file) = serve_sink();
    assert_eq!(client.read(file, 0, 1), Ok((vec![], true)));
    assert_eq!(client.write(file, 0, b"x").unwrap().count, 1);
    assert_eq!(sink.losses.load(SeqCst), 1);
}

#[test]
fn try_later_is_not_remembered_as_the_reply() {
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
