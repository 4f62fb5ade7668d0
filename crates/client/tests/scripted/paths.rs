//! Resolving paths, finding the export, and listing and removing directories.

use flitfs_client::{Cause, Client};
use flitfs_nfs::v3::FileType::{Directory, Regular, Symlink};

use crate::server::{Faults, ScriptedServer, TOP};
use crate::{add_numbered, remote_names};

#[tokio::test]
async fn a_server_without_readdirplus_is_listed_too() {
    let server = ScriptedServer::start(Faults {
        no_readdirplus: true,
        ..Faults::default()
    });
    let names = add_numbered(&server, TOP, 10);
    assert_eq!(remote_names(&server.connect().await).await.unwrap(), names);
}

#[tokio::test]
async fn cookies_that_repeat_end_the_listing_with_an_error() {
    for cycle in [2, 3, 7, 20] {
        let server = ScriptedServer::start(Faults {
            cookie_cycle: Some(cycle),
            ..Faults::default()
        });
        add_numbered(&server, TOP, 30);
        let error = remote_names(&server.connect().await).await.unwrap_err();
        assert!(error.to_string().contains("circle"), "{error}");
    }
}

#[tokio::test]
async fn a_tree_is_removed_even_if_removals_shift_the_cookies() {
    let server = ScriptedServer::start(Faults::default());
    let dir = server.files().add(TOP, b"dir", Directory, b"");
    add_numbered(&server, dir, 50);
    let client = server.connect().await;
    client.remove_all("/export/dir").await.unwrap();
    assert_eq!(server.files().nodes[TOP].entries, []);
}

#[tokio::test]
async fn symlinks_resolve_within_the_export_and_nowhere_else() {
    let server = ScriptedServer::start(Faults::default());
    let dir = server.files().add(TOP, b"dir", Directory, b"");
    let file = server.files().add(dir, b"f", Regular, b"") as u64;
    for (name, target) in [
        ("relative", "dir/../dir/./f"),
        ("absolute", "/export/dir/f"),
        ("round", "../export/relative"),
        ("rooted", "/dir/f"),
        ("above", ".."),
        ("loop", "loop"),
        ("slashed", "dir/f/"),
    ] {
        server
            .files()
            .add(TOP, name.as_bytes(), Symlink, target.as_bytes());
    }
    let client = server.connect().await;
    let inode = async |name| {
        client
            .metadata(format!("/export/{name}"))
            .await
            .map(|m| m.inode)
    };
    for name in ["relative", "absolute", "round"] {
        assert_eq!(inode(name).await.unwrap(), file, "{name}");
    }
    for (name, text) in [
        ("rooted", "leads out of the export /export"),
        ("above", "leads out of the export"),
        ("../../export", "leads out of the export"),
        ("loop", "too many levels"),
        ("slashed", "not a directory"),
    ] {
        let error = inode(name).await.unwrap_err();
        assert!(error.to_string().contains(text), "{error}");
    }
}

#[tokio::test]
async fn the_top_of_the_export_is_never_removed() {
    let server = ScriptedServer::start(Faults::default());
    server.files().add(TOP, b"dir", Directory, b"");
    let client = server.connect().await;
    for path in ["", "/", "/.", "/dir/..", "/../export"] {
        let error = client
            .remove_all(format!("/export{path}"))
            .await
            .unwrap_err();
        assert!(matches!(error.cause(), Cause::ExportRoot), "{error}");
    }
    let error = client.remove_all("/export/dir/.").await.unwrap_err();
    assert!(matches!(error.cause(), Cause::NoName), "{error}");
    assert_eq!(server.files().nodes[TOP].entries.len(), 1);
}

#[tokio::test]
async fn a_failed_mount_names_the_exports_or_the_one_that_refused() {
    let server = ScriptedServer::start(Faults::default());
    for (path, text) in [
        (
            "/",
            "not exported; the server exports /export, /export/closed",
        ),
        ("/exported", "not exported"),
        ("/export/closed/a", "refuses /export/closed to this client"),
    ] {
        let error = server.try_connect(path).await.unwrap_err();
        assert!(error.to_string().contains(text), "{error}");
    }
}

#[tokio::test]
async fn a_named_version_is_never_given_up_for_another() {
    let server = ScriptedServer::start(Faults::default());
    assert_eq!(server.connect().await.nfs_version(), "3");
    let url = format!("nfs://127.0.0.1:{}/export", server.port)
        .parse()
        .unwrap();
    let mut options = flitfs_client::Options::default();
    options.transport = Some(flitfs_client::Transport::Tcp);
    options.nfs_version = Some(flitfs_client::Version::V4_1);
    let error = Client::connect(&url, &options).await.unwrap_err();
    assert!(matches!(error.cause(), Cause::VersionRefused(_)), "{error}");
}

#[tokio::test]
async fn each_mount_is_taken_off_the_servers_list() {
    let server = ScriptedServer::start(Faults::default());
    let client = server.connect().await;
    server.try_connect("/export/closed").await.unwrap_err();
    assert_eq!(server.files().mounts, (1, 1));
    client.metadata("/export").await.unwrap();
}
