//! Many clients at the same files at once.

use std::{fs, thread};

use flitfs_nfs::v4::*;
use flitfs_server::User;
use flitfs_test_support::{eventually, open_files, wait_until};

use super::client::*;

const CLIENTS: u8 = 6;
const FILES: usize = 40;

/// Repeats `attempt` for as long as somebody else is in its way.
#[track_caller]
fn in_turn<T>(mut attempt: impl FnMut() -> Result<T, Status>) -> T {
    let is_in_the_way = |it: &_| matches!(it, Err(Status::DELAY | Status::DENIED));
    eventually(|| Some(attempt()).filter(|it| !is_in_the_way(it))).unwrap()
}

#[test]
fn clients_that_count_under_a_lock_lose_no_count_and_leave_no_descriptor() {
    let dir = scratch();
    let (server, _state) = serve_dir(&dir);
    let paths = (0..FILES).map(|number| dir.path().join(number.to_string()));
    paths.clone().for_each(|it| fs::write(it, [0]).unwrap());

    let count = |client: u8| {
        let join = |run: usize| {
            let mut peer = V4Client::reclaiming(&server, &client.to_string(), run as u8);
            peer.reclaim_complete().unwrap();
            peer.claim(User::current().uid);
            peer
        };
        let mut peer = join(0);
        let mut rng = fastrand::Rng::with_seed(client.into());
        for number in 0..FILES {
            let file = peer.lookup(peer.root(), &number.to_string()).unwrap();
            if let Some(stateid) = peer.delegation(file) {
                peer.on(file, DelegReturn(stateid)).unwrap();
            }
            let open = in_turn(|| peer.open(file, Open::BOTH, 0));
            let held = in_turn(|| peer.on(file, lock(open, "o", LockKind::WriteBlocking, WHOLE)));
            let next = peer.read(file, held).unwrap()[0] + 1;
            in_turn(|| peer.write(file, held, &[next]));
            match rng.u8(..8) {
                0 => peer = join(number + 1),
                1..4 => peer.close(file, open).unwrap(),
                _ => {
                    let held = peer.unlock(file, held, WHOLE).unwrap();
                    peer.just(FreeStateid(held)).unwrap();
                    peer.close(file, open).unwrap();
                }
            }
        }
    };
    thread::scope(|scope| (0..CLIENTS).for_each(|client| _ = scope.spawn(move || count(client))));

    for path in paths.clone() {
        assert_eq!(fs::read(path).unwrap(), [CLIENTS]);
    }
    wait_until(|| open_files().all(|path| path.parent() != Some(dir.path())));
}
