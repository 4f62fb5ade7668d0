use std::collections::BTreeSet;
use std::sync::Arc;

use super::*;
use crate::state::PrincipalId;
use crate::state::{ServerOwner, Unreachable};

const LEASE: Duration = Duration::from_secs(90);
const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
struct Disk(Arc<Mutex<BTreeSet<Vec<u8>>>>);

impl RecordStore for Disk {
    fn load(&self) -> io::Result<Vec<Vec<u8>>> {
        Ok(self.0.lock().iter().cloned().collect())
    }

    fn insert(&self, record: &[u8]) -> io::Result<()> {
        self.0.lock().insert(record.to_vec());
        Ok(())
    }

    fn remove(&self, record: &[u8]) -> io::Result<()> {
        self.0.lock().remove(record);
        Ok(())
    }
}

impl Disk {
    /// The disk as a server leaves it if its clients hold state of these levels.
    fn after(levels: &[(&str, ReclaimLevel)]) -> Self {
        let disk = Self::default();
        let records = disk.start();
        for &(owner, level) in levels {
            complete_and_hold(&records, &client(owner), level);
        }
        disk
    }

    fn start(&self) -> RecoveryRecords {
        RecoveryRecords::open(Some(Box::new(self.clone())), LEASE, Instant::now()).unwrap()
    }
}

fn client(owner: &str) -> Client {
    client_of(ServerOwner::Main, owner)
}

fn client_of(server: ServerOwner, owner: &str) -> Client {
    let name = ClientName {
        server,
        owner: owner.as_bytes().into(),
        principal: PrincipalId::Uid(0),
    };
    Client::new(1, name, [192, 0, 2, 1].into(), Arc::new(Unreachable))
}

fn complete_and_hold(records: &RecoveryRecords, client: &Client, level: ReclaimLevel) {
    records.complete(client, || ReclaimLevel::Nothing).unwrap();
    if client.recovery.must_raise(level) {
        records.sync_record(client, || level);
    }
}

fn sweep_at(records: &RecoveryRecords, since_start: Duration) {
    let started = records.table.lock().started;
    records.sweep(started + since_start);
}

fn reclaim(records: &RecoveryRecords, owner: &str) -> Result {
    records.check_reclaim(&client(owner), &0.into(), ReclaimLevel::Locks)
}

/// The client "a" of user 0, with locks and a lease of 90 s.
const FORMAT_1: &[u8] = b"\0\0\0\x01\0\0\0\x03\0\0\0\x5a\0\0\0\x01\0\0\0\0\0\0\0\x01a\0\0\0";

#[test]
fn a_record_is_encoded_in_format_2() {
    let disk = Disk::default();
    complete_and_hold(
        &disk.start(),
        &client_of(ServerOwner::Rdma, "a"),
        ReclaimLevel::Locks,
    );
    let stored = [b"\0\0\0\x02", &FORMAT_1[4..], b"\0\0\0\x01\0\0\0\0"].concat();
    assert_eq!(disk.load().unwrap(), [stored]);
}

/// The client "a" with locks and a lease of 90 s, up to its principal.
const FORMAT_4: &[u8] = b"\0\0\0\x04\0\0\0\x03\0\0\0\x5a\0\0\0\0\0\0\0\x01a\0\0\0\0\0\0\0\0\0\0\0";

#[test]
fn a_record_of_format_4_lets_only_its_own_principal_reclaim() {
    let kerberos = |name: &str| PrincipalId::Kerberos(name.as_bytes().into());
    let key = |byte| PrincipalId::Key([byte; 32].into());
    let client_as = |principal: &PrincipalId| {
        let mut client = client("a");
        client.name.principal = principal.clone();
        client
    };
    for (own, encoded) in [
        (kerberos("nfs/a@R"), b"\0\0\0\0\0\0\0\x07nfs/a@R\0".to_vec()),
        (key(7), [&b"\0\0\0\x01"[..], &[7; 32]].concat()),
    ] {
        let disk = Disk::default();
        complete_and_hold(&disk.start(), &client_as(&own), ReclaimLevel::Locks);
        assert_eq!(disk.load().unwrap(), [[FORMAT_4, &encoded].concat()]);

        let records = disk.start();
        let may_reclaim = |principal: &PrincipalId| {
            let reclaim =
                records.check_reclaim(&client_as(principal), &0.into(), ReclaimLevel::Locks);
            reclaim.is_ok()
        };
        let others = [
            PrincipalId::Anonymous,
            PrincipalId::Uid(0),
            kerberos("nfs/b@R"),
            key(8),
        ];
        assert!(!others.iter().any(may_reclaim));
        assert!(may_reclaim(&own));
    }
}

