use futures_util::FutureExt;

use super::*;

const PERIOD: Duration = Duration::from_secs(90);

fn renewed() -> Delegations {
    let delegations = Delegations::default();
    delegations.note_renewal(boot_time(), PERIOD, false);
    delegations
}

fn grant(number: u8) -> Grant {
    Grant {
        file: Handle::new(&[number]).unwrap(),
        stateid: Stateid {
            seqid: 1,
            other: [number; 12],
        },
        epoch: 1,
        credential: None,
    }
}

fn hold(delegations: &Delegations, number: u8) -> Arc<DelegationRecord> {
    let checkpoint = delegations.checkpoint().unwrap();
    delegations.hold(grant(number), checkpoint).unwrap()
}

/// Empties the queue as the lease would, and returns the numbers of the delegations in it.
fn return_queued(delegations: &Delegations) -> Vec<u8> {
    let queued = std::iter::from_fn(|| delegations.next_to_return().now_or_never());
    let returned = queued.inspect(|record| delegations.note_returned(record));
    returned.map(|it| it.grant.stateid.other[0]).collect()
}

#[test]
fn a_delegation_whose_recall_overtook_the_open_is_not_held() {
    for is_returned_first in [false, true] {
        let delegations = renewed();
        let checkpoint = delegations.checkpoint().unwrap();
        assert!(delegations.recall(grant(1)));
        if is_returned_first {
            assert_eq!(return_queued(&delegations), [1]);
        }
        assert!(delegations.hold(grant(1), checkpoint).is_none());
        assert!(delegations.hold(grant(2), checkpoint).is_some());
        assert_eq!(return_queued(&delegations), [1]);
    }
}

#[test]
fn a_delegation_that_was_granted_twice_is_returned_once_after_its_last_holder() {
    let delegations = renewed();
    let [first, second] = [1, 1].map(|number| hold(&delegations, number));
    delegations.release(&first);
    assert!(delegations.is_held(&second) && return_queued(&delegations).is_empty());
    delegations.release(&second);
    assert_eq!(return_queued(&delegations), [1]);
    assert!(delegations.all().is_empty());
}

#[test]
fn a_delegation_does_not_come_back_after_a_late_renewal() {
    let delegations = renewed();
    let record = hold(&delegations, 1);
    delegations.shorten_trust(Duration::ZERO);
    assert!(!delegations.is_held(&record));
    delegations.note_renewal(boot_time(), PERIOD, false);
    assert!(!delegations.is_held(&record));
    assert_eq!(return_queued(&delegations), [1]);
}

#[test]
fn a_bad_status_ends_every_delegation_and_none_is_asked_for_while_it_lasts() {
    let delegations = renewed();
    let record = hold(&delegations, 1);
    let checkpoint = delegations.checkpoint().unwrap();
    delegations.note_renewal(boot_time(), PERIOD, true);
    assert!(!delegations.is_held(&record) && delegations.checkpoint().is_none());
    assert!(delegations.hold(grant(2), checkpoint).is_none());
    assert_eq!(return_queued(&delegations), [1, 2]);

    delegations.note_renewal(boot_time(), PERIOD, false);
    assert!(delegations.is_held(&hold(&delegations, 3)));
}
