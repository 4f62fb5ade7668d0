use std::collections::BTreeSet;
use std::sync::Arc;

use super::*;
use crate::v4::state::clients::ServerOwner;

const LEASE: Duration = Duration::from_secs(90);
const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
struct Disk(Arc<Mutex<BTreeSet<Vec<u8>>>>);

impl Store for Disk {
    fn load(&self) -> io::Result<Vec<Vec<u8>>> {
        Ok(lock(&self.0).iter().cloned().collect())
    }

    fn insert(&self, record: &[u8]) -> io::Result<()> {
        lock(&self.0).insert(record.to_vec());
        Ok(())
    }

    fn remove(&self, record: &[u8]) -> io::Result<()> {
        lock(&self.0).remove(record);
        Ok(())
    }
}

impl Disk {
    /// As a server left it whose clients held this much.
    fn after(stakes: &[(&str, Stake)]) -> Self {
        let disk = Self::default();
        let ledger = disk.start();
        for &(owner, stake) in stakes {
            take(&ledger, &client(owner), stake);
        }
        disk
    }

    fn start(&self) -> Ledger {
        Ledger::open(Some(Box::new(self.clone())), LEASE, Instant::now()).unwrap()
    }
}

fn client(owner: &str) -> Client {
    client_of(ServerOwner::Main, owner)
}

fn client_of(server: ServerOwner, owner: &str) -> Client {
    let name = Name {
        server,
        owner: owner.as_bytes().into(),
        principal: Some(0),
    };
    Client::new(1, name, [0; 8])
}

fn take(ledger: &Ledger, client: &Client, stake: Stake) {
    ledger.complete(client, || Stake::Nothing).unwrap();
    ledger.raise(client, stake, || stake);
}

fn sweep_at(ledger: &Ledger, since_start: Duration) {
    let started = lock(&ledger.book).started;
    ledger.sweep(started + since_start);
}

fn reclaim(ledger: &Ledger, owner: &str) -> Result<(), Status> {
    ledger.check_reclaim(&client(owner), Stake::Locks)
}

/// The client "a" of user 0, with locks and a lease of 90 s.
const FORMAT_1: &[u8] = b"\0\0\0\x01\0\0\0\x03\0\0\0\x5a\0\0\0\x01\0\0\0\0\0\0\0\x01a\0\0\0";

#[test]
fn the_format_is_the_one_already_on_disk() {
    let disk = Disk::default();
    take(
        &disk.start(),
        &client_of(ServerOwner::Rdma, "a"),
        Stake::Locks,
    );
    let stored = [b"\0\0\0\x02", &FORMAT_1[4..], b"\0\0\0\x01\0\0\0\0"].concat();
    assert_eq!(disk.load().unwrap(), [stored]);
}

#[test]
fn a_linux_clients_record_of_format_1_goes_to_the_transport_that_reclaims() {
    let (main, rdma) = (ServerOwner::Main, ServerOwner::Rdma);
    for servers in [[main, rdma], [rdma, main]] {
        let disk = Disk::default();
        let stored = [&FORMAT_1[..20], b"\0\0\0\x0fLinux NFSv4.2 a\0"].concat();
        disk.insert(&stored).unwrap();
        let ledger = disk.start();
        let [holder, newcomer] = servers.map(|it| client_of(it, "Linux NFSv4.2 a"));
        ledger.complete(&newcomer, || Stake::Nothing).unwrap();
        let too_late = ledger.check_reclaim(&newcomer, Stake::Locks);
        assert_eq!(too_late, Err(Status::NO_GRACE));
        assert_eq!(ledger.check_reclaim(&holder, Stake::Locks), Ok(()));
        assert_eq!(disk.start().check_reclaim(&holder, Stake::Locks), Ok(()));
        ledger.complete(&holder, || Stake::Locks).unwrap();
        assert!(!ledger.is_in_grace());
        assert_eq!(disk.load().unwrap().len(), 1);
    }
}

#[test]
fn another_clients_record_of_format_1_is_awaited_only_until_it_completes() {
    let disk = Disk::default();
    disk.insert(FORMAT_1).unwrap();
    let ledger = disk.start();
    assert!(ledger.is_in_grace());
    ledger.complete(&client("a"), || Stake::Nothing).unwrap();
    assert!(!ledger.is_in_grace() && disk.load().unwrap().is_empty());
}