#[test]
fn a_linux_clients_record_of_format_1_goes_to_the_transport_that_reclaims() {
    let main = ServerOwner::Main;
    let rdma = ServerOwner::Rdma;
    for servers in [[main, rdma], [rdma, main]] {
        let disk = Disk::default();
        let stored = [&FORMAT_1[..20], b"\0\0\0\x0fLinux NFSv4.2 a\0"].concat();
        disk.insert(&stored).unwrap();
        let records = disk.start();
        let [holder, newcomer] = servers.map(|server| client_of(server, "Linux NFSv4.2 a"));
        records
            .complete(&newcomer, || ReclaimLevel::Nothing)
            .unwrap();
        let too_late = records.check_reclaim(&newcomer, &0.into(), ReclaimLevel::Locks);
        assert_eq!(too_late, Err(Error::NoGrace));
        assert_eq!(
            records.check_reclaim(&holder, &0.into(), ReclaimLevel::Locks),
            Ok(())
        );
        assert_eq!(
            disk.start()
                .check_reclaim(&holder, &0.into(), ReclaimLevel::Locks),
            Ok(())
        );
        records.complete(&holder, || ReclaimLevel::Locks).unwrap();
        assert!(!records.is_in_grace());
        assert_eq!(disk.load().unwrap().len(), 1);
    }
}

#[test]
fn a_non_linux_clients_record_of_format_1_is_awaited_only_until_it_completes() {
    let disk = Disk::default();
    disk.insert(FORMAT_1).unwrap();
    let records = disk.start();
    assert!(records.is_in_grace());
    records
        .complete(&client("a"), || ReclaimLevel::Nothing)
        .unwrap();
    assert!(!records.is_in_grace() && disk.load().unwrap().is_empty());
}

#[test]
fn there_is_no_grace_period_for_clients_that_held_nothing() {
    let records = Disk::after(&[("a", ReclaimLevel::Nothing)]).start();
    assert!(!records.is_in_grace());
    assert_eq!(reclaim(&records, "a"), Err(Error::NoGrace));
}

#[test]
fn grace_narrows_and_ends_as_the_known_clients_finish() {
    let records = Disk::after(&[("a", ReclaimLevel::Locks), ("b", ReclaimLevel::Opens)]).start();
    assert_eq!(reclaim(&records, "a"), Ok(()));
    assert_eq!(reclaim(&records, "b"), Err(Error::ReclaimBad));
    assert_eq!(reclaim(&records, "c"), Err(Error::NoGrace));
    complete_and_hold(&records, &client("c"), ReclaimLevel::Nothing);
    assert_eq!(
        records.enforce_grace(ReclaimLevel::Locks),
        Err(Error::Grace)
    );

    records
        .complete(&client("a"), || ReclaimLevel::Locks)
        .unwrap();
    assert_eq!(reclaim(&records, "a"), Err(Error::NoGrace));
    assert_eq!(records.enforce_grace(ReclaimLevel::Delegations), Ok(()));
    assert!(records.is_in_grace());
    complete_and_hold(&records, &client("b"), ReclaimLevel::Nothing);
    assert!(!records.is_in_grace());
}

#[test]
fn a_client_that_lost_its_lease_cannot_reclaim() {
    let disk = Disk::after(&[("b", ReclaimLevel::Locks)]);
    let records = disk.start();
    let a = client("a");
    complete_and_hold(&records, &a, ReclaimLevel::Locks);
    records.remove(&a);
    assert_eq!(reclaim(&disk.start(), "a"), Err(Error::NoGrace));
}

#[test]
fn a_client_that_missed_one_grace_period_cannot_reclaim_in_the_next() {
    let disk = Disk::after(&[("a", ReclaimLevel::Locks), ("b", ReclaimLevel::Locks)]);
    let records = disk.start();
    records
        .complete(&client("b"), || ReclaimLevel::Locks)
        .unwrap();
    sweep_at(&records, LEASE - SECOND);
    assert_eq!(reclaim(&disk.start(), "a"), Ok(()));
    sweep_at(&records, LEASE);
    assert!(!records.is_in_grace());
    let next = disk.start();
    assert_eq!(reclaim(&next, "a"), Err(Error::NoGrace));
    assert_eq!(reclaim(&next, "b"), Ok(()));
}

#[test]
fn steady_reclaims_prolong_grace_but_not_for_ever() {
    let records = Disk::after(&[("a", ReclaimLevel::Locks)]).start();
    for (time, goes_on) in [
        (LEASE, true),
        (LEASE * 2 - SECOND, true),
        (LEASE * 2, false),
    ] {
        reclaim(&records, "a").unwrap();
        sweep_at(&records, time);
        assert_eq!(records.is_in_grace(), goes_on);
    }
}

