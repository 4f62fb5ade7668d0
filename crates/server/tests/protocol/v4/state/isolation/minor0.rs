//! NFSv4.0 requests that wait for a stalled export.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use flitfs_nfs::v4::*;
use flitfs_test_support::eventually;

use super::{Machine, TwoExports};
use crate::v4::harness::write;
use crate::v4::state::client::*;
use crate::v4::state::minor0::client::Client40;
use crate::v4::state::minor0::retransmission::{send, status};

#[test]
fn an_open_that_is_repeated_while_it_runs_waits_for_its_first_reply() {
    let exports = TwoExports::new(90);
    let client = Client40::new(&exports.server, "a");
    let dir = client.lookup(client.root(), "disk").unwrap();
    let call = Open {
        create: Some(CreateHow::Guarded(mode(0o666))),
        ..client.owner("o").open_call("new")
    };
    let ops = Ops::on(dir).op(call).op(GetFh);
    let (server, ops) = (&exports.server, &ops);
    exports.disk.stall(true);
    let replies = thread::scope(|scope| {
        let original = scope.spawn(|| send(server, 1, ops));
        exports.disk.wait_for_a_stalled_call();
        let repeats = [1, 2].map(|xid| scope.spawn(move || send(server, xid, ops)));
        // Other owners go on meanwhile.
        let healthy = client.lookup(client.root(), "healthy").unwrap();
        let other = client.owner("other");
        other.open_with(healthy, other.open_call("file")).unwrap();
        assert_eq!(exports.disk.waiting_calls.load(SeqCst), 1);
        exports.disk.stall(false);
        let [same_xid, new_xid] = repeats;
        [original, same_xid, new_xid].map(|call| call.join().unwrap())
    });
    assert_eq!(status(replies[0]), Ok(()));
    assert_eq!(replies, [replies[0]; 3]);
}

#[test]
fn a_waiting_write_keeps_the_lease_of_its_client() {
    let exports = TwoExports::new(3);
    let [waiting, silent] = ["waiting", "silent"].map(|name| Client40::new(&exports.server, name));
    let [disk, healthy] =
        ["disk", "healthy"].map(|name| waiting.lookup(waiting.root(), name).unwrap());
    let lock_in_healthy = |client: &Client40, name| {
        let owner = client.owner(name);
        let (file, open) = owner.open_with(healthy, owner.open_call(name)).unwrap();
        client
            .on(file, owner.lock_call(open, &owner, WHOLE))
            .unwrap();
        file
    };
    let kept = lock_in_healthy(&waiting, "kept");
    let owner = waiting.owner("writer");
    let (file, stateid) = owner.open_with(disk, owner.open_call("file")).unwrap();
    let call = Write {
        stateid,
        ..write(0, b"slow")
    };

    let connection = &waiting.connection;
    exports.disk.stall(true);
    thread::scope(|scope| {
        let writer = scope.spawn(|| connection.run(Ops::on(file).op(call)).status());
        exports.disk.wait_for_a_stalled_call();
        let lost = lock_in_healthy(&silent, "lost");
        let rival = V4Client::new(&exports.server, "rival");
        eventually(|| super::lock_whole(&rival, lost).ok());
        let taken = super::lock_whole(&rival, kept);
        exports.disk.stall(false);
        assert_eq!(taken, Err(Status::DENIED));
        assert_eq!(writer.join().unwrap(), Ok(()));
    });
}

/// macOS puts a GETATTR ahead of LOCK, and a call for a stalled export may be refused at its PUTFH.
#[test]
fn a_reclaim_that_gets_delay_before_it_names_its_client_may_come_after_the_grace_period() {
    let (machine, [on_disk, wanted, unwanted]) = Machine::with_locks();
    machine.disk.is_busy.store(true, SeqCst);
    let server = machine.start();
    let holder = Client40::new(&server, "holder");
    let other = V4Client::new(&server, "other");
    eventually(|| {
        let refused = holder.on(on_disk, GetAttr(Bitmap::SIZE));
        assert_eq!(refused, Err(Status::DELAY));
        super::lock_whole(&other, wanted).ok()
    });
    let owner = holder.owner("o");
    let open = owner.reclaim_open(unwanted).unwrap();
    let call = Lock {
        reclaim: true,
        ..owner.lock_call(open, &holder.owner("locker"), WHOLE)
    };
    holder.on(unwanted, call).unwrap();
    assert_eq!(super::lock_whole(&other, unwanted), Err(Status::DENIED));
}