#[test]
fn there_is_no_grace_period_for_clients_that_held_nothing() {
    let ledger = Disk::after(&[("a", Stake::Nothing)]).start();
    assert!(!ledger.is_in_grace());
    assert_eq!(reclaim(&ledger, "a"), Err(Status::NO_GRACE));
}

#[test]
fn grace_narrows_and_ends_as_the_known_clients_finish() {
    let ledger = Disk::after(&[("a", Stake::Locks), ("b", Stake::Opens)]).start();
    assert_eq!(reclaim(&ledger, "a"), Ok(()));
    assert_eq!(reclaim(&ledger, "b"), Err(Status::RECLAIM_BAD));
    assert_eq!(reclaim(&ledger, "c"), Err(Status::NO_GRACE));
    take(&ledger, &client("c"), Stake::Nothing);
    assert_eq!(ledger.make_way_for(Stake::Locks), Err(Status::GRACE));

    ledger.complete(&client("a"), || Stake::Locks).unwrap();
    assert_eq!(reclaim(&ledger, "a"), Err(Status::NO_GRACE));
    assert_eq!(ledger.make_way_for(Stake::Delegations), Ok(()));
    assert!(ledger.is_in_grace());
    take(&ledger, &client("b"), Stake::Nothing);
    assert!(!ledger.is_in_grace());
}

#[test]
fn a_client_that_lost_its_lease_cannot_reclaim() {
    let disk = Disk::after(&[("b", Stake::Locks)]);
    let (ledger, a) = (disk.start(), client("a"));
    take(&ledger, &a, Stake::Locks);
    ledger.strike(&a);
    assert_eq!(reclaim(&disk.start(), "a"), Err(Status::NO_GRACE));
}

#[test]
fn a_client_that_missed_one_grace_period_cannot_reclaim_in_the_next() {
    let disk = Disk::after(&[("a", Stake::Locks), ("b", Stake::Locks)]);
    let ledger = disk.start();
    ledger.complete(&client("b"), || Stake::Locks).unwrap();
    sweep_at(&ledger, LEASE - SECOND);
    assert_eq!(reclaim(&disk.start(), "a"), Ok(()));
    sweep_at(&ledger, LEASE);
    assert!(!ledger.is_in_grace());
    let next = disk.start();
    assert_eq!(reclaim(&next, "a"), Err(Status::NO_GRACE));
    assert_eq!(reclaim(&next, "b"), Ok(()));
}

#[test]
fn steady_reclaims_prolong_grace_but_not_for_ever() {
    let ledger = Disk::after(&[("a", Stake::Locks)]).start();
    for (time, goes_on) in [
        (LEASE, true),
        (LEASE * 2 - SECOND, true),
        (LEASE * 2, false),
    ] {
        reclaim(&ledger, "a").unwrap();
        sweep_at(&ledger, time);
        assert_eq!(ledger.is_in_grace(), goes_on);
    }
}

#[test]
fn grace_lasts_for_the_lease_that_clients_were_given() {
    let disk = Disk::after(&[("a", Stake::Locks)]);
    let ledger = Ledger::open(Some(Box::new(disk)), SECOND, Instant::now()).unwrap();
    sweep_at(&ledger, LEASE - SECOND);
    assert!(ledger.is_in_grace());
}

#[test]
fn a_record_goes_once_its_client_has_held_nothing_for_a_whole_review() {
    let disk = Disk::default();
    let (ledger, a) = (disk.start(), client("a"));
    take(&ledger, &a, Stake::Locks);
    for records in [1, 0] {
        ledger.review(&a, || Stake::Nothing);
        assert_eq!(disk.load().unwrap().len(), records);
    }
}

#[test]
fn leftovers_of_a_crash_and_unreadable_records_are_removed() {
    let disk = Disk::after(&[("a", Stake::Locks)]);
    let lower = Disk::after(&[("a", Stake::Opens)]).load().unwrap();
    disk.insert(&lower[0]).unwrap();
    disk.insert(b"\0\0\0\x02").unwrap();
    assert_eq!(reclaim(&disk.start(), "a"), Ok(()));
    assert_eq!(disk.load().unwrap().len(), 1);
}

#[test]
fn without_a_store_clients_work_but_never_reclaim() {
    let ledger = Ledger::open(None, LEASE, Instant::now()).unwrap();
    let a = client("a");
    assert_eq!(ledger.check_complete(&a), Err(Status::GRACE));
    assert_eq!(reclaim(&ledger, "a"), Err(Status::NO_GRACE));
    take(&ledger, &a, Stake::Locks);
    assert_eq!(ledger.check_complete(&a), Ok(()));
}
