//! The requests on a send queue, and what they hold until they complete.
//!
//! Requests are gathered in a chain, which one call hands to the device. Few of them ask for a
//! completion, since one completion implies that the requests before it are done. That holds only
//! within a lane: Soft-iWARP completes a Send while an earlier RDMA Read is still outstanding, so
//! Reads have a lane of their own. The last request of each lane in a chain is always signalled, so
//! nothing is left waiting for a completion that never comes.

use std::collections::VecDeque;
use std::{mem, ptr};

use super::abi::*;

/// `T` is what a request holds.
pub(super) struct SendQueue<T> {
    chain: Vec<(ibv_send_wr, ibv_sge)>,
    /// What is chained or posted, with its identifier, whose low bit is its lane.
    lanes: [VecDeque<(u64, T)>; 2],
    serial: u64,
}

impl<T> SendQueue<T> {
    pub(super) fn new() -> Self {
        Self {
            chain: Vec::new(),
            lanes: Default::default(),
            serial: 0,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.lanes.iter().map(VecDeque::len).sum()
    }

    pub(super) fn is_reading(&self) -> bool {
        !self.lanes[READ_LANE].is_empty()
    }

    /// Chains a request, under an identifier that is never 0.
    pub(super) fn push(&mut self, mut request: ibv_send_wr, sge: ibv_sge, held: T) {
        self.serial += 1;
        if self.serial.is_multiple_of(SIGNAL_INTERVAL) {
            request.send_flags |= IBV_SEND_SIGNALED;
        }
        let id = self.serial << 1 | u64::from(request.opcode == IBV_WR_RDMA_READ);
        request.wr_id = id;
        self.lanes[lane(id)].push_back((id, held));
        self.chain.push((request, sge));
    }

    /// Links the chain, and lends its first request to `post`: null if there is none.
    pub(super) fn post<R>(&mut self, post: impl FnOnce(*mut ibv_send_wr) -> R) -> R {
        let mut next = ptr::null_mut();
        let mut is_signalled = [false; 2];
        for (request, sge) in self.chain.iter_mut().rev() {
            if !mem::replace(&mut is_signalled[lane(request.wr_id)], true) {
                request.send_flags |= IBV_SEND_SIGNALED;
            }
            request.next = next;
            request.sg_list = sge;
            next = request;
        }
        let result = post(next);
        self.chain.clear();
        result
    }

    /// Takes the oldest request that the completion of `id` shows to be done.
    pub(super) fn retire(&mut self, id: u64) -> Option<T> {
        let (_, held) = self.lanes[lane(id)].pop_front_if(|(oldest, _)| *oldest <= id)?;
        Some(held)
    }
}

fn lane(id: u64) -> usize {
    id as usize & 1
}

const READ_LANE: usize = 1;
/// A long chain is also signalled this often, so that its first requests are freed before its last
/// are done.
const SIGNAL_INTERVAL: u64 = 16;

#[cfg(test)]
mod tests {
    use super::*;

    /// Posts one chain, and returns the identifiers of its signalled requests.
    fn post(queue: &mut SendQueue<usize>, opcodes: &[u32]) -> Vec<u64> {
        for (index, &opcode) in opcodes.iter().enumerate() {
            let request = ibv_send_wr {
                opcode,
                ..ibv_send_wr::default()
            };
            queue.push(request, ibv_sge::default(), index);
        }
        queue.post(|first| {
            // SAFETY: the chain lives until this returns.
            let at = |request: *mut ibv_send_wr| unsafe { request.as_ref() };
            std::iter::successors(at(first), |request| at(request.next))
                .filter(|request| request.send_flags & IBV_SEND_SIGNALED != 0)
                .map(|request| request.wr_id)
                .collect()
        })
    }

    fn retire(queue: &mut SendQueue<usize>, id: u64) -> Vec<usize> {
        std::iter::from_fn(|| queue.retire(id)).collect()
    }

    #[test]
    fn a_few_completions_retire_a_whole_chain() {
        let mut queue = SendQueue::new();
        let signalled = post(&mut queue, &[IBV_WR_RDMA_WRITE; 40]);
        let retired = signalled.iter().map(|&id| retire(&mut queue, id).len());
        assert_eq!(Vec::from_iter(retired), [16, 16, 8]);
        assert_eq!((queue.len(), post(&mut queue, &[])), (0, vec![]));
    }

    #[test]
    fn a_send_that_overtakes_reads_does_not_free_their_buffers() {
        let mut queue = SendQueue::new();
        let opcodes = [
            IBV_WR_RDMA_WRITE,
            IBV_WR_RDMA_READ,
            IBV_WR_RDMA_READ,
            IBV_WR_SEND,
        ];
        let [read, send] = post(&mut queue, &opcodes)[..] else {
            panic!()
        };
        assert_eq!(retire(&mut queue, send), [0, 3]);
        assert!(queue.is_reading());
        assert_eq!(retire(&mut queue, read), [1, 2]);
    }
}
