//! Calls that run twice, because the server restarts before their reply.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::sync::Arc;

use flitfs_client::{Client, Location, Options, Transfer, Transport, Url, Version};
use flitfs_nfs::v4::Opcode;
use flitfs_server::Server;
use flitfs_server::fs::MemoryFs;
use flitfs_test_support::until;

use crate::RelayedServer;
use crate::relay::{Action, Relay};

#[tokio::test]
async fn a_create_claims_only_its_own_file() {
    for is_anothers in [false, true] {
        let mut setup = RelayedServer::new();
        let client = setup.connect().await;
        if is_anothers {
            fs::write(setup.path("lock"), "").unwrap();
        }
        let create = client.create_new("/lock", 0o644);
        let created = running_twice(&mut setup, Opcode::OPEN, 1, create).await;
        let failure = created.err().map(|error| error.kind());
        assert_eq!(failure, is_anothers.then_some(ErrorKind::AlreadyExists));
    }
}

#[tokio::test]
async fn a_hard_link_does_not_claim_one_that_another_client_made() {
    let mut setup = RelayedServer::new();
    let client = setup.connect().await;
    fs::write(setup.path("shared"), "").unwrap();
    fs::hard_link(setup.path("shared"), setup.path("lock")).unwrap();
    let link = client.hard_link("/shared", "/lock");
    let linked = running_twice(&mut setup, Opcode::LINK, 1, link).await;
    assert_eq!(linked.unwrap_err().kind(), ErrorKind::AlreadyExists);
}

#[tokio::test]
async fn a_copy_ends_the_same_whichever_directory_or_symlink_is_made_twice() {
    for (is_sync, nth) in [(false, 1), (false, 2), (false, 3), (true, 1), (true, 2)] {
        let mut setup = RelayedServer::new();
        let client = setup.connect().await;
        let source = setup.path("../top");
        fs::create_dir_all(source.join("inner")).unwrap();
        symlink("nowhere", source.join("inner/link")).unwrap();
        set_mode(&source, 0o755);
        set_mode(&source.join("inner"), 0o751);

        let start = if is_sync {
            Transfer::sync
        } else {
            Transfer::new
        };
        let transfer = start(Location::local(source), Location::remote(&client, "/copy"));
        let copy = transfer.recursive(true).run();
        running_twice(&mut setup, Opcode::CREATE, nth, copy)
            .await
            .unwrap();
        let modes = ["copy", "copy/inner"].map(|name| mode(&setup.path(name)));
        assert_eq!(modes, [0o755, 0o751], "call {nth}");
        assert_eq!(fs::read_dir(setup.path("copy/inner")).unwrap().count(), 1);
        assert!(setup.path("copy/inner/link").is_symlink());
    }
}

#[tokio::test]
async fn a_retransmission_does_not_open_up_a_directory_that_was_there() {
    let mut setup = RelayedServer::new();
    let client = setup.connect().await;
    let source = setup.path("../top");
    fs::create_dir_all(source.join("inner")).unwrap();
    fs::create_dir(setup.path("top")).unwrap();
    set_mode(&source, 0o755);
    set_mode(&setup.path("top"), 0o700);
    let copy = Transfer::new(Location::local(source), Location::remote(&client, "/"));
    let copy = running_twice(&mut setup, Opcode::CREATE, 1, copy.recursive(true).run());
    copy.await.unwrap();
    assert_eq!(mode(&setup.path("top")), 0o700);
}

#[tokio::test]
async fn a_session_that_ends_while_connecting_is_no_sign_of_another_server() {
    let start = |builder: flitfs_server::Builder| builder.start(Arc::new(MemoryFs::new())).unwrap();
    let mut server = Some(start(Server::builder().any_ports()));
    let ports = server.as_ref().unwrap().ports();
    let relay = Relay::start(ports.tcp);
    let mut has_restarted = false;
    relay.script(move |call| {
        if call.has(Opcode::BIND_CONN_TO_SESSION) && !has_restarted {
            drop(server.take());
            server = Some(start(Server::builder().ports(ports)));
            has_restarted = true;
        }
        Action::Pass
    });
    let url = Url::parse(format!("nfs://127.0.0.1:{}/", relay.port)).unwrap();
    let mut options = Options::default();
    options.transport = Some(Transport::Iwarp);
    options.rdma_port = ports.rdma.unwrap();
    options.nfs_version = Some(Version::V4_2);
    Client::connect(&url, &options).await.unwrap().close().await;
    assert!(relay.count(Opcode::BIND_CONN_TO_SESSION) > 1);
}

/// Does `work`, and restarts the server in place of the reply to the `nth` call with `opcode`.
async fn running_twice<T>(
    setup: &mut RelayedServer,
    opcode: Opcode,
    nth: usize,
    work: impl Future<Output = T>,
) -> T {
    let mut count = 0;
    setup.relay.script(move |call| {
        count += usize::from(call.has(opcode));
        if call.has(opcode) && count == nth {
            Action::LoseReply
        } else {
            Action::Pass
        }
    });
    // No new connection reaches the server until it has restarted.
    setup.relay.forward_to(0);
    let restart = async {
        until(async || setup.relay.has_lost_reply()).await;
        setup.restart(true);
    };
    tokio::join!(work, restart).0
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().mode() & 0o777
}
