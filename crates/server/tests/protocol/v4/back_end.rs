//! What NFSv4 asks of a back end, and on which threads.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use flitfs_nfs::v4::{self, Access, Bitmap, GetAttr, GetFh, Lookup, Status};
use flitfs_server::Server;
use flitfs_server::fs::*;

use super::harness::*;
use crate::harness::builder;

/// A top directory, a file system mounted on it, a directory in that, and a file in that.
///
/// Every name leads one level down. An id is a depth.
#[derive(Default)]
struct Chain {
    writes_on_loops: AtomicU32,
    writes_on_workers: AtomicU32,
    calls_on_workers: AtomicU32,
    /// How many of the next lookups find a file that is gone by the time it is resolved.
    replacements: AtomicU32,
}

const GONE: u64 = 100;

impl Chain {
    fn entry(&self, cx: &Context, depth: u64) -> Entry {
        self.calls_on_workers.fetch_add(cx.may_block.into(), SeqCst);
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

    fn resolve(&self, cx: &Context, id: &FileId) -> Result<(u64, Attributes)> {
        let depth = id.to_u64().filter(|&it| it < GONE).ok_or(Error::Stale)?;
        Ok((depth, self.entry(cx, depth).attributes))
    }

    fn attributes(&self, cx: &Context, depth: &u64) -> Result<Attributes> {
        Ok(self.entry(cx, *depth).attributes)
    }

    fn lookup(&self, cx: &Context, depth: &u64, _: Name) -> Result<Entry> {
        let left = (self.replacements).fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1));
        Ok(self.entry(cx, left.map_or(depth + 1, |left| GONE + u64::from(left))))
    }

    fn parent(&self, cx: &Context, depth: &u64) -> Result<Entry> {
        Ok(self.entry(cx, depth.saturating_sub(1)))
    }

    fn read_dir(
        &self,
        _: &Context,
        _: &u64,
        _: Cookie,
        _: &mut Visitor,
    ) -> Result<ControlFlow<()>> {
        Err(Error::TryLater)
    }

    fn read(&self, _: &Context, _: &u64, _: u64, _: &mut [u8]) -> Result<usize> {
        Ok(0)
    }

    fn write(&self, cx: &Context, _: &u64, _: u64, data: &[u8], _: Stability) -> Result<usize> {
        match cx.may_block {
            true => self.writes_on_workers.fetch_add(1, SeqCst),
            false => self.writes_on_loops.fetch_add(1, SeqCst),
        };
        Ok(data.len())
    }

    fn usage(&self, cx: &Context, _: &u64) -> Result<Usage> {
        cx.ensure_may_block().map(|()| Usage::default())
    }
}

/// Returns the handle at each depth too.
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
fn the_calls_that_linux_makes_most_can_end_on_an_event_loop() {
    let (chain, _server, session, [.., dir, file]) = serve_chain();
    let get = GetAttr(Bitmap::CHANGE | Bitmap::SIZE | Bitmap::MOUNTED_ON_FILEID);
    for ops in [
        Ops::on(file).op(read(0, 1)),
        Ops::on(file).op(write(0, b"x")).op(get),
        Ops::on(file).op(get),
        Ops::on(file).op(Access(1)).op(get),
        Ops::on(dir).op(Lookup(b"any")).op(GetFh).op(get),
    ] {
        // A busy machine can make a call seem slow, which sends some of the next to workers.
        let stays = (0..100).any(|_| {
            chain.calls_on_workers.store(0, SeqCst);
            assert_eq!(session.run(ops.clone()).status(), Ok(()));
            chain.calls_on_workers.load(SeqCst) == 0
        });
        assert!(stays);
    }
}

#[test]
fn a_write_runs_once_although_the_getattr_after_it_waits() {
    let (chain, _server, session, [.., file]) = serve_chain();
    let ops = Ops::on(file)
        .op(write(0, b"x"))
        .op(GetAttr(Bitmap::SPACE_FREE));
    assert_eq!(session.run(ops).status(), Ok(()));
    let writes = [&chain.writes_on_loops, &chain.writes_on_workers];
    assert_eq!(writes.map(|count| count.load(SeqCst)), [0, 1]);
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
