//! The asynchronous forms, as the `rpc.lockd` of macOS uses them.
//!
//! It sends only `_MSG` calls, with a cookie of 8 bytes, and replies to no call. It takes any other
//! cookie of that length for one of its own, and otherwise finds a blocked lock by its file, process
//! and range. Every 30 s it cancels a blocked lock and asks again.

use flitfs_nfs::Request;
use flitfs_nfs::nlm::{self, Netobj, Region, Results, Status, TestResults};
use flitfs_server::Transport;
use flitfs_test_support::wait_until;
use flitfs_xdr::Decode;

use super::host::*;

#[test]
fn each_message_is_answered_by_a_call_with_its_cookie() {
    for transport in TRANSPORTS {
        let site = Site::new();
        let ([mac, other], file) = (site.hosts(transport), site.file);
        assert_eq!(other.lock(file, (5, 5)), Status::GRANTED);
        let test = nlm::Test {
            cookie: XID,
            exclusive: true,
            region: region(&mac, file),
        };
        let found: TestResults = exchange(&mac, test);
        assert_eq!(found.results, results(Status::DENIED));
        assert_eq!(found.holder.unwrap().offset, 5);

        assert_eq!(lock(&mac, file), Status::BLOCKED);
        let cancel = nlm::Cancel {
            cookie: XID,
            block: true,
            exclusive: true,
            region: region(&mac, file),
        };
        assert_eq!(
            exchange::<_, Results>(&mac, cancel),
            results(Status::GRANTED)
        );
        assert_eq!(lock(&mac, file), Status::BLOCKED);
        other.unlock(file, ALL);
        answer_granted(&mac, &mac, file, Status::GRANTED);
        assert_eq!(other.lock(file, ALL), Status::DENIED);

        // The owner's name changes when the daemon starts again.
        let unlock = nlm::Unlock {
            cookie: XID,
            region: Region {
                owner: Netobj(&[2; 16]),
                ..region(&mac, file)
            },
        };
        assert_eq!(
            exchange::<_, Results>(&mac, unlock),
            results(Status::GRANTED)
        );
        assert_eq!(other.lock(file, ALL), Status::GRANTED);
    }
}

#[test]
fn a_grant_is_declined_only_by_the_granted_res_of_its_own_host() {
    let site = Site::new();
    let ([mac, other], file) = (site.hosts(Transport::Udp), site.file);
    for (sender, is_kept) in [(&mac, false), (&other, true)] {
        assert_eq!(other.lock(file, ALL), Status::GRANTED);
        assert_eq!(lock(&mac, file), Status::BLOCKED);
        other.unlock(file, ALL);
        answer_granted(&mac, sender, file, Status::DENIED);
        if is_kept {
            // GRANTED_MSG is repeated until it is answered.
            answer_granted(&mac, &mac, file, Status::GRANTED);
        }
        wait_until(|| other.holder(file, ALL).is_some() == is_kept);
    }
}

#[test]
fn a_grant_whose_answer_was_lost_is_not_repeated_once_the_lock_is_waited_for_again() {
    let site = Site::new();
    let ([mac, other], file) = (site.hosts(Transport::Udp), site.file);
    let number = nlm::message(nlm::Granted::NUMBER);
    let [first, second] = [(); 2].map(|()| {
        assert_eq!(other.lock(file, ALL), Status::GRANTED);
        assert_eq!(lock(&mac, file), Status::BLOCKED);
        other.unlock(file, ALL);
        let granted: nlm::Test = mac.services.expect(nlm::PROGRAM, number);
        assert!(other.holder(file, ALL).is_some());
        mac.unlock(file, ALL);
        granted.cookie
    });
    assert_ne!(first, second);
}

fn lock(mac: &Host, file: File) -> Status {
    let call = nlm::Lock {
        cookie: XID,
        block: true,
        region: region(mac, file),
        ..mac.lock_call(file, ALL)
    };
    exchange::<_, Results>(mac, call).status
}

/// Waits for GRANTED_MSG on `mac`, and has `sender` answer it.
fn answer_granted(mac: &Host, sender: &Host, file: File, status: Status) {
    let number = nlm::Granted::NUMBER;
    let granted: nlm::Test = mac.services.expect(nlm::PROGRAM, nlm::message(number));
    assert_eq!(
        (granted.region, granted.exclusive),
        (region(mac, file), true)
    );
    let cookie = granted.cookie;
    assert_ne!(cookie.0.len(), XID.0.len());
    sender.send(nlm::response(number), &Results { cookie, status });
}

fn exchange<R: Request, T: Decode<'static>>(mac: &Host, call: R) -> T {
    mac.send(nlm::message(R::NUMBER), &call);
    mac.services.expect(nlm::PROGRAM, nlm::response(R::NUMBER))
}

fn region(mac: &Host, file: File) -> Region<'_> {
    Region {
        owner: Netobj(&[1; 16]),
        ..mac.region(file, ALL)
    }
}

fn results(status: Status) -> Results<'static> {
    Results {
        cookie: XID,
        status,
    }
}

const XID: Netobj = Netobj(&[9, 0, 0, 0, 0x80, 0x15, 0x3a, 0x6b]);
