//! Opening and creating files, against the flitfs server in every version.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use flitfs_client::{Access, Client, Mode, Options, Result, Transport, Url, Version};
use flitfs_server::Server;
use flitfs_server::fs::{LocalFs, MemoryFs, StateDir};
use flitfs_test_support::{Checked, set_acl, stored_acl};

use crate::builder;

#[tokio::test]
async fn the_owner_cannot_open_a_file_against_its_mode() {
    in_each_version(async |client| {
        for (mode, may_read, may_write) in [
            (0o644, true, true),
            (0o444, true, false),
            (0o200, false, true),
            (0o100, false, false),
            (0o066, false, false),
        ] {
            let path = format!("/{mode:o}");
            let created = client.create_new(&path, mode).await.unwrap();
            created.write_at(0, "data").await.unwrap();
            let expected = |is_allowed: bool| (!is_allowed).then_some(libc::EACCES);

            for (access, is_allowed) in [
                (Access::Read, may_read),
                (Access::Write, may_write),
                (Access::ReadWrite, may_read && may_write),
            ] {
                let opened = client.open_for(&path, access).await;
                assert_eq!(errno(opened), expected(is_allowed), "{path}, {access:?}");
                let opened = client.open_or_create(&path, access, 0o666).await;
                assert_eq!(errno(opened), expected(is_allowed), "{path}, {access:?}");
            }
            let file = client.open(&path).await.unwrap();
            assert_eq!(errno(file.read_at(0, 4).await), expected(may_read));
            assert_eq!(errno(file.write_at(0, "D").await), expected(may_write));
            assert_eq!(errno(file.set_len(2).await), expected(may_write));
            let contents = if may_write { "Da" } else { "data" };
            assert_eq!(created.read_at(0, 9).await.unwrap(), contents);
        }
    })
    .await;
}

#[tokio::test]
async fn opening_for_writing_names_a_read_only_export_as_the_cause() {
    let files = Arc::new(MemoryFs::new());
    let writable = builder().start(files.clone()).unwrap();
    let client = connect(&writable, Version::V3, None).await;
    client.create_new("/file", 0o644).await.unwrap();
    let read_only = builder().writable(false).start(files).unwrap();
    for version in [Version::V3, Version::V4_2] {
        let client = connect(&read_only, version, None).await;
        let opened = client.open_for("/file", Access::Write).await;
        assert_eq!(errno(opened), Some(libc::EROFS));
        client.close().await;
    }
}

#[tokio::test]
async fn a_file_that_the_open_creates_is_usable_whatever_its_mode() {
    in_each_version(async |client| {
        let exclusive = client.create_new("/a", 0).await.unwrap();
        let (other, _) = client.open_or_create("/b", Access::Write, 0).await.unwrap();
        for file in [exclusive, other] {
            assert!(file.is_new());
            file.write_at(0, "data").await.unwrap();
            file.set_len(3).await.unwrap();
            assert_eq!(file.read_at(0, 9).await.unwrap(), "dat");
            assert_eq!(file.metadata().await.unwrap().mode, 0);
        }
    })
    .await;
}

#[tokio::test]
async fn an_exclusive_create_leaves_the_mode_and_no_verifier_in_the_times() {
    in_each_version(async |client| {
        let before = SystemTime::now() - Duration::from_secs(1);
        let file = client.create_new("/file", Mode::new(0o666, 0o027)).await;
        let found = file.unwrap().metadata().await.unwrap();
        assert_eq!(found.mode, 0o640);
        for time in [found.accessed, found.modified] {
            assert!((before..=SystemTime::now()).contains(&time), "{time:?}");
        }
        assert_eq!(
            errno(client.create_new("/file", 0).await),
            Some(libc::EEXIST)
        );
    })
    .await;
}

#[tokio::test]
async fn a_path_that_cannot_be_a_new_file_fails_as_it_does_locally() {
    in_each_version(async |client| {
        client.create_dir("/dir", 0o755).await.unwrap();
        client.create_new("/file", 0o644).await.unwrap();
        assert_eq!(
            errno(client.create_new("/new/", 0o644).await),
            Some(libc::EISDIR)
        );
        for taken in ["/", "/dir/.", "/dir/.."] {
            assert_eq!(
                errno(client.create_new(taken, 0o644).await),
                Some(libc::EEXIST)
            );
            assert_eq!(
                errno(client.symlink("file", taken).await),
                Some(libc::EEXIST)
            );
            assert_eq!(
                errno(client.hard_link("/file", taken).await),
                Some(libc::EEXIST)
            );
        }
    })
    .await;
}

