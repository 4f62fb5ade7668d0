//! How a budget is divided.

use std::iter::from_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use flitfs_runtime::{Budget, Reservation, Reserving, Threshold};

fn granted(reserving: &mut Reserving) -> Option<Reservation> {
    match Pin::new(reserving).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(reservation) => Some(reservation),
        Poll::Pending => None,
    }
}

#[test]
fn each_account_that_stalls_leaves_half_and_the_last_still_gets_one_reservation() {
    let budget = Budget::new(64);
    let stall = |_| {
        let account = budget.account();
        Vec::from_iter(from_fn(|| account.try_reserve(1)))
    };
    let held = Vec::from_iter((0..9).map(stall));
    assert!(held.iter().map(Vec::len).eq([32, 16, 8, 4, 2, 1, 1, 1, 1]));
    drop(held);
    assert_eq!(budget.used(), 0);
}

#[test]
fn weighted_accounts_take_more_but_leave_what_is_reserved() {
    let budget = Budget::new(72);
    let fill = |_| {
        let account = budget.account_with(Threshold {
            weight: 3,
            reserved: 8,
        });
        Vec::from_iter(from_fn(|| account.try_reserve(1)))
    };
    let held = Vec::from_iter((0..4).map(fill));
    assert!(held.iter().map(Vec::len).eq([48, 12, 3, 1]));
}

#[test]
fn a_share_leaves_room_in_its_account_and_does_not_hold_up_the_queue() {
    let account = Budget::new(64).account();
    let greedy = account.share();
    let modest = account.share();
    let held = Vec::from_iter(from_fn(|| greedy.try_reserve(1)));
    assert_eq!(held.len(), 16);
    let mut more = greedy.reserve(1);
    assert!(granted(&mut modest.reserve(8)).is_some());
    assert!(granted(&mut more).is_none());
    drop(held);
    assert!(granted(&mut more).is_some());
}

#[test]
fn small_reservations_do_not_starve_a_large_one() {
    let account = Budget::new(64).account();
    let mut first = account.try_reserve(20).unwrap();
    let mut large = account.reserve(20);
    assert!(account.try_reserve(1).is_none());
    first.shrink_to(12);
    assert_eq!(granted(&mut large).unwrap().amount(), 20);
}

#[test]
fn whatever_the_order_every_waiter_is_served_within_the_budget() {
    let mut rng = fastrand::Rng::with_seed(13);
    let budget = Budget::new(200);
    let accounts = [(); 3].map(|()| budget.account());
    let shares = Vec::from_iter((0..9).map(|n| accounts[n % 3].share()));
    let mut waiting = Vec::new();
    let mut held = Vec::new();
    for step in 0.. {
        match rng.u8(..8) {
            ..4 if step < 5000 => waiting.push(shares[rng.usize(..9)].reserve(rng.usize(1..=20))),
            4 if !waiting.is_empty() => drop(waiting.swap_remove(rng.usize(..waiting.len()))),
            _ if !held.is_empty() => drop(held.swap_remove(rng.usize(..held.len()))),
            _ => {}
        }
        waiting.retain_mut(|reserving| match granted(reserving) {
            Some(reservation) => {
                held.push(reservation);
                false
            }
            None => true,
        });
        assert_eq!(budget.used(), held.iter().map(Reservation::amount).sum());
        assert!(budget.used() <= 200 + 20 * accounts.len());
        assert!(waiting.is_empty() || !held.is_empty());
        if step >= 5000 && held.is_empty() {
            break;
        }
    }
}
