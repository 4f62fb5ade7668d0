//! Catches a LOCK that arrives after the CANCEL or UNLOCK which was meant to undo it. The network can
//! delay a datagram, and any call can be delayed while its caller's name or groups are looked up.
//!
//! A process that is killed does not wait for the answer to its LOCK, and nobody would ever release
//! a lock that was granted to it afterwards. The two calls come from one socket, whose XIDs count
//! up. So a LOCK is late if a release of the same bytes has had a slightly higher XID. It is told to
//! try again, which does no harm if somebody does still want it.

use std::collections::VecDeque;

use flitfs_fs::ByteRange;

use super::convert;
use crate::export::FileId;

/// The last releases of one host.
#[derive(Default)]
pub(super) struct RecentReleases(VecDeque<RangeCall>);

/// A call that locks or releases a range.
pub(super) struct RangeCall {
    pub(super) source_port: u16,
    pub(super) xid: u32,
    pub(super) svid: i32,
    pub(super) file: FileId,
    pub(super) range: ByteRange,
}

impl RecentReleases {
    pub(super) fn push(&mut self, release: RangeCall) {
        if self.0.len() == RELEASES_MAX {
            self.0.pop_front();
        }
        self.0.push_back(release);
    }

    pub(super) fn supersede(&self, lock: &RangeCall) -> bool {
        self.0.iter().any(|release| {
            (release.source_port, release.svid, release.file)
                == (lock.source_port, lock.svid, lock.file)
                && convert::overlap(release.range, lock.range)
                && follows(release.xid, lock.xid)
        })
    }
}

/// Linux counts XIDs in the byte order of its processor, and others in that of the network. A step
/// forward in either order must not look like one backward in the other, so the nearer reading wins.
fn follows(later: u32, earlier: u32) -> bool {
    let as_sent = later.wrapping_sub(earlier).cast_signed();
    let swapped = later
        .swap_bytes()
        .wrapping_sub(earlier.swap_bytes())
        .cast_signed();
    let distance = std::cmp::min_by_key(as_sent, swapped, |distance| distance.unsigned_abs());
    (1..=XID_DISTANCE_MAX).contains(&distance)
}

const RELEASES_MAX: usize = 32;
const XID_DISTANCE_MAX: i32 = 255;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn xids_are_ordered_in_either_byte_order_and_across_a_carry() {
        for order in [u32::to_be, u32::to_le] {
            for start in [0x1234_5678, 0x1234_56ff, 0x00ff_ffff, u32::MAX] {
                let [first, second] = [start, start.wrapping_add(2)].map(order);
                assert!(follows(second, first));
                assert!(!follows(first, second) && !follows(first, first));
            }
        }
    }
}
