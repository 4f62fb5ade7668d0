use std::collections::HashSet;

use flitfs_fs::{
    ByteRange, LocalFs, Lock, LockKind, MemoryFs, NewFile, SetAttributes, Stability, StateDir,
    XattrMode,
};
use flitfs_rpc::SysCredential;

use super::*;
use crate::{Server, Squash, User};

struct NoDelegations;

impl Recalls for NoDelegations {
    fn before_change(&self, _: &[FileId]) -> Result<()> {
        Ok(())
    }
}

struct Bench<F> {
    fs: Arc<F>,
    shared: Shared,
    view: View<F>,
}

impl<F: FileSystem> Bench<F> {
    fn new(fs: F) -> Self {
        Self::with(Arc::new(fs), true)
    }

    fn with(fs: Arc<F>, writable: bool) -> Self {
        let builder = Server::builder().squash(Squash::None).acts_as_caller(true);
        let table = builder.key([0; 16]).writable(writable).table(fs.clone());
        let (table, client) = (Arc::new(table.unwrap()), [127, 0, 0, 1].into());
        Self {
            fs,
            shared: Shared::new(Arc::new(NoDelegations)),
            view: View::new(table, client, Port::Privileged, &[Ok(Some(0))], Vec::new()),
        }
    }

    fn actor(&self, uid: u32) -> Actor<'_, F> {
        let (gid, groups) = (User::current().gid, Default::default());
        let credential = Credential::Sys(SysCredential { uid, gid, groups });
        Actor {
            shared: &self.shared,
            view: &self.view,
            credential: Box::leak(Box::new(credential)),
            groups: None,
            protocol: Protocol::V4,
            may_block: true,
        }
    }
}

impl<F: FileSystem> Actor<'_, F> {
    fn make(&self, name: &str, bits: u32) -> Object<F> {
        let root = self.root().unwrap();
        let made = self.create(&root, name.as_bytes(), NewFile::Regular, mode(bits));
        self.resolve(made.unwrap().id).unwrap()
    }

    fn put(&self, file: &Object<F>) -> Result<()> {
        self.write(file, 0, b"data", Stability::Unstable).map(drop)
    }
}

fn on_disk(test: impl FnOnce(Actor<LocalFs>)) {
    let [export, state] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let state = StateDir::open(export.path(), Some(state.path()), true).unwrap();
    let bench = Bench::new(LocalFs::open(export.path(), state).unwrap());
    test(bench.actor(User::current().uid));
}

fn mode(mode: u32) -> SetAttributes {
    SetAttributes {
        mode: Some(mode),
        ..SetAttributes::default()
    }
}

const WRITE: Access = Access {
    execute: false,
    ..Access::ALL
};

#[test]
fn every_change_moves_the_change_attribute_even_if_ctime_stands_still() {
    on_disk(|actor| {
        let (root, file) = (actor.root().unwrap(), actor.make("file", 0o644));
        let source = actor.make("source", 0o644);
        actor.put(&source).unwrap();
        let source = actor.resolve(source.id).unwrap();
        let number = |it: &Object<_>| actor.change_attribute(&it.id, &it.attributes);
        let mut seen = HashSet::from([number(&file), number(&root)]);
        let mut moves = |changed: Result<()>, objects: &[&Object<_>]| {
            changed.unwrap();
            assert!(objects.iter().all(|it| seen.insert(number(it))));
        };
        moves(actor.put(&file), &[&file]);
        moves(actor.set_attributes(&file, mode(0o600)), &[&file]);
        moves(actor.allocate(&file, 0, 9), &[&file]);
        moves(actor.deallocate(&file, 0, 9), &[&file]);
        moves(actor.copy(&source, 0, &file, 0, 0).map(drop), &[&file]);
        moves(
            actor.set_xattr(&file, b"a", b"", XattrMode::Either),
            &[&file],
        );
        moves(actor.remove_xattr(&file, b"a"), &[&file]);
        moves(actor.link(&file, &root, b"a"), &[&file, &root]);
        moves(actor.link(&file, &root, b"b"), &[&file, &root]);
        moves(actor.rename(&root, b"a", &root, b"c"), &[&file, &root]);
        moves(actor.rename(&root, b"source", &root, b"c"), &[&file, &root]);

        let before = number(&root);
        actor.rename(&root, b"file", &root, b"b").unwrap();
        assert_eq!(actor.link(&file, &root, b"b"), Err(Error::Exists));
        assert_eq!(number(&root), before);
        moves(actor.remove_file(&root, b"b"), &[&file, &root]);
    });
}

