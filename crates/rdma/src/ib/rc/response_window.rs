//! A window for Read responses, which have none of their own.
//!
//! A standard peer may ask for a megabyte in one request. Sent in one burst, that overflows some
//! queue on the way, and the peer notices a lost tail only at its timeout. Responses are never
//! acknowledged, but requests are, and both take the same path. So every so many responses are
//! followed by a *marker*, an empty RDMA Write, whose ACK shows that those responses have left the
//! path.

use bytes::Bytes;

use super::requester::{PEER_WINDOW_ASSUMED, Requester};
use crate::work::Segment;

#[derive(Default)]
pub(super) struct ResponseWindow {
    /// Responses sent since the last marker.
    unmarked: u64,
    /// Where the send queue ended after each of the last two markers, the older first.
    markers: [u64; 2],
}

impl ResponseWindow {
    /// Counts one packet of a response.
    pub(super) fn count(&mut self, requester: &mut Requester) {
        self.unmarked += 1;
        if self.unmarked >= RESPONSES_PER_MARKER
            && requester.has_finished(self.markers[0])
            && requester
                .queue
                .push_write(Bytes::new(), Segment::EMPTY, None)
                .is_ok()
        {
            self.unmarked = 0;
            self.markers = [self.markers[1], requester.queue.end()];
        }
    }

    pub(super) fn has_marker_to_send(&self, requester: &Requester) -> bool {
        !requester.has_sent(self.markers[1])
    }

    /// Whether another response may be sent. The window stays open during an RNR wait, because the
    /// peer may need its Read to finish before it can take our Send.
    pub(super) fn is_open(&self, requester: &Requester) -> bool {
        requester.has_finished(self.markers[0]) || requester.is_peer_not_ready()
    }
}

const RESPONSES_PER_MARKER: u64 = PEER_WINDOW_ASSUMED / 2;
