//! Dividing a socket's receive buffer among the connections that are using it.
//!
//! An idle connection takes no share. One that wakes may briefly overcommit the buffer, and the
//! loss that can follow shrinks the senders' own windows.

use std::time::{Duration, Instant};

use crate::ib::Mtu;
use crate::ib::rc::PEER_WINDOW_ASSUMED;

pub(super) struct BufferShares {
    buffer_bytes: usize,
    /// When the current epoch began. Active connections are counted afresh in each.
    epoch: Instant,
    /// The connections seen in this epoch, and in the one before.
    users: [usize; 2],
}

impl BufferShares {
    pub(super) fn new(buffer_bytes: usize, now: Instant) -> Self {
        Self {
            buffer_bytes,
            epoch: now,
            users: [0; 2],
        }
    }

    /// Counts a connection as a user. `seen` is the epoch in which it was last counted.
    pub(super) fn claim(&mut self, seen: &mut Option<Instant>, now: Instant) {
        if now >= self.epoch + EPOCH {
            let before = if now < self.epoch + 2 * EPOCH {
                self.users[0]
            } else {
                0
            };
            self.epoch = now;
            self.users = [0, before];
        }
        self.users[0] += usize::from(seen.replace(self.epoch) != Some(self.epoch));
    }

    /// How many full packets each user may have on their way here.
    pub(super) fn window(&self, mtu: Mtu) -> u64 {
        // The kernel charges a packet its allocation, which headers push to the next power of two.
        let packet_bytes = 2 * mtu.bytes() + PACKET_OVERHEAD_BYTES;
        let users = self.users[0].max(self.users[1]).max(1);
        (self.buffer_bytes / (packet_bytes * users)).max(1) as u64
    }

    /// The largest MTU at which the buffer holds all that a standard peer sends before it waits. If
    /// the end of such a burst is lost, no later packet triggers a NAK, and the peer waits for its
    /// whole timeout.
    pub(super) fn mtu_for_standard_peer(&self) -> Mtu {
        let packet_bytes = self.buffer_bytes / PEER_WINDOW_ASSUMED as usize;
        let bytes = packet_bytes.saturating_sub(PACKET_OVERHEAD_BYTES) / 2;
        // Below this, a packet's overhead outweighs its payload.
        Mtu::within(bytes.max(PACKET_OVERHEAD_BYTES)).unwrap_or(Mtu::MAX)
    }
}

const EPOCH: Duration = Duration::from_millis(100);
const PACKET_OVERHEAD_BYTES: usize = 1024;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn busy_connections_split_the_buffer_and_idle_ones_give_their_share_back() {
        let start = Instant::now();
        let mut shares = BufferShares::new(425_984, start);
        let mut seen = [None; 4];
        for index in [0, 0, 1, 2, 3, 3] {
            shares.claim(&mut seen[index], start);
        }
        assert_eq!(shares.window(Mtu::MAX), 11);
        shares.claim(&mut seen[0], start + EPOCH);
        assert_eq!(shares.window(Mtu::MAX), 11);
        shares.claim(&mut seen[0], start + 2 * EPOCH);
        assert_eq!(shares.window(Mtu::MAX), 46);
    }
}
