//! SETCLIENTID, SETCLIENTID_CONFIRM and leases.

use flitfs_nfs::v4::*;
use flitfs_server::{Provider, Transport};
use flitfs_test_support::eventually;

use super::client::Client40;
use crate::harness::builder;
use crate::v4::harness::{Connection, Session, block_on, set_client_id};
use crate::v4::state::client::*;

#[test]
fn a_client_id_is_of_no_use_until_its_own_user_confirms_it() {
    let server = serve(builder());
    let mut connection = Session::minor0(Connection::tcp(&server)).connection;
    let replaced = connection.alone(set_client_id("a", 0)).unwrap();
    let given = connection.alone(set_client_id("a", 0)).unwrap();
    let guessed = SetClientIdConfirm {
        confirm: [0; 8],
        ..given
    };
    for wrong in [replaced, guessed] {
        assert_eq!(connection.alone(wrong), Err(Status::STALE_CLIENTID));
    }
    let renew = Renew(given.client);
    assert_eq!(connection.alone(renew), Err(Status::STALE_CLIENTID));
    connection.claim(ALICE);
    assert_eq!(connection.alone(given), Err(Status::CLID_INUSE));
    connection.claim(0);
    for _ in 0..2 {
        assert_eq!(connection.alone(given), Ok(()));
    }
    assert_eq!(connection.alone(renew), Ok(()));
}

#[test]
fn a_callback_update_keeps_the_client_id_and_its_state() {
    let server = serve(builder());
    let first = Client40::new(&server, "a");
    let (file, stateid) = first.owner("o").open("file").unwrap();
    let second = Client40::new(&server, "a");
    assert_eq!(second.id, first.id);
    assert_eq!(second.write(file, stateid), Ok(()));
}

#[test]
fn a_restarted_client_loses_its_state_only_once_it_has_confirmed() {
    let server = serve(builder());
    let old = Client40::new(&server, "a");
    let (file, held) = old.owner("o").open_and_lock("file").unwrap();
    let given = old.connection.alone(set_client_id("a", 1)).unwrap();
    assert_ne!(given.client, old.id);
    assert_eq!(old.write(file, held), Ok(()));

    old.connection.alone(given).unwrap();
    assert_eq!(old.write(file, held), Err(Status::EXPIRED));
    assert_eq!(old.renew(), Err(Status::EXPIRED));
    let other = Client40::new(&server, "b");
    other.owner("o").open_and_lock("file").unwrap();
    assert_eq!(old.write(file, held), Err(Status::EXPIRED));
}

#[test]
fn another_user_can_take_a_name_only_while_it_has_no_state() {
    let server = serve(builder());
    let holder = Client40::new(&server, "a");
    let mut thief = holder.connection.clone();
    thief.claim(ALICE);
    let early = thief.alone(set_client_id("a", 0)).unwrap();
    let owner = holder.owner("o");
    let (file, stateid) = owner.open("file").unwrap();

    assert_eq!(thief.alone(early), Err(Status::CLID_INUSE));
    let mut results = thief.run(Ops::new().op(set_client_id("a", 0)));
    assert_eq!(results.next::<SetClientId>(), Err(Status::CLID_INUSE));
    assert_eq!(results.rest.decode(), Ok(ClientAddress::default()));

    owner.close(file, stateid).unwrap();
    assert_eq!(thief.alone(early), Ok(()));
    assert_eq!(holder.renew(), Err(Status::EXPIRED));
}

#[test]
fn a_name_belongs_to_one_minor_version_at_a_time() {
    let server = serve(builder());
    let old = Client40::new(&server, "a");
    let upgraded = V4Client::new(&server, "a");
    assert_eq!(old.renew(), Err(Status::EXPIRED));
    Client40::new(&server, "a");
    assert_eq!(upgraded.flags(), Err(Status::BADSESSION));
}

