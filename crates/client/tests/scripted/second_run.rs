//! Calls that run twice, because the first reply is lost with its connection.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use flitfs_client::{Location, Transfer};
use flitfs_nfs::Request;
use flitfs_nfs::v3::{self, FileType};

use crate::server::{Faults, ScriptedServer, TOP};
use crate::{local_file, on_call, upload};

#[tokio::test]
async fn a_change_that_runs_twice_succeeds() {
    upload_and_remove::<v3::Create>().await;
    upload_and_remove::<v3::Rename>().await;
    upload_and_remove::<v3::Remove>().await;
}

#[tokio::test]
async fn an_exclusive_create_that_runs_twice_knows_its_own_file() {
    let server = losing_first_reply::<v3::Create>(Faults::default());
    let client = server.connect().await;
    client.create_new("/export/lock", 0o644).await.unwrap();
    let create = v3::Create::NUMBER;
    let set = v3::SetAttr::NUMBER;
    // This server leaves the attributes out of its reply to SETATTR.
    let get = v3::GetAttr::NUMBER;
    assert!(server.files().log.ends_with(&[create, create, set, get]));
}

#[tokio::test]
async fn a_retransmission_claims_no_file_of_another_client() {
    for no_exclusive_create in [false, true] {
        let faults = Faults {
            no_exclusive_create,
            ..Faults::default()
        };
        let server = losing_first_reply::<v3::Create>(faults);
        server.files().add(TOP, b"lock", FileType::Regular, b"");
        let client = server.connect().await;
        let error = client.create_new("/export/lock", 0o644).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::AlreadyExists);
        client.create_new("/export/free", 0o644).await.unwrap();
    }
}

#[tokio::test]
async fn a_retransmission_claims_no_directory_or_symlink_of_another_client() {
    let server = losing_first_reply::<v3::MkDir>(Faults::default());
    server.files().add(TOP, b"lock", FileType::Directory, b"");
    let made = server
        .connect()
        .await
        .create_dir("/export/lock", 0o755)
        .await;
    assert_eq!(made.unwrap_err().kind(), ErrorKind::AlreadyExists);

    let server = losing_first_reply::<v3::Symlink>(Faults::default());
    server.files().add(TOP, b"lock", FileType::Symlink, b"same");
    let made = server.connect().await.symlink("same", "/export/lock").await;
    assert_eq!(made.unwrap_err().kind(), ErrorKind::AlreadyExists);
}

#[tokio::test]
async fn making_parents_and_copying_outlast_a_mkdir_that_runs_twice() {
    let server = losing_first_reply::<v3::MkDir>(Faults::default());
    let client = server.connect().await;
    client.create_dir_all("/export/a/b", 0o755).await.unwrap();

    let server = losing_first_reply::<v3::MkDir>(Faults::default());
    let source = tempfile::tempdir().unwrap();
    let dest = Location::remote(&server.connect().await, "/export/copy");
    let transfer = Transfer::new(Location::local(source.path()), dest);
    transfer.recursive(true).run().await.unwrap();
    assert!(server.files().find(TOP, b"copy").is_some());
}

/// A server whose first reply to `P` is lost.
fn losing_first_reply<P: Request>(faults: Faults) -> ScriptedServer {
    let cut = Arc::new(AtomicBool::new(false));
    let asked = cut.clone();
    let Faults { before, .. } = on_call::<P>(1, move |_| {
        asked.store(true, Ordering::SeqCst);
        None
    });
    let mut server = ScriptedServer::start(Faults { before, ..faults });
    server.port = relay(server.port, cut);
    server
}

async fn upload_and_remove<P: Request>() {
    let server = losing_first_reply::<P>(Faults::default());
    let client = server.connect().await;
    let source = local_file(b"data");
    upload(&client, &source).run().await.unwrap();
    assert_eq!(server.files().nodes[TOP].entries, [(b"file".into(), 1)]);
    assert_eq!(server.files().nodes[1].stable, b"data");
    client.remove_file("/export/file").await.unwrap();

    let files = server.files();
    assert_eq!(files.nodes[TOP].entries, []);
    assert_eq!(files.log.iter().filter(|&&n| n == P::NUMBER).count(), 2);
}

/// A port that leads to `port`. Once `cut` is set, the next reply ends its connection instead.
fn relay(port: u16, cut: Arc<AtomicBool>) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let own_port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for client in listener.incoming() {
            let client = Arc::new(client.unwrap());
            let server = Arc::new(TcpStream::connect(("127.0.0.1", port)).unwrap());
            let from = client.clone();
            let to = server.clone();
            thread::spawn(move || io::copy(&mut &*from, &mut &*to));
            let mut reply = [0; 4096];
            while let Ok(len @ 1..) = (&*server).read(&mut reply)
                && !cut.swap(false, Ordering::SeqCst)
            {
                (&*client).write_all(&reply[..len]).unwrap();
            }
            let _ = client.shutdown(Shutdown::Both);
        }
    });
    own_port
}
