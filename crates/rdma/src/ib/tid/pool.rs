//! The flows and TID entries that an endpoint's connections share.
//!
//! Flows and entries each have a queue, and while a queue is not empty only its head may allocate.
//! A connection takes what one segment needs and then queues again, so busy ones are served in
//! turn. One queue for both could deadlock, with a head that waits for the flow of a connection
//! behind it.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::ib::Qpn;

/// Clones are the same pool.
#[derive(Clone)]
pub(crate) struct TidPool(Arc<Mutex<[FreeList; 2]>>);

struct FreeList {
    free: Vec<u16>,
    waiting: VecDeque<(Qpn, Role)>,
    /// Resources have become free, and the head of the queue has yet to be woken.
    should_wake: bool,
}

/// The two halves of a queue pair queue separately.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Role {
    Requester,
    Responder,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Resource {
    Flows,
    Entries,
}

/// One user's access to a pool.
pub(crate) struct TidAllocator {
    pool: TidPool,
    user: (Qpn, Role),
    awaited: Option<Resource>,
}

impl TidPool {
    pub(crate) fn new(flows: u16, entries: u16) -> Self {
        let list = |count| FreeList {
            free: (0..count).rev().collect(),
            waiting: VecDeque::new(),
            should_wake: false,
        };
        Self(Arc::new(Mutex::new([flows, entries].map(list))))
    }

    pub(crate) fn allocator(&self, qpn: Qpn, role: Role) -> TidAllocator {
        TidAllocator {
            pool: self.clone(),
            user: (qpn, role),
            awaited: None,
        }
    }

    /// A queue pair whose turn has come. It allocates when it is next polled for a packet.
    pub(crate) fn poll_woken(&self) -> Option<Qpn> {
        let mut lists = self.0.lock();
        let list = lists.iter_mut().find(|list| list.should_wake)?;
        list.should_wake = false;
        list.waiting.front().map(|&(qpn, _)| qpn)
    }

    pub(crate) fn has_woken(&self) -> bool {
        self.0.lock().iter().any(|list| list.should_wake)
    }

    /// How many flows and entries are free.
    #[cfg(test)]
    pub(crate) fn free(&self) -> [usize; 2] {
        self.0.lock().each_ref().map(|list| list.free.len())
    }
}

impl Default for TidPool {
    fn default() -> Self {
        Self::new(FLOWS, ENTRIES)
    }
}

impl TidAllocator {
    /// Takes `count` of a resource, or else queues for it and returns the length of that queue.
    pub(super) fn take(&mut self, resource: Resource, count: usize) -> Result<Vec<u16>, usize> {
        let list = &mut self.pool.0.lock()[resource as usize];
        let is_our_turn = list.waiting.front().is_none_or(|&head| head == self.user);
        let Some(kept) = list.free.len().checked_sub(count).filter(|_| is_our_turn) else {
            if self.awaited.replace(resource).is_none() {
                list.waiting.push_back(self.user);
            }
            return Err(list.waiting.len());
        };
        self.awaited = None;
        list.waiting.pop_front();
        let taken = list.free.split_off(kept);
        list.notify();
        Ok(taken)
    }

    pub(super) fn give_back(&self, resource: Resource, numbers: impl IntoIterator<Item = u16>) {
        let list = &mut self.pool.0.lock()[resource as usize];
        list.free.extend(numbers);
        list.notify();
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.awaited.is_some()
    }

    pub(super) fn stop_waiting(&mut self) {
        if let Some(resource) = self.awaited.take() {
            let list = &mut self.pool.0.lock()[resource as usize];
            list.waiting.retain(|&user| user != self.user);
            list.notify();
        }
    }
}

impl FreeList {
    fn notify(&mut self) {
        self.should_wake = !self.waiting.is_empty() && !self.free.is_empty();
    }
}

/// As many flows as a flow QP's number can distinguish.
const FLOWS: u16 = 32;
/// Four segments of four entries for each flow.
const ENTRIES: u16 = 512;