#[tokio::test]
async fn creating_through_a_dangling_symlink_makes_its_target() {
    in_each_version(async |client| {
        let open = async |path| client.open_or_create(path, Access::Write, 0o644).await;
        client.create_dir("/dir", 0o755).await.unwrap();
        client.symlink("target", "/dir/link").await.unwrap();
        assert!(open("/dir/link").await.unwrap().0.is_new());
        assert!(!open("/dir/target").await.unwrap().0.is_new());

        client.symlink("loop", "/loop").await.unwrap();
        assert_eq!(errno(open("/loop").await), Some(libc::ELOOP));
        assert_eq!(errno(open("/dir").await), Some(libc::EISDIR));
        assert_eq!(errno(open("/missing/file").await), Some(libc::ENOENT));
    })
    .await;
}

#[tokio::test]
async fn new_files_get_the_mode_and_acl_that_local_ones_get() {
    let dir = tempfile::tempdir().unwrap();
    let export = dir.path().join("export");
    std::fs::create_dir(&export).unwrap();
    let state = StateDir::open(&export, Some(&dir.path().join("state")), true).unwrap();
    let files = Arc::new(LocalFs::open(&export, state).unwrap());
    let server = builder().acts_as_caller(files.acts_as_caller());
    let server = server.start(files).unwrap();

    for (version, has_acl) in [Version::V3, Version::V4_2]
        .into_iter()
        .flat_map(|v| [(v, false), (v, true)])
    {
        let name = format!("{version}-{has_acl}");
        let parent = export.join(&name);
        std::fs::create_dir(&parent).unwrap();
        if has_acl {
            set_acl(&parent, "default", "u::7,u:7:7,g::5,m::7,o::0");
        }
        let mut shell = Command::new("sh");
        shell.args(["-ec", "umask 022; touch local-file; mkdir local-dir"]);
        shell.current_dir(&parent).succeeds();

        let client = connect(&server, version, None).await;
        let [file, dir] = [0o666, 0o777].map(|bits| Mode::new(bits, 0o022));
        let path = |last| format!("/{name}/{last}");
        client.create_new(path("exclusive"), file).await.unwrap();
        client
            .open_or_create(path("file"), Access::Write, file)
            .await
            .unwrap();
        client.create_dir(path("dir"), dir).await.unwrap();
        client.create_dir_all(path("a/b"), dir).await.unwrap();
        client.close().await;
        for (ours, local) in [
            ("exclusive", "local-file"),
            ("file", "local-file"),
            ("dir", "local-dir"),
            ("a/b", "local-dir"),
        ] {
            let [found, expected] = [ours, local].map(|it| permissions(&parent.join(it)));
            assert_eq!(found, expected, "{name}/{ours}");
        }
    }
}

/// The mode and the stored access ACL.
fn permissions(path: &Path) -> (u32, Option<Vec<u8>>) {
    (path.metadata().unwrap().mode(), stored_acl(path, "access"))
}

fn errno<T>(result: Result<T>) -> Option<i32> {
    result.err().map(|error| error.errno())
}

/// Runs `test` as an ordinary user, on an empty export.
async fn in_each_version(test: impl AsyncFn(&Client)) {
    for version in [Version::V3, Version::V4_1, Version::V4_2] {
        let builder = builder().acts_as_caller(true);
        let server = builder.start(Arc::new(MemoryFs::new())).unwrap();
        let client = connect(&server, version, Some(1234)).await;
        test(&client).await;
        client.close().await;
    }
}

async fn connect(server: &Server, version: Version, id: Option<u32>) -> Client {
    let url = Url::parse(format!("nfs://127.0.0.1:{}/", server.ports().tcp)).unwrap();
    let mut options = Options::default();
    options.transport = Some(Transport::Tcp);
    options.nfs_version = Some(version);
    options.uid = id;
    options.gid = id;
    Client::connect(&url, &options).await.unwrap()
}
