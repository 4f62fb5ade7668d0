use std::collections::HashSet;

use bytes::Bytes;
use flitfs_fs::{
    ByteRange, FileSystem, LocalFs, Lock, LockKind, MemoryFs, NewFile, SetAttributes, Stability,
    StateDir, XattrMode,
};
use flitfs_rpc::{SysCredential, TransportSecurity};
use tempfile::TempDir;

use super::*;
use crate::{Server, Squash, User};

struct NoDelegations;

impl DelegationRecaller for NoDelegations {
    fn before_change(&self, _: &[FileId]) -> Result<()> {
        Ok(())
    }
}

/// One export as a client on loopback sees it, with no server around it.
pub(crate) struct TestExport {
    pool: Pool,
    common: CommonState,
    view: ExportView,
}

impl TestExport {
    pub(crate) fn new(fs: impl FileSystem) -> Self {
        Self::with(Arc::new(fs), true)
    }

    fn with(fs: Arc<impl FileSystem>, writable: bool) -> Self {
        let builder = Server::builder().squash(Squash::None).acts_as_caller(true);
        let table = builder.key([0; 16]).writable(writable).table(fs);
        let table = Arc::new(table.unwrap());
        let client = [127, 0, 0, 1].into();
        Self {
            pool: Pool::default(),
            common: CommonState::new(Arc::new(NoDelegations)),
            view: ExportView::new(
                table,
                client,
                Port::Privileged,
                TransportSecurity::None,
                &[Ok(Some(0))],
                Vec::new(),
            ),
        }
    }

    pub(crate) fn request(&self, uid: u32) -> RequestContext<'_> {
        let gid = User::current().gid;
        let groups = Default::default();
        let principal = Principal::Sys(SysCredential { uid, gid, groups });
        let principal = Box::leak(Box::new(principal));
        RequestContext::new(
            &self.common,
            &self.view,
            principal,
            None,
            Protocol::V4,
            &self.pool,
        )
    }
}

impl RequestContext<'_> {
    pub(crate) async fn make(&self, name: &str, bits: u32) -> Object {
        let root = self.root().await.unwrap();
        let made = self
            .create(&root, name.as_bytes(), NewFile::Regular, mode(bits))
            .await;
        self.resolve(made.unwrap().id).await.unwrap()
    }

    async fn write_data(&self, file: &Object) -> Result<()> {
        self.write(file, 0, Bytes::from("data"), Stability::Unstable)
            .await
            .map(drop)
    }
}

