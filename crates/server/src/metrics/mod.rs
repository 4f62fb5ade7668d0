//! What a server counts, if it is [asked to](crate::Builder::metrics). Counting takes no lock.

mod names;
mod timing;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use flitfs_nfs::v4::Opcode;
use flitfs_rpc::server::{Fault, Striped, Traffic};
use flitfs_rpc::{Procedure, Transport};
use flitfs_xdr::Message;
use smallvec::SmallVec;

pub use flitfs_rpc::server::Totals;

pub use self::timing::Timing;
use self::timing::Timings;

/// A server's counters. Every name in them is from a fixed set.
#[derive(Debug, Default)]
pub struct Metrics {
    pub(crate) traffic: Arc<Traffic>,
    calls: Timings<{ names::CALLS }>,
    operations: Timings<{ names::OPERATIONS }>,
    events: Striped<[AtomicU64; 3]>,
    exports: Mutex<Option<ExportCounts>>,
}

/// How much of an exports file is served.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct ExportCounts {
    /// The directories that are served, to some or all of their clients.
    pub served: usize,
    /// Those that are left out, for some or all of their clients.
    pub left_out: usize,
    /// The [errors](crate::Exports::errors) that stand.
    pub errors: usize,
}

/// Something that is counted and not timed.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// A call that came again got its first reply, from NFSv3's reply cache or an NFSv4 slot.
    ReplyCacheHit,
    /// An event loop read a file's data without waiting.
    ReadCacheHit,
    /// It would have had to wait, and left the read to a worker.
    ReadCacheMiss,
}

impl Metrics {
    /// For each procedure: its protocol, its name and its calls.
    pub fn calls(&self) -> impl Iterator<Item = (&'static str, &'static str, Timing)> {
        (names::calls().zip(self.calls.read()))
            .map(|((protocol, name), timing)| (protocol, name, timing))
    }

    /// For each operation of NFSv4: its name and its runs.
    pub fn operations(&self) -> impl Iterator<Item = (&'static str, Timing)> {
        names::operations().zip(self.operations.read())
    }

    /// The connections and bytes of each transport.
    pub fn transports(&self) -> impl Iterator<Item = (Transport, Totals)> {
        self.traffic.totals()
    }

    /// How often `event` has happened.
    pub fn events(&self, event: Event) -> u64 {
        self.events.sum(|events| &events[event as usize])
    }

    /// `None` unless an exports file is served.
    pub fn exports(&self) -> Option<ExportCounts> {
        *self.exports.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn set_exports(&self, counts: ExportCounts) {
        *self.exports.lock().unwrap_or_else(PoisonError::into_inner) = Some(counts);
    }

    pub(crate) fn count(&self, event: Event) {
        self.events.local()[event as usize].fetch_add(1, Relaxed);
    }

    /// Runs a call, and counts it unless it is to run again on a worker.
    pub(crate) fn time_call(
        &self,
        procedure: Procedure,
        results: &mut Message,
        call: impl FnOnce(&mut Message) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let (status_at, start) = (results.reduced().len(), Instant::now());
        let outcome = call(results);
        let has_failed = match outcome {
            Err(Fault::WouldBlock) => return outcome,
            Err(Fault::Refused(_)) => true,
            Ok(()) => {
                names::has_status(procedure) && !results.reduced()[status_at..].starts_with(&[0; 4])
            }
        };
        (self.calls).record(names::call_index(procedure), start.elapsed(), has_failed);
        outcome
    }
}

/// The operations of one COMPOUND. They count only at its end, as until then it may run again.
pub(crate) struct Tally<'a> {
    metrics: &'a Metrics,
    last_end: Instant,
    runs: SmallVec<[(usize, Duration, bool); 8]>,
}

impl<'a> Tally<'a> {
    pub(crate) fn new(metrics: &'a Metrics) -> Self {
        Self {
            metrics,
            last_end: Instant::now(),
            runs: SmallVec::new(),
        }
    }

    /// Notes an operation that began when the last one ended.
    pub(crate) fn add(&mut self, opcode: Opcode, has_failed: bool) {
        let start = std::mem::replace(&mut self.last_end, Instant::now());
        let index = names::operation_index(opcode);
        self.runs.push((index, self.last_end - start, has_failed));
    }

    pub(crate) fn finish(self) {
        for (index, took, has_failed) in self.runs {
            self.metrics.operations.record(index, took, has_failed);
        }
    }
}