/// Holds the client "a" up at this time.
fn delay_at(records: &RecoveryRecords, since_start: Duration) {
    let started = records.table.lock().started;
    records.note_delay(&client("a"), started + since_start);
    sweep_at(records, since_start);
}

#[test]
fn a_client_has_a_whole_grace_period_after_it_was_last_held_up() {
    let disk = Disk::after(&[("a", ReclaimLevel::Locks), ("b", ReclaimLevel::Locks)]);
    let records = disk.start();
    delay_at(&records, LEASE);
    assert_eq!(reclaim(&records, "b"), Err(Error::NoGrace));
    assert_eq!(
        records.enforce_grace(ReclaimLevel::Locks),
        Err(Error::Grace)
    );
    delay_at(&records, LEASE * 9);
    sweep_at(&records, LEASE * 10 - SECOND);
    assert_eq!(reclaim(&records, "a"), Ok(()));
    assert_eq!(reclaim(&disk.start(), "a"), Ok(()));
    sweep_at(&records, LEASE * 10);
    assert!(!records.is_in_grace() && disk.load().unwrap().is_empty());
}

#[test]
fn a_client_that_has_yet_to_call_may_be_on_a_host_that_is_not_read() {
    let records = Disk::after(&[("a", ReclaimLevel::Locks)]).start();
    let started = records.table.lock().started;
    records.note_pause(started + LEASE * 3);
    sweep_at(&records, LEASE * 3);
    assert_eq!(reclaim(&records, "a"), Ok(()));
}

#[test]
fn a_late_client_reclaims_only_what_nothing_has_collided_with() {
    use ReclaimLevel::{Locks, Opens};
    const LOCK: ReclaimLevel = ReclaimLevel::MAY_HAVE_LOCKS;
    let disk = Disk::after(&[("a", Locks)]);
    let records = disk.start();
    let a = client("a");
    delay_at(&records, LEASE * 2);
    assert_eq!(records.enforce_grace(Locks), Ok(()));
    let [untouched, locked, reserved] = [0, 1, 2].map(FileId::from);
    records.note_conflict(locked, LOCK);
    records.note_conflict(reserved, Opens);
    let allowed =
        |file| [Opens, LOCK, Locks].map(|level| records.check_reclaim(&a, file, level).is_ok());
    assert_eq!(allowed(&untouched), [true, true, false]);
    assert_eq!(allowed(&locked), [true, false, false]);
    assert_eq!(allowed(&reserved), [false; 3]);

    assert_eq!(reclaim(&disk.start(), "a"), Err(Error::NoGrace));
    records.complete(&a, || Locks).unwrap();
    assert!(!records.is_in_grace());
    assert_eq!(reclaim(&disk.start(), "a"), Ok(()));
}

#[test]
fn grace_lasts_for_the_lease_that_clients_were_given() {
    let disk = Disk::after(&[("a", ReclaimLevel::Locks)]);
    let records = RecoveryRecords::open(Some(Box::new(disk)), SECOND, Instant::now()).unwrap();
    sweep_at(&records, LEASE - SECOND);
    assert!(records.is_in_grace());
}

#[test]
fn a_record_goes_once_its_client_has_held_nothing_for_a_whole_review() {
    let disk = Disk::default();
    let records = disk.start();
    let a = client("a");
    complete_and_hold(&records, &a, ReclaimLevel::Locks);
    assert!(!a.recovery.may_lower(ReclaimLevel::Nothing));
    assert!(a.recovery.may_lower(ReclaimLevel::Nothing));
    records.sync_record(&a, || ReclaimLevel::Nothing);
    assert!(disk.load().unwrap().is_empty());
}

#[test]
fn leftovers_of_a_crash_and_unreadable_records_are_removed() {
    let disk = Disk::after(&[("a", ReclaimLevel::Locks)]);
    let lower = Disk::after(&[("a", ReclaimLevel::Opens)]).load().unwrap();
    disk.insert(&lower[0]).unwrap();
    disk.insert(b"\0\0\0\x02").unwrap();
    assert_eq!(reclaim(&disk.start(), "a"), Ok(()));
    assert_eq!(disk.load().unwrap().len(), 1);
}

#[test]
fn without_a_store_clients_work_but_never_reclaim() {
    let records = RecoveryRecords::open(None, LEASE, Instant::now()).unwrap();
    let a = client("a");
    assert!(!a.recovery.is_complete());
    assert_eq!(reclaim(&records, "a"), Err(Error::NoGrace));
    complete_and_hold(&records, &a, ReclaimLevel::Locks);
    assert!(a.recovery.is_complete());
}
