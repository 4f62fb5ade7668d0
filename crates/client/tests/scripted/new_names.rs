//! Making files and symlinks on servers that mishandle their attributes.

use std::os::unix::fs::symlink;

use flitfs_client::{Location, Transfer};
use flitfs_nfs::v3::{self, FileType, Status};

use crate::on_call;
use crate::server::{Faults, ScriptedServer, TOP};

#[tokio::test]
async fn a_new_symlink_leaves_its_target_alone_on_go_nfs() {
    let server = ScriptedServer::start(Faults {
        is_go_nfs: true,
        ..Faults::default()
    });
    let secret = server.files().add(TOP, b"secret", FileType::Regular, b"");
    server.files().nodes[secret].mode = 0o600;
    let client = server.connect().await;
    let dir = tempfile::tempdir().unwrap();
    for target in ["secret", "nowhere"] {
        client
            .symlink(target, format!("/export/made-{target}"))
            .await
            .unwrap();
        let link = dir.path().join(format!("copied-{target}"));
        symlink(target, &link).unwrap();
        let copy = Transfer::new(Location::local(link), Location::remote(&client, "/export"));
        copy.recursive(true).run().await.unwrap();
    }
    let files = server.files();
    assert_eq!(files.nodes[TOP].entries.len(), 5);
    assert_eq!(
        (files.nodes[secret].mode, files.nodes[secret].mtime),
        (0o600, 1)
    );
}

#[tokio::test]
async fn an_exclusive_create_outlasts_a_refused_chmod_and_leaves_no_file_if_it_fails() {
    for (status, succeeds) in [
        (Status::PERM, true),
        (Status::IO, false),
        (Status::DQUOT, false),
    ] {
        let server = ScriptedServer::start(on_call::<v3::SetAttr>(1, move |_| Some(status)));
        let created = server
            .connect()
            .await
            .create_new("/export/lock", 0o644)
            .await;
        assert_eq!(created.is_ok(), succeeds, "{status:?}");
        assert_eq!(server.files().find(TOP, b"lock").is_some(), succeeds);
    }
}
