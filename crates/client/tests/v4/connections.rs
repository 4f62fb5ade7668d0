//! One session over several connections.

use std::time::Duration;

use flitfs_client::{Client, Options, Transport, Url, Version};
use flitfs_nfs::v4::Opcode;
use futures_util::future::try_join_all;

use crate::RelayedServer;
use crate::relay::Action;

#[tokio::test]
async fn a_change_whose_connection_is_lost_is_sent_again_in_its_slot() {
    for can_reconnect in [true, false] {
        let setup = RelayedServer::new();
        let client = connect(&setup).await;
        if !can_reconnect {
            setup.relay.forward_to(0);
        }
        setup.relay.take_log();
        setup.relay.on_next(1, Opcode::CREATE, Action::LoseReply);
        client.create_dir("/dir", 0o755).await.unwrap();
        let log = setup.relay.take_log();
        let sent = log.iter().filter(|call| call.has(Opcode::CREATE));
        let sent = Vec::from_iter(sent.map(|call| call.sequence.unwrap()));
        assert!(sent.len() == 2 && sent[0] == sent[1], "{sent:?}");

        let made = (0..50).map(|name| client.create_dir(format!("/dir/{name}"), 0o755));
        try_join_all(made).await.unwrap();
        assert_eq!(setup.relay.count(Opcode::CREATE_SESSION), 0);
    }
}

async fn connect(setup: &RelayedServer) -> Client {
    let url = Url::parse(format!("nfs://127.0.0.1:{}/", setup.relay.port)).unwrap();
    let mut options = Options::default();
    options.transport = Some(Transport::Tcp);
    options.nfs_version = Some(Version::V4_2);
    options.timeout = Duration::from_secs(30);
    options.connections = 3;
    Client::connect(&url, &options).await.unwrap()
}
