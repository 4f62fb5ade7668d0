//! What an administrator sees of NFSv4.0 clients, and can do to them.

use flitfs_nfs::v4::Status;
use flitfs_server::{HeldKind, Provider, Transport};

use super::client::Client40;
use crate::harness::builder;
use crate::v4::harness::block_on;
use crate::v4::state::client::serve;

#[test]
fn a_client_is_shown_with_what_it_holds_and_can_be_evicted() {
    let iwarp = Transport::Rdma(Provider::Iwarp);
    let server = serve(builder().transports([Transport::Tcp, iwarp]));
    let evicted = Client40::over(iwarp, &server, "evicted", 0);
    let other = Client40::new(&server, "other");
    let (lost_file, lost) = evicted.owner("o").open_and_lock("lost").unwrap();
    let (kept_file, kept) = other.owner("o").open_and_lock("kept").unwrap();

    let admin = server.admin();
    let clients = block_on(admin.status()).unwrap().clients;
    let expected = [("evicted", "iwarp"), ("other", "tcp")];
    assert_eq!(clients.len(), expected.len());
    for (client, (name, transport)) in clients.iter().zip(expected) {
        assert_eq!((&*client.name, client.version), (name.as_bytes(), "4.0"));
        assert!(client.address.is_loopback());
        assert_eq!(client.transports.len(), 1);
        assert_eq!(client.transports[0].to_string(), transport);
        let [open, lock] = &client.held[..] else {
            panic!("{client:?}");
        };
        assert!(matches!(open.kind, HeldKind::Open { .. }));
        assert!(matches!(lock.kind, HeldKind::Lock(Some(_))));
    }

    assert_eq!(block_on(admin.evict(clients[0].id.as_ref().unwrap())), 1);
    assert_eq!(evicted.renew(), Err(Status::EXPIRED));
    assert_eq!(evicted.write(lost_file, lost), Err(Status::EXPIRED));
    other.owner("o2").open_and_lock("lost").unwrap();
    assert_eq!(other.write(kept_file, kept), Ok(()));
    let returned = Client40::new(&server, "evicted");
    returned.owner("o").open_and_lock("another").unwrap();
}
