//! What both back ends do beyond the needs of NFSv3.

use std::sync::mpsc::{self, Receiver};

use flitfs_fs::{
    Access, Error, FileId, FileSystem, NewFile, OpenFile, Result, Seek, Stability, Watch, XattrMode,
};
use flitfs_test_support::{TIMEOUT, eventually};

use super::{Driver, Wait, caller, mode, size};

pub(crate) const READ: Access = Access {
    read: true,
    write: false,
    execute: false,
};
pub(crate) const WRITE: Access = Access {
    write: true,
    ..READ
};

/// A watch, and the channel on which it reports a change.
pub(crate) struct Watched(pub Watch, pub Receiver<()>);

impl Watched {
    #[track_caller]
    pub(crate) fn await_break(&self) {
        self.1.recv_timeout(TIMEOUT).unwrap();
    }
}

impl<F: FileSystem> Driver<F> {
    pub(crate) fn open(&self, id: FileId, access: Access) -> Result<Box<dyn OpenFile<F::Node>>> {
        self.call(id, |cx, file| {
            Ok(self.fs.open(cx, file, access).wait()?.unwrap())
        })
    }

    pub(crate) fn watch(&self, id: FileId) -> Option<Watched> {
        let (file, _) = self.fs.resolve(&self.cx, &id).wait().unwrap();
        let (sender, receiver) = mpsc::channel();
        let on_break = Box::new(move || _ = sender.send(()));
        Some(Watched(
            self.fs.watch(&self.cx, &file, on_break).wait()?,
            receiver,
        ))
    }

    /// A file that is open for writing cannot be watched, and another test's child process may
    /// hold a copy of a closed descriptor between `fork` and `exec`.
    pub(crate) fn await_watch(&self, path: &str) -> Watched {
        eventually(|| self.watch(self.id(path)))
    }

    pub(crate) fn seek(&self, id: FileId, offset: u64, what: Seek) -> Option<u64> {
        let found = self.call(id, |cx, file| self.fs.seek(cx, file, offset, what).wait());
        found.unwrap()
    }

    pub(crate) fn allocate(&self, id: FileId, offset: u64, len: u64) -> Result<()> {
        self.call(id, |cx, file| {
            self.fs.allocate(cx, file, offset, len).wait()
        })
    }

    pub(crate) fn deallocate(&self, id: FileId, offset: u64, len: u64) -> Result<()> {
        self.call(id, |cx, file| {
            self.fs.deallocate(cx, file, offset, len).wait()
        })
    }

    pub(crate) fn copy(&self, from: (FileId, u64), to: (FileId, u64), len: u64) -> Result<u64> {
        let (source, _) = self.fs.resolve(&self.cx, &from.0).wait()?;
        self.call(to.0, |cx, target| {
            self.fs
                .copy(cx, (&source, from.1), (target, to.1), len)
                .wait()
        })
    }

    pub(crate) fn clone_file(&self, from: FileId, to: FileId) -> Result<()> {
        let (source, attributes) = self.fs.resolve(&self.cx, &from).wait()?;
        self.call(to, |cx, target| {
            self.fs
                .clone_range(cx, (&source, 0), (target, 0), attributes.size)
                .wait()
        })
    }

    pub(crate) fn set_xattr(
        &self,
        id: FileId,
        name: &[u8],
        value: &[u8],
        how: XattrMode,
    ) -> Result<()> {
        self.call(id, |cx, node| {
            self.fs.set_xattr(cx, node, name, value, how).wait()
        })
    }
}

pub(crate) fn an_open_outlives_mode_and_name(fs: &Driver<impl FileSystem>) {
    let id = fs.put("file", b"old");
    let open = fs.open(id, WRITE).unwrap();
    fs.set(id, mode(0)).unwrap();
    fs.remove("file").unwrap();
    assert_eq!(fs.stat(id), Err(Error::Stale));

    let (file, attributes) = open.resolve(&fs.cx, WRITE).wait().unwrap();
    assert_eq!((attributes.mode, attributes.links), (0, 0));
    let written = fs
        .fs
        .write(&fs.cx, &file, 3, "new!".into(), Stability::Unstable)
        .wait();
    assert_eq!(written, Ok(4));
    fs.fs
        .set_attributes(&fs.cx, &file, &size(6))
        .wait()
        .unwrap();
    fs.fs.commit(&fs.cx, &file).wait().unwrap();
    assert_eq!(fs.fs.read(&fs.cx, &file, 0, 9).wait().unwrap(), "oldnew");

    let fifo = fs.create("fifo", NewFile::Fifo, mode(0o666)).unwrap().id;
    assert_eq!(fs.open(fifo, READ).err(), Some(Error::Invalid));
    assert_eq!(fs.open(fs.id(""), READ).err(), Some(Error::IsDirectory));
}

