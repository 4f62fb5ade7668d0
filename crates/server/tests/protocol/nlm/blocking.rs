//! Locks that are waited for.

use flitfs_nfs::Request;
use flitfs_nfs::nlm::{self, Status};
use flitfs_server::Transport;
use flitfs_test_support::wait_until;

use super::host::*;

#[test]
fn waiters_are_granted_the_lock_one_after_another() {
    for transport in TRANSPORTS {
        let site = Site::new();
        let ([a, b, c], file) = (site.hosts(transport), site.file);
        assert_eq!(a.lock(file, ALL), Status::GRANTED);
        // Linux repeats a blocked LOCK every 30 s.
        for _ in 0..2 {
            assert_eq!(b.lock_blocking(file, (5, 5)), Status::BLOCKED);
        }
        a.unlock(file, ALL);
        assert_eq!(b.granted(), (5, 5));
        assert_eq!(c.lock_blocking(file, ALL), Status::BLOCKED);
        b.unlock(file, (5, 5));
        assert_eq!(c.granted(), ALL);
        assert_eq!(a.lock(file, (0, 1)), Status::DENIED);
    }
}

#[test]
fn a_cancelled_lock_is_not_granted() {
    let site = Site::new();
    let ([a, b], file) = (site.hosts(Transport::Tcp), site.file);
    assert_eq!(a.lock(file, ALL), Status::GRANTED);
    assert_eq!(b.lock_blocking(file, (0, 1)), Status::BLOCKED);
    assert_eq!(b.lock_blocking(file, (1, 1)), Status::BLOCKED);
    assert_eq!(b.cancel(file, (0, 1)), Status::GRANTED);
    a.unlock(file, ALL);
    assert_eq!(b.granted(), (1, 1));
    assert_eq!(a.lock(file, (0, 1)), Status::GRANTED);
}

#[test]
fn a_declined_grant_leaves_its_owner_with_what_it_had() {
    let site = Site::new();
    let ([a, b], file) = (site.hosts(Transport::Tcp), site.file);
    b.services.answers.lock().to_granted = Status::DENIED;
    assert_eq!(a.lock_shared(file, ALL), Status::GRANTED);
    assert_eq!(b.lock_shared(file, (10, 10)), Status::GRANTED);
    assert_eq!(b.lock_blocking(file, ALL), Status::BLOCKED);
    a.unlock(file, ALL);
    assert_eq!(b.granted(), ALL);
    wait_until(|| a.holder(file, (0, 10)).is_none());
    let kept = a.holder(file, ALL).unwrap();
    assert_eq!((kept.exclusive, kept.offset, kept.length), (false, 10, 10));
}

#[test]
fn a_host_that_cannot_be_called_back_gets_its_lock_when_it_asks_again_or_loses_it_by_cancel() {
    let site = Site::new();
    let ([a, b], file) = (site.hosts(Transport::Tcp), site.file);
    b.services.answers.lock().ports.clear();
    assert_eq!(a.lock(file, ALL), Status::GRANTED);
    for range in [(0, 1), (1, 1)] {
        assert_eq!(b.lock_blocking(file, range), Status::BLOCKED);
    }
    a.unlock(file, (0, 1));
    wait_until(|| a.holder(file, (0, 1)).is_some());
    assert_eq!(b.lock_blocking(file, (0, 1)), Status::GRANTED);
    a.unlock(file, (1, 1));
    wait_until(|| a.holder(file, (1, 1)).is_some());
    assert_eq!(b.cancel(file, (1, 1)), Status::GRANTED);
    assert_eq!(a.holder(file, ALL).unwrap().length, 1);
}

#[test]
fn a_cancel_that_comes_too_late_is_denied_so_that_linux_unlocks() {
    let site = Site::new();
    let ([host], file) = (site.hosts(Transport::Tcp), site.file);
    assert_eq!(host.lock_blocking(file, ALL), Status::GRANTED);
    assert_eq!(host.cancel(file, ALL), Status::DENIED);
}

#[test]
fn a_wait_that_would_never_end_is_a_deadlock() {
    let site = Site::new();
    let ([a, b], file) = (site.hosts(Transport::Tcp), site.file);
    assert_eq!(a.lock(file, (0, 1)), Status::GRANTED);
    assert_eq!(b.lock(file, (1, 1)), Status::GRANTED);
    assert_eq!(a.lock_blocking(file, (1, 1)), Status::BLOCKED);
    assert_eq!(b.lock_blocking(file, (0, 1)), Status::DEADLCK);
    b.unlock(file, ALL);
    assert_eq!(a.granted(), (1, 1));
}

#[test]
fn nm_lock_never_waits() {
    let site = Site::new();
    let ([a, b], file) = (site.hosts(Transport::Udp), site.file);
    let [first, second] = [&a, &b].map(|host| {
        let call = nlm::Lock {
            block: true,
            ..host.lock_call(file, ALL)
        };
        host.request(nlm::NonMonitoredLock(call)).status
    });
    assert_eq!([first, second], [Status::GRANTED, Status::DENIED]);
}

#[test]
fn one_address_cannot_fill_the_table_of_blocked_locks() {
    let site = Site::new();
    let ([a, greedy, other], file) = (site.hosts(Transport::Tcp), site.file);
    assert_eq!(a.lock(file, ALL), Status::GRANTED);
    for at in 0..1024 {
        assert_eq!(greedy.lock_blocking(file, (at, 1)), Status::BLOCKED);
    }
    assert_eq!(greedy.lock_blocking(file, ALL), Status::DENIED_NOLOCKS);
    assert_eq!(other.lock_blocking(file, ALL), Status::BLOCKED);
}

#[test]
fn waiters_for_the_same_lock_get_it_in_order_of_arrival() {
    let site = Site::new();
    let ([host], file) = (site.hosts(Transport::Tcp), site.file);
    let lock = |svid| host.lock_with(file, ALL, |it| (it.block, it.region.svid) = (true, svid));
    assert_eq!(lock(0), Status::GRANTED);
    // These are more than the lock table would wake. Each asks twice, the second time in reverse.
    let waiters = 1..=600;
    for svid in waiters.clone().chain(waiters.clone().rev()) {
        assert_eq!(lock(svid), Status::BLOCKED);
    }
    for svid in waiters {
        let nlm::Lock {
            cookie, mut region, ..
        } = host.lock_call(file, ALL);
        region.svid = svid - 1;
        host.request(nlm::Unlock { cookie, region });
        let granted: nlm::Test = host.services.expect(nlm::PROGRAM, nlm::Granted::NUMBER);
        assert_eq!(granted.region.svid, svid);
    }
}

#[test]
fn an_upgrade_does_not_queue_behind_the_waiter_that_its_shared_lock_holds_up() {
    let site = Site::new();
    let ([upgrading, reader, writer], file) = (site.hosts(Transport::Tcp), site.file);
    for host in [&upgrading, &reader] {
        assert_eq!(host.lock_shared(file, ALL), Status::GRANTED);
    }
    for host in [&writer, &upgrading] {
        assert_eq!(host.lock_blocking(file, ALL), Status::BLOCKED);
    }
    reader.unlock(file, ALL);
    assert_eq!(upgrading.granted(), ALL);
    upgrading.unlock(file, ALL);
    assert_eq!(writer.granted(), ALL);
}
