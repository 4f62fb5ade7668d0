//! Directories that change while they are listed.

use flitfs_nfs::Request;
use flitfs_nfs::v3::FileType::{Directory, Regular};
use flitfs_nfs::v3::{self, Status};

use crate::server::{Faults, ScriptedServer, TOP};
use crate::{add_numbered, on_call, remote_names};

#[tokio::test]
async fn a_listing_whose_cookie_is_refused_gives_each_name_once() {
    let remove_first = on_call::<v3::ReadDirPlus>(3, |files| {
        files.nodes[TOP].entries.remove(0);
        None
    });
    let server = ScriptedServer::start(Faults {
        checks_cookies: true,
        ..remove_first
    });
    let names = add_numbered(&server, TOP, 20);
    assert_eq!(remote_names(&server.connect().await).await.unwrap(), names);
}

#[tokio::test]
async fn a_listing_that_never_gets_further_fails() {
    let server = ScriptedServer::start(Faults {
        checks_cookies: true,
        before: Some(Box::new(|files, _| {
            files.add(TOP, b"late", Regular, b"");
            None
        })),
        ..Faults::default()
    });
    add_numbered(&server, TOP, 20);
    let error = remote_names(&server.connect().await).await.unwrap_err();
    assert!(error.to_string().contains("no longer valid"), "{error}");
}

#[tokio::test]
async fn a_tree_is_removed_whichever_error_says_that_a_directory_is_not_empty() {
    let server = ScriptedServer::start(Faults {
        before: Some(Box::new(|files, number| {
            let is_refused = number == v3::RmDir::NUMBER && !files.nodes[1].entries.is_empty();
            is_refused.then_some(Status::IO)
        })),
        ..Faults::default()
    });
    let dir = server.files().add(TOP, b"dir", Directory, b"");
    add_numbered(&server, dir, 50);
    let client = server.connect().await;
    client.remove_all("/export/dir").await.unwrap();
    assert_eq!(server.files().nodes[TOP].entries, []);
}

#[tokio::test]
async fn removing_a_name_that_is_listed_but_never_found_ends_with_an_error() {
    let server = ScriptedServer::start(Faults {
        before: Some(Box::new(|_, number| {
            (number == v3::Remove::NUMBER).then_some(Status::NOENT)
        })),
        ..Faults::default()
    });
    let dir = server.files().add(TOP, b"dir", Directory, b"");
    add_numbered(&server, dir, 3);
    let client = server.connect().await;
    let error = client.remove_all("/export/dir").await.unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::DirectoryNotEmpty);
}
