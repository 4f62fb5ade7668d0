use std::collections::BTreeSet;
use std::sync::Arc;

use super::*;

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
    let name = Name {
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

fn is_in_grace(ledger: &Ledger) -> bool {
    ledger.make_way_for(Stake::Opens).is_err()
}

fn reclaim(ledger: &Ledger, owner: &str) -> Result<(), Status> {
    ledger.check_reclaim(&client(owner), Stake::Locks)
}

#[test]
fn the_format_is_the_one_already_on_disk() {
    let stored = b"\0\0\0\x01\0\0\0\x03\0\0\0\x5a\0\0\0\x01\0\0\0\0\0\0\0\x01a\0\0\0";
    assert_eq!(
        Disk::after(&[("a", Stake::Locks)]).load().unwrap(),
        [stored]
    );
}

#[test]
fn there_is_no_grace_period_for_clients_that_held_nothing() {
    let ledger = Disk::after(&[("a", Stake::Nothing)]).start();
    assert!(!is_in_grace(&ledger));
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
    assert!(is_in_grace(&ledger));
    take(&ledger, &client("b"), Stake::Nothing);
    assert!(!is_in_grace(&ledger));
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
    assert!(!is_in_grace(&ledger));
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
        assert_eq!(is_in_grace(&ledger), goes_on);
    }
}

#[test]
fn grace_lasts_for_the_lease_that_clients_were_given() {
    let disk = Disk::after(&[("a", Stake::Locks)]);
    let ledger = Ledger::open(Some(Box::new(disk)), SECOND, Instant::now()).unwrap();
    sweep_at(&ledger, LEASE - SECOND);
    assert!(is_in_grace(&ledger));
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
