//! The statistics of a connection.

use std::fmt;

/// Totals since the connection was made.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Counters {
    /// Packets of any kind that arrived on a reliable connection.
    pub packets_received: u64,
    /// The longest payload of those packets, in bytes.
    pub longest_payload_received: usize,
    /// Packets sent again.
    pub retransmits: u64,
    /// How many receiver-not-ready (RNR) NAKs this end sent.
    pub rnr_naks_sent: u64,
    /// How many RNR NAKs the peer sent.
    pub rnr_naks_received: u64,
    /// Packets that arrived and were discarded: duplicates, and those that followed a loss.
    pub drops: u64,
    /// Segments of TID RDMA WRITE that were finished, in either direction.
    pub tid_write_segments: u64,
    /// Segments of TID RDMA READ that were received or served.
    pub tid_read_segments: u64,
    /// How often this end's TID RDMA WRITEs timed out and moved to a new generation.
    pub tid_resyncs: u64,
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} retransmits, {} drops, {} RNR NAKs sent, {} received, \
             {} TID RDMA WRITE segments, {} TID RDMA READ segments, {} RESYNCs",
            self.retransmits,
            self.drops,
            self.rnr_naks_sent,
            self.rnr_naks_received,
            self.tid_write_segments,
            self.tid_read_segments,
            self.tid_resyncs
        )
    }
}

impl Counters {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            packets_received: self.packets_received + other.packets_received,
            longest_payload_received: self
                .longest_payload_received
                .max(other.longest_payload_received),
            retransmits: self.retransmits + other.retransmits,
            rnr_naks_sent: self.rnr_naks_sent + other.rnr_naks_sent,
            rnr_naks_received: self.rnr_naks_received + other.rnr_naks_received,
            drops: self.drops + other.drops,
            tid_write_segments: self.tid_write_segments + other.tid_write_segments,
            tid_read_segments: self.tid_read_segments + other.tid_read_segments,
            tid_resyncs: self.tid_resyncs + other.tid_resyncs,
        }
    }
}
