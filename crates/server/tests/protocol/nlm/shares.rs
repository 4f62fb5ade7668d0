//! SHARE, UNSHARE and FREE_ALL.

use flitfs_nfs::nlm::{FreeAll, Netobj, Status};
use flitfs_server::Transport;

use super::host::*;

const READ: u32 = 1;
const WRITE: u32 = 2;

#[test]
fn a_reservation_keeps_out_the_access_that_it_denies() {
    for transport in TRANSPORTS {
        let site = Site::new();
        let ([a, b], file) = (site.hosts(transport), site.file);
        assert_eq!(a.share(file, READ, WRITE), Status::GRANTED);
        assert_eq!(b.share(file, WRITE, 0), Status::DENIED);
        assert_eq!(b.share(file, READ, READ), Status::DENIED);
        assert_eq!(b.share(file, READ, 0), Status::GRANTED);
        assert_eq!(a.unshare(file), Status::GRANTED);
        assert_eq!(b.share(file, WRITE, READ), Status::GRANTED);
        assert_eq!(b.share(file, 4, 0), Status::FAILED);
    }
}

#[test]
fn an_owner_keeps_its_reservation_if_it_cannot_have_another() {
    let site = Site::new();
    let ([a, b], file) = (site.hosts(Transport::Tcp), site.file);
    assert_eq!(a.share(file, READ, WRITE), Status::GRANTED);
    assert_eq!(b.share(file, READ, 0), Status::GRANTED);
    assert_eq!(a.share(file, READ, READ), Status::DENIED);
    assert_eq!(b.share(file, WRITE, 0), Status::DENIED);
}

#[test]
fn free_all_frees_the_locks_and_reservations_of_its_sender_alone() {
    let site = Site::new();
    let ([a, b], file) = (site.hosts(Transport::Udp), site.file);
    assert_eq!(a.lock(file, ALL), Status::GRANTED);
    assert_eq!(a.share(file, READ, WRITE), Status::GRANTED);
    for (sender, expected) in [(&b, Status::DENIED), (&a, Status::GRANTED)] {
        sender.request(FreeAll {
            caller: Netobj(a.name.as_bytes()),
            state: 0,
        });
        assert_eq!(b.lock(file, ALL), expected);
        assert_eq!(b.share(file, WRITE, 0), expected);
    }
}
