//! A hard client of a server that puts its calls off.

use std::time::Duration;

use flitfs_client::{Cause, Client, Options, Transport, Url};
use flitfs_nfs::v4::{Opcode, Status};

use crate::RelayedServer;
use crate::relay::Action;

#[tokio::test]
async fn only_a_hard_client_outwaits_a_long_grace_period() {
    let create = async |hard| {
        let setup = RelayedServer::with_lease(1);
        let url = Url::parse(format!("nfs://127.0.0.1:{}/", setup.relay.port)).unwrap();
        let mut options = Options::default();
        options.transport = Some(Transport::Tcp);
        options.timeout = Duration::from_secs(2);
        options.hard = hard;
        let client = Client::connect(&url, &options).await.unwrap();
        // The pauses between these tries add up to more than the timeout and two leases.
        setup
            .relay
            .on_next(12, Opcode::OPEN, Action::FailOpen(Status::GRACE));
        client.create_new("/file", 0o644).await
    };
    let (soft, hard) = tokio::join!(create(false), create(true));
    assert!(matches!(soft.unwrap_err().cause(), Cause::GracePeriod));
    hard.unwrap();
}
