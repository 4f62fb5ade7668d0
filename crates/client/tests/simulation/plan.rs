//! The workload and the faults that a seed chooses.

use std::time::Duration;

use fastrand::Rng;
use flitfs_client::{Transport, Version};
use flitfs_server::Provider;

use crate::disk::{self, DiskFaults};
use crate::kernel::NetworkFaults;

/// A seed has only some kinds of fault, so that no kind always hides another.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    /// The seed of every random choice that the other fields leave open.
    pub(crate) detail_seed: u64,
    pub(crate) sabotage: Option<Sabotage>,
    pub(crate) transport: Transport,
    pub(crate) version: Version,
    pub(crate) clients: usize,
    pub(crate) users_per_client: usize,
    pub(crate) operations_per_user: usize,
    /// Whether an NLM client and an NFSv4.0 client take part.
    pub(crate) has_lockers: bool,
    pub(crate) timeout: Duration,
    pub(crate) lease: Duration,
    /// Whether the server remembers who may reclaim locks.
    pub(crate) keeps_records: bool,
    pub(crate) connects_during_faults: bool,
    pub(crate) network_faults: NetworkFaults,
    pub(crate) disk_faults: DiskFaults,
    pub(crate) incidents: Vec<(Trigger, Incident)>,
    /// How the export `/other` stalls after the fault period, if it does.
    pub(crate) other_stall: Option<disk::Stall>,
}

/// The activity after one incident that sets off the next, so that incidents hit calls in flight.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Trigger {
    /// This many sends on the network.
    Sends(u64),
    /// This many changes to the disk. The reply to the last has not arrived yet.
    Changes(u64),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Incident {
    Partition,
    /// Calls arrive, and replies do not.
    RepliesLost,
    Disconnect,
    /// A host stands still, as under a debugger or while it swaps.
    Freeze,
    /// The disk that the clients use stands still.
    Stall,
    /// The server's process dies, and its machine keeps the page cache.
    Kill,
    PowerCut,
    PowerCutInCall,
}

/// A fault that the simulation must catch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sabotage {
    /// The back end's commit flushes nothing.
    Fsync,
    /// The reply cache, which knows a client by its address, never recognises one.
    ReplyCache,
}

impl Plan {
    /// Any eight seeds in a row have version 3 and version 4 on each transport.
    pub(crate) fn new(seed: u64) -> Self {
        use {Incident::*, Transport::*};
        let mut rng = Rng::with_seed(seed);
        let mut chance = |max: f64| if rng.bool() { max * rng.f64() } else { 0.0 };
        let network_faults = NetworkFaults {
            loss: chance(0.15),
            duplication: chance(0.1),
            reordering: chance(0.1),
            corruption: chance(0.03),
            backlog: chance(0.1),
            stall: chance(0.1),
        };
        let disk_faults = DiskFaults {
            io_error: chance(0.05),
            no_space: chance(0.1),
            failed_flush: chance(0.2),
            cold: chance(1.0),
            slow: chance(0.1),
        };
        let all = [
            Partition,
            RepliesLost,
            Disconnect,
            Freeze,
            Stall,
            Kill,
            PowerCut,
            PowerCutInCall,
        ];
        let count = rng.usize(1..5);
        let kinds = rng.choose_multiple(all, count);
        let gap_max = rng.choice([15, 60, 200]).unwrap();
        let incidents = (0..rng.usize(..10))
            .map(|_| {
                let triggers = [
                    Trigger::Sends(rng.u64(1..gap_max)),
                    Trigger::Changes(rng.u64(1..6)),
                ];
                (rng.choice(triggers).unwrap(), *rng.choice(&kinds).unwrap())
            })
            .collect();
        Self {
            detail_seed: rng.u64(..),
            sabotage: None,
            transport: [Roce, Opa, Iwarp, Tcp][seed as usize % 4],
            version: match seed / 4 % 2 {
                0 => Version::V3,
                _ => rng.choice([Version::V4_1, Version::V4_2]).unwrap(),
            },
            clients: rng.usize(1..=2),
            users_per_client: rng.usize(1..=3),
            operations_per_user: rng.usize(4..16),
            timeout: Duration::from_secs(rng.choice([3, 9, LONG_TIMEOUT, LONG_TIMEOUT]).unwrap()),
            lease: Duration::from_secs(rng.choice([2, 8, 90, 90]).unwrap()),
            keeps_records: rng.u8(..4) > 0,
            connects_during_faults: rng.u8(..4) == 0,
            network_faults,
            disk_faults,
            incidents,
            other_stall: rng
                .choice([None, Some(disk::Stall::Frozen), Some(disk::Stall::Hung)])
                .unwrap(),
            has_lockers: rng.bool(),
        }
    }

    /// How many hosts there are, with the server.
    pub(crate) fn hosts(&self) -> usize {
        1 + self.clients + if self.has_lockers { 2 } else { 0 }
    }

    pub(crate) fn rdma_provider(&self) -> Option<Provider> {
        match self.transport {
            Transport::Roce => Some(Provider::Roce),
            Transport::Opa => Some(Provider::Opa),
            Transport::Iwarp => Some(Provider::Iwarp),
            _ => None,
        }
    }

    /// Whether the fault period can outlast a client's timeout.
    pub(crate) fn may_time_out(&self) -> bool {
        self.timeout < FAULT_PERIOD_MAX
    }

    pub(crate) fn may_lose_locks(&self) -> bool {
        self.lease < FAULT_PERIOD_MAX || !self.keeps_records
    }
}

/// After this long, the faults stop.
pub(crate) const FAULT_PERIOD_MAX: Duration = Duration::from_secs(30);
/// A timeout, in seconds, that the fault period cannot outlast.
const LONG_TIMEOUT: u64 = 120;