pub(crate) fn holes_are_made_and_found(fs: &Driver<impl FileSystem>) {
    const PART: u64 = 1 << 16;
    let id = fs.put("file", &[1; 3 * PART as usize]);
    fs.deallocate(id, PART - 1, PART + 2).unwrap();
    assert_eq!(fs.read_at(id, PART - 2, 2), Ok(vec![1, 0]));
    assert_eq!(fs.read_at(id, 2 * PART, 2), Ok(vec![0, 1]));
    assert_eq!(fs.seek(id, 5, Seek::Data), Some(5));
    assert_eq!(fs.seek(id, 5, Seek::Hole), Some(PART));
    assert_eq!(fs.seek(id, PART, Seek::Data), Some(2 * PART));
    assert_eq!(fs.seek(id, 2 * PART, Seek::Hole), Some(3 * PART));
    for offset in [3 * PART, 1 << 63, u64::MAX] {
        assert_eq!(fs.seek(id, offset, Seek::Hole), None);
    }
    fs.deallocate(id, 2 * PART, 9 * PART).unwrap();
    assert_eq!(fs.seek(id, PART, Seek::Data), None);
    assert_eq!(fs.stat(id).unwrap().size, 3 * PART);

    fs.allocate(id, 0, 4 * PART).unwrap();
    let file = fs.stat(id).unwrap();
    assert!(file.size == 4 * PART && file.used >= file.size, "{file:?}");
    assert_eq!(fs.read_at(id, PART - 2, 2), Ok(vec![1, 0]));
}

pub(crate) fn ranges_are_copied(fs: &Driver<impl FileSystem>) {
    let (from, to) = (fs.put("from", b"0123456789"), fs.put("to", b"abc"));
    assert_eq!(fs.copy((from, 4), (to, 2), 3), Ok(3));
    assert_eq!(fs.copy((to, 0), (to, 5), 2), Ok(2));
    assert_eq!(fs.copy((from, 9), (to, 7), 100), Ok(1));
    assert_eq!(fs.text(to).unwrap(), "ab456ab9");
    match fs.clone_file(from, to) {
        Ok(()) => assert_eq!(fs.text(to), fs.text(from)),
        refused => assert_eq!(refused, Err(Error::Unsupported)),
    }
}

pub(crate) fn writers_clear_set_id_bits(fs: &Driver<impl FileSystem>) {
    let (from, id) = (fs.put("from", b"data"), fs.put("file", b"data"));
    let is_root = fs.cx.caller.uid == 0;
    let cx = if is_root { caller(7, 8, &[]) } else { fs.cx };
    let [from, file] = [from, id].map(|id| move || fs.fs.resolve(&cx, &id).wait().unwrap().0);
    let changes: [&dyn Fn() -> Result<()>; 6] = [
        &|| {
            fs.fs
                .write(&cx, &file(), 0, "x".into(), Stability::Unstable)
                .wait()
                .map(drop)
        },
        &|| fs.fs.set_attributes(&cx, &file(), &size(4)).wait(),
        &|| fs.fs.allocate(&cx, &file(), 0, 4).wait(),
        &|| fs.fs.deallocate(&cx, &file(), 0, 4).wait(),
        &|| {
            fs.fs
                .copy(&cx, (&from(), 0), (&file(), 0), 4)
                .wait()
                .map(drop)
        },
        &|| fs.fs.clone_range(&cx, (&from(), 0), (&file(), 0), 4).wait(),
    ];
    for (index, change) in changes.iter().enumerate() {
        fs.set(id, mode(0o6777)).unwrap();
        match change() {
            Err(Error::Unsupported) if index == changes.len() - 1 => {}
            changed => assert_eq!(
                (changed, fs.stat(id).unwrap().mode),
                (Ok(()), 0o777),
                "{index}"
            ),
        }
    }
}

pub(crate) fn xattrs_are_kept(fs: &Driver<impl FileSystem>) {
    for id in [fs.put("file", b""), fs.mkdir("dir")] {
        let get = |name| fs.call(id, |cx, node| fs.fs.xattr(cx, node, name).wait());
        let names = || fs.call(id, |cx, node| fs.fs.xattr_names(cx, node).wait());
        let remove = |name| fs.call(id, |cx, node| fs.fs.remove_xattr(cx, node, name).wait());
        let set = |value, how| fs.set_xattr(id, b"a\xff", value, how);
        assert!(
            fs.call(id, |cx, it| fs.fs.limits(cx, it).wait())
                .unwrap()
                .has_xattrs
        );
        assert_eq!(set(b"x", XattrMode::Replace), Err(Error::NoXattr));
        set(b"", XattrMode::Create).unwrap();
        assert_eq!(get(b"a\xff"), Ok(vec![]));
        assert_eq!(set(b"x", XattrMode::Create), Err(Error::Exists));
        set(b"\0value", XattrMode::Either).unwrap();
        assert_eq!(get(b"a\xff").unwrap(), b"\0value");
        assert_eq!(names().unwrap(), [b"a\xff"]);
        assert_eq!(get(b"system.posix_acl_access"), Err(Error::NoXattr));
        assert_eq!(remove(b"a\xff"), Ok(()));
        assert_eq!(remove(b"a\xff"), Err(Error::NoXattr));
        assert_eq!(names(), Ok(vec![]));
    }
}

pub(crate) fn a_watch_reports_changes_made_through_the_back_end(fs: &Driver<impl FileSystem>) {
    let [file, other] = ["file", "other"].map(|name| fs.put(name, b"data"));
    for id in [file, other] {
        fs.commit(id).unwrap();
    }
    let bystander = fs.await_watch("other");
    let changes: [&dyn Fn() -> Result<()>; 4] = [
        &|| fs.set(file, mode(0o600)).map(drop),
        &|| fs.link(file, "twin"),
        &|| fs.rename("twin", "moved"),
        &|| fs.remove("moved"),
    ];
    for change in changes {
        let [dropped, kept] = [(); 2].map(|()| fs.await_watch("file"));
        drop(dropped.0);
        change().unwrap();
        kept.await_break();
        assert!(dropped.1.try_recv().is_err());
    }
    assert_eq!(fs.text(other).unwrap(), "data");
    assert!(bystander.1.try_recv().is_err());
}
