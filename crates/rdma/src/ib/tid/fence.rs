//! Holds a Send's completion back until the TID RDMA WRITEs before it have finished.

use std::collections::VecDeque;

use crate::work::Completion;

#[derive(Default)]
pub(super) struct CompletionFence {
    /// For each unfinished Write, oldest first, how many completions follow it.
    writes: VecDeque<usize>,
    held: VecDeque<Completion>,
}

impl CompletionFence {
    pub(super) fn writes(&self) -> u64 {
        self.writes.len() as u64
    }

    pub(super) fn add_write(&mut self) {
        self.writes.push_back(0);
    }

    pub(super) fn complete(&mut self, completion: Completion, done: &mut VecDeque<Completion>) {
        match self.writes.back_mut() {
            None => done.push_back(completion),
            Some(followers) => {
                *followers += 1;
                self.held.push_back(completion);
            }
        }
    }

    /// Forgets the oldest Write, and yields what waited for it.
    pub(super) fn finish_write(&mut self) -> impl Iterator<Item = Completion> {
        self.held.drain(..self.writes.pop_front().unwrap_or(0))
    }
}