/// An export of a local directory. The temporary directories must outlive it.
fn on_disk() -> ([TempDir; 2], TestExport) {
    let [top, state] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let opened = StateDir::open(top.path(), Some(state.path()), true).unwrap();
    let export = TestExport::new(LocalFs::open(top.path(), opened).unwrap());
    ([top, state], export)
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

#[tokio::test]
async fn every_change_moves_the_change_attribute_even_if_ctime_stands_still() {
    let (_dirs, export) = on_disk();
    let request = export.request(User::current().uid);
    let root = request.root().await.unwrap();
    let file = request.make("file", 0o644).await;
    let source = request.make("source", 0o644).await;
    request.write_data(&source).await.unwrap();
    let source = request.resolve(source.id).await.unwrap();
    let number = |object: &Object| request.change_attribute(&object.id, &object.attributes);
    let mut seen = HashSet::from([number(&file), number(&root)]);
    let mut moves = |changed: Result<()>, objects: &[&Object]| {
        changed.unwrap();
        assert!(objects.iter().all(|object| seen.insert(number(object))));
    };
    moves(request.write_data(&file).await, &[&file]);
    moves(request.set_attributes(&file, mode(0o600)).await, &[&file]);
    moves(request.allocate(&file, 0, 9).await, &[&file]);
    moves(request.deallocate(&file, 0, 9).await, &[&file]);
    moves(
        request.copy(&source, 0, &file, 0, 0).await.map(drop),
        &[&file],
    );
    moves(
        request.set_xattr(&file, b"a", b"", XattrMode::Either).await,
        &[&file],
    );
    moves(request.remove_xattr(&file, b"a").await, &[&file]);
    moves(request.link(&file, &root, b"a").await, &[&file, &root]);
    moves(request.link(&file, &root, b"b").await, &[&file, &root]);
    moves(
        request.rename(&root, b"a", &root, b"c").await,
        &[&file, &root],
    );
    moves(
        request.rename(&root, b"source", &root, b"c").await,
        &[&file, &root],
    );

    let before = number(&root);
    request.rename(&root, b"file", &root, b"b").await.unwrap();
    assert_eq!(request.link(&file, &root, b"b").await, Err(Error::Exists));
    assert_eq!(number(&root), before);
    moves(request.remove_file(&root, b"b").await, &[&file, &root]);
}

#[tokio::test]
async fn a_readers_locks_move_with_it_when_it_becomes_a_writer() {
    let (_dirs, export) = on_disk();
    let request = export.request(User::current().uid);
    let file = request.make("file", 0o644).await;
    let open = request.open(&file, WRITE, false).await.unwrap();
    let byte = |offset, kind| Lock {
        range: ByteRange {
            first: offset,
            last: offset,
        },
        kind,
    };
    let shared = byte(1, LockKind::Shared);
    let exclusive = byte(5, LockKind::Exclusive);
    let conflict = |offset| request.test_lock(&file, None, byte(offset, LockKind::Exclusive));
    let mut holder = LockHolder::default();
    assert_eq!(request.lock(&open, &mut holder, shared, []).await, Ok(None));
    assert_eq!(
        request.lock(&open, &mut holder, exclusive, [shared]).await,
        Ok(None)
    );
    assert_eq!(
        [conflict(1).await, conflict(5).await],
        [Ok(Some(shared)), Ok(Some(exclusive))]
    );
    assert_eq!(
        request.test_lock(&file, Some(&holder), exclusive).await,
        Ok(None)
    );
    holder.close().await;
    assert_eq!([conflict(1).await, conflict(5).await], [Ok(None); 2]);
}

#[tokio::test]
async fn an_open_is_checked_once_and_serves_only_its_opener() {
    let export = TestExport::new(MemoryFs::new());
    let owner = export.request(7);
    let other = export.request(8);
    let file = owner.make("file", 0o666).await;
    let open = other.open(&file, WRITE, false).await.unwrap();
    owner.set_attributes(&file, mode(0o444)).await.unwrap();
    assert_eq!(
        other
            .write_data(&other.resolve_open(&open).await.unwrap())
            .await,
        Ok(())
    );
    let file = other.resolve_through(&open).await.unwrap();
    assert_eq!(other.write_data(&file).await, Err(Error::AccessDenied));
    assert_eq!(
        other.open(&file, WRITE, true).await.err(),
        Some(Error::AccessDenied)
    );
    assert_eq!(
        owner.open(&file, WRITE, false).await.err(),
        Some(Error::AccessDenied)
    );
    assert!(owner.open(&file, WRITE, true).await.is_ok());
}

#[tokio::test]
async fn opens_and_v4_2_changes_need_permission_and_a_writable_export() {
    let fs = Arc::new(MemoryFs::new());
    let export = TestExport::with(fs.clone(), true);
    let file = export.request(7).make("file", 0o644).await;
    let attempts = async |request: RequestContext<'_>| {
        [
            request.open(&file, WRITE, false).await.err(),
            request.allocate(&file, 0, 1).await.err(),
            request.deallocate(&file, 0, 1).await.err(),
            request.copy(&file, 0, &file, 0, 0).await.err(),
            request.clone_range(&file, 0, &file, 0, 0).await.err(),
            request
                .set_xattr(&file, b"a", b"", XattrMode::Either)
                .await
                .err(),
            request.remove_xattr(&file, b"a").await.err(),
        ]
    };
    assert_eq!(attempts(export.request(7)).await, [None; 7]);
    assert_eq!(
        attempts(export.request(8)).await,
        [Some(Error::AccessDenied); 7]
    );
    let export = TestExport::with(fs, false);
    assert_eq!(
        attempts(export.request(7)).await,
        [Some(Error::ReadOnly); 7]
    );
}

#[tokio::test]
async fn copies_check_their_source_and_their_ranges() {
    let export = TestExport::new(MemoryFs::new());
    let owner = export.request(7);
    let other = export.request(8);
    let from = owner.make("from", 0o600).await;
    let to = owner.make("to", 0o666).await;
    owner.write_data(&from).await.unwrap();
    let from = owner.resolve(from.id).await.unwrap();
    let copy = async |offset, to, to_offset, len| {
        owner
            .copy(&from, offset, to, to_offset, len)
            .await
            .map(|copied| copied.0)
    };
    assert_eq!(copy(1, &to, 0, 0).await, Ok(3));
    assert_eq!(copy(0, &from, 2, 2).await, Ok(2));
    assert_eq!(copy(0, &from, 1, 2).await, Err(Error::Invalid));
    assert_eq!(copy(1, &to, 0, 4).await, Err(Error::Invalid));
    assert_eq!(copy(5, &to, 0, 0).await, Err(Error::Invalid));
    assert_eq!(copy(0, &to, u64::MAX, 1).await, Err(Error::TooLarge));
    assert_eq!(
        other.copy(&from, 0, &to, 0, 1).await,
        Err(Error::AccessDenied)
    );
    assert_eq!(other.xattr_names(&from).await, Err(Error::AccessDenied));
    assert_eq!(owner.allocate(&to, 0, 1 << 62).await, Err(Error::NoSpace));
}
