//! The body of the `nlm` target.

use bytes::Buf;
use flitfs_nfs::nlm::{self, Netobj};
use flitfs_nfs::nsm;
use flitfs_xdr::{Decoder, Message};
use tokio::task::yield_now;

use super::{Harness, OWNER, procedure};

/// Runs the NLM and NSM calls in `input`. Each call is a byte that picks its procedure and user,
/// followed by its arguments in shorthand. Blocked locks are granted between the calls, but no host
/// can be called back.
pub fn nlm(mut input: &[u8]) -> usize {
    let mut harness = Harness::new();
    // The start of a region, for each of two hosts.
    for host in [b"a", b"b"] {
        let file = harness.handles[1];
        let mut start = Message::new();
        start.put(&Netobj(host)).put(&file).put(&Netobj(host));
        harness.shorthand.learn_encoded(start);
    }
    let service = harness.service.clone();
    let state = service.state();
    let background = [
        harness.runtime.spawn(service.run_lock_manager(0)),
        harness.runtime.spawn(state.run()),
    ];
    let mut successes = 0;
    while let Ok(choice) = input.try_get_u8() {
        let procedure = match u32::from(choice % 32) {
            number @ 0..25 => procedure(nlm::PROGRAM, nlm::VERSION, number),
            number => procedure(nsm::PROGRAM, nsm::VERSION, number - 25),
        };
        harness.uid = [0, OWNER, OWNER + 1, u32::MAX][usize::from(choice / 32 % 4)];
        // The top bit reuses the previous XID, so that the call may be taken for a retransmission.
        harness.xid -= u32::from(choice / 128);
        let mut arguments = Message::new();
        harness.shorthand.expand(&mut input, &mut arguments);
        let results = harness.call(procedure, arguments);
        let results = Decoder::new(&results).decode::<nlm::Results>();
        successes += usize::from(results.is_ok_and(|it| it.status == nlm::Status::GRANTED));
        harness.runtime.block_on(yield_now());
    }
    for task in background {
        task.abort();
        let ended = harness.runtime.block_on(task);
        assert!(ended.is_err_and(|error| error.is_cancelled()));
    }
    successes
}

#[cfg(test)]
mod tests {
    use super::nlm;

    const LOCK_A: &[u8] = &[2, 0, 1, 1, 0x84, 0, 0x20, 0x20, 0, 0, 0xFF];
    const LOCK_B: &[u8] = &[2, 0, 1, 1, 0x85, 0, 0x20, 0x20, 0, 0, 0xFF];
    const UNLOCK_A: &[u8] = &[4, 0, 0x84, 0, 0x20, 0x20, 0xFF];
    const CANCEL_B: &[u8] = &[3, 0, 1, 1, 0x85, 0, 0x20, 0x20, 0xFF];
    const TEST_B: &[u8] = &[1, 0, 1, 0x85, 0, 0xB1, 0xB7, 0xFF];
    const SHARE_A: &[u8] = &[20, 0, 0x84, 2, 1, 0, 0xFF];
    const NOTIFY_A: &[u8] = &[31, 0xA0, 3, 0xFF];

    #[test]
    fn calls_in_shorthand_lock_a_file() {
        assert_eq!(nlm(&[LOCK_A, LOCK_B, TEST_B].concat()), 1);
        assert_eq!(nlm(&[LOCK_A, UNLOCK_A, LOCK_B].concat()), 3);
        assert_eq!(nlm(&[LOCK_A, SHARE_A, NOTIFY_A, LOCK_B].concat()), 3);
    }

    #[test]
    fn shuffled_and_damaged_calls_cause_no_panic() {
        let calls = [
            LOCK_A, LOCK_B, UNLOCK_A, CANCEL_B, TEST_B, SHARE_A, NOTIFY_A,
        ];
        let mut rng = fastrand::Rng::with_seed(1);
        let mut successes = 0;
        for _ in 0..200 {
            let mut input = [(); 20].map(|()| rng.choice(calls).unwrap()).concat();
            for _ in 0..8 {
                let at = rng.usize(..input.len());
                input[at] = rng.u8(..);
            }
            successes += nlm(&input);
        }
        assert!(successes > 200, "{successes}");
    }
}
