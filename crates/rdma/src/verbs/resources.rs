//! What a connection holds of its device, and how much locked memory that takes.

use std::sync::Arc;

use flitfs_runtime::Pool;

use super::budget::{MemlockBudget, pinned_bytes_max};
use super::domain::{Domain, charge_evicting};
use super::ffi::{CmId, QueuePair, QueueSizes};
use crate::config::Config;
use crate::error::Error;

/// Dropping it disconnects, and invalidates the keys of its windows.
pub(super) struct DeviceResources {
    pub(super) qp: QueuePair,
    pub(super) domain: Arc<Domain>,
    /// What transfers and exposed regions may pin when nothing can be borrowed.
    pub(super) transfer_reserve: MemlockBudget,
    pub(super) exposure_reserve: MemlockBudget,
    /// Whether the peer serves RDMA Reads.
    pub(super) may_read: bool,
}

impl DeviceResources {
    pub(super) fn new(
        id: CmId,
        config: &Config,
        pool: &Pool,
        vector: usize,
    ) -> Result<Self, Error> {
        let needs = MemlockNeeds::of(config);
        let mut charge = charge_evicting(|budget| budget.reserve(needs.total()))
            .ok_or_else(|| MemlockBudget::of_process().shortage(needs.total()))?;
        let transfer_reserve = charge.split_off(needs.transfer_bytes);
        let exposure_reserve = charge.split_off(needs.exposure_bytes);
        let limits = id.limits()?;
        let domain = Domain::of(&id, &limits, pool)?;
        Ok(Self {
            qp: QueuePair::new(id, &domain.protection, limits, needs.sizes, vector, charge)?,
            domain,
            transfer_reserve,
            exposure_reserve,
            may_read: false,
        })
    }

    /// Fails if the locked-memory limit is too low for even one connection.
    pub(super) fn check_limit(config: &Config) -> Result<(), Error> {
        let limit = MemlockBudget::of_process().limit();
        let needed = MemlockNeeds::of(config).total();
        if needed <= limit {
            Ok(())
        } else {
            Err(Error::LockedMemory { limit, needed })
        }
    }
}

struct MemlockNeeds {
    sizes: QueueSizes,
    transfer_bytes: usize,
    exposure_bytes: usize,
}

impl MemlockNeeds {
    fn of(config: &Config) -> Self {
        let has_large_ring = MemlockBudget::of_process().limit() >= LARGE_RING_LIMIT_BYTES;
        Self {
            sizes: QueueSizes {
                send_depth: SEND_DEPTH,
                receive_depth: config.receive_depth.max(1),
                receive_bytes: config.receive_bytes,
                outbound_bytes: if has_large_ring { 8 } else { 2 } * PIECE_BYTES,
            },
            transfer_bytes: pinned_bytes_max(PIECE_BYTES),
            exposure_bytes: match config.expose_bytes {
                0 => 0,
                bytes => bytes + CALL_REGIONS * pinned_bytes_max(1),
            },
        }
    }

    fn total(&self) -> usize {
        let rings = pinned_bytes_max(self.sizes.ring_bytes());
        rings + QUEUE_BYTES + self.transfer_bytes + self.exposure_bytes
    }
}

/// How much of a transfer goes at a time when its memory cannot be pinned in place.
pub(super) const PIECE_BYTES: usize = 64 << 10;
/// A bind and a Send for each of 128 calls. More work waits in software.
const SEND_DEPTH: usize = 256;
/// An allowance for the queues themselves, which the drivers of most adapters pin too.
const QUEUE_BYTES: usize = 192 << 10;
/// How many regions [`Config::expose_bytes`] may be spread over.
const CALL_REGIONS: usize = 4;
/// With a locked-memory limit this high, the send ring is made long enough for 20 µs of a 200 Gb/s
/// link.
const LARGE_RING_LIMIT_BYTES: usize = 64 << 20;
