//! The sizes that a queue pair is created with.

/// The sizes of a queue pair's queues and rings.
#[derive(Clone, Copy, Debug)]
pub(in crate::verbs) struct QueueSizes {
    pub(in crate::verbs) send_depth: usize,
    pub(in crate::verbs) receive_depth: usize,
    pub(in crate::verbs) receive_bytes: usize,
    pub(in crate::verbs) outbound_bytes: usize,
}

impl QueueSizes {
    pub(in crate::verbs) fn ring_bytes(&self) -> usize {
        self.outbound_bytes + self.receive_depth * self.receive_bytes
    }
}
