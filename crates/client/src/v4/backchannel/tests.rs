use flitfs_nfs::v4::{Bitmap, Handle, StateOwner, Stateid};
use flitfs_xdr::Encode;

use super::*;
use crate::v4::delegations::RECORDS_MAX;

const SESSION: v4::SessionId = [7; 16];

fn recall(number: u32) -> callback::Recall {
    callback::Recall {
        stateid: Stateid {
            seqid: 1,
            other: std::array::from_fn(|at| number.to_be_bytes()[at % 4]),
        },
        truncate: false,
        file: Handle::new(b"file").unwrap(),
    }
}

fn backchannel() -> Backchannel {
    let granted = v4::CreateSessionOk {
        session: SESSION,
        sequence: 1,
        flags: 0,
        fore: Session::channel(flitfs_rpc::Transport::Tcp, 1),
        back: channel(usize::MAX),
    };
    let backchannel = Backchannel::default();
    backchannel.serve(&Arc::new(Session::new(&granted, 1, 1, 1)));
    backchannel
}

fn op<O: Operation>(operation: O) -> Message {
    let mut message = O::OPCODE.to_message();
    message.put(&operation);
    message
}

fn sequence(session: v4::SessionId, slot: u32, sequence: u32) -> Message {
    let slot = v4::Sequence {
        session,
        sequence,
        slot,
        highest_slot: slot,
        cache_this: false,
    };
    let referring = Vec::new();
    op(callback::Sequence { slot, referring })
}

/// How a CB_COMPOUND ends, and how many results it has.
fn call(to: &Backchannel, minor_version: u32, operations: &[Message]) -> (Option<Status>, u32) {
    let header = callback::Compound {
        tag: b"tag",
        minor_version,
        callback_ident: 0,
        count: operations.len() as u32,
    };
    let mut message = header.to_message();
    operations
        .iter()
        .for_each(|operation| operation.encode(&mut message));
    let arguments = message.into_bytes().unwrap();
    let reply = to.compound(Decoder::new(&arguments)).unwrap();
    let reply = reply.into_bytes().unwrap();
    let results: v4::CompoundResults = Decoder::new(&reply).decode().unwrap();
    assert_eq!(results.tag, b"tag");
    (results.status.0.err(), results.count)
}

#[test]
fn a_retried_callback_is_answered_and_does_not_run_again() {
    let backchannel = backchannel();
    for (number, recalled) in [(1, 1), (1, 2), (2, 3)] {
        let operations = [sequence(SESSION, 0, number), op(recall(recalled))];
        assert_eq!(call(&backchannel, 1, &operations), (None, 2));
    }
    assert_eq!(backchannel.delegations.all().len(), 2);
}

#[test]
fn each_wrong_callback_gets_its_own_error() {
    let first = || sequence(SESSION, 0, 1);
    let bare = |opcode: u32| opcode.to_message();
    for (minor_version, operations, status, count) in [
        (0, vec![first()], Status::MINOR_VERS_MISMATCH, 0),
        (1, vec![op(recall(1))], Status::OP_NOT_IN_SESSION, 1),
        (1, vec![sequence([0; 16], 0, 1)], Status::BADSESSION, 1),
        (1, vec![sequence(SESSION, 1, 1)], Status::BADSLOT, 1),
        (1, vec![sequence(SESSION, 0, 0)], Status::SEQ_MISORDERED, 1),
        (1, vec![sequence(SESSION, 0, 2)], Status::SEQ_MISORDERED, 1),
        (1, vec![first(); 9], Status::TOO_MANY_OPS, 1),
        (1, vec![first(); 2], Status::SEQUENCE_POS, 2),
        (
            1,
            vec![first(), bare(callback::Recall::OPCODE)],
            Status::BADXDR,
            2,
        ),
        (1, vec![first(), bare(GETATTR)], Status::BADHANDLE, 2),
        (1, vec![first(), bare(15)], Status::OP_ILLEGAL, 2),
        (
            2,
            vec![first(), bare(15), op(recall(1))],
            Status::NOTSUPP,
            2,
        ),
    ] {
        let answer = call(&backchannel(), minor_version, &operations);
        assert_eq!(answer, (Some(status), count));
    }
}

#[test]
fn recalls_past_the_limit_get_delay() {
    let backchannel = backchannel();
    let send = |number| {
        call(
            &backchannel,
            2,
            &[sequence(SESSION, 0, number), op(recall(number))],
        )
        .0
    };
    assert!((1..=RECORDS_MAX as u32).all(|number| send(number).is_none()));
    assert_eq!(send(RECORDS_MAX as u32 + 1), Some(Status::DELAY));
}

#[tokio::test]
async fn callbacks_wake_the_renewal_task_and_the_waiters_for_locks() {
    let backchannel = backchannel();
    let may_be_free = backchannel.lock_may_be_free.notified();

    let owner = StateOwner {
        client: 1,
        owner: b"",
    };
    let file = recall(1).file;
    let operations = [
        sequence(SESSION, 0, 1),
        op(callback::RecallAny {
            keep: 0,
            kinds: Bitmap::bit(0),
        }),
        op(callback::NotifyLock { file, owner }),
        op(recall(1)),
    ];
    assert_eq!(call(&backchannel, 2, &operations), (None, 4));
    may_be_free.await;
    let recalled = backchannel.delegations.next_to_return().await;
    assert_eq!(recalled.grant.stateid, recall(1).stateid);
}
