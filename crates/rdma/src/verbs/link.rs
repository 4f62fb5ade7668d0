//! What a connection holds of its device, and how much locked memory that takes.

use std::sync::Arc;

use flitfs_runtime::Pool;

use super::budget::{Budget, pinned_bytes_max};
use super::domain::{Domain, make_room};
use super::ffi::{CmId, QueuePair, Shape};
use crate::config::Config;
use crate::error::Error;

/// Dropping it disconnects, and kills the keys of its windows.
pub(super) struct Link {
    pub(super) pair: QueuePair,
    pub(super) domain: Arc<Domain>,
    /// What transfers and exposed regions may pin when nothing can be borrowed.
    pub(super) transfer_reserve: Budget,
    pub(super) exposure_reserve: Budget,
    /// Whether the peer serves RDMA Reads.
    pub(super) may_read: bool,
}

impl Link {
    pub(super) fn new(
        id: CmId,
        config: &Config,
        pool: &Pool,
        vector: usize,
    ) -> Result<Self, Error> {
        let needs = Needs::of(config);
        let mut charge = make_room(|budget| budget.reserve(needs.total()))
            .ok_or_else(|| Budget::of_process().shortage(needs.total()))?;
        let transfer_reserve = charge.split_off(needs.transfer_bytes);
        let exposure_reserve = charge.split_off(needs.exposure_bytes);
        let limits = id.limits()?;
        let domain = Domain::of(&id, &limits, pool)?;
        Ok(Self {
            pair: QueuePair::new(id, &domain.protection, limits, needs.shape, vector, charge)?,
            domain,
            transfer_reserve,
            exposure_reserve,
            may_read: false,
        })
    }

    /// Fails if the locked-memory limit is too low for even one connection.
    pub(super) fn check_limit(config: &Config) -> Result<(), Error> {
        let limit = Budget::of_process().limit();
        let needed = Needs::of(config).total();
        if needed <= limit {
            Ok(())
        } else {
            Err(Error::LockedMemory { limit, needed })
        }
    }
}

struct Needs {
    shape: Shape,
    transfer_bytes: usize,
    exposure_bytes: usize,
}

impl Needs {
    fn of(config: &Config) -> Self {
        let is_ample = Budget::of_process().limit() >= AMPLE_LIMIT_BYTES;
        Self {
            shape: Shape {
                send_depth: SEND_DEPTH,
                receive_depth: config.receive_depth.max(1),
                receive_bytes: config.receive_bytes,
                outbound_bytes: if is_ample { 8 } else { 2 } * PIECE_BYTES,
            },
            transfer_bytes: pinned_bytes_max(PIECE_BYTES),
            exposure_bytes: match config.expose_bytes {
                0 => 0,
                bytes => bytes + CALL_REGIONS * pinned_bytes_max(1),
            },
        }
    }

    fn total(&self) -> usize {
        let rings = pinned_bytes_max(self.shape.ring_bytes());
        rings + QUEUE_BYTES + self.transfer_bytes + self.exposure_bytes
    }
}

/// How much of a transfer goes at a time when its memory cannot be pinned where it lies.
pub(super) const PIECE_BYTES: usize = 64 << 10;
/// A bind and a Send for each of 128 calls. More work waits in software.
const SEND_DEPTH: usize = 256;
/// An allowance for the queues themselves, which the drivers of most adapters pin too.
const QUEUE_BYTES: usize = 192 << 10;
/// How many regions [`Config::expose_bytes`] may be spread over.
const CALL_REGIONS: usize = 4;
/// From here on, the ring of copied bytes is long enough for 20 µs of a 200 Gb/s link.
const AMPLE_LIMIT_BYTES: usize = 64 << 20;