#[test]
fn only_linux_has_a_client_id_for_each_kind_of_transport() {
    let transports = [Transport::Tcp, Transport::Rdma(Provider::Iwarp)];
    let server = serve(builder().transports(transports));
    let clients = |name| transports.map(|transport| Client40::over(transport, &server, name, 0));
    let [tcp, rdma] = clients("Linux NFSv4.0 host/127.0.0.1");
    assert_ne!(tcp.id, rdma.id);
    assert_eq!((tcp.renew(), rdma.renew()), (Ok(()), Ok(())));
    let [tcp, rdma] = clients("another");
    assert_eq!(tcp.id, rdma.id);
}

#[test]
fn reads_renew_a_lease_and_a_silent_client_keeps_its_locks_until_they_are_wanted() {
    let server = serve(with_short_lease());
    let [reader, silent, unbothered, rival] =
        ["reader", "silent", "unbothered", "rival"].map(|name| Client40::new(&server, name));
    let (read_file, read_lock) = reader.owner("o").open_and_lock("read").unwrap();
    let (kept_file, kept) = unbothered.owner("o").open_and_lock("kept").unwrap();
    let (lost_file, lost) = silent.owner("o").open_and_lock("lost").unwrap();

    let owner = rival.owner("o");
    eventually(|| {
        reader.read(read_file, read_lock).unwrap();
        owner.open_and_lock("lost").ok()
    });
    assert_eq!(owner.open_and_lock("read"), Err(Status::DENIED));
    assert_eq!(silent.read(lost_file, lost), Err(Status::EXPIRED));
    assert_eq!(unbothered.read(kept_file, kept), Ok(()));
}

#[test]
fn a_silent_client_without_state_keeps_its_id_for_as_long_as_it_is_connected() {
    let server = serve(with_short_lease());
    let [connected, gone, rival] =
        ["connected", "gone", "rival"].map(|name| Client40::new(&server, name));
    block_on(gone.connection.rpc.close());
    // Each of these locks is lost after a lease, so the others are silent for two.
    for name in ["first", "second"] {
        let holder = Client40::new(&server, name);
        holder.owner("o").open_and_lock(name).unwrap();
        let owner = rival.owner(name);
        eventually(|| owner.open_and_lock(name).ok());
    }
    connected.owner("o").open("file").unwrap();
    let renew = rival.connection.alone(Renew(gone.id));
    assert_eq!(renew, Err(Status::EXPIRED));
}

#[test]
fn io_without_an_open_evicts_a_courtesy_client_whose_share_is_in_the_way() {
    let server = serve(with_short_lease());
    let silent = Client40::new(&server, "silent");
    let owner = silent.owner("o");
    let call = Open {
        deny: Open::WRITE,
        ..owner.open_call("file")
    };
    let (file, _) = owner.open_with(silent.root(), call).unwrap();
    let write = || silent.write(file, Stateid::ANONYMOUS);
    assert_eq!(write(), Err(Status::LOCKED));
    eventually(|| write().ok());
    assert_eq!(silent.renew(), Err(Status::EXPIRED));
}

#[test]
fn at_the_limit_of_one_host_the_ids_of_programs_that_have_exited_make_room() {
    let server = serve(builder());
    let holder = Client40::new(&server, "holder");
    let (file, stateid) = holder.owner("o").open("file").unwrap();
    block_on(holder.connection.rpc.close());
    let connect = || Session::minor0(Connection::tcp(&server));
    let add = |session: &Session, number: u32| {
        let connection = &session.connection;
        connection.alone(connection.alone(set_client_id(&number.to_string(), 0))?)
    };
    let exiting = connect();
    (1..2048).for_each(|number| add(&exiting, number).unwrap());
    let staying = connect();
    assert_eq!(add(&staying, 0), Err(Status::RESOURCE));

    block_on(exiting.connection.rpc.close());
    eventually(|| add(&staying, 0).ok());
    let holder = Client40 {
        session: staying,
        ..holder
    };
    assert_eq!(holder.read(file, stateid), Ok(()));
}