#[test]
fn a_readers_locks_move_with_it_when_it_becomes_a_writer() {
    on_disk(|actor| {
        let file = actor.make("file", 0o644);
        let open = actor.open(&file, WRITE, false).unwrap();
        let byte = |at, kind| Lock {
            range: ByteRange {
                first: at,
                last: at,
            },
            kind,
        };
        let (shared, exclusive) = (byte(1, LockKind::Shared), byte(5, LockKind::Exclusive));
        let in_the_way = |at| actor.test_lock(&file, None, byte(at, LockKind::Exclusive));
        let mut holder = LockHolder::default();
        assert_eq!(actor.lock(&open, &mut holder, shared, []), Ok(None));
        assert_eq!(
            actor.lock(&open, &mut holder, exclusive, [shared]),
            Ok(None)
        );
        assert_eq!(
            [1, 5].map(in_the_way),
            [Ok(Some(shared)), Ok(Some(exclusive))]
        );
        assert_eq!(actor.test_lock(&file, Some(&holder), exclusive), Ok(None));
        drop(holder);
        assert_eq!([1, 5].map(in_the_way), [Ok(None); 2]);
    });
}

#[test]
fn an_open_is_judged_once_and_serves_its_opener_alone() {
    let bench = Bench::new(MemoryFs::new());
    let (owner, other) = (bench.actor(7), bench.actor(8));
    let file = owner.make("file", 0o666);
    let open = other.open(&file, WRITE, false).unwrap();
    owner.set_attributes(&file, mode(0o444)).unwrap();
    assert_eq!(other.put(&other.resolve_open(&open).unwrap()), Ok(()));
    let file = other.resolve_through(&open).unwrap();
    assert_eq!(other.put(&file), Err(Error::AccessDenied));
    assert_eq!(
        other.open(&file, WRITE, true).err(),
        Some(Error::AccessDenied)
    );
    assert_eq!(
        owner.open(&file, WRITE, false).err(),
        Some(Error::AccessDenied)
    );
    assert!(owner.open(&file, WRITE, true).is_ok());
}

#[test]
fn new_kinds_of_change_need_permission_and_a_writable_export() {
    let bench = Bench::new(MemoryFs::new());
    let file = bench.actor(7).make("file", 0o644);
    let attempts = |actor: Actor<_>| {
        [
            actor.open(&file, WRITE, false).err(),
            actor.allocate(&file, 0, 1).err(),
            actor.deallocate(&file, 0, 1).err(),
            actor.copy(&file, 0, &file, 0, 0).err(),
            actor.clone_range(&file, 0, &file, 0, 0).err(),
            actor.set_xattr(&file, b"a", b"", XattrMode::Either).err(),
            actor.remove_xattr(&file, b"a").err(),
        ]
    };
    assert_eq!(attempts(bench.actor(7)), [None; 7]);
    assert_eq!(attempts(bench.actor(8)), [Some(Error::AccessDenied); 7]);
    let bench = Bench::with(bench.fs, false);
    assert_eq!(attempts(bench.actor(7)), [Some(Error::ReadOnly); 7]);
}

#[test]
fn copies_check_their_source_and_their_ranges() {
    let bench = Bench::new(MemoryFs::new());
    let (owner, other) = (bench.actor(7), bench.actor(8));
    let (from, to) = (owner.make("from", 0o600), owner.make("to", 0o666));
    owner.put(&from).unwrap();
    let from = owner.resolve(from.id).unwrap();
    let copy = |at, to, to_at, len| owner.copy(&from, at, to, to_at, len).map(|it| it.0);
    assert_eq!(copy(1, &to, 0, 0), Ok(3));
    assert_eq!(copy(0, &from, 2, 2), Ok(2));
    assert_eq!(copy(0, &from, 1, 2), Err(Error::Invalid));
    assert_eq!(copy(1, &to, 0, 4), Err(Error::Invalid));
    assert_eq!(copy(5, &to, 0, 0), Err(Error::Invalid));
    assert_eq!(copy(0, &to, u64::MAX, 1), Err(Error::TooLarge));
    assert_eq!(other.copy(&from, 0, &to, 0, 1), Err(Error::AccessDenied));
    assert_eq!(other.xattr_names(&from), Err(Error::AccessDenied));
    assert_eq!(owner.allocate(&to, 0, 1 << 62), Err(Error::NoSpace));
}
