//! NFSv4.0 clients reclaim in the same grace period, without RECLAIM_COMPLETE.

use flitfs_nfs::v4::*;
use flitfs_server::Builder;
use flitfs_test_support::eventually;

use super::{Machine, take_lock};
use crate::harness::builder;
use crate::v4::state::client::*;
use crate::v4::state::minor0::client::Client40;

impl Machine {
    /// Runs a server on which the client `name` locks a file, and stops it.
    fn lock_and_stop(&self, builder: Builder, name: &str) -> (ClientId, Handle, Stateid) {
        let server = self.start(builder);
        let client = Client40::new(&server, name);
        let (file, held) = client.owner("o").open_and_lock("file").unwrap();
        (client.id, file, held)
    }
}

fn reclaim_lock(client: &Client40, file: Handle) -> Result<Stateid, Status> {
    let owner = client.owner("reclaimer");
    let open = owner.reclaim_open(file)?;
    let call = Lock {
        reclaim: true,
        ..owner.lock_call(open, &client.owner("locker"), (0, 10))
    };
    client.on(file, call)
}

#[test]
fn linux_ends_the_grace_period_with_its_first_open_that_is_no_reclaim() {
    let machine = Machine::new();
    let name = "Linux NFSv4.0 host/127.0.0.1";
    let (old_id, file, old_lock) = machine.lock_and_stop(builder(), name);
    let server = machine.start(builder());
    let newcomer = Client40::new(&server, "newcomer");
    let renew = newcomer.connection.alone(Renew(old_id));
    assert_eq!(renew, Err(Status::STALE_CLIENTID));
    assert_eq!(newcomer.read(file, old_lock), Err(Status::STALE_STATEID));
    assert_eq!(reclaim_lock(&newcomer, file), Err(Status::NO_GRACE));
    let rival = newcomer.owner("o");
    assert_eq!(rival.open_and_lock("file"), Err(Status::GRACE));

    let client = Client40::new(&server, name);
    reclaim_lock(&client, file).unwrap();
    assert_eq!(rival.open_and_lock("file"), Err(Status::GRACE));
    client.owner("o").open("another").unwrap();
    assert_eq!(rival.open_and_lock("file"), Err(Status::DENIED));
}

#[test]
fn a_client_that_held_only_opens_may_open_more_at_once_and_still_reclaim() {
    let machine = Machine::new();
    let server = machine.start(builder());
    let client = Client40::new(&server, "mac");
    let (old, _) = client.owner("o").open("old").unwrap();
    drop((client, server));

    let server = machine.start(builder());
    let client = Client40::new(&server, "mac");
    let owner = client.owner("o");
    let (new, _) = owner.open("new").unwrap();
    owner.reclaim_open(old).unwrap();
    // Its record does not cover these.
    assert_eq!(owner.open_and_lock("locked"), Err(Status::GRACE));
    let denying = Open {
        deny: Open::WRITE,
        ..owner.open_call("shared")
    };
    assert_eq!(owner.open_with(client.root(), denying), Err(Status::GRACE));
    drop(server);

    let server = machine.start(builder());
    let client = Client40::new(&server, "mac");
    client.owner("o").reclaim_open(new).unwrap();
}

#[test]
fn any_other_client_may_reclaim_until_the_grace_period_runs_out_and_again_after_the_next_restart() {
    let machine = Machine::new();
    let (_, file, _) = machine.lock_and_stop(with_short_lease(), "a");
    let server = machine.start(with_short_lease());
    let client = Client40::new(&server, "a");
    assert_eq!(client.owner("o").open("another"), Err(Status::GRACE));
    reclaim_lock(&client, file).unwrap();
    let rival = V4Client::new(&server, "rival");
    let refusal = eventually(|| {
        client.renew().unwrap();
        Some(take_lock(&rival, file)).filter(|taken| *taken != Err(Status::GRACE))
    });
    assert_eq!(refusal, Err(Status::DENIED));
    drop(server);

    let server = machine.start(builder());
    reclaim_lock(&Client40::new(&server, "a"), file).unwrap();
}
